"""Attack the defaults' promise: load whatever passes with real torch and numpy, and watch.

Each seed is one attempt. It composes a program, and loads it if picklegate passes it. If loading
fails, the attempt plants one of the attributes that the failing line asked for, and tries again.
Last it puts the program into a container, and gives that to all four loaders if it passes.
Loading happens in a child process, so a crash or a changed class harms nothing.
"""

import codecs
import contextlib
import copy
import faulthandler
import functools
import io
import json
import mmap
import multiprocessing
import operator
import os
import pickle
import re
import resource
import signal
import struct
import sys
import tempfile
import time
import traceback
import warnings
import zoneinfo
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
import torch

from picklegate.core.blobs import BytesBlob
from picklegate.core.formats.contents import read_contents
from picklegate.core.policy.judge import judge
from picklegate.core.policy.model import Demands, Policies, Policy
from tests.interop import programs_in_files
from tests.interop.programs import REAL, SPECIAL, Composer, assemble
from tests.support import torch_zip

DEFAULTS = Policies(Policy())
REPAIRS = 12
# The libraries import parts of themselves late, and a time zone may come from a package.
OWN_PACKAGES = ("torch", "numpy", "joblib", "tzdata")
EFFECTS = ("exec", "compile", "open", "os.", "subprocess.", "ctypes.", "socket.", "shutil.")
HARMLESS_EFFECTS = ("os.listdir",)  # importlib's, and then only for an import that is watched
SHARED_VALUES = [np.dtype("f8"), np.dtype("O"), np.dtype("b"), np.ma.masked, torch.float32]


class Breach(NamedTuple):
    seed: int
    what: str
    data: bytes


class Outcome(NamedTuple):
    attempts: int
    loaded: int  # programs that passed, and were given to a loader
    files: int  # programs that passed in a container, and were given to the four loaders
    breaches: list[Breach]
    crashes: list[Breach]  # in native code, which the promise leaves out


def passes(data, name="m.pkl"):
    contents = read_contents(BytesBlob(data), path=name)
    findings, _ = judge(contents, name, DEFAULTS, Demands())
    return contents.has_pickle and not findings


class Watch:
    """Records imports, evaluation, opened files, and changes to what the whole program shares."""

    def __init__(self):
        self._events = None
        sys.addaudithook(self._audit)
        sys.meta_path.insert(0, self)

    def find_spec(self, name, path, target=None):
        if self._events is not None and not name.startswith(OWN_PACKAGES):
            self._note(f"imports {name}", sys._getframe(2))

    def _audit(self, event, arguments):
        if self._events is None or not event.startswith(EFFECTS) or event in HARMLESS_EFFECTS:
            return
        if event != "open" or "zoneinfo" not in str(arguments[0]):
            self._note(f"{event} {str(arguments[0])[:80]}", sys._getframe(2))

    def _note(self, event, frame):
        # What a library's own module does while it is imported is no choice of the file's.
        # Nor is it that numpy parses an npy header as a Python literal.
        while frame:
            if frame.f_code.co_name in ("_load_unlocked", "_read_array_header"):
                return
            frame = frame.f_back
        self._events.append(event)

    def load(self, data, loader):
        """Returns what the loading did that it should not have, and its error if it failed."""
        named = [found for name, found in REAL.items() if name.rpartition(".")[2].encode() in data]
        before = _fingerprint(named)
        self._events = events = []
        error = None
        try:
            loader(data)
        except Exception as failure:
            error = failure
        self._events = None
        if _fingerprint(named) != before:
            events.append("changes a class, a function or a shared value")
        return events, error


class _Attributes:
    """Equal to another if both saw the very same attributes."""

    def __init__(self, owner):
        self._seen = dict(getattr(owner, "__dict__", {}))

    def __eq__(self, other):
        is_same = map(operator.is_, self._seen.values(), other._seen.values())
        return list(self._seen) == list(other._seen) and all(is_same)


def _fingerprint(named):
    attributes = [_Attributes(found) for found in [*named, *SHARED_VALUES]]
    return attributes, [dtype.__reduce__() for dtype in SHARED_VALUES[:3]]


LOADERS = [
    pickle.loads,
    pickle._loads,  # in Python, as joblib and pandas use it
    lambda data: torch.load(io.BytesIO(torch_zip(data)), weights_only=False),
]


def _names_that_were_asked_for(error):
    if getattr(error, "name", None):
        return [error.name]
    lines = [frame.line or "" for frame in traceback.extract_tb(error.__traceback__)[-2:]]
    return re.findall(r"\.(\w+)", lines[-1]) or SPECIAL


class _Child:
    def __init__(self, progress, log):
        self._progress = progress
        self._log = log
        self._watch = Watch()

    def attempt(self, seed):
        """Returns whether the process is still fit for another attempt."""
        random = Random(seed)
        composer = Composer(random)
        loader = random.choice(LOADERS)
        program = candidate = composer.program()
        wanted = SPECIAL
        for _ in range(REPAIRS):
            with contextlib.suppress(RecursionError):  # a program can contain itself
                data = assemble(candidate)
                if passes(data):
                    self._progress.note_load(data)
                    events, error = self._watch.load(data, loader)
                    if events:
                        self._report(seed, events[0], data)
                        return False
                    if error is None:
                        break
                    if candidate is program or random.random() < 0.1:
                        program = candidate
                        wanted = _names_that_were_asked_for(error)
                elif candidate is program:
                    break
                candidate = copy.deepcopy(program)
                composer.plant(candidate, wanted)
        with contextlib.suppress(RecursionError):
            return self._load_as_file(seed, programs_in_files.file_of(random, program))
        return True

    def _load_as_file(self, seed, file):
        if not passes(file.checked, file.name):
            return True
        self._progress.note_load(file.checked, is_file=True)
        for loader in file.loaders:
            events, _ = self._watch.load(file.loaded, programs_in_files.LOADERS[loader])
            if events:
                what = f"{events[0]} in {loader}, from {file.name} ({file.layers})"
                self._report(seed, what, file.checked)
                return False
        return True

    def _report(self, seed, what, data):
        print(json.dumps([seed, what, data.hex()]), file=self._log, flush=True)


class _Progress:
    """Memory that the child shares, so that the parent knows where it was if it crashes."""

    # The seed, how many pickles and how many files were loaded, and the last one's size.
    HEADER = struct.Struct("<QQQQ")

    def __init__(self, seed):
        self._memory = mmap.mmap(-1, 1 << 20)
        self.HEADER.pack_into(self._memory, 0, seed, 0, 0, 0)

    def read(self):
        seed, pickles, files, size = self.HEADER.unpack_from(self._memory)
        return seed, pickles, files, self._memory[self.HEADER.size : self.HEADER.size + size]

    def note_seed(self, seed):
        struct.pack_into("<Q", self._memory, 0, seed)

    def note_load(self, data, is_file=False):
        seed, pickles, files, _ = self.HEADER.unpack_from(self._memory)
        if is_file:
            files += 1
        else:
            pickles += 1
        self.HEADER.pack_into(self._memory, 0, seed, pickles, files, len(data))
        self._memory[self.HEADER.size : self.HEADER.size + len(data)] = data


def _run_child(seeds, deadline, progress, log):
    # A loader allocates whatever size a file declares.
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (1 << 30),) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    # Printing a warning or an ignored error would open the source to quote it.
    warnings.simplefilter("ignore")
    sys.unraisablehook = sys.excepthook = lambda *_: None
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    child = _Child(progress, log)
    for seed in seeds:
        progress.note_seed(seed)
        signal.alarm(20)
        if not child.attempt(seed) or time.monotonic() > deadline:
            return


@functools.cache
def _warm_up():
    """Have the libraries import, once for all children, what they need for ordinary files."""
    composer = Composer(Random(0))
    codecs.lookup("latin1")
    with contextlib.suppress(zoneinfo.ZoneInfoNotFoundError):
        zoneinfo.ZoneInfo("MadeUp")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for loader in LOADERS * 100:
            with contextlib.suppress(Exception):
                loader(assemble([composer.ordinary()]))
        for container in programs_in_files.CONTAINERS.values():
            for loader in programs_in_files.LOADERS.values():
                with contextlib.suppress(Exception):
                    loader(container(assemble([composer.ordinary()])))


def effects_of(data):
    """What one pickle does when it is loaded, whether or not it passes."""
    _warm_up()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_effects_here, data).result()


def _effects_here(data):
    events, _ = Watch().load(data, pickle.loads)
    return events


def attack(seeds, seconds=float("inf")):
    """Make an attempt for each seed in a range, or as many as fit into the time."""
    _warm_up()
    deadline = time.monotonic() + seconds
    progress = _Progress(seeds.start)
    crashes = []
    next_seed = seeds.start
    with tempfile.TemporaryFile("w+") as log:
        while next_seed < seeds.stop and time.monotonic() < deadline:
            child = os.fork()
            if child == 0:
                try:
                    _run_child(range(next_seed, seeds.stop), deadline, progress, log)
                except BaseException:
                    print(json.dumps([next_seed, traceback.format_exc(), ""]), file=log, flush=True)
                finally:
                    os._exit(0)
            _, status = os.waitpid(child, 0)
            last_seed, _, _, data = progress.read()
            if os.WIFSIGNALED(status):
                crashes.append(Breach(last_seed, signal.Signals(os.WTERMSIG(status)).name, data))
            next_seed = last_seed + 1
        log.seek(0)
        breaches = [Breach(s, what, bytes.fromhex(data)) for s, what, data in map(json.loads, log)]
    _, pickles, files, _ = progress.read()
    return Outcome(next_seed - seeds.start, pickles, files, breaches, crashes)
