"""What an inert value stands for, if it holds others: a mapping, a sequence or a plain object."""

from typing import Any

from picklegate.convert.read.arrays import ObjectArray, as_object_array
from picklegate.convert.read.refusals import is_estimator, no_equivalent
from picklegate.core.danger import known_danger
from picklegate.core.errors import Damaged
from picklegate.core.opcodes.dtypes import element_count
from picklegate.core.opcodes.values import Global, Node, is_kind

Pairs = list[tuple[Any, Any]]

# These can be given their content as an argument, and be filled afterwards too.
_DICT_CLASSES = ("collections.OrderedDict", "collections.Counter", "builtins.dict")
_SEQUENCE_CLASSES = (
    "builtins.frozenset",
    "builtins.list",
    "builtins.set",
    "builtins.tuple",
    "collections.deque",
    "torch.Size",
)
# These stand as the sequence of their arguments: `range(3)` as [0, 3, 1].
_BY_ARGUMENTS = ("builtins.complex", "builtins.range", "builtins.slice", "datetime.timedelta")
# The attributes of these packages' objects mean nothing without their classes.
_OPAQUE_PACKAGES = ("xgboost", "lightgbm", "sklearn", "pandas", "scipy", "numpy")
_MOST_WRAPPERS = 8  # One can wrap itself.


def attributes(node: Node) -> dict[str, Any]:
    """The attributes that an object's state gave it. Any other kind of state is refused."""
    found: dict[str, Any] = {}
    for state in node.states:
        parts = [state]
        if type(state) is tuple and len(state) == 2:  # its `__dict__`, and its slots
            parts = list(state)
        for part in parts:
            if is_kind(part, "dict", *_DICT_CLASSES):
                found |= part.fields()
            elif part is not None:
                raise no_equivalent(node)
    return found


def is_module(value: Any) -> bool:
    """Whether a value is a whole `nn.Module`."""
    return _has_attributes(value, {"_parameters", "_buffers", "_modules"})


def is_training_arguments(value: Any) -> bool:
    return _has_attributes(value, {"output_dir", "per_device_train_batch_size"})


def _has_attributes(value: Any, names: set[str]) -> bool:
    """A subclass can have any name, so some kinds of object are known by their attributes."""
    if not isinstance(value, Node) or not value.states:
        return False
    state = value.states[0]
    return isinstance(state, Node) and names <= state.fields().keys()


def is_standard_dict(node: Node) -> bool:
    """Whether a mapping's class is one of Python's own."""
    return node.kind.startswith(("dict", "collections.", "builtins."))


def is_dict(node: Node) -> bool:
    """Whether a mapping's entries are its items, rather than its attributes."""
    return bool(node.pairs) or is_standard_dict(node)


def is_plain_class(node: Node) -> bool:
    """Whether an object's class could be a mere holder of settings."""
    maker = node.maker
    if not isinstance(maker, Global) or not maker.resolved:
        return False
    is_named_as_class = maker.name.rpartition(".")[2].lstrip("_")[:1].isupper()
    is_opaque = maker.module.partition(".")[0] in _OPAQUE_PACKAGES or is_estimator(node)
    return is_named_as_class and not is_opaque and not known_danger(maker.canonical)


def unwrap(value: Any) -> Any:
    """Look through OmegaConf's nodes, and the array of no axes in which `np.save` puts a dict."""
    for _ in range(_MOST_WRAPPERS):
        if not isinstance(value, Node):
            break
        if value.kind.startswith("omegaconf."):
            fields = attributes(value)
            is_leaf = "_val" in fields
            value = fields["_val" if is_leaf else "_content"]
            continue
        array = as_object_array(value)
        if array is None or array.shape != ():
            break
        value = array.items[0]
    return value


def as_mapping(value: Any) -> Pairs | None:
    """A dict's entries, or the attributes of an object that has nothing else. Otherwise None."""
    if not isinstance(value, Node):
        return None
    if value.kind in _DICT_CLASSES and value.args:
        return [*_given_entries(value.args[0]), *value.entries()]
    if value.kind in ("dict", "collections.defaultdict", *_DICT_CLASSES):
        return list(value.entries())
    if value.args != () or value.items or not is_plain_class(value):
        return None
    if value.pairs:  # It is a subclass of dict.
        return list(value.entries())
    if value.states or value.kind.endswith("Namespace"):
        return list(attributes(value).items())
    return None


def _given_entries(argument: Node) -> Pairs:
    """What a dict's class was called with: a dict, or in Python 2 a list of pairs."""
    entries = list(argument.entries())
    for pair in argument.items:
        key, item = as_sequence(pair) or []
        entries.append((key, item))
    return entries


def as_sequence(value: Any) -> list[Any] | None:
    """The items of a list, tuple, set or the like. Otherwise None."""
    if type(value) is tuple:
        return list(value)
    if not isinstance(value, Node):
        return None
    if value.kind in ("list", "set"):
        return list(value.items)
    if value.kind in _SEQUENCE_CLASSES:
        return [*_given_items(value), *value.items]
    if value.kind in _BY_ARGUMENTS:
        return list(value.args)
    array = as_object_array(value)
    if array:
        return _rows(array)
    return None


def _given_items(node: Node) -> list[Any]:
    """What a sequence's class was called with."""
    if not node.args:
        return []
    if type(node.args[0]) is tuple:
        return list(node.args[0])
    return list(node.args[0].items)


def _rows(array: ObjectArray) -> list[Any]:
    """An array of objects as nested sequences."""
    items = array.items
    if element_count(array.shape) != len(items):
        raise Damaged("an array's shape does not match its items")
    if not items:
        return []
    for length in reversed(array.shape[1:]):
        items = [tuple(items[start : start + length]) for start in range(0, len(items), length)]
    return items
