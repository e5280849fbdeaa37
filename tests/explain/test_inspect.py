import pytest

from tests.convert.making import CASES
from tests.support import (
    BAD,
    WRITTEN,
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
    monkeypatch.setattr("picklegate.explain.decompile.SECONDS", 1)
    write("doubling.pkl", pickled(b"N" + b"2\x86" * 60))
    assert "did not finish" in picklegate("inspect", "doubling.pkl", "--decompile").out


def test_no_snippet_is_offered_for_a_dangerous_or_crafted_name():
    for line in (b"cos\nsystem\n", b"cx;import os\ny\n", b"cimport\ny\n"):
        answer = weights_only(b"\x80\x02" + line + b".")
        assert (answer["verdict"], answer["snippet"]) == ("blocked", None)


def test_a_damaged_or_plain_file_is_explained_too():
    assert "cut off" in picklegate("inspect", WRITTEN / "torch/cut_short.pt").out
    assert "not here" in picklegate("inspect", WRITTEN / "nopickle/lfs_pointer.bin").out
    outcome = picklegate("inspect", WRITTEN / "nopickle/model.onnx", "--format", "json")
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
