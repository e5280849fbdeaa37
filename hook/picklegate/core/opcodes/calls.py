"""What each call in a pickle amounts to.

Contract: `call` records that the callee was called and which globals it was handed, and returns a
value that stands for the result. judge.py later holds those facts against the marks.

For most callees that is all. The names in `_FOLLOWERS` pass a call on, or fetch another global,
or read an argument in a way that matters, so they are followed to what they really do:

    copyreg.__newobj__(pkg.Net)              pkg.Net is created bare
    getattr(pkg.Color, "RED")                the global pkg.Color.RED
    _rebuild_from_type_v2(f, T, args, state) f(*args) is called, and state becomes attributes
    functools.partial(pkg.f)(1)              pkg.f is called
    bytes("text", "rot13")                   irregular, since a codec is a module to import

Invariant: a call that cannot be followed is noted as an oddity, or gives its callee the use
"irregular". It is never passed over.
"""

from collections.abc import Callable
from typing import Any

from picklegate.core.budget import PICKLE
from picklegate.core.names import GETATTR, LOAD_FROM_BYTES, LOAD_TYPE, PARTIALS, is_dunder
from picklegate.core.opcodes.record import Record
from picklegate.core.opcodes.state import check_attributes, is_default_callable, parts_of
from picklegate.core.opcodes.values import (
    BYTES_CLASSES,
    COMPUTED,
    CREATORS,
    DTYPE,
    ENCODE,
    FORGOTTEN,
    LATIN1_NAMES,
    WRAPPERS,
    Global,
    Node,
    Span,
    is_constant_bytes,
    is_kind,
    is_object,
    require_details,
    require_kept,
)

Args = tuple[Any, ...]

CALLS_AN_OBJECT = "it calls an object, where ordinary pickles call only globals"
_RELAYS_CHAINED = "it has one of pickle's helpers call another"

_FORWARDERS = (
    "torch._tensor._rebuild_from_type",
    "torch._tensor._rebuild_from_type_v2",
    "torch.tensor._rebuild_from_type",
)
_NAMESPACE = "types.SimpleNamespace"
_FROM_BUFFER = "numpy._core.numeric._frombuffer"
# Setting an attribute runs no Python code on these, as it can on their subclasses.
_CLASSES_WITHOUT_HOOKS = ("torch.Tensor", "torch.nn.parameter.Parameter")
# It can return the very tensor that it was given, which the file may go on using.
_RETURNS_ITS_ARGUMENT = "torch._utils._rebuild_device_tensor_from_cpu_tensor"

# With dill installed, torch writes even these by their names.
_PLAIN_TYPES = ("set", "frozenset", "dict", "list", "tuple", "int", "float", "str", "slice")

# What becomes of these depends on their arguments, so each is kept as a Node of its own.
_ALWAYS_KEPT = {DTYPE, ENCODE, *BYTES_CLASSES, *WRAPPERS, *PARTIALS}


def call(record: Record, callee: Any, args: Any, *, is_bare: bool = False) -> Any:
    """Follow one call. A bare one creates an instance without running its constructor."""
    if is_kind(callee, *PARTIALS) and type(args) is tuple:
        require_details(callee)
        if _has_usual_state(callee):
            function, first_args, _, _ = callee.states[0]
            return relayed_call(record, function, (*first_args, *args))
        callee.maker.uses.add("irregular")
    if type(callee) is not Global or type(args) is not tuple:
        return _odd_call(record, callee, args)

    callee.uses.add("instantiated" if is_bare else "called")
    _note_arguments(record, callee, args)
    follower = _follower_of(callee)
    if follower is None:
        return result_of(record, callee, args)
    require_kept(*args[:3])
    return follower(record, callee, args)


def relayed_call(record: Record, callee: Any, args: Any) -> Any:
    """A call that another callee makes. No relay may call a relay, so this cannot run deep."""
    if _is_relay(callee):
        callee.uses.add("irregular")
        record.note_oddity(_RELAYS_CHAINED)
        return COMPUTED
    return call(record, callee, args)


def _is_relay(value: object) -> bool:
    """Whether a value is a function that passes a call on to one of its arguments."""
    return type(value) is Global and (value.is_creator or value.canonical in _FORWARDERS)


def _note_arguments(record: Record, callee: Global, args: Args) -> None:
    known = len(callee.handed)
    for position, argument in enumerate(args):
        if type(argument) is Global:
            callee.handed.add((position, argument.canonical))
            if callee.default_marks and position in callee.default_marks.calls:
                argument.uses.add("called")
        elif type(argument) is Node and is_object(argument):
            callee.handed.add((position, None))
            if is_default_callable(argument):
                # A partial may go only where its class may, or a callee could hand it back.
                callee.handed.add((position, argument.args[0].canonical))
    record.budget.spend_work(4 * len(args) + PICKLE * (len(callee.handed) - known))

    has_keywords = bool(args) and is_kind(args[-1], "keywords")
    if callee.default_marks is None:
        record.note_handed(args)
        if has_keywords:
            _note_keywords(record, args[-1].args)
    elif has_keywords:
        record.note_oddity(f"it passes keywords to {callee.dotted}, which its library never does")


def _note_keywords(record: Record, keywords: Any) -> None:
    require_details(keywords)
    if is_kind(keywords, "dict"):
        record.note_handed(keywords.pairs[1::2])


def result_of(record: Record, callee: Global, args: Args) -> Node:
    """The object that a call makes. Default code has looked into its arguments."""
    if callee.default_marks:
        record.note_looked_into(args)
    return _new_object(record, callee, args)


def _new_object(record: Record, callee: Global, args: Args) -> Node:
    if record.keeps_values or callee.canonical in _ALWAYS_KEPT:
        return Node(callee, args)
    return callee.stand_ins["fresh"]


def _odd_call(record: Record, callee: Any, args: Any) -> Node:
    require_kept(callee, args)
    if type(callee) is Global:
        callee.uses.add("called")
        record.note_oddity("it makes a call whose arguments are no tuple")
    else:
        record.note_oddity(CALLS_AN_OBJECT)
    return _cannot_follow(record, callee, args)


def _cannot_follow(record: Record, callee: Any, args: Any) -> Node:
    if type(callee) is Global:
        callee.uses.add("irregular")
    if record.keeps_values and type(args) is tuple:
        return Node((callee,), args)
    return COMPUTED


# The names that are followed


def _follow_getattr(record: Record, callee: Global, args: Args) -> Any:
    """Only a constant attribute of a global, or of a direct instance of one, is followed."""
    if len(args) != 2:
        return _cannot_follow(record, callee, args)
    source, attribute = args
    owner: Any = source.maker if type(source) is Node else source
    is_plain_owner = type(owner) is Global and owner.resolved and owner.owner is None
    is_plain_name = (
        isinstance(attribute, str) and attribute.isidentifier() and not is_dunder(attribute)
    )
    if not (is_plain_owner and is_plain_name):
        return _cannot_follow(record, callee, args)

    record.name_parts.add(attribute)
    name = f"{owner.name}.{attribute}"
    found = record.named(owner.module, name, python2=owner.python2, owner=owner)
    if owner is not source:
        found.uses.add("bound")
    return found


def _follow_load_type(record: Record, callee: Global, args: Args) -> Any:
    if len(args) == 1 and args[0] in _PLAIN_TYPES:
        return record.named("builtins", args[0], python2=callee.python2, owner=callee)
    callee.uses.add("irregular")
    return result_of(record, callee, args)


def _follow_load_from_bytes(record: Record, callee: Global, args: Args) -> Any:
    if len(args) == 1 and is_kind(args[0], ENCODE):
        require_details(args[0])
        require_kept(*args[0].args)
    if len(args) == 1 and is_constant_bytes(args[0]):
        record.note_nested_file(args[0])
    else:
        callee.uses.add("irregular")
    return result_of(record, callee, args)


def _follow_partial(record: Record, callee: Global, args: Args) -> Any:
    """Only the one form in which Python pickles a partial is followed:

        partial(function)                                  REDUCE
        (function, arguments, keywords, attributes)        BUILD

    Such an object does nothing but call `function`, so it counts as a use of that global: a
    stored one as storing it, and a called one as calling it.
    """
    if len(args) != 1 or type(args[0]) is not Global:
        return _cannot_follow(record, callee, args)
    function = args[0]
    if function.default_marks and function.default_marks.function:
        return _cannot_follow(record, callee, args)
    if is_default_callable(function):
        record.has_default_partial = True
    return _new_object(record, callee, args)


def check_partial(record: Record, partial: Any) -> None:
    """Call this once a partial has its state. Whatever holds it may then call it.

    A partial of a default name needs no preset, so it must keep the defaults' promise. It may
    wrap only a class, with no keywords, and the call that it stands for is checked at once.
    """
    if not _has_usual_state(partial):
        partial.maker.uses.add("irregular")
        return
    function, args, keywords, attributes = partial.states[0]
    if function.default_marks is None:
        record.note_handed(args)
        _note_keywords(record, keywords)
    elif _stays_empty(keywords) and _stays_empty(attributes):
        relayed_call(record, function, args)
    else:
        partial.maker.uses.add("irregular")


def _has_usual_state(partial: Node) -> bool:
    if len(partial.states) != 1 or len(partial.args) != 1:
        return False
    state = partial.states[0]
    require_kept(state)
    if type(state) is not tuple or len(state) != 4:
        return False
    require_kept(state[1])
    return state[0] is partial.args[0] and type(state[1]) is tuple


def _stays_empty(value: Any) -> bool:
    """Whether a value is None or an empty dict, which then has to stay empty."""
    require_details(value)
    if is_kind(value, "dict") and not value.pairs:
        value.is_frozen = True
        return True
    return value is None


def _follow_creator(record: Record, callee: Global, args: Args) -> Any:
    """An instance made through copyreg, as the oldest protocols make them."""
    if not args or any(map(_is_relay, args[:2])):
        record.note_oddity(_RELAYS_CHAINED)
        return _cannot_follow(record, callee, args)
    cls = args[0]
    rest = args[1:]
    if callee.canonical == "copyreg.__newobj__":
        return call(record, cls, rest, is_bare=not rest)
    if len(rest) != 2:
        return call(record, cls, rest)  # it fails, whatever it was meant to do
    if callee.canonical == "copyreg.__newobj_ex__":
        return call(record, cls, with_keywords(*rest))
    return _reconstruct(record, cls, *rest)


def _reconstruct(record: Record, cls: Any, base: Any, value: Any) -> Any:
    """`copyreg._reconstructor` makes an instance of `cls` as `base(value)` would."""
    base_name = base.canonical if type(base) is Global else None
    if base_name == "builtins.object":
        return call(record, cls, (), is_bare=True)

    relayed_call(record, base, (value,))
    if type(cls) is not Global:
        return _odd_call(record, cls, ())
    cls.uses.add("instantiated")
    if cls.default_marks is None:
        record.note_handed([value])
    if record.keeps_values:
        return Node(cls, (value,))
    if base_name == "builtins.dict":
        return cls.stand_ins["hooked"]  # it has items, and their keys were not kept
    return cls.stand_ins["fresh"]


def _follow_forwarder(record: Record, callee: Global, args: Args) -> Any:
    """`_rebuild_from_type(rebuild, cls, args, state)` restores a tensor with attributes."""
    if len(args) != 4:
        return result_of(record, callee, args)  # it fails before it calls anything
    rebuild, cls, rebuild_args, state = args
    relayed_call(record, rebuild, rebuild_args)
    tensor = _new_object(record, callee, args)
    if type(cls) is Global and cls.default_marks is None:
        record.note_handed(parts_of([state]))
        return tensor  # the preset or entry for that class vouches for its state

    check_attributes(record, tensor, state, is_tensor=True)
    cls_name = cls.canonical if type(cls) is Global else None
    # The first version makes the file's own dict the `__dict__` of any subclass, so that either
    # could be changed through the other. torch never wrote it for its own subclasses.
    if not callee.canonical.endswith("_v2") and cls_name != "torch.Tensor":
        oddity = "it restores one of torch's own tensor classes in a way that torch never does"
        record.note_oddity(oddity)
    is_fresh = type(rebuild) is Global and rebuild.canonical != _RETURNS_ITS_ARGUMENT
    if not (is_fresh and cls_name in _CLASSES_WITHOUT_HOOKS):
        record.note_looked_into(tensor)
    return tensor


def _follow_parameter_with_state(record: Record, callee: Global, args: Args) -> Any:
    """The arguments are data, whether it requires a gradient, hooks, and attributes."""
    if len(args) != 4:
        return result_of(record, callee, args)  # it fails before it does anything
    parameter = _new_object(record, callee, args)
    check_attributes(record, parameter, args[-1], is_tensor=True)
    record.note_looked_into(args[:-1])
    return parameter


def _check_arguments(record: Record, callee: Global, args: Args) -> Any:
    """These default names only build data as long as they are called as their writers call them."""
    if callee.makes_arrays:
        # State frees an array's memory. If it had any, a view of that would be left dangling.
        shape = args[-2:-1]  # the arguments end with a shape and a type code
        if shape != ((0,),):
            record.note_oddity("it makes an array that is not empty before it is given its state")
    elif callee.canonical == _FROM_BUFFER:
        # An array over another object's memory could read its pointers, or outlive it.
        if args and is_object(args[0]):
            record.note_oddity("it makes an array over the memory of another object")
    elif callee.canonical == DTYPE:
        from picklegate.core.opcodes import dtypes

        if not dtypes.is_made_from_a_name(args):
            record.note_oddity("it makes a dtype from something other than a name or a class")
    elif callee.canonical == _NAMESPACE:
        # From Python 3.13 on, an argument becomes its attributes, unseen by state.py.
        if args:
            record.note_oddity(f"it passes arguments to {_NAMESPACE}, which pickle never does")
    else:
        # It is marked `codec`. Python looks for an unknown one by importing a module of that name.
        is_latin1 = len(args) == 2 and args[1] in LATIN1_NAMES
        if len(args) > 1 and not is_latin1:
            record.note_oddity("it uses a codec that pickle never writes")
    return result_of(record, callee, args)


_Follower = Callable[[Record, Global, Args], Any]
_FOLLOWERS: dict[str, _Follower] = {
    GETATTR: _follow_getattr,
    LOAD_TYPE: _follow_load_type,
    LOAD_FROM_BYTES: _follow_load_from_bytes,
    **dict.fromkeys(PARTIALS, _follow_partial),
    **dict.fromkeys(CREATORS, _follow_creator),
    **dict.fromkeys(_FORWARDERS, _follow_forwarder),
    "torch._utils._rebuild_parameter_with_state": _follow_parameter_with_state,
    **dict.fromkeys([_FROM_BUFFER, DTYPE, _NAMESPACE], _check_arguments),
}


def _follower_of(callee: Global) -> _Follower | None:
    if callee.makes_arrays or (callee.default_marks and callee.default_marks.codec):
        return _check_arguments
    return _FOLLOWERS.get(callee.canonical)


# What the machine and the quick loop ask before they make a call


def is_decided_by_types(callee: Global, args: Args) -> bool:
    """Whether a later call with arguments of the same types would record nothing new.

    That holds only while `Record.has_default_partial` is false, and for a name outside the
    defaults, only if no argument could be a pickle.
    """
    if callee.canonical in _ALWAYS_KEPT:
        return False
    # Of the names that are followed, only a namespace is made often, and it has no arguments.
    if _follower_of(callee) and (args or callee.canonical != _NAMESPACE):
        return False
    for argument in args:
        # Which global it is gets recorded, and so does whether a Node is an object.
        if type(argument) is Global or (type(argument) is Node and not is_object(argument)):
            return False
    return True


def with_keywords(args: Any, keywords: Any) -> Any:
    """A call's arguments, with its keywords as one more."""
    require_kept(args)
    if type(args) is not tuple:
        return args
    return (*args, Node("keywords", keywords))


def may_be_callable(value: object) -> bool:
    return type(value) is Global or is_object(value) or value is FORGOTTEN


def fails_in_every_loader(callee: object, args: object) -> bool:
    """Whether a call certainly ends the loading, so that nothing after it can matter."""
    # Python's own unpickler takes any iterable for the arguments.
    if args is None or isinstance(args, int | float):
        return True
    if may_be_callable(callee):
        return False
    # pandas rescues a failed call whose first argument is a class.
    first = args
    if type(args) is tuple and args:
        first = args[0]
    return first is None or isinstance(first, int | float | str | bytes | tuple | Span)
