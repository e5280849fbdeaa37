"""Walk a checkpoint's tree, with what all conversions share: `--key`, `--drop`, and refusals."""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Sequence
from typing import Any

from picklegate.convert.masking import mask
from picklegate.convert.read import values as plain
from picklegate.convert.read.checkpoint import Checkpoint
from picklegate.convert.read.tensors import NoEquivalent, Tensors
from picklegate.core.errors import Damaged, Refused, UserError
from picklegate.core.opcodes.values import Global, Node

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError, struct.error)
DROPPED = object()

_MODULE_INTERNALS = re.compile(
    r"training|_parameters|_buffers|_modules|_non_persistent_buffers_set|_\w*hooks?(_\w+)?"
    r"|_(flat|all)_weight\w+"
)
_MAX_DEPTH = 100
_MOST_SHOWN = 30
_MOST_DROPS = 12

Path = tuple[str, ...]


class Blocked(Refused):
    """Some keys stand in the way. `drops` covers them all, or is empty if nothing would be left."""

    def __init__(self, lines: Sequence[str], drops: Sequence[str]) -> None:
        super().__init__(*lines)
        self.drops = drops


class Walk:
    """A subclass says, in `_convert`, what each value becomes."""

    def __init__(self, checkpoint: Checkpoint, key: str | None, drop: Sequence[str]) -> None:
        self.notes: list[str] = []
        self.masked: list[str] = []
        self.dropped: list[str] = []
        self.is_partial = False  # classes or attributes are left behind
        self._recogniser = Tensors(checkpoint)
        self._key, self._drop = key, drop
        self._refused: dict[Path, str] = {}
        self._open: set[int] = set()
        # Shared references can make a small pickle stand for an enormous tree.
        self._allowance = 4_000_000 + 200 * checkpoint.pickle_size

        root = self._select(checkpoint.value, key) if key else checkpoint.value
        self.is_settings = plain.is_training_arguments(root)
        self.tree = self._visit(root, ())
        del self._recogniser  # it holds the whole checkpoint
        if self._refused:
            lines = [
                f"{'.'.join(at) or 'the whole file'}: {why}" for at, why in self._refused.items()
            ]
            if len(lines) > _MOST_SHOWN:
                lines[_MOST_SHOWN:] = [f"and {len(lines) - _MOST_SHOWN:,} more"]
            raise Blocked(lines, _covering(list(self._refused)))

    def _convert(self, value: Any, path: Path) -> object:
        raise NotImplementedError

    def _select(self, value: Any, key: str) -> Any:
        rest, taken = key, ""
        while rest:
            try:
                value = plain.unwrap(value)
                pairs = plain.as_mapping(value) if isinstance(value, Node) else None
                items = pairs or enumerate(plain.as_sequence(value) or ())
                branches = {label(name): item for name, item in items}
            except (NoEquivalent, *MALFORMED):
                branches = {}
            name = max(
                (n for n in branches if f"{rest}.".startswith(f"{n}.")), key=len, default=None
            )
            if name is None:
                there = ", ".join(taken + each for each in list(branches)[:20]) or "none"
                raise UserError(f"there is no key `{key}`; the keys are: {mask(there)}")
            self.dropped += [mask(taken + other) for other in branches if other != name]
            value, rest, taken = branches[name], rest[len(name) + 1 :], f"{taken}{name}."
        return value

    def _visit(self, value: Any, path: Path) -> object:
        name = ".".join(path)
        self._spend(50 + len(name))
        if path and any(drops(each, name, self._key) for each in self._drop):
            self.dropped.append(name)
            return DROPPED
        if len(path) > _MAX_DEPTH:
            raise Refused(f"{name[:200]}: it is nested too deeply to convert")
        if id(value) in self._open:
            self._refuse(path, "it contains itself")
            return None
        if isinstance(value, Node):
            self._open.add(id(value))
        try:
            return self._convert(value, path)
        except NoEquivalent as reason:
            self._refuse(path, f"it is {reason}")
        except Damaged as damage:
            self._refuse(path, str(damage))
        except MALFORMED:
            self._refuse(path, "it is not pickled as its library would do it")
        finally:
            self._open.discard(id(value))
        return None

    def _visit_items(self, items: Sequence[Any], path: Path) -> list[object]:
        converted = (self._visit(item, (*path, str(n))) for n, item in enumerate(items))
        return [None if item is DROPPED else item for item in converted]

    def _visit_part(self, value: Any, path: Path, name: str) -> object:
        """Something that cannot be dropped from the value at `path`, so it is refused with it."""
        known, drop, self._drop = len(self._refused), self._drop, ()
        converted = self._visit(value, (*path, name))
        self._drop = drop
        reasons = [self._refused.popitem()[1] for _ in range(len(self._refused) - known)]
        if reasons:
            self._refuse(path, reasons[-1])
        return converted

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
            self._lose(f"{names}: left out, as `state_dict()` does by default")
        if not any(note.startswith("a whole module") for note in self.notes):
            self._lose(
                f"a whole module ({node.kind}) became its `state_dict()`:"
                " build the model in code, then load that. State that a class adds through"
                " `get_extra_state` or hooks is not in it"
            )
        return [(name, item) for name, item in entries if name not in transient]

    def _note_subclass(self, node: Node, name: str) -> None:
        if node.kind.endswith(("_with_state", "_from_type", "_from_type_v2")):
            self._lose(f"{name}: only its data is kept, not its class or Python attributes")

    def _lose(self, note: str) -> None:
        self.is_partial = True
        self.notes.append(note)

    def _without_secret(self, text: str, path: Path) -> str:
        self._spend(len(text))
        masked = mask(text, path[-1] if path else "", self.is_settings)
        if masked != text:
            self.masked.append(".".join(path))
        return masked

    def _refuse(self, path: Path, reason: str) -> None:
        self._spend(500)
        self._refused.setdefault(path, reason)

    def _spend(self, cost: int) -> None:
        self._allowance -= cost
        if self._allowance < 0:
            raise Refused("its shared references would blow up into far more than the file holds")


def drops(option: str, name: str, key: str | None) -> bool:
    """Whether a `--drop` covers a name, as spelled from the file's root or from `--key`."""
    return f"{name}.".startswith(f"{option}.") or f"{key}.{name}.".startswith(f"{option}.")


def key_value(key: Any) -> object:
    if type(key) is tuple and len(key) <= 16 and not any(type(part) is tuple for part in key):
        return [plain.as_scalar(part)[0] for part in key]
    return plain.as_scalar(key)[0]


def key_text(key: Any) -> str:
    value = key_value(key)
    return value if isinstance(value, str) else json.dumps(value)


def label(key: Any) -> str:
    """What messages and options call a key, even one that JSON cannot hold."""
    try:
        return key_text(key)
    except NoEquivalent:
        return key.dotted if isinstance(key, Global) else "?"


def _covering(paths: list[Path]) -> list[str]:
    """Few enough keys to type, which between them cover the paths."""
    for depth in range(max(map(len, paths)), 0, -1) if all(paths) else ():
        cut = dict.fromkeys(path[:depth] for path in paths)
        if len(cut) <= _MOST_DROPS:
            return [".".join(p) for p in cut if not any(p[:n] in cut for n in range(len(p)))]
    return []


def _is_made(value: Any) -> bool:
    """Whether a value is an object, or a container of some, rather than a plain setting."""
    items = value if type(value) is tuple else (value, *getattr(value, "items", ()))
    return any(isinstance(item, Node) and (item.kind != "list") for item in items)
