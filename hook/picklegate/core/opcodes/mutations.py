"""What BUILD, APPEND and SETITEM may be applied to.

The loader looks up `__setstate__` and `append` on the object, so an attribute of that name is
called. Ordinary pickles append, then set items, then give state once, to what they have just made.
"""

from typing import Any, Literal

from picklegate.core.budget import EXACT_OPCODE
from picklegate.core.opcodes.calls import Calls
from picklegate.core.opcodes.values import COMPUTED, Global, Node, NotKept, is_kind, require_kept

Change = Literal["append", "set-item", "build"]

# State can also be set by attribute, and the last two then replace all the others.
_HOOKS = ("__setstate__", "append", "extend", "add", "__dict__", "__class__")
_HOOKED = "it gives an object a method, and has that called"


def target_of(change: Change, value: Any, calls: Calls, offset: int) -> Node | None:
    """Check the value that is about to be changed, and return it if its details are kept."""
    if type(value) is not Node or value is COMPUTED:
        require_kept(value)
        if type(value) is Global:
            value.uses.add("irregular")
            calls.note(f"it changes {value.dotted} itself, for the whole program", offset)
        return None
    maker = value.maker
    if maker == "persistent":
        calls.note("it changes what the loader gave for a persistent id", offset)
        return None
    if type(maker) is not Global:
        return value
    if value is maker.old_instance:
        raise NotKept
    if change != "set-item":
        maker.uses.add("filled")
        if value is not maker.new_instance:
            _check_hooks(change, value, maker, calls, offset)
    return None if value is maker.new_instance or value is maker.hooked_instance else value


def _check_hooks(change: Change, node: Node, maker: Global, calls: Calls, offset: int) -> None:
    parts = [part for s in node.states for part in (s if type(s) is tuple else [s])]
    keys = sum(len(each.pairs) for each in (node, *parts) if type(each) is Node)
    calls.budget.spend_work(EXACT_OPCODE * len(parts) + keys)
    has_items = node is maker.hooked_instance or has_hook(node.pairs)
    if has_items or (node.args and is_kind(node.args[-1], "dict")):
        maker.uses.add("hooked")
    # State comes twice only to an object that is part of its own constructor's arguments.
    if (has_items and change == "append") or any(
        part is not None and (not is_kind(part, "dict") or has_hook(part.pairs)) for part in parts
    ):
        calls.note(_HOOKED, offset)


def has_hook(pairs: list[Any]) -> bool:
    """Whether a key is, or could turn out to be, the name of such a method."""
    return any(key in _HOOKS or not isinstance(key, str | int) for key in pairs[::2])


def stand_in(value: Any, state: Literal["hooked", "old"]) -> Any:
    """What represents an instance from now on, if its details are not kept."""
    maker = value.maker if type(value) is Node else None
    if type(maker) is Global and (value is maker.new_instance or value is maker.hooked_instance):
        return maker.old_instance if state == "old" else maker.hooked_instance
    return value
