"""The kept originals, and the way back that `fix --convert` prints."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support import check, commit, git, naming, needs_lfs, picklegate, shell, stage, write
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
def test_undoing_a_retraining_warns_that_the_old_weights_win(repo, shards):
    save_model(1)
    git("add", "-A")
    assert "warning" not in shell(convert() + " --dry-run").out
    commit()
    save_model(2, shards)
    said = " ".join(shell(convert()).out.split())
    assert "the earlier m/model.safetensors" in said and "take the old weights" in said
    assert converted_lengths() == [1]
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


def test_later_edits_of_the_policy_stay(repo):
    stage({"training_args.bin": ARGUMENTS})
    command = convert()
    write(POLICY, POLICY.read_text() + "deny: [pkg.Bad]\n")
    assert "copies differ" in shell(command).err
    git("add", POLICY)
    assert shell(command).code == 0
    assert "pkg.Bad" in git("show", f":{POLICY}") and "training_args" not in POLICY.read_text()
    assert {rule for rule, _ in check("--staged").verdicts} == {"not-allowed"}


def test_each_original_is_kept_once_and_the_space_is_stated(repo):
    for step in (1, 2, 2):
        stage({f"run-{step}/training_args.bin": ARGUMENTS, f"run-{step}/rng_state.pth": RNG_STATE})
        said = " ".join(picklegate("fix", "--convert").out.split())
        assert kept().count(ARGUMENTS) == kept().count(RNG_STATE) == 1
        stated = re.search(r"kept in (\S+), which now holds ([\d.]+) kB", said)
        assert float(stated[2]) == pytest.approx(sum(map(len, kept())) / 1000, abs=0.06)
    shutil.rmtree(stated[1])
    stage({"run-2/training_args.bin": OTHER_ARGUMENTS})
    assert shell(convert()).code == 0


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
