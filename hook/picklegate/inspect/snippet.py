"""The Python that puts what a file needs on torch's allowlist."""

import keyword
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from picklegate.core import graph
from picklegate.core.names import is_identifier_path
from picklegate.core.opcodes.dtypes import pickled_dtype
from picklegate.core.opcodes.values import Global, Node
from picklegate.core.sightings import Sighting
from picklegate.core.weights_only.allowlist import torch_spelling

# These functions return an object that is then given state, so its class must be allowed too.
_RESULT_CLASSES = {
    "numpy.random._pickle.__generator_ctor": "numpy.random.Generator",
    "numpy.random._pickle.__randomstate_ctor": "numpy.random.RandomState",
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": "numpy.random.SeedSequence",
}

# The stems of the classes in `numpy.dtypes`, by numpy's kind letter.
_SIZED_DTYPES = {"i": "Int", "u": "UInt", "f": "Float", "c": "Complex"}
_OTHER_DTYPES = {
    "b": "Bool",
    "O": "Object",
    "S": "Bytes",
    "U": "Str",
    "V": "Void",
    "M": "DateTime64",
    "m": "TimeDelta64",
}


class Needs(NamedTuple):
    """What an allowlist must hold for a file to load."""

    named: Mapping[str, str]  # by the name that torch looks up, the name to import
    unnamed: frozenset[str]  # numpy's classes that the file gives state to and never names


def needs_of(unlisted: Iterable[Sighting], value: Any) -> Needs:
    """What a saved object needs. Raises Irregular on a dtype that numpy would not write."""
    named = {torch_spelling(each.module, each.name): each.canonical for each in unlisted}
    unnamed = set()
    for node, _ in graph.walk(value):
        if type(node) is not Node or not node.states:
            continue
        if node.kind == "numpy.dtype":
            unnamed.add(f"numpy.dtypes.{_dtype_stem(node)}DType")
        elif node.kind in _RESULT_CLASSES:
            unnamed.add(_RESULT_CLASSES[node.kind])
    return Needs(named, frozenset(unnamed))


def merged(all_needs: Iterable[Needs]) -> Needs:
    """What several files need between them."""
    named: dict[str, str] = {}
    unnamed: set[str] = set()
    for needs in all_needs:
        named.update(needs.named)
        unnamed.update(needs.unnamed)
    return Needs(named, frozenset(unnamed))


def can_import(sighting: Sighting) -> bool:
    """Whether a name is fit to write into Python. It comes from the file, and could be anything."""
    if not sighting.resolved or not is_identifier_path(sighting.dotted):
        return False
    return not any(keyword.iskeyword(part) for part in sighting.dotted.split("."))


def render(needs: Needs) -> str:
    """The imports and the call of `add_safe_globals`. Each name must have passed `can_import`."""
    imports = ["import torch"]
    if needs.unnamed:
        imports.insert(0, "import numpy")
    items = []
    taken = {"numpy", "torch"}
    for looked_up, dotted in sorted(needs.named.items()):
        module, _, name = dotted.rpartition(".")
        alias = name
        while alias in taken:
            alias += "_"
        taken.add(alias)
        if alias == name:
            imports.append(f"from {module} import {name}")
        else:
            imports.append(f"from {module} import {name} as {alias}")
        # In a pair, an object is allowed under the file's spelling, wherever it lives today.
        items.append(f'({alias}, "{looked_up}")')
    items += sorted(needs.unnamed)
    call = ["torch.serialization.add_safe_globals([", *(f"    {item}," for item in items), "])"]
    return "\n".join([*imports, "", *call, ""])


def _dtype_stem(node: Node) -> str:
    """`Float32` for a dtype of the class `numpy.dtypes.Float32DType`."""
    has_class_for_code = bool(node.args) and type(node.args[0]) is Global  # as a recarray's has
    if has_class_for_code:
        return "Void"
    dtype = pickled_dtype(node)
    if dtype.code == "f" and dtype.size > 8:
        return "LongDouble"
    if dtype.code == "c" and dtype.size > 16:
        return "CLongDouble"
    if dtype.code in _SIZED_DTYPES:
        return f"{_SIZED_DTYPES[dtype.code]}{dtype.size * 8}"
    return _OTHER_DTYPES[dtype.code]
