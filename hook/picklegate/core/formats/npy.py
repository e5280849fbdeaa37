"""numpy's .npy header, which says whether raw numbers or a pickle follow."""

import ast
import re
import warnings
from typing import Any, NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged
from picklegate.core.opcodes.dtypes import element_count, parse_type_code

_LONGEST_HEADER = 1 << 18


class Header(NamedTuple):
    data_offset: int
    data_size: int | None  # None: the data is a pickle, or its type is spelled in an unusual way
    holds_objects: bool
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
    except (SyntaxError, ValueError, TypeError, LookupError, RecursionError, MemoryError):
        raise Damaged("the npy header is malformed") from None
    holds_objects = any(re.search(r"O|T|object", code) for code in codes)
    return Header(
        start + 8 + width + length, None if holds_objects else size, holds_objects, fields
    )


def _item_size(descr: Any, codes: list[str]) -> int | None:
    """Also gathers the type codes, leaving out field names, which can be `O` too."""
    if isinstance(descr, str):
        codes.append(descr)
        plain = parse_type_code(descr)
        return plain.size if plain else None
    if isinstance(descr, tuple):
        _item_size(descr[0], codes)
        return None
    total: int | None = 0
    for _, field_type, *shape in descr:
        size = _item_size(field_type, codes)
        repeats = element_count(shape[0]) if shape else 1
        total = None if total is None or size is None else total + size * repeats
    return total
