from tests.support import (
    BAD,
    WRITTEN,
    pickled,
    picklegate,
    policy,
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
