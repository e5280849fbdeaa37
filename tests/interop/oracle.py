"""What real loaders do with some bytes, against what picklegate says of them.

An audit hook records each name that a loader asks for, and stops it at any that is not harmless.
"""

import contextlib
import faulthandler
import io
import json
import lzma
import os
import pickle
import resource
import signal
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
from picklegate.core.formats.contents import read_contents
from picklegate.core.policy.judge import judge
from picklegate.core.policy.model import Demands, Entry, Policies, Policy

POLICIES = Policies(Policy(allow=(Entry("stand_ins.Thing"),), limits={"bytes": 1 << 24}))
HARMLESS = {
    *("Thing", "OrderedDict", "NumpyArrayWrapper", "ndarray", "dtype", "_reconstruct"),
    *("_frombuffer", "_rebuild_tensor_v2", "FloatStorage", "ByteStorage"),
}
events = None  # a file, in the process that loads


def _record(event):
    print(json.dumps(event), file=events)


def _audit(event, arguments):
    if event == "pickle.find_class" and events is not None:
        _record(".".join(arguments))
        package = arguments[0].partition(".")[0]
        is_known = package in ("stand_ins", "collections", "joblib", "numpy", "torch")
        if not is_known or arguments[1] not in HARMLESS or arguments[0] not in sys.modules:
            raise pickle.UnpicklingError("stopped")


class Watched(type):
    def __setattr__(cls, name, value):
        _record("a class was changed")

    __setitem__ = __setattr__


class Thing(metaclass=Watched):
    __module__ = "stand_ins"

    def __call__(self, *arguments):
        _record("an object was called")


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


def _load_in_child(path, log):
    global events
    events = log
    # A loader allocates whatever size a file declares.
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (256 << 20),) * 2)
    faulthandler.disable()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(10)
    for load in LOADERS[path.suffix]:
        with contextlib.suppress(Exception):
            load(path)


def loaded_events(data, suffix):
    """In a child process, since numpy corrupts its memory on some dtypes' state."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path, log = Path(folder, "m" + suffix), Path(folder, "log")
        path.write_bytes(data)
        with log.open("w", buffering=1) as file:
            if not (child := os.fork()):
                try:
                    _load_in_child(path, file)
                finally:
                    os._exit(0)
        os.waitpid(child, 0)
        return set(map(json.loads, log.read_text().splitlines()))


def verdict(data, suffix):
    """The names listed, or None if the file fails."""
    contents = read_contents(BytesBlob(data), POLICIES.limits, path="m" + suffix)
    findings, _ = judge(contents, "m" + suffix, POLICIES, Demands())
    if findings:
        return None
    return {each.dotted for each in contents.sightings}
