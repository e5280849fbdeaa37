"""What `fix` does with a pickle that was converted before, in this clone or in another."""

import json
import os
import shutil
from pathlib import Path

import pytest

from picklegate import load
from picklegate.core.blobs import CHUNK, BytesBlob
from picklegate.provenance import Provenance, read_provenance
from tests.convert.making import NAMESPACE, checkpoint, header_of, mapping, tensor
from tests.support import (
    ROOT,
    check,
    commit,
    git,
    needs_lfs,
    picklegate,
    posix_only,
    run,
    shell,
    stage,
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
    staged,
    state,
    way_back,
)

PICKLE = "m/pytorch_model.bin"


def convert_and_commit(*paths):
    outcome = picklegate("fix", "--convert", *paths)
    assert outcome.code == 0 and "warning" not in outcome.out, outcome
    assert check("--staged").code == check("--all").code == 0
    commit()
    assert git("status", "--short") == ""


def convert_a_model(length=1, shards=1):
    save_model(length, shards)
    git("add", "-A")
    convert_and_commit()


def test_converting_writes_no_policy(repo):
    write("m/checkpoint-500/training_args.bin", ARGUMENTS)
    write("m/checkpoint-500/rng_state.pth", RNG_STATE)
    convert_a_model()
    assert not POLICY.exists() and not list(Path().rglob("*.bin"))


@pytest.mark.parametrize("ignored", ["", "*.bin"])
@pytest.mark.parametrize("arguments", [[], ["--all"], ["m"], ["*"]])
def test_a_pickle_left_lying_replaces_nothing_until_it_is_named(repo, ignored, arguments):
    convert_a_model(3)
    commit({".gitignore": ignored})
    save_model(2)
    before = state()
    assert picklegate("fix", "--convert", *arguments).code == 1 and state() == before
    convert_and_commit(PICKLE)
    assert converted_lengths() == [2]


@pytest.mark.parametrize(("way", "length"), [("--convert", 2), ("--set-aside", 3)])
def test_a_pattern_names_the_files_that_it_matches(repo, way, length):
    convert_a_model(3)
    save_model(2)
    assert picklegate("fix", way, "*/pytorch_*.bin").code == 0
    assert converted_lengths() == [length] and not Path(PICKLE).exists()


def test_a_committed_pickle_replaces_nothing_until_it_is_named(repo):
    convert_a_model(3)
    save_model(2)
    git("add", "-A")
    commit()
    outcome = picklegate("fix", "--convert")
    assert outcome.code == 1 and "stage the pickle or name it" in outcome.out
    assert converted_lengths() == [3]


@pytest.mark.parametrize("date", [0, 4_000_000_000])
def test_the_time_of_a_staged_pickle_does_not_matter(repo, date):
    convert_a_model()
    save_model(2)
    os.utime(PICKLE, (date, date))
    git("add", "-A")
    convert_and_commit()
    assert converted_lengths() == [2]


def test_the_same_pickle_again_only_goes(repo):
    save_model(1)
    same = Path(PICKLE).read_bytes()
    stage({PICKLE: same, "m/config.json": Path("m/config.json").read_bytes()})
    convert_and_commit()
    before = state()
    stage({PICKLE: same})
    convert_and_commit()
    assert state() == before


@pytest.mark.parametrize("way", ["--convert", "--set-aside"])
@pytest.mark.parametrize("how", ["staged", "untracked", "ignored"])
@pytest.mark.parametrize(
    ("shards", "name"),
    [(1, PICKLE), (2, "m/pytorch_model-00002-of-00002.bin"), (2, f"{PICKLE}.index.json")],
    ids=["single", "shard", "index"],
)
def test_either_way_out_takes_the_whole_model_and_can_be_undone(repo, way, how, shards, name):
    convert_a_model(1, shards)
    save_model(2, shards)
    if how == "staged":
        git("add", "-A")
    if how == "ignored":
        write(".git/info/exclude", "*.bin\n")
    before = state()
    assert picklegate("fix", way, name, "--dry-run").code == 0 and state() == before
    outcome = picklegate("fix", way, name)
    assert outcome.code == check("--staged").code == 0
    assert converted_lengths() == [2 if way == "--convert" else 1] * shards
    assert not list(Path("m").glob("*.bin*")) and ".bin" not in git("ls-files")
    assert picklegate(*way_back(outcome.out).split()[1:]).code == 0 and state() == before


@needs_lfs
@pytest.mark.parametrize(("way", "length"), [("--convert", 3), ("--set-aside", 1)])
def test_either_way_out_works_in_lfs(repo, way, length):
    git("lfs", "install", "--local")
    git("lfs", "track", "*.bin")
    convert_a_model()
    save_model(2)
    git("add", "-A")
    only_staged = Path(PICKLE).read_bytes()
    save_model(3)
    retrained = Path(PICKLE).read_bytes()
    assert check("--staged").verdicts == {("stale-conversion", None)}
    assert picklegate("fix", way, PICKLE).code == check("--staged").code == 0
    assert converted_lengths() == [length] and git("diff") == ""
    assert {only_staged, retrained} <= set(kept())
    assert git("show", ":m/model.safetensors").startswith("version https://git-lfs")


@pytest.mark.parametrize(("way", "length"), [("--convert", 3), ("--set-aside", 1)])
def test_either_way_out_keeps_both_a_staged_pickle_and_a_later_one(repo, way, length):
    convert_a_model()
    save_model(2)
    git("add", "-A")
    first = Path(PICKLE).read_bytes()
    save_model(3)
    second = Path(PICKLE).read_bytes()
    assert picklegate("fix", "--convert").code == 1 and converted_lengths() == [1]
    assert picklegate("fix", way, PICKLE).code == check("--staged").code == 0
    assert converted_lengths() == [length] and {first, second} <= set(kept())


@pytest.mark.parametrize("argument", ["m", "m/absent.bin", "../outside.bin", ".git/config"])
def test_only_files_of_the_work_tree_are_set_aside(repo, argument):
    save_model(1)
    write("../outside.bin", ARGUMENTS)
    before = state()
    outcome = picklegate("fix", "--set-aside", PICKLE, argument)
    assert outcome.code == 2 and argument in outcome.err and state() == before
    assert picklegate("fix", "--set-aside").code == 2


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
        assert not POLICY.exists()


@pytest.mark.parametrize(("before", "after"), [(1, 1), (1, 2), (2, 1), (3, 2)])
def test_earlier_outputs_are_replaced_even_where_their_content_is_not_fetched(repo, before, after):
    convert_a_model(1, before)
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 9000\n"
    commit({path.as_posix(): pointer for path in Path("m").glob("*.safetensors")})
    convert_a_model(2, after)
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
    assert "fix --convert" not in outcome.out + picklegate("check", "--staged").out


def test_a_repository_that_release_0_3_0_converted_carries_on(repo):
    released = ROOT / "tests/data/released-509e527/runs"
    shutil.copytree(released / "m", "m")
    shutil.copy(released / "picklegate.yaml", POLICY)
    git("add", "-A")
    commit()
    earlier = Path("m/training_args.json").read_text()
    write("m/training_args.bin", OTHER_ARGUMENTS)
    convert_a_model(2, shards=2)
    assert converted_lengths() == [2, 2] and Path("m/training_args.json").read_text() != earlier
    assert POLICY.read_bytes() == (released / "picklegate.yaml").read_bytes()


def test_open_clips_weights_cannot_go_stale_unseen(repo):
    name = "m/open_clip_pytorch_model.bin"
    stage({POLICY.name: "no-pickle: [m/]", name: checkpoint(mapping(a=tensor((1,), (1,))))})
    convert_and_commit()
    assert os.listdir("m") == ["open_clip_model.safetensors"]
    write(name, checkpoint(mapping(a=tensor((2,), (1,)))))
    assert check("--staged").verdicts == {("stale-conversion", None)}
    convert_and_commit(name)
    assert converted_lengths() == [2]


@pytest.mark.parametrize("name", ["model.safetensors", "model.converted.safetensors"])
def test_what_an_earlier_fix_stored_still_loads_and_is_compared(repo, name):
    released = ROOT / "tests/data/released/fix-convert"
    arguments = json.loads((released / "training_args.json").read_bytes())
    assert vars(load(released / "training_args.json")) == arguments

    save_model(1)
    write(f"m/{name}", (released / "model.safetensors").read_bytes())
    git("add", f"m/{name}", "m/config.json")
    commit()
    assert check("--staged").code == 0
    save_model(2)
    assert check("--staged").verdicts == {("stale-conversion", None)}
    convert_and_commit(PICKLE)
    assert converted_lengths() == [2]


def test_a_record_is_found_anywhere_in_json_and_other_json_is_not_parsed(monkeypatch):
    source = Provenance("data.pkl", "a" * 64)
    for padding in (0, CHUNK - 8, 2 * CHUNK):
        content = b" " * padding + json.dumps(source.as_metadata()).encode()
        assert read_provenance("data.json", BytesBlob(content)) == source
    monkeypatch.setattr(json, "loads", pytest.fail)
    assert read_provenance("data.json", BytesBlob(b'{"rows": []}')) is None


def with_arguments(length, arguments=NAMESPACE):
    return checkpoint(mapping(w=tensor((length,), (1,)), args=arguments))


@pytest.mark.parametrize("name", ["best", "epoch_3"])
@pytest.mark.parametrize("arguments", [NAMESPACE, b"}"], ids=["still denied", "mended"])
def test_a_plain_copy_is_made_again_after_retraining(repo, name, arguments):
    stage({POLICY.name: "deny: [argparse.Namespace]", f"{name}.pt": with_arguments(1)})
    convert_and_commit()

    write(f"{name}.pt", with_arguments(2, arguments))
    write(f"../{name}.pt", with_arguments(2, arguments))
    assert picklegate("convert", f"../{name}.pt", "--to", "torch").code == 0
    convert_and_commit(f"{name}.pt")
    assert git("ls-files").split() == [POLICY.name, f"{name}.plain.pt"]
    assert Path(f"{name}.plain.pt").read_bytes() == Path(f"../{name}.plain.pt").read_bytes()


def test_an_unmarked_plain_copy_is_made_again_under_no_pickle(repo):
    earlier = with_arguments(1, b"}")
    commit({POLICY.name: "no-pickle: [/best.pt]", "best.plain.pt": earlier})
    stage({"best.pt": with_arguments(2)})
    convert_and_commit()
    assert git("ls-files").split() == [POLICY.name, "best.plain.pt"]
    assert earlier in kept()


@posix_only
def test_where_both_forms_are_committed_the_pickle_stays(repo):
    write("best.pt", with_arguments(1, b"}"))
    assert picklegate("convert", "best.pt").code == 0
    git("add", "-A")
    commit()
    write("best.pt", with_arguments(2, b"}"))
    before = state()
    outcome = picklegate("fix", "--convert", "best.pt")
    assert outcome.code == check("--staged").code == 0 and "Change the code" not in outcome.out
    assert header_of("best.safetensors")["w"]["shape"] == [2]
    assert "best.pt" in staged() and git("diff") == ""
    assert shell(way_back(outcome.out)).code == 0 and state() == before


def test_a_pickle_that_dvc_keeps_stays_beside_its_new_conversion(repo):
    convert_a_model()
    commit({".dvc/config": "", "m/.gitignore": "/pytorch_model.bin"})
    save_model(2)
    convert_and_commit(PICKLE)
    assert converted_lengths() == [2] and Path(PICKLE).exists()


def test_naming_a_pickle_swaps_it_for_the_conversion_just_made(repo):
    commit({"best.pt": with_arguments(1, b"}")})
    assert picklegate("convert", "best.pt").code == 0
    picklegate("fix", "--convert")
    assert staged() == []
    convert_and_commit("best.pt")
    assert git("ls-files").split() == ["best.json", "best.safetensors"]


def test_a_plain_copy_that_is_forbidden_too_is_not_offered(repo):
    stage({POLICY.name: "no-pickle: ['*.pt']", "best.pt": with_arguments(1)})
    write("best.plain.pt", with_arguments(1, b"}"))
    assert "best.pt -> best.safetensors" in picklegate("check", "--staged").out


def test_no_pickle_converts_all_of_a_checkpoint_that_wraps_its_weights(repo):
    wrapped = mapping(epoch=b"K\x03", state_dict=mapping(w=tensor((2,), (1,))))
    stage({POLICY.name: "no-pickle: [m/]", "m/best.pt": checkpoint(wrapped)})
    convert_and_commit()
    assert converted_lengths() == [2] and '"epoch": 3' in Path("m/best.json").read_text()
