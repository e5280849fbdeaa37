"""Runs beside the real libraries and prints, as JSON, how they pickle.

`names` holds what the modules given as arguments export, spelled as pickle spells it: source
alone misses compiled and renamed objects. `samples` holds how real objects use their globals.
"""

import copyreg
import importlib
import io
import itertools
import json
import pickle
import pickletools
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import redirect_stdout, suppress

from samples import SAMPLES
from source import ARGUMENTS, REDUCERS
from usage import Recorder


def exported(module: str) -> dict[str, list[str]]:
    found = {}
    for value in list(vars(importlib.import_module(module)).values()):
        with suppress(Exception):  # Much of a module cannot be pickled.
            stream = pickletools.genops(pickle.dumps(value, 4))
            kept = [(op.name, arg) for op, arg, _ in stream if op.name not in ("FRAME", "MEMOIZE")]
            if len(kept) == 5 and kept[3][0] == "STACK_GLOBAL":
                found[f"{kept[1][1]}.{kept[2][1]}"] = traits(value)
    return found


def traits(value: object) -> list[str]:
    if not isinstance(value, type):
        return [base.__name__ for base in type(value).__mro__]
    own = {method for base in value.__mro__[:-1] for method in vars(base)}
    found = ["class", *(base.__name__ for base in value.__mro__), *own & (REDUCERS | ARGUMENTS)]
    found += ["members"] * bool(getattr(value, "__members__", None))
    return found + ["rebuilder"] * (value in copyreg.dispatch_table)


def record(values: Iterable[object]) -> dict[str, list[str]]:
    uses: defaultdict[str, set[str]] = defaultdict(set)
    for value, protocol in itertools.product(values, (0, 2, 5)):
        try:
            data = pickle.dumps(value, protocol, fix_imports=False)
        except (TypeError, pickle.PicklingError):
            if protocol:  # Classes with __slots__ have no protocol 0.
                raise
        else:
            Recorder(io.BytesIO(data), uses).load()
    return {name: sorted(found) for name, found in uses.items()}


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        names = {module: exported(module) for module in sys.argv[1:]}
        samples = {preset: record(make()) for preset, make in SAMPLES.items()}
    json.dump({"names": names, "samples": samples}, sys.stdout)
