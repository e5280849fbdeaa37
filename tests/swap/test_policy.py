"""`fix --convert` records its conversions in the policy, so that no clone lets one go stale."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import yaml

from tests.convert.making import NAMESPACE, checkpoint, mapping, tensor
from tests.support import ROOT, check, commit, git, picklegate, posix_only, run, stage, write
from tests.swap.runs import (
    ARGUMENTS,
    OTHER_ARGUMENTS,
    POLICY,
    RNG_STATE,
    converted_lengths,
    kept,
    save_model,
    staged,
)


def convert_and_commit():
    outcome = picklegate("fix", "--convert")
    assert outcome.code == 0 and "warning" not in outcome.out, outcome
    assert check("--staged").code == check("--all").code == 0
    commit()
    assert git("status", "--short") == ""


def policy():
    return yaml.safe_load(POLICY.read_text())


def test_what_is_replaced_and_what_is_rewritten_get_lasting_patterns(repo):
    save_model(1, folder="run")
    write("run/checkpoint-500/training_args.bin", ARGUMENTS)
    write("run/checkpoint-500/rng_state.pth", RNG_STATE)
    git("add", "-A")
    convert_and_commit()
    assert policy() == {
        "version": 1,
        "no-pickle": [
            "run/checkpoint-*/training_args.bin",
            "run/pytorch_model.bin",
            "run/pytorch_model-*-of-*.bin",
        ],
        "weights-only": ["run/checkpoint-*/rng_state.pth"],
    }
    first = POLICY.read_text()
    stage({"run/checkpoint-900/training_args.bin": ARGUMENTS})
    stage({"run/checkpoint-900/rng_state.pth": RNG_STATE})
    assert picklegate("fix").code == 1
    assert {rule for rule, _ in check("--staged").verdicts} == {"pickle-forbidden", "weights-only"}
    convert_and_commit()
    assert POLICY.read_text() == first


@pytest.mark.parametrize("ignored", ["", "*.bin"])
def test_every_run_says_to_run_it_again_since_an_unstaged_pickle_fails_nothing(repo, ignored):
    save_model(1)
    git("add", "-A")
    stage({".gitignore": ignored})
    for length in (1, 2):
        said = " ".join(picklegate("fix", "--convert").out.split())
        assert "again after every retraining" in said and "old conversion stays in use" in said
        commit()
        save_model(length + 1)
        git("add", "--update")  # as `git commit -a` does
        assert check("--staged").code == 0 and converted_lengths() == [length]


def test_a_pattern_leaves_no_other_tracked_file_failing(repo):
    save_model(1, folder="model-1")
    write("run-1/rng_state.pth", RNG_STATE)
    git("add", "-A")
    commit()
    save_model(2, folder="model-2")
    write("run-2/rng_state.pth", RNG_STATE)
    git("add", "-A")
    convert_and_commit()
    assert "model-2/pytorch_model.bin" in policy()["no-pickle"]
    assert policy()["weights-only"] == ["run-2/rng_state.pth"]
    assert Path("model-1/pytorch_model.bin").exists()


@posix_only
def test_two_clones_take_turns_and_never_commit_a_stale_output(folder):
    git("init", "-q", "--bare", "origin")
    for name in ("ana", "ben"):
        git("clone", "-q", "origin", name)
        write(f"{name}/.git/hooks/pre-commit", "#!/bin/sh\nexec picklegate check --staged")
        os.chmod(f"{name}/.git/hooks/pre-commit", 0o755)
    turns = [("ana", 1, 1), ("ben", 2, 3), ("ana", 3, 2), ("ben", 4, 1)]
    for name, length, shards in turns:
        os.chdir(folder / name)
        if length > 1:
            git("pull", "-q", "origin", "main")
        save_model(length, shards)
        arguments = OTHER_ARGUMENTS if length % 2 else ARGUMENTS
        write("m/training_args.bin", arguments)
        git("add", "-A")
        refused = run("git", "commit", "-m", "train")
        assert refused.code == 1 and "picklegate fix --convert" in refused.err
        assert length == 1 or len(check("--staged").failed) == shards + 1
        assert picklegate("fix", "--convert").code == 0
        git("commit", "-m", "train")
        git("push", "-q", "origin", "main")

        assert git("status", "--short") == "" and not list(Path("m").glob("*.bin*"))
        assert converted_lengths() == [length] * shards
        assert Path("m/model.safetensors.index.json").exists() == (shards > 1)
        write("../expected/training_args.bin", arguments)
        picklegate("convert", "../expected/training_args.bin", "--force")
        expected = json.loads(Path("../expected/training_args.json").read_text())
        assert json.loads(git("show", "HEAD:m/training_args.json")) == expected
        assert not policy().keys() & {"presets", "allow"}


@pytest.mark.parametrize(("before", "after"), [(1, 1), (1, 2), (2, 1), (3, 2)])
def test_earlier_outputs_are_replaced_even_where_their_content_is_not_fetched(repo, before, after):
    save_model(1, before)
    git("add", "-A")
    convert_and_commit()
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 9000\n"
    commit({path.as_posix(): pointer for path in Path("m").glob("*.safetensors")})
    save_model(2, after)
    convert_and_commit()
    assert converted_lengths() == [2] * after


def test_an_output_of_another_writer_is_replaced_only_by_the_policys_choice(repo):
    save_model(1)
    write("m/model.safetensors", b"mine")
    git("add", "-A")
    outcome = picklegate("fix", "--convert")
    assert outcome.code == 1 and "m/model.safetensors is in the way" in outcome.out
    assert not POLICY.exists()

    # Of two files that were committed together, nothing says which is the newer.
    commit({POLICY.name: "no-pickle: [m/pytorch_model.bin]"})
    assert "is in the way" in picklegate("fix", "--convert").out
    save_model(2)
    git("add", "-A")
    convert_and_commit()
    assert converted_lengths() == [2] and b"mine" in kept()


@pytest.mark.parametrize(
    "rule",
    ["weights-only: [m/]", "no-pickle: [m/]", "deny: [torch._utils._rebuild_tensor_v2]"],
)
def test_the_check_offers_each_swap_that_the_policy_forces(repo, rule):
    commit({POLICY.name: rule, "m/model.safetensors": b"unsigned"})
    save_model(2)  # at protocol 4, which `weights_only=True` refuses
    git("add", "-A")
    assert "picklegate fix --convert" in picklegate("check", "--staged").out
    convert_and_commit()
    assert converted_lengths() == [2]


def test_a_conversion_that_cannot_be_made_is_not_answered_with_a_preset(repo):
    stage({"training_args.bin": ARGUMENTS, ".gitignore": "*.json"})
    outcome = picklegate("fix", "--convert")
    assert outcome.code == 1 and "git would ignore training_args.json" in outcome.out
    assert not POLICY.exists() and staged() == [".gitignore", "training_args.bin"]


@pytest.fixture
def converted_by_the_release(repo):
    """Release c23985b wrote no policy. It had converted `save_model(1)` and the other arguments."""
    shutil.copytree(ROOT / "tests/data/released/fix-convert", "m")
    git("add", "-A")
    commit()
    write(".git/picklegate/outputs.json", "{}")
    write(".git/picklegate/originals/20260101-120000-5f3a9c/m/training_args.bin", OTHER_ARGUMENTS)


def test_a_repository_that_the_release_converted_carries_on(converted_by_the_release):
    earlier = Path("m/training_args.json").read_text()
    save_model(2)
    write("m/training_args.bin", ARGUMENTS)
    convert_and_commit()
    assert converted_lengths() == [2] and Path("m/training_args.json").read_text() != earlier
    assert sorted(os.listdir("m")) == ["config.json", "model.safetensors", "training_args.json"]
    (original,) = Path(".git/picklegate/originals").glob("*/m/training_args.bin")
    assert original.read_bytes() == OTHER_ARGUMENTS


def test_one_run_protects_such_a_repository_before_it_is_retrained(converted_by_the_release):
    convert_and_commit()
    save_model(2)
    git("add", "-A")
    assert check("--staged").verdicts == {("pickle-forbidden", None)}


def as_if_pulled(path):
    """Date a file later than every other, as a pull that brought it would."""
    later = time.time() + 60
    os.utime(path, (later, later))


@pytest.mark.parametrize("output", ["m/model.safetensors", "m/training_args.json"])
def test_a_pickle_left_lying_does_not_replace_a_conversion_pulled_since(repo, output):
    save_model(3)
    write("m/training_args.bin", ARGUMENTS)
    git("add", "-A")
    convert_and_commit()
    save_model(2)
    write("m/training_args.bin", OTHER_ARGUMENTS)
    as_if_pulled(output)
    pulled = Path(output).read_bytes()

    exported = picklegate("convert", "m", "-o", "../out")
    assert exported.code == 1 and "remove the stale one" in exported.out
    assert Path(output).name not in os.listdir("../out")
    outcome = picklegate("fix", "--convert")
    assert outcome.code == 1 and f"{output} is newer" in outcome.out
    assert Path(output).read_bytes() == pulled

    os.remove(output)
    convert_and_commit()
    assert converted_lengths() == [2] and Path(output).read_bytes() != pulled


def test_a_newer_conversion_of_the_same_pickle_is_no_obstacle(repo):
    for _ in range(2):
        save_model(1)
        write("m/training_args.bin", ARGUMENTS)
        git("add", "-A")
        convert_and_commit()
        as_if_pulled("m/model.safetensors")
        as_if_pulled("m/training_args.json")


def test_a_pickle_that_was_copied_here_with_its_old_date_is_the_newer(repo):
    save_model(1)
    git("add", "-A")
    convert_and_commit()
    save_model(2)
    os.utime("m/pytorch_model.bin", (0, 0))
    convert_and_commit()
    assert converted_lengths() == [2]


def with_arguments(length, arguments=NAMESPACE):
    return checkpoint(mapping(w=tensor((length,), (1,)), args=arguments))


@pytest.mark.parametrize("name", ["best", "epoch_3"])
@pytest.mark.parametrize("arguments", [NAMESPACE, b"}"], ids=["still denied", "mended"])
def test_a_plain_copy_is_made_again_after_retraining(repo, name, arguments):
    stage({POLICY.name: "deny: [argparse.Namespace]", f"{name}.pt": with_arguments(1)})
    convert_and_commit()
    assert policy()["no-pickle"] == [f"/{name}.pt"]

    write(f"{name}.pt", with_arguments(2, arguments))
    assert f"-> {name}.plain.pt" in picklegate("check", f"{name}.pt").out
    assert picklegate("convert", f"{name}.pt", "--to", "torch", "-o", "../expected.pt").code == 0
    convert_and_commit()
    assert git("ls-files").split() == [POLICY.name, f"{name}.plain.pt"]
    assert Path(f"{name}.plain.pt").read_bytes() == Path("../expected.pt").read_bytes()


def test_a_plain_copy_that_is_forbidden_too_is_not_offered(repo):
    stage({POLICY.name: "no-pickle: ['*.pt']", "best.pt": with_arguments(1)})
    write("best.plain.pt", with_arguments(1, b"}"))
    assert "best.pt -> best.safetensors" in picklegate("check", "--staged").out


def test_no_pickle_converts_all_of_a_checkpoint_that_wraps_its_weights(repo):
    wrapped = mapping(epoch=b"K\x03", state_dict=mapping(w=tensor((2,), (1,))))
    stage({POLICY.name: "no-pickle: [m/]", "m/best.pt": checkpoint(wrapped)})
    convert_and_commit()
    assert converted_lengths() == [2] and '"epoch": 3' in Path("m/best.json").read_text()
