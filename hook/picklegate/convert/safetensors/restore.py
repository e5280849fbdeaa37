"""Put the original tree together again from its JSON and its tensors. This undoes `split`.

The JSON may come from anyone. The types that it records only choose among the makers here, and
nothing that it names is imported.
"""

from __future__ import annotations

import base64
import collections
import datetime
from collections.abc import Callable, Hashable, Iterator
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from picklegate.convert.safetensors.pair import (
    HEADER_KEY,
    SETTINGS_KEY,
    STATE_DICT,
    TENSOR_KEY,
    VERSION,
)

Path = tuple[str, ...]
Record = dict[str, Any]  # all that the header's `types` say about one path

# What training arguments, which have no header, are read with.
_SETTINGS_HEADER = {"version": VERSION, "aliases": {}, "types": [{"path": [], "type": "object"}]}
_TORCH_TYPES = ("torch.Size", "torch.device", "name")


def _number_or_text(value: Any) -> Any:
    if value in ("Infinity", "-Infinity", "NaN"):
        return float(value)
    return value


_SET_MAKERS = {"set": set, "builtins.set": set, "builtins.frozenset": frozenset}
_MAKERS: dict[str, Callable[[Any], object]] = {
    "base64": lambda text: base64.b64decode(text, validate=True),
    "builtins.complex": lambda args: complex(*args),
    "builtins.dict": dict,
    "builtins.range": lambda args: range(*args),
    "builtins.slice": lambda args: slice(*args),
    "builtins.tuple": tuple,
    "collections.Counter": collections.Counter,
    "collections.defaultdict": dict,
    "collections.deque": collections.deque,
    "datetime.date": datetime.date.fromisoformat,
    "datetime.datetime": datetime.datetime.fromisoformat,
    "datetime.timedelta": lambda args: datetime.timedelta(*args),
    "float": float,
    "numpy._core.multiarray.scalar": _number_or_text,
    "torch.Size": tuple,
    "tuple": tuple,
}


def restore(document: Any, tensors: dict[str, Any], tensors_path: str, framework: str) -> Any:
    """Raises ValueError if the document is not ours, or does not go with these tensors."""
    if isinstance(document, dict) and HEADER_KEY in document:
        header = document.pop(HEADER_KEY)
    elif isinstance(document, dict) and SETTINGS_KEY in document:
        header = _SETTINGS_HEADER
    else:
        raise ValueError("it was not written by `picklegate convert`")
    if header["version"] != VERSION:
        raise ValueError(f"its format version is {header['version']!r}; upgrade picklegate")
    if header.get("wrapped"):
        document = document["value"]

    restorer = _Restorer(header, tensors, tensors_path, framework)
    tree = restorer.value(document, ())
    if restorer.unused:
        raise ValueError(
            f"it has no place for the tensor {min(restorer.unused)!r} in {tensors_path}"
        )
    return tree


class _Restorer:
    def __init__(
        self, header: Any, tensors: dict[str, Any], tensors_path: str, framework: str
    ) -> None:
        self.unused = set(tensors)
        self._tensors = tensors
        self._tensors_path = tensors_path
        self._framework = framework
        self._aliases = header["aliases"]
        self._records: dict[Path, Record] = {}
        for record in header["types"]:
            self._records.setdefault(tuple(record["path"]), {}).update(record)

    def value(self, value: Any, path: Path) -> Any:
        record = self._records.get(path, {})
        kind = record.get("type")
        if isinstance(value, dict):
            if _is_reference(value, record, path):
                return self._tensor(value[TENSOR_KEY])
            value = self._mapping(value, record, path)
            if kind == STATE_DICT:
                return collections.OrderedDict(_flattened(value))
            if _was_object(value, record):
                return SimpleNamespace(**value)
        elif isinstance(value, list):
            value = [self.value(item, (*path, str(index))) for index, item in enumerate(value)]

        if kind in _TORCH_TYPES and self._framework == "pt":
            return _torch_value(kind, value)
        if kind in _SET_MAKERS:
            return _set_or_list(kind, value)
        if kind in _MAKERS:
            return _MAKERS[kind](value)
        return value

    def _mapping(self, value: dict[str, Any], record: Record, path: Path) -> dict[Any, Any]:
        result = {}
        keys = record.get("keys", value)
        key_types = record.get("key_types", {})
        for key, (name, item) in zip(keys, value.items(), strict=True):
            if name in key_types:
                key = _MAKERS[key_types[name]](key)
            elif isinstance(key, list):
                key = tuple(key)
            result[key] = self.value(item, (*path, name))
        if "attributes" in record:
            result = collections.OrderedDict(result)  # A plain dict cannot have any.
            for name, item in record["attributes"].items():
                vars(result)[name] = self.value(item, (*path, name))
        return result

    def _tensor(self, key: str) -> Any:
        stored = self._aliases.get(key, key)
        if stored not in self._tensors:
            raise ValueError(
                f"it needs the tensor {key!r} from {self._tensors_path}, which is not there"
            )
        self.unused -= {key, stored}
        return self._tensors[stored]


def _is_reference(value: dict[str, Any], record: Record, path: Path) -> bool:
    """Whether a dict stands for a tensor, and does not merely look like one that does."""
    if list(value) != [TENSOR_KEY] or "keys" in record:
        return False
    if not path:  # A lone tensor has no path to be named by.
        return isinstance(value[TENSOR_KEY], str)
    return bool(value[TENSOR_KEY] == ".".join(path))


def _was_object(mapping: dict[Any, Any], record: Record) -> bool:
    """Whether a mapping's entries were an object's attributes."""
    if "type" not in record or record["type"] in _MAKERS or record.get("items"):
        return False
    return all(isinstance(key, str) for key in mapping)


def _set_or_list(kind: str, items: list[Any]) -> object:
    # From protocol 4 on, a frozenset is recorded as a set. Inside another, it was certainly frozen.
    members = [frozenset(item) if isinstance(item, set) else item for item in items]
    if all(map(_is_hashable, members)):
        return _SET_MAKERS[kind](members)
    return items  # A member that was an object is now a SimpleNamespace, which no set can hold.


def _is_hashable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_hashable, value))
    return isinstance(value, Hashable)


def _flattened(module: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """A state dict's entries, whose keys join the names of nested modules with dots."""
    for name, item in module.items():
        if isinstance(item, dict):
            yield from ((f"{name}.{key}", tensor) for key, tensor in _flattened(item))
        else:
            yield name, item


def _torch_value(kind: str, value: Any) -> Any:
    try:
        torch = import_module("torch")
    except ImportError:  # A file without tensors can be read without it.
        if kind == "torch.Size":
            return tuple(value)
        return value
    if kind == "torch.Size":
        return torch.Size(value)
    if kind == "torch.device":
        return torch.device(value)
    # Not `getattr`, with which torch imports its submodules on demand.
    found = vars(torch).get(value.removeprefix("torch."))
    if isinstance(found, torch.dtype | torch.qscheme):
        return found
    return value
