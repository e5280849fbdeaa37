"""What `picklegate.load` and `torch.load` make of converted files, against the originals."""

import argparse
import datetime
import json
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from dateutil import tz
from safetensors.torch import load_file

from picklegate import load
from tests.convert import released
from tests.interop.comparing import bits, flatten
from tests.support import picklegate

pytestmark = pytest.mark.filterwarnings("ignore")

TARGETS = ["safetensors", "torch"]


def convert(value, *options):
    torch.save(value, "m.pt")
    return picklegate("convert", "m.pt", "--force", *options)


def tensors_in(tree):
    """Bit for bit, and in order."""
    return [(key, bits(tensor)) for key, tensor in flatten(tree).items()]


def layers():
    return {f"l.{number}": torch.full([2], number / 2) for number in range(12)}


def settings():
    weights = np.arange(3.0)
    return argparse.Namespace(output_dir="out", per_device_train_batch_size=8, weights=weights)


def checkpoint():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    for number, parameter in enumerate(model.parameters()):
        torch.nn.init.constant_(parameter, number)
    model[1].weight = model[0].weight
    return {"model": model, "state": {0: {"step": torch.tensor(3)}}, "dtype": torch.float16}


def test_keys_keep_their_order_whatever_their_dtypes():
    state = {"mask": torch.ones(3, dtype=torch.bool), **layers(), "steps": torch.tensor(1)}
    assert convert(state).code == 0
    assert not Path("m.json").exists()
    assert tensors_in(load("m.safetensors")) == tensors_in(state)
    assert sorted(tensors_in(load_file("m.safetensors"))) == sorted(tensors_in(state))


def test_a_sharded_model_loads_by_its_index():
    state = layers()
    shards = [f"pytorch_model-0000{number}-of-00002.bin" for number in (1, 2)]
    shard_of_key = {key: shards[index % 2] for index, key in enumerate(state)}
    for shard in shards:
        torch.save({key: state[key] for key in state if shard_of_key[key] == shard}, shard)
    Path("pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of_key}))
    assert picklegate("convert", shards[0]).code == 0
    assert sorted(tensors_in(load("model.safetensors.index.json"))) == sorted(tensors_in(state))


@pytest.mark.parametrize("name", ["m.json", "m.safetensors"])
def test_training_arguments_with_an_array_come_back(name):
    assert convert(settings()).code == 0
    found = load(name, "np")
    assert (found.output_dir, found.weights.tolist()) == ("out", [0, 1, 2])


@pytest.mark.parametrize("zone", [tz.tzutc(), tz.tzoffset("X", -5400), tz.gettz("Europe/Paris")])
def test_dateutils_time_zones_keep_their_offsets(zone):
    moment = datetime.datetime(2024, 7, 1, 12, tzinfo=zone)
    assert convert({"saved": moment}).code == 0
    assert load("m.json")["saved"].isoformat() == moment.isoformat()


class Scaled(torch.Tensor):
    pass


@pytest.mark.parametrize("target", TARGETS)
def test_a_tensor_in_another_tensors_attributes_is_not_left_out(target):
    weight = torch.ones(2).as_subclass(Scaled)
    weight.note = "text"
    assert "only its data is kept" in convert({"w": weight}, "--to", target).out
    weight.scale = torch.ones(1)
    refused = convert({"w": weight}, "--to", target)
    assert refused.code == 1
    assert "w: it keeps tensors in Python attributes" in refused.err


@pytest.mark.parametrize("target", TARGETS)
def test_a_modules_loose_tensor_is_left_out_only_by_name(target):
    model = torch.nn.Sequential(torch.nn.utils.weight_norm(torch.nn.Linear(2, 2)))
    model[0].weight = model[0].weight.detach()
    model.register_buffer("cache", torch.ones(1), persistent=False)
    model.shortcuts = [model[0].bias, model]  # These are in the state dict anyway.
    assert convert(model, "--to", target).code == 0
    model.queue = [torch.ones(1)]
    assert "queue: it holds tensors" in convert(model, "--to", target).err
    assert convert(model, "--to", target, "--drop", "queue").code == 0


def test_records_of_numbers_are_weights_that_no_drop_is_suggested_for():
    table = np.zeros(3, [("weight", "f4"), ("bias", "f4")])
    refused = convert({"w": torch.ones(1), "table": table})
    assert refused.code == 1 and "--drop" not in refused.err


def test_modules_without_weights_keep_their_settings_in_a_plain_torch_file():
    head = torch.nn.Sequential(torch.nn.LeakyReLU(0.5))
    net = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(1, 1))
    assert convert({"head": head, "net": net}, "--to", "torch", "-o", "plain.pt").code == 0
    loaded = torch.load("plain.pt", weights_only=True)
    assert loaded["head"] == {"0": {"negative_slope": 0.5, "inplace": False}}
    assert list(loaded["net"]) == list(net.state_dict())


def test_what_was_one_tensor_stays_one_in_a_plain_torch_file():
    shared = [torch.ones(2), torch.ones(2, dtype=torch.uint16), np.ones(2)]
    Path("m.pkl").write_bytes(pickle.dumps({"a": shared[2], "b": shared[2]}))
    assert picklegate("convert", "m.pkl", "--to", "torch", "-o", "arrays.pt").code == 0
    arrays = torch.load("arrays.pt", weights_only=True)
    assert arrays["a"] is arrays["b"]
    assert convert([shared, list(shared)], "--to", "torch").code == 0
    first, second = torch.load("m.plain.pt", weights_only=True)
    assert all(one is other for one, other in zip(first, second, strict=True))


def test_a_flat_file_from_release_c23985b_loads():
    assert tensors_in(load(released.FOLDER / "layers.safetensors")) == tensors_in(layers())


def test_a_pair_from_release_c23985b_loads():
    found = load(released.FOLDER / "checkpoint.safetensors")
    assert tensors_in(found) == tensors_in(checkpoint())
    assert found["model"]["0.weight"] is found["model"]["1.weight"]
    assert (list(found["state"]), found["dtype"]) == ([0], torch.float16)


def test_settings_with_an_array_from_release_c23985b_load():
    found = load(released.FOLDER / "settings.json", "np")
    assert isinstance(found, SimpleNamespace)
    assert (found.output_dir, found.weights.tolist()) == ("out", [0, 1, 2])


def test_a_plain_torch_file_from_release_c23985b_loads():
    found = torch.load(released.FOLDER / "checkpoint.plain.pt", weights_only=True)
    assert tensors_in(found) == tensors_in(checkpoint())
