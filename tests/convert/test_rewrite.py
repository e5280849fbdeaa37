import argparse
import collections
import enum
import io
import os
import pathlib
import pickle
import struct
import zipfile

import pytest

from tests.convert.making import VECTOR, checkpoint, convert, mapping
from tests.support import (
    call,
    names_in,
    pickled,
    picklegate,
    posix_only,
    ref,
    sample,
    shell,
    text,
    torch_zip,
)


class Mode(enum.Enum):
    FAST = "fast"


Point = collections.namedtuple("Point", "x y")


def to_torch(content, *options):
    return convert("m.pt", content, "--to", "torch", *options)


def rewritten(value, protocol):
    """Our own output, from values that this test made, so it is safe to load."""
    outcome = to_torch(torch_zip(pickle.dumps(value, protocol)))
    assert outcome.code == 0, outcome.err
    with zipfile.ZipFile("m.plain.pt") as archive:
        return pickle.loads(archive.read("archive/data.pkl")), outcome.out


@pytest.mark.parametrize("protocol", range(6))
def test_plain_values_and_keys_keep_their_types(protocol):
    state = collections.OrderedDict(a=1)
    state._metadata = {"": {"version": 1}}
    value = {
        1: [None, True, -1, 255, 256, -(2**31), 2**31, -(2**70), float("inf"), 1j],
        "1": ("é" * 5000, b"", b"\x00\xff", bytearray(b"a"), {1, (2, 3)}),
        (1, "a"): collections.Counter({3: 1}),
        b"key": state,
        None: {0.5: ()},
    }
    found, printed = rewritten(value, protocol)
    assert repr(found) == repr(value) and found[b"key"]._metadata == state._metadata
    assert "changed" not in printed.replace("unchanged", "") and "needs no change" in printed


@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_objects_become_plain_and_each_change_is_said(protocol):
    value = {
        "args": argparse.Namespace(lr=0.1, out=pathlib.PurePosixPath("/a"), mode=Mode.FAST),
        "runs": [collections.defaultdict(list, a=[1]) for _ in range(50)],
        "by_class": {Mode: Point(1, 2)},
        "hub_token": "s3cret",
    }
    found, printed = rewritten(value, protocol)
    assert found == {
        "args": {"lr": 0.1, "out": "/a", "mode": "fast"},
        "runs": [{"a": [1]}] * 50,
        "by_class": {f"{__name__}.Mode": (1, 2)},
        "hub_token": "<HUB_TOKEN>",
    }
    assert "changed: runs.*: collections.defaultdict became a dict" in printed
    assert '`args.lr` is now `args["lr"]`' in printed and "must change" in printed


def test_a_key_or_a_tensors_part_is_never_dropped_on_its_own():
    keyed = b"}" + call("a.f") + b"Ns"
    broken = call("torch._utils._rebuild_parameter", call("a.f"))
    refusal = to_torch(checkpoint(mapping(w=VECTOR, keyed=keyed, broken=broken))).err
    assert refusal.endswith("--drop keyed --drop broken\n")


def test_a_rewritten_rng_state_names_three_globals():
    assert "needs no change" in to_torch("trainer/sft_lora/checkpoint-2/rng_state.pth").out
    assert names_in(pathlib.Path("m.plain.pt").read_bytes()) == {
        "collections.OrderedDict",
        "torch.ByteStorage",
        "torch._utils._rebuild_tensor_v2",
    }


def test_storages_are_stored_once_and_aligned():
    to_torch(checkpoint(mapping(a=VECTOR, b=VECTOR)))
    data = pathlib.Path("m.plain.pt").read_bytes()
    values = struct.pack("<4f", 1, 2, 3, 4)
    assert data.count(values) == 1 and data.index(values) % 64 == 0
    assert zipfile.ZipFile(io.BytesIO(data)).testzip() is None


@posix_only
@pytest.mark.parametrize("target", ["torch", "safetensors"])
def test_a_refusal_spells_out_the_command_that_works(target):
    hooks = mapping(**{f"h{n}": call("a.f") for n in range(40)})
    content = checkpoint(mapping(w=VECTOR, hooks=hooks, **{"-it's": call("os.system", text("x"))}))
    outcome = convert("m.pt", content, "--to", target)
    assert (outcome.code, os.listdir()) == (1, ["m.pt"])
    followed = shell(outcome.err.split("run: ")[1])
    assert followed.code == 0 and "left out: hooks" in followed.out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickled(b"]2a"), "contains itself"),
        (pickled(b"N" + b"2\x86" * 60), "blow up"),
        (pickled(b"}(", ref("a.B"), b"N", text("a.B"), b"Nu"), "would become the same"),
        (pickle.dumps({frozenset([1]): 1}), "keyed by objects"),
        (pickle.dumps([1 << 3000]), "too long"),
        (pickled(call("torch.device", call("os.system", text("x")))), "os.system"),
        (sample("sklearn/pipeline.pkl"), "skops"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_kept_is_refused(content, message):
    outcome = to_torch(content)
    assert (outcome.code, os.listdir()) == (1, ["m.pt"])
    assert message in outcome.err


def test_the_input_is_rewritten_in_place_only_if_nothing_is_lost():
    in_place = ("-o", "m.pt", "--force")
    assert to_torch("torch/checkpoint_namespace.pth.tar", *in_place).code == 2
    assert to_torch("torch/tensor_plain_pickle.pkl", *in_place).code == 2
    assert to_torch("torch/state_dict_proto4.pt", "-o", "m.pt").code == 2
    assert to_torch("torch/state_dict_proto4.pt", *in_place).code == 0
    assert "(weights_only=True): loads" in picklegate("inspect", "m.pt").out
