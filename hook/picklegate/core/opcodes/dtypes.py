"""numpy's element types, worked out without numpy.

numpy pickles a dtype as a call and a tuple of state:

    dtype("V16", False, True)
    (3, "|", None, ("a", "b"), {"a": (dtype("O8"), 0), "b": (dtype("f8"), 8)}, 16, 8, 27)

The state is a version, byte order, subarray, field names, fields, size, alignment and flags. numpy
believes all of it. If the flags deny that there are objects, or a field lies outside the element,
it takes bytes from the file for pointers. `check_state` refuses state that contradicts itself.
"""

import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

from picklegate.core.budget import EXACT_OPCODE, Budget
from picklegate.core.errors import Irregular
from picklegate.core.opcodes.record import Record
from picklegate.core.opcodes.values import (
    DTYPE,
    Global,
    Node,
    NotKept,
    Span,
    is_kind,
    require_details,
    require_kept,
)

_STRING_DTYPE = "numpy._core._internal._convert_to_stringdtype_kwargs"
_TYPE_CODE = r"(?a)[<>|=]?([biufcSUVMmO])(\d{0,18})(\[\w+\])?"
_TYPE_NAME = r"(?a)[<>|=]?[\w?]+(\[\w+\])?"
_POINTER_SIZE = 8
_MOST_DIMENSIONS = 64
_LONGEST_FIELD_NAME = 8192  # bytes

# Bits of a dtype's flags.
_COUNTS_REFERENCES = 0x01
_PICKLES_AS_LIST = 0x02
_IS_POINTER = 0x04
_NEEDS_ZEROING = 0x08
_OBJECT_FLAGS = _COUNTS_REFERENCES | _PICKLES_AS_LIST | _NEEDS_ZEROING


class NumpyType(NamedTuple):
    code: str  # numpy's kind letter
    size: int
    has_objects: bool = False
    big_endian: bool = False


class _State(NamedTuple):
    version: Any
    byte_order: Any
    subarray: Any
    names: Any
    fields: Any
    size: Any
    alignment: Any
    flags: Any


class _Field(NamedTuple):
    start: int
    end: int
    has_objects: bool


@lru_cache(maxsize=256)
def parse_type_code(text: str) -> NumpyType | None:
    """The type that a code such as `<f4` or `U12` stands for, or None if it is no such code."""
    match = re.fullmatch(_TYPE_CODE, text)
    if match is None:
        return None
    code, digits, _ = match.groups()
    if not digits and code != "O":
        return None
    size = int(digits or _POINTER_SIZE)
    if code == "U":
        size *= 4  # it counts characters
    return NumpyType(code, size, has_objects=code == "O", big_endian=text.startswith(">"))


def is_made_from_a_name(args: tuple[Any, ...]) -> bool:
    """Whether `dtype(*args)` makes one simple type.

    Given another dtype, numpy can hand back that very one, whose state would then change unseen.
    Given a string with commas or brackets, it evaluates parts of it.
    """
    if not args or type(args[0]) is Global:
        return True
    return isinstance(args[0], str) and re.fullmatch(_TYPE_NAME, args[0]) is not None


def pickled_dtype(value: Any) -> NumpyType:
    """Evaluate one of numpy's own dtypes as numpy pickles it, and refuse anything else."""
    found = evaluate(value)
    if found is None or _is_from_another_library(value):
        raise Irregular("an array's dtype is not one that numpy writes")
    return found


def check_state(record: Record, dtype: Node) -> None:
    """Check the state that a dtype was just given, and note any fields that could hold a decoy."""
    if _is_from_another_library(dtype):
        return  # the entry for that class vouches for it
    if not _is_sound(dtype, record.budget):
        record.note_oddity("a dtype is not one that numpy writes")
        return
    state = _State(*dtype.states[0][:8])
    if state.fields is not None and state.fields.pairs and state.flags & _COUNTS_REFERENCES:
        if not record.keeps_values:
            raise NotKept
        record.object_fields.update(_field_name(key) or "" for key in state.fields.pairs[::2])


def _is_sound(dtype: Node, budget: Budget) -> bool:
    """Whether a dtype's state agrees with itself and with its type code."""
    own = evaluate(dtype)
    # An array may already use a dtype that was fetched again, at the size that it had then.
    if own is None or dtype.is_shared:
        return False

    state = _State(*dtype.states[0][:8])
    require_details(state.subarray, state.names, state.fields)
    if own.code in "SUV" and not (type(state.alignment) is int and state.alignment > 0):
        return False
    if own.code == "U" and own.size % 4:
        return False

    parts = _parts(state, own.size, budget)
    if parts is None:
        return False
    holds_objects = any(part.has_objects for part in parts)
    if own.code == "O":
        is_only_an_object = parts in ([], [_Field(0, _POINTER_SIZE, has_objects=True)])
        return is_only_an_object and _flags_agree(state.flags, holds_objects=True)
    if holds_objects and _overlap(parts):
        return False
    # A view of some columns keeps the flags of the whole record, which may have held objects.
    # That is harmless: numpy then pickles the array as a list, and still goes by the fields.
    if state.fields is not None and own.has_objects:
        holds_objects = True
    return _flags_agree(state.flags, holds_objects=holds_objects)


def evaluate(value: Any) -> NumpyType | None:
    """What a dtype's call and state say of it, or None if they are not in numpy's form."""
    if is_kind(value, _STRING_DTYPE):
        return NumpyType("T", 16, has_objects=True)
    if not is_kind(value, DTYPE):
        return None
    require_details(value)
    # Without `copy`, the third argument, numpy hands back a dtype that the whole program shares.
    is_copy = len(value.args) == 3 and value.args[2] == 1
    if not is_copy or len(value.states) != 1:
        return None
    require_kept(value.states[0])
    if type(value.states[0]) is not tuple or len(value.states[0]) < 8:
        return None
    state = _State(*value.states[0][:8])

    declared = None
    if type(value.args[0]) is Global:
        declared = NumpyType("V", 0)  # as for `numpy.record`, the state has its size
    elif isinstance(value.args[0], str):
        declared = parse_type_code(value.args[0])
    if declared is None or state.version not in (3, 4):
        return None
    size = state.size if declared.code in "SUV" else declared.size
    if type(size) is not int or size < 0 or type(state.flags) is not int:
        return None
    has_objects = bool(state.flags & _COUNTS_REFERENCES)
    if declared.code != "V" and has_objects != declared.has_objects:
        return None
    return NumpyType(declared.code, size, has_objects, big_endian=state.byte_order == ">")


def _is_from_another_library(dtype: Node) -> bool:
    """Whether it is made from a class that numpy lacks, such as `ml_dtypes.bfloat16`."""
    if dtype.kind != DTYPE or not dtype.args or type(dtype.args[0]) is not Global:
        return False
    return dtype.args[0].default_marks is None


def _parts(state: _State, size: int, budget: Budget) -> list[_Field] | None:
    """The subarray or the fields of an element, or None if they do not fit into it."""
    has_fields = state.names is not None or state.fields is not None
    if state.subarray is None:
        return _fields(state.names, state.fields, size, budget) if has_fields else []
    if has_fields or type(state.subarray) is not tuple or len(state.subarray) != 2:
        return None
    element_dtype, shape = state.subarray
    require_kept(shape)
    element = _field(element_dtype, 0)
    if element is None or not is_shape(shape) or element.end * element_count(shape) != size:
        return None
    return [_Field(0, size, element.has_objects)]


def _fields(names: Any, fields: Any, size: int, budget: Budget) -> list[_Field] | None:
    if type(names) is not tuple or not is_kind(fields, "dict"):
        return None
    fields.is_frozen = True  # numpy keeps this very dict
    budget.spend_work(EXACT_OPCODE * (len(names) + len(fields.pairs)))
    require_kept(*names, *fields.pairs)

    by_name: dict[str | None, _Field] = {}
    places: dict[str | None, tuple[int, int]] = {}  # by name: which dtype lies at which offset
    for key, entry in fields.entries():
        name = _field_name(key)
        # An entry is a dtype, an offset and perhaps a title, under which it is then listed again.
        if name is None or name in by_name or type(entry) is not tuple or len(entry) < 2:
            return None
        field = _field(entry[0], entry[1])
        if field is None or field.end > size:
            return None
        by_name[name] = field
        places[name] = (id(entry[0]), entry[1])

    listed = [_field_name(name) for name in names]
    # A key that is not among the names is a title, and must be a second name for a field that is.
    if {places.get(name) for name in listed} != set(places.values()):
        return None
    return [by_name[name] for name in listed]


def _field(dtype: Any, offset: Any) -> _Field | None:
    """Where a field lies. Its own dtype was checked when that was given its state."""
    found = evaluate(dtype)
    if found is None or type(offset) is not int or offset < 0:
        return None
    size = found.size
    if found.code == "O":
        size = _POINTER_SIZE  # whatever the machine that wrote it had
    return _Field(offset, offset + size, found.has_objects)


def _field_name(name: Any) -> str | None:
    if isinstance(name, Span) and name.encoding and name.length <= _LONGEST_FIELD_NAME:
        return name.text()
    return name if isinstance(name, str) else None


def _overlap(fields: list[_Field]) -> bool:
    """Whether a field that holds objects shares bytes with another field."""
    end_of_any = 0
    end_of_objects = 0
    for field in sorted(fields):
        if field.start == field.end:
            continue
        if field.start < end_of_objects or (field.has_objects and field.start < end_of_any):
            return True
        end_of_any = max(end_of_any, field.end)
        if field.has_objects:
            end_of_objects = field.end
    return False


def _flags_agree(flags: int, *, holds_objects: bool) -> bool:
    if holds_objects:
        return flags & _OBJECT_FLAGS == _OBJECT_FLAGS
    return flags & (_COUNTS_REFERENCES | _PICKLES_AS_LIST | _IS_POINTER) == 0


def is_shape(shape: Any) -> bool:
    if type(shape) is not tuple or len(shape) > _MOST_DIMENSIONS:
        return False
    return all(type(length) is int and 0 <= length < 1 << 63 for length in shape)


def element_count(shape: Any) -> int:
    if not is_shape(shape):
        raise Irregular("an array's shape is malformed")
    count: int = math.prod(shape)
    return count
