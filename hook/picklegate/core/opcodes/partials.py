"""`functools.partial`, in the one form that Python pickles it.

    partial(function)                                  REDUCE
    (function, arguments, keywords, attributes)        BUILD

Such an object does nothing but call `function`, so it counts as a use of that global: a stored one
as storing it, and a called one as calling it. Any other form gives `partial` the use "irregular",
which makes it dangerous.

A partial of a default name needs no preset, so it must keep the defaults' promise. Whatever holds
it may call it, as a defaultdict calls its factory. It may therefore wrap only a class, with no
keywords, and the call that it stands for is checked as soon as it has its state.
"""

from typing import Any, NamedTuple

from picklegate.core.opcodes.values import Global, Node, is_kind, require_details, require_kept


class Wrapped(NamedTuple):
    """The call that a partial makes."""

    callee: Global
    args: tuple[Any, ...]


def may_wrap(args: tuple[Any, ...]) -> bool:
    """Whether `partial(*args)` is a partial that can be followed."""
    if len(args) != 1 or type(args[0]) is not Global:
        return False
    marks = args[0].default_marks
    return marks is None or not marks.function


def check_state(partial: Node) -> Wrapped | None:
    """Check the state that a partial was just given, and return the call that it now stands for."""
    if not _has_usual_state(partial) or not _keeps_the_promise(partial):
        assert isinstance(partial.maker, Global)
        partial.maker.uses.add("irregular")
        return None
    return wrapped_call(partial, ())


def wrapped_call(partial: Node, more_args: tuple[Any, ...]) -> Wrapped | None:
    """What calling a partial with `more_args` calls, or None if that is unknown."""
    require_details(partial)
    if not _has_usual_state(partial):
        return None
    function, args, _, _ = partial.states[0]
    return Wrapped(function, (*args, *more_args))


def _has_usual_state(partial: Node) -> bool:
    if len(partial.states) != 1 or len(partial.args) != 1:
        return False
    state = partial.states[0]
    require_kept(state)
    if type(state) is not tuple or len(state) != 4:
        return False
    require_kept(state[1])
    return state[0] is partial.args[0] and type(state[1]) is tuple


def _keeps_the_promise(partial: Node) -> bool:
    function, _, keywords, attributes = partial.states[0]
    if function.default_marks is None:
        return True  # the preset or entry that it needs vouches for it
    return _is_empty(keywords) and _is_empty(attributes)


def _is_empty(value: Any) -> bool:
    """Whether a value is None or an empty dict, which then has to stay empty."""
    require_details(value)
    if is_kind(value, "dict") and not value.pairs:
        value.is_frozen = True
        return True
    return value is None
