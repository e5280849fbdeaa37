"""Whether `torch.load(weights_only=True)` takes a file, by the rules of torch 2.13."""

import keyword
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

from picklegate.convert.read.checkpoint import open_checkpoint
from picklegate.convert.read.tensors import is_record_dtype
from picklegate.convert.read.values import TORCH_CONSTANT
from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged, Refused, Unreadable
from picklegate.core.names import GETATTR, LOAD_FROM_BYTES, is_identifier_path
from picklegate.core.opcodes.dtypes import NumpyType, pickled_dtype
from picklegate.core.opcodes.machine import MODULE_SOURCE
from picklegate.core.opcodes.values import Node
from picklegate.core.records import Contents, Limits
from picklegate.core.sightings import Sighting
from picklegate.core.uses import danger_of

_OPCODES = """
    PROTO STOP MARK GLOBAL NEWOBJ REDUCE BUILD APPEND APPENDS SETITEM SETITEMS TUPLE TUPLE1 TUPLE2
    TUPLE3 NONE NEWTRUE NEWFALSE EMPTY_TUPLE EMPTY_LIST EMPTY_DICT EMPTY_SET BININT BININT1 BININT2
    BINFLOAT BINUNICODE SHORT_BINSTRING BINPERSID BINGET LONG_BINGET BINPUT LONG_BINPUT LONG1
"""
_TYPES = "BFloat16|Bool|Byte|Char|Double|Float|Half|Int|Long|Short"
BUILT_IN = re.compile(
    rf"""collections\.(OrderedDict|Counter) | builtins\.(bytearray|set|complex) | _codecs\.encode
    | torch\.(Size|Tensor|device|nn\.parameter\.Parameter|serialization\._get_layout)
    | torch\.(cuda\.)?(sparse\.)?({_TYPES})Tensor
    | torch\.(cuda\.)?({_TYPES}|Complex(Float|Double))Storage
    | torch\.(QInt8|QInt32|QUInt8|QUInt4x2|QUInt2x4|storage\.Typed|storage\.Untyped)Storage
    | {TORCH_CONSTANT.pattern}
    | torch\._tensor\._rebuild_from_type_v2
    | torch\._utils\._rebuild_(parameter(_with_state)?|q?tensor|tensor_v[23]|wrapper_subclass
        |(sparse|nested)_tensor|meta_tensor_no_storage|device_tensor_from_(numpy|cpu_tensor))
    """,
    re.VERBOSE,
)
_ACCEPTS_ITEMS = ("dict", "collections.OrderedDict", "collections.Counter", "builtins.dict")
# These functions return an object that is then given state, so its class must be listed too.
_RESULT_CLASSES = {
    "numpy.random._pickle.__generator_ctor": "numpy.random.Generator",
    "numpy.random._pickle.__randomstate_ctor": "numpy.random.RandomState",
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": "numpy.random.SeedSequence",
}
_SIZED_CLASSES = {"i": "Int", "u": "UInt", "f": "Float", "c": "Complex"}
_OTHER_CLASSES = {
    "b": "Bool",
    "O": "Object",
    "U": "Str",
    "V": "Void",
    "M": "DateTime64",
    "m": "TimeDelta64",
}


class Needs(NamedTuple):
    """What an allowlist must hold."""

    named: dict[str, str]  # by the name that torch looks up, the name to import
    unnamed: set[str]  # Python expressions


class Answer(NamedTuple):
    verdict: Literal["loads", "needs-allowlist", "blocked"]
    reason: str
    needs: Needs | None = None

    @property
    def snippet(self) -> str | None:
        return self.needs and snippet(self.needs)


def ask(blob: Blob, contents: Contents) -> Answer | None:
    """None for a file that is not torch's."""
    try:
        if contents.format in ("torchscript", "torch-package", "pt2"):
            raise Refused(
                f"a {contents.format} archive holds code; use its own loader if you trust it"
            )
        if contents.format not in ("torch-zip", "torch-legacy"):
            if contents.format == "pickle" and any(
                s.module[:6] == "torch." for s in contents.sightings
            ):
                raise Refused("`pickle.dump` wrote it, and `torch.load` is for `torch.save`")
            return None
        if contents.problems:
            raise Damaged(contents.problems[0].detail)
        named = _named_classes(contents)
        unnamed = _unnamed_classes(blob)
    except Refused as blocker:
        return Answer("blocked", f"No allowlist helps: {blocker.args[0]}.")
    except Unreadable as error:
        return Answer("blocked", f"It cannot be read: {error}. Get a sound copy.")
    if not named and not unnamed:
        return Answer("loads", "It names only what torch allows by default.")
    reason = "It loads once these are allowed. Running the snippet imports them, so read it first."
    return Answer("needs-allowlist", reason, Needs(named, unnamed))


def _named_classes(contents: Contents) -> dict[str, str]:
    """By the name that torch looks up, the name to import."""
    needed = {}
    for sighting in contents.sightings:
        name = sighting.canonical
        # Torch translates Python 2's names, but not numpy's or pathlib's old ones.
        spelled = sighting.dotted if name.startswith(("numpy.", "pathlib.")) else name
        if BUILT_IN.fullmatch(spelled):
            continue
        if (
            name in (GETATTR, LOAD_FROM_BYTES)
            or danger_of(sighting)
            or not _is_importable(sighting)
        ):
            raise Refused(
                f"it needs {sighting.dotted}, and allowing that could run any code;"
                " save it again as tensors and plain values"
            )
        needed[spelled] = name
    return needed


def _is_importable(sighting: Sighting) -> bool:
    parts = sighting.dotted.split(".")
    return (
        sighting.resolved
        and is_identifier_path(sighting.dotted)
        and not any(map(keyword.iskeyword, parts))
    )


def _unnamed_classes(blob: Blob) -> set[str]:
    """Python expressions for classes that are given state but never named. Raises on a blocker."""
    with ExitStack() as resources:
        checkpoint = open_checkpoint(blob, Budget(Limits(), blob.size()), resources)
    if MODULE_SOURCE in checkpoint.opcodes:
        raise Refused("it is a whole module in the legacy format; save its `state_dict()`")
    if odd := set(checkpoint.opcodes).difference(_OPCODES.split()):
        raise Refused(
            f"torch's restricted loader lacks the opcode {'FRAME' if 'FRAME' in odd else min(odd)};"
            " save it with the default `pickle_protocol=2`"
        )
    found = set()
    for node in _nodes(checkpoint.value):
        if (node.pairs and node.kind not in _ACCEPTS_ITEMS) or (node.items and node.kind != "list"):
            raise Refused(
                f"torch sets items only on plain dicts and lists, and this has a {node.kind};"
                " save that as a plain one"
            )
        if node.states and node.kind == "numpy.dtype":
            name = "Void" if is_record_dtype(node) else _dtype_class(pickled_dtype(node))
            found.add(f"numpy.dtypes.{name}DType")
        elif node.states and node.kind in _RESULT_CLASSES:
            found.add(_RESULT_CLASSES[node.kind])
    return found


def _dtype_class(dtype: NumpyType) -> str:
    if dtype.code in _SIZED_CLASSES:
        is_long = dtype.size > (16 if dtype.code == "c" else 8)
        long_class = "CLongDouble" if dtype.code == "c" else "LongDouble"
        return long_class if is_long else f"{_SIZED_CLASSES[dtype.code]}{dtype.size * 8}"
    return _OTHER_CLASSES.get(dtype.code, "Bytes")


def _nodes(root: Any) -> Iterator[Node]:
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        if id(value) not in seen and isinstance(value, Node | tuple):
            seen.add(id(value))
            if isinstance(value, Node):
                yield value
                pending += [value.args, *value.items, *value.pairs, *value.states]
            else:
                pending += value


def snippet(needs: Needs) -> str:
    named, unnamed = needs
    imports, items = ["import numpy"] * bool(unnamed) + ["import torch"], []
    taken = {"numpy", "torch"}
    for spelled, dotted in sorted(named.items()):
        module, _, name = dotted.rpartition(".")
        alias = name
        while alias in taken:
            alias += "_"
        taken.add(alias)
        imports.append(f"from {module} import {name}" + f" as {alias}" * (alias != name))
        # With a name beside it, an object is allowed under the file's spelling, wherever it lives.
        items.append(f'({alias}, "{spelled}")')
    listed = [f"    {item}," for item in (*items, *sorted(unnamed))]
    return "\n".join([*imports, "", "torch.serialization.add_safe_globals([", *listed, "])", ""])
