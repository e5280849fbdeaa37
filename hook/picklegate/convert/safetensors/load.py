"""Put a converted safetensors file and its JSON back together as the original tree."""

from __future__ import annotations

import base64
import collections
import datetime
import json
import os
import re
from collections.abc import Callable, Iterator
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from picklegate.convert.safetensors.pair import (
    HEADER_KEY,
    STATE_DICT,
    TENSOR_KEY,
    VERSION,
    fingerprint,
)

Path = tuple[str, ...]

_NOT_FINITE = ("Infinity", "-Infinity", "NaN")
# By the type that the JSON records. A file can choose among these, and never name another.
_MAKERS: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(("tuple", "builtins.tuple", "torch.Size"), tuple),
    **dict.fromkeys(("set", "builtins.set"), set),
    **dict.fromkeys(("builtins.dict", "collections.defaultdict"), dict),
    "builtins.frozenset": frozenset,
    "float": float,
    "base64": lambda text: base64.b64decode(text, validate=True),
    "collections.Counter": collections.Counter,
    "collections.deque": collections.deque,
    "builtins.complex": lambda args: complex(*args),
    "builtins.range": lambda args: range(*args),
    "builtins.slice": lambda args: slice(*args),
    "datetime.timedelta": lambda args: datetime.timedelta(*args),
    "datetime.date": datetime.date.fromisoformat,
    "datetime.datetime": datetime.datetime.fromisoformat,
    "numpy._core.multiarray.scalar": lambda value: float(value) if value in _NOT_FINITE else value,
}


def load_pair(path: str | os.PathLike[str], framework: str) -> Any:
    if framework not in ("pt", "np"):
        raise ValueError(f'framework must be "pt" or "np", not {framework!r}')
    given = os.fspath(path)
    start = re.sub(r"\.(safetensors|json)$", "", given)
    if start == given:
        raise ValueError(f"{given}: name the .safetensors or .json that `picklegate convert` wrote")
    os.stat(given)
    if re.search(r"\.safetensors(\.\w+)?\.index", os.path.basename(start)):
        raise ValueError(f"{given} is a shard index; load each .safetensors file that it lists")
    tensors_file, json_file = start + ".safetensors", start + ".json"
    has_tensors = os.path.exists(tensors_file)
    tensors, metadata = _read_tensors(tensors_file, framework) if has_tensors else ({}, {})
    expected = metadata.get(HEADER_KEY)
    ties = {key: first for key, first in metadata.items() if first in tensors and key != "format"}
    tensors |= {key: tensors[first] for key, first in ties.items()}
    if not os.path.exists(json_file):
        if expected:
            raise ValueError(f"{json_file} is missing, and holds the rest of {tensors_file}")
        return tensors

    try:
        with open(json_file, "rb") as file:
            document = json.load(file)
        if expected and expected != fingerprint(document):
            raise ValueError(f"it was edited, or was not written together with {tensors_file}")
        if not has_tensors and HEADER_KEY not in document and "output_dir" in document:
            return SimpleNamespace(**document)  # training arguments have no header
        return _Tree(document, tensors, tensors_file, framework).value
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RuntimeError,
    ) as error:
        cause = error if type(error) is ValueError else f"it is damaged ({error!r})"
        raise ValueError(f"{json_file}: {cause}; convert the checkpoint again") from None


def _read_tensors(path: str, framework: str) -> tuple[dict[str, Any], dict[str, str]]:
    try:
        safetensors = import_module("safetensors")
    except ImportError:
        raise ImportError("picklegate.load needs safetensors: pip install safetensors") from None
    try:
        with safetensors.safe_open(path, framework) as file:
            keys = file.keys()
            return {key: file.get_tensor(key) for key in keys}, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path}: it is damaged ({error}); convert the checkpoint again") from None
    except (TypeError, AttributeError) as error:
        raise ValueError(
            f'{path}: framework="{framework}" lacks one of its dtypes: {error}'
        ) from None


class _Tree:
    def __init__(self, document: Any, tensors: dict[str, Any], source: str, framework: str) -> None:
        if not isinstance(document, dict) or HEADER_KEY not in document:
            raise ValueError("it was not written by `picklegate convert`")
        header = document.pop(HEADER_KEY)
        if header["version"] != VERSION:
            raise ValueError(f"its format version is {header['version']!r}; upgrade picklegate")
        self._tensors, self._source, self._framework = tensors, source, framework
        self._aliases, self._unused = header["aliases"], set(tensors)
        self._records: dict[Path, dict[str, Any]] = {}
        for record in header["types"]:
            self._records.setdefault(tuple(record["path"]), {}).update(record)
        self.value = self._restore(document["value"] if header.get("wrapped") else document, ())
        if self._unused:
            raise ValueError(f"it has no place for the tensor {min(self._unused)!r} in {source}")

    def _restore(self, value: Any, path: Path) -> Any:
        record = self._records.get(path, {})
        kind = record.get("type")
        if isinstance(value, dict):
            # A tensor's key is its path, which tells it from a dict that only looks like one.
            key = value.get(TENSOR_KEY) if len(value) == 1 else None
            if isinstance(key, str) and (key == ".".join(path) or not path):
                return self._tensor(key)
            value = self._mapping(value, record, path)
            if kind == STATE_DICT:
                return collections.OrderedDict(_flattened(value))
            is_object = kind and kind not in _MAKERS and not record.get("items")
            if is_object and all(isinstance(key, str) for key in value):
                return SimpleNamespace(**value)
        elif isinstance(value, list):
            value = [self._restore(item, (*path, str(n))) for n, item in enumerate(value)]
        if self._framework == "pt" and kind in ("torch.Size", "torch.device", "name"):
            return _torch_value(kind, value)
        return _MAKERS[kind](value) if kind in _MAKERS else value

    def _mapping(self, value: dict[str, Any], record: dict[str, Any], path: Path) -> dict[Any, Any]:
        result = {}
        for key, (name, item) in zip(record.get("keys", value), value.items(), strict=True):
            kind = record.get("key_types", {}).get(name)
            key = _MAKERS[kind](key) if kind else tuple(key) if isinstance(key, list) else key
            result[key] = self._restore(item, (*path, name))
        if "attributes" in record:
            result = collections.OrderedDict(result)
            for name, item in record["attributes"].items():
                vars(result)[name] = self._restore(item, (*path, name))
        return result

    def _tensor(self, key: str) -> Any:
        stored = self._aliases.get(key, key)
        if stored not in self._tensors:
            raise ValueError(f"it needs the tensor {key!r} from {self._source}, which is not there")
        self._unused -= {key, stored}
        return self._tensors[stored]


def _flattened(module: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, item in module.items():
        if isinstance(item, dict):
            yield from ((f"{name}.{key}", tensor) for key, tensor in _flattened(item))
        else:
            yield name, item


def _torch_value(kind: str, value: Any) -> Any:
    try:
        torch = import_module("torch")
    except ImportError:
        return tuple(value) if kind == "torch.Size" else value
    if kind != "name":
        return torch.Size(value) if kind == "torch.Size" else torch.device(value)
    # Not `getattr`, with which torch imports its submodules on demand.
    found = vars(torch).get(value.removeprefix("torch."))
    return found if isinstance(found, torch.dtype | torch.qscheme) else value
