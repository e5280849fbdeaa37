"""What `fix --convert` does with files that git, or the file system, treats specially."""

import os
import stat
import zipfile
from pathlib import Path

import pytest

from tests.convert.making import CASES, checkpoint, mapping, tensor
from tests.support import (
    check,
    commit,
    git,
    needs_lfs,
    picklegate,
    posix_only,
    sample,
    shell,
    stage,
    write,
    zipped,
)
from tests.swap.runs import (
    ARGUMENTS,
    OTHER_ARGUMENTS,
    POLICY,
    RNG_STATE,
    converted_lengths,
    save_model,
    staged,
    state,
    way_back,
)


def test_a_folder_that_was_converted_once_and_then_ignored_is_not_staged(repo):
    save_model(1)
    git("add", "-A")
    assert picklegate("fix", "--convert").code == 0
    commit()
    git("rm", "-rq", "--cached", "m")
    commit({".gitignore": "m/"})
    save_model(2)
    before = state()
    assert picklegate("fix", "--convert").code == 0
    assert "ignored by git" in picklegate("fix", "--convert", "m").out
    assert state() == before


def test_an_ignored_policy_is_written_and_not_staged(repo):
    stage({"training_args.bin": ARGUMENTS, ".gitignore": POLICY.name})
    assert "staged it" not in picklegate("fix", "--convert").out
    assert POLICY.exists() and staged() == [".gitignore", "training_args.json"]


@posix_only
def test_hard_linked_inputs_convert_and_outputs_keep_their_permissions(repo):
    save_model(1)
    write("m/rng_state.pth", RNG_STATE)
    os.chmod("m/pytorch_model.bin", 0o600)
    os.chmod("m/rng_state.pth", 0o750)
    os.mkdir("copy")
    for name in os.listdir("m"):
        os.link(f"m/{name}", f"copy/{name}")
    os.link("m/rng_state.pth", "../outside.pth")
    git("add", "-A")
    assert picklegate("fix", "--convert").code == 0
    assert converted_lengths("m") == converted_lengths("copy") == [1]
    assert Path("../outside.pth").read_bytes() == RNG_STATE
    assert stat.S_IMODE(os.stat("copy/model.safetensors").st_mode) == 0o600
    assert stat.S_IMODE(os.stat("copy/rng_state.pth").st_mode) == 0o750
    assert git("diff") == ""


def test_a_damaged_file_is_named_and_the_rest_convert(repo):
    save_model(1, folder="damaged")
    save_model(2)
    with zipfile.ZipFile("damaged/pytorch_model.bin") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    packed = bytearray(zipped(members, zipfile.ZIP_DEFLATED))
    packed[packed.index(b"archive/data/0") + len("archive/data/0")] = 0xFF
    write("damaged/pytorch_model.bin", bytes(packed))
    git("add", "-A")
    outcome = picklegate("fix", "--convert")
    assert outcome.code == 1 and "damaged/pytorch_model.bin was not converted" in outcome.out
    assert converted_lengths() == [2] and "damaged" not in POLICY.read_text()
    assert Path("damaged/pytorch_model.bin").read_bytes() == packed


@pytest.mark.parametrize("mark", ["--skip-worktree", "--assume-unchanged"])
@pytest.mark.parametrize("path", ["training_args.bin", POLICY.name])
def test_a_file_whose_edits_git_does_not_see_is_refused(repo, mark, path):
    commit({"training_args.bin": ARGUMENTS, POLICY.name: "version: 1\n"})
    git("update-index", mark, path)
    write(path, OTHER_ARGUMENTS if path.endswith(".bin") else "allow: [my.Own]\n")
    before = state()
    outcome = picklegate("fix", "--convert")
    assert outcome.code == 1 and "assume-unchanged" in outcome.out + outcome.err
    assert state() == before


def test_a_policy_that_a_sparse_checkout_leaves_out_keeps_its_entries(repo):
    commit({"m/training_args.bin": ARGUMENTS, POLICY.name: "deny: [pkg.Bad]\n"})
    git("sparse-checkout", "set", "--no-cone", "/m/")
    assert picklegate("fix", "--convert").code == 0
    assert {"deny:", "no-pickle:"} <= set(git("show", f":{POLICY}").split())


@posix_only
def test_a_link_that_would_dangle_is_announced(repo):
    save_model(1)
    os.symlink("m/pytorch_model.bin", "latest.bin")
    git("add", "-A")
    for options in (["--dry-run"], []):
        outcome = picklegate("fix", "--convert", *options)
        assert "the link latest.bin leads to m/pytorch_model.bin" in outcome.out
    assert outcome.code == 0 and converted_lengths() == [1]


def test_two_pickles_for_one_output_are_both_left(repo):
    save_model(1)
    save_model(2, shards=2)
    git("add", "-A")
    before = state()
    outcome = picklegate("fix", "--convert")
    assert outcome.code == 1 and outcome.out.count("would become m/model.safetensors too") == 2
    assert state() == before


def test_the_conversion_of_another_model_is_not_replaced(repo):
    stage({POLICY.name: "no-pickle: ['*']\n", "m/a.pt": checkpoint(mapping(a=tensor((1,), (1,))))})
    assert picklegate("fix", "--convert").code == 0
    stage({"m/a.pth": checkpoint(mapping(a=tensor((2,), (1,))))})
    assert "m/a.safetensors is in the way" in picklegate("fix", "--convert").out
    assert converted_lengths() == [1]


@needs_lfs
def test_a_large_output_in_the_place_of_a_pointer_goes_into_lfs_whole(repo):
    git("lfs", "install", "--local")
    commit({".gitattributes": "*.pt filter=lfs diff=lfs merge=lfs -text\n"})
    stage(
        {POLICY.name: "no-pickle: ['*']\n", "a b[1].pt": checkpoint(mapping(a=tensor((1,), (1,))))}
    )
    assert picklegate("fix", "--convert").code == 0
    commit()
    stage({"a b[1].pt": checkpoint(mapping(a=tensor((5000,), (0,))))})
    assert picklegate("fix", "--convert").code == 0
    size = os.path.getsize("a b[1].safetensors")
    assert size > 20_000 and git("show", ":a b[1].safetensors").endswith(f"size {size}")
    assert git("diff") == ""


def test_it_ends_by_listing_the_changes_of_code(repo):
    stage({"best.pt": sample("torch/checkpoint_namespace.pth.tar")})
    stage({POLICY.name: "deny: [argparse.Namespace]\n"})
    outcome = picklegate("fix", "--convert")
    assert outcome.code == check("--staged").code == 0
    ending = outcome.out.partition("Change the code that loads these files:\n")[2]
    assert ending.startswith("    best.pt\n") and "best.plain.pt" in ending
    assert all(line.startswith("    ") for line in ending.splitlines())


def test_no_tensor_is_dropped(repo):
    quantized = CASES / "quantized"
    stage({f"m/{path.name}": path.read_bytes() for path in quantized.iterdir()})
    stage({POLICY.name: "no-pickle: [m/]\n"})
    before = state()
    assert picklegate("fix", "--convert").code == 1 and state() == before


def test_a_single_file_that_was_deleted_for_the_shards_leaves_the_index_too(repo):
    commit({"m/model.safetensors": b"mine"})
    save_model(1, shards=2)
    git("add", "-A")
    assert "delete whichever" in picklegate("fix", "--convert").out
    os.unlink("m/model.safetensors")
    assert picklegate("fix", "--convert").code == 0
    assert "m/model.safetensors" not in git("ls-files").split() and git("diff") == ""


@posix_only
def test_it_works_in_a_linked_work_tree_with_a_policy_outside_it(repo, monkeypatch):
    commit()
    git("worktree", "add", "-q", "../linked")
    monkeypatch.chdir("../linked")
    write("../policy.yaml", "# ours\n")
    stage({":odd/training_args.bin": ARGUMENTS})
    before = state()
    outcome = picklegate("fix", "--convert", "--policy", "../policy.yaml")
    assert outcome.code == 0 and staged() == [":odd/training_args.json"]
    assert "no-pickle" in Path("../policy.yaml").read_text()
    assert shell(way_back(outcome.out)).code == 0
    assert state() == before and Path("../policy.yaml").read_text() == "# ours\n"


def test_a_pickle_that_is_not_checked_out_is_not_answered_with_a_preset(repo):
    commit({"m/training_args.bin": ARGUMENTS, "notes.txt": ""})
    git("sparse-checkout", "set", "--no-cone", "/notes.txt")
    outcome = picklegate("fix", "--convert")
    assert outcome.code == 1 and "not on disk" in outcome.out and not POLICY.exists()
