"""Advice fits where a file lives, and a printed command takes just the files that it showed."""

import hashlib
import os
from pathlib import Path

import pytest

from tests.suggest.test_following import UNRELATED, commands_in, follow, work_tree
from tests.support import (
    BAD,
    check,
    commit,
    git,
    naming,
    needs_lfs,
    paste,
    picklegate,
    policy,
    posix_only,
    run,
    sample,
    shell,
    stage,
    write,
)

ARGUMENTS = sample("hub/sft/training_args.bin")
WEIGHTS = sample("trainer/tf4_numpy1/checkpoint-2/pytorch_model.bin")
MODEL = {"config.json": '{"model_type": "bert"}', "pytorch_model.bin": WEIGHTS}
WITH_NAMESPACE = sample("torch/checkpoint_namespace.pth.tar")


def the_command(report, start):
    (command,) = [each for each in commands_in(report) if each.startswith(start)]
    return command


@posix_only
@pytest.mark.parametrize("way", ["picklegate fix m", "picklegate fix --convert"])
def test_after_a_refused_commit_of_all_edits_older_files_are_left_alone(repo, way):
    commit({**UNRELATED, "m/training_args.bin": "text"})
    write("m/training_args.bin", ARGUMENTS)
    write(".git/hooks/pre-commit", "#!/bin/sh\nexec picklegate hook")
    os.chmod(".git/hooks/pre-commit", 0o755)
    assert shell(the_command(run("git", "commit", "-am", "x").err, way)).code == 0
    assert run("git", "commit", "-am", "x").code == 0
    assert check("old").failed == ["old/legacy.pkl", "old/training_args.bin"]
    assert git("diff", "--name-only", "HEAD~", "--", "old") == ""


def test_the_offered_conversion_leaves_a_passing_model_alone(repo):
    stage({**MODEL, "training_args.bin": ARGUMENTS})
    report = picklegate("check", "--staged").out
    assert follow(the_command(report, "picklegate fix --convert")).code == 0
    assert git("ls-files").split() == [*MODEL, "training_args.json"]


def test_many_files_are_named_in_lines_that_any_shell_takes(repo):
    base = commit(UNRELATED)
    commit({f"{'long' * 40}/{number}.pkl": naming("pkg.Net") for number in range(100)})
    write(f"{'long' * 40}/100.pkl", naming("untracked.Net"))  # so that no pattern will do
    commands = commands_in(picklegate("check", "--from-ref", base, "--verbose").out)
    assert len(commands) == 3 and max(map(len, commands)) < 8191
    assert [follow(command).code for command in commands] == [0, 0, 0]
    assert check("--all").failed == ["old/legacy.pkl", "old/training_args.bin"]


def test_a_runs_many_checkpoints_are_named_by_a_pattern_that_matches_only_them(repo):
    stage({f"run/checkpoint-{step}/training_args.bin": ARGUMENTS for step in range(10)})
    stage({"run/checkpoint-final/training_args.bin": "text", **MODEL})
    command = the_command(picklegate("check", "--staged").out, "picklegate fix --convert")
    assert command.endswith('--convert "run/checkpoint-[0-9]*/training_args.bin"')
    assert follow(command).code == check("--staged").code == 0
    assert len(git("ls-files", "*.bin").split()) == 2


def test_no_conversion_is_offered_whose_result_git_would_ignore(repo):
    stage({".gitignore": "*.json", "training_args.bin": ARGUMENTS})
    report = picklegate("check", "--staged").out
    assert commands_in(report) == ["picklegate fix"]
    assert "git would ignore training_args.json" in " ".join(report.split())


@pytest.mark.parametrize("options", [[], ["--base-policy", "../org.yaml"]])
def test_a_command_from_ci_says_which_base_policy_it_needs(repo, monkeypatch, options):
    write("../org.yaml", "no-pickle: ['**']")
    commit(MODEL)
    monkeypatch.setenv("CI", "true")
    git("config", "picklegate.basePolicy", "../org.yaml")
    report = picklegate("check", "--all", *options).out
    git("config", "--unset", "picklegate.basePolicy")
    assert "the path of your own copy" in " ".join(report.split())
    os.remove("../org.yaml")
    outcome = follow(the_command(report, "picklegate fix --convert"))
    assert outcome.code == 2 and "../org.yaml" in outcome.err


def test_an_output_of_dvc_is_never_sent_to_git(repo):
    write("m.pt", WITH_NAMESPACE)
    digest = hashlib.md5(WITH_NAMESPACE).hexdigest()
    pointer = f"outs:\n- md5: {digest}\n  size: {len(WITH_NAMESPACE)}\n  hash: md5\n  path: m.pt\n"
    stage({"m.pt.dvc": pointer, ".gitignore": "/m.pt"})
    for scope in ("--staged", "m.pt"):
        report = picklegate("check", scope).out
        assert "git " not in report and "fix --convert" not in report
    converted = follow(the_command(report, "picklegate convert"))
    assert converted.code == 0 and "git add" not in converted.out
    assert "fix --convert" not in converted.out


def test_training_arguments_in_dvc_are_not_to_be_taken_out_of_git(repo):
    content = sample("hub/sft/training_args.bin")
    write("training_args.bin", content)
    output = f"md5: {hashlib.md5(content).hexdigest()}, hash: md5, path: training_args.bin"
    stage({"training_args.bin.dvc": f"outs:\n- {{{output}}}\n"})
    (advice,) = check("--staged").files["training_args.bin"]["advice"]
    assert "save JSON instead" in advice and "git rm" not in advice


def test_a_committed_venv_is_offered_exclude_and_no_entries(repo):
    packages = "venv/lib/python3.11/site-packages"
    stage({f"{packages}/a/data.pkl": naming("a.Table"), f"{packages}/b/test.pkl": BAD})
    report = picklegate("check", "--staged").out
    assert commands_in(report) == [] and "code that saves" not in report
    assert check("--staged").findings[0]["fixes"][0]["policy"] == {"exclude": [packages + "/"]}
    assert picklegate("fix").code == 1 and not Path(".picklegate.yaml").exists()
    paste(report)
    assert check("--all").code == 0


@posix_only
@pytest.mark.parametrize("start", [".", "hub", "hub/models--org--name/snapshots/abc"])
@pytest.mark.parametrize("name", ["training_args.bin", "best.pth"])
def test_nothing_is_written_into_the_hubs_cache(folder, monkeypatch, start, name):
    cached = folder / "hub/models--org--name"
    (cached / "snapshots/abc").mkdir(parents=True)
    failing = ARGUMENTS if name.endswith(".bin") else WITH_NAMESPACE
    for number, (path, content) in enumerate({**MODEL, name: failing}.items()):
        write(cached / f"blobs/{number}", content)
        (cached / "snapshots/abc" / path).symlink_to(f"../../blobs/{number}")
    monkeypatch.setenv("HOME", str(folder))
    before = set(work_tree())

    monkeypatch.chdir(start)
    report = picklegate("check", cached / "snapshots/abc").out
    assert " -o " in the_command(report, "picklegate convert") and "vars(args)" not in report
    assert {follow(command).code for command in commands_in(report)} == {0}
    monkeypatch.chdir(folder)
    written = set(work_tree()) - before
    assert written and not any(path.startswith("hub/") for path in written)


def test_a_strangers_files_get_no_advice_about_the_code_that_saves_them():
    write("best.pth", WITH_NAMESPACE)
    write("net.pkl", naming("__main__.Net"))
    write("bad.pkl", BAD)
    about_code = ("vars(args)", "into a module", "code that saves")
    as_owner = " ".join(picklegate("check", ".").out.split())
    assert all(words in as_owner for words in about_code)
    report = picklegate("check", "--no-policy", ".").out
    assert not any(words in " ".join(report.split()) for words in about_code)
    assert commands_in(report) == ["picklegate convert best.pth --to torch --no-policy"]


def test_outside_a_repository_each_command_names_the_policy():
    policy("version: 1\n")
    write("best.pth", WITH_NAMESPACE)
    write("bad.pkl", BAD)
    commands = commands_in(picklegate("check", ".").out)
    assert {command.split()[1] for command in commands} == {"trust", "convert", "fix"}
    assert all(command.endswith(" --policy .picklegate.yaml") for command in commands)


@needs_lfs
def test_a_pointer_on_disk_is_replaced_by_its_content(repo, tmp_path, monkeypatch):
    git("lfs", "install", "--local")
    git("lfs", "track", "*.bin")
    commit({".gitattributes": Path(".gitattributes").read_bytes(), **MODEL})
    git("clone", "-q", repo.as_uri(), tmp_path / "clone")
    monkeypatch.chdir(tmp_path / "clone")
    git("lfs", "install", "--local", "--skip-smudge")
    report = picklegate("check", "pytorch_model.bin").out
    assert shell(the_command(report, "git lfs pull")).code == 0
    assert Path("pytorch_model.bin").read_bytes() == WEIGHTS
