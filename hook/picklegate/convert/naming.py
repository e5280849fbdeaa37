"""Which files a conversion reads, and what its outputs are called."""

import json
import os
import re
from typing import NamedTuple

from picklegate.core.errors import Refused, UserError

_SUFFIX = re.compile(
    r"(?<=.)(\.[A-Za-z]\w*)?\.(gz|gzip|bz2|xz|lzma|lz4|zst|z|tar)$|(?<=.)\.[A-Za-z]\w*$"
)
_SHARD = re.compile(r"(.+)-\d+-of-\d+(\.\w+)")
_INDEX = ".index.json"


class Part(NamedTuple):
    source: str
    tensors_file: str
    json_file: str


class Index(NamedTuple):
    source: str
    target: str
    metadata: object
    keys: dict[str, str]  # each with the path of its shard


def is_transformers_weights(path: str) -> bool:
    return re.match(r"pytorch_model[.-]", os.path.basename(path)) is not None


def single(source: str, output: str | None) -> Part:
    if output is None or os.path.isdir(output) or output.endswith(("/", os.sep)):
        stem = _SUFFIX.sub("", os.path.basename(source))
        stem = stem.removeprefix("pytorch_") if is_transformers_weights(source) else stem
        stem = os.path.join(output or os.path.dirname(source), stem)
    else:
        stem = re.sub(r"\.(safetensors|json)$", "", output)
    return Part(source, stem + ".safetensors", stem + ".json")


def find_index(source: str) -> str | None:
    """The index of a sharded model, given that or one of the shards."""
    if source.endswith(_INDEX):
        return source
    shard = _SHARD.fullmatch(source)
    beside = shard and shard[1] + shard[2] + _INDEX
    return beside if beside and os.path.isfile(beside) else None


def sharded(location: str, output: str | None) -> tuple[Index, list[Part]]:
    if output and not os.path.isdir(output) and output.endswith((".safetensors", ".json")):
        raise UserError("a sharded model converts to several files, so `-o` must name a folder")
    try:
        with open(location, "rb") as file:
            index = json.load(file)
        names = list(dict.fromkeys(index["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Refused(
            f"{location}: it is no shard index, which is JSON with a `weight_map`"
        ) from None
    folder = os.path.dirname(location)
    for name in names:
        if not isinstance(name, str) or not _stays_inside(folder, name):
            raise Refused(f"{location}: the shard `{name}` is not a file in the index's own folder")
    output = output and os.path.join(output, "")
    target = single(location.removesuffix(_INDEX), output).tensors_file + _INDEX
    keys = {key: os.path.join(folder, name) for key, name in index["weight_map"].items()}
    parts = [single(os.path.join(folder, name), output) for name in names]
    return Index(location, target, index.get("metadata"), keys), parts


def _stays_inside(folder: str, name: str) -> bool:
    if name in ("", ".", "..") or re.search(r"[/\\:\0]", name):
        return False
    real_folder = os.path.realpath(folder)
    # In Hugging Face's cache, each file of a snapshot is a link to a blob.
    blobs = os.path.normpath(os.path.join(real_folder, "..", "..", "blobs"))
    return os.path.dirname(os.path.realpath(os.path.join(folder, name))) in (real_folder, blobs)
