"""Small torch checkpoints, spelled out in opcodes, and ways to look at what they convert to."""

import json
import struct
from pathlib import Path

from tests.support import ROOT, bare, call, pickled, picklegate, ref, sample, text, torch_zip, write

CASES = ROOT / "tests/data/cases/reports"


def convert(name, content, *options):
    write(name, sample(content) if isinstance(content, str) else content)
    return picklegate("convert", name, *options)


def header_of(path):
    data = Path(path).read_bytes()
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])


def data_of(path):
    data = path.read_bytes()
    return data[8 + int.from_bytes(data[:8], "little") :]


def values_in(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(Path(path).read_text(), parse_constant=refuse)


def number(value):
    return b"\x8a\x09" + value.to_bytes(9, "little", signed=True)


def tensor(shape, strides, offset=0):
    storage = (
        b"(" + text("storage") + ref("torch.FloatStorage") + text("0") + text("cpu") + b"K\x04tQ"
    )
    shape, strides = (b"(" + b"".join(map(number, each)) + b"t" for each in (shape, strides))
    return call(
        "torch._utils._rebuild_tensor_v2", storage, number(offset), shape, strides, b"\x89N"
    )


def mapping(**items):
    return b"}(" + b"".join(text(key) + value for key, value in items.items()) + b"u"


def checkpoint(opcodes):
    return torch_zip(pickled(opcodes), [struct.pack("<4f", 1, 2, 3, 4)])


VECTOR = tensor([4], [1])
NAMESPACE = bare("argparse.Namespace") + mapping(lr=b"K\x01") + b"b"
