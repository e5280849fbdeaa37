"""Runs beside the real libraries and prints, as JSON, how they pickle.

    python installed.py --modules MODULE... --samples PRESET...

`names` holds what each module exports, spelled as pickle spells it: source alone misses compiled
and renamed objects. `samples` holds how each preset's real objects use their globals.
"""

import argparse
import copyreg
import importlib
import io
import json
import pickle
import pickletools
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import redirect_stdout

from samples import SAMPLES
from source import ARGUMENTS, REDUCERS
from usage import Recorder


def exported(module: str) -> dict[str, list[str]]:
    """The traits of each thing in a module that is pickled by name."""
    found = {}
    for value in list(vars(importlib.import_module(module)).values()):
        name = pickled_name(value)
        if name:
            found[name] = traits(value)
    return found


def pickled_name(value: object) -> str | None:
    try:
        stream = pickle.dumps(value, 4)
    except Exception:  # Much of a module cannot be pickled, each part in its own way.
        return None
    opcodes = [
        (opcode.name, argument)
        for opcode, argument, _ in pickletools.genops(stream)
        if opcode.name not in ("PROTO", "FRAME", "MEMOIZE", "STOP")
    ]
    match opcodes:
        case [(_, module), (_, name), ("STACK_GLOBAL", _)]:
            return f"{module}.{name}"
    return None


def traits(value: object) -> list[str]:
    """The same traits that source.py and releases.py find in a wheel."""
    if not isinstance(value, type):
        return [base.__name__ for base in type(value).__mro__]
    found = ["class"]
    for base in value.__mro__:
        found.append(base.__name__)
        if base is not object:
            found += (REDUCERS | ARGUMENTS).intersection(vars(base))
    if getattr(value, "__members__", None):
        found.append("members")
    if value in copyreg.dispatch_table:
        found.append("rebuilder")
    return found


def record(values: Iterable[object]) -> dict[str, list[str]]:
    """How the pickles of some values use each global."""
    uses: defaultdict[str, set[str]] = defaultdict(set)
    for value in values:
        for protocol in (0, 2, 5):
            try:
                data = pickle.dumps(value, protocol, fix_imports=False)
            except (TypeError, pickle.PicklingError):
                if protocol == 0:  # It has no form for a class with `__slots__`.
                    continue
                raise
            Recorder(io.BytesIO(data), uses).load()
    return {name: sorted(found) for name, found in uses.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--modules", nargs="*", default=[])
    parser.add_argument("--samples", nargs="*", default=[])
    options = parser.parse_args()
    with redirect_stdout(sys.stderr):
        names = {module: exported(module) for module in options.modules}
        samples = {preset: record(SAMPLES[preset]()) for preset in options.samples}
    json.dump({"names": names, "samples": samples}, sys.stdout)
