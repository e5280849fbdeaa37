import collections
import hashlib
import pickle

import pytest

from tests.convert.making import CASES
from tests.support import (
    BAD,
    WRITTEN,
    git,
    naming,
    pickled,
    picklegate,
    policy,
    posix_only,
    sample,
    shell,
    torch_zip,
    write,
)


def weights_only(data_pkl):
    write("m.pt", torch_zip(data_pkl))
    return picklegate("inspect", "m.pt", "--format", "json").json["files"][0]["weights_only"]


def test_each_global_comes_with_what_decided_it():
    policy("presets: [huggingface]\nallow:\n  - training.*\ndeny: [torch.device]\n")
    report = picklegate("inspect", WRITTEN / "hub/custom-args/training_args.bin").out
    for expected in (
        "layout: torch-zip",
        "member training_args/data.pkl, byte 0",
        "accelerate.state.PartialState  (preset huggingface)",
        "CustomTrainingArguments  (allowed by .picklegate.yaml:3)",
        "torch.device  (by .picklegate.yaml:4)",
        "add_safe_globals([",
    ):
        assert expected in report


def test_decompiling_shows_python_or_says_that_it_cannot():
    write("bad.pkl", BAD)
    assert "system('true')" in picklegate("inspect", "bad.pkl", "--decompile").out
    legacy = picklegate("inspect", WRITTEN / "torch/state_dict_legacy.pth", "--decompile").out
    assert "_rebuild_tensor_v2(" in legacy
    joblib = picklegate("inspect", WRITTEN / "joblib/pipeline.joblib", "--decompile").out
    assert "fickling cannot decompile" in joblib


def test_a_pickle_that_would_keep_fickling_busy_is_given_up_on(monkeypatch):
    monkeypatch.setattr("picklegate.inspect.decompile.SECONDS", 1)
    write("doubling.pkl", pickled(b"N" + b"2\x86" * 60))
    assert "did not finish" in picklegate("inspect", "doubling.pkl", "--decompile").out


def test_no_snippet_is_offered_for_a_dangerous_or_crafted_name():
    for line in (b"cos\nsystem\n", b"cx;import os\ny\n", b"cimport\ny\n"):
        answer = weights_only(b"\x80\x02" + line + b".")
        assert (answer["verdict"], answer["snippet"]) == ("blocked", None)


def test_a_damaged_or_plain_file_is_explained_too():
    assert "cut off" in picklegate("inspect", WRITTEN / "torch/cut_short.pt").out
    assert "not here" in picklegate("inspect", WRITTEN / "nopickle/lfs_pointer.bin").out
    for name in ("model.onnx", "paths.pth"):
        outcome = picklegate("inspect", WRITTEN / "nopickle" / name, "--format", "json")
        assert (outcome.code, outcome.json["files"][0]["weights_only"]) == (0, None)


@posix_only
@pytest.mark.parametrize("name", ["iter_2.pth", "last.ckpt", "pyannote/pytorch_model.bin"])
def test_the_printed_conversion_runs_and_its_result_loads(name):
    write(name, (CASES / name).read_bytes())
    answer = picklegate("inspect", name, "--format", "json").files[name]["weights_only"]
    assert answer["command"] in picklegate("inspect", name).out
    assert shell(answer["command"]).code == 0
    result = name.rpartition(".")[0] + ".plain.pt"
    assert "(weights_only=True): loads" in picklegate("inspect", result).out


def test_no_conversion_is_suggested_for_a_model_that_it_would_break():
    assert "convert " not in picklegate("inspect", CASES / "thing-seg.pt").out


def test_many_files_get_an_inventory_and_one_answer_for_torch():
    for name in ("state_dict.pt", "state_dict_proto4.pt", "checkpoint_namespace.pth.tar"):
        write(f"run/{name}", sample(f"torch/{name}"))
    write("run/rng_state.pth", sample("trainer/sft_lora/checkpoint-2/rng_state.pth"))
    write("run/notes.txt", "none")
    write("bad.pkl", BAD)
    picklegate("trust", "bad.pkl", "--reason", "Reviewed.")
    outcome = picklegate("inspect", "run", "bad.pkl", "--format", "json")
    rows = {row["global"]: (row["verdict"], row["files"]) for row in outcome.json["inventory"]}
    assert outcome.code == 1 and rows["os.system"] == ("trusted", ["bad.pkl"])
    assert rows["argparse.Namespace"] == ("not-allowed", ["run/checkpoint_namespace.pth.tar"])
    assert len(rows["collections.OrderedDict"][1]) == 4
    summary = outcome.json["weights_only"]
    assert summary["loads"] == ["run/state_dict.pt"]
    assert list(summary["blocked"]) == ["run/state_dict_proto4.pt"]
    assert list(summary["commands"]) == ["run/rng_state.pth", "run/state_dict_proto4.pt"]
    assert "argparse.Namespace" in summary["snippet"] and "UInt32DType" in summary["snippet"]
    printed = picklegate("inspect", "run", "bad.pkl").out
    assert printed.count("add_safe_globals") == 1 and "trusted      os.system" in printed
    assert all(command in printed for command in summary["commands"].values())


def test_a_downloaded_policy_can_be_ignored():
    write("m.pkl", naming("pkg.Net"))
    policy("allow: [pkg.Net]")
    assert "allowed by" in picklegate("inspect", "m.pkl").out
    assert "not-allowed  pkg.Net" in picklegate("inspect", "m.pkl", "--no-policy").out


def test_a_windows_path_is_blocked_elsewhere_and_conversion_leads():
    write("m.pt", (CASES / "model_best.pth.tar").read_bytes())
    answer = picklegate("inspect", "m.pt", "--format", "json").files["m.pt"]["weights_only"]
    assert (answer["verdict"], answer["snippet"]) == ("blocked", None)
    assert "systems other than Windows" in answer["reason"]
    assert "`args.save_dir` is of type `pathlib.WindowsPath`" in answer["objections"]
    printed = picklegate("inspect", "m.pt").out
    assert printed.index("convert m.pt --to torch") < printed.index("picklegate fix")


def test_the_answer_says_which_versions_it_holds_for():
    write("run/m.pt", sample("torch/state_dict.pt"))
    assert "torch 2.13 and 2.14" in picklegate("inspect", "run/m.pt").out
    assert "torch 2.13 and 2.14" in picklegate("inspect", "run").out


def test_an_appended_list_subclass_is_blocked_with_the_version_that_takes_it():
    answer = weights_only(b"\x80\x02cpkg\nHistory\n)\x81K\x01a.")
    assert answer["verdict"] == "blocked" and "from 2.14" in answer["reason"]


def test_one_full_defaultdict_blocks_a_file_that_has_empty_ones_too():
    value = {"empty": collections.defaultdict(list), "full": collections.defaultdict(list, a=[])}
    answer = weights_only(pickle.dumps(value, 2))
    assert answer["verdict"] == "blocked" and "`full`" in answer["reason"]


def test_every_skipped_file_is_named_with_its_reason():
    policy("exclude: [run/old.pkl]")
    write("run/old.pkl", BAD)
    notes = [f"run/notes-{number:02}.txt" for number in range(12)]
    for path in notes:
        write(path, "none")
    skipped = picklegate("inspect", "run").out.partition("Skipped\n")[2].partition("\n\n")[0]
    assert "\n      ".join(["  holds no pickle", *notes]) in skipped
    assert "  excluded by .picklegate.yaml\n      run/old.pkl" in skipped


@pytest.mark.parametrize("path", ["run", "run/faces.pth"])
def test_the_runs_warnings_are_shown(path):
    write("run/faces.pth", (CASES / "faces.pth").read_bytes())
    outcome = picklegate("inspect", path)
    assert outcome.code == 0 and "warning[unknown-format]: run/faces.pth" in outcome.out


def test_the_base_policy_in_gits_configuration_decides(repo):
    write("m.pkl", naming("pkg.Net"))
    write("base.yaml", "deny: [pkg.Net]")
    policy("allow: [pkg.Net]")
    assert picklegate("inspect", "m.pkl").code == 0
    git("config", "picklegate.basePolicy", "base.yaml")
    outcome = picklegate("inspect", "m.pkl")
    assert outcome.code == 1 and "pkg.Net  (by base.yaml:1)" in outcome.out


def test_each_torch_file_in_an_archive_gets_its_verdict():
    write("agent.zip", (CASES / "agent.zip").read_bytes())
    answer = picklegate("inspect", "agent.zip", "--format", "json").files["agent.zip"]
    answer = answer["weights_only"]
    assert answer["verdict"] == "needs-allowlist" and "Float64DType" in answer["snippet"]
    assert answer["members"]["policy.pth"] == "loads"
    assert answer["members"]["policy.optimizer.pth"] == "needs-allowlist"
    assert "policy.optimizer.pth: needs-allowlist" in picklegate("inspect", "agent.zip").out


def test_a_pointer_does_not_load_although_its_content_would(repo):
    content = sample("torch/state_dict.pt")
    oid = hashlib.sha256(content).hexdigest()
    write(f".git/lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}", content)
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize {len(content)}\n"
    write("run/m.pt", pointer)
    for path in ("run", "run/m.pt"):
        printed = picklegate("inspect", path).out
        assert "collections.OrderedDict" in printed and "still a pointer" in printed
        assert "loads" not in printed and "load as they are" not in printed
    write("run/m.pt", content)
    assert "(weights_only=True): loads" in picklegate("inspect", "run/m.pt").out


@pytest.mark.parametrize(
    "path", [CASES.parent / "partly-read.zip", CASES / "faces.pth"], ids=lambda path: path.name
)
@pytest.mark.parametrize("settings", ["", "exclude: [run/]"])
def test_what_was_not_read_is_not_said_to_hold_no_pickle(path, settings):
    policy(settings)
    write(f"run/{path.name}", path.read_bytes())
    for typed in ("run", f"run/{path.name}"):
        printed = picklegate("inspect", typed).out
        assert ("excluded" if settings else "not read") in printed
        assert "no pickle" not in printed and "holds pickles" not in printed


def test_an_excluded_file_is_explained_only_if_it_is_named():
    policy("exclude: [run/]")
    write("run/old.pkl", BAD)
    assert "os.system" in picklegate("inspect", "run/old.pkl").out
    assert "os.system" not in picklegate("inspect", "run").out


def test_a_policy_outside_a_repository_counts_only_if_it_is_named():
    write("m.pkl", naming("pkg.Net"))
    policy("allow: [pkg.Net]")
    outcome = picklegate("inspect", "m.pkl", names_policy=False)
    assert outcome.code == 2 and "--policy" in outcome.err and "--no-policy" in outcome.err


@pytest.mark.parametrize(
    ("path", "route"),
    [
        (CASES / "unpacked/data.pkl", "zipfile -c"),
        (WRITTEN / "torch/dcp/.metadata", "dcp_to_torch"),
    ],
    ids=["unzipped", "distributed"],
)
def test_a_part_of_a_checkpoint_is_named_as_such(path, route):
    answer = picklegate("inspect", path, "--format", "json").json["files"][0]["weights_only"]
    assert answer["verdict"] == "blocked"
    assert "one part of" in answer["reason"] and route in answer["reason"]
