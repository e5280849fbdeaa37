"""The kept originals, and the way back that `fix --convert` prints."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support import (
    ROOT,
    check,
    commit,
    git,
    naming,
    needs_lfs,
    picklegate,
    run,
    shell,
    stage,
    torch_zip,
    write,
)
from tests.swap.runs import (
    ARGUMENTS,
    OTHER_ARGUMENTS,
    POLICY,
    RNG_STATE,
    converted_lengths,
    kept,
    save_model,
    state,
    way_back,
)


def convert(*arguments):
    outcome = picklegate("fix", "--convert", *arguments)
    assert outcome.code == 0, outcome
    return way_back(outcome.out)


def save_a_run():
    save_model(1, shards=2)
    write("m/training_args.bin", ARGUMENTS)
    write("m/rng_state.pth", RNG_STATE)
    write("own.pkl", naming("pkg.Net"))


@pytest.mark.parametrize("policy", [None, "# ours\r\nallow: [a.B]"])
@pytest.mark.parametrize("how", ["untracked", "staged", "committed", "edited"])
def test_the_way_back_restores_the_work_tree_the_index_and_the_policy(repo, how, policy):
    save_a_run()
    os.chmod("m/training_args.bin", 0o755)
    if policy:
        write(POLICY, policy)
    if how != "untracked":
        git("add", "-A")
    if how in ("committed", "edited"):
        commit()
    if how == "edited":
        write("m/training_args.bin", OTHER_ARGUMENTS)
    before = state()
    command = convert(".")
    converted = state()
    assert converted != before
    assert shell(command + " --dry-run").code == 0 and state() == converted
    assert shell(command, cwd="m").code == 0
    assert state() == before


@needs_lfs
def test_it_works_after_a_commit_and_after_git_has_pruned_the_originals(repo):
    git("lfs", "install", "--local")
    commit({".gitattributes": "*.bin filter=lfs diff=lfs merge=lfs -text"})
    save_a_run()
    git("add", "-A")
    before = state()
    command = convert()
    commit()
    git("gc", "-q", "--prune=now")
    shutil.rmtree(".git/lfs/objects")
    assert shell(command).code == 0
    assert state() == before
    os.unlink("m/training_args.bin")
    git("checkout", "m/training_args.bin")
    assert Path("m/training_args.bin").read_bytes() == ARGUMENTS


def test_runs_are_undone_latest_first_and_newer_work_is_never_overwritten(repo):
    save_model(1)
    git("add", "-A")
    first_state, first = state(), convert()
    save_model(2)
    git("add", "-A")
    second_state, second = state(), convert()
    latest = state()
    refused = shell(first)
    assert refused.code == 1 and "has changed since" in refused.err and state() == latest
    assert shell(second).code == 0 and state() == second_state
    assert "m/pytorch_model.bin has changed since" in shell(first).err
    os.rename("m/pytorch_model.bin", "../newer.bin")
    assert shell(first).code == 0 and state() == first_state


@pytest.mark.parametrize("shards", [1, 2])
def test_after_undoing_a_retraining_the_old_weights_cannot_be_committed_unnoticed(repo, shards):
    save_model(1)
    git("add", "-A")
    convert()
    commit()
    save_model(2, shards)
    git("add", "-A")
    assert shell(convert()).code == 0
    assert converted_lengths() == [1]
    assert check("--staged").verdicts == {("stale-conversion", None)}
    convert()
    assert converted_lengths() == [2] * shards


@pytest.mark.parametrize("edits_policy", [False, True])
def test_a_second_undo_says_that_nothing_had_to_change(repo, edits_policy):
    save_a_run()
    git("add", "-A")
    command = convert()
    if edits_policy:
        stage({POLICY.name: POLICY.read_text() + "deny: [pkg.Bad]\n"})
    assert "restored m/training_args.bin" in shell(command).out
    undone = state()
    again = shell(command)
    assert (again.code, state()) == (0, undone)
    assert again.out == "Nothing had to change: the files are already as that run found them.\n"

    git("rm", "--cached", "-q", "m/training_args.bin")
    assert shell(command).out.count("restored") == 1 and state() == undone


@pytest.fixture
def run_of_release_0_3_0(repo):
    """It converted `save_model(1)` and the arguments, and listed both under `no-pickle`."""
    released = ROOT / "tests/data/released-509e527/runs"
    shutil.copytree(released / "m", "m")
    shutil.copy(released / "picklegate.yaml", POLICY)
    shutil.copytree(released / "originals", ".git/picklegate/originals")
    git("add", "-A")
    commit()
    (record,) = (released / "originals").glob("*.json")
    return f"picklegate fix --undo {record.stem}"


def test_a_run_of_release_0_3_0_is_undone(run_of_release_0_3_0):
    assert shell(run_of_release_0_3_0).code == 0
    assert sorted(os.listdir("m")) == ["config.json", "pytorch_model.bin", "training_args.bin"]
    assert Path("m/training_args.bin").read_bytes() == ARGUMENTS
    assert POLICY.read_text() == "# ours\n" and git("diff") == ""


def test_later_edits_of_the_policy_stay(run_of_release_0_3_0):
    write(POLICY, POLICY.read_text() + "deny: [pkg.Bad]\n")
    assert "copies differ" in shell(run_of_release_0_3_0).err
    git("add", POLICY)
    assert shell(run_of_release_0_3_0).code == 0
    assert "pkg.Bad" in git("show", f":{POLICY}") and "training_args" not in POLICY.read_text()
    assert {rule for rule, _ in check("--staged").verdicts} == {"not-allowed"}


def test_line_ends_that_a_change_of_branch_brings_are_no_edit(repo):
    git("config", "core.autocrlf", "true")
    commit()
    git("switch", "-qc", "models")
    stage({"training_args.bin": ARGUMENTS, "own.pkl": torch_zip(naming("pkg.Net"))})
    before = state()
    command = convert()
    commit()
    git("switch", "-q", "main")
    git("switch", "-q", "models")
    assert b"\r\n" in Path("training_args.json").read_bytes()
    assert shell(command).code == 0 and state() == before


def test_each_original_is_kept_once_and_the_space_is_stated(repo):
    for step in (1, 2, 2):
        stage({f"run-{step}/training_args.bin": ARGUMENTS, f"run-{step}/rng_state.pth": RNG_STATE})
        said = " ".join(picklegate("fix", "--convert").out.split())
        assert kept().count(ARGUMENTS) == kept().count(RNG_STATE) == 1
        stated = re.search(r"kept in (\S+), which now holds ([\d,]+) bytes", said)
        assert stated[2] == f"{sum(map(len, kept())):,}"
    shutil.rmtree(stated[1])
    stage({"run-2/training_args.bin": OTHER_ARGUMENTS})
    assert shell(convert()).code == 0


def test_undoing_in_a_merge_conflict_does_not_stage_the_other_sides_weights(repo):
    def train(length):
        save_model(length)
        git("add", "-A")
        convert()
        commit()

    train(1)
    git("switch", "-qc", "theirs")
    train(2)
    git("switch", "-q", "main")
    train(3)
    assert run("git", "merge", "theirs").code == 1
    save_model(4)
    assert shell(convert("m/pytorch_model.bin")).code == 0
    assert converted_lengths() == [3] and git("diff", "HEAD") == git("diff") == ""


def test_a_folder_in_the_place_of_an_original_is_named(repo):
    stage({"training_args.bin": ARGUMENTS})
    command = convert()
    os.mkdir("training_args.bin")
    assert "training_args.bin is not a regular file" in shell(command).err


def test_a_lost_copy_or_an_unknown_run_changes_nothing(repo):
    stage({"training_args.bin": ARGUMENTS})
    command = convert()
    converted = state()
    for path in Path(".git/picklegate/originals").iterdir():
        if path.read_bytes() == ARGUMENTS:
            path.write_bytes(b"")
    assert "missing or damaged" in shell(command).err
    assert f"the latest is {command.split()[-1]}" in picklegate("fix", "--undo", "../x").err
    assert state() == converted
