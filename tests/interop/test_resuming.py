"""What a conversion is for: torch loads the result, and training goes on the same."""

import argparse
import collections
import random
import shutil
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from picklegate import load
from picklegate.convert import torch_file as pickling
from tests.convert.making import CASES
from tests.interop.comparing import add_project_code, bits, flatten, random_view
from tests.support import ROOT, WRITTEN, manifest, picklegate, write

pytestmark = pytest.mark.filterwarnings("ignore")


def through_torch(path, **options):
    outcome = picklegate("convert", path, "--to", "torch", "-o", "plain.pt", "--force")
    assert outcome.code == 0, outcome.err
    return torch.load("plain.pt", weights_only=True, **options)


def through_safetensors(path, *options):
    outcome = picklegate("convert", path, "-o", "pair.safetensors", "--force", *options)
    assert outcome.code == 0, outcome.err
    return load("pair.safetensors")


def same_tensors(found, expected):
    def all_bits(tree):
        return {key: bits(tensor) for key, tensor in flatten(tree).items()}

    return all_bits(found) == all_bits(expected)


@pytest.mark.parametrize("through", [through_torch, through_safetensors])
def test_a_model_adam_and_a_scheduler_resume_identically(through):
    def build():
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        adam = torch.optim.Adam(model.parameters(), 0.1)
        steps = torch.optim.lr_scheduler.MultiStepLR(adam, [2, 5])
        return {"model": model, "adam": adam, "steps": steps}

    def advance(parts, count):
        for _ in range(count):
            parts["adam"].zero_grad()
            (parts["model"](torch.randn(5, 3)) - np.random.rand()).pow(2).sum().backward()
            parts["adam"].step()
            parts["steps"].step()
        return parts["model"].state_dict()

    first = build()
    advance(first, 3)
    state = {name: part.state_dict() for name, part in first.items()}
    extras = {"torch": torch.get_rng_state(), "numpy": np.random.get_state()}
    torch.save({**state, **extras, "args": argparse.Namespace(best=np.float32("inf"))}, "m.pt")
    expected = advance(first, 4)

    found, second = through("m.pt"), build()
    for name, part in second.items():
        part.load_state_dict(found[name])
    torch.set_rng_state(found["torch"])
    np.random.set_state(found["numpy"])
    assert same_tensors(advance(second, 4), expected)
    assert second["steps"].get_last_lr() == first["steps"].get_last_lr() != [0.1 * 0.1]
    assert found["model"]._metadata == state["model"]._metadata
    assert found["args"] in ({"best": np.inf}, SimpleNamespace(best=np.inf))


TORCH_FILES = [
    row["path"]
    for row in manifest(WRITTEN)
    if any(each in (row["format"] or "") for each in ("torch", "pt2", "distcp"))
    or "tensor_plain" in row["path"]
]
NOT_REWRITTEN = (
    "cut_short",
    "torchscript",
    "package",
    "exported",
    "distcp",
    "archives/",
    "whole_module_custom",  # it has a tensor outside its `state_dict()`
)


@pytest.mark.parametrize("name", TORCH_FILES)
def test_each_sample_loads_with_no_allowlist_or_is_refused_with_a_reason(name, monkeypatch):
    add_project_code(monkeypatch)
    path = WRITTEN / name
    if any(word in name for word in NOT_REWRITTEN):
        outcome = picklegate("convert", path, "--to", "torch", "-o", "plain.pt")
        assert outcome.code == 1 and f"{name}: " in outcome.err and not Path("plain.pt").exists()
        return
    found = through_torch(path, mmap=True)
    assert picklegate("check", "plain.pt").code == 0
    if "training_args" in name:  # its classes are not all installed
        assert found["per_device_train_batch_size"] > 0
    elif "tensor_plain" in name:
        assert same_tensors(found, np.load(path, allow_pickle=True))
    elif "omegaconf" in name:
        assert same_tensors(found["state_dict"], load_state_dict(path))
    else:
        expected = torch.load(path, weights_only=False)
        for key in ("numpy", "numpy_random_seed") if "_state" in name else ():
            if key in expected:
                assert found.pop(key)[1] == expected.pop(key)[1].tolist()
        assert same_tensors(found, expected)


def load_state_dict(path):
    assert picklegate("convert", path, "--key", "state_dict", "-o", "w.safetensors").code == 0
    return load("w.safetensors")


@pytest.mark.parametrize("seed", range(10))
def test_tensors_keep_their_layout(seed):
    generator = random.Random(seed)
    views = [random_view(generator) for _ in range(12)]
    torch.save(views, "m.pt", pickle_protocol=2 + seed % 4)
    expected, found = torch.load("m.pt", weights_only=False), through_torch("m.pt", mmap=seed > 4)
    layouts = (
        [(type(t), t.stride(), t.storage_offset(), t.is_conj(), t.is_neg()) for t in each]
        for each in (found, expected)
    )
    assert same_tensors(found, expected) and next(layouts) == next(layouts)


@pytest.mark.parametrize("as_zip", [True, False])
def test_tensors_keep_their_sharing(as_zip):
    weight = torch.nn.Parameter(torch.zeros(2, 3))
    value = {
        "a": weight,
        "b": weight,
        "row": weight.detach()[1],
        "leaf": torch.ones(1).requires_grad_(),
    }
    value["again"] = value["leaf"]
    torch.save(value, "m.pt", _use_new_zipfile_serialization=as_zip)
    found = through_torch("m.pt")
    found["row"] += 1
    assert found["a"] is found["b"] and found["again"] is found["leaf"] and found["a"].sum() == 3
    assert found["a"].requires_grad and found["leaf"].requires_grad


def test_the_device_tag_and_the_byte_order_are_respected(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
        patch.setattr(sys, "byteorder", "big")
        torch.save([torch.arange(4.0), torch.ones(2, dtype=torch.complex128)], "m.pt")
    seen = []
    found = through_torch("m.pt", map_location=lambda data, tag: seen.append(tag) or data)
    assert seen == ["cuda:1"] * 2 and same_tensors(found, torch.load("m.pt", map_location="cpu"))


def test_a_zip64_archive_loads(monkeypatch):
    monkeypatch.setattr(pickling, "_LARGE_MEMBER", 100)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 200)
    value = [torch.randn(100) for _ in range(3)]
    torch.save(value, "m.pt")
    found = through_torch("m.pt", mmap=True)
    assert same_tensors(found, value) and all(each.data_ptr() % 64 == 0 for each in found)
    assert b"PK\x06\x06" in Path("plain.pt").read_bytes()


@pytest.mark.parametrize("kind", ["MT19937", "PCG64", "Philox", "SFC64"])
def test_a_numpy_generator_goes_on_from_its_rewritten_state(kind):
    generator, legacy = np.random.Generator(getattr(np.random, kind)(1)), np.random.RandomState(2)
    torch.save([generator.bit_generator.state, generator, legacy], "m.pt")
    *states, legacy_state = through_torch("m.pt")
    expected = generator.random()
    for state in states:
        generator.bit_generator.state = state
        assert generator.random() == expected
    np.random.set_state(legacy_state)
    assert np.random.rand() == legacy.rand()


def test_numpy_values_become_numbers_and_tensors():
    array = np.asfortranarray(np.arange(6, dtype=">u2").reshape(2, 3))
    history = collections.defaultdict(list, loss=[np.float64(0.5), np.int8(-3), np.bool_(True)])
    torch.save({"array": array, "history": history, "dtype": torch.qint8}, "m.pt")
    found = through_torch("m.pt")
    assert found.pop("array").tolist() == array.tolist()
    assert repr(found) == "{'history': {'loss': [0.5, -3, True]}, 'dtype': torch.qint8}"


def test_records_of_text_may_be_dropped_from_a_plain_copy():
    torch.save({"r": np.rec.array([("cat", "dog")], names="a,b"), "w": torch.ones(1)}, "m.pt")
    answer = picklegate("inspect", "m.pt", "--format", "json").files["m.pt"]["weights_only"]
    assert "--drop r" in answer["command"]


def test_a_record_array_is_no_damage():
    torch.save({"r": np.rec.array([(1, 2.0)], names="a,b"), "w": torch.ones(1)}, "m.pt")
    answer = picklegate("inspect", "m.pt", "--format", "json").files["m.pt"]["weights_only"]
    assert answer["verdict"] == "needs-allowlist"
    assert answer["command"] is None  # Its numbers may be weights, so no `--drop` is suggested.
    earlier = torch.serialization.get_safe_globals()
    try:
        exec(answer["snippet"])
        assert torch.load("m.pt", weights_only=True)["r"].b == [2.0]
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(earlier)


@pytest.mark.parametrize("name", ["iter_2.pth", "last.ckpt", "pyannote/pytorch_model.bin"])
def test_other_frameworks_checkpoints_load_with_no_allowlist(name):
    assert same_tensors(through_torch(CASES / name)["state_dict"], load_state_dict(CASES / name))


@pytest.mark.parametrize("options", [(), ("--share-tied",)])
def test_load_restores_ties_modules_and_torchs_own_values(options):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    values = [torch.Size([2]), torch.device("cuda", 1), torch.float16]
    torch.save({"model": model, "values": values}, "m.pt")
    found = through_safetensors("m.pt", *options)
    model.load_state_dict(found["model"])
    assert found["model"]["0.weight"] is found["model"]["1.weight"]
    assert repr(found["values"]) == repr(values)
    assert isinstance(load("pair.json", "np")["model"]["0.bias"], np.ndarray)


def test_load_reads_the_released_format():
    expected = torch.load(WRITTEN / "torch/checkpoint_namespace.pth.tar", weights_only=False)
    found = load(ROOT / "tests/data/released/1/checkpoint.safetensors")
    assert same_tensors(found, expected) and list(found) == list(expected)
    assert repr(found["scheduler"]) == repr(expected["scheduler"])
    assert found["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]
    assert list(found["optimizer"]["state"]) == list(expected["optimizer"]["state"])
    assert vars(found["args"]) == vars(expected["args"])


def test_load_refuses_a_damaged_or_mismatched_pair():
    for epoch in (1, 2):
        torch.save({"w": torch.full([2], epoch), "epoch": epoch}, f"{epoch}.pt")
        picklegate("convert", f"{epoch}.pt")
    shutil.move("2.json", "1.json")
    shutil.copy("1.json", "other.json")
    shutil.copy(ROOT / "tests/data/released/1/checkpoint.safetensors", "other.safetensors")
    write("cut.safetensors", Path("1.safetensors").read_bytes()[:-1])
    for name, message in {
        "1": "not written together",
        "2": "2.json is missing",
        "other": "needs the tensor 'w'",
        "cut": "damaged",
    }.items():
        with pytest.raises(ValueError, match=message):
            load(f"{name}.safetensors")
