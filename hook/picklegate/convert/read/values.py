"""What inert values stand for: mappings, sequences, or single values."""

import base64
import math
import re
import struct
from typing import Any

from picklegate.convert.advice.routes import route_for
from picklegate.convert.read.tensors import NoEquivalent, object_array_items
from picklegate.core.danger import known_danger
from picklegate.core.errors import Damaged
from picklegate.core.opcodes.dtypes import element_count, pickled_dtype
from picklegate.core.opcodes.values import Global, Node, Py2String, Span, is_kind, open_bytes

Pairs = list[tuple[Any, Any]]

_SETS = ("builtins.set", "builtins.frozenset", "torch.Size", "builtins.list", "builtins.tuple")
_DICTS = ("collections.OrderedDict", "collections.Counter", "builtins.dict")
_BYTES = ("bytearray", "builtins.bytearray", "builtins.bytes", "_codecs.encode")
_BY_ARGUMENTS = ("builtins.complex", "builtins.range", "builtins.slice", "datetime.timedelta")
_SCALAR_FORMATS = {
    "b1": "?",
    "f2": "e",
    "f4": "f",
    "f8": "d",
    "i1": "b",
    "i2": "h",
    "i4": "i",
    "i8": "q",
}
_LARGEST_VALUE = 16 << 20
# The attributes of these packages' objects mean nothing without their classes.
_OPAQUE_PACKAGES = ("xgboost", "lightgbm", "sklearn", "pandas", "scipy", "numpy")
NUMPY_SCALAR = "numpy._core.multiarray.scalar"
# Dtypes and quantization schemes.
TORCH_CONSTANT = re.compile(
    r"torch\.(bool|b?float\d\w*|complex\d+|q?u?int\d\w*|bits\d\w*|per_(tensor|channel)_\w+)",
    re.ASCII,
)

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


def attributes(node: Node) -> dict[str, Any]:
    """The attributes that BUILD gave an object, if its state is no more than that."""
    found: dict[str, Any] = {}
    for state in node.states:
        for part in state if type(state) is tuple and len(state) == 2 else (state,):
            if is_kind(part, "dict", *_DICTS):
                found |= part.fields()
            elif part is not None:
                raise no_equivalent(node)
    return found


def has_fields(value: Any, *names: str) -> bool:
    """Modules and training arguments are known by their fields: subclasses have any name."""
    states = value.states if isinstance(value, Node) else ()
    fields = states[0].fields() if states and isinstance(states[0], Node) else {}
    return set(names) <= fields.keys()


def is_module(value: Any) -> bool:
    return has_fields(value, "_parameters", "_buffers", "_modules")


def is_training_arguments(value: Any) -> bool:
    return has_fields(value, "output_dir", "per_device_train_batch_size")


def is_dict(node: Node) -> bool:
    """Whether a mapping's entries are its items, rather than its attributes."""
    return bool(node.pairs) or node.kind.startswith(("dict", "collections.", "builtins."))


def unwrap(value: Any) -> Any:
    """Look through wrappers that only carry another value."""
    for _ in range(8):
        if not isinstance(value, Node):
            break
        if value.kind.startswith("omegaconf."):
            fields = attributes(value)
            value = fields["_val" if "_val" in fields else "_content"]
        elif (array := object_array_items(value)) and array[0] == ():
            value = array[1][0]  # as `np.save` wraps a dict
        else:
            break
    return value


def as_mapping(node: Node) -> Pairs | None:
    """A dict's entries, or the attributes of an object that has nothing else."""
    if node.kind in _DICTS and node.args:
        given = node.args[0]
        pairs = list(given.entries()) or [tuple(as_sequence(pair) or ()) for pair in given.items]
        return [*pairs, *node.entries()]
    if node.kind in ("dict", "collections.defaultdict", *_DICTS):
        return list(node.entries())
    if not is_plain_class(node) or node.args != () or node.items:
        return None
    if node.pairs:
        return list(node.entries())
    return (
        list(attributes(node).items()) if node.states or node.kind.endswith("Namespace") else None
    )


def as_sequence(value: Any) -> list[Any] | None:
    if type(value) is tuple:
        return list(value)
    if not isinstance(value, Node):
        return None
    if value.kind in ("list", "set") or (value.kind == "collections.deque" and not value.args[:1]):
        return list(value.items)
    if value.kind in (*_SETS, "collections.deque"):
        given: Any = value.args[0] if value.args else ()
        return [*(given if type(given) is tuple else given.items), *value.items]
    if value.kind in _BY_ARGUMENTS:
        return list(value.args)
    array = object_array_items(value)
    return _rows(*array) if array else None


def _rows(shape: tuple[int, ...], items: list[Any]) -> list[Any]:
    """An array of objects as nested sequences."""
    if element_count(shape) != len(items):
        raise Damaged("an array's shape does not match its items")
    for length in reversed(shape[1:]) if items else ():
        items = [tuple(items[start : start + length]) for start in range(0, len(items), length)]
    return items


def as_scalar(value: Any) -> tuple[object, str | None]:
    """A single value for JSON, and its type where JSON's is not the original."""
    found, kind = as_value(value)
    if isinstance(found, bytes):
        return base64.b64encode(found).decode(), "base64"
    if isinstance(found, float) and not math.isfinite(found):
        return {"inf": "Infinity", "-inf": "-Infinity"}.get(str(found), "NaN"), kind or "float"
    return found, kind


def as_value(value: Any) -> tuple[object, str | None]:
    """None, a number, text or bytes, and the original's type if it was none of those."""
    if isinstance(value, Py2String):
        try:
            return value.encode("latin-1").decode(), None
        except UnicodeError:
            return str(value), "latin-1"
    if (
        value is None
        or isinstance(value, str | float)
        or (isinstance(value, int) and abs(value) < 10**4000)
    ):
        return value, None
    if isinstance(value, Span) and value.encoding and value.length <= _LARGEST_VALUE:
        return value.text(), None
    if isinstance(value, bytes | Span) or is_kind(value, *_BYTES):
        with open_bytes(value) as blob:
            if blob.size() > _LARGEST_VALUE:
                raise NoEquivalent("over 16 MiB of bytes or text; write it to a file of its own")
            return blob.read_at(0, blob.size()), None
    if isinstance(value, Global):
        return _named_constant(value), value.owner.dotted if value.owner else "name"
    if isinstance(value, Node) and not (value.states or value.items or value.pairs):
        return _from_call(value), value.kind
    raise no_equivalent(value)


def _named_constant(name: Global) -> str:
    member = name.name.rpartition(".")[2]
    if name.owner and member.isupper():
        is_lower = name.module.startswith("transformers.")
        return _TRANSFORMERS_VALUES.get(member, member.lower()) if is_lower else member
    is_numpy_type = re.fullmatch(r"numpy\.(u?int|float|bool)\w*", name.dotted)
    if is_numpy_type or TORCH_CONSTANT.fullmatch(name.dotted):
        return name.dotted
    raise no_equivalent(name)


def _from_call(node: Node) -> object:
    kind, args = node.kind, node.args
    if kind == "torch.device":
        return ":".join(str(as_scalar(part)[0]) for part in args if isinstance(part, str | int))
    if kind.startswith("pathlib."):
        joined = "/".join(args).replace("\\", "/") if "Windows" in kind else "/".join(args)
        return re.sub(r"^(\w:)?//", r"\1/", joined) if args[1:] else joined
    if kind == NUMPY_SCALAR:
        return _numpy_scalar(*args)
    if kind in ("datetime.date", "datetime.datetime") and len(args) == 1:
        with open_bytes(args[0]) as blob:
            raw = blob.read_at(0, 10)
        day = f"{raw[0] << 8 | raw[1]:04}-{raw[2] & 127:02}-{raw[3]:02}"
        micro = int.from_bytes(raw[7:], "big")
        return f"{day}T{raw[4]:02}:{raw[5]:02}:{raw[6]:02}.{micro:06}" if raw[4:] else day
    if kind == "fractions.Fraction":
        return "/".join(str(part) for part in args if isinstance(part, str | int))
    # An enum's member is pickled as a call of its class on its value. So is a Decimal.
    if is_plain_class(node) and len(args) == 1 and isinstance(args[0], str | int | float):
        return as_value(args[0])[0]
    raise no_equivalent(node)


def _numpy_scalar(dtype_value: Any, raw_value: Any) -> object:
    dtype = pickled_dtype(dtype_value)
    with open_bytes(raw_value) as blob:
        raw = blob.read_at(0, min(dtype.size, _LARGEST_VALUE))
    if dtype.code == "U":
        return raw.decode("utf-32-be" if dtype.big_endian else "utf-32-le")
    code = _SCALAR_FORMATS.get(f"{dtype.code.replace('u', 'i')}{dtype.size}")
    if code is None or len(raw) != dtype.size:
        raise NoEquivalent("a numpy scalar that is no plain number")
    code = code.upper() if dtype.code == "u" else code
    return struct.unpack((">" if dtype.big_endian else "<") + code, raw)[0]


def is_plain_class(node: Node) -> bool:
    """Whether an object's class could be a mere holder of settings."""
    maker = node.maker
    return (
        isinstance(maker, Global)
        and maker.resolved
        and maker.name.rpartition(".")[2].lstrip("_")[:1].isupper()
        and maker.module.partition(".")[0] not in _OPAQUE_PACKAGES
        and not known_danger(maker.canonical)
        and not _is_estimator(node)
    )


def _is_estimator(node: Node) -> bool:
    dicts = [state for state in node.states if is_kind(state, "dict")]
    return any("_sklearn_version" in state.fields() for state in dicts)


def no_equivalent(value: Any) -> NoEquivalent:
    if isinstance(value, Global):
        return NoEquivalent(f"a reference to {value.dotted}; store its name as text instead")
    if not isinstance(value, Node) or not isinstance(value.maker, Global):
        return NoEquivalent("a value that only its loader can work out")
    route = route_for(value.kind) or route_for("sklearn." * _is_estimator(value))
    route = route or "Save it in its library's own format, or as plain values."
    return NoEquivalent(f"an object made by {value.maker.dotted}. {route.removesuffix('.')}")
