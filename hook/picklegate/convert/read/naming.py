"""Which files a conversion reads, and what its outputs are called."""

import os
import re
from typing import NamedTuple

from picklegate.convert.read.files import Files
from picklegate.core.errors import Refused, UserError

_SUFFIX = re.compile(
    r"(?<=.)(\.[A-Za-z]\w*)?\.(gz|gzip|bz2|xz|lzma|lz4|zst|z|tar)$|(?<=.)\.[A-Za-z]\w*$"
)
# A variant's name, such as `.fp16`, has had two places in each of these.
_SHARD = re.compile(r"(.+?)(\.\w+)?-\d+-of-\d+(\.\w+)?(\.\w+)")
_INDEX = re.compile(r"((?<=\.bin)\.\w+\.index|\.index(\.\w+)?)\.json$")


class Part(NamedTuple):
    source: str
    tensors_file: str
    json_file: str


class Index(NamedTuple):
    source: str
    metadata: object
    keys: dict[str, str]  # each with the path of its shard

    @property
    def shards(self) -> list[str]:
        return list(dict.fromkeys(self.keys.values()))


def is_transformers_weights(path: str) -> bool:
    return re.match(r"pytorch_model[.-]", os.path.basename(path)) is not None


def beside(path: str, name: str) -> str:
    return path.removesuffix(os.path.basename(path)) + name


def stem(path: str) -> str:
    return _SUFFIX.sub("", os.path.basename(path))


def single(source: str, output: str | None) -> Part:
    if output is None or _is_folder(output):
        name = stem(source).removeprefix("pytorch_" * is_transformers_weights(source))
        start = _placed(name, source, output)
    else:
        start = re.sub(r"\.(safetensors|json)$", "", output)
    return Part(source, start + ".safetensors", start + ".json")


def plain_file(source: str, output: str | None) -> str:
    is_named = output is not None and not _is_folder(output)
    return str(output) if is_named else _placed(stem(source) + ".plain.pt", source, output)


def sharded(index: Index, output: str | None) -> tuple[str, list[Part]]:
    """The new index's name, and the shards'."""
    if output and not os.path.isdir(output) and output.endswith((".safetensors", ".json")):
        raise UserError("a sharded model converts to several files, so `-o` must name a folder")
    output = output and os.path.join(output, "")
    start = _INDEX.sub("", index.source)
    target = single(start, output).tensors_file + index.source.removeprefix(start)
    return target, [single(shard, output) for shard in index.shards]


def is_index(path: str) -> bool:
    return _INDEX.search(path) is not None


def unsharded(path: str) -> str:
    """For an index, what the same model is called as a single file."""
    index = _INDEX.search(path)
    if index is None:
        return path
    start, suffix = os.path.splitext(path[: index.start()])
    return start + index[1].replace(".index", "", 1) + suffix


def find_index(source: str, files: Files) -> str | None:
    """The index of a sharded model, given that or one of the shards."""
    if is_index(source):
        return source
    shard = _SHARD.fullmatch(os.path.basename(source))
    if shard is None:
        return None
    start, before, after, suffix = shard.groups("")
    names = [] if after else [f"{start}{before}{suffix}.index.json"]
    if variant := after or before:
        names += [f"{start}{suffix}.index{variant}.json", f"{start}{suffix}{variant}.index.json"]
    return next(filter(files.exists, (beside(source, name) for name in names)), None)


def read_index(path: str, files: Files) -> Index:
    document = files.read_json(path)
    weight_map = document.get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise Refused(f"{path}: it is no shard index, which is JSON with a `weight_map`")
    folder = os.path.dirname(files.location(path))
    shards: dict[str, str] = {}
    for name in weight_map.values():
        if not isinstance(name, str) or not (name in shards or _stays_inside(folder, name)):
            raise Refused(f"{path}: the shard `{name}` is not a file in the index's own folder")
        shards.setdefault(name, beside(path, name))
    return Index(path, document.get("metadata"), {k: shards[v] for k, v in weight_map.items()})


def _is_folder(output: str) -> bool:
    return os.path.isdir(output) or output.endswith(("/", os.sep))


def _placed(name: str, source: str, folder: str | None) -> str:
    return os.path.join(folder, name) if folder else beside(source, name)


def _stays_inside(folder: str, name: str) -> bool:
    if name in ("", ".", "..") or re.search(r"[/\\:\0\ud800-\udfff]", name):
        return False
    real_folder = os.path.realpath(folder)
    # In Hugging Face's cache, each file of a snapshot is a link to a blob.
    blobs = os.path.normpath(os.path.join(real_folder, "..", "..", "blobs"))
    return os.path.dirname(os.path.realpath(os.path.join(folder, name))) in (real_folder, blobs)
