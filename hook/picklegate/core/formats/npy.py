"""The header of numpy's .npy format, which says whether raw numbers or a pickle follow.

After the magic number, the version and its own length, the header is a Python literal:

    {'descr': [('id', '<i8'), ('point', '<f4', (3,))], 'fortran_order': False, 'shape': (2,)}

Here 2 * (8 + 3 * 4) raw bytes follow. With the object type `'|O'` anywhere in `descr`, a pickle
follows instead.

Contract: `read_header` agrees with `numpy.load` on which of the two it is, and on where raw bytes
end. numpy reads many more spellings of a type than it writes, and some hide objects: the pair
`('|V0', 'O')` is one. So only the forms that writers use are taken, and all others are irregular.
"""

import ast
import re
import warnings
from typing import Any, NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged, Irregular
from picklegate.core.opcodes.dtypes import element_count, parse_type_code

_VERSION_OFFSET = 6
_LENGTH_OFFSET = 8
# For each version: how many bytes hold the header's length, and the header's encoding.
_VERSIONS = {b"\1\0": (2, "latin-1"), b"\2\0": (4, "latin-1"), b"\3\0": (4, "utf-8")}
_KEYS = {"descr", "fortran_order", "shape"}
_LONGEST_HEADER = 1 << 18
_LARGEST_ITEM = (1 << 31) - 1  # numpy 1 keeps an item's size in a C int, where more wraps round
_LITERAL_ERRORS = (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError)
_ODD_TYPE = "the array's type is not as numpy writes it, so what follows the header is unknown"


class Header(NamedTuple):
    data_offset: int
    data_size: int | None  # None: the data is a pickle
    fields: dict[str, Any]


class _Item(NamedTuple):
    """One element of an array, or one field of that."""

    size: int
    has_objects: bool = False


def read_header(blob: Blob, start: int, budget: Budget) -> Header:
    """Read the header of the array whose magic number is at `start`."""
    version = blob.read_exactly(start + _VERSION_OFFSET, 2)
    if version not in _VERSIONS:
        raise Irregular("the npy header's version is not one that numpy writes")
    width, encoding = _VERSIONS[version]
    length = int.from_bytes(blob.read_exactly(start + _LENGTH_OFFSET, width), "little")
    if length > _LONGEST_HEADER:
        raise Damaged("the npy header is past the limit of 256 KiB")
    budget.spend_work(20 * length + 1000)

    text_offset = start + _LENGTH_OFFSET + width
    text = blob.read_exactly(text_offset, length)
    try:
        fields = _evaluate(text.decode(encoding))
    except _LITERAL_ERRORS:
        raise Damaged("the npy header is malformed") from None
    has_numpys_keys = isinstance(fields, dict) and fields.keys() == _KEYS
    if not has_numpys_keys or not isinstance(fields["fortran_order"], bool):
        raise Irregular("the npy header is not as numpy writes it")

    item = _item_of(fields["descr"])
    size = item.size * element_count(fields["shape"])
    return Header(text_offset + length, None if item.has_objects else size, fields)


def _evaluate(text: str) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about escapes in the header's strings
        try:
            return ast.literal_eval(text)
        except SyntaxError:
            # Python 2 wrote a long integer as `3L`.
            return ast.literal_eval(re.sub(r"(?<=\d) *L\b", "", text))


def _item_of(descr: object) -> _Item:
    match descr:
        case str():
            item = _plain_item(descr)
        case list():
            fields = list(map(_field, descr))
            has_objects = any(field.has_objects for field in fields)
            item = _Item(sum(field.size for field in fields), has_objects)
        case (str(code), dict(metadata)) if _is_only_metadata(metadata):
            item = _plain_item(code)
        case (base, tuple(shape)):
            one = _item_of(base)
            item = _Item(one.size * element_count(shape), one.has_objects)
        case _:
            raise Irregular(_ODD_TYPE)
    if item.size > _LARGEST_ITEM:
        raise Irregular(_ODD_TYPE)
    return item


def _field(field: object) -> _Item:
    """A field of a structured type. Its name says nothing about it, though that can be `O`."""
    match field:
        case (_, descr):
            return _item_of(descr)
        case (_, descr, tuple(shape)):
            return _item_of((descr, shape))
    raise Irregular(_ODD_TYPE)


def _plain_item(code: str) -> _Item:
    """A type such as `'<f4'`, or such as `'float32'`, which writers in other languages use."""
    if re.fullmatch(r"[<>|=]?\?|bool", code):
        return _Item(1)
    named = re.fullmatch(r"(?:u?int|float|complex)(?P<bits>[0-9]{1,3})", code)
    if named:
        return _Item(int(named["bits"]) // 8)
    parsed = parse_type_code(code)
    if parsed is None:
        raise Irregular(_ODD_TYPE)
    return _Item(parsed.size, parsed.has_objects)


def _is_only_metadata(metadata: dict[object, object]) -> bool:
    """Old numpy wrote a type's metadata beside it: `('|S9', {'h5py_encoding': 'ascii'})`.

    numpy first tries such a dict as a second type, which may hold objects. That takes a `formats`
    key, tuples for values, or the key -1.
    """
    return all(
        isinstance(key, str) and key != "formats" and not isinstance(value, tuple)
        for key, value in metadata.items()
    )
