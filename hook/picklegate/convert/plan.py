"""Split a checkpoint into tensors and JSON, or say which keys stand in the way."""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from picklegate.convert import plain
from picklegate.convert.loading import Checkpoint, open_checkpoint
from picklegate.convert.masking import mask
from picklegate.convert.tensors import NoEquivalent, Tensor, Tensors
from picklegate.core.blobs import Blob
from picklegate.core.budget import EXACT_OPCODE, Budget
from picklegate.core.errors import Damaged, Refused, Unreadable, UserError
from picklegate.core.opcodes.values import Node
from picklegate.core.records import Contents, Limits

HEADER_KEY = "$picklegate"

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError, struct.error)
_MODULE_INTERNALS = re.compile(
    r"training|_parameters|_buffers|_modules|_non_persistent_buffers_set|_\w*hooks?(_\w+)?"
    r"|_(flat|all)_weight\w+"
)
_MAX_DEPTH = 100
_MOST_REFUSALS = 30
_DROPPED = object()

Path = tuple[str, ...]


class Plan:
    def __init__(
        self,
        checkpoint: Checkpoint,
        budget: Budget,
        key: str | None = None,
        drop: Sequence[str] = (),
    ) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.types: list[dict[str, object]] = []  # wherever JSON's type is not the original
        self.notes: list[str] = []
        self.masked: list[str] = []
        self.dropped: list[str] = []
        self.is_flat = True  # nothing but tensors, directly under their keys
        self._recogniser = Tensors(checkpoint, budget)
        self._key, self._drop = key, drop
        self._refusals: list[str] = []
        self._open: set[int] = set()
        # Shared references can make a small pickle stand for an enormous tree.
        self._allowance = 4_000_000 + 200 * checkpoint.pickle_size

        root = self._select(checkpoint.value, key) if key else checkpoint.value
        self.is_settings = _has_fields(root, "output_dir", "per_device_train_batch_size")
        self.tree = self._visit(root, ())
        if self._refusals:
            raise Refused(*self._refusals, "nothing was written; `--drop KEY` leaves a key out")
        stored = sum(data.size for data in {tensor.data for tensor in self.tensors.values()})
        needed = sum(tensor.byte_count for tensor in self.tensors.values())
        if needed > max(64 * stored, 1 << 28):
            raise Refused(f"its views would blow {stored:,} bytes of data up to {needed:,}")

    def document(self, aliases: dict[str, str]) -> object:
        if self.is_settings:
            return self.tree
        header = {"version": 1, "types": self.types, "aliases": aliases}
        if isinstance(self.tree, dict) and not {HEADER_KEY, "$tensor"} & self.tree.keys():
            return {**self.tree, HEADER_KEY: header}
        return {"value": self.tree, HEADER_KEY: {**header, "wrapped": True}}

    def _select(self, value: Any, key: str) -> Any:
        rest, taken = key, ""
        while rest:
            value = plain.unwrap(value)
            pairs = plain.as_mapping(value) if isinstance(value, Node) else None
            branches = {
                _key_text(name): item
                for name, item in pairs or enumerate(plain.as_sequence(value) or ())
            }
            name = max(
                (n for n in branches if f"{rest}.".startswith(f"{n}.")), key=len, default=None
            )
            if name is None:
                there = ", ".join(taken + each for each in list(branches)[:20]) or "none"
                raise UserError(f"there is no key `{key}`; the keys are: {there}")
            self.dropped += [taken + other for other in branches if other != name]
            value, rest, taken = branches[name], rest[len(name) + 1 :], f"{taken}{name}."
        return value

    def _visit(self, value: Any, path: Path) -> object:
        name = ".".join(path)
        self._spend(50 + len(name))
        if path and any(drops(each, name, self._key) for each in self._drop):
            self.dropped.append(name)
            return _DROPPED
        if id(value) in self._open or len(path) > _MAX_DEPTH:
            raise Refused(f"{name[:200]}: it contains itself, or is nested too deeply to convert")
        if isinstance(value, Node):
            self._open.add(id(value))
        try:
            return self._convert(plain.unwrap(value), path)
        except NoEquivalent as reason:
            self._refuse(name, f"it is {reason}")
        except Damaged as damage:
            self._refuse(name, str(damage))
        except _MALFORMED:
            self._refuse(name, "it is not pickled as its library would do it")
        finally:
            self._open.discard(id(value))
        return None

    def _convert(self, value: Any, path: Path) -> object:
        if isinstance(value, Node):
            if tensor := self._recogniser.recognise(value):
                return self._add_tensor(tensor, value, path)
            if _has_fields(value, "_parameters", "_buffers", "_modules"):
                return self._mapping(self._module_entries(value, path), path, "dict")
            if (pairs := plain.as_mapping(value)) is not None:
                return self._object(value, pairs, path)
        self.is_flat = False
        if (items := plain.as_sequence(value)) is not None:
            kind = value.kind if isinstance(value, Node) else "tuple"
            self._note_type(path, None if kind == "list" else kind)
            converted = (self._visit(item, (*path, str(n))) for n, item in enumerate(items))
            return [None if item is _DROPPED else item for item in converted]
        scalar, original = plain.as_scalar(value)
        self._note_type(path, original)
        return self._without_secret(scalar, path) if isinstance(scalar, str) else scalar

    def _add_tensor(self, tensor: Tensor, node: Node, path: Path) -> object:
        key = ".".join(path) if path else (self._key or "tensor").rpartition(".")[2]
        if key in self.tensors or key == "__metadata__":
            self._refuse(key, "two keys collide under this name, once nested keys are joined")
        elif re.search("[\ud800-\udfff]", key):
            self._refuse(key, "its name is not valid Unicode")
        if node.kind.endswith(("_with_state", "_from_type", "_from_type_v2")):
            self.notes.append(f"{key}: only its data is kept, not its class or Python attributes")
        self.tensors[key] = tensor
        return {"$tensor": key}

    def _object(self, node: Node, pairs: plain.Pairs, path: Path) -> object:
        before = len(self.tensors)
        self.is_flat &= not path
        converted = self._mapping(pairs, path, node.kind)
        if node.pairs or node.kind.startswith(("dict", "collections.", "builtins.")):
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
        return None if converted is _DROPPED else converted

    def _mapping(self, pairs: plain.Pairs, path: Path, kind: str) -> object:
        result: dict[str, object] = {}
        keys = []
        for key, item in pairs:
            name = _key_text(key)
            if (masked := mask(name)) != name:
                key = name = masked
                self.masked.append(".".join((*path, name)))
            if name in result:
                self._refuse(".".join((*path, name)), "two keys collide under this name")
            if (converted := self._visit(item, (*path, name))) is not _DROPPED:
                result[name] = converted
                keys.append(_key_value(key))
        self._note_type(path, None if kind in ("dict", "collections.OrderedDict") else kind)
        if keys != list(result):
            self.types.append({"path": path, "keys": keys})
        return result

    def _module_entries(self, node: Node, path: Path) -> plain.Pairs:
        """What an `nn.Module`'s `state_dict()` would hold."""
        fields = plain.attributes(node)
        if ".quantized." in node.kind:
            raise NoEquivalent("a quantized module; export it to ONNX, or save the float model")
        transient = plain.as_sequence(fields.get("_non_persistent_buffers_set")) or []
        entries = [
            (name, item)
            for group in ("_parameters", "_buffers", "_modules")
            for name, item in plain.as_mapping(fields[group]) or ()
            if item is not None
        ]
        # Torch's own modules keep only their constructor's arguments in plain attributes.
        is_torchs = node.kind.startswith("torch.nn.")
        left_out = [name for name, _ in entries if name in transient] + [
            name
            for name, item in fields.items()
            if not _MODULE_INTERNALS.fullmatch(name) and (not is_torchs or _is_made(item))
        ]
        if left_out:
            names = ", ".join(".".join((*path, name)) for name in left_out)
            self.notes.append(f"{names}: left out, as `state_dict()` does by default")
        if not any(note.startswith("a whole module") for note in self.notes):
            self.notes.append(
                f"a whole module ({node.kind}) became its `state_dict()`:"
                " build the model in code, then load that. State that a class adds through"
                " `get_extra_state` or hooks is not in it"
            )
        return [(name, item) for name, item in entries if name not in transient]

    def _without_secret(self, text: str, path: Path) -> str:
        self._spend(len(text))
        masked = mask(text, path[-1] if path else "", self.is_settings)
        if masked != text:
            self.masked.append(".".join(path))
        return masked

    def _note_type(self, path: Path, kind: str | None) -> None:
        if kind:
            self.types.append({"path": path, "type": kind})

    def _refuse(self, name: str, reason: str) -> None:
        self._refusals.append(f"{name or 'the whole file'}: {reason}")
        if len(self._refusals) == _MOST_REFUSALS:
            raise Refused(*self._refusals, "and perhaps more; nothing was written")

    def _spend(self, cost: int) -> None:
        self._allowance -= cost
        if self._allowance < 0:
            raise Refused("its shared references would blow up into far more than the file holds")


def drops(option: str, name: str, key: str | None) -> bool:
    """Whether a `--drop` covers a name, as spelled from the file's root or from `--key`."""
    return f"{name}.".startswith(f"{option}.") or f"{key}.{name}.".startswith(f"{option}.")


def _is_made(value: Any) -> bool:
    """Whether a value is an object, or a container of some, rather than a plain setting."""
    items = value if type(value) is tuple else (value, *getattr(value, "items", ()))
    return any(isinstance(item, Node) and (item.kind != "list") for item in items)


def _key_value(key: Any) -> object:
    if type(key) is tuple and len(key) <= 16 and not any(type(part) is tuple for part in key):
        return [plain.as_scalar(part)[0] for part in key]
    return plain.as_scalar(key)[0]


def _key_text(key: Any) -> str:
    value = _key_value(key)
    return value if isinstance(value, str) else json.dumps(value)


def _has_fields(value: Any, *names: str) -> bool:
    """Modules and training arguments are known by their fields: subclasses have any name."""
    states = value.states if isinstance(value, Node) else []
    fields = states[0].fields() if states and isinstance(states[0], Node) else {}
    return set(names) <= fields.keys()


def would_convert_to(blob: Blob, contents: Contents) -> str | None:
    """A trial for `check`, which gives up on a long pickle rather than slow a commit down."""
    if contents.problems or not contents.has_pickle:
        return None
    has_arrays = any(each.module.startswith(("torch", "numpy")) for each in contents.sightings)
    budget = Budget(Limits(), blob.size())
    budget.lower_work_limit(EXACT_OPCODE * (1_000_000 if has_arrays else 50_000))
    try:
        with ExitStack() as resources:
            plan = Plan(open_checkpoint(blob, budget, resources), budget)
    except (Refused, Unreadable):
        return None
    if isinstance(plan.tree, dict) and "pytorch-lightning_version" in plan.tree:
        return "lightning"
    return "safetensors" if plan.tensors else "json"
