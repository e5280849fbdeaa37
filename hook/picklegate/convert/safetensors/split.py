"""Split a checkpoint into tensors and JSON."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from picklegate.convert.masking import mask
from picklegate.convert.read import values as plain
from picklegate.convert.read.checkpoint import Checkpoint
from picklegate.convert.read.tensors import DTYPES, NoEquivalent, Tensor
from picklegate.convert.safetensors.pair import (
    HEADER_KEY,
    STATE_DICT,
    TENSOR_KEY,
    VERSION,
    Reference,
)
from picklegate.convert.walk import DROPPED, Path, Walk, key_text, key_value
from picklegate.core.errors import Refused
from picklegate.core.opcodes.values import Node


class Plan(Walk):
    def __init__(self, checkpoint: Checkpoint, key: str | None, drop: Sequence[str]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.types: list[dict[str, object]] = []  # wherever JSON's type is not the original
        self.is_flat = True  # nothing but tensors, directly under their keys
        self._modules: list[Path] = []  # the outermost
        super().__init__(checkpoint, key, drop)
        stored = sum(data.size for data in {tensor.data for tensor in self.tensors.values()})
        needed = sum(tensor.byte_count for tensor in self.tensors.values())
        if needed > max(64 * stored, 1 << 28):
            raise Refused(f"its views would blow {stored:,} bytes of data up to {needed:,}")

    def document(self, aliases: dict[str, str]) -> object:
        if self.is_settings:
            return self.tree
        types = self.types + [{"path": path, "type": STATE_DICT} for path in self._modules]
        header = {"version": VERSION, "types": types, "aliases": aliases}
        if isinstance(self.tree, dict) and not {HEADER_KEY, TENSOR_KEY} & self.tree.keys():
            return {**self.tree, HEADER_KEY: header}
        return {"value": self.tree, HEADER_KEY: {**header, "wrapped": True}}

    def _convert(self, value: Any, path: Path) -> object:
        value = plain.unwrap(value)
        if isinstance(value, Node):
            if tensor := self._recogniser.recognise(value):
                return self._add_tensor(tensor, value, path)
            if plain.is_module(value):
                return self._module(value, path)
            if (pairs := plain.as_mapping(value)) is not None:
                return self._object(value, pairs, path)
        self.is_flat = False
        if (items := plain.as_sequence(value)) is not None:
            kind = value.kind if isinstance(value, Node) else "tuple"
            self._note_type(path, None if kind == "list" else kind)
            return self._visit_items(items, path)
        scalar, original = plain.as_scalar(value)
        self._note_type(path, original)
        return self._without_secret(scalar, path) if isinstance(scalar, str) else scalar

    def _add_tensor(self, tensor: Tensor, node: Node, path: Path) -> object:
        key = ".".join(path) if path else (self._key or "tensor").rpartition(".")[2]
        if tensor.dtype not in DTYPES:
            raise NoEquivalent(
                f"a tensor of {tensor.dtype}, which safetensors does not have; cast it first"
            )
        if key in self.tensors or key == "__metadata__":
            self._refuse(path, "two keys collide under this name, once nested keys are joined")
        elif re.search("[\ud800-\udfff]", key):
            self._refuse(path, "its name is not valid Unicode")
        self._note_subclass(node, key)
        self.tensors[key] = tensor
        return Reference(key)

    def _module(self, node: Node, path: Path) -> object:
        known = len(self._modules)
        converted = self._mapping(self._module_entries(node, path), path, "dict")
        self._modules[known:] = [path]
        return converted

    def _object(self, node: Node, pairs: plain.Pairs, path: Path) -> object:
        before = len(self.tensors)
        self.is_flat &= not path
        converted = self._mapping(pairs, path, node.kind)
        if plain.is_dict(node):
            if node.pairs and not node.kind.startswith(("dict", "collections.", "builtins.")):
                self.types.append({"path": path, "items": True})
            # A state dict carries its modules' versions in an attribute.
            if extra := plain.attributes(node):
                values = {
                    name: self._attribute(item, (*path, name)) for name, item in extra.items()
                }
                self.types.append({"path": path, "attributes": values})
        elif len(self.tensors) > before and not node.kind.endswith("Namespace"):
            raise plain.no_equivalent(node)
        return converted

    def _attribute(self, value: Any, path: Path) -> object:
        was_flat, known = self.is_flat, len(self.types)
        converted = self._visit(value, path)
        self.is_flat = was_flat and path[-1] == "_metadata"
        del self.types[known:]
        return None if converted is DROPPED else converted

    def _mapping(self, pairs: plain.Pairs, path: Path, kind: str) -> object:
        result: dict[str, object] = {}
        keys, key_types = [], {}
        for key, item in pairs:
            name = key_text(key)
            if (masked := mask(name)) != name:
                key = name = masked
                self.masked.append(".".join((*path, name)))
            if (converted := self._visit(item, (*path, name))) is not DROPPED:
                if name in result:
                    self._refuse((*path, name), "two keys collide under this name")
                result[name] = converted
                keys.append(key_value(key))
                if not isinstance(key, str | int | tuple):
                    key_types[name] = plain.as_scalar(key)[1]
        self._note_type(path, None if kind in ("dict", "collections.OrderedDict") else kind)
        if keys != list(result):
            self.types.append({"path": path, "keys": keys})
        if spelled := {name: of for name, of in key_types.items() if of in ("base64", "float")}:
            self.types.append({"path": path, "key_types": spelled})
        return result

    def _note_type(self, path: Path, kind: str | None) -> None:
        if kind:
            self.types.append({"path": path, "type": kind})
