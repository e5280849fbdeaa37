"""Runs beside the real libraries and prints, as JSON, how they pickle.

`names` holds what the modules given as arguments export, spelled as pickle spells it: source
alone misses compiled and renamed objects. `samples` holds the globals of real objects.
"""

import importlib
import io
import json
import pickle
import pickletools
import sys
from contextlib import redirect_stdout, suppress
from typing import Any

from samples import SAMPLES


def exported(module: str) -> dict[str, list[str]]:
    found = {}
    for value in list(vars(importlib.import_module(module)).values()):
        with suppress(Exception):  # Much of a module cannot be pickled.
            stream = pickletools.genops(pickle.dumps(value, 4))
            kept = [(op.name, arg) for op, arg, _ in stream if op.name not in ("FRAME", "MEMOIZE")]
            if len(kept) == 5 and kept[3][0] == "STACK_GLOBAL":
                kind = value if isinstance(value, type) else type(value)
                traits = [base.__name__ for base in kind.__mro__]
                found[f"{kept[1][1]}.{kept[2][1]}"] = traits + ["class"] * (kind is value)
    return found


def record(value: object, protocol: int) -> dict[str, bool]:
    """Map each global in the value's pickle to whether its instances are all created bare."""
    found: dict[str, bool] = {}
    instances: set[type] = set()

    class Writer(pickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            with suppress(Exception):
                maker, arguments = obj.__reduce_ex__(protocol)[:2]
                if maker.__name__ == "__newobj__" and len(arguments) == 1:
                    instances.add(type(obj))
            return NotImplemented

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            target = super().find_class(module, name)
            found[f"{module}.{name}"] = isinstance(target, type) and target in instances
            return target

    stream = io.BytesIO()
    Writer(stream, protocol, fix_imports=False).dump(value)
    Reader(io.BytesIO(stream.getvalue())).load()
    return found


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        names = {module: exported(module) for module in sys.argv[1:]}
        values = {preset: list(make()) for preset, make in SAMPLES.items()}
        samples = {preset: record(v, 2) | record(v, 5) for preset, v in values.items()}
    json.dump({"names": names, "samples": samples}, sys.stdout)
