"""Split a checkpoint into tensors, for a safetensors file, and all the rest, for JSON.

    {"w": tensor, "betas": (0.9, 0.99)}

becomes the tensor `w`, the tree {"w": {"$tensor": "w"}, "betas": [0.9, 0.99]}, and the record
{"path": ["betas"], "type": "tuple"}. docs/converted-files.md describes the records.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import IO, Any

from picklegate import provenance
from picklegate.convert import meaning, restore
from picklegate.convert.checkpoint import Checkpoint
from picklegate.convert.meaning import as_scalar, for_json
from picklegate.convert.restore import HEADER_KEY, SETTINGS_KEY, TENSOR_KEY, Reference
from picklegate.convert.strided import OnBytes, pieces
from picklegate.convert.tensors import DTYPES, NoEquivalent, Tensor
from picklegate.convert.walk import DROPPED, Path, Walk
from picklegate.core.blobs import Blob
from picklegate.core.errors import Refused
from picklegate.core.formats.safetensors import TensorsHeader
from picklegate.core.opcodes.values import Node

# safetensors has no views, so a broadcast one is written out in full. It may pass one of these.
_MOST_GROWTH = 64
_ALWAYS_ALLOWED = 256 << 20

_RESTORED_KEY_TYPES = ("base64", "float", *meaning.DATES)
_OUR_KEYS = (HEADER_KEY, TENSOR_KEY, provenance.KEY)


class Split(Walk):
    """What goes into the two files. No tensor's data has been read yet."""

    def __init__(self, checkpoint: Checkpoint, key: str | None, drop: Sequence[str]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.types: list[dict[str, object]] = []  # a record wherever JSON loses something
        self.is_flat = True  # it is nothing but tensors under their keys, so it needs no JSON
        self._modules: list[Path] = []  # where the outermost whole modules lie
        super().__init__(checkpoint, key, drop)

        stored = sum(data.size for data in {tensor.data for tensor in self.tensors.values()})
        needed = sum(tensor.byte_count for tensor in self.tensors.values())
        if needed > max(_MOST_GROWTH * stored, _ALWAYS_ALLOWED):
            raise Refused(f"its views would blow {stored:,} bytes of data up to {needed:,}")

    @property
    def is_plain_json(self) -> bool:
        """Whether the JSON is training arguments without a header, as transformers writes them."""
        if not self.is_settings or self.tensors or not isinstance(self.tree, dict):
            return False
        return SETTINGS_KEY in self.tree and self.tree.keys().isdisjoint(_OUR_KEYS)

    def document(self, aliases: dict[str, str]) -> dict[str, object]:
        """The JSON file's content. `aliases` has the stored key for each tied one that is not."""
        if self.is_plain_json:
            assert isinstance(self.tree, dict)
            return self.tree
        modules = [{"path": path, "type": restore.STATE_DICT} for path in self._modules]
        header = {"version": restore.VERSION, "types": [*self.types, *modules], "aliases": aliases}
        if isinstance(self.tree, dict) and self.tree.keys().isdisjoint(_OUR_KEYS):
            return {**self.tree, HEADER_KEY: header}
        return {"value": self.tree, HEADER_KEY: {**header, "wrapped": True}}

    def _convert(self, value: Any, path: Path) -> object:
        value = meaning.unwrap(value)
        if isinstance(value, Node):
            tensor = self._tensor(value, path)
            if tensor:
                return self._add_tensor(tensor, path)
            if meaning.is_module(value):
                return self._module(value, path)
            pairs = meaning.as_mapping(value)
            if pairs is not None:
                return self._dict_or_object(value, pairs, path)

        self.is_flat = False
        items = meaning.as_sequence(value)
        if items is not None:
            kind = value.kind if isinstance(value, Node) else "tuple"
            if kind != "list":
                self._record(path, type=kind)
            return self._visit_items(items, path)
        scalar = for_json(self._without_secret(as_scalar(value), path))
        if scalar.kind:
            self._record(path, type=scalar.kind)
        return scalar.value

    def _add_tensor(self, tensor: Tensor, path: Path) -> Reference:
        if tensor.dtype not in DTYPES:
            raise NoEquivalent(
                f"a tensor of {tensor.dtype}, which safetensors does not have; cast it first"
            )
        key = ".".join(path)
        if not path:  # The file, or the branch that `--key` chose, is this one tensor.
            key = (self._key or "tensor").rpartition(".")[2]
        # The same tensor comes twice if a dict's attributes mirror its items.
        if self.tensors.get(key, tensor) is not tensor or key == "__metadata__":
            self._refuse(path, "two keys collide under this name, once nested keys are joined")
        elif re.search(r"[\ud800-\udfff]", key):
            self._refuse(path, "its name is not valid Unicode")
        self.tensors[key] = tensor
        return Reference(key)

    def _module(self, node: Node, path: Path) -> object:
        if self._is_outermost(node):
            self._modules.append(path)
            if path:  # Only the JSON tells where its own keys begin.
                self.is_flat = False
        return self._mapping(self._state_dict_entries(node, path), path, "dict")

    def _dict_or_object(self, node: Node, pairs: meaning.Pairs, path: Path) -> object:
        if path:
            self.is_flat = False
        earlier_tensors = len(self.tensors)
        converted = self._mapping(pairs, path, node.kind)
        is_only_its_parts = node.kind.endswith("Namespace") or meaning.sparse_format(node)
        if meaning.is_dict(node):
            if not meaning.is_standard_dict(node):
                self._record(path, items=True)
            self._record_attributes(node, path)
        elif len(self.tensors) > earlier_tensors and not is_only_its_parts:
            # An object with tensors is more than settings, and is of no use without its class.
            raise meaning.no_equivalent(node)
        return converted

    def _record_attributes(self, node: Node, path: Path) -> None:
        """Keep a dict's own attributes, such as the `_metadata` of a state dict."""
        converted = {}
        for name, value in meaning.attributes(node).items():
            name = self._masked_key(name, path)
            was_flat = self.is_flat
            earlier_records = len(self.types)
            attribute = self._visit(value, (*path, name))
            converted[name] = None if attribute is DROPPED else attribute
            # It has the same path as an item of that name, so it gets no records of its own.
            del self.types[earlier_records:]
            # Weights load without `_metadata`, so a state dict stays flat in spite of it.
            self.is_flat = was_flat and name == "_metadata"
        if converted:
            self._record(path, attributes=converted)

    def _mapping(self, pairs: meaning.Pairs, path: Path, kind: str) -> dict[str, object]:
        result: dict[str, object] = {}
        keys = []
        key_types = {}
        for key, item in pairs:
            key = self._masked_key(key, path)
            name = meaning.key_text(key)
            converted = self._visit(item, (*path, name))
            if converted is DROPPED:
                continue
            if name in result:
                self._refuse((*path, name), "two keys collide under this name")
            result[name] = converted
            keys.append(meaning.key_value(key))
            if not isinstance(key, str | int | tuple):
                key_type = for_json(as_scalar(key)).kind
                if key_type in _RESTORED_KEY_TYPES:
                    key_types[name] = key_type

        if kind not in ("dict", "collections.OrderedDict"):
            self._record(path, type=kind)
        # The record also tells a dict that happens to have the key `$tensor` from a tensor.
        if keys != list(result) or TENSOR_KEY in result:
            self._record(path, keys=keys)
        if key_types:
            self._record(path, key_types=key_types)
        return result

    def _record(self, path: Path, **fields: object) -> None:
        self.types.append({"path": path, **fields})


def write_json(file: IO[bytes], document: object) -> None:
    file.writelines(restore.encode(document, indent=2))
    file.write(b"\n")


def write_tensors(
    file: IO[bytes], tensors: Mapping[str, Tensor], metadata: Mapping[str, str], on_bytes: OnBytes
) -> None:
    """Write the header's length in 8 bytes, the header as JSON, and then each tensor's data."""
    # The widest go first, so that all are aligned without gaps.
    starts = {}
    end = 0
    for key in sorted(tensors, key=lambda key: -tensors[key].item_size):
        starts[key] = end
        end += tensors[key].byte_count

    # The entries are in the checkpoint's order, which `picklegate.load` reads back from here.
    # Each is encoded on its own. As one object, a long header takes ten times the memory.
    compact = json.JSONEncoder(separators=(",", ":")).encode
    header = bytearray(f'{{"__metadata__":{compact(metadata)}'.encode())
    for key, tensor in tensors.items():
        header += f",{compact(key)}:{compact(_entry(tensor, starts[key]))}".encode()
    header += b"}"
    header += b" " * (-len(header) % 8)  # The data starts aligned.
    file.write(len(header).to_bytes(8, "little"))
    file.write(header)

    data_start = file.tell()
    for key, tensor in tensors.items():
        with tensor.data.open() as blob:
            for offset, piece in pieces(tensor, blob):
                file.seek(data_start + starts[key] + offset)
                on_bytes(file.write(piece))


def is_stored(tensor: Tensor, key: str, header: TensorsHeader, stored: Blob) -> bool:
    """Whether a safetensors file has under a key just what `write_tensors` would put there."""
    match header.tensors[key]:
        case {"data_offsets": [int(start), _]} as entry if entry == _entry(tensor, max(start, 0)):
            with tensor.data.open() as data:
                return all(
                    stored.read_at(header.data_start + start + offset, len(piece)) == piece
                    for offset, piece in pieces(tensor, data)
                )
    return False


def _entry(tensor: Tensor, start: int) -> dict[str, object]:
    dtype, _ = DTYPES[tensor.dtype]
    shape = list(tensor.shape)
    if dtype == "F4":  # torch counts pairs of these, and safetensors single values.
        shape = shape or [1]
        shape[-1] *= 2
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, start + tensor.byte_count]}
