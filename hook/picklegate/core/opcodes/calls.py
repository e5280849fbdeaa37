"""What each call in a pickle amounts to.

Contract: `Calls.call` records that the callee was called and which globals it was handed, and
returns a value that stands for the result. judge.py later holds those facts against the marks.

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

from picklegate.core.budget import PICKLE, Budget
from picklegate.core.names import GETATTR, LOAD_FROM_BYTES, LOAD_TYPE, PARTIALS, is_dunder
from picklegate.core.opcodes.record import Record
from picklegate.core.opcodes.state import Attributes, is_default_callable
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

CALLS_AN_OBJECT = "it calls an object, where ordinary pickles call only globals"
_RELAYS_CHAINED = "it has one of pickle's helpers call another"

_FORWARDERS = (
    "torch._tensor._rebuild_from_type",
    "torch._tensor._rebuild_from_type_v2",
    "torch.tensor._rebuild_from_type",
)
_NAMESPACE = "types.SimpleNamespace"
_PARAMETER_WITH_STATE = "torch._utils._rebuild_parameter_with_state"
_STATE_POSITION = 3  # in all four of those
# Setting an attribute runs no Python code on these, as it can on their subclasses.
_CLASSES_WITHOUT_HOOKS = ("torch.Tensor", "torch.nn.parameter.Parameter")
# It can return the very tensor that it was given, which the file may go on using.
_RETURNS_ITS_ARGUMENT = "torch._utils._rebuild_device_tensor_from_cpu_tensor"

# With dill installed, torch writes even these by their names.
_PLAIN_TYPES = ("set", "frozenset", "dict", "list", "tuple", "int", "float", "str", "slice")

# What becomes of these depends on their arguments, so each is kept as a Node of its own.
_ALWAYS_KEPT = {DTYPE, ENCODE, *BYTES_CLASSES, *WRAPPERS, *PARTIALS}


class Call:
    def __init__(self, callee: Global, args: tuple[Any, ...], offset: int) -> None:
        self.callee = callee
        self.args = args
        self.offset = offset


class Calls:
    def __init__(self, record: Record, attributes: Attributes, budget: Budget) -> None:
        # Once there is a partial of a default name, it matters which object a call is handed.
        self.has_default_partial = False
        self._record = record
        self._attributes = attributes
        self._budget = budget

    def call(self, callee: Any, args: Any, offset: int, *, is_bare: bool = False) -> Any:
        """Follow one call. A bare one creates an instance without running its constructor."""
        if is_kind(callee, *PARTIALS) and type(args) is tuple:
            require_details(callee)
            if _has_usual_state(callee):
                function, first_args, _, _ = callee.states[0]
                return self.relayed_call(function, (*first_args, *args), offset)
            callee.maker.uses.add("irregular")
        if type(callee) is not Global or type(args) is not tuple:
            return self._odd_call(callee, args, offset)

        if is_bare:
            callee.uses.add("instantiated")
        else:
            callee.uses.add("called")
        call = Call(callee, args, offset)
        self._note_arguments(call)

        follower = _follower_of(callee)
        if follower is None:
            return self._result(call)
        require_kept(*args[:3])
        return follower(self, call)

    def repeat(self, callee: Global, args: tuple[Any, ...], offset: int) -> Node:
        """The result of a call that is like an earlier one. See `is_decided_by_types`."""
        return self._result(Call(callee, args, offset))

    def _odd_call(self, callee: Any, args: Any, offset: int) -> Node:
        require_kept(callee, args)
        if type(callee) is Global:
            callee.uses.update(["called", "irregular"])
            self._record.note_oddity("it makes a call whose arguments are no tuple", offset)
        else:
            self._record.note_oddity(CALLS_AN_OBJECT, offset)
        if self._record.keeps_values and type(args) is tuple:
            return Node((callee,), args)
        return COMPUTED

    def _note_arguments(self, call: Call) -> None:
        callee = call.callee
        known = len(callee.handed)
        for position, argument in enumerate(call.args):
            if type(argument) is Global:
                callee.handed.add((position, argument.canonical))
                if callee.default_marks and position in callee.default_marks.calls:
                    argument.uses.add("called")
            elif type(argument) is Node and is_object(argument):
                callee.handed.add((position, None))
                if is_default_callable(argument):
                    # A partial may go only where its class may, or a callee could hand it back.
                    callee.handed.add((position, argument.args[0].canonical))
        self._budget.spend_work(4 * len(call.args) + PICKLE * (len(callee.handed) - known))

        has_keywords = bool(call.args) and is_kind(call.args[-1], "keywords")
        if callee.default_marks is None:
            self._record.note_handed(call.args, call.offset)
            if has_keywords:
                self._note_keywords(call.args[-1].args, call.offset)
        elif has_keywords:
            oddity = f"it passes keywords to {callee.dotted}, which its library never does"
            self._record.note_oddity(oddity, call.offset)

    def _note_keywords(self, keywords: Any, offset: int) -> None:
        require_details(keywords)
        if is_kind(keywords, "dict"):
            self._budget.spend_work(4 * len(keywords.pairs))
            self._record.note_handed(keywords.pairs[1::2], offset)

    def _result(self, call: Call) -> Node:
        """The object that a call makes. Default code has looked into its arguments."""
        if self._record.keeps_values and call.callee.default_marks:
            self._record.looked_into.append(call.args)
        return self._object(call)

    def _object(self, call: Call) -> Node:
        if self._record.keeps_values or call.callee.canonical in _ALWAYS_KEPT:
            return Node(call.callee, call.args)
        return call.callee.stand_ins["fresh"]

    def relayed_call(self, callee: Any, args: Any, offset: int) -> Any:
        """A call that another callee makes. No relay may call a relay, so this cannot run deep."""
        if _is_relay(callee):
            callee.uses.add("irregular")
            self._record.note_oddity(_RELAYS_CHAINED, offset)
            return COMPUTED
        return self.call(callee, args, offset)

    def _follow_getattr(self, call: Call) -> Any:
        """Only a constant attribute of a global, or of a direct instance of one, is followed."""
        if len(call.args) != 2:
            return self._cannot_follow(call)
        source, attribute = call.args
        owner = source
        if type(source) is Node:
            owner = source.maker
        is_plain_owner = type(owner) is Global and owner.resolved and owner.owner is None
        is_plain_name = (
            isinstance(attribute, str) and attribute.isidentifier() and not is_dunder(attribute)
        )
        if not (is_plain_owner and is_plain_name):
            return self._cannot_follow(call)

        self._record.name_parts.add(attribute)
        found = self._fetched(owner.module, f"{owner.name}.{attribute}", call.offset, owner)
        if owner is not source:
            found.uses.add("bound")
        return found

    def _follow_load_type(self, call: Call) -> Any:
        if len(call.args) == 1 and call.args[0] in _PLAIN_TYPES:
            return self._fetched("builtins", call.args[0], call.offset, call.callee)
        call.callee.uses.add("irregular")
        return self._result(call)

    def _fetched(self, module: str, name: str, offset: int, owner: Global) -> Global:
        return self._record.named(module, name, offset, python2=owner.python2, owner=owner)

    def _follow_load_from_bytes(self, call: Call) -> Any:
        if len(call.args) == 1 and is_kind(call.args[0], ENCODE):
            require_details(call.args[0])
            require_kept(*call.args[0].args)
        if len(call.args) == 1 and is_constant_bytes(call.args[0]):
            self._record.note_nested_file(call.args[0], call.offset)
        else:
            call.callee.uses.add("irregular")
        return self._result(call)

    def _follow_partial(self, call: Call) -> Any:
        """Only the one form in which Python pickles a partial is followed:

            partial(function)                                  REDUCE
            (function, arguments, keywords, attributes)        BUILD

        Such an object does nothing but call `function`, so it counts as a use of that global: a
        stored one as storing it, and a called one as calling it.
        """
        if len(call.args) != 1 or type(call.args[0]) is not Global:
            return self._cannot_follow(call)
        function = call.args[0]
        if function.default_marks and function.default_marks.function:
            return self._cannot_follow(call)
        if is_default_callable(function):
            self.has_default_partial = True
        return self._object(call)

    def check_partial(self, partial: Node, offset: int) -> None:
        """Call this once a partial has its state. Whatever holds it may then call it.

        A partial of a default name needs no preset, so it must keep the defaults' promise. It may
        wrap only a class, with no keywords, and the call that it stands for is checked at once.
        """
        assert isinstance(partial.maker, Global)
        if not _has_usual_state(partial):
            partial.maker.uses.add("irregular")
            return
        function, args, keywords, attributes = partial.states[0]
        if function.default_marks is None:
            self._budget.spend_work(4 * len(args))
            self._record.note_handed(args, offset)
        elif _stays_empty(keywords) and _stays_empty(attributes):
            self.relayed_call(function, args, offset)
        else:
            partial.maker.uses.add("irregular")

    def _follow_creator(self, call: Call) -> Any:
        """An instance made through copyreg, as the oldest protocols make them."""
        if not call.args or any(map(_is_relay, call.args[:2])):
            self._record.note_oddity(_RELAYS_CHAINED, call.offset)
            return self._cannot_follow(call)
        cls = call.args[0]
        rest = call.args[1:]
        if call.callee.canonical == "copyreg.__newobj__":
            return self.call(cls, rest, call.offset, is_bare=not rest)
        if len(rest) != 2:
            return self.call(cls, rest, call.offset)  # it fails, whatever it was meant to do
        if call.callee.canonical == "copyreg.__newobj_ex__":
            args, keywords = rest
            return self.call(cls, with_keywords(args, keywords), call.offset)
        return self._reconstruct(cls, rest[0], rest[1], call.offset)

    def _reconstruct(self, cls: Any, base: Any, value: Any, offset: int) -> Any:
        """`copyreg._reconstructor` makes an instance of `cls` as `base(value)` would."""
        base_name = None
        if type(base) is Global:
            base_name = base.canonical
        if base_name == "builtins.object":
            return self.call(cls, (), offset, is_bare=True)

        self.relayed_call(base, (value,), offset)
        if type(cls) is not Global:
            return self._odd_call(cls, (), offset)
        cls.uses.add("instantiated")
        if cls.default_marks is None:
            self._record.note_handed([value], offset)
        if self._record.keeps_values:
            return Node(cls, (value,))
        if base_name == "builtins.dict":
            return cls.stand_ins["hooked"]  # it has items, and their keys were not kept
        return cls.stand_ins["fresh"]

    def _follow_forwarder(self, call: Call) -> Any:
        """`_rebuild_from_type(rebuild, cls, args, state)` restores a tensor with attributes."""
        if len(call.args) != _STATE_POSITION + 1:
            return self._result(call)  # it fails before it calls anything
        rebuild, cls, args, state = call.args
        self.relayed_call(rebuild, args, call.offset)
        tensor = self._object(call)
        if type(cls) is Global and cls.default_marks is None:
            return tensor  # the preset or entry for that class vouches for its state

        self._attributes.check_state(tensor, state, call.offset, is_tensor=True)
        cls_name = cls.canonical if type(cls) is Global else None
        # The first version makes the file's own dict the `__dict__` of any subclass, so that either
        # could be changed through the other. torch never wrote it for its own subclasses.
        if not call.callee.canonical.endswith("_v2") and cls_name != "torch.Tensor":
            oddity = "it restores one of torch's own tensor classes in a way that torch never does"
            self._record.note_oddity(oddity, call.offset)
        is_plain = cls_name in _CLASSES_WITHOUT_HOOKS
        is_fresh = type(rebuild) is Global and rebuild.canonical != _RETURNS_ITS_ARGUMENT
        if self._record.keeps_values and not (is_plain and is_fresh):
            self._record.looked_into.append(tensor)
        return tensor

    def _follow_parameter_with_state(self, call: Call) -> Any:
        if len(call.args) != _STATE_POSITION + 1:
            return self._result(call)  # it fails before it does anything
        parameter = self._object(call)
        state = call.args[_STATE_POSITION]
        self._attributes.check_state(parameter, state, call.offset, is_tensor=True)
        if self._record.keeps_values:
            self._record.looked_into.append(call.args[:_STATE_POSITION])
        return parameter

    def _check_empty_array(self, call: Call) -> Any:
        """State frees an array's memory. If it had any, a view of that would be left dangling."""
        shape = call.args[-2:-1]  # the arguments end with a shape and a type code
        if shape != ((0,),):
            oddity = "it makes an array that is not empty before it is given its state"
            self._record.note_oddity(oddity, call.offset)
        return self._result(call)

    def _check_buffer(self, call: Call) -> Any:
        """An array over another object's memory could read its pointers, or outlive it."""
        if call.args and is_object(call.args[0]):
            oddity = "it makes an array over the memory of another object"
            self._record.note_oddity(oddity, call.offset)
        return self._result(call)

    def _check_codec(self, call: Call) -> Any:
        """Python looks for an unknown codec by importing a module of that name."""
        names_a_codec = len(call.args) > 1
        is_latin1 = len(call.args) == 2 and call.args[1] in LATIN1_NAMES
        if names_a_codec and not is_latin1:
            self._record.note_oddity("it uses a codec that pickle never writes", call.offset)
        return self._result(call)

    def _check_dtype(self, call: Call) -> Any:
        from picklegate.core.opcodes import dtypes

        if not dtypes.is_made_from_a_name(call.args):
            oddity = "it makes a dtype from something other than a name or a class"
            self._record.note_oddity(oddity, call.offset)
        return self._result(call)

    def _check_namespace(self, call: Call) -> Any:
        """From Python 3.13 on, an argument becomes its attributes, unseen by state.py."""
        if call.args:
            oddity = "it passes arguments to types.SimpleNamespace, which pickle never does"
            self._record.note_oddity(oddity, call.offset)
        return self._result(call)

    def _cannot_follow(self, call: Call) -> Node:
        call.callee.uses.add("irregular")
        if self._record.keeps_values:
            return Node((call.callee,), call.args)
        return COMPUTED


_Follower = Callable[[Calls, Call], Any]
_FOLLOWERS: dict[str, _Follower] = {
    GETATTR: Calls._follow_getattr,
    LOAD_TYPE: Calls._follow_load_type,
    LOAD_FROM_BYTES: Calls._follow_load_from_bytes,
    **dict.fromkeys(PARTIALS, Calls._follow_partial),
    **dict.fromkeys(CREATORS, Calls._follow_creator),
    **dict.fromkeys(_FORWARDERS, Calls._follow_forwarder),
    _PARAMETER_WITH_STATE: Calls._follow_parameter_with_state,
    "numpy._core.numeric._frombuffer": Calls._check_buffer,
    DTYPE: Calls._check_dtype,
    _NAMESPACE: Calls._check_namespace,
}


def _follower_of(callee: Global) -> _Follower | None:
    if callee.default_marks and callee.default_marks.codec:
        return Calls._check_codec
    if callee.makes_arrays:
        return Calls._check_empty_array
    return _FOLLOWERS.get(callee.canonical)


def _is_relay(value: object) -> bool:
    """Whether a value is a function that passes a call on to one of its arguments."""
    return type(value) is Global and (value.is_creator or value.canonical in _FORWARDERS)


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


def is_decided_by_types(callee: Global, args: tuple[Any, ...]) -> bool:
    """Whether a later call with arguments of the same types would record nothing new.

    That holds only while `Calls.has_default_partial` is false, and for a name outside the defaults,
    only if no argument could be a pickle.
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
