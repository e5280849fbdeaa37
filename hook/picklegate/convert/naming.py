"""What the outputs of a conversion are called, and how a sharded model's files are named.

A large model is split into shards, with an index that says which shard holds each key. A variant,
such as `fp16`, has had two places in the name of each:

    pytorch_model-00001-of-00002.bin         pytorch_model.bin.index.json
    pytorch_model.fp16-00001-of-00002.bin    pytorch_model.bin.index.fp16.json
    pytorch_model-00001-of-00002.fp16.bin    pytorch_model.bin.fp16.index.json
"""

import os
import re

from picklegate import provenance

_SHARD = (
    r"(?P<stem>.+?)(?P<early_variant>\.\w+)?-\d+-of-\d+(?P<late_variant>\.\w+)?(?P<suffix>\.\w+)"
)
_INDEX_ENDING = (
    r"((?<=\.bin)(?P<early_variant>\.\w+)\.index|\.index(?P<late_variant>\.\w+)?)\.json$"
)


def beside(path: str, name: str) -> str:
    """The path of a neighbour, with the folder spelled as it is in `path`."""
    return path.removesuffix(os.path.basename(path)) + name


def tensors_file(source: str, output: str | None = None) -> str:
    """What a checkpoint is called as safetensors. `output` is the `-o` option."""
    if output is None or is_folder(output):
        return _placed(provenance.default_stem(source) + ".safetensors", source, output)
    return re.sub(r"\.(safetensors|json)$", "", output) + ".safetensors"


def json_file(tensors_file: str) -> str:
    """The other file of a pair."""
    return tensors_file.removesuffix(".safetensors") + ".json"


def plain_file(source: str, output: str | None = None) -> str:
    """What a checkpoint is called as a plain torch file."""
    if output is None or is_folder(output):
        return _placed(provenance.stem(source) + provenance.PLAIN_TORCH_SUFFIX, source, output)
    return output


def index_file(index: str, folder: str | None = None) -> str:
    """What a sharded model's index is called once the shards are safetensors."""
    model = re.sub(_INDEX_ENDING, "", index)
    return tensors_file(model, folder) + index.removeprefix(model)


def is_folder(output: str) -> bool:
    return os.path.isdir(output) or output.endswith(("/", os.sep))


def _placed(name: str, source: str, folder: str | None) -> str:
    return os.path.join(folder, name) if folder else beside(source, name)


def is_index(path: str) -> bool:
    return re.search(_INDEX_ENDING, path) is not None


def as_one_file(path: str) -> str:
    """For an index, what the same model is called as a single file. Other paths stay as they are.

    `pytorch_model.bin.index.fp16.json` gives `pytorch_model.fp16.bin`.
    """
    ending = re.search(_INDEX_ENDING, path)
    if ending is None:
        return path
    start, suffix = os.path.splitext(path[: ending.start()])
    variant = ending["early_variant"] or ending["late_variant"] or ""
    return start + variant + suffix


def possible_indexes(path: str) -> list[str]:
    """What the index could be called, if this is the path of a shard."""
    shard = re.fullmatch(_SHARD, os.path.basename(path))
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
    return [beside(path, name) for name in names]
