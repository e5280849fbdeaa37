import errno
import gzip
import json
import os
import shlex
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from tests.convert.making import CASES, NAMESPACE, VECTOR, checkpoint, mapping
from tests.support import (
    BAD,
    GOOD,
    GUARD,
    WRITTEN,
    bare,
    check,
    git,
    pickled,
    picklegate,
    policy,
    posix_only,
    sample,
    stage,
    text,
    torch_zip,
    write,
)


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
        *("pytorch_model.bin", "optimizer.pt", "scheduler.pt", "rng_state.pth"),
    }
    vae = [name for name in after if name.startswith("vae/")]
    assert len(vae) == 4 and not any(".bin" in name for name in vae)
    assert after["optimizer.pt"] == before["optimizer.pt"]
    assert b"numpy._core" not in after["rng_state.pth"]
    remaining = outcome.out.split("Pickles that remain:\n")[1].split("\n\n")[0].splitlines()
    assert [line.split(":")[0].strip() for line in remaining] == [
        "optimizer.pt",
        "pytorch_model.bin",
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
    assert outcome.code == 1 and "\nNo pickle remains.\n" in outcome.out
    assert "rng_state.pth" not in os.listdir("out")


def test_the_configured_base_policy_counts(repo):
    write("organisation.yaml", "no-pickle: [scheduler.pt]")
    git("config", "picklegate.basePolicy", "organisation.yaml")
    assert export().code == 1 and "scheduler.pt" not in os.listdir("out")


def test_a_file_that_has_a_conversions_name_is_kept():
    os.remove("run/optimizer.pt")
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
    outcome = export()
    assert outcome.code == 1 and outcome.out.count("a link that leaves the folder") == 3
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


def weights(first):
    return torch_zip(pickled(mapping(w=VECTOR)), [struct.pack("<4f", first, 2, 3, 4)])


def model(first=1):
    return {"m/config.json": '{"model_type": "bert"}', "m/pytorch_model.bin": weights(first)}


def write_model(first=1):
    for path, content in model(first).items():
        write(path, content)


def export_model():
    return picklegate("convert", "m", "-o", "out")


def follow_last_command(outcome):
    command = [line for line in outcome.out.splitlines() if " fix " in line][-1]
    words = shlex.split(command)
    assert picklegate(*words[words.index("fix") :]).code == 0


@pytest.mark.parametrize(
    ("case", "name"), [("quantized", "pytorch_model.bin"), ("setfit", "model_head.pkl")]
)
def test_what_only_its_library_reads_is_kept_whole_or_the_export_fails(case, name):
    shutil.copytree(CASES / case, "m")
    outcome = export_model()
    assert outcome.code == 1 and f"Left out:\n  {name}" in outcome.out
    assert all(path.endswith(".json") for path in content_of("out"))
    follow_last_command(outcome)
    shutil.rmtree("out")
    assert export_model().code == 0 and content_of("out") == content_of("m")


def test_a_file_that_needs_a_change_of_code_is_listed_last_with_how_to_keep_it():
    write("run/mine.pt", sample("torch/checkpoint_namespace.pth.tar"))
    outcome = export()
    last = outcome.out.split("\n\n")[-2]
    assert outcome.code == 1 and "mine.pt -> mine.plain.pt" in last and "args[" in last
    follow_last_command(outcome)
    shutil.rmtree("out")
    assert export().code == 0 and "mine.pt" in os.listdir("out")


def test_the_report_ends_with_the_policy_that_applied(monkeypatch):
    write("downloaded/canary.pkl", GUARD)
    write("downloaded/.picklegate.yaml", 'exclude: ["**"]')
    outside = picklegate("convert", "downloaded", "-o", "out")
    assert outside.code == 1 and "Only for files that you trust" in outside.out
    assert outside.out.endswith("\npicklegate: no policy file, so the defaults applied\n")
    monkeypatch.chdir("downloaded")
    inside = picklegate("convert", ".", "-o", "../other", "--policy", ".picklegate.yaml")
    assert inside.code == 0 and inside.out.endswith("\npicklegate: policy .picklegate.yaml\n")


def test_a_strangers_policy_has_no_say(monkeypatch):
    write("downloaded/canary.pkl", GUARD)
    write("downloaded/.picklegate.yaml", 'exclude: ["**"]')
    monkeypatch.chdir("downloaded")
    unnamed = picklegate("convert", ".", "-o", "../out", names_policy=False)
    assert unnamed.code == 2 and "--no-policy" in unnamed.err and not os.path.exists("../out")
    outcome = picklegate("convert", ".", "-o", "../out", "--no-policy")
    assert outcome.code == 1 and os.listdir("../out") == [".picklegate.yaml"]
    assert " check ./canary.pkl --no-policy\n" in outcome.out and " fix " not in outcome.out


def test_converting_clears_a_secret():
    token = "hf_" + "aB3" * 12
    fields = mapping(hub_token=text(token))
    arguments = bare("transformers.training_args.TrainingArguments") + fields + b"b"
    write("m/training_args.bin", checkpoint(arguments))
    assert ("secret", None) in check("m").verdicts
    assert export_model().code == 0 and os.listdir("out") == ["training_args.json"]
    assert token not in Path("out/training_args.json").read_text() and check("out").code == 0


def test_a_whole_module_is_not_cut_down_unasked():
    state = mapping(_parameters=mapping(w=VECTOR), _buffers=b"}", _modules=b"}")
    write("m/net.pt", checkpoint(bare("mine.Net") + state + b"b"))
    outcome = export_model()
    assert outcome.code == 1 and os.listdir("out") == [] and "not made unasked" in outcome.out


@pytest.mark.parametrize("others", [[], ["m/optimizer.pt"]])
def test_a_pickle_is_left_out_if_its_conversion_agrees_and_both_are_if_they_differ(others):
    write_model()
    for path in others:
        write(path, weights(0))
    picklegate("convert", "m/pytorch_model.bin")
    expected = content_of("m")
    del expected["pytorch_model.bin"]
    assert export_model().code == 0 and content_of("out") == expected
    shutil.rmtree("out")
    write_model(first=9)
    outcome = export_model()
    assert outcome.code == 1 and "its conversion model.safetensors differ" in outcome.out
    assert {"model.safetensors", "pytorch_model.bin"}.isdisjoint(os.listdir("out"))


def test_no_entry_is_offered_for_a_pickle_that_differs_from_its_conversion():
    write("m/args.pt", checkpoint(mapping(args=NAMESPACE, w=VECTOR)))
    assert picklegate("convert", "m/args.pt").code == 0
    write("m/args.pt", checkpoint(mapping(args=NAMESPACE)))
    outcome = export_model()
    assert outcome.code == 1 and "differ" in outcome.out and "picklegate fix" not in outcome.out


def test_a_file_is_left_out_for_its_worst_finding():
    write("m/cut.pkl", GUARD[:-1])
    write("m/two.pkl", GUARD + BAD)
    report = export_model().out
    assert "cut.pkl: it cannot be read" in report and "(dangerous: os.system)" in report


@pytest.mark.parametrize("age", [1, 4_000_000_000])
def test_file_times_decide_nothing(repo, age):
    stage(model())
    assert picklegate("fix", "--convert", "m").code == 0
    write_model(first=9)
    os.utime("m/pytorch_model.bin", (age, age))
    assert export_model().code == 1 and os.listdir("out") == ["config.json"]


def test_earlier_shards_are_not_exported_beside_a_new_single_file():
    shard = "pytorch_model-00001-of-00001.bin"
    write(f"m/{shard}", weights(1))
    write("m/pytorch_model.bin.index.json", json.dumps({"weight_map": {"w": shard}}))
    assert picklegate("convert", f"m/{shard}").code == 0
    os.remove(f"m/{shard}")
    os.remove("m/pytorch_model.bin.index.json")
    write_model(first=9)
    assert export_model().code == 1 and os.listdir("out") == ["config.json"]


@pytest.mark.parametrize(
    ("tree", "options", "outputs"),
    [
        (mapping(w=VECTOR, args=NAMESPACE), ["--to", "torch"], ["net.plain.pt"]),
        (mapping(w=VECTOR, epoch=b"K\x01"), [], ["net.json", "net.safetensors"]),
        (mapping(epoch=b"K\x01"), [], ["net.json"]),
    ],
    ids=["plain", "pair", "json"],
)
def test_each_kind_of_conversion_is_compared_with_its_pickle(tree, options, outputs):
    write("m/net.pt", checkpoint(tree))
    picklegate("convert", "m/net.pt", *options)
    assert export_model().code == 0 and sorted(os.listdir("out")) == outputs
    shutil.rmtree("out")
    write("m/net.pt", weights(9))
    assert export_model().code == 1 and os.listdir("out") == []


def test_a_file_without_a_mark_is_not_compared():
    write_model()
    picklegate("convert", "m/pytorch_model.bin", "-o", "m/model.safetensors")
    write_model(first=9)
    assert export_model().code == 0 and content_of("out") == content_of("m")


def test_a_damaged_file_is_named_and_the_rest_are_converted():
    write_model()
    write("m/cut/pytorch_model.bin", weights(1)[:-30])
    write("m/short/config.json", '{"model_type": "bert"}')
    write("m/short/pytorch_model.bin", torch_zip(pickled(mapping(w=VECTOR)), [b"1234"]))
    outcome = export_model()
    assert outcome.code == 1 and "cut/pytorch_model.bin: it cannot be read" in outcome.out
    assert "short/pytorch_model.bin" in outcome.out and "model.safetensors" in os.listdir("out")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("store.h5", b"\x89HDF\r\n\x1a\n" + bytes(600)),
        ("partly-read.zip", (CASES.parent / "partly-read.zip").read_bytes()),
        ("faces.pth", (CASES / "faces.pth").read_bytes()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("rules", ["presets: []", 'exclude: ["**"]'])
def test_what_was_not_read_is_named_and_not_said_to_hold_no_pickle(name, content, rules):
    policy(rules)
    write_model()
    write(f"m/{name}", content)
    outcome = export_model()
    assert outcome.code == 0 and Path("out", name).read_bytes() == content
    assert f"Not read in full, though they can hold pickles:\n  {name}: " in outcome.out
    assert "No pickle remains" not in outcome.out


@pytest.mark.parametrize("name", ["model.pkl.gz", "notes.gz"])
def test_a_stream_that_breaks_off_is_left_out(name):
    write(f"m/{name}", gzip.compress(GOOD)[:12])
    outcome = export_model()
    assert outcome.code == 1 and f"{name}: it cannot be read" in outcome.out
    assert os.listdir("out") == []


def test_a_pickle_stays_if_its_conversion_cannot_stand_in_for_it():
    before = content_of("run")
    assert picklegate("convert", "run/optimizer.pt").code == 0
    assert picklegate("convert", "run/scheduler.pt", "--to", "torch").code == 0
    assert export().code == 0
    for name in ("optimizer.pt", "scheduler.pt"):
        assert content_of("out")[name] == before[name]


def test_a_pickle_stays_if_half_of_its_conversion_is_gone():
    write("m/net.pt", checkpoint(mapping(w=VECTOR, epoch=b"K\x01")))
    picklegate("convert", "m/net.pt")
    os.remove("m/net.json")
    assert export_model().code == 0 and "net.pt" in os.listdir("out")


def test_a_plain_copy_does_not_take_the_place_of_a_drop_in():
    write_model()
    picklegate("convert", "m/pytorch_model.bin", "--to", "torch")
    assert export_model().code == 0 and "model.safetensors" in os.listdir("out")


@pytest.mark.parametrize("arguments", [["m/pytorch_model.bin"], ["run", "-o", "m/copy"]])
def test_what_a_killed_run_left_is_not_exported(arguments):
    write_model()
    write("m/notes.tmp", "the user's own")
    program = (
        "import os, sys; from picklegate.cli import main\n"
        "os.fsync = lambda _: os._exit(9)\n"
        "main(sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", program, "convert", *arguments]).returncode == 9
    assert len(content_of("m")) == 4
    outcome = export_model()
    assert outcome.code == 0 and "left it unfinished" in outcome.out
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors", "notes.tmp"]


@posix_only
@pytest.mark.parametrize("arguments", [["pytorch_model.bin"], [".", "-o", "../out"]])
@pytest.mark.parametrize("options", [[], ["--no-policy"]])
def test_nothing_runs_that_the_folders_repository_configures(monkeypatch, arguments, options):
    write_model()
    marker = Path("ran").absolute()
    monkeypatch.chdir("m")
    git("init", "-q")
    stage({".gitattributes": "* filter=theirs diff=theirs"})
    git("add", ".")
    for setting in ("core.fsmonitor", "filter.theirs.clean", "filter.theirs.smudge"):
        git("config", setting, f"touch {marker}; cat")
    write("pytorch_model.bin", weights(9))
    assert picklegate("convert", *arguments, *options).code == 0
    assert not marker.exists()


@posix_only
def test_the_copy_is_as_private_as_the_source():
    write_model()
    for path in ("m/config.json", "m/pytorch_model.bin"):
        os.chmod(path, 0o600)
    os.chmod("m", 0o700)
    export_model()
    modes = {
        path.name: path.stat().st_mode & 0o777 for path in [Path("out"), *Path("out").iterdir()]
    }
    assert modes == {"out": 0o700, "config.json": 0o600, "model.safetensors": 0o600}


@posix_only
def test_a_hub_snapshot_is_read_through_its_links_and_never_written_to():
    snapshot = Path("hub/models--a--b/snapshots/c0ffee")
    snapshot.mkdir(parents=True)
    for number, path in enumerate(sorted((CASES / "diffusers-fp16").iterdir())):
        write(f"hub/models--a--b/blobs/{number}", path.read_bytes())
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    before = content_of("hub")
    assert picklegate("convert", snapshot, "-o", "out").code == 0
    assert len(os.listdir("out")) == 4 and not any(".bin" in name for name in os.listdir("out"))
    for inside in ("hub/models--a--b/blobs/new", "hub/models--a--b/snapshots/new", "hub/blobs/a"):
        assert picklegate("convert", snapshot, "-o", inside).code == 2
    assert content_of("hub") == before
