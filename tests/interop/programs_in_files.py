"""Put a generated program into a file: behind one of joblib's wrappers or not, in any container.

The four loaders read the same bytes differently, so a file that passes must be harmless in each.
"""

import bz2
import gzip
import io
import lzma
import pickle
import pickletools
import zlib
from typing import NamedTuple

import joblib
import numpy as np
import torch

from tests.core.opcodes.test_pickles import object_wrapper, wrapper
from tests.interop.programs import STORAGE, WORDS, assemble
from tests.support import binary, call, pickled, tarred, text, torch_zip, zipped


def _load_with_numpy(data):
    loaded = np.load(io.BytesIO(data), allow_pickle=True)
    if isinstance(loaded, np.lib.npyio.NpzFile):
        dict(loaded)


LOADERS = {
    "pickle": pickle.loads,
    "torch": lambda data: torch.load(io.BytesIO(data), weights_only=False),
    "numpy": _load_with_numpy,
    "joblib": lambda data: joblib.load(io.BytesIO(data)),
}


def without_wrapper(random, program):
    return assemble(program, shares_words=True)


def as_objects(random, program):
    """joblib gives the program a memo of its own. Any other loader reads it with the outer one."""
    memo = b"".join(text(random.choice(WORDS)) + b"\x940" for _ in range(random.randrange(12)))
    inner = assemble([program], shares_words=True)
    return pickled(memo, object_wrapper(allow_mmap=b"\x89"), inner)


def as_numbers(random, program):
    """joblib takes the program for an array's bytes. Any other loader carries it out."""
    opcodes = assemble(program).removesuffix(b".")
    shape = b"J" + len(opcodes).to_bytes(4, "little") + b"\x85"
    return pickled(wrapper(shape=shape), opcodes)


def _legacy_pickles():
    """The five pickles of a legacy torch file, and its tensor data."""
    stream = io.BytesIO(STORAGE)
    parts = []
    for _ in range(5):
        start = stream.tell()
        list(pickletools.genops(stream))
        parts.append(STORAGE[start : stream.tell()])
    return [*parts, stream.read()]


MAGIC, VERSION, SYSTEM, *LONE_STORAGE = _legacy_pickles()


def _npy(data):
    header = io.BytesIO()
    fields = {"descr": "|O", "fortran_order": False, "shape": (1,)}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue() + data


def _pickled_storage(data):
    """torch unpickles its facts about the system, and goes on whatever they are."""
    file = b"".join([MAGIC, VERSION, data, *LONE_STORAGE])
    return pickled(call("torch.storage._load_from_bytes", binary(file)))


WRAPPERS = [without_wrapper, as_objects, as_numbers]
CONTAINERS = {
    "pickle": lambda data: data,
    "torch-zip": torch_zip,
    "torch-legacy": lambda data: MAGIC + VERSION + SYSTEM + data + pickle.dumps([], 2),
    "bytes": _pickled_storage,
    "npy": _npy,
    "npz": lambda data: zipped({"a.npy": _npy(data)}),
    "zlib": zlib.compress,
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
}
# No loader opens these. A person unpacks them, and loads the member.
ARCHIVES = {"zip": zipped, "tar": tarred}
NAMES = ["m.pkl", "m.pt", "m.npy", "m.npz", "m.bin", "m.joblib"]


class File(NamedTuple):
    layers: str  # such as "tar>torch-zip>as_objects"
    name: str
    checked: bytes
    loaded: bytes  # differs from what is checked if that is an archive
    loaders: list[str]


def file_of(random, program):
    wrap = random.choice(WRAPPERS)
    container = random.choice(list(CONTAINERS))
    name = random.choice(NAMES)
    data = CONTAINERS[container](wrap(random, program))
    layers = f"{container}>{wrap.__name__}"

    loaders = list(LOADERS)
    if name == "m.joblib" and layers == "pickle>as_objects":
        loaders = ["joblib"]  # the stated excuse: joblib's own form, under joblib's own name
    if random.random() < 0.8:
        return File(layers, name, data, data, loaders)
    archive = random.choice(list(ARCHIVES))
    packed = ARCHIVES[archive]({name: data})
    return File(f"{archive}>{layers}", f"m.{archive}", packed, data, loaders)
