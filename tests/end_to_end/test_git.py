import os
import random
import re
import shutil
import sys

import pytest

from tests.support import (
    BAD,
    COMMAND,
    GOOD,
    check,
    commit,
    git,
    naming,
    picklegate,
    policy,
    posix_only,
    run,
    stage,
    torch_zip,
    write,
)

POLICY = ".picklegate.yaml"


@pytest.fixture(params=["sha1", "sha256"])
def any_repo(request):
    git("init", "-q", f"--object-format={request.param}")


def make_sparse(pattern):
    git("sparse-checkout", "init", "--no-cone")
    git("sparse-checkout", "set", pattern)


def test_staged_bytes_are_judged_with_the_staged_policy(any_repo):
    stage({"bad.pkl": BAD, "good.pkl": GOOD, "net.pkl": naming("a.Net")})
    write("bad.pkl", GOOD)
    write("good.pkl", BAD)
    policy("allow: [a.Net]")
    outcome = check("--staged")
    assert outcome.failed == ["bad.pkl", "net.pkl"]
    assert "not staged" in outcome.json["warnings"][0]["message"]
    assert "untracked" in check("--all").json["warnings"][0]["message"]
    git("add", POLICY)
    policy("{broken")
    assert check("--staged").failed == ["bad.pkl"]


def test_a_range_is_judged_by_its_end_since_it_left_its_start(any_repo):
    commit({"old.pkl": BAD})
    git("checkout", "-qb", "topic")
    commit({"net.pkl": naming("a.Net"), "new.pkl": BAD, POLICY: "allow: [a.Net]"})
    git("checkout", "-q", "main")
    commit({"old.pkl": GOOD})
    outcome = check("--from-ref", "main", "--to-ref", "topic")
    assert (sorted(outcome.files), outcome.failed) == ([POLICY, "net.pkl", "new.pkl"], ["new.pkl"])
    by_main = check("--from-ref", "main", "--to-ref", "topic", "--policy-ref", "main")
    assert by_main.failed == ["net.pkl", "new.pkl"]
    for ref in ("nowhere", "--output=x"):
        assert "is not a commit" in picklegate("check", f"--from-ref={ref}").err


def test_renames_count_and_deletions_do_not(repo):
    commit({"a.pkl": BAD, "b.pkl": BAD + b"\n"})
    git("mv", "a.pkl", "moved.pkl")
    git("rm", "-q", "b.pkl")
    assert list(check("--staged").files) == ["moved.pkl"]


@posix_only
def test_links_and_submodules_are_skipped_but_a_named_link_is_followed(repo):
    write("../outside.pkl", BAD)
    os.symlink("../outside.pkl", "link.pkl")
    git("add", "link.pkl")
    git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},vendor")
    for scope in ("--staged", "--all"):
        reasons = {path: file["reason"] for path, file in check(scope).files.items()}
        assert reasons == {"link.pkl": "a symbolic link", "vendor": "a submodule"}
    assert check("link.pkl").code == 1


@posix_only
def test_any_name_from_any_folder(repo, monkeypatch):
    names = ["a b.pkl", "line\nbreak", "-n", "--help", ":(top)x", "é.pkl", "*", "sub/in.pkl"]
    names += ["\udcff.pkl"] if sys.platform == "linux" else []
    stage(dict.fromkeys(names, BAD))
    git("config", "diff.relative", "true")
    assert picklegate("hook", "--format", "json", *names).failed == sorted(names)
    monkeypatch.chdir("sub")
    assert check("--staged").failed == check("--all").failed == sorted(names)
    assert check("in.pkl").failed == ["sub/in.pkl"]


@posix_only
@pytest.mark.parametrize("count", [0, 30])
def test_a_name_with_a_tab_does_not_stand_in_for_another(repo, count):
    stage({f"{number}.txt": "text" for number in range(count)} | {"m.pkl": BAD, "z\tm.pkl": GOOD})
    stage({f"z\t{POLICY}": "exclude: [m.pkl]"})
    assert check("--staged").failed == ["m.pkl"]


def test_linked_worktrees_and_sparse_checkouts(repo, monkeypatch):
    commit({"far/bad.pkl": BAD, "near/net.pkl": naming("a.Net"), POLICY: "allow: [a.Net]"})
    git("worktree", "add", "-q", "../linked")
    monkeypatch.chdir("../linked")
    make_sparse("/near")
    assert not os.path.exists("far") and not os.path.exists(POLICY)
    assert check("--all").failed == check("far").failed == ["far/bad.pkl"]
    stage({"near/new.pkl": BAD})
    assert check("--staged").failed == ["near/new.pkl"]


def test_a_relative_index_counts_from_the_root(repo, monkeypatch):
    commit()
    stage({"sub/bad.pkl": BAD})
    monkeypatch.chdir("sub")
    monkeypatch.setenv("GIT_INDEX_FILE", ".git/index")
    assert picklegate("hook", "--format", "json", "bad.pkl").failed == ["sub/bad.pkl"]


@pytest.mark.parametrize("command", [["hook"], ["check", "--staged"], ["check", "--all"]])
def test_a_named_index_that_is_missing_is_an_error_once_there_are_commits(repo, command):
    elsewhere = {"GIT_INDEX_FILE": ".git/other"}
    assert run(*COMMAND, *command, env=elsewhere).code == 0
    commit({"bad.pkl": BAD})
    outcome = run(*COMMAND, *command, env=elsewhere)
    assert outcome.code == 2 and "GIT_INDEX_FILE" in outcome.err


def test_replace_refs_do_not_swap_the_content(repo):
    stage({"bad.pkl": BAD, "good.pkl": GOOD})
    git("replace", git("rev-parse", ":bad.pkl"), git("rev-parse", ":good.pkl"))
    assert check("--staged").failed == ["bad.pkl"]


def test_a_partial_clone_stays_off_the_network_unless_asked(repo, monkeypatch):
    commit({"far/bad.pkl": BAD, "far/code.py": "x = 1"})
    git("config", "uploadpack.allowFilter", "true")
    git("clone", "-q", "--filter=blob:none", "--sparse", repo.as_uri(), "../partial")
    monkeypatch.chdir("../partial")
    assert check("--all").verdicts == {("content-missing", None)}
    assert check("--all", "--fetch").verdicts == {("dangerous", "os.system")}


@pytest.mark.parametrize(
    ("new", "rechecks"),
    [
        ("allow: [a.Net, b.C]\nexclude: [x, y]\npresets: [sklearn]", False),
        ("exclude: [x]\nallow: [{global: a.Net, reason: ours}]  # reordered", False),
        ("exclude: [x]", True),
        ("allow: [a.Net]", True),
        ("allow: [a.Net]\nexclude: [x, '!x/y']", True),
        ("allow: [{global: a.Net, paths: [z]}]\nexclude: [x]", True),
        ("allow: [{global: a.Net, expires: 2099-01-01}]\nexclude: [x]", True),
        *(
            (f"allow: [a.Net]\nexclude: [x]\n{more}", True)
            for more in ("deny: [q.R]", "defaults: false", "no-pickle: [n*]", "limits: {depth: 2}")
        ),
        ("allow: [a.Net]\nexclude: [x]\nno-pickle: [z]", False),
        (None, True),
    ],
)
def test_only_a_stricter_policy_rechecks_every_file(repo, new, rechecks):
    commit({"net.pkl": naming("a.Net"), POLICY: "allow: [a.Net]\nexclude: [x]"})
    stage({POLICY: new}) if new else git("rm", "-q", POLICY)
    assert ("net.pkl" in check("--staged").files) == rechecks
    commit()
    assert ("net.pkl" in check("--from-ref", "HEAD~").files) == rechecks


def test_the_report_shows_what_a_change_newly_permits(repo):
    commit({POLICY: "deny: [x.Y]\nallow: [old.Name]"})
    stage({POLICY: "presets: [pandas]\nallow: [old.Name, a.*]\nexclude: [models/]"})
    report = picklegate("check", "--staged").out
    for expected in (
        "preset pandas",
        ":2: the policy now allows a.*",
        "excludes models/",
        "stops denying x.Y",
    ):
        assert expected in report
    assert "old.Name" not in report


def test_the_number_of_git_processes_does_not_grow_with_the_files(repo, tmp_path):
    def processes(count):
        stage({f"{count}/{number}.pkl": GOOD + bytes([32] * number) for number in range(count)})
        trace = tmp_path / f"trace{count}"
        assert run(*COMMAND, "check", "--staged", env={"GIT_TRACE": str(trace)}).code == 0
        return trace.read_text().count("built-in: git")

    assert processes(1) == processes(60) < 12


def test_a_commit_without_a_checkpoint_starts_four_git_processes(repo, tmp_path):
    attributes = "* text=auto eol=lf\n*.pt filter=lfs diff=lfs merge=lfs -text\n"
    commit({POLICY: "allow: [a.Net]", ".gitattributes": attributes})
    stage({"train.py": "x = 1"})
    trace = tmp_path / "trace"
    variables = {"GIT_TRACE": str(trace), "GIT_INDEX_FILE": ".git/index", "PRE_COMMIT": "1"}
    assert run(*COMMAND, "hook", "train.py", env=variables).code == 0
    commands = re.findall(r"built-in: git (\S+)", trace.read_text())
    assert sorted(commands) == ["cat-file", "config", "diff", "ls-files"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
@pytest.mark.parametrize("on_disk", [True, False])
def test_a_large_blob_needs_little_memory(repo, on_disk):
    import resource

    git("config", "core.compression", "0")
    git("config", "core.bigFileThreshold", "1m")
    stage({"big.pt": torch_zip(BAD, [random.Random(0).randbytes(1 << 20) * 120])})
    if not on_disk:
        with open("big.pt", "r+b") as file:
            file.write(b"same size, other content".ljust(200))
    outcome = run(
        *COMMAND, "check", "--staged", "--format", "json",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (80 << 20, 80 << 20)),
    )  # fmt: skip
    assert outcome.verdicts == {("dangerous", "os.system")}


HIDDEN = b"U\x02osU\x06system\x93)R."
REWRITES = {
    "working-tree-encoding=ISO-8859-1": BAD.decode("latin-1").encode(),
    # The payload is inside a string, until the checkout's longer text pushes it out.
    "ident": b"\x80\x02U\x2f$Id$" + HIDDEN.ljust(43) + b".",
    "text eol=crlf": b"U\x20" + b"\n" * 16 + HIDDEN + b".",
}


@pytest.mark.parametrize("attribute", REWRITES)
def test_attributes_cannot_turn_a_clean_blob_into_a_bad_checkout(repo, attribute):
    commit({"m.pkl": REWRITES[attribute], "honest.pkl": b"ccollections\nCounter\n)R."})
    assert check("--from-ref", "0" * 40).code == 0
    stage({".gitattributes": f"*.pkl {attribute}\n"})
    assert check("--staged").failed == ["m.pkl"]
    commit()
    git("rm", "-q", ".gitattributes")
    assert check("--from-ref", "HEAD~").verdicts == {("dangerous", "os.system")}


def test_a_macro_in_one_attributes_file_rewrites_by_another(repo):
    commit({".gitattributes": "[attr]dos text eol=crlf\n", "a/.gitattributes": "*.pkl dos\n"})
    stage({"a/m.pkl": REWRITES["text eol=crlf"]})
    assert check("--staged").failed == ["a/m.pkl"]


def test_attributes_apply_outside_a_sparse_checkout(repo):
    commit({"far/m.pkl": REWRITES["text eol=crlf"], "near/x": ""})
    git("sparse-checkout", "init", "--cone")
    git("sparse-checkout", "set", "near")
    stage({".gitattributes": "*.pkl text eol=crlf\n"})
    assert check("--staged").failed == ["far/m.pkl"]
    git("reset", "-q", "--hard")
    git("sparse-checkout", "disable")
    commit({"far/.gitattributes": "*.pkl text eol=crlf\n"})
    git("sparse-checkout", "init", "--cone")
    git("sparse-checkout", "set", "near")
    assert check("--from-ref", "HEAD~").failed == ["far/m.pkl"]


def test_a_treeless_clone_stays_off_the_network_unless_asked(repo, monkeypatch):
    commit({"a/old.pkl": BAD})
    commit({"a/new.pkl": BAD})
    git("config", "uploadpack.allowFilter", "true")
    git("clone", "-q", "--filter=tree:0", repo.as_uri(), "../partial")
    monkeypatch.chdir("../partial")
    objects = git("count-objects", "-v")
    assert "run with `--fetch`" in check("--from-ref", "HEAD~").err
    assert git("count-objects", "-v") == objects
    assert check("--from-ref", "HEAD~", "--fetch").failed == ["a/new.pkl"]


def test_gits_own_hint_is_kept_when_it_refuses(repo, monkeypatch):
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    if run("git", "status").code == 0:
        pytest.skip("this git does not check who owns a repository")
    assert "git config --global --add safe.directory" in picklegate("check").err


@posix_only
def test_a_git_that_is_too_old_is_named_as_the_cause(repo, tmp_path, monkeypatch):
    stage({"m.pkl": GOOD})
    old = 'case "$*" in *version) echo git version 2.17.1;; *ls-files*) exit 129;;'
    write(tmp_path / "bin/git", f'#!/bin/sh\n{old} *) exec "{shutil.which("git")}" "$@";; esac\n')
    (tmp_path / "bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert "git 2.17 is too old; install git 2.30 or later" in picklegate("check").err
