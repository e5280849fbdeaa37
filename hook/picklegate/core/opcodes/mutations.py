"""BUILD, APPEND and SETITEM: the opcodes that change a value which is already on the stack.

Contract: each method records the use on the global that made the value, notes what no ordinary
pickle does, and returns what stands for the value from then on.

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

from typing import Any

from picklegate.core.budget import EXACT_OPCODE, Budget
from picklegate.core.names import PARTIALS
from picklegate.core.opcodes import dtypes, joblib
from picklegate.core.opcodes.attributes import Attributes
from picklegate.core.opcodes.calls import Calls
from picklegate.core.opcodes.record import Record
from picklegate.core.opcodes.values import (
    COMPUTED,
    Global,
    Node,
    NotKept,
    Stage,
    is_array,
    is_kind,
    require_kept,
)
from picklegate.core.sightings import Use

# The last two are no methods, but setting one replaces all the other attributes.
_HOOKS = ("__setstate__", "append", "extend", "add", "__dict__", "__class__")
_HOOK_IS_CALLED = "it gives an object a method, and has that called"


class Mutations:
    def __init__(
        self, record: Record, calls: Calls, attributes: Attributes, budget: Budget
    ) -> None:
        self._record = record
        self._calls = calls
        self._attributes = attributes
        self._budget = budget

    def append(self, target: Any, items: list[Any], offset: int) -> Any:
        if not self._may_change(target, "appended", offset):
            return target
        if type(target.maker) is Global:
            self._check_hooks(target, offset, is_append=True)
        if target.stage is None:
            target.items = _joined(target.items, items)
            if target.kind in ("set", "builtins.set"):
                self._note_keys(items)
        return target

    def set_items(self, target: Any, pairs: list[Any], offset: int) -> Any:
        if not self._may_change(target, "given-items", offset):
            return target
        if target.stage is None:
            target.pairs = _joined(target.pairs, pairs)
            self._note_keys(pairs[::2])
            return target
        if _has_hook(pairs):
            return _at_stage(target, "hooked")
        return target

    def give_state(self, target: Any, state: Any, offset: int) -> Any:
        if not self._may_change(target, "given-state", offset):
            return target
        if type(target.maker) is Global:
            self._check_hooks(target, offset, is_append=False)
        if target.stage is None:
            target.states = _joined(target.states, [state])
        if type(target.maker) is Global:
            self._check_state(target, target.maker, state, offset)
        return finished(target)

    def _may_change(self, target: Any, use: Use, offset: int) -> bool:
        """Record a change. Returns whether the target is a Node that has more to be checked."""
        require_kept(target)
        if type(target) is Global:
            target.uses.add("irregular")
            oddity = f"it changes {target.dotted} itself, for the whole program"
            self._record.note_oddity(oddity, offset)
            return False
        if type(target) is not Node or target is COMPUTED:
            return False  # plain data, or the result of a call that has been refused already
        if target.maker == "persistent":
            self._record.note_oddity("it changes what the loader gave for a persistent id", offset)
            return False
        if target.stage == "finished":
            raise NotKept

        if target.is_frozen:
            self._record.note_oddity("it changes a dict that an object already relies on", offset)
        if type(target.maker) is Global:
            target.maker.uses.add(use)
        return True

    def _check_hooks(self, target: Node, offset: int, *, is_append: bool) -> None:
        """Check that the loader cannot find a hook in what the object has been given so far."""
        if target.stage == "fresh":
            return
        assert isinstance(target.maker, Global)
        earlier_parts = _parts_of(target.states)
        key_count = sum(len(part.pairs) for part in [target, *earlier_parts] if type(part) is Node)
        self._budget.spend_work(EXACT_OPCODE * len(earlier_parts) + key_count)

        has_hooked_items = target.stage == "hooked" or _has_hook(target.pairs)
        was_made_with_items = bool(target.args) and is_kind(target.args[-1], "dict")
        # Only a class that shows its items as attributes minds, and its marks say so.
        if has_hooked_items or was_made_with_items:
            target.maker.uses.add("hooked")

        # State twice is not odd in itself. If a child's constructor takes a list of siblings that
        # holds the child, pickle gives it state inside that list, and again afterwards.
        has_hooked_state = any(map(_could_hold_hook, earlier_parts))
        if has_hooked_state or (has_hooked_items and is_append):
            self._record.note_oddity(_HOOK_IS_CALLED, offset)

    def _check_state(self, target: Node, maker: Global, state: Any, offset: int) -> None:
        """The checks on state that the defaults' promise needs."""
        if maker.canonical in PARTIALS:
            self._calls.check_partial(target, offset)
        marks = maker.default_marks
        if marks is None:
            return

        keeps_values = self._calls.keeps_values
        if maker.canonical == dtypes.DTYPE:
            self._check_dtype(target, offset)
        if keeps_values and is_array(target) and _could_hold_records(state):
            self._attributes.check_elements(target, state, offset)
        # A wrapper's `subclass` is a class, but nothing calls a method of that name.
        if marks.attributes and not joblib.is_in_own_form(target):
            self._attributes.check_state(target, state, offset, keeps_values=keeps_values)
        if marks.state and keeps_values:
            self._attributes.looked_into.append(_parts_that_are_read(target, state))

    def _check_dtype(self, dtype: Node, offset: int) -> None:
        if not dtypes.is_sound(dtype, self._budget):
            self._record.note_oddity(dtypes.ODD_DTYPE, offset)
            return
        names = dtypes.object_field_names(dtype)
        if names:
            self._attributes.note_object_fields(names, keeps_values=self._calls.keeps_values)

    def _note_keys(self, keys: list[Any]) -> None:
        """Keys are hashed and compared, which runs their classes' code."""
        if self._calls.keeps_values:
            self._attributes.looked_into += [key for key in keys if type(key) in (Node, tuple)]


def finished(value: Any) -> Any:
    """What stands for a value once the reader no longer follows its changes."""
    if type(value) is Node and value.stage is not None:
        return _at_stage(value, "finished")
    return value


def is_decided_by_target(stand_in: Node) -> bool:
    """Whether giving this stand-in state again would record nothing new, whatever the state."""
    assert isinstance(stand_in.maker, Global)
    return not stand_in.maker.takes_attributes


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


def _at_stage(stand_in: Node, stage: Stage) -> Node:
    assert isinstance(stand_in.maker, Global)
    return stand_in.maker.stand_ins[stage]


def _is_array_state(state: Any) -> bool:
    """A version, shape, dtype, order and elements; a masked array adds a mask and a fill value."""
    return type(state) is tuple and len(state) in (5, 7)


def _could_hold_records(state: Any) -> bool:
    return not _is_array_state(state) or dtypes.could_have_object_fields(state[2])


def _parts_that_are_read(target: Node, state: Any) -> Any:
    """All of the state, but for the elements of an array of objects, which numpy only stores."""
    if not is_array(target) or not _is_array_state(state):
        return state
    version, shape, dtype, is_fortran, elements, *mask_and_fill_value = state
    if is_kind(elements, "list") and dtypes.is_object_dtype(dtype):
        return (version, shape, dtype, is_fortran, *mask_and_fill_value)
    return state


def _parts_of(states: Any) -> list[Any]:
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


def _joined(earlier: Any, more: list[Any]) -> list[Any]:
    """Most Nodes are filled once, and can then keep the very list that they were given."""
    if not earlier:
        return more
    earlier += more
    joined: list[Any] = earlier
    return joined
