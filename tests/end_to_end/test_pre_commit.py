"""The published hook, installed by real pre-commit and run by real git."""

import os
import re
import shutil
import sysconfig

import pytest

from tests.support import (
    BAD,
    GOOD,
    WRITTEN,
    commit,
    git,
    naming,
    needs_lfs,
    paste,
    posix_only,
    run,
    sample,
    shell,
    stage,
    write,
)

CONFIG = ".pre-commit-config.yaml"
pytestmark = pytest.mark.xdist_group("pre-commit")


@pytest.fixture
def install(repo, release, monkeypatch):
    monkeypatch.setenv("PRE_COMMIT_HOME", str(release.parent / "pre-commit-home"))

    def install(*stages, settings="", first_commit=True):
        hook = f"{{id: picklegate, {settings}}}"
        stage({CONFIG: f"repos:\n- repo: {release.as_uri()}\n  rev: v0\n  hooks: [{hook}]\n"})
        if first_commit:
            commit()
        types = [word for name in stages or ["pre-commit"] for word in ("-t", name)]
        assert run("pre-commit", "install", *types).code == 0

    return install


def attempt(*arguments):
    outcome = run("git", *(arguments or ("commit", "-qm", "change")))
    return outcome._replace(out=outcome.out + outcome.err)


def refused(*arguments):
    outcome = attempt(*arguments)
    assert outcome.code == 1 and "error[" in outcome.out, outcome.out
    return outcome.out


def accepted(*arguments):
    outcome = attempt(*arguments)
    assert outcome.code == 0, outcome.out


def fix_command(report):
    """The first of a report's ways out, which edits the policy."""
    return re.search(r"^\w[\w ]+: +(\S*picklegate fix.*)", report, re.MULTILINE)[1]


def test_from_a_refused_first_commit_to_an_accepted_one_by_pasting(install):
    install(first_commit=False, settings="args: [--verbose]")
    for name in ("sft", "custom-args"):
        shutil.copytree(WRITTEN / "hub" / name, name)
        git("add", name)
        report = refused()
        assert report.count("error[") == 1 and f"]: {name}/training_args.bin" in report
        assert ("- huggingface" in report) == (name == "sft")
        paste(report)
        refused()  # the policy is not staged yet
        git("add", ".picklegate.yaml")
        accepted()
    assert run("pre-commit", "run", "--all-files").code == 0

    stage({"model.data": BAD})
    report = refused()
    assert "os.system" in report and "picklegate fix" not in report and "paste" not in report
    everything = run("pre-commit", "run", "--all-files")
    assert everything.code == 1 and "]: model.data" in everything.out


@posix_only
def test_the_printed_command_works_for_someone_who_has_only_the_hook(install, monkeypatch):
    install()
    scripts = sysconfig.get_path("scripts")
    monkeypatch.setenv("PATH", os.environ["PATH"].replace(scripts, "/nowhere"))
    if shutil.which("picklegate"):
        pytest.skip("picklegate is installed system-wide")
    stage({"training_args.bin": sample("hub/custom-args/training_args.bin")})
    command = fix_command(refused())
    assert "pre-commit-home" in command
    assert shell(command).code == 0
    accepted()


def test_each_way_of_committing_judges_what_it_commits(install):
    install(settings="exclude: ^fixtures/")
    commit({"a.pkl": GOOD, "b.pkl": GOOD})
    write("a.pkl", BAD)
    assert "]: a.pkl" in refused("commit", "-qam", "all")
    git("add", "a.pkl")
    write("b.pkl", GOOD + b"\n")
    accepted("commit", "-qm", "partial", "b.pkl")
    write("a.pkl", GOOD)
    assert "]: a.pkl" in refused()
    git("reset", "-q", "--hard")
    stage({"fixtures/bad.pkl": BAD})
    accepted()
    stage(
        {"--help": "text", "--allow-missing": "text", "c.bin": sample("nopickle/lfs_pointer.bin")}
    )
    assert "]: c.bin" in refused()


@posix_only
def test_commands_work_from_the_folder_that_the_commit_was_made_in(install, monkeypatch):
    install()
    stage({"sub/bad.pkl": BAD})
    monkeypatch.chdir("sub")
    (removal,) = [line for line in refused().splitlines() if "git rm" in line]
    assert shell(removal).code == 0 and git("ls-files") == ""


def test_files_that_pre_commit_sets_aside_are_counted(install):
    install(settings="exclude: ^fixtures/, verbose: true")
    stage({"fixtures/bad.pkl": BAD, "mod\u00e8le.pkl": GOOD})
    outcome = attempt()
    assert outcome.code == 0 and "1 passed; 1 other file set aside" in outcome.out


@posix_only
def test_a_plain_git_hook_judges_all_that_is_staged(repo):
    write(".git/hooks/pre-commit", "#!/bin/sh\nexec picklegate hook\n")
    os.chmod(".git/hooks/pre-commit", 0o755)
    commit({"m.pkl": GOOD})
    write("m.pkl", BAD)
    assert "]: m.pkl" in refused("commit", "-qam", "all")
    stage({"notes.txt": ""})
    accepted()


@posix_only
def test_the_command_printed_for_commit_all_leaves_older_files_alone(install):
    install()
    commit({"old.pkl": naming("old.Net"), "m.pkl": GOOD})
    write("m.pkl", naming("new.Net"))
    assert shell(fix_command(refused("commit", "-qam", "all"))).code == 0
    accepted("commit", "-qam", "all")
    assert "old.Net" not in git("show", "HEAD:.picklegate.yaml")


def test_deleting_the_policy_rechecks_everything(install):
    install()
    commit({"net.pkl": naming("a.Net"), ".picklegate.yaml": "allow: [a.Net]"})
    git("rm", "-q", ".picklegate.yaml")
    assert "]: net.pkl" in refused()
    assert "]: net.pkl" in run("pre-commit", "run").out


@pytest.mark.parametrize("settings", ["", "exclude: yaml$"])
def test_a_stricter_policy_rechecks_once_when_the_names_are_split(install, settings):
    install(settings=settings)
    commit({"net.pkl": naming("a.Net"), ".picklegate.yaml": "allow: [a.Net]"})
    for number in range(1500):
        write(f"many/{number:0100}", "")
    write(".picklegate.yaml", "allow: []")
    git("add", ".")
    for _ in range(2):
        report = attempt().out
        assert report.count("picklegate: ") > 1 and report.count("every tracked file") == 1
        assert "net.pkl" in report


@pytest.mark.parametrize("conflict", [False, True])
def test_merges(install, conflict):
    install("pre-commit", "pre-merge-commit")
    git("checkout", "-qb", "topic")
    commit({"bad.pkl": BAD, "notes": "theirs"})
    git("checkout", "-q", "main")
    commit({"notes" if conflict else "other": "ours"})
    if conflict:
        assert "CONFLICT" in attempt("merge", "topic").out
        stage({"notes": "both"})
        assert "]: bad.pkl" in refused()
    else:
        assert "]: bad.pkl" in refused("merge", "--no-edit", "topic")


def test_the_manual_stage_and_named_files(install):
    install()
    commit({"bad.pkl": BAD, "good.pkl": GOOD})
    assert run("pre-commit", "run", "--hook-stage", "manual", "--all-files").code == 1
    assert run("pre-commit", "run", "--files", "good.pkl").code == 0


def test_a_push_judges_the_pushed_commit_whatever_is_on_disk(install):
    git("init", "-q", "--bare", "../remote")
    git("remote", "add", "origin", "../remote")
    install("pre-push", settings="stages: [pre-push]")
    git("checkout", "-qb", "topic")
    commit({"bad.pkl": BAD})
    git("checkout", "-q", "main")
    assert "]: bad.pkl" in refused("push", "origin", "topic")  # with its root commit
    accepted("push", "origin", "main")
    assert "]: bad.pkl" in refused("push", "origin", "topic")


@needs_lfs
def test_the_documented_pre_push_set_up_uploads_lfs_objects(install, repo):
    git("init", "-q", "--bare", "../remote")
    git("remote", "add", "origin", (repo.parent / "remote").as_uri())
    git("lfs", "install", "--local")
    git("lfs", "track", "*.pt")
    install("pre-push", settings="stages: [pre-push]")
    commit({"good.pt": GOOD, ".gitattributes": (repo / ".gitattributes").read_bytes()})
    accepted("push", "origin", "main")
    assert any(path.is_file() for path in (repo.parent / "remote/lfs/objects").rglob("*"))
    commit({"bad.pt": BAD})
    assert "]: bad.pt" in refused("push", "origin", "main")


def test_under_prek(repo, release, monkeypatch):
    monkeypatch.setenv("PREK_HOME", str(release.parent / "prek-home"))
    stage(
        {CONFIG: f"repos:\n- repo: {release.as_uri()}\n  rev: v0\n  hooks: [{{id: picklegate}}]\n"}
    )
    commit({"model.pkl": GOOD})
    assert run("prek", "install").code == 0
    write("model.pkl", BAD)
    assert "]: model.pkl" in refused("commit", "-qam", "all")
    write("model.pkl", GOOD + b"\n")
    accepted("commit", "-qam", "all")


@pytest.mark.parametrize("is_linked_worktree", [False, True])
def test_under_prek_in_a_nested_project(repo, release, monkeypatch, is_linked_worktree):
    monkeypatch.setenv("PREK_HOME", str(release.parent / "prek-home"))
    nested = f"repos:\n- repo: {release.as_uri()}\n  rev: v0\n  hooks: [{{id: picklegate}}]\n"
    own_policy = "allow: [{global: a.Net, paths: [/ml/net.pkl]}]"
    commit({CONFIG: "repos: []\n", f"ml/{CONFIG}": nested, ".picklegate.yaml": own_policy})
    assert run("prek", "install").code == 0
    if is_linked_worktree:
        git("worktree", "add", "-q", "../linked")
        monkeypatch.chdir("../linked")

    stage({"ml/model.pkl": BAD, "ml/net.pkl": naming("a.Net")})
    report = refused()
    assert "]: ml/model.pkl" in report and "net.pkl" not in report
    assert "]: ml/model.pkl" in refused("commit", "-qam", "all")
    (removal,) = [line for line in report.splitlines() if "git rm" in line]
    assert shell(removal).code == 0
    accepted()
