"""What a conversion records of its pickle, and how the two are compared afterwards."""

import hashlib
import json
import os
import pickle
import shutil
from functools import partial
from pathlib import Path

import pytest

from picklegate import load
from picklegate.convert.conversion import has_same_tensors
from picklegate.core.blobs import BytesBlob
from picklegate.provenance import KEY, Provenance, read_provenance
from tests.convert import released
from tests.convert.making import NAMESPACE, VECTOR, checkpoint, convert, mapping, tensor, values_in
from tests.support import GOOD, check, picklegate, sample, write

WEIGHTS = checkpoint(mapping(w=VECTOR))


def recorded_in(path):
    return read_provenance(path, BytesBlob(Path(path).read_bytes()))


def record_of(path):
    return Provenance(os.path.basename(path), hashlib.sha256(Path(path).read_bytes()).hexdigest())


def write_shards(folder, shards):
    weight_map = {}
    for number, tensors in enumerate(shards, 1):
        name = f"pytorch_model-{number:05}-of-{len(shards):05}.bin"
        write(f"{folder}/{name}", checkpoint(mapping(**tensors)))
        weight_map |= dict.fromkeys(tensors, name)
    write(f"{folder}/pytorch_model.bin.index.json", json.dumps({"weight_map": weight_map}))
    return f"{folder}/pytorch_model.bin.index.json"


@pytest.mark.parametrize(
    ("name", "content", "options", "output"),
    [
        ("m/pytorch_model.bin", WEIGHTS, [], "m/model.safetensors"),
        ("m.pth.tar", checkpoint(mapping(w=VECTOR, args=NAMESPACE)), [], "m.safetensors"),
        ("m.pt", WEIGHTS, ["--share-tied"], "m.safetensors"),
        ("m.pt", WEIGHTS, ["--to", "torch"], "m.plain.pt"),
        ("é m.pkl", GOOD, [], "é m.json"),
        ("m.pkl", pickle.dumps([1]), [], "m.json"),
        ("training_args.bin", "hub/sft/training_args.bin", [], "training_args.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_whole_pickle_under_its_default_name_is_recorded_once(name, content, options, output):
    assert convert(name, content, *options).code == 0
    files = [str(path) for path in Path().rglob("*.*")]
    assert [path for path in files if recorded_in(path)] == [str(Path(output))]
    assert recorded_in(output) == record_of(name)


@pytest.mark.parametrize(
    "options",
    [
        ["-o", "m.safetensors"],
        ["-o", "elsewhere/"],
        ["--key", "model"],
        ["--drop", "epoch"],
        ["--to", "torch", "--drop", "epoch"],
        ["--to", "torch", "-o", "m.pt", "--force"],
    ],
    ids=" ".join,
)
def test_exports_and_rewrites_record_nothing(options):
    content = checkpoint(mapping(model=mapping(w=VECTOR), epoch=b"K\x01"))
    assert convert("m.pt", content, *options).code == 0
    assert not any(KEY.encode() in path.read_bytes() for path in Path().rglob("*.*"))


def test_each_shard_names_its_own_pickle():
    assert picklegate("convert", write_shards("m", [{"a": VECTOR}, {"b": VECTOR}])).code == 0
    for shard in ("00001-of-00002", "00002-of-00002"):
        source = record_of(f"m/pytorch_model-{shard}.bin")
        assert recorded_in(f"m/model-{shard}.safetensors") == source


def test_the_conversions_in_a_folders_copy_are_recorded():
    write("m/config.json", '{"model_type": "bert"}')
    write("m/pytorch_model.bin", WEIGHTS)
    assert picklegate("convert", "m", "-o", "out").code == 0
    assert recorded_in("out/model.safetensors") == record_of("m/pytorch_model.bin")


def test_a_plain_torch_file_with_its_record_passes_under_weights_only():
    convert("m.pt", checkpoint(mapping(w=VECTOR, args=NAMESPACE)), "--to", "torch")
    write("policy.yaml", 'weights-only: ["*.pt"]')
    assert check("m.plain.pt", "--policy", "policy.yaml").files["m.plain.pt"]["status"] == "pass"


def test_the_record_is_no_part_of_what_loads():
    convert("training_args.bin", "hub/sft/training_args.bin")
    assert vars(load("training_args.json")).keys() == values_in("training_args.json").keys() - {KEY}
    convert("m.pkl", pickle.dumps({KEY: "the pickle's own"}))
    assert load("m.json") == {KEY: "the pickle's own"}
    assert recorded_in("m.json") == record_of("m.pkl")


@pytest.mark.parametrize("options", [[], ["--force"], ["--to", "torch", "--force"]], ids=" ".join)
@pytest.mark.parametrize("content", [WEIGHTS, GOOD], ids=["tensors", "json"])
@pytest.mark.parametrize("names", [("Model.pkl", "model.pickle"), ("\u00e9.pt", "e\u0301.pth")])
def test_one_pickle_never_overwrites_the_conversion_of_another(names, content, options):
    first, second = names
    assert convert(first, content, *options).code == 0
    before = {path: path.read_bytes() for path in Path().iterdir()}
    outcome = convert(second, content, *options)
    assert outcome.code == 2 and f"is the conversion of {first}" in outcome.err
    os.remove(second)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_training_arguments_are_converted_again_only_with_force():
    convert("training_args.bin", "hub/sft/training_args.bin")
    assert "--force" in convert("training_args.bin", "hub/axolotl-1/training_args.bin").err
    assert picklegate("convert", "training_args.bin", "--force").code == 0
    assert recorded_in("training_args.json") == record_of("training_args.bin")


# Release 0.3.0 recorded only the name.

SHARDS = [{"embed": VECTOR, "head": VECTOR}, {"bias": tensor([2], [2])}]
WHOLE = SHARDS[0] | SHARDS[1]


@pytest.mark.parametrize(
    ("tensors", "is_same"),
    [
        (SHARDS[0], True),
        (SHARDS[1], True),
        (WHOLE, True),
        (WHOLE | {"bias": tensor([2], [1])}, False),
        (WHOLE | {"head": tensor([2, 2], [2, 1])}, False),
        (WHOLE | {"new": VECTOR}, False),
        ({"embed": VECTOR}, False),
        ({}, False),
    ],
)
def test_a_conversion_without_a_hash_is_compared_by_its_tensors(tensors, is_same):
    files = sorted(released.SHARDS.glob("*.safetensors"))
    openers = [partial(BytesBlob, path.read_bytes()) for path in files]
    assert has_same_tensors(BytesBlob(checkpoint(mapping(**tensors))), openers) is is_same


def test_a_damaged_pickle_has_the_same_tensors_as_nothing():
    opener = partial(BytesBlob, sample("nopickle/model.safetensors"))
    assert not has_same_tensors(BytesBlob(WEIGHTS[:-30]), [opener])


def test_a_folder_that_release_509e527_converted_is_compared_by_its_tensors():
    shutil.copytree(released.SHARDS, "m")
    write_shards("m", SHARDS)
    assert picklegate("convert", "m", "-o", "same").code == 0
    assert sorted(os.listdir("same")) == sorted(os.listdir(released.SHARDS))
    write_shards("m", [SHARDS[0], {"bias": tensor([2], [1])}])
    assert picklegate("convert", "m", "-o", "other").code == 1
    assert os.listdir("other") == []
