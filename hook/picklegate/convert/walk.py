"""Turn a checkpoint's values into a new tree. This is the part that all conversions share.

A subclass says, in `_convert`, what one value becomes, and calls `_visit` for each value inside it.
Creating the subclass runs the whole walk, and leaves the result in `tree`.

- Each value has a path of keys, such as ("optimizer", "state", "0"). Joined with dots, it is the
  value's name in `--key`, `--drop` and messages.
- A value that cannot be converted does not end the walk. All such values are gathered, and raised
  together as `Blocked`, so that the user learns of them at once.
- Nothing is left out in silence. It is listed in `dropped`, `masked` or `notes`, and a tensor is
  left out only if the user named it or the model makes it again.
- The result is a tree, so a container that is shared is converted again at each of its places. An
  allowance that grows with the pickle's size keeps that from blowing up.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from picklegate.convert import meaning
from picklegate.convert.checkpoint import Checkpoint, Data
from picklegate.convert.meaning import Pairs, Scalar, label
from picklegate.convert.tensors import (
    MALFORMED,
    REBUILD,
    STORAGES,
    NoEquivalent,
    Recogniser,
    Tensor,
)
from picklegate.core import graph
from picklegate.core.errors import Damaged, Refused, UserError
from picklegate.core.opcodes.values import Global, Node
from picklegate.core.secrets import TOKEN_IN_TEXT
from picklegate.prose import shortened

DROPPED = object()  # what a value becomes that `--drop` names
# In a path, these lead to what is only a part of a value, and is dropped or refused with the whole.
KEY = "(key)"
ARGUMENTS = "(parts)"

_MAX_DEPTH = 100
_MOST_REFUSALS_SHOWN = 30
_MOST_KEYS_SHOWN = 20
_MOST_DROPS = 12

# The allowance, counted roughly in bytes of output.
_BASE_ALLOWANCE = 4_000_000
_ALLOWANCE_PER_BYTE = 200
_COST_OF_VALUE = 50
_COST_OF_REFUSAL = 500

_IN_MODULE = (
    "it holds tensors that `state_dict()` leaves out, so they would be lost;"
    " only if your code makes them again, name it with `--drop`"
)
_IN_ATTRIBUTES = "it keeps tensors in Python attributes, which would be lost; save them under keys"

Path = tuple[str, ...]


class Blocked(Refused):
    """Some keys stand in the way. `drops` covers them all, or is empty if nothing would be left."""

    def __init__(self, lines: Sequence[str], drops: Sequence[str]) -> None:
        super().__init__(*lines)
        self.drops = drops


class Walk:
    """One conversion of one checkpoint. `key` and `drop` are the options of those names."""

    def __init__(self, checkpoint: Checkpoint, key: str | None, drop: Sequence[str]) -> None:
        self.notes: list[str] = []
        self.masked: list[str] = []  # the names of values that held a secret
        self.dropped: list[str] = []  # the names of what `--key` and `--drop` left out
        self.dropped_values: list[Any] = []  # the same, as inert values
        self.loses_data = False  # something else was left out, as the notes say
        self.forgets_classes = False  # the output no longer says of which class an object was

        self._key = key
        self._drop = drop
        self._recogniser = Recogniser(checkpoint)
        self._allowance = _BASE_ALLOWANCE + _ALLOWANCE_PER_BYTE * checkpoint.pickle_size
        self._ancestors: set[Node] = set()  # of the value that is being converted
        self._refusals: dict[Path, str] = {}
        self._kept_data: set[Data] = set()  # of the tensors in the output
        # Values that the output has no place for, each with its refusal in case it holds a tensor.
        self._left_behind: list[tuple[Any, Path, str]] = []
        self._rebuilt: list[Any] = []  # the tensors that are left out as the model makes them again

        root = self._select(checkpoint.value, key or "")
        self.is_settings = meaning.is_training_arguments(root)
        self.tree = self._visit(root, ())
        self._refuse_lost_tensors()
        if self._refusals:
            lines = [f"{place(path)}: {reason}" for path, reason in self._refusals.items()]
            raise Blocked(shortened(lines, _MOST_REFUSALS_SHOWN), _covering(list(self._refusals)))
        # These hold the whole checkpoint, whose memory the writing needs.
        del self._recogniser, self._kept_data, self._left_behind, self._rebuilt

    def _convert(self, value: Any, path: Path) -> object:
        """What a value becomes. It may raise NoEquivalent, Damaged or any of MALFORMED."""
        raise NotImplementedError

    # Choosing what to convert

    def _select(self, value: Any, key: str) -> Any:
        """The branch that `--key` names. The branches beside it count as dropped."""
        taken = ""
        while len(taken) < len(key):
            named = {taken + name: item for name, item in branches(value).items()}
            # A key can have dots of its own, so the longest one that fits is meant.
            fitting = [name for name in named if _is_within(key, name)]
            if not fitting:
                there = ", ".join(shortened(list(named), _MOST_KEYS_SHOWN)) or "none"
                raise UserError(f"there is no key `{key}`; the keys are: {mask(there)}")
            chosen = max(fitting, key=len)
            value = named.pop(chosen)
            self.dropped += map(mask, named)
            self.dropped_values += named.values()
            taken = f"{chosen}."
        return value

    def _drop_if_named(self, value: Any, name: str) -> bool:
        """Record a value as dropped if `--drop` names it, and say whether it does."""
        if not any(drops(option, name, self._key) for option in self._drop):
            return False
        self.dropped.append(name)
        self.dropped_values.append(value)
        return True

    # Visiting values

    def _visit(self, value: Any, path: Path) -> object:
        """What a value becomes: DROPPED if the user named it, and None if it is refused."""
        name = ".".join(path)
        self._spend(_COST_OF_VALUE + len(name))
        if self._drop and path and path == _whole(path) and self._drop_if_named(value, name):
            return DROPPED
        if len(path) > _MAX_DEPTH:
            raise Refused(f"{name[:200]}: it is nested too deeply to convert")
        is_node = isinstance(value, Node)
        if is_node and value in self._ancestors:
            self._refuse(path, "it contains itself")
            return None

        if is_node:
            self._ancestors.add(value)
        try:
            return self._convert(value, path)
        except NoEquivalent as reason:
            self._refuse(path, f"it is {reason}")
        except Damaged as damage:
            self._refuse(path, str(damage))
        except MALFORMED:
            self._refuse(path, "it is not pickled as its library would do it")
        finally:
            if is_node:
                self._ancestors.remove(value)
        return None

    def _visit_items(self, items: Sequence[Any], path: Path) -> list[object]:
        """A dropped item becomes None, so that the others keep their positions."""
        converted = (self._visit(item, (*path, str(index))) for index, item in enumerate(items))
        return [None if item is DROPPED else item for item in converted]

    # Tensors, and what is left out around them

    def _tensor(self, node: Node, path: Path) -> Tensor | None:
        """The tensor that a node stands for, if it does. The caller puts it in the output."""
        tensor = self._recogniser.tensor(node)
        if tensor is None:
            return None
        self._kept_data.add(tensor.data)
        if node.kind.endswith(("_with_state", "_from_type", "_from_type_v2")):
            self._left_behind.append((node, path, _IN_ATTRIBUTES))
            self._lose(f"{place(path)}: only its data is kept, not its class or Python attributes")
        return tensor

    def _state_dict_entries(self, node: Node, path: Path) -> Pairs:
        """What a whole module's `state_dict()` holds. The notes say what it does not."""
        module = meaning.take_apart(node)
        self._rebuilt += module.rebuilt.values()
        left_out = [*module.rebuilt, *self._leave_behind(module.others, path, _IN_MODULE)]
        if left_out:
            self._lose(
                f"{names_under(path, left_out)}: left out, as `state_dict()` does by default"
            )
        is_outermost = self._is_outermost(node)
        if is_outermost and not meaning.has_state(node):
            self._lose(f"{place(path)}: {node.kind} has no weights, so build it in code")
        elif is_outermost:
            self._lose(
                f"{place(path)}: a whole module ({node.kind}) became its `state_dict()`:"
                " build the model in code, then load that. State that a class adds through"
                " `get_extra_state` or hooks is not in it"
            )
        return module.entries

    def _is_outermost(self, module: Node) -> bool:
        return not any(map(meaning.is_module, self._ancestors - {module}))

    def _leave_behind(
        self, attributes: dict[str, Any], path: Path, refusal: str = _IN_ATTRIBUTES
    ) -> list[str]:
        """Leave some attributes out, and return the names of those that the user did not drop."""
        names = []
        for name, value in attributes.items():
            if not self._drop_if_named(value, ".".join((*path, name))):
                self._left_behind.append((value, (*path, name), refusal))
                names.append(name)
        return names

    def _lose(self, note: str) -> None:
        self.loses_data = True
        self.notes.append(note)

    def _refuse_lost_tensors(self) -> None:
        """Refuse whatever was left behind with a tensor that the output has nowhere else."""
        # What may be left out needs no search, and nor does what was searched in vain: many
        # attributes can lead back to the whole model.
        settled = {
            each for each in (*self.dropped_values, *self._rebuilt) if isinstance(each, Node)
        }
        for value, path, refusal in self._left_behind:
            nodes = {
                node
                for node, _ in graph.walk(value, stop_at=settled.__contains__)
                if isinstance(node, Node) and node not in settled
            }
            if any(map(self._is_lost_storage, nodes)):
                self._refuse(path, refusal)
                self._spend(_COST_OF_VALUE * len(nodes))
            else:
                settled |= nodes

    def _is_lost_storage(self, node: Node) -> bool:
        if node.kind not in STORAGES:
            return False
        try:
            data = self._recogniser.storage(node).data
        except (Damaged, *MALFORMED):
            return False  # It is no storage after all. A legacy file keeps a class's source so.
        return data.size > 0 and data not in self._kept_data

    # Masking

    def _without_secret(self, scalar: Scalar, path: Path) -> Scalar:
        original = scalar.value
        if isinstance(original, bytes):
            masked = self._masked_text(original.decode("latin-1"), path)
            return Scalar(masked.encode("latin-1", "replace"))
        if isinstance(original, str):
            masked = self._masked_text(original, path)
            if masked != original:
                return Scalar(masked)  # It is now mere text, and no longer a date or the like.
        return scalar

    def _masked_text(self, text: str, path: Path) -> str:
        self._spend(len(text))
        key = path[-1] if path else ""
        masked = mask(text, key, in_training_arguments=self.is_settings)
        if masked != text:
            self.masked.append(place(path))
        return masked

    def _masked_key(self, key: Any, path: Path) -> Any:
        """A key of the mapping at `path`. One that holds a Hub token becomes masked text."""
        if type(key) is int:
            return key
        name = label(key)
        masked = mask(name)
        if masked == name:
            return key
        self.masked.append(".".join((*path, masked)))
        return masked

    # Refusals

    def _refuse(self, path: Path, reason: str) -> None:
        self._spend(_COST_OF_REFUSAL)
        self._refusals.setdefault(_whole(path), reason)

    def _spend(self, cost: int) -> None:
        self._allowance -= cost
        if self._allowance < 0:
            raise Refused("its shared references would blow up into far more than the file holds")


def place(path: Path) -> str:
    """A path as messages give it."""
    return ".".join(path) or "the whole file"


def _whole(path: Path) -> Path:
    return tuple(takewhile(lambda step: step not in (KEY, ARGUMENTS), path))


def names_under(path: Path, keys: Sequence[str]) -> str:
    return ", ".join(mask(".".join((*path, key))) for key in keys)


def drops(option: str, name: str, key: str | None) -> bool:
    """Whether a `--drop` covers a name. It may be spelled from the file's root or from `--key`."""
    return _is_within(name, option) or (key is not None and _is_within(f"{key}.{name}", option))


def _is_within(name: str, branch: str) -> bool:
    """`a.b` and `a.b.c` are within `a.b`, and `a.bc` is not."""
    return f"{name}.".startswith(f"{branch}.")


def branches(value: Any) -> dict[str, Any]:
    """What lies directly in a mapping or a sequence, by name."""
    try:
        value = meaning.unwrap(value)
        pairs = meaning.as_mapping(value) or enumerate(meaning.as_sequence(value) or ())
        return {label(key): item for key, item in pairs}
    except (NoEquivalent, Damaged, *MALFORMED):
        return {}


def _covering(paths: list[Path]) -> list[str]:
    """Few enough keys to type, which between them cover the paths. The paths are cut until so."""
    if () in paths:
        return []
    for depth in range(max(map(len, paths)), 0, -1):
        cut = dict.fromkeys(path[:depth] for path in paths)
        if len(cut) <= _MOST_DROPS:
            names = dict.fromkeys(map(".".join, cut))
            return [name for name in names if sum(_is_within(name, each) for each in names) == 1]
    return []


# Secrets, which must not be mistaken for a tokenizer's tokens

_CREDENTIAL_KEY = (
    r"(?i)((hub|hf|auth|access|api|bearer|refresh|github|wandb)[_.-]?token|secret|password"
    r"|(api|secret|access)[_.-]?key)$"
)
_TOKEN_KEY = r"(?i)(^|[_.-])token$"
_SPECIAL_TOKEN = r"(?s)<.*>|\[.*\]|.{1,3}"  # `<pad>`, `[CLS]`, `##`
_RANDOM_LOOKING = r"(?a)(?=.*\d)[\w.+/=-]{12,}"


def mask(text: str, key: str = "", *, in_training_arguments: bool = False) -> str:
    """Replace the whole text if the key that it lies under marks a secret, else any Hub token."""
    is_secret = bool(re.search(_CREDENTIAL_KEY, key))
    if not is_secret and re.search(_TOKEN_KEY, key) and not re.fullmatch(_SPECIAL_TOKEN, text):
        # Any other `*_token` is as likely to be a tokenizer's.
        is_secret = in_training_arguments or bool(re.fullmatch(_RANDOM_LOOKING, text))
    if text and is_secret:
        return f"<{key.upper()}>"
    return re.sub(TOKEN_IN_TEXT, "<HUB_TOKEN>", text)


# Weights, which no advice may suggest losing

# A torch storage, a member of an npz file, or what a library serialized by itself, as XGBoost does
# with its model and Transformer Engine with a layer's extra state.
_RAW_DATA = (*STORAGES, "npy", *meaning.BYTEARRAYS, "_io.BytesIO", "io.BytesIO")


def holds_weights(value: Any) -> bool:
    """Whether there is a tensor, a numeric array or raw model data anywhere inside a value."""
    # A scalar has a numeric dtype too, but is no weight.
    visits = graph.walk(value, stop_at=lambda node: node.kind == meaning.NUMPY_SCALAR)
    return any(isinstance(found, Node) and _is_weights(found) for found, _ in visits)


def _is_weights(node: Node) -> bool:
    # numpy, joblib and JAX pickle an array in several ways, and each of them holds its dtype.
    match node.kind, node.args:
        case "numpy.dtype", (str(type_code), *_):
            return re.fullmatch(r"[fiubc]\d+", type_code) is not None
        case "numpy.dtype", (Global(module="ml_dtypes"), *_):
            return True
    return node.kind in _RAW_DATA or node.kind.startswith(f"{REBUILD}tensor")
