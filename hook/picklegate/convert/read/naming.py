"""Which files a conversion reads, and what its outputs are called.

A large model is split into shards, with an index that says which shard holds each key. A variant,
such as `fp16`, has had two places in the name of each:

    pytorch_model-00001-of-00002.bin         pytorch_model.bin.index.json
    pytorch_model.fp16-00001-of-00002.bin    pytorch_model.bin.index.fp16.json
    pytorch_model-00001-of-00002.fp16.bin    pytorch_model.bin.fp16.index.json
"""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, Any, NamedTuple

from picklegate.core.errors import Refused, UserError
from picklegate.sources import hub_cache

if TYPE_CHECKING:
    from picklegate.convert.inputs import Files

# The last suffix, or the last two where the last is a wrapper's, as in `.pkl.gz` and `.pth.tar`.
_SUFFIX = re.compile(
    r"(?<=.)(\.[A-Za-z]\w*)?\.(gz|gzip|bz2|xz|lzma|lz4|zst|z|tar)$|(?<=.)\.[A-Za-z]\w*$"
)
_SHARD = re.compile(
    r"(?P<stem>.+?)(?P<early_variant>\.\w+)?-\d+-of-\d+(?P<late_variant>\.\w+)?(?P<suffix>\.\w+)"
)
_INDEX_ENDING = re.compile(
    r"((?<=\.bin)(?P<early_variant>\.\w+)\.index|\.index(?P<late_variant>\.\w+)?)\.json$"
)
_OUTPUT_SUFFIX = re.compile(r"\.(safetensors|json)$")
_NOT_IN_A_FILE_NAME = re.compile(r"[/\\:\0\ud800-\udfff]")


class Part(NamedTuple):
    """One input, and the names of the two files that it may become."""

    source: str
    tensors_file: str
    json_file: str


class ShardIndex(NamedTuple):
    """A sharded model's index."""

    source: str
    metadata: dict[str, Any]
    keys: dict[str, str]  # each with the path of its shard

    @property
    def shards(self) -> list[str]:
        return list(dict.fromkeys(self.keys.values()))


def is_transformers_weights(path: str) -> bool:
    return os.path.basename(path).startswith(("pytorch_model.", "pytorch_model-"))


def beside(path: str, name: str) -> str:
    """The path of a neighbour, with the folder spelled as it is in `path`."""
    return path.removesuffix(os.path.basename(path)) + name


def stem(path: str) -> str:
    """A file's name without its suffix: `best` for `runs/best.pth.tar`."""
    return _SUFFIX.sub("", os.path.basename(path))


def single(source: str, output: str | None) -> Part:
    """What a checkpoint is called as safetensors and JSON. `output` is the `-o` option."""
    if output is None or _is_folder(output):
        name = stem(source)
        if is_transformers_weights(source):
            name = name.removeprefix("pytorch_")  # libraries look for `model.safetensors`
        start = _placed(name, source, output)
    else:
        start = _OUTPUT_SUFFIX.sub("", output)
    return Part(source, start + ".safetensors", start + ".json")


def plain_file(source: str, output: str | None) -> str:
    """What a checkpoint is called as a plain torch file."""
    if output is None or _is_folder(output):
        return _placed(stem(source) + ".plain.pt", source, output)
    return output


def sharded(index: ShardIndex, output: str | None) -> tuple[str, list[Part]]:
    """What a sharded model is called as safetensors: the new index, and the shards."""
    folder = None
    if output:
        if _OUTPUT_SUFFIX.search(output) and not os.path.isdir(output):
            raise UserError("a sharded model converts to several files, so `-o` must name a folder")
        folder = os.path.join(output, "")
    model = _INDEX_ENDING.sub("", index.source)
    ending = index.source.removeprefix(model)
    new_index = single(model, folder).tensors_file + ending
    return new_index, [single(shard, folder) for shard in index.shards]


def is_index(path: str) -> bool:
    return _INDEX_ENDING.search(path) is not None


def unsharded(path: str) -> str:
    """For an index, what the same model is called as a single file. Other paths stay as they are.

    `pytorch_model.bin.index.fp16.json` gives `pytorch_model.fp16.bin`.
    """
    ending = _INDEX_ENDING.search(path)
    if ending is None:
        return path
    start, suffix = os.path.splitext(path[: ending.start()])
    variant = ending["early_variant"] or ending["late_variant"] or ""
    return start + variant + suffix


def find_index(source: str, files: Files) -> str | None:
    """The index of a sharded model, given that or one of the shards."""
    if is_index(source):
        return source
    for name in _index_names(os.path.basename(source)):
        if files.exists(beside(source, name)):
            return beside(source, name)
    return None


def read_index(path: str, files: Files) -> ShardIndex:
    document = files.read_json(path)
    weight_map = document.get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise Refused(f"{path}: it is no shard index, which is JSON with a `weight_map`")
    folder = os.path.dirname(files.location(path))
    shards: dict[str, str] = {}  # by name
    for name in weight_map.values():
        if isinstance(name, str) and name in shards:
            continue
        if not isinstance(name, str) or not _stays_inside(folder, name):
            raise Refused(f"{path}: the shard `{name}` is not a file in the index's own folder")
        shards[name] = beside(path, name)
    metadata = document.get("metadata")
    if not isinstance(metadata, dict):
        metadata = {}
    return ShardIndex(path, metadata, {key: shards[name] for key, name in weight_map.items()})


def _index_names(shard_name: str) -> list[str]:
    """What the index could be called, if this is the name of a shard."""
    shard = _SHARD.fullmatch(shard_name)
    if shard is None:
        return []
    start, early_variant, late_variant, suffix = shard.groups("")
    names = []
    if not late_variant:
        # What looks like an early variant may be a part of the model's name, as in `llama.v2`.
        names.append(f"{start}{early_variant}{suffix}.index.json")
    variant = late_variant or early_variant
    if variant:
        names.append(f"{start}{suffix}.index{variant}.json")
        names.append(f"{start}{suffix}{variant}.index.json")
    return names


def _is_folder(output: str) -> bool:
    return os.path.isdir(output) or output.endswith(("/", os.sep))


def _placed(name: str, source: str, folder: str | None) -> str:
    if folder:
        return os.path.join(folder, name)
    return beside(source, name)


def _stays_inside(folder: str, name: str) -> bool:
    """Whether a name from an index is a file of this folder, and no path or link that leaves it."""
    if name in ("", ".", "..") or _NOT_IN_A_FILE_NAME.search(name):
        return False
    location = os.path.join(folder, name)
    real_folder = os.path.dirname(os.path.realpath(location))
    return real_folder == os.path.realpath(folder) or hub_cache.leads_into_own_blobs(location)
