import errno
import os
import shutil
from pathlib import Path

import pytest

from tests.convert.making import CASES, checkpoint, mapping
from tests.support import BAD, WRITTEN, bare, check, picklegate, policy, posix_only, sample, write


def content_of(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture(autouse=True)
def run(folder):
    shutil.copytree(WRITTEN / "trainer/tf4_numpy1/checkpoint-2", "run")


def export():
    return picklegate("convert", "run", "-o", "out")


def test_a_trainers_output_becomes_ready_for_a_hub():
    shutil.copytree(CASES / "diffusers-fp16", "run/vae")
    write("run/.git/config", "private")
    before = content_of("run")
    outcome, after = export(), content_of("out")
    assert (outcome.code, content_of("run"), check("out").code) == (0, before, 0)
    assert {name for name in after if not name.startswith("vae/")} == {
        *("config.json", "generation_config.json", "trainer_state.json", "training_args.json"),
        *("model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"),
    }
    assert sum(name.startswith("vae/") for name in after) == 4 and not any(
        ".bin" in n for n in after
    )
    assert after["optimizer.pt"] == before["optimizer.pt"]
    assert b"numpy._core" not in after["rng_state.pth"]
    remaining = outcome.out.split("Pickles that remain:\n")[1].splitlines()
    assert [line.split(":")[0].strip() for line in remaining] == [
        "optimizer.pt",
        "rng_state.pth",
        "scheduler.pt",
    ]


def test_a_refused_file_is_converted_or_left_out_by_name():
    write("run/bad.pkl", BAD)
    write("run/mine.pt", sample("torch/checkpoint_namespace.pth.tar"))
    write("run/absent.bin", sample("nopickle/lfs_pointer.bin"))
    outcome = export()
    assert outcome.code == 1 and "bad.pkl: the policy refuses it" in outcome.out
    assert "absent.bin: it is a Git LFS pointer" in outcome.out
    assert {"bad.pkl", "mine.pt", "absent.bin", "mine.plain.pt"} & set(os.listdir("out")) == {
        "mine.plain.pt"
    }


def test_under_no_pickle_no_pickle_remains():
    policy("no-pickle: [run]")
    outcome = export()
    assert outcome.code == 1 and outcome.out.endswith("No pickle remains.\n")
    assert "rng_state.pth" not in os.listdir("out")


def test_a_file_that_has_a_conversions_name_is_kept():
    write("run/model.safetensors", sample("nopickle/model.safetensors"))
    assert "pytorch_model.bin: model.safetensors is already there" in export().out
    assert Path("out/model.safetensors").read_bytes() == sample("nopickle/model.safetensors")


@posix_only
def test_links_are_followed_only_within_the_folder():
    write("private/key", "secret")
    write("run/.git/config", "secret")
    for name, target in {"a": "../private", "b": "../private/key", "c": ".git/config"}.items():
        os.symlink(target, f"run/{name}")
    os.symlink("config.json", "run/d")
    assert export().out.count("a link that leaves the folder") == 3
    assert b"secret" not in content_of("out").values()
    assert not os.path.islink("out/d") and Path("out/d").read_text().startswith("{")


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", ["fsync", "rename"])
def test_the_output_appears_whole_or_not_at_all(monkeypatch, failure, step):
    def fail(*arguments):
        raise failure

    monkeypatch.setattr(os, step, fail)
    assert export().code in (2, 130)
    assert os.listdir() == ["run"]


def test_a_file_that_changes_after_it_was_judged_stops_the_export(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: write("run/scheduler.pt", BAD))
    assert "scheduler.pt changed" in export().err
    assert os.listdir() == ["run"]


@pytest.mark.parametrize(
    "options", [(), ("-o", "run/out"), ("-o", "taken"), ("-o", "out", "--key", "model")]
)
def test_the_output_must_be_a_new_folder_elsewhere(options):
    write("taken/mine", "")
    assert picklegate("convert", "run", *options).code == 2
    assert (sorted(os.listdir()), os.listdir("taken")) == (["run", "taken"], ["mine"])


@posix_only
def test_a_folder_of_links_is_refused_with_the_way_round():
    os.mkdir("snapshot")
    os.symlink("../run/config.json", "snapshot/config.json")
    outcome = picklegate("convert", "snapshot", "-o", "out")
    assert outcome.code == 2 and "cp -RL" in outcome.err and not os.path.exists("out")


def test_two_files_that_would_get_one_name_are_told_so():
    for name in ("a.pt", "a.pth"):
        write(f"twins/{name}", checkpoint(mapping(args=bare("argparse.Namespace") + b"}b")))
    outcome = picklegate("convert", "twins", "-o", "out")
    assert outcome.code == 1 and "another file converts to a.plain.pt" in outcome.out
