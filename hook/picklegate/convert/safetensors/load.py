"""`picklegate.load`: read a converted safetensors file and its JSON, and check that they match."""

from __future__ import annotations

import json
import os
import re
from importlib import import_module
from typing import Any, NamedTuple

from picklegate.convert.safetensors.pair import HEADER_KEY, fingerprint
from picklegate.convert.safetensors.restore import restore

# A variant's name, such as `fp16`, can stand on either side of `index`.
_SHARD_INDEX = r"\.safetensors(\.\w+)?\.index(\.\w+)?\.json$"
# What a JSON file of the wrong shape makes the restoring raise. RecursionError is a RuntimeError.
_WRONG_SHAPE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError)


class _TensorsFile(NamedTuple):
    tensors: dict[str, Any]
    fingerprint: str | None  # of the JSON that it needs, if it needs one


def load_pair(path: str | os.PathLike[str], framework: str) -> Any:
    if framework not in ("pt", "np"):
        raise ValueError(f'framework must be "pt" or "np", not {framework!r}')
    given = os.fspath(path)
    if not given.endswith((".safetensors", ".json")):
        raise ValueError(f"{given}: name the .safetensors or .json that `picklegate convert` wrote")
    if re.search(_SHARD_INDEX, given):
        return _load_shards(given, framework)
    return _load_one(given, framework)


def _load_one(given: str, framework: str) -> Any:
    os.stat(given)  # Either file of a pair may be absent, but not the one that was named.
    stem = given.rpartition(".")[0]
    tensors_path = f"{stem}.safetensors"
    json_path = f"{stem}.json"
    found = _TensorsFile({}, fingerprint=None)
    if os.path.exists(tensors_path):
        found = _read_tensors(tensors_path, framework)
    if not os.path.exists(json_path):
        if found.fingerprint:
            raise ValueError(f"{json_path} is missing, and holds the rest of {tensors_path}")
        return found.tensors

    try:
        with open(json_path, "rb") as file:
            document = json.load(file)
        if found.fingerprint and found.fingerprint != fingerprint(document):
            raise ValueError(f"it was edited, or was not written together with {tensors_path}")
        return restore(document, found.tensors, tensors_path, framework)
    except _WRONG_SHAPE as error:
        raise _damaged(json_path, error) from None


def _load_shards(index_path: str, framework: str) -> dict[str, Any]:
    """The tensors of all the shards that an index lists, in its order."""
    try:
        with open(index_path, "rb") as file:
            shard_of_key = json.load(file)["weight_map"]
        shards = dict.fromkeys(shard_of_key.values())
        for shard in shards:
            if os.path.basename(shard) != shard or not shard.endswith(".safetensors"):
                raise ValueError(f"{shard!r} is not a safetensors file beside it")
    except _WRONG_SHAPE as error:
        raise _damaged(index_path, error) from None

    tensors: dict[str, Any] = {}
    for shard in shards:
        shard_path = os.path.join(os.path.dirname(index_path), shard)
        tensors |= _read_tensors(shard_path, framework).tensors
    for key in shard_of_key:
        if key not in tensors:
            raise _damaged(index_path, ValueError(f"no shard has the tensor {key!r}"))
    # The index lacks the tied keys that `--share-tied` did not store, so those come last.
    return {key: tensors[key] for key in (*shard_of_key, *tensors)}


def _damaged(path: str, error: Exception) -> ValueError:
    cause = f"it is damaged ({error!r})"
    if type(error) is ValueError:  # It is from one of our own checks, and says what is wrong.
        cause = str(error)
    return ValueError(f"{path}: {cause}; convert the checkpoint again")


def _read_tensors(path: str, framework: str) -> _TensorsFile:
    try:
        safetensors = import_module("safetensors")
    except ImportError:
        raise ImportError("picklegate.load needs safetensors: pip install safetensors") from None
    try:
        with safetensors.safe_open(path, framework) as file:
            # The library gives the keys sorted, `l.10` before `l.2`. The header has our order.
            header = _read_header(path)
            metadata = header.pop("__metadata__", None) or {}
            tensors = {key: file.get_tensor(key) for key in header}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path}: it is damaged ({error}); convert the checkpoint again") from None
    except (TypeError, AttributeError) as error:
        raise ValueError(
            f'{path}: framework="{framework}" lacks one of its dtypes: {error}'
        ) from None

    # Beside its own few keys, the metadata maps each tied key to the first key of that tensor.
    for key, first in metadata.items():
        if first in tensors and key != "format":
            tensors[key] = tensors[first]
    return _TensorsFile(tensors, metadata.get(HEADER_KEY))


def _read_header(path: str) -> Any:
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(length))
