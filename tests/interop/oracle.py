"""What real loaders do with some bytes, against what picklegate says of them.

An audit hook records each name that a loader asks for, and stops it at any that is not harmless.
"""

import contextlib
import io
import lzma
import pickle
import resource
import sys
import tarfile
import tempfile
import types
import warnings
import zipfile
from pathlib import Path

import joblib
import numpy as np
import torch

from picklegate.core.blobs import BytesBlob
from picklegate.core.formats import read_contents
from picklegate.core.judge import judge
from picklegate.core.policy.match import Policies
from picklegate.core.policy.model import Entry, Policy

POLICIES = Policies(Policy(allow=(Entry("stand_ins.Thing"),), limits={"bytes": 1 << 24}))
HARMLESS = {
    *("Thing", "OrderedDict", "NumpyArrayWrapper", "ndarray", "dtype", "_reconstruct"),
    *("_frombuffer", "_rebuild_tensor_v2", "FloatStorage", "ByteStorage"),
}
events = None


def _audit(event, arguments):
    if event == "pickle.find_class" and events is not None:
        events.append(".".join(arguments))
        package = arguments[0].partition(".")[0]
        is_known = package in ("stand_ins", "collections", "joblib", "numpy", "torch")
        if not is_known or arguments[1] not in HARMLESS or arguments[0] not in sys.modules:
            raise pickle.UnpicklingError("stopped")


class Watched(type):
    def __setattr__(cls, name, value):
        events.append("a class was changed")

    __setitem__ = __setattr__


class Thing(metaclass=Watched):
    __module__ = "stand_ins"

    def __call__(self, *arguments):
        events.append("an object was called")


sys.addaudithook(_audit)
sys.modules["stand_ins"] = types.SimpleNamespace(Thing=Thing, __spec__=None)


def _numpy(path):
    loaded = np.load(path, allow_pickle=True)
    for key in getattr(loaded, "files", ()):
        with contextlib.suppress(Exception):
            loaded[key]


def _zip(path):
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            with contextlib.suppress(Exception):
                if member.filename.endswith(".pkl"):
                    pickle.loads(archive.read(member))


def _tar(path):
    with tarfile.open(path) as archive:
        for member in archive:
            with contextlib.suppress(Exception):
                pickle.load(archive.extractfile(member))


def _torch(path):
    torch.load(path, weights_only=False)


def _pickle(path):
    pickle.load(io.BytesIO(path.read_bytes()))


def _lzma(path):
    with lzma.open(path) as file:
        pickle.load(file)


LOADERS = {
    ".pt": [_torch],
    ".zip": [_zip, _torch],
    ".tar": [_tar, _torch],
    ".joblib": [joblib.load, _pickle],
    ".npy": [_numpy],
    ".npz": [_numpy],
    ".pkl": [_pickle, joblib.load],
    ".xz": [_lzma],
}


@contextlib.contextmanager
def _little_memory():
    """A loader allocates whatever size a file declares."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (256 << 20), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def loaded_events(data, suffix):
    global events
    seen = set()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), _little_memory():
        warnings.simplefilter("ignore")
        path = Path(folder, "m" + suffix)
        path.write_bytes(data)
        for load in LOADERS[suffix]:
            events = []
            with contextlib.suppress(Exception):
                load(path)
            seen, events = seen | set(events), None
    return seen


def verdict(data, suffix):
    """The names listed, or None if the file fails."""
    contents = read_contents(BytesBlob(data), POLICIES.limits, path="m" + suffix)
    if judge(contents, "m" + suffix, POLICIES, "names").findings:
        return None
    return {each.dotted for each in contents.sightings}
