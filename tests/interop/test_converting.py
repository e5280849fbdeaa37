"""Converted files, loaded by real safetensors, against what the real loaders return."""

import json
import pickle
import random
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, load_model

from tests.interop.comparing import add_project_code, bits, flatten, model_loaded_by, random_view
from tests.support import ROOT, WRITTEN, manifest, picklegate, torch_zip, zipped

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_converts(path, loaded, *options):
    outcome = picklegate("convert", path, "-o", "out.safetensors", "--force", *options)
    assert outcome.code == 0, outcome.err
    expected = flatten(loaded)
    found = load_file("out.safetensors") if expected else {}
    assert {k: bits(t) for k, t in found.items()} == {k: bits(t) for k, t in expected.items()}


REFUSED = (
    *("all_dtypes", "meta_tensor", "quantized", "torch/sparse", "out_of_band"),
    *("structured", "mixed_arrays"),
)
SAMPLES = [
    row
    for row in manifest(WRITTEN)
    if row["kind"] != "unreadable"
    and "training_args" not in row["path"]
    and "omegaconf" not in row["path"]
    and (
        row["format"] in ("torch-zip", "torch-legacy")
        or row["path"].startswith(("numpy/", "torch/tensor_plain", "joblib/mixed", "joblib/object"))
    )
]


@pytest.mark.parametrize("row", SAMPLES, ids=lambda row: row["path"])
def test_samples(row, monkeypatch):
    add_project_code(monkeypatch)
    path = WRITTEN / row["path"]
    if any(word in row["path"] for word in REFUSED):
        assert picklegate("convert", path, "-o", "out.safetensors").code == 1
    elif "whole_module_custom" in row["path"]:  # It has a tensor outside its state dict.
        assert_converts(path, torch.load(path, weights_only=False), "--drop", "offset")
    elif row["format"].startswith("torch"):
        assert_converts(path, torch.load(path, weights_only=False))
    elif row["format"] == "joblib":
        assert_converts(path, joblib.load(path))
    else:
        assert_converts(path, np.load(path, allow_pickle=True))


@pytest.mark.parametrize("seed", range(30))
def test_random_state_dicts(seed):
    generator = random.Random(seed)
    state = {
        f"layer{n}": {"w": random_view(generator), "more": [random_view(generator)]}
        for n in range(8)
    }
    torch.save(state, "m.pt", pickle_protocol=2 + seed % 4)
    assert_converts("m.pt", torch.load("m.pt", weights_only=False))


@pytest.mark.parametrize("protocol", range(6))
def test_pickled_tensors_and_arrays(protocol):
    cube = np.arange(24_000, dtype=">f4").reshape(20, 30, 40)
    value = {
        "tensor": torch.randn(40, 50).t()[1:],
        "arrays": [cube, np.asfortranarray(cube), cube.astype("<i8").transpose(1, 0, 2), cube[::2]],
        "small": [np.array(True), np.empty((0, 2)), np.ones(2, ">c8"), np.ones(2, np.float16)],
    }
    Path("m.pkl").write_bytes(pickle.dumps(value, protocol))
    assert_converts("m.pkl", value)
    if protocol >= 2:
        joblib.dump(value, "m.joblib.gz", protocol=protocol)
        assert_converts("m.joblib.gz", value)


def test_packed_float4():
    state = {"w": torch.arange(8, dtype=torch.uint8).view(torch.float4_e2m1fn_x2).reshape(2, 4)}
    torch.save(state, "m.pt")
    assert_converts("m.pt", state)


def test_a_big_endian_checkpoint():
    import zipfile

    torch.save(
        {
            "f": torch.randn(5),
            "c": torch.randn(2, dtype=torch.complex64),
            "h": torch.ones(2).half(),
        },
        "m.pt",
    )
    with zipfile.ZipFile("m.pt") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    del members["m/.format_version"]  # it lets torch assume its own alignment
    Path("big.pt").write_bytes(zipped({**members, "m/byteorder": b"big"}, zipfile.ZIP_DEFLATED))
    assert_converts("big.pt", torch.load("big.pt"))


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_whole_module_becomes_its_state_dict(as_zip):
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 3), torch.nn.Linear(3, 3, bias=False), torch.nn.LSTM(3, 2)
    )
    model[1].weight = model[0].weight
    model.register_buffer("cache", torch.ones(1), persistent=False)
    model.queue = [torch.ones(1)]
    torch.save(model, "m.pt", _use_new_zipfile_serialization=as_zip)
    assert_converts("m.pt", model, "--drop", "queue")
    printed = picklegate("convert", "m.pt", "--share-tied", "--drop", "queue").out
    assert "left out: queue" in printed and "note: cache: left out" in printed
    del model[2]
    load_model(model, "m.safetensors", strict=False)
    assert "1.weight" not in load_file("m.safetensors")


@pytest.mark.parametrize("variant", ["", ".fp16"])
@pytest.mark.parametrize("shards", [1, 3])
def test_a_transformers_model_gives_identical_logits(shards, variant):
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, vocab_size=50, n_positions=8)
    model = transformers.GPT2LMHeadModel(config).eval()
    config.architectures = [type(model).__name__]
    config.save_pretrained("model")
    state = model.state_dict()
    names = [f"pytorch_model{variant}-{n:05}-of-{shards:05}.bin" for n in range(1, shards + 1)]
    names = names if shards > 1 else [f"pytorch_model{variant}.bin"]
    weight_map = {key: names[n % shards] for n, key in enumerate(state)}
    for name in names:
        torch.save({key: state[key] for key in state if weight_map[key] == name}, f"model/{name}")
    source = Path("model", names[0] if shards == 1 else f"pytorch_model.bin.index{variant}.json")
    if shards > 1:
        source.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    printed = picklegate("convert", source).out
    for pickled in Path("model").glob("pytorch_model*"):
        pickled.unlink()
    loaded = model_loaded_by(printed)
    tokens = torch.tensor([[1, 2, 3, 4]])
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


def test_training_arguments_match_transformers_own_json():
    arguments = transformers.TrainingArguments("out", hub_token="hf_secret", optim="adafactor")
    torch.save(arguments, "training_args.bin")
    assert picklegate("convert", "training_args.bin").code == 0
    ours = json.loads(Path("training_args.json").read_text())
    theirs = json.loads(arguments.to_json_string())
    assert {key: ours[key] for key in theirs} == theirs
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    (parsed,) = parser.parse_json_file("training_args.json", allow_extra_keys=True)
    assert parsed.optim == arguments.optim


def test_enum_members_fetched_by_name_get_their_real_values():
    for enum in (transformers.training_args.OptimizerNames, transformers.SchedulerType):
        module, name = enum.__module__.encode(), enum.__name__.encode()
        members = b"".join(
            b"c__builtin__\ngetattr\n(c%s\n%s\nV%s\ntR" % (module, name, member.encode())
            for member in enum.__members__
        )
        Path("m.pt").write_bytes(torch_zip(b"(" + members + b"l."))
        assert picklegate("convert", "m.pt", "--force").code == 0
        values = [member.value for member in enum.__members__.values()]
        assert json.loads(Path("m.json").read_text())["value"] == values


def test_a_file_converted_by_format_version_1_still_opens():
    original = torch.load(WRITTEN / "torch/checkpoint_namespace.pth.tar", weights_only=False)
    found = load_file(ROOT / "tests/data/released/1/checkpoint.safetensors")
    assert {k: bits(t) for k, t in found.items()} == {
        k: bits(t) for k, t in flatten(original).items()
    }
