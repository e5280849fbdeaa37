"""Look into a safetensors file that exists already: its metadata, and whose weights it holds."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from picklegate.convert.inputs import Files
from picklegate.convert.strided import pieces
from picklegate.convert.tensors import DTYPES, Tensor
from picklegate.core.blobs import Blob
from picklegate.sources.view import NOT_OPENED

_SIZE_FIELD = 8
_LARGEST_HEADER = 100_000_000  # safetensors' own limit
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

# "unrelated" is for weights that have no key in common.
Likeness = Literal["same", "different", "unrelated"]


class SafetensorsHeader(NamedTuple):
    metadata: Mapping[str, Any] = {}
    entries: Mapping[str, Any] = {}  # by key: a tensor's dtype, shape and offsets
    data_start: int = 0


def read_header(path: str, files: Files) -> SafetensorsHeader:
    """A safetensors file's header, which is empty if the file is anything else."""
    try:
        with files.open(path) as blob:
            size = int.from_bytes(blob.read_at(0, _SIZE_FIELD), "little")
            entries = json.loads(blob.read_at(_SIZE_FIELD, min(size, _LARGEST_HEADER)))
        metadata = dict(entries.pop("__metadata__", {}))
    except (*NOT_OPENED, *_MALFORMED):
        return SafetensorsHeader()
    return SafetensorsHeader(metadata, entries, _SIZE_FIELD + size)


def compare(tensors: Mapping[str, Tensor], paths: Sequence[str], files: Files) -> Likeness:
    """Compare a checkpoint's tensors with those in some safetensors files, bit for bit.

    Only the keys that both have count, since libraries leave tied weights out of their own files.
    """
    likeness: Likeness = "unrelated"
    for path in paths:
        header = read_header(path, files)
        shared_keys = [key for key in header.entries if key in tensors]
        if not shared_keys:
            continue
        with files.open(path) as blob:
            if not all(_is_stored(tensors[key], key, header, blob) for key in shared_keys):
                return "different"
        likeness = "same"
    return likeness


def _is_stored(tensor: Tensor, key: str, header: SafetensorsHeader, stored: Blob) -> bool:
    dtype, _ = DTYPES[tensor.dtype]
    match header.entries[key]:
        case {"dtype": stored_dtype, "data_offsets": [int(start), int(end)]} if start >= 0:
            if stored_dtype != dtype or end - start != tensor.byte_count:
                return False
        case _:
            return False
    with tensor.data.open() as data:
        return all(
            stored.read_at(header.data_start + start + offset, len(piece)) == piece
            for offset, piece in pieces(tensor, data)
        )
