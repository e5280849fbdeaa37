"""Find what an earlier `fix --convert` wrote for a model, in whichever clone it ran."""

import json
import os

from picklegate.convert.read import naming
from picklegate.convert.read.files import Files
from picklegate.convert.safetensors import pair
from picklegate.core.errors import Refused
from picklegate.sources.view import NOT_OPENED

_LARGEST_HEADER = 100_000_000  # safetensors' own limit
_MALFORMED = (ValueError, LookupError, TypeError, RecursionError)


def signature_for(source: str) -> str:
    """The mark for the conversions of a model. It is the same whether or not that is sharded."""
    return pair.signature(naming.unsharded(source))


def signed_outputs(source: str, files: Files) -> list[str]:
    """Find earlier conversions of `source` by the mark in their safetensors metadata.

    A fresh clone has no record of past runs, so the mark is the only evidence. A shard index
    counts too if every shard that it lists is marked.
    """
    neighbours = _neighbours(source, files)
    signature = signature_for(source)
    tensor_files = [path for path in neighbours if path.endswith(".safetensors")]
    signed = [path for path in tensor_files if _signature_in(path, files) == signature]
    indexes = [path for path in neighbours if _is_index_of(path, signed, files)]
    return signed + indexes


def _neighbours(path: str, files: Files) -> list[str]:
    folder = files.location(os.path.dirname(path)) or "."
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return [naming.beside(path, name) for name in sorted(names)]


def _signature_in(path: str, files: Files) -> object:
    try:
        with files.open(path) as blob:
            size = int.from_bytes(blob.read_at(0, 8), "little")
            header = json.loads(blob.read_at(8, min(size, _LARGEST_HEADER)))
        return header["__metadata__"][pair.SIGNATURE_KEY]
    except (*NOT_OPENED, *_MALFORMED):
        return None


def _is_index_of(path: str, shards: list[str], files: Files) -> bool:
    if not shards or not naming.is_index(path):
        return False
    try:
        listed = naming.read_index(path, files).shards
    except Refused:
        return False
    return set(listed) <= set(shards)
