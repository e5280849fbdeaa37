"""Rewrite a checkpoint's tree with only the types that `torch.load(weights_only=True)` builds.

What torch accepts is kept as it is. Anything else gets the nearest substitute that it does accept:
`Namespace(lr=np.float64(0.1))` becomes `{"lr": 0.1}`. Each change is recorded, together with
what it means for the code that reads the file.

The new tree is made of Python's own constants and tuples, and of Tensor, Storage, Name and Made.
`torch_file` says how each is written.
"""

from __future__ import annotations

import re
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from picklegate.convert import meaning
from picklegate.convert.checkpoint import Checkpoint
from picklegate.convert.meaning import has_state, label, module_settings
from picklegate.convert.strided import swapped
from picklegate.convert.tensors import COMPOUND, REBUILD, STORAGES, NoEquivalent, Storage, Tensor
from picklegate.convert.torch_file import Made, Name
from picklegate.convert.walk import ARGUMENTS, DROPPED, KEY, Path, Walk, names_under
from picklegate.core.opcodes.values import Global, Node, is_kind

_ORDERED_DICT = "collections.OrderedDict"
# Calls that torch allows. They are written again, with their arguments rewritten.
_KEPT_CALLS = {
    f"{REBUILD}parameter",
    f"{REBUILD}parameter_with_state",
    *COMPOUND,
    "builtins.complex",
    "torch.Size",
    "torch.device",
    "torch.serialization._get_layout",
}
_KEPT_DICTS = ("dict", _ORDERED_DICT, "collections.Counter")
_SETS = ("set", "builtins.set", "builtins.frozenset")
# Anyone can tell what an object of these packages was. For others, only the class said so.
_FAMILIAR_PACKAGES = {*sys.stdlib_module_names, "numpy"}
_WORD = r"[A-Za-z_]\w{0,30}"
_LONGEST_INTEGER = 255 * 8 - 1  # in bits, since torch reads LONG1 and not LONG4
_LONGEST_RANDOM_STATE = 624 * 4  # bytes, which is the Mersenne Twister's


class Change(NamedTuple):
    """How a value differs in the output. The summary prints it as "WAS became BECAME"."""

    was: str
    became: str
    edit: str | None = None  # what the code that reads the file must do about it, if anything
    unless: str | None = None  # when it matters after all, if it usually needs no edit


_USES_NUMPY = "it uses numpy's own methods there, such as `.item()`"
_FILE_FORMAT = Change("its own format", "torch's", "open it with `torch.load`")
_ARRAY = Change("a numpy array", "a tensor", "call `.numpy()` for an array")
_OBJECT_ARRAY = Change("a numpy array of objects or text", "a list", "pass it to `np.array`")
_WRAPPING_ARRAY = Change("a numpy array of one object", "that object", "leave out `.item()`")
_SPARSE_MATRIX = Change("a SciPy sparse matrix", "a dict of its parts", "make it again from those")
_OMEGACONF = Change("an OmegaConf config", "a dict or list", "pass it to `OmegaConf.create`")
_GLOBAL = Change("a class or function", "its name", "import it by that name")
_RANDOM_STATE = Change("the array in numpy's random state", "a list, which numpy also takes")
_GENERATOR = Change(
    "a numpy random generator",
    "its state",
    "assign it to a generator's `bit_generator.state`, or pass it to `set_state`",
)


class Rewrite(Walk):
    """The new tree, and how it differs from the checkpoint's."""

    def __init__(self, checkpoint: Checkpoint, key: str | None, drop: Sequence[str]) -> None:
        self.changes: dict[Change, list[Path]] = {}  # each with its places
        self._first_of_kind: dict[tuple[str, str], Change] = {}
        self._kept_calls: dict[Node, Made] = {}  # so that tied parameters stay one object
        self._models: set[Path] = set()  # where modules become state dicts
        self._random_states: set[Path] = set()
        super().__init__(checkpoint, key, drop)
        self._kept_calls.clear()  # It holds the whole checkpoint.
        if not checkpoint.is_torch:
            self._record((), _FILE_FORMAT)

    def _convert(self, value: Any, path: Path) -> object:
        if type(value) is tuple:
            return tuple(self._visit_items(value, path))
        if isinstance(value, Global):
            return self._global(value, path)
        if not isinstance(value, Node):
            return self._scalar(value, path)

        inner = meaning.unwrap(value)
        if inner is not value:
            if not value.kind.startswith("omegaconf."):
                self._record(path, _WRAPPING_ARRAY)
            elif value.kind.endswith("Config"):
                self._record(path, _OMEGACONF)
            return self._convert(inner, path)
        if value.kind in _KEPT_CALLS and type(value.args) is tuple and not value.states:
            return self._kept_call(value, path)
        if value.kind in STORAGES:
            return self._storage(value)
        tensor = self._tensor(value, path)
        if tensor:
            return tensor if tensor.is_torch else self._array(tensor, path)
        if meaning.is_module(value):
            return self._module(value, path)
        if value.kind.startswith("numpy.random._pickle."):
            return self._generator(value, path)
        pairs = meaning.as_mapping(value)
        if pairs is not None:
            return self._mapping(value, pairs, path)
        items = meaning.as_sequence(value)
        if items is not None:
            return self._sequence(value.kind, items, path)
        return self._other_object(value, path)

    def _record(self, path: Path, change: Change) -> None:
        # One example of the edit will do for all changes of a kind.
        kind = (change.was, change.became)
        first = self._first_of_kind.setdefault(kind, change)
        self.changes.setdefault(first, []).append(path)

    def _replace_class(self, path: Path, name: str, became: str, edit: str | None = None) -> None:
        """Record the change of an object whose class has a dotted name."""
        self._record(path, Change(name, became, edit))
        if "." in name and name.partition(".")[0] not in _FAMILIAR_PACKAGES:
            self.forgets_classes = True

    # torch's and numpy's values

    def _kept_call(self, node: Node, path: Path) -> Made:
        if node not in self._kept_calls:
            args = self._visit_items(node.args, (*path, ARGUMENTS))
            self._kept_calls[node] = Made(node.kind, tuple(args))
        return self._kept_calls[node]

    def _storage(self, node: Node) -> Storage:
        is_view = node.args[5:] not in ((), (None,))
        if is_view:
            raise NoEquivalent("a view of a storage, outside any tensor")
        storage = self._recogniser.storage(node)
        self._kept_data.add(storage.data)
        return storage

    def _array(self, array: Tensor, path: Path) -> object:
        # In a random state, the array lies one or two keys down.
        if self._random_states.isdisjoint([path[:-1], path[:-2]]):
            self._record(path, _ARRAY)
            return array
        if "uint" not in array.dtype or array.byte_count > _LONGEST_RANDOM_STATE:
            raise NoEquivalent("not a random state as numpy writes it")
        self._record(path, _RANDOM_STATE)
        (length,) = array.shape
        code = {4: "I", 8: "Q"}[array.item_size]
        with array.data.open() as blob:
            raw = swapped(blob.read_exactly(0, array.byte_count), array.swap)
        return Made("list", items=struct.unpack(f"<{length}{code}", raw))

    def _module(self, node: Node, path: Path) -> Made:
        if path and path[:-1] not in self._models and not has_state(node):
            # It is a setting, such as `nn.ReLU()` among a model's hyperparameters.
            self._replace_class(path, node.kind, "a dict of its settings", "build it in code")
            return Made("dict", pairs=self._entries(module_settings(node), path))
        self._models.add(path)
        pairs: meaning.Pairs = []
        for key, item in self._state_dict_entries(node, path):
            name = label(self._masked_key(key, path))
            converted = self._visit(item, (*path, name))
            if meaning.is_module(item) and isinstance(converted, Made):
                pairs += [(f"{name}.{inner}", tensor) for inner, tensor in converted.pairs]
            elif converted is not DROPPED:
                pairs.append((name, converted))
        return Made(_ORDERED_DICT, pairs=pairs)

    def _generator(self, node: Node, path: Path) -> object:
        # Since numpy 2, a `Generator` keeps its state in the bit generator that it is made of,
        # and there it is paired with the seed.
        state = (node.states or node.args[0].states)[0]
        if type(state) is tuple:
            state = state[0]
        self._record(path, _GENERATOR)
        return self._convert(state, path)

    # Containers

    def _mapping(self, node: Node, pairs: meaning.Pairs, path: Path) -> Made:
        kind = "dict"
        if node.kind in _KEPT_DICTS:
            kind = node.kind
        elif meaning.sparse_format(node):
            self._record(path, _SPARSE_MATRIX)
        elif node.kind != "builtins.dict":
            self._replace_class(path, node.kind, "a dict", _edit_for_dict(node, pairs, path))
        if any(key == "bit_generator" for key, _ in pairs):
            self._random_states.add(path)
        made = Made(kind, pairs=self._entries(pairs, path))

        # Any other object's attributes are those entries.
        attributes = meaning.attributes(node) if meaning.is_dict(node) else {}
        if not attributes:
            return made
        if kind == _ORDERED_DICT:  # torch restores these, for the `_metadata` of a state dict.
            state = Made("dict", pairs=self._entries(list(attributes.items()), path))
            return made._replace(state=state)
        # An attribute that mirrors an item, as in an `AttrDict`, is no loss.
        own = {name: attributes[name] for name in sorted(attributes.keys() - node.fields().keys())}
        left_out = self._leave_behind(own, path)
        if left_out:
            self._lose(f"{names_under(path, left_out)}: left out")
        return made

    def _entries(self, pairs: meaning.Pairs, path: Path) -> meaning.Pairs:
        entries = []
        has_new_keys = False
        for original, item in pairs:
            key = self._masked_key(original, path)
            converted = self._visit(item, (*path, label(key)))
            if converted is DROPPED:
                continue
            if type(key) not in (str, int):
                key = self._hashable(key, path)
            _require_short(key)
            has_new_keys |= key is not original
            entries.append((key, converted))
        # A tensor is equal only to itself.
        keys = (id(key) if isinstance(key, Tensor | Made) else repr(key) for key, _ in entries)
        if has_new_keys and len(set(keys)) < len(entries):
            self._refuse(path, "two of its keys would become the same")
        return entries

    def _hashable(self, key: Any, path: Path) -> object:
        """What a dict's key or a set's member becomes."""
        converted = self._visit(key, (*path, KEY))
        if not _is_hashable(converted):
            raise NoEquivalent("keyed by objects; use text or numbers as keys")
        return converted

    def _sequence(self, kind: str, items: list[Any], path: Path) -> object:
        if kind in _SETS:
            if kind == "builtins.frozenset":
                self._replace_class(path, kind, "a set")
            members = [self._hashable(item, path) for item in items]
            return Made("builtins.set", args=(Made("list", items=members),))

        converted = self._visit_items(items, path)
        if kind == "builtins.tuple":
            return tuple(converted)
        if kind.startswith(("numpy.", "joblib.", "npy")):
            self._record(path, _OBJECT_ARRAY)
        elif kind in ("builtins.range", "builtins.slice"):
            self._replace_class(path, kind, "[start, stop, step]", "make it again from those")
        elif kind not in ("list", "builtins.list"):
            self._replace_class(path, kind, "a list", "make it again from the list")
        return Made("list", items=converted)

    def _visit_items(self, items: Sequence[Any], path: Path) -> list[object]:
        if items and items[0] == "MT19937":  # as `np.random.get_state()` begins
            self._random_states.add(path)
        return super()._visit_items(items, path)

    # Everything else

    def _other_object(self, node: Node, path: Path) -> object:
        if node.kind == "numpy.dtype" and isinstance(node.args[0], str):
            self._replace_class(path, node.kind, "text")
            return str(node.args[0])
        is_only_a_call = not node.states and not node.pairs and type(node.args) is tuple
        if not is_only_a_call or not meaning.is_plain_class(node):
            return self._scalar(node, path)

        if node.items and not node.args:  # It is a subclass of list.
            return self._sequence(node.kind, list(node.items), path)
        has_text_form = node.kind.startswith(("pathlib.", "fractions."))
        if node.items or has_text_form or meaning.is_call_on_value(node):
            return self._scalar(node, path)
        # It is no more than its constructor's arguments, as a named tuple is.
        if len(node.args) == 1:
            self._replace_class(path, node.kind, "its content", "make it again from that value")
            return self._convert(node.args[0], path)
        self._replace_class(path, node.kind, "a tuple", "make it again from those values")
        return self._convert(node.args, path)

    def _global(self, name: Global, path: Path) -> object:
        if re.fullmatch(meaning.TORCH_CONSTANT, name.dotted):
            return Name(name.dotted)
        if not name.resolved:
            raise NoEquivalent("a name that only its loader can work out")
        if meaning.is_enum_member(name):
            return self._scalar(name, path)
        self._record(path, _GLOBAL)
        return self._masked_text(name.canonical, path)

    def _scalar(self, value: Any, path: Path) -> object:
        scalar = meaning.as_scalar(value)
        if scalar.kind and scalar.kind != meaning.LATIN1:
            became = "text" if isinstance(scalar.value, str) else "a number"
            if scalar.kind == meaning.NUMPY_SCALAR:
                self._record(path, Change("a numpy scalar", became, unless=_USES_NUMPY))
            else:
                self._replace_class(path, scalar.kind, became, "make it again from that value")
        converted = self._without_secret(scalar, path).value
        _require_short(converted)
        if is_kind(value, *meaning.BYTEARRAYS):
            return Made("builtins.bytearray", args=(converted,))
        return converted


def _edit_for_dict(node: Node, pairs: meaning.Pairs, path: Path) -> str:
    """How code must change for an object that became a dict, in the file's own words if it can."""
    if node.kind == "collections.defaultdict":
        return "a missing key now raises KeyError"
    if path and pairs:
        holder, field = path[-1], label(pairs[0][0])
        if re.fullmatch(_WORD, holder) and re.fullmatch(_WORD, field):
            return f'`{holder}.{field}` is now `{holder}["{field}"]`'
    return '`value.name` is now `value["name"]`'


def _require_short(value: object) -> None:
    if isinstance(value, int) and value.bit_length() > _LONGEST_INTEGER:
        raise NoEquivalent("an integer too long for `weights_only=True`; store it as text")


def _is_hashable(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_hashable, value))
    return not isinstance(value, Made) or value.maker in _KEPT_CALLS
