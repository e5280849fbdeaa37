"""What an inert value stands for, if it holds no others: None, a number, text or bytes."""

import base64
import codecs
import math
import re
import struct
from typing import Any, NamedTuple

from picklegate.convert.read import dates
from picklegate.convert.read.refusals import NoEquivalent, no_equivalent
from picklegate.convert.read.values import is_plain_class
from picklegate.core.opcodes.byte_values import open_bytes
from picklegate.core.opcodes.dtypes import pickled_dtype
from picklegate.core.opcodes.values import Global, Node, Py2String, Span, is_kind

NUMPY_SCALAR = "numpy._core.multiarray.scalar"
BYTEARRAYS = ("bytearray", "builtins.bytearray")
LATIN1 = "latin-1"  # the kind of a Python 2 string that is not UTF-8
# Dtypes and quantization schemes.
TORCH_CONSTANT = re.compile(
    r"torch\.(bool|b?float\d\w*|complex\d+|q?u?int\d\w*|bits\d\w*|per_(tensor|channel)_\w+)",
    re.ASCII,
)
_NUMPY_TYPE = re.compile(r"numpy\.(u?int|float|bool)\w*")
# The `struct` module's format for each of numpy's type codes.
_STRUCT_FORMATS = {
    "b1": "?",
    "f2": "e",
    "f4": "f",
    "f8": "d",
    "i1": "b",
    "i2": "h",
    "i4": "i",
    "i8": "q",
    "u1": "B",
    "u2": "H",
    "u4": "I",
    "u8": "Q",
}
_LARGEST_VALUE = 16 << 20
_LARGEST_INTEGER = 10**4000  # Python refuses to print or parse one that is much longer.

# Some Pythons pickle an enum's member by name. transformers' values are the names in lower case,
# except these.
_TRANSFORMERS_VALUES = {
    "ADAMW_BNB": "adamw_bnb_8bit",
    "LION": "lion_32bit",
    "PAGED_ADAMW": "paged_adamw_32bit",
    "PAGED_ADEMAMIX": "paged_ademamix_32bit",
    "PAGED_LION": "paged_lion_32bit",
    "REDUCE_ON_PLATEAU": "reduce_lr_on_plateau",
    "RMSPROP_8BIT": "rmsprop_bnb_8bit",
    "RMSPROP_32BIT": "rmsprop_bnb_32bit",
}


class Scalar(NamedTuple):
    """For example, Scalar("/runs/1", "pathlib.PosixPath") or Scalar(0.5)."""

    value: object
    kind: str | None = None  # what the original was, if not of the value's own type


def as_scalar(value: Any) -> Scalar:
    """Raises NoEquivalent for whatever has no such form."""
    if isinstance(value, Py2String):
        return _from_python2(value.encode("latin-1"))
    if value is None or isinstance(value, str | float):
        return Scalar(value)
    if isinstance(value, int) and abs(value) < _LARGEST_INTEGER:
        return Scalar(value)
    if isinstance(value, Span):
        return _from_span(value)
    if isinstance(value, bytes) or is_kind(value, *BYTEARRAYS, "builtins.bytes", "_codecs.encode"):
        with open_bytes(value) as blob:
            _require_small(blob.size())
            return Scalar(blob.read_at(0, blob.size()))
    if isinstance(value, Global):
        return _from_global(value)
    if isinstance(value, Node) and not (value.states or value.items or value.pairs):
        return Scalar(_from_call(value), value.kind)
    raise no_equivalent(value)


def for_json(scalar: Scalar) -> Scalar:
    """Spell as text what strict JSON lacks: bytes, the infinities and NaN."""
    value = scalar.value
    if isinstance(value, bytes):
        return Scalar(base64.b64encode(value).decode(), "base64")
    if isinstance(value, float) and not math.isfinite(value):
        spelled = {"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN"}[str(value)]
        return Scalar(spelled, scalar.kind or "float")
    return scalar


def is_enum_member(name: Global) -> bool:
    """Whether a global was fetched as `getattr(Mode, "FAST")`, as Python 3.11 pickles a member."""
    return name.owner is not None and name.name.rpartition(".")[2].isupper()


def is_call_on_value(node: Node) -> bool:
    """Whether an object was made as `Mode("fast")`, as an enum's member or a Decimal is."""
    return len(node.args) == 1 and isinstance(node.args[0], str | int | float)


def _from_python2(raw: bytes) -> Scalar:
    try:
        return Scalar(raw.decode())
    except UnicodeError:
        return Scalar(raw.decode("latin-1"), LATIN1)


def _from_span(span: Span) -> Scalar:
    """A long string or bytes value, which the reader left in the file. It reads as a short one."""
    _require_small(span.length)
    raw = span.window().read_exactly(0, span.length)
    if span.encoding is None:
        return Scalar(raw)
    if span.encoding == "latin-1":  # Python 2's `str`
        return _from_python2(raw)
    if span.encoding == "unicode-escape":  # the same at protocol 0
        unescaped: Any = codecs.escape_decode(raw)[0]
        return _from_python2(unescaped)
    return Scalar(raw.decode(span.encoding, "surrogatepass"))


def _require_small(size: int) -> None:
    if size > _LARGEST_VALUE:
        raise NoEquivalent("over 16 MiB of bytes or text; write it to a file of its own")


def _from_global(name: Global) -> Scalar:
    if name.owner and is_enum_member(name):
        member = name.name.rpartition(".")[2]
        if name.module.startswith("transformers."):
            member = _TRANSFORMERS_VALUES.get(member, member.lower())
        return Scalar(member, name.owner.dotted)
    if _NUMPY_TYPE.fullmatch(name.dotted) or TORCH_CONSTANT.fullmatch(name.dotted):
        return Scalar(name.dotted, "name")
    raise no_equivalent(name)


def _from_call(node: Node) -> object:
    if node.kind == "torch.device":
        return _joined(":", node.args)
    if node.kind == "fractions.Fraction":
        return _joined("/", node.args)
    if node.kind.startswith("pathlib."):
        return _from_path(node)
    if node.kind == NUMPY_SCALAR:
        return _from_numpy(*node.args)
    if node.kind in dates.DATES:
        return dates.as_text(node)
    if is_plain_class(node) and is_call_on_value(node):
        return as_scalar(node.args[0]).value
    raise no_equivalent(node)


def _joined(separator: str, args: Any) -> str:
    return separator.join(str(part) for part in args if isinstance(part, str | int))


def _from_path(node: Node) -> str:
    """A path is pickled as its parts, or from Python 3.12 sometimes whole."""
    text = "/".join(node.args)
    if "Windows" in node.kind:
        text = text.replace("\\", "/")
    if len(node.args) > 1:
        # A first part of `/` or `C:\` already ends in a separator.
        text = re.sub(r"^(\w:)?//", r"\1/", text)
    return text


def _from_numpy(pickled: Any, data: Any) -> object:
    dtype = pickled_dtype(pickled)
    with open_bytes(data) as blob:
        raw = blob.read_at(0, min(dtype.size, _LARGEST_VALUE))
    if dtype.code == "U":
        return raw.decode("utf-32-be" if dtype.big_endian else "utf-32-le", "surrogatepass")
    code = _STRUCT_FORMATS.get(f"{dtype.code}{dtype.size}")
    if code is None or len(raw) != dtype.size:
        raise NoEquivalent("a numpy scalar that is no plain number")
    byte_order = ">" if dtype.big_endian else "<"
    return struct.unpack(byte_order + code, raw)[0]
