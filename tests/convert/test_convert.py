import argparse
import collections
import datetime
import errno
import itertools
import json
import os
import pathlib
import pickle
import random
import shlex
import struct
import sys
from pathlib import Path

import pytest

from picklegate.convert import strided
from picklegate.convert.tensors import Tensor
from picklegate.core.blobs import BytesBlob
from tests.convert.making import (
    CASES,
    VECTOR,
    checkpoint,
    convert,
    data_of,
    header_of,
    mapping,
    tensor,
    values_in,
)
from tests.support import (
    BAD,
    GOOD,
    ROOT,
    binary,
    call,
    check,
    git,
    pickled,
    picklegate,
    posix_only,
    ref,
    run,
    sample,
    shell,
    stage,
    text,
    write,
)


def test_any_view_is_copied_exactly_however_it_is_tiled(monkeypatch):
    generator = random.Random(0)
    monkeypatch.setattr(strided, "TILE_BYTES", 24)
    monkeypatch.setattr(strided, "_SMALL_READ", 8)
    data = generator.randbytes(4000)
    for _ in range(400):
        rank = generator.randrange(5)
        shape = tuple(generator.randint(1, 6) for _ in range(rank))
        strides = tuple(generator.choice([0, 1, 1, 2, 3, 6, 40]) for _ in range(rank))
        starts = [
            2 * (5 + sum(index * stride for index, stride in zip(indexes, strides, strict=True)))
            for indexes in itertools.product(*map(range, shape))
        ]
        output = bytearray(2 * len(starts))
        for offset, piece in strided.pieces(
            Tensor("int16", shape, strides, 5, None), BytesBlob(data)
        ):
            output[offset : offset + len(piece)] = piece
        assert output == b"".join(data[start : start + 2] for start in starts)


def test_the_released_format_is_still_what_gets_written():
    assert convert("checkpoint.pth.tar", "torch/checkpoint_namespace.pth.tar").code == 0
    released = ROOT / "tests/data/released/1"
    assert Path("checkpoint.json").read_bytes() == (released / "checkpoint.json").read_bytes()
    ours, theirs = Path("checkpoint.safetensors"), released / "checkpoint.safetensors"
    header = header_of(ours)
    del header["__metadata__"]["$picklegate"], header["__metadata__"]["$picklegate.source"]
    assert (header, data_of(ours)) == (header_of(theirs), data_of(theirs))


def test_plain_values_keep_their_meaning_in_strict_json():
    value = {
        "best": float("inf"),
        "betas": (0.9, 0.99),
        "state": {0: "a"},
        "raw": b"\xff",
        "args": argparse.Namespace(
            day=datetime.date(2020, 1, 2), out=pathlib.PurePosixPath("/a/b")
        ),
        "seen": collections.Counter(a=2),
        "note": "é" * 5000,
        "odd": [argparse.Namespace(), pathlib.PureWindowsPath("C:/a/b")],
    }
    for protocol in range(2, 6):
        assert convert("m.pkl", pickle.dumps(value, protocol), "--force").code == 0
        document = values_in("m.json")
        types = document.pop("$picklegate")["types"]
        del document["$picklegate.source"]
        assert document == {
            "best": "Infinity",
            "betas": [0.9, 0.99],
            "state": {"0": "a"},
            "raw": "/w==",
            "args": {"day": "2020-01-02", "out": "/a/b"},
            "seen": {"a": 2},
            "note": value["note"],
            "odd": [{}, "C:/a/b"],
        }
        assert {"path": ["state"], "keys": [0]} in types
        assert {"path": ["betas"], "type": "tuple"} in types


@pytest.mark.parametrize("run", ["hub/sft", "hub/axolotl-1", "trainer/enums_by_getattr"])
def test_training_arguments_become_plain_json(run):
    assert convert("training_args.bin", f"{run}/training_args.bin").code == 0
    settings = values_in("training_args.json")
    assert (settings["lr_scheduler_type"], settings["hub_strategy"]) in {
        ("linear", "every_save"),
        ("cosine", "every_save"),
    }
    assert sorted(os.listdir()) == ["training_args.bin", "training_args.json"]


def test_secrets_are_masked_and_named():
    secrets = {"hub_token": "s3cret", "nested": {"api_key": "s3cret", "url": "x/hf_" + "a" * 34}}
    outcome = convert("m.pkl", pickle.dumps({**secrets, "pad_token": "<pad>", "push_token": None}))
    written = Path("m.json").read_text()
    assert "s3cret" not in written + outcome.out and "hf_a" not in written and "<pad>" in written
    assert outcome.out.count("masked") == 3


def test_a_tokenizers_tokens_are_no_secrets():
    plain = {"idx_to_token": ["<pad>", "the"], "start_token": "<s>", "token": "elephant"}
    secret = {"accessToken": "s3cret", "my_token": "a1b2c3d4e5f6g7", "hf_" + "a" * 34: 1}
    assert convert("m.pkl", pickle.dumps(plain | secret)).out.count("masked") == 3
    assert plain.items() <= values_in("m.json").items()


def test_tied_weights_are_all_kept_unless_shared():
    content = checkpoint(mapping(embed=VECTOR, head=VECTOR))
    assert "head is the same tensor as embed" in convert("m.pt", content).out
    assert {"embed", "head"} <= header_of("m.safetensors").keys()
    convert("m.pt", content, "--share-tied", "-o", "shared.safetensors")
    header = header_of("shared.safetensors")
    assert "head" not in header and header["__metadata__"] == {"format": "pt", "head": "embed"}
    assert values_in("shared.json")["$picklegate"]["aliases"] == {"head": "embed"}


def test_key_and_drop_announce_what_they_leave_out():
    content = checkpoint(mapping(model=mapping(w=VECTOR, hook=ref("a.f")), epoch=b"K\x03"))
    outcome = convert("m.pt", content, "--key", "model", "--drop", "hook")
    assert "left out: epoch" in outcome.out and "left out: hook" in outcome.out
    assert list(header_of("m.safetensors")) == ["__metadata__", "w"]
    assert "the keys are: model, epoch" in convert("m.pt", content, "--key", "modle").err
    assert "no such key" in convert("n.pt", content, "--drop", "model.hook", "--drop", "x").err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("torch/sparse.pt", "coo: it is a sparse tensor"),
        ("torch/quantized.pt", "quantized tensor"),
        ("torch/all_dtypes.pt", "complex128"),
        ("torch/meta_tensor.pt", "no data"),
        ("torch/torchscript.pt", "ONNX"),
        ("torch/cut_short.pt", "cut off"),
        ("sklearn/pipeline.pkl", "skops"),
        ("pandas/frame.pkl.gz", "Parquet"),
        ("boosting/xgb_classifier.pkl", "save_model"),
        ("nopickle/model.onnx", "not a torch"),
        (BAD, "os.system"),
        (GOOD + GOOD, "more data follows"),
        (checkpoint(mapping(a=mapping(b=VECTOR), **{"a.b": VECTOR})), "a.b: two keys collide"),
        (checkpoint(tensor([4], [2])), "outside its storage"),
        (checkpoint(tensor([4], [1], offset=1)), "outside its storage"),
        (checkpoint(tensor([4], [-1], offset=3)), "malformed"),
        (checkpoint(tensor([1 << 40, 1 << 20], [0, 0])), "blow"),
        (checkpoint(tensor([0, 1 << 62, 1 << 62], [0, 0, 0])), "shape"),
        (pickled(ref("torch._utils._rebuild_parameter") * 3000, b"N", b"\x85R" * 3000), "pickled"),
        (pickled(b"]2a"), "contains itself"),
        (pickled(b"N" + b"2\x86" * 60), "blow up"),
        (pickled(b"N" + b"\x85" * 5000), "too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_represented_is_refused_and_nothing_is_written(content, message):
    outcome = convert("m.bin", content)
    assert (outcome.code, os.listdir()) == (1, ["m.bin"])
    assert message in outcome.err


def test_nothing_is_overwritten_without_force_and_the_input_never():
    write("m.json", "mine")
    assert convert("m.pt", "torch/state_dict.pt").code == 2
    assert (Path("m.json").read_text(), sorted(os.listdir())) == ("mine", ["m.json", "m.pt"])
    assert convert("m.pt", "torch/state_dict.pt", "--force").code == 0
    assert convert("x.safetensors", "torch/state_dict.pt", "--force").code == 2
    assert Path("x.safetensors").read_bytes() == sample("torch/state_dict.pt")


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize(("step", "calls_before"), [("fsync", 1), ("replace", 2), ("replace", 1)])
def test_outputs_appear_whole_or_not_at_all(monkeypatch, failure, step, calls_before):
    real, calls = getattr(os, step), itertools.count()

    def failing(*arguments):
        if next(calls) == calls_before:
            raise failure
        return real(*arguments)

    write("m.safetensors", "earlier")
    monkeypatch.setattr(os, step, failing)
    assert convert("m.pt", "torch/state_dict.pt", "--force").code in (2, 130)
    assert sorted(os.listdir()) == ["m.pt", "m.safetensors"]
    assert Path("m.safetensors").read_text() == "earlier"


def test_someones_own_json_is_never_offered_up_to_force():
    write("m.json", '{"mine": 1}')
    write("m.safetensors", "earlier")
    refusal = convert("m.pt", "torch/state_dict.pt").err
    assert "`-o`" in refusal and "--force" not in refusal
    assert convert("n.pt", "torch/state_dict.pt").code == 0
    assert "--force" in picklegate("convert", "n.pt").err


@pytest.mark.parametrize("options", [(), ("--to", "torch")])
def test_an_input_that_changes_while_it_is_read_is_an_error(monkeypatch, options):
    def save_again(descriptor):
        with open("m.pt", "r+b") as file:
            file.write(b"PK")
        os.utime("m.pt", (1, 1))

    monkeypatch.setattr(os, "fsync", save_again)
    outcome = convert("m.pt", "torch/state_dict.pt", *options)
    assert (outcome.code, os.listdir()) == (2, ["m.pt"])
    assert "m.pt changed while it was being read" in outcome.err


@posix_only
@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM"])
@pytest.mark.parametrize("arguments", [("run/m.pt",), ("run", "-o", "out")])
def test_a_signal_leaves_no_temporary_file(name, arguments):
    write("run/m.pt", sample("torch/state_dict.pt"))
    program = (
        "import os, signal, sys; from picklegate.cli import main\n"
        f"signal.signal(signal.{name}, signal.SIG_DFL)\n"
        f"os.fsync = lambda _: signal.raise_signal(signal.{name})\n"
        "sys.exit(main(sys.argv[1:]))"
    )
    assert run(sys.executable, "-c", program, "convert", *arguments).code == 130
    assert (os.listdir(), os.listdir("run")) == (["run"], ["m.pt"])


def test_a_quantized_dtype_is_kept_by_name():
    assert convert("m.pt", checkpoint(mapping(dtype=ref("torch.qint8")))).code == 0
    assert values_in("m.json")["dtype"] == "torch.qint8"


@pytest.mark.parametrize(
    ("shard", "index", "new_shard", "new_index"),
    [
        (".fp16-0000{}-of-00002", "index.fp16", ".fp16-00001-of-00002", "index.fp16"),
        ("-0000{}-of-00002.fp16", "index.fp16", "-00001-of-00002.fp16", "index.fp16"),
        ("-0000{}-of-00002.fp16", "fp16.index", "-00001-of-00002.fp16", "fp16.index"),
    ],
)
def test_a_variant_converts_as_a_set(shard, index, new_shard, new_index):
    shards = {key: f"pytorch_model{shard.format(n)}.bin" for n, key in enumerate("ab", 1)}
    for key, name in shards.items():
        write(name, checkpoint(mapping(**{key: VECTOR})))
    write(f"pytorch_model.bin.{index}.json", json.dumps({"weight_map": shards}))
    write("config.json", '{"architectures": ["GPT2LMHeadModel"]}')
    printed = picklegate("convert", shards["b"]).out
    assert "AutoModelForCausalLM.from_pretrained('.', variant=\"fp16\")" in printed
    weight_map = values_in(f"model.safetensors.{new_index}.json")["weight_map"]
    assert weight_map["a"] == f"model{new_shard}.safetensors"


def test_an_index_whose_metadata_is_not_strict_json_converts():
    write("m-1-of-1.bin", checkpoint(mapping(w=VECTOR)))
    index = b'{"metadata": {"loss": NaN}, "weight_map": {"w": "m-1-of-1.bin"}}'
    assert convert("m.bin.index.json", index).code == 0
    assert values_in("m.safetensors.index.json")["metadata"]["loss"] == "NaN"


def test_shards_convert_as_a_set_and_stay_in_their_folder():
    shards = {"a": "pytorch_model-00001-of-00002.bin", "b": "pytorch_model-00002-of-00002.bin"}
    for key, name in shards.items():
        write(f"m/{name}", checkpoint(mapping(**{key: VECTOR})))
    write("outside.bin", checkpoint(mapping(b=VECTOR)))
    index = "m/pytorch_model.bin.index.json"
    for bad in ({"b": "../outside.bin"}, {"b": os.path.abspath("outside.bin")}, {"c": shards["b"]}):
        write(index, json.dumps({"weight_map": shards | bad}))
        assert (picklegate("convert", index).code, len(os.listdir("m"))) == (1, 3)
    write(index, json.dumps({"weight_map": shards}))
    write("m/config.json", '{"model_type": "bert"}')
    assert "from_pretrained('m')" in picklegate("convert", f"m/{shards['b']}").out
    assert values_in("m/model.safetensors.index.json") == {
        "metadata": {"total_size": 32},
        "weight_map": {
            "a": "model-00001-of-00002.safetensors",
            "b": "model-00002-of-00002.safetensors",
        },
    }


@posix_only
def test_the_offered_conversion_and_its_git_commands_clear_the_finding(repo):
    stage(
        {
            "release/a b.pt": sample("torch/state_dict.pt"),
            ".picklegate.yaml": "no-pickle: [release]",
        }
    )
    converted = shell(check("--staged").findings[0]["fixes"][0]["command"])
    assert shell("set -e\n" + converted.out.split("in git:")[1]).code == 0
    assert check("--staged").code == 0
    assert git("ls-files", "release") == "release/a b.json\nrelease/a b.safetensors"


def test_no_git_command_is_printed_for_a_pickle_that_git_ignores(repo):
    write("data/.gitignore", "*")
    assert "git" not in convert("data/m.pt", checkpoint(mapping(w=VECTOR))).out


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ((CASES / "punkt.pickle").read_bytes(), "--key _params"),
        (sample("torch/sparse.pt"), "--to torch"),
        (checkpoint(mapping(w=VECTOR, hook=ref("a.f"))), "--drop hook"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_prints_the_command_that_works(content, options):
    refusal = convert("m.bin", content)
    assert refusal.code == 1 and refusal.err.endswith(f" convert m.bin {options}\n")
    assert picklegate("convert", "m.bin", *shlex.split(options)).code == 0


def array_state(dtype, data):
    """The state with which numpy pickles an array of two elements."""
    byte_order = b"(K\x03" + text("<") + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    pickled_dtype = call("numpy.dtype", dtype, b"\x89\x88") + byte_order
    return b"(K\x01K\x02\x85" + pickled_dtype + b"\x89" + binary(data) + b"t"


RECONSTRUCT = ref("numpy._core.multiarray._reconstruct")
EMPTY_ARRAY = b"(" + ref("numpy.ndarray") + b"K\x00\x85" + binary(b"b") + b"t"
UINT16 = RECONSTRUCT + EMPTY_ARRAY + b"R" + array_state(text("u2"), b"\xc0\xbe\x00\x40") + b"b"


@pytest.mark.parametrize(
    ("dtype", "data", "stored"),
    [
        (text("f4"), struct.pack("<2f", 1, 2), "F32"),
        (ref("ml_dtypes.bfloat16"), b"\xc0\xbe\x00\x40", "BF16"),
    ],
    ids=["float32", "bfloat16"],
)
def test_an_array_of_jax_is_an_array(dtype, data, stored):
    state = array_state(dtype, data)
    array = call("jax._src.array._reconstruct_array", RECONSTRUCT, EMPTY_ARRAY, state, b"}")
    assert convert("m.pkl", pickled(mapping(w=array))).code == 0
    assert header_of("m.safetensors")["w"]["dtype"] == stored
    assert data_of(Path("m.safetensors")) == data


@pytest.mark.parametrize(
    ("name", "tree", "stored"),
    [
        ("m.pkl", mapping(w=UINT16), "U16"),
        ("m.pdparams", mapping(w=UINT16), "BF16"),
        ("m.pkl", mapping(w=UINT16, **{"StructuredToParameterName@@": b"}"}), "BF16"),
        ("m.pkl", mapping(w=call("builtins.tuple", text("tmp_0") + UINT16 + b"\x86")), "BF16"),
    ],
    ids=["numpy", "by-suffix", "state-dict", "named-tensor"],
)
def test_uint16_is_bfloat16_only_if_paddle_saved_it(name, tree, stored):
    assert convert(name, pickled(tree)).code == 0
    assert header_of("m.safetensors")["w"]["dtype"] == stored


def test_thin_wrappers_round_arrays_convert():
    assert picklegate("convert", CASES / "graph.pkl", "-o", "out/").code == 0
    adjacency = values_in("out/graph.json")["adjacency"]
    assert list(adjacency) == ["format", "shape", "data", "indices", "indptr"]
    assert picklegate("convert", CASES / "spectra.npz", "-o", "out/").code == 0
    assert values_in("out/spectra.json")["station"] == "AB.CDE"


@posix_only
def test_the_longest_name_whose_result_fits_converts():
    stem = "m" * 243
    assert convert(f"{stem}.pt", "torch/state_dict.pt").code == 0
    assert picklegate("convert", f"{stem}.pt", "--force").code == 0
    assert len(os.listdir()) == 3
    outcome = convert(f"{stem}m.pt", "torch/state_dict.pt")
    assert outcome.code == 2 and "name too long" in outcome.err and len(os.listdir()) == 4


@posix_only
def test_no_conversion_is_offered_whose_name_would_not_fit():
    for length, is_offered in ((246, True), (247, False)):
        name = "m" * length + ".pt"
        write(name, sample("torch/checkpoint_namespace.pth.tar"))
        assert ("--to torch" in picklegate("check", name).out) == is_offered


@posix_only
@pytest.mark.parametrize("arguments", ["m/pytorch_model.bin.index.json", "m"])
def test_a_model_can_have_more_shards_than_files_may_be_open(arguments):
    shards = {f"w{n}": f"pytorch_model-{n:05}-of-00300.bin" for n in range(1, 301)}
    for key, name in shards.items():
        write(f"m/{name}", checkpoint(mapping(**{key: VECTOR})))
    write("m/pytorch_model.bin.index.json", json.dumps({"weight_map": shards}))
    write("m/config.json", '{"model_type": "bert"}')
    outcome = shell(f"ulimit -n 256; {sys.executable} -m picklegate convert {arguments} -o out")
    assert outcome.code == 0, outcome.err
    assert len(list(Path("out").glob("*.safetensors"))) == 300


def test_tensors_that_paddle_cut_into_pieces_are_refused():
    content = pickled(mapping(**{"w@@.0": UINT16, "UnpackBigParamInfor@@": b"}"}))
    outcome = convert("m.pdparams", content)
    assert outcome.code == 1 and "protocol=4" in outcome.err


def test_nothing_is_written_into_the_hubs_cache():
    snapshot = "hub/models--a--b/snapshots/c0ffee"
    os.makedirs("hub/models--a--b/blobs")
    outcome = convert(f"{snapshot}/m.pt", "torch/state_dict.pt")
    assert outcome.code == 2 and f" convert {snapshot} -o converted" in outcome.err
    assert os.listdir(snapshot) == ["m.pt"]
    assert picklegate("convert", f"{snapshot}/m.pt", "-o", "out/").code == 0


@posix_only
@pytest.mark.parametrize(
    "arguments", [["link.pt"], ["m.pt", "-o", "other"], ["m.pt", "--no-policy"]], ids=" ".join
)
def test_the_swap_is_not_offered_where_it_would_not_be_made(repo, arguments):
    write("m.pt", sample("torch/state_dict.pt"))
    os.symlink("m.pt", "link.pt")
    printed = picklegate("convert", *arguments).out
    assert "Add the result to git" in printed and "--convert" not in printed
