"""numpy's .npy header, which says whether raw numbers or a pickle follow."""

import ast
import re
import warnings
from typing import Any, NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged, Irregular
from picklegate.core.opcodes.dtypes import element_count, parse_type_code

_LONGEST_HEADER = 1 << 18
_MALFORMED = (
    SyntaxError,
    ValueError,
    TypeError,
    LookupError,
    OverflowError,
    RecursionError,
    MemoryError,
)


class Header(NamedTuple):
    data_offset: int
    data_size: int | None  # None: the data is a pickle
    fields: dict[str, Any]


def read_header(blob: Blob, start: int, budget: Budget) -> Header:
    width = 2 if blob.read_exactly(start + 6, 1) == b"\x01" else 4
    length = int.from_bytes(blob.read_exactly(start + 8, width), "little")
    if length > _LONGEST_HEADER:
        raise Damaged("the npy header is past the limit of 256 KiB")
    budget.spend_work(20 * length + 1000)
    text = blob.read_exactly(start + 8 + width, length).decode("latin-1")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            fields = ast.literal_eval(re.sub(r"(?<=\d) *L\b", "", text))  # Python 2 wrote `3L`
        codes: list[str] = []
        item_size = _item_size(fields["descr"], codes)
        size = None if item_size is None else item_size * element_count(fields["shape"])
    except _MALFORMED:
        raise Damaged("the npy header is malformed") from None
    holds_objects = any(re.search(r"O|T|object", code) for code in codes)
    if size is None and not holds_objects:
        raise Irregular("the array's type is not as numpy spells it, so its end is unknown")
    return Header(start + 8 + width + length, None if holds_objects else size, fields)


def _item_size(descr: Any, codes: list[str]) -> int | None:
    """Also gathers the type codes, leaving out field names, which can be `O` too."""
    if isinstance(descr, str):
        codes.append(descr)
        if named := re.fullmatch(r"(?:u?int|float|complex)([0-9]{1,3})|[<>|=]?\?|bool", descr):
            return int(named[1] or 8) // 8  # as writers in other languages may spell it
        plain = parse_type_code(descr)
        return plain.size if plain else None
    if isinstance(descr, tuple):  # with its metadata, or a shape
        size = _item_size(descr[0], codes)
        return size and size * element_count(() if isinstance(descr[1], dict) else descr[1])
    total: int | None = 0
    for _, field_type, *shape in descr:
        size = _item_size(field_type, codes)
        repeats = element_count(shape[0]) if shape else 1
        total = None if total is None or size is None else total + size * repeats
    return total
