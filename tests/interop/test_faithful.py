"""What `picklegate.load` and `torch.load` make of converted files, against the originals."""

import argparse
import datetime
import json
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import torch
from dateutil import tz
from safetensors.torch import load_file

from picklegate import load
from tests.convert import released
from tests.convert.making import CASES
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


def test_modules_in_a_dict_come_back_under_their_keys():
    modules = {"model": torch.nn.Linear(2, 2), "ema": torch.nn.Linear(2, 2)}
    assert convert(modules).code == 0
    found = load("m.safetensors")
    assert list(found) == ["model", "ema"]
    assert tensors_in(found["ema"]) == tensors_in(modules["ema"].state_dict())


def test_the_keys_of_an_npz_file_may_differ_only_in_case():
    np.savez("m.npz", X=np.ones(2), x=np.zeros(1))
    found = loaded_as_printed("m.npz")
    assert {key: array.tolist() for key, array in found.items()} == {"X": [1, 1], "x": [0]}


def test_tensors_that_need_no_json_load_beside_the_users_own():
    Path("m.json").write_text('{"hidden_size": 2}')
    assert convert(layers()).code == 0
    assert tensors_in(load("m.safetensors")) == tensors_in(layers())
    with pytest.raises(ValueError, match="not written by"):
        load("m.json")


class Config(dict):
    """Each item is an attribute too, as in an EasyDict."""

    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


def test_an_array_that_is_both_an_item_and_an_attribute_is_stored_once():
    assert convert({"cfg": Config(means=np.ones(2))}).code == 0
    config = load("m.json", "np")["cfg"]
    assert config.means is config["means"] and config.means.tolist() == [1, 1]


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


@pytest.mark.parametrize("release", released.FOLDERS, ids=["c23985b", "509e527"])
def test_a_flat_file_from_an_earlier_release_loads(release):
    assert tensors_in(load(release / "layers.safetensors")) == tensors_in(layers())


@pytest.mark.parametrize("release", released.FOLDERS, ids=["c23985b", "509e527"])
def test_a_pair_from_an_earlier_release_loads(release):
    found = load(release / "checkpoint.safetensors")
    assert tensors_in(found) == tensors_in(checkpoint())
    assert found["model"]["0.weight"] is found["model"]["1.weight"]
    assert (list(found["state"]), found["dtype"]) == ([0], torch.float16)


@pytest.mark.parametrize("release", released.FOLDERS, ids=["c23985b", "509e527"])
def test_settings_with_an_array_from_an_earlier_release_load(release):
    found = load(release / "settings.json", "np")
    assert isinstance(found, SimpleNamespace)
    assert (found.output_dir, found.weights.tolist()) == ("out", [0, 1, 2])


@pytest.mark.parametrize("release", released.FOLDERS, ids=["c23985b", "509e527"])
def test_a_plain_torch_file_from_an_earlier_release_loads(release):
    found = torch.load(release / "checkpoint.plain.pt", weights_only=True)
    assert tensors_in(found) == tensors_in(checkpoint())


def test_shards_from_release_509e527_load():
    found = load(released.SHARDS / "model.safetensors.index.json")
    values = {key: tensor.tolist() for key, tensor in found.items()}
    assert values == {"embed": [1, 2, 3, 4], "head": [1, 2, 3, 4], "bias": [1, 3]}


def loaded_as_printed(*arguments):
    outcome = picklegate("convert", *arguments)
    assert outcome.code == 0, outcome.err
    lines = outcome.out.split("Load it with:\n")[1].split("\n\n")[0].splitlines()
    names = {}
    exec("\n".join(line.strip() for line in lines), names)
    return names.get("checkpoint", names.get("tensors"))


@pytest.mark.parametrize("target", TARGETS)
def test_paddles_bfloat16_has_the_values_that_paddle_loads(target):
    found = loaded_as_printed(CASES / "net_bf16.pdparams", "--to", target, "-o", "out/")
    assert found["0.weight"].dtype == torch.bfloat16
    assert found["0.weight"][0].tolist() == [-0.375, -0.74609375, 0.6328125]


@pytest.mark.parametrize("kind", [scipy.sparse.coo_matrix, scipy.sparse.coo_array])
@pytest.mark.parametrize("layout", ["csr", "csc", "bsr", "coo", "dia"])
def test_a_sparse_matrix_can_be_made_again_from_its_parts(layout, kind):
    dense = np.array([[0, 2.5, 0], [4, 0, -1]])
    matrix = kind(dense).asformat(layout)
    Path("m.pkl").write_bytes(pickle.dumps({"adjacency": matrix}))
    parts = loaded_as_printed("m.pkl")["adjacency"]
    if layout == "coo":
        arguments = (parts.data, parts.coords)
    elif layout == "dia":
        arguments = (parts.data, parts.offsets)
    else:
        arguments = (parts.data, parts.indices, parts.indptr)
    assert parts.format == layout
    assert type(matrix)(arguments, shape=parts.shape).toarray().tolist() == dense.tolist()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("save", ["savez", "pickle"])
def test_an_array_of_text_is_a_list(save, target):
    words = np.array([["a", "bé", ""], ["\U0001f952", "e f", "g"]])
    arrays = {
        "rows": words,
        "columns": np.asfortranarray(words),
        "big": words.astype(">U3")[0],
        "bytes": np.array([b"a\0b", b"\xff"]),
        "one": np.array("AB.CDE"),
        "none": np.array([], str),
    }
    with open("m.bin", "wb") as file:
        if save == "savez":
            np.savez(file, **arrays)
        else:
            pickle.dump(arrays, file)
    found = loaded_as_printed("m.bin", "--to", target)
    assert found == {key: array.tolist() for key, array in arrays.items()}
