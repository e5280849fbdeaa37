"""BUILD, APPEND and SETITEM: the opcodes that change a value which is already on the stack.

Contract: `append`, `set_items` and `give_state` record the use on the global that made the value,
and note what no ordinary pickle does. The last two return what stands for the value from then on.

The loader finds `__setstate__`, `append` and `extend` on the object itself. An attribute of such a
name, a *hook*, is therefore called. Some dict subclasses show their items as attributes, so an
item can be a hook too. Ordinary pickles never set this trap off: they append, then set items, then
give state once, all to an object that they have just made.

That order lets the reader do without a Node for each object. All the objects that one global makes
share three stand-ins, one for each stage:

    NEWOBJ pkg.Net       "fresh": anything may be done to it
    SETITEM "extend"     "hooked": it has an item that could pass for a method
    BUILD, or a fetch    "finished": the reader no longer knows what it holds

Invariant: a finished object is never changed unseen. Changing one raises NotKept, and the second
reading has a Node for every object.
"""

from collections.abc import Callable, Iterator
from typing import Any

from picklegate.core.budget import EXACT_OPCODE
from picklegate.core.errors import Damaged
from picklegate.core.names import PARTIALS, is_dunder
from picklegate.core.opcodes.record import Record
from picklegate.core.opcodes.values import (
    COMPUTED,
    DROPPED,
    DTYPE,
    ENCODE,
    CountedList,
    Global,
    Node,
    NotKept,
    Span,
    could_be_a_pickle,
    is_array,
    is_kind,
    is_object,
    is_wrapper,
    require_details,
    require_kept,
)
from picklegate.core.policy import catalog
from picklegate.core.records import Use

# Setting one of these makes an object share another's attributes, or changes what it is.
_IDENTITY_ATTRIBUTES = ("__dict__", "__class__")
_HOOKS = ("__setstate__", "append", "extend", "add", *_IDENTITY_ATTRIBUTES)
# Setting one of these on a tensor writes into its memory, which it may share with other values.
TENSOR_WRITERS = ("real", "imag")
_MOST_ITEMS_OF_STATE = 16  # the quick loop leaves a longer tuple of state to the machine

_NOT_SPELLED_OUT = "it gives an object attributes whose names are not spelled out"
_REPLACES_MACHINERY = "it replaces an object's class or one of its special methods"
_DECOY_IS_USED = "it gives an object a method of its own choosing, and hands that to a library"


def append(record: Record, target: Any, items: list[Any]) -> None:
    if type(target) is CountedList:
        target.length += len(items)
    if not _may_change(record, target, "appended"):
        return
    _check_hooks(record, target, is_append=True)
    if target.stage is None:
        target.items = _joined(target.items, items)
        if target.kind in ("set", "builtins.set"):
            _note_keys(record, items)


def set_items(record: Record, target: Any, pairs: list[Any]) -> Any:
    if len(pairs) % 2:
        raise Damaged("a dict has a key without a value")
    if type(target) is CountedList:
        raise NotKept  # assigning to a slice changes its length
    if not _may_change(record, target, "given-items"):
        return target
    if target.stage is None:
        target.pairs = _joined(target.pairs, pairs)
        _note_keys(record, pairs[::2])
    elif _has_hook(pairs):
        return target.maker.stand_ins["hooked"]
    return target


def give_state(record: Record, target: Any, state: Any) -> Any:
    if not _may_change(record, target, "given-state"):
        return target
    _check_hooks(record, target, is_append=False)
    if target.stage is None:
        target.states = _joined(target.states, [state])
    if type(target.maker) is Global:
        _check_state(record, target, target.maker, state)
    return finished(target)


def finished(value: Any) -> Any:
    """What stands for a value once the reader no longer follows its changes."""
    if type(value) is Node and value.stage is not None:
        assert isinstance(value.maker, Global)
        return value.maker.stand_ins["finished"]
    return value


def _may_change(record: Record, target: Any, use: Use) -> bool:
    """Record a change. Returns whether the target is a Node that has more to be checked."""
    require_kept(target)
    if type(target) is Global:
        target.uses.add("irregular")
        record.note_oddity(f"it changes {target.dotted} itself, for the whole program")
        return False
    if type(target) is not Node or target is COMPUTED:
        return False  # plain data, or the result of a call that has been refused already
    if target.maker == "persistent":
        record.note_oddity("it changes what the loader gave for a persistent id")
        return False
    if target.stage == "finished":
        raise NotKept

    if target.is_frozen:
        record.note_oddity("it changes a dict that an object already relies on")
    if type(target.maker) is Global:
        target.maker.uses.add(use)
    return True


def _joined(earlier: Any, more: list[Any]) -> Any:
    """Most Nodes are filled once, and can then keep the very list that they were given."""
    if not earlier:
        return more
    earlier += more
    return earlier


def _note_keys(record: Record, keys: list[Any]) -> None:
    """Keys are hashed and compared, which runs their classes' code."""
    if record.keeps_values:
        record.looked_into += [key for key in keys if type(key) in (Node, tuple)]


def _check_hooks(record: Record, target: Node, *, is_append: bool) -> None:
    """Check that the loader cannot find a hook in what an object has been given so far."""
    if type(target.maker) is not Global or target.stage == "fresh":
        return
    earlier_parts = parts_of(target.states)
    key_count = sum(len(part.pairs) for part in [target, *earlier_parts] if type(part) is Node)
    record.budget.spend_work(EXACT_OPCODE * len(earlier_parts) + key_count)

    has_hooked_items = target.stage == "hooked" or _has_hook(target.pairs)
    was_made_with_items = bool(target.args) and is_kind(target.args[-1], "dict")
    # Only a class that shows its items as attributes minds, and its marks say so.
    if has_hooked_items or was_made_with_items:
        target.maker.uses.add("hooked")

    # State twice is not odd in itself. If a child's constructor takes a list of siblings that
    # holds the child, pickle gives it state inside that list, and again afterwards.
    has_hooked_state = any(map(_could_hold_hook, earlier_parts))
    if has_hooked_state or (has_hooked_items and is_append):
        record.note_oddity("it gives an object a method, and has that called")


def parts_of(states: Any) -> list[Any]:
    """Each state, or its items if it is a tuple."""
    parts: list[Any] = []
    for state in states:
        if type(state) is tuple:
            parts += state
        else:
            parts.append(state)
    return parts


def _could_hold_hook(part: Any) -> bool:
    if part is None:
        return False
    return not is_kind(part, "dict") or _has_hook(part.pairs)


def _has_hook(pairs: list[Any]) -> bool:
    """Whether a key is a hook's name, or could turn out to be one."""
    return any(key in _HOOKS or not isinstance(key, str | int) for key in pairs[::2])


def _check_state(record: Record, target: Node, maker: Global, state: Any) -> None:
    """The checks on state that the defaults' promise needs."""
    marks = maker.default_marks
    if marks is None:
        record.note_handed(parts_of([state]))
        return

    if maker.canonical == DTYPE:
        from picklegate.core.opcodes import dtypes

        dtypes.check_state(record, target)
    # A wrapper's `subclass` is a class, but nothing calls a method of that name.
    if marks.attributes and not is_joblibs_own(target):
        check_attributes(record, target, state)
    if maker.makes_arrays:
        _check_array(record, target, maker, state)
    elif marks.state:
        record.note_looked_into(state)


def _check_array(record: Record, array: Node, maker: Global, state: Any) -> None:
    """An array's state is a version, a shape, a dtype, an order and the elements.

    A masked array adds a mask and a fill value, and early numpy left out the version.
    """
    from picklegate.core.opcodes import dtypes

    require_kept(state)
    if type(state) is tuple and len(state) == 4:
        state = (0, *state)
    shape = dtype = elements = None
    if type(state) is tuple and len(state) in (5, 7):
        _, shape, dtype, _, elements = state[:5]

    # Another library's subclass may lay its state out as it likes. Most add to the end of numpy's.
    if type(state) is tuple and len(state) > 5 and _makes_other_classes(maker):
        record.note_handed(state[5:])
    is_for_numpy = is_kind(dtype, DTYPE) or not _makes_other_classes(maker)
    if is_for_numpy and not _is_raw_data(elements):
        require_kept(shape)
        # numpy takes as many objects as the shape says, even from beyond the end of the list.
        if not dtypes.is_shape(shape) or dtypes.element_count(shape) != _length_of(elements):
            record.note_oddity("an array is not given as many objects as its shape says")

    if not record.keeps_values:
        return
    element = dtypes.evaluate(dtype)
    if element is None or (element.code == "V" and element.has_objects):
        _check_records(record, array, state)
    elif element.code == "O" and is_kind(elements, "list"):
        state = (*state[:4], *state[5:])  # numpy only stores the elements
    record.note_looked_into(state)


def _makes_other_classes(maker: Global) -> bool:
    return any(name and not catalog.default_marks(name) for _, name in maker.handed)


def _is_raw_data(elements: Any) -> bool:
    """numpy checks the length of these itself, and never takes them for objects."""
    return isinstance(elements, bytes | str | Span) or is_kind(elements, ENCODE, "builtins.bytes")


def _length_of(elements: Any) -> int | None:
    """None unless they are a list that has only been appended to."""
    require_details(elements)
    if type(elements) is CountedList:
        return elements.length
    if is_kind(elements, "list") and not elements.pairs:
        return len(elements.items)
    return None


def is_joblibs_own(value: Any) -> bool:
    """Whether a value is an array's wrapper, made and given state exactly as joblib does."""
    if not is_wrapper(value):
        return False
    from picklegate.core.opcodes import joblib

    return joblib.own_state(value) is not None


# Decoys: the rule that keeps a file from choosing what the default presets' code calls
#
# Library code calls methods on the values that it is handed, as in `data.to(device)`. Python
# looks a method up on the object before it looks at the class. So a file that sets the attribute
# `to` on `data` decides what runs there. Likewise, numpy reads any address that it finds in an
# attribute called `__array_interface__`.
#
# An object is a *decoy* if the file gives it such an attribute: a default global that can be
# called, or anything under a double-underscore name. Ordinary files hold decoys too, as in
# `SimpleNamespace(dtype=np.float32)`, but they only store them. numpy's records show their fields
# as attributes, so an array whose fields hold such values is a decoy too.
#
# Invariant: no decoy can be reached from a value that default code looks into. Those values are
# the arguments of its calls, the state that it reads, persistent ids, and the keys it compares.
#
#     GLOBAL types SimpleNamespace; EMPTY_TUPLE; REDUCE
#     EMPTY_DICT; "to"; GLOBAL numpy object_; SETITEM; BUILD      a decoy; alone, it passes
#     ... TUPLE; REDUCE of _rebuild_device_tensor_from_cpu_tensor  handed to torch: irregular
#
# Reachability needs every container's contents. Most files hold no decoy and never pay for that.
# The first decoy raises NotKept, and the second reading keeps everything.


def check_attributes(record: Record, target: Node, state: Any, is_tensor: bool = False) -> None:
    """Check the state that becomes an object's attributes: a dict, or a pair of dicts.

    The loader copies the first dict into the object's `__dict__`, and calls `setattr` for the
    second, which holds the values of `__slots__`. torch calls `setattr` for both.
    """
    is_pair = type(state) is tuple and len(state) == 2
    for position, part in enumerate(state if is_pair else [state]):
        require_kept(part)
        if part is DROPPED:
            raise NotKept
        if is_kind(part, "dict"):
            record.budget.spend_work(len(part.pairs))
            if is_tensor or position == 1:
                _check_setters(record, part, is_tensor=is_tensor)
            _check_for_decoy(record, target, part)
        elif is_object(part):
            record.note_oddity(_NOT_SPELLED_OUT)


def _check_setters(record: Record, attributes: Node, *, is_tensor: bool) -> None:
    """For some names, `setattr` does more than store a value."""
    for name in attributes.pairs[::2]:
        require_kept(name)
        if not isinstance(name, str | Span):
            record.note_oddity(_NOT_SPELLED_OUT)
        elif name in _IDENTITY_ATTRIBUTES:
            record.note_oddity(_REPLACES_MACHINERY)
        elif is_tensor and name in TENSOR_WRITERS:
            record.note_oddity("it writes into a tensor that has already been built")


def _check_for_decoy(record: Record, target: Node, attributes: Node) -> None:
    for name, value in attributes.entries():
        if type(name) is str and name[:2] != "__" and type(value) not in (Global, Node):
            continue  # as nearly all are
        require_kept(name)
        # A name that is computed, as numpy's strings are, could turn out to be any.
        is_special = not isinstance(name, str) or is_dunder(name)
        is_callable = is_default_callable(value)
        if is_special and is_callable:
            record.note_oddity(_REPLACES_MACHINERY)
        if is_special or is_callable:
            record.note_decoy(target)


def _check_records(record: Record, array: Node, state: Any) -> None:
    """Check the state of an array that could have any of the object fields met so far."""
    if not record.object_fields:
        return
    record.budget.spend_work(len(record.object_fields))
    has_special_field = any(map(is_dunder, record.object_fields))
    contents = _reachable(record, state, stop_at=lambda node: node.kind == DTYPE)
    if has_special_field or any(map(_could_be_a_method, contents)):
        record.note_decoy(array)


def check_decoys(record: Record) -> None:
    """Call this when a pickle breaks off, or when nothing more can be done with its values.

    Nodes only ever gain contents, so a decoy that could be reached at any moment can still be.
    """
    if not record.decoys:
        return
    for value in _reachable(record, tuple(record.looked_into), stop_at=_is_from_a_library):
        if type(value) is Node and value in record.decoys:
            record.note_oddity(_DECOY_IS_USED, record.decoys[value])
            return


def _reachable(record: Record, root: Any, stop_at: Callable[[Node], bool]) -> Iterator[Any]:
    from picklegate.core.graph import walk

    for value, _ in walk(root, stop_at):
        size = 1
        if type(value) is tuple:
            size = len(value)
        elif type(value) is Node:
            size = len(value.items) + len(value.pairs)
        record.budget.spend_work(EXACT_OPCODE + size)
        yield value


def is_default_callable(value: Any) -> bool:
    """Whether a value can be called, and passes with no preset but the defaults."""
    if type(value) is Node:
        return value.kind in PARTIALS and is_default_callable(value.args[0])
    if type(value) is not Global:
        return False
    if value.default_marks:
        return value.default_marks.kind not in ("dtype", "constant")
    return value.owner is not None and value.owner.default_marks is not None


def _could_be_a_method(element: Any) -> bool:
    # A class that was only passed to a call, as `ndarray` is for an inner array, is no element.
    if type(element) is Global and not element.is_stored:
        return False
    return is_default_callable(element)


def _is_from_a_library(node: Node) -> bool:
    """Whether an object needs another preset or an entry, which then vouches for what it holds."""
    if type(node.maker) is not Global or node.kind in PARTIALS:
        return False
    return node.maker.default_marks is None


# What the machine and the quick loop ask before they make a change


def is_decided_by_target(stand_in: Node, state: Any) -> bool:
    """Whether this state records nothing new, if the stand-in has been given state before."""
    maker = stand_in.maker
    assert isinstance(maker, Global)
    if maker.makes_arrays:
        return type(state) is tuple and len(state) == 5 and _is_raw_data(state[4])
    if maker.default_marks:
        return not maker.takes_attributes
    if type(state) is tuple:
        return len(state) <= _MOST_ITEMS_OF_STATE and not any(map(could_be_a_pickle, state))
    return state is DROPPED or not could_be_a_pickle(state)


def wants_next_dict(stack: list[Any], marked: list[list[Any]]) -> bool:
    """Whether the dict that is about to be pushed will probably have to be looked into.

    A wrong guess costs time and never changes a verdict: a dict that is missed raises NotKept.
    """
    if stack and type(stack[-1]) is Node:
        below = stack[-1]
        takes_attributes = type(below.maker) is Global and below.maker.takes_attributes
        return takes_attributes and below.stage != "finished"
    # A dtype's fields and a partial's keywords lie in a tuple of state, which starts with a MARK.
    if marked and marked[-1] and type(marked[-1][-1]) is Node:
        below = marked[-1][-1]
        return below.stage is None and not below.states and type(below.maker) is Global
    return False


def wants_next_list(stack: list[Any], marked: list[list[Any]]) -> bool:
    """Likewise, whether the list that is about to be pushed holds an array's elements."""
    return len(stack) == 4 and bool(marked and marked[-1]) and is_array(marked[-1][-1])
