"""The header of a safetensors file: its length in 8 bytes, and then that much JSON."""

import json
from typing import Any, NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.errors import Damaged

_LENGTH_FIELD = 8
_LARGEST_HEADER = 100_000_000  # safetensors' own limit


class TensorsHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Any]  # each key's dtype, shape and offsets, in the order of the file
    data_start: int


def read_header(blob: Blob) -> TensorsHeader:
    """Raises Damaged if the file is anything else. The tensors' entries are not checked."""
    length = int.from_bytes(blob.read_exactly(0, _LENGTH_FIELD), "little")
    if length > _LARGEST_HEADER:
        raise Damaged("it is no safetensors file")
    try:
        tensors = json.loads(blob.read_exactly(_LENGTH_FIELD, length))
        metadata = dict(tensors.pop("__metadata__", None) or {})
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise Damaged("its safetensors header is malformed") from None
    return TensorsHeader(metadata, tensors, _LENGTH_FIELD + length)
