"""`picklegate.load`: put a checkpoint together again from its safetensors file and its JSON.

This undoes `to_safetensors`, and imports no other part of the converter. The JSON may come from
anyone. The types that it records only choose among the makers here, and nothing that it names is
imported.
"""

from __future__ import annotations

import base64
import collections
import datetime
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from picklegate import provenance
from picklegate.core.formats.safetensors import read_header
from picklegate.sources.disk import open_regular

VERSION = 1
# In the JSON this key holds the header. In the safetensors metadata it holds the fingerprint.
HEADER_KEY = "$picklegate"
TENSOR_KEY = "$tensor"
SETTINGS_KEY = "output_dir"  # Training arguments have no header, and are known by this key.
STATE_DICT = "state_dict"  # the type of a whole module, whose nested keys join with dots


class Reference:
    """Stands for a tensor in the JSON. As dicts, 300,000 of these would weigh 55 MB."""

    __slots__ = ("key",)

    def __init__(self, key: str) -> None:
        self.key = key


def encode(document: object, indent: int | None = None) -> Iterator[bytes]:
    """Strict JSON, piece by piece."""
    encoder = json.JSONEncoder(
        indent=indent, allow_nan=False, default=lambda tensor: {TENSOR_KEY: tensor.key}
    )
    return (piece.encode() for piece in encoder.iterencode(document))


def fingerprint(document: object) -> str:
    """A hash that ties a safetensors file to its JSON, whatever its indentation or line ends."""
    digest = hashlib.sha256()
    for piece in encode(document):
        digest.update(piece)
    return digest.hexdigest()


# The files

# A variant's name, such as `fp16`, can stand on either side of `index`.
_SHARD_INDEX = r"\.safetensors(\.\w+)?\.index(\.\w+)?\.json$"
# What a JSON file of the wrong shape makes the restoring raise. RecursionError is a RuntimeError.
_WRONG_SHAPE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError)


def load_pair(path: str | os.PathLike[str], framework: str) -> Any:
    if framework not in ("pt", "np"):
        raise ValueError(f'framework must be "pt" or "np", not {framework!r}')
    given = os.fspath(path)
    if not given.endswith((".safetensors", ".json")):
        raise ValueError(f"{given}: name the .safetensors or .json that `picklegate convert` wrote")
    if re.search(_SHARD_INDEX, given):
        return _load_shards(given, framework)

    os.stat(given)  # Either file of a pair may be absent, but not the one that was named.
    stem = given.rpartition(".")[0]
    tensors_path = f"{stem}.safetensors"
    json_path = f"{stem}.json"
    tensors: dict[str, Any] = {}
    expected = None
    if os.path.exists(tensors_path):
        tensors, expected = _read_tensors(tensors_path, framework)
    if not os.path.exists(json_path):
        if expected:
            raise ValueError(f"{json_path} is missing, and holds the rest of {tensors_path}")
        return tensors

    with _blaming(json_path), open(json_path, "rb") as file:
        document = json.load(file)
        if expected and expected != fingerprint(document):
            raise ValueError(f"it was edited, or was not written together with {tensors_path}")
        if isinstance(document, dict) and document.keys() & {HEADER_KEY, SETTINGS_KEY}:
            return _Restorer(document, tensors, framework).tree()
        if given == tensors_path:
            return tensors  # They need no JSON, and this one is the user's own.
        raise ValueError("it was not written by `picklegate convert`")


def _load_shards(index_path: str, framework: str) -> dict[str, Any]:
    """The tensors of all the shards that an index lists, in its order."""
    with _blaming(index_path), open(index_path, "rb") as file:
        shard_of_key = json.load(file)["weight_map"]
        shards = dict.fromkeys(shard_of_key.values())
        for shard in shards:
            if os.path.basename(shard) != shard or not shard.endswith(".safetensors"):
                raise ValueError(f"{shard!r} is not a safetensors file beside it")

    tensors: dict[str, Any] = {}
    for shard in shards:
        found, _ = _read_tensors(os.path.join(os.path.dirname(index_path), shard), framework)
        tensors |= found
    with _blaming(index_path):
        # The index lacks the tied keys that `--share-tied` did not store, so those come last.
        return {key: tensors[key] for key in (*shard_of_key, *tensors)}


@contextmanager
def _blaming(path: str) -> Iterator[None]:
    """Whatever goes wrong becomes a ValueError that names a JSON file."""
    try:
        yield
    except _WRONG_SHAPE as error:
        is_own_check = type(error) is ValueError  # which says what is wrong
        cause = str(error) if is_own_check else f"it is damaged ({error!r})"
        raise ValueError(f"{path}: {cause}; convert the checkpoint again") from None


def _read_tensors(path: str, framework: str) -> tuple[dict[str, Any], str | None]:
    """A file's tensors, and the fingerprint of the JSON that they need, if they need one."""
    try:
        safetensors = import_module("safetensors")
    except ImportError:
        raise ImportError("picklegate.load needs safetensors: pip install safetensors") from None
    try:
        with safetensors.safe_open(path, framework) as file:
            # The library gives the keys sorted, `l.10` before `l.2`. The header has our order.
            with open_regular(path) as blob:
                header = read_header(blob)
            tensors = {key: file.get_tensor(key) for key in header.tensors}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path}: it is damaged ({error}); convert the checkpoint again") from None
    except (TypeError, AttributeError) as error:
        raise ValueError(
            f'{path}: framework="{framework}" lacks one of its dtypes: {error}'
        ) from None

    # Beside its own few keys, the metadata maps each tied key to the first key of that tensor.
    for key, first in header.metadata.items():
        if first in tensors and key != "format":
            tensors[key] = tensors[first]
    return tensors, header.metadata.get(HEADER_KEY)


# The tree

Path = tuple[str, ...]
Record = dict[str, Any]  # all that the header's `types` say about one path

# What training arguments, which have no header, are read with.
_SETTINGS_HEADER = {"version": VERSION, "aliases": {}, "types": [{"path": [], "type": "object"}]}
_TORCH_TYPES = ("torch.Size", "torch.device", "name")
_NOT_FINITE = ("Infinity", "-Infinity", "NaN")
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
    "numpy._core.multiarray.scalar": lambda value: float(value) if value in _NOT_FINITE else value,
    "torch.Size": tuple,
    "tuple": tuple,
}


class _Restorer:
    """Raises ValueError if a document does not go with the tensors."""

    def __init__(self, document: Any, tensors: dict[str, Any], framework: str) -> None:
        header = document.pop(HEADER_KEY, _SETTINGS_HEADER)
        document.pop(provenance.KEY, None)
        if header["version"] != VERSION:
            raise ValueError(f"its format version is {header['version']!r}; upgrade picklegate")
        self._root = document["value"] if header.get("wrapped") else document
        self._tensors = tensors
        self._unused = set(tensors)
        self._framework = framework
        self._aliases = header["aliases"]
        self._records: dict[Path, Record] = {}
        for record in header["types"]:
            self._records.setdefault(tuple(record["path"]), {}).update(record)

    def tree(self) -> Any:
        tree = self._value(self._root, ())
        if self._unused:
            raise ValueError(f"it has no place for the tensor {min(self._unused)!r} beside it")
        return tree

    def _value(self, value: Any, path: Path) -> Any:
        record = self._records.get(path, {})
        kind = record.get("type")
        if isinstance(value, dict):
            if _is_reference(value, record, path):
                return self._tensor(value[TENSOR_KEY])
            value = self._mapping(value, record, path)
            if kind == STATE_DICT:
                return collections.OrderedDict(_flattened(value))
            was_object = kind is not None and kind not in _MAKERS and not record.get("items")
            if was_object and all(isinstance(key, str) for key in value):
                return SimpleNamespace(**value)
        elif isinstance(value, list):
            value = [self._value(item, (*path, str(index))) for index, item in enumerate(value)]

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
            result[key] = self._value(item, (*path, name))
        if "attributes" in record:
            result = collections.OrderedDict(result)  # A plain dict cannot have any.
            for name, item in record["attributes"].items():
                vars(result)[name] = self._value(item, (*path, name))
        return result

    def _tensor(self, key: str) -> Any:
        stored = self._aliases.get(key, key)
        if stored not in self._tensors:
            raise ValueError(f"it needs the tensor {key!r}, which no safetensors beside it has")
        self._unused -= {key, stored}
        return self._tensors[stored]


def _is_reference(value: dict[str, Any], record: Record, path: Path) -> bool:
    """Whether a dict stands for a tensor, and does not merely look like one that does."""
    if list(value) != [TENSOR_KEY] or "keys" in record:
        return False
    if not path:  # A lone tensor has no path to be named by.
        return isinstance(value[TENSOR_KEY], str)
    return bool(value[TENSOR_KEY] == ".".join(path))


def _set_or_list(kind: str, items: list[Any]) -> object:
    # From protocol 4 on, a frozenset is recorded as a set. Inside another, it was certainly frozen.
    members = [frozenset(item) if isinstance(item, set) else item for item in items]
    try:
        return _SET_MAKERS[kind](members)
    except TypeError:  # A member that was an object is now a SimpleNamespace, which no set holds.
        return items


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
        return tuple(value) if kind == "torch.Size" else value
    if kind == "torch.Size":
        return torch.Size(value)
    if kind == "torch.device":
        return torch.device(value)
    # Not `getattr`, with which torch imports its submodules on demand.
    found = vars(torch).get(value.removeprefix("torch."))
    return found if isinstance(found, torch.dtype | torch.qscheme) else value
