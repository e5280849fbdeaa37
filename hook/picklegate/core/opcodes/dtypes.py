"""Element sizes of numpy and torch types, worked out without either library."""

import re
from typing import Any, NamedTuple

from picklegate.core.errors import Irregular
from picklegate.core.opcodes.values import Global, is_kind

_TYPE_CODE = r"(?a)[<>|=]?([biufcSUVMmO])(\d{0,18})(\[\w+\])?"
_HOLDS_OBJECTS = 1  # a bit of a pickled dtype's flags


class NumpyType(NamedTuple):
    code: str  # numpy's kind letter
    size: int
    has_objects: bool = False
    big_endian: bool = False


def parse_type_code(text: str) -> NumpyType | None:
    match = re.fullmatch(_TYPE_CODE, text)
    if match is None or not (match[2] or match[1] == "O"):
        return None
    size = int(match[2] or 8) * (4 if match[1] == "U" else 1)
    return NumpyType(match[1], size, match[1] == "O", text[0] == ">")


def pickled_dtype(value: Any) -> NumpyType:
    """Evaluate a dtype as numpy pickles it, and refuse any other way of making one."""
    if is_kind(value, "numpy._core._internal._convert_to_stringdtype_kwargs"):
        return NumpyType("T", 16, has_objects=True)
    args = value.args if is_kind(value, "numpy.dtype") else None
    if type(args) is tuple and len(args) == 3 and args[2] == 1 and len(value.states) == 1:
        state = value.states[0]
        is_record = isinstance(args[0], Global) and args[0].canonical == "numpy.record"
        code = "V0" if is_record else args[0]
        plain = parse_type_code(code) if isinstance(code, str) else None
        if plain and type(state) is tuple and len(state) >= 8 and state[0] in (3, 4):
            size, flags = state[5] if plain.code in "SUV" else plain.size, state[7]
            if type(size) is int and size >= 0 and type(flags) is int:
                has_objects = bool(flags & _HOLDS_OBJECTS)
                if plain.code == "V" or has_objects == plain.has_objects:
                    return NumpyType(plain.code, size, has_objects, state[1] == ">")
    raise Irregular("an array's dtype is not one that numpy writes")


def element_count(shape: Any) -> int:
    if type(shape) is not tuple or len(shape) > 64:
        raise Irregular("an array's shape is malformed")
    count = 1
    for length in shape:
        if type(length) is not int or not 0 <= length < 1 << 63:
            raise Irregular("an array's shape is malformed")
        count *= length
    return count


# Each of torch's storage classes, with its dtype and bytes per element.
TORCH_STORAGES = {
    "DoubleStorage": ("float64", 8),
    "FloatStorage": ("float32", 4),
    "HalfStorage": ("float16", 2),
    "BFloat16Storage": ("bfloat16", 2),
    "LongStorage": ("int64", 8),
    "IntStorage": ("int32", 4),
    "ShortStorage": ("int16", 2),
    "CharStorage": ("int8", 1),
    "ByteStorage": ("uint8", 1),
    "BoolStorage": ("bool", 1),
    "ComplexFloatStorage": ("complex64", 8),
    "ComplexDoubleStorage": ("complex128", 16),
    "QInt8Storage": ("qint8", 1),
    "QUInt8Storage": ("quint8", 1),
    "QInt32Storage": ("qint32", 4),
    "QUInt4x2Storage": ("quint4x2", 1),
    "QUInt2x4Storage": ("quint2x4", 1),
    "UntypedStorage": ("uint8", 1),
}
