"""Recognise what an earlier conversion wrote, in whichever clone it ran.

A fresh clone has no record of past runs, so the files themselves are the only evidence.
`fix --convert` signs each safetensors file with the name of its source, and our JSON has a header.
"""

import ast
import json
import os
from collections.abc import Sequence

from picklegate.convert.read import naming
from picklegate.convert.read.files import Files
from picklegate.convert.safetensors import pair
from picklegate.convert.stored import read_header
from picklegate.core.errors import Refused

_SIGNATURE_START = "converted from "
_LONGEST_SIGNATURE = 3000


def signature_for(source: str) -> str:
    """The signature for a model's conversions. It is the same whether or not that is sharded."""
    return pair.signature(naming.unsharded(source))


def model_signed_in(path: str, files: Files) -> str | None:
    """The pickle that a safetensors file was converted from, by the name it has when unsharded."""
    metadata = read_header(path, files).metadata
    signature = metadata.get(pair.SIGNATURE_KEY)
    if not isinstance(signature, str) or len(signature) > _LONGEST_SIGNATURE:
        return None
    try:
        name = ast.literal_eval(signature.removeprefix(_SIGNATURE_START))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
    # Signing takes a base name, so a path into another folder does not come out the same.
    if not isinstance(name, str) or not name or pair.signature(name) != signature:
        return None
    return naming.beside(path, name)


def signed_outputs(source: str, files: Files) -> list[str]:
    """The safetensors files beside `source` that were converted from it, and their index."""
    by_model = signed_outputs_among(_neighbours(source, files), files)
    return by_model.get(naming.unsharded(source), [])


def signed_outputs_among(paths: Sequence[str], files: Files) -> dict[str, list[str]]:
    """The signed files among `paths`, by model. An index counts if all its shards are signed."""
    by_model: dict[str, list[str]] = {}
    for path in paths:
        if not path.endswith(".safetensors"):
            continue
        model = model_signed_in(path, files)
        if model:
            by_model.setdefault(model, []).append(path)
    if not by_model:
        return {}
    for index in filter(naming.is_index, paths):
        shards = set(shards_of(index, files))
        for outputs in by_model.values():
            if shards and shards.issubset(outputs):
                outputs.append(index)
    return by_model


def shards_of(index: str, files: Files) -> list[str]:
    """The shards that an index lists, of which there are none if it is unsound."""
    try:
        return naming.read_index(index, files).shards
    except Refused:
        return []


def is_our_json(path: str, files: Files) -> bool:
    """Whether a JSON file is a conversion's, and so can be written again."""
    if not path.endswith(".json"):
        return False
    document = files.read_json(path)
    if pair.HEADER_KEY in document:
        return True
    # Training arguments have no header. A Trainer's are ours if they kept their private fields,
    # which `to_json_string` leaves out.
    if {"output_dir", "_n_gpu"} <= document.keys():
        return True
    # A script's own have none of those, so they are known by being laid out as we write them.
    is_settings = {"output_dir", "per_device_train_batch_size"} <= document.keys()
    if not is_settings or "hub_token" in document:
        return False
    text = files.read(path).replace(b"\r\n", b"\n")
    return text == json.dumps(document, indent=2).encode() + b"\n"


def _neighbours(path: str, files: Files) -> list[str]:
    folder = files.location(os.path.dirname(path)) or "."
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return [naming.beside(path, name) for name in sorted(names)]
