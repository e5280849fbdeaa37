"""Rewrite a checkpoint's tree with only the types that `torch.load(weights_only=True)` builds."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any

from picklegate.convert.masking import mask
from picklegate.convert.read import values as plain
from picklegate.convert.read.checkpoint import Checkpoint
from picklegate.convert.read.tensors import COMPOUND, REBUILD, NoEquivalent, Tensor
from picklegate.convert.torch.write import Made, Name
from picklegate.convert.walk import DROPPED, Path, Walk, label
from picklegate.core.names import LOAD_FROM_BYTES
from picklegate.core.opcodes.values import Global, Node, is_kind

_ORDERED = "collections.OrderedDict"
# Calls that torch allows. They are written again, with their arguments rewritten.
_KEPT_CALLS = {
    *(REBUILD + name for name in ("parameter", "parameter_with_state", *COMPOUND)),
    *("torch.Size", "torch.device", "torch.serialization._get_layout", "builtins.complex"),
}
_KEPT_DICTS = ("dict", _ORDERED, "collections.Counter")
_SETS = ("set", "builtins.set", "builtins.frozenset")
_BYTEARRAYS = ("bytearray", "builtins.bytearray")
# With any other class goes the only record of what an object was.
_FAMILIAR = {*sys.stdlib_module_names, "numpy"}
_LONGEST_INTEGER = 255 * 8 - 1  # in bits; torch reads LONG1 alone
_LONGEST_GENERATOR_KEY = 624


Change = tuple[str, str]  # what a value was, and what it became


class Rewrite(Walk):
    def __init__(self, checkpoint: Checkpoint, key: str | None, drop: Sequence[str]) -> None:
        self.changes: dict[Change, list[Path]] = {}
        self.edits: dict[Change, str] = {}  # what code must do about it, unless that is nothing
        self.repeated: set[int] = set()  # the identities of tensors that occur more than once
        self._shared: dict[int, object] = {}  # by identity, so that tied parameters stay one
        self._generators: set[Path] = set()  # where a numpy generator's state is
        super().__init__(checkpoint, key, drop)
        if not checkpoint.is_torch:
            self._change((), "its own format", "torch's", "open it with `torch.load`")

    @property
    def needs_edits(self) -> bool:
        return self.is_partial or bool(self.edits)

    def _convert(self, value: Any, path: Path) -> object:
        if type(value) is tuple:
            return tuple(self._visit_items(value, path))
        if isinstance(value, Global):
            return self._reference(value, path)
        if not isinstance(value, Node):
            return self._single(value, path)
        # The recogniser leaves a tensor in place of its arguments.
        known = value.args if type(value.args) is Tensor else self._shared.get(id(value))
        if known is not None:
            self.repeated.add(id(known))
            return known
        if (inner := plain.unwrap(value)) is not value:
            if not value.kind.startswith("omegaconf."):
                self._change(path, "numpy.ndarray", "its one item", "leave out `.item()`")
            elif value.kind.endswith("Config"):
                self._change(path, "OmegaConf", "dict or list", "pass it to `OmegaConf.create`")
            return self._convert(inner, path)
        if (made := self._torch_value(value, path)) is not None:
            return made
        if plain.is_module(value):
            return self._state_dict(value, path)
        if value.kind.startswith("numpy.random._pickle."):
            return self._generator(value, path)
        if (pairs := plain.as_mapping(value)) is not None:
            return self._mapping(value, pairs, path)
        if (items := plain.as_sequence(value)) is not None:
            return self._sequence(value.kind, items, path)
        return self._other_object(value, path)

    def _torch_value(self, node: Node, path: Path) -> object:
        if node.kind in _KEPT_CALLS and type(node.args) is tuple and not node.states:
            args = self._visit_part(node.args, path, "(parts)")
            made = Made(node.kind, args if isinstance(args, tuple) else ())
            return self._shared.setdefault(id(node), made)
        if node.kind in ("persistent", LOAD_FROM_BYTES):
            if node.args[5:] not in ((), (None,)):
                raise NoEquivalent("a view of a storage, outside any tensor")
            return self._recogniser.storage(node)
        tensor = self._recogniser.recognise(node)
        if tensor and not tensor.is_torch:
            if not self._generators.isdisjoint((path[:-1], path[:-2])):
                self._change(path, "a numpy generator's key", "list")
                return Made("list", items=_integers(tensor))
            self._change(path, "numpy.ndarray", "tensor", "call `.numpy()` for an array")
        self._note_subclass(node, ".".join(path))
        return tensor

    def _state_dict(self, node: Node, path: Path) -> Made:
        pairs: plain.Pairs = []
        for name, item in self._module_entries(node, path):
            converted = self._visit(item, (*path, label(name)))
            if plain.is_module(item) and isinstance(converted, Made):
                pairs += [(f"{label(name)}.{key}", each) for key, each in converted.pairs]
            elif converted is not DROPPED:
                pairs.append((label(name), converted))
        return Made(_ORDERED, pairs=pairs)

    def _generator(self, node: Node, path: Path) -> object:
        """Since numpy 2, a `Generator` keeps its state in the bit generator that it is made of."""
        state = node.states[0] if node.states else node.args[0].states[0]
        edit = "assign it to a generator's `bit_generator.state`, or pass it to `set_state`"
        self._change(path, "a numpy generator", "its state", edit)
        return self._convert(state[0] if type(state) is tuple else state, path)

    def _mapping(self, node: Node, pairs: plain.Pairs, path: Path) -> Made:
        kind = node.kind if node.kind in _KEPT_DICTS else "dict"
        if node.kind.removeprefix("builtins.") != kind:
            self._change(path, node.kind, "dict", _edit_for(node, pairs, path))
        if any(key == "bit_generator" for key, _ in pairs):
            self._generators.add(path)
        entries = self._entries(pairs, path)
        extra = plain.attributes(node) if plain.is_dict(node) else {}
        if extra and kind == _ORDERED:  # a state dict's `_metadata`
            state = Made("dict", pairs=self._entries(list(extra.items()), path))
            return Made(kind, pairs=entries, state=state)
        if lost := extra.keys() - node.fields().keys() if extra else None:
            self._lose(f"{', '.join('.'.join((*path, n)) for n in sorted(lost))}: left out")
        return Made(kind, pairs=entries)

    def _entries(self, pairs: plain.Pairs, path: Path) -> plain.Pairs:
        entries, has_new_keys = [], False
        for key, item in pairs:
            name = key if type(key) is str else label(key)
            if (masked := mask(name)) != name:
                key, name, has_new_keys = masked, masked, True
                self.masked.append(".".join((*path, name)))
            if (converted := self._visit(item, (*path, name))) is not DROPPED:
                if type(key) not in (str, int):
                    key, has_new_keys = self._member(key, path), True
                entries.append((key if type(key) is str else _sized(key), converted))
        if has_new_keys and len({_identity(key) for key, _ in entries}) < len(entries):
            self._refuse(path, "two of its keys would become the same")
        return entries

    def _member(self, key: Any, path: Path) -> object:
        """A dict's key or a set's member."""
        converted = self._visit_part(key, path, "(key)")
        if not _is_hashable(converted):
            raise NoEquivalent("keyed by objects; use text or numbers as keys")
        return converted

    def _sequence(self, kind: str, items: list[Any], path: Path) -> object:
        if kind in _SETS:
            if kind.endswith("frozenset"):
                self._change(path, kind, "set")
            members = [self._member(item, path) for item in items]
            return Made("builtins.set", (Made("list", items=members),))
        converted = self._visit_items(items, path)
        if kind == "builtins.tuple":
            return tuple(converted)
        if kind.startswith(("numpy.", "joblib.")):
            self._change(path, "numpy.ndarray of objects", "list", "pass it to `np.array`")
        elif kind in ("builtins.range", "builtins.slice"):
            self._change(path, kind, "[start, stop, step]", "make it again from those")
        elif kind not in ("list", "builtins.list"):
            self._change(path, kind, "list", "make it again from the list")
        return Made("list", items=converted)

    def _visit_items(self, items: Sequence[Any], path: Path) -> list[object]:
        if items and items[0] == "MT19937":
            self._generators.add(path)
        return super()._visit_items(items, path)

    def _other_object(self, node: Node, path: Path) -> object:
        if plain.is_plain_class(node) and type(node.args) is tuple and not node.states:
            if node.items and not node.args and not node.pairs:  # a subclass of list
                return self._sequence(node.kind, list(node.items), path)
            is_enum = len(node.args) == 1 and isinstance(node.args[0], str | int | float)
            is_known = node.kind.startswith(("pathlib.", "fractions."))
            if not (is_enum or is_known or node.items or node.pairs):
                is_one = len(node.args) == 1
                became = "its content" if is_one else "tuple"
                self._change(path, node.kind, became, "make it again from that value")
                return self._convert(node.args[0] if is_one else node.args, path)
        if node.kind == "numpy.dtype" and isinstance(node.args[0], str):
            self._change(path, node.kind, "text")
            return str(node.args[0])
        return self._single(node, path)

    def _reference(self, name: Global, path: Path) -> object:
        if plain.TORCH_CONSTANT.fullmatch(name.dotted):
            return Name(name.dotted)
        if not name.resolved:
            raise NoEquivalent("a name that only its loader can work out")
        if name.owner and name.name.rpartition(".")[2].isupper():
            return self._single(name, path)
        self._change(path, "a class or function", "its name", "import it by that name")
        return self._without_secret(name.canonical, path)

    def _single(self, value: Any, path: Path) -> object:
        found, kind = plain.as_value(value)
        if kind == plain.NUMPY_SCALAR:
            self._change(path, "a numpy scalar", "text" if isinstance(found, str) else "number")
        elif kind and kind != "latin-1":
            became = "text" if isinstance(found, str) else "number"
            self._change(path, kind, became, "make it again from that value")
        if isinstance(found, str):
            return self._without_secret(found, path)
        if isinstance(found, bytes):
            self._spend(len(found))
        return Made(_BYTEARRAYS[1], (found,)) if is_kind(value, *_BYTEARRAYS) else _sized(found)

    def _change(self, path: Path, was: str, became: str, edit: str | None = None) -> None:
        self.changes.setdefault((was, became), []).append(path)
        package, dot, _ = was.partition(".")
        self.is_partial |= bool(dot) and package not in _FAMILIAR
        if edit:
            self.edits.setdefault((was, became), edit)


def _edit_for(node: Node, pairs: plain.Pairs, path: Path) -> str:
    if node.kind == "collections.defaultdict":
        return "a missing key now raises KeyError"
    names = [name for name in (*path[-1:], pairs[0][0] if pairs else "") if type(name) is str]
    holder, field = names if len(names) == 2 and all(map(_is_word, names)) else ("value", "name")
    return f'`{holder}.{field}` is now `{holder}["{field}"]`'


def _is_word(text: str) -> bool:
    return re.fullmatch(r"[A-Za-z_]\w{0,30}", text) is not None


def _sized(value: object) -> object:
    if isinstance(value, int) and value.bit_length() > _LONGEST_INTEGER:
        raise NoEquivalent("an integer too long for torch's restricted loader; store it as text")
    return value


def _is_hashable(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_hashable, value))
    return not isinstance(value, Made) or value.maker in _KEPT_CALLS


def _identity(key: object) -> object:
    return id(key) if isinstance(key, Tensor | Made) else repr(key)


def _integers(array: Tensor) -> list[int]:
    size = array.item_size
    if (
        "uint" not in array.dtype
        or array.strides != (1,)
        or array.shape[0] > _LONGEST_GENERATOR_KEY
    ):
        raise NoEquivalent("not a generator's state as numpy writes it")
    with array.data.open() as blob:
        raw = blob.read_exactly(0, array.byte_count)
    return [
        int.from_bytes(raw[start : start + size], "big" if array.swap else "little")
        for start in range(0, len(raw), size)
    ]
