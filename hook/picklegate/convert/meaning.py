"""What an inert value stands for, if it is no tensor: a mapping, a sequence, a module or a scalar.

The reader gives `Node("collections.deque", items=[1, 2])`, and `as_sequence` makes [1, 2] of it.
Each kind of value is taken apart as its own library pickles it, and nothing is imported or called.
A value that has no plain form raises NoEquivalent, which says what to do with it instead.
"""

import base64
import codecs
import json
import math
import re
import struct
import zoneinfo
from datetime import date, datetime, timedelta, timezone, tzinfo
from functools import cache
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from picklegate.convert.routes import route_for
from picklegate.convert.tensors import LARGEST_VALUE, NoEquivalent, as_listed_array, as_text
from picklegate.core.opcodes.dtypes import pickled_dtype
from picklegate.core.opcodes.values import Global, Node, Py2String, Span, is_kind, open_bytes
from picklegate.core.policy.danger import known_danger

_ANY_ROUTE = "Save it in its library's own format, or as plain values."


def no_equivalent(value: Any) -> NoEquivalent:
    """The refusal of a global or an object, with its library's own way to save it."""
    if isinstance(value, Global):
        return NoEquivalent(f"a reference to {value.dotted}; store its name as text instead")
    if not isinstance(value, Node) or not isinstance(value.maker, Global):
        return NoEquivalent("a value that only its loader can work out")
    match value.kind, value.args:
        case "torch._tensor._rebuild_from_type_v2", (_, Global() as subclass, *_):
            return NoEquivalent(
                f"a tensor that only its class can read ({subclass.dotted});"
                " keep this file, or save the weights before they are quantized or sharded"
            )
    route = route_for(value.kind)
    if route is None and _is_estimator(value):
        route = route_for("sklearn.")
    advice = (route or _ANY_ROUTE).removesuffix(".")
    return NoEquivalent(f"an object made by {value.maker.dotted}. {advice}")


def _is_estimator(node: Node) -> bool:
    """Whether an object's class, in whichever package, derives from scikit-learn's."""
    dicts = (state for state in node.states if is_kind(state, "dict"))
    return any("_sklearn_version" in state.fields() for state in dicts)


# Values that hold others

Pairs = list[tuple[Any, Any]]

# These can be given their content as an argument, and be filled afterwards too.
_DICT_CLASSES = ("collections.OrderedDict", "collections.Counter", "builtins.dict")
_SEQUENCE_CLASSES = (
    "builtins.frozenset",
    "builtins.list",
    "builtins.set",
    "builtins.tuple",
    "collections.deque",
    "torch.Size",
)
# These stand as the sequence of their arguments: `range(3)` as [0, 3, 1].
_BY_ARGUMENTS = ("builtins.complex", "builtins.range", "builtins.slice", "datetime.timedelta")
# The attributes of these packages' objects mean nothing without their classes.
_OPAQUE_PACKAGES = ("xgboost", "lightgbm", "sklearn", "pandas", "scipy", "numpy")
# SciPy's sparse formats that are a few arrays, and those arrays.
_SPARSE_MATRIX = r"scipy\.sparse\.\w+\.(csr|csc|bsr|coo|dia)_(matrix|array)"
_SPARSE_PARTS = ("data", "indices", "indptr", "row", "col", "coords", "offsets")
_MOST_WRAPPERS = 8  # One can wrap itself.


def attributes(node: Node) -> dict[str, Any]:
    """The attributes that an object's state gave it. Any other kind of state is refused."""
    found: dict[str, Any] = {}
    for state in node.states:
        has_slots = type(state) is tuple and len(state) == 2  # the second, after its `__dict__`
        parts = state if has_slots else [state]
        for part in parts:
            if is_kind(part, "dict", *_DICT_CLASSES):
                found |= part.fields()
            elif part is not None:
                raise no_equivalent(node)
    return found


def is_module(value: Any) -> bool:
    """Whether a value is a whole `nn.Module`."""
    return _has_attributes(value, {"_parameters", "_buffers", "_modules"})


def is_training_arguments(value: Any) -> bool:
    if isinstance(value, Node) and value.kind.endswith("TrainingArguments"):
        return True
    return _has_attributes(value, {"output_dir", "per_device_train_batch_size"})


def _has_attributes(value: Any, names: set[str]) -> bool:
    """A subclass can have any name, so some kinds of object are known by their attributes."""
    if not isinstance(value, Node) or not value.states:
        return False
    state = value.states[0]
    return isinstance(state, Node) and names <= state.fields().keys()


def is_standard_dict(node: Node) -> bool:
    """Whether a mapping's class is one of Python's own."""
    return node.kind.startswith(("dict", "collections.", "builtins."))


def is_dict(node: Node) -> bool:
    """Whether a mapping's entries are its items, rather than its attributes."""
    return bool(node.pairs) or is_standard_dict(node)


def is_plain_class(node: Node) -> bool:
    """Whether an object's class could be a mere holder of settings."""
    maker = node.maker
    if not isinstance(maker, Global) or not maker.resolved:
        return False
    is_named_as_class = maker.name.rpartition(".")[2].lstrip("_")[:1].isupper()
    is_opaque = maker.module.partition(".")[0] in _OPAQUE_PACKAGES or _is_estimator(node)
    return is_named_as_class and not is_opaque and not known_danger(maker.canonical)


def unwrap(value: Any) -> Any:
    """Look through OmegaConf's nodes, and the array of no axes in which `np.save` puts a dict."""
    for _ in range(_MOST_WRAPPERS):
        if not isinstance(value, Node):
            break
        if value.kind.startswith("omegaconf."):
            fields = attributes(value)
            value = fields["_val" if "_val" in fields else "_content"]
            continue
        array = as_listed_array(value)
        if array is None or array.shape != ():
            break
        (value,) = array.tolist()
    return value


def as_mapping(value: Any) -> Pairs | None:
    """A dict's entries, or the attributes of an object that has nothing else. Otherwise None."""
    if not isinstance(value, Node):
        return None
    if value.kind in _DICT_CLASSES and value.args:
        given = value.args[0]  # a dict, or in Python 2 a list of pairs
        pairs = (as_sequence(pair) or [] for pair in given.items)
        listed = [(key, item) for key, item in pairs]
        return [*given.entries(), *listed, *value.entries()]
    if value.kind in ("dict", "collections.defaultdict", *_DICT_CLASSES):
        return list(value.entries())
    layout = sparse_format(value)
    if layout:
        fields = attributes(value)
        parts = [(name, fields[name]) for name in _SPARSE_PARTS if name in fields]
        return [("format", layout), ("shape", fields["_shape"]), *parts]
    if value.args != () or value.items or not is_plain_class(value):
        return None
    if value.pairs:  # It is a subclass of dict.
        return list(value.entries())
    if value.states or value.kind.endswith("Namespace"):
        return list(attributes(value).items())
    return None


def sparse_format(node: Node) -> str | None:
    """For one of SciPy's sparse matrices, a word such as "csr"."""
    found = re.fullmatch(_SPARSE_MATRIX, node.kind)
    return found[1] if found else None


def as_sequence(value: Any) -> list[Any] | None:
    """The items of a list, tuple, set or the like. Otherwise None."""
    if type(value) is tuple:
        return list(value)
    if not isinstance(value, Node):
        return None
    if value.kind in ("list", "set", *_SEQUENCE_CLASSES):
        given: Any = value.args[0] if value.args else ()  # what its class was called with
        if type(given) is not tuple:
            given = given.items
        return [*given, *value.items]
    if value.kind in _BY_ARGUMENTS:
        return list(value.args)
    array = as_listed_array(value)
    return array.tolist() if array else None


# Whole modules, taken apart as `state_dict()` would by torch's default rules

# The attributes with which `nn.Module` and the recurrent layers keep their books.
_INTERNALS = (
    r"training|_parameters|_buffers|_modules|_non_persistent_buffers_set|_\w*hooks?(_\w+)?"
    r"|_(flat|all)_weight\w+"
)
# Weight norm, spectral norm and pruning work `weight` out from `weight_g` or `weight_orig`.
_SOURCE_SUFFIXES = ("_g", "_orig")


class Module(NamedTuple):
    entries: Pairs  # the parameters, buffers and submodules that its state dict has
    rebuilt: dict[str, Any]  # the tensors that it leaves out, and that the model makes again
    others: dict[str, Any]  # the attributes that it leaves out, and that may matter


def take_apart(node: Node) -> Module:
    if ".quantized." in node.kind:
        raise NoEquivalent("a quantized module; export it to ONNX, or save the float model")
    fields = attributes(node)
    non_persistent = as_sequence(fields.get("_non_persistent_buffers_set")) or []
    module = Module(entries=[], rebuilt={}, others={})
    for group in ("_parameters", "_buffers", "_modules"):
        for name, item in as_mapping(fields[group]) or ():
            if item is None:
                continue
            if name in non_persistent:
                module.rebuilt[name] = item
            else:
                module.entries.append((name, item))

    saved = {name for name, _ in module.entries if isinstance(name, str)}
    # Torch's own modules keep their constructor's arguments, such as `in_features`, as attributes.
    is_torchs_own = node.kind.startswith("torch.nn.")
    for name, item in fields.items():
        if re.fullmatch(_INTERNALS, name) or (is_torchs_own and _is_setting(item)):
            continue
        if any(name + suffix in saved for suffix in _SOURCE_SUFFIXES):
            module.rebuilt[name] = item
        else:
            module.others[name] = item
    return module


def has_state(node: Node) -> bool:
    """Whether a module, or any module in it, has a parameter or a buffer."""
    seen = {node}
    waiting = [node]
    while waiting:
        for _, item in take_apart(waiting.pop()).entries:
            if not is_module(item):
                return True
            if item not in seen:
                seen.add(item)
                waiting.append(item)
    return False


def module_settings(node: Node) -> Pairs:
    """The attributes and submodules of a module that has no state."""
    fields = attributes(node)
    own = [(name, item) for name, item in fields.items() if not re.fullmatch(_INTERNALS, name)]
    return [*own, *(as_mapping(fields["_modules"]) or ())]


def _is_setting(value: Any) -> bool:
    """Whether a value is neither an object nor a list or tuple of some."""
    if type(value) is tuple:
        parts = value
    elif isinstance(value, Node):
        parts = (value, *value.items)
    else:
        return True
    return all(part.kind == "list" for part in parts if isinstance(part, Node))


# Values that hold no others: None, numbers, text and bytes

NUMPY_SCALAR = "numpy._core.multiarray.scalar"
BYTEARRAYS = ("bytearray", "builtins.bytearray")
LATIN1 = "latin-1"  # the kind of a Python 2 string that is not UTF-8
# Dtypes and quantization schemes.
TORCH_CONSTANT = (
    r"(?a)torch\.(bool|b?float\d\w*|complex\d+|q?u?int\d\w*|bits\d\w*|per_(tensor|channel)_\w+)"
)
_SEPARATORS = {"torch.device": ":", "fractions.Fraction": "/"}  # in their text, between arguments
_NUMPY_TYPE = r"numpy\.(u?int|float|bool)\w*"
# The `struct` module's format for numpy's numbers, by kind and size.
_STRUCT_FORMATS = {
    "b": {1: "?"},
    "f": {2: "e", 4: "f", 8: "d"},
    "i": {1: "b", 2: "h", 4: "i", 8: "q"},
    "u": {1: "B", 2: "H", 4: "I", 8: "Q"},
}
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
        return Scalar(json.dumps(value), scalar.kind or "float")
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
    if size > LARGEST_VALUE:
        raise NoEquivalent("over 16 MiB of bytes or text; write it to a file of its own")


def _from_global(name: Global) -> Scalar:
    if name.owner and is_enum_member(name):
        member = name.name.rpartition(".")[2]
        if name.module.startswith("transformers."):
            member = _TRANSFORMERS_VALUES.get(member, member.lower())
        return Scalar(member, name.owner.dotted)
    if re.fullmatch(_NUMPY_TYPE, name.dotted) or re.fullmatch(TORCH_CONSTANT, name.dotted):
        return Scalar(name.dotted, "name")
    raise no_equivalent(name)


def _from_call(node: Node) -> object:
    if node.kind in _SEPARATORS:
        parts = (str(part) for part in node.args if isinstance(part, str | int))
        return _SEPARATORS[node.kind].join(parts)
    if node.kind.startswith("pathlib."):
        # A path is pickled as its parts, or from Python 3.12 sometimes whole.
        flavour = PureWindowsPath if "Windows" in node.kind else PurePosixPath
        return flavour(*node.args).as_posix()
    if node.kind == NUMPY_SCALAR:
        return _from_numpy(*node.args)
    if node.kind in DATES:
        return _date_as_text(node)
    if is_plain_class(node) and is_call_on_value(node):
        return as_scalar(node.args[0]).value
    raise no_equivalent(node)


def _from_numpy(pickled: Any, data: Any) -> object:
    dtype = pickled_dtype(pickled)
    with open_bytes(data) as blob:
        raw = blob.read_at(0, min(dtype.size, LARGEST_VALUE))
    if dtype.code in "SU":
        return as_text(raw, dtype)
    code = _STRUCT_FORMATS.get(dtype.code, {}).get(dtype.size)
    if code is None or len(raw) != dtype.size:
        raise NoEquivalent("a numpy scalar that is no plain number")
    byte_order = ">" if dtype.big_endian else "<"
    return struct.unpack(byte_order + code, raw)[0]


# Dates. Each is pickled as a call with its fields packed in bytes. A datetime's time zone is a
# second argument, and becomes its offset from UTC at that moment: `2024-07-01T12:00:00+02:00`.

DATES = ("datetime.date", "datetime.datetime")

_FOLD = 128  # a bit of the month: it is the second time that the clocks showed this hour
_known_zones = cache(zoneinfo.available_timezones)


def _date_as_text(node: Node) -> str:
    packed, *zones = node.args
    with open_bytes(packed) as blob:
        raw = blob.read_at(0, 10)
    if node.kind == "datetime.date":
        return date(*struct.unpack(">HBB", raw)).isoformat()

    year, month, day, hour, minute, second, micro = struct.unpack(">H5B3s", raw)
    moment = datetime(year, month % _FOLD, day, hour, minute, second, fold=month // _FOLD)
    moment = moment.replace(microsecond=int.from_bytes(micro, "big"))
    if zones:
        moment = moment.replace(tzinfo=_zone(zones[0]))
    return moment.isoformat(timespec="microseconds")


def _zone(node: Any) -> tzinfo:
    """A time zone of the standard library, pytz or dateutil."""
    key = node.kind
    match node.kind, node.args:
        case (("pytz._UTC" | "dateutil.tz.tz.tzutc"), _):
            return timezone.utc
        case ("datetime.timezone", (offset, *_)) | ("dateutil.tz.tz.tzoffset", (_, offset)):
            return timezone(timedelta(*offset.args))
        case "dateutil.tz.tz.tzoffset", _:
            return timezone(timedelta(*attributes(node)["_offset"].args))
        case "pytz.FixedOffset", (minutes,):
            return timezone(timedelta(minutes=minutes))
        case "pytz._p", (_key, seconds, *_):
            return timezone(timedelta(seconds=seconds))
        case (("zoneinfo.ZoneInfo._unpickle" | "pytz._p"), (str(name), *_)):
            key = name
        case (("dateutil.tz._tzfile._unpickle" | "dateutil.tz.tz.tzfile"), (_, str(file), *_)):
            key = file.rpartition("zoneinfo/")[2]
    # The file chooses among this machine's zones, and cannot have anything else looked up.
    if key not in _known_zones():
        raise NoEquivalent(f"a datetime in a time zone unknown here ({key[:80]}); save it in UTC")
    return zoneinfo.ZoneInfo(key)


# The keys of mappings

_LONGEST_TUPLE = 16


def key_value(key: Any) -> object:
    """A key as a JSON value. A short tuple of single values becomes a list."""
    if type(key) is str:
        return key
    if type(key) is tuple and len(key) <= _LONGEST_TUPLE:
        return [for_json(as_scalar(part)).value for part in key]
    return for_json(as_scalar(key)).value


def key_text(key: Any) -> str:
    """A key as text: `lr` for "lr", `0` for 0, and `[1, "a"]` for (1, "a")."""
    value = key_value(key)
    return value if isinstance(value, str) else json.dumps(value)


def label(key: Any) -> str:
    """What messages and options call a key, even one that JSON cannot hold."""
    try:
        return key_text(key)
    except NoEquivalent:
        return key.dotted if isinstance(key, Global) else "?"
