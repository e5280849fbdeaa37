"""The globals that a reading has met, and what each call of one amounts to."""

import codecs
from typing import Any

from picklegate.core.budget import MAX_GLOBALS, MAX_NAME_LENGTH, PICKLE, Budget
from picklegate.core.errors import Damaged, LimitExceeded
from picklegate.core.names import GETATTR, LOAD_FROM_BYTES, LOAD_TYPE, is_dunder
from picklegate.core.opcodes.joblib import WRAPPERS
from picklegate.core.opcodes.values import (
    COMPUTED,
    PLAIN_CONTAINERS,
    Global,
    Node,
    Span,
    identity_of_bytes,
    is_constant_bytes,
    require_kept,
)

# The results of these decide where the next opcode is, or what a nested file holds.
_KEPT = {"numpy.dtype", "_codecs.encode", *WRAPPERS}
_CREATORS = ("copyreg.__newobj__", "copyreg.__newobj_ex__", "copyreg._reconstructor")
_FORWARDERS = (
    "torch._tensor._rebuild_from_type",
    "torch._tensor._rebuild_from_type_v2",
    "torch.tensor._rebuild_from_type",
)
_HELPERS = (*_CREATORS, *_FORWARDERS)
# With dill installed, torch writes even these by their names.
_PLAIN_TYPES = ("set", "frozenset", "dict", "list", "tuple", "int", "float", "str", "slice")
_SPECIAL = {GETATTR, LOAD_FROM_BYTES, LOAD_TYPE, "numpy.ndarray", *_KEPT, *_HELPERS}
_NAME_BYTES = 4 * (MAX_NAME_LENGTH + 1)  # enough to show that any name is too long


def _is_helper(value: object) -> bool:
    return type(value) is Global and value.canonical in _HELPERS


class Calls:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.globals: dict[tuple[object, ...], Global] = {}
        self.touched: set[Global] = set()  # since the caller last cleared it
        self.nested_files: dict[object, tuple[int, Any]] = {}  # by identity: offset and bytes
        self.oddities: dict[int, str] = {}  # by offset: what no ordinary pickle does
        self.words: set[str] = set()  # the strings that names were made of
        self.overlong_name = False
        self.protocol = 0

    def name(self, module: object, name: object, offset: int) -> Global:
        module_text, name_text = self._spelling(module), self._spelling(name)
        if module_text is None or name_text is None:
            return self._register(module_text or "?", name_text or "?", offset, resolved=False)
        self.words.update((module_text, name_text))
        return self._register(module_text, name_text, offset)

    def extension(self, number: int, offset: int) -> Global:
        return self._register("?", f"extension {number}", offset, resolved=False)

    def note(self, oddity: str, offset: int) -> None:
        if len(self.oddities) < 8:
            self.oddities[offset] = oddity

    def call(self, callee: Any, args: Any, offset: int, bare: bool, keep: bool) -> Any:
        """A `bare` call makes an instance without running its constructor."""
        if type(callee) is not Global or type(args) is not tuple:
            require_kept(callee, args)
            if type(callee) is Global:
                callee.use("called")
                callee.uses.add("irregular")
                self.note("it makes a call whose arguments are no tuple", offset)
            else:
                self.note("it calls an object, where ordinary pickles call only globals", offset)
            return Node((callee,), args) if keep and type(args) is tuple else COMPUTED
        callee.use("instantiated" if bare else "called")
        known = len(callee.handed)
        for position, argument in enumerate(args):
            if type(argument) is Global:
                callee.handed.add((position, argument.canonical))
            elif type(argument) is Node and argument.maker not in PLAIN_CONTAINERS:
                callee.handed.add((position, None))
        self.budget.spend_work(4 * len(args) + PICKLE * (len(callee.handed) - known))
        if callee.is_special:
            return self._special(callee, args, offset, bare, keep)
        return Node(callee, args) if keep else callee.new_instance

    def _special(
        self, callee: Global, args: tuple[Any, ...], offset: int, bare: bool, keep: bool
    ) -> Any:
        name = callee.canonical
        require_kept(*args[:3])
        if name == GETATTR:
            return self._get_attribute(callee, args, offset)
        if name == LOAD_TYPE and len(args) == 1 and args[0] in _PLAIN_TYPES:
            return self._fetched("builtins", args[0], offset, callee)
        if name == LOAD_FROM_BYTES and len(args) == 1 and is_constant_bytes(args[0]):
            self.nested_files[identity_of_bytes(args[0])] = (offset, args[0])
        elif name in (LOAD_FROM_BYTES, LOAD_TYPE):
            callee.uses.add("irregular")
        elif name == "numpy.ndarray":
            self.note("it calls numpy.ndarray, which can read and write any memory", offset)
        elif name == "numpy.dtype" and args and not isinstance(args[0], str | Global):
            # It could hand back another dtype, whose size would then change unseen.
            self.note("it makes a dtype from something other than a name or a class", offset)
        elif name in _HELPERS and any(map(_is_helper, args[:2])):
            self._refuse_chain(callee, offset)
        elif name in _FORWARDERS and len(args) > 2:
            self.call_for_helper(args[0], args[2], offset)
        elif name in _CREATORS and args:
            return self._create(name, args, offset, keep)
        return Node(callee, args) if keep or name in _KEPT else callee.new_instance

    def _create(self, helper: str, args: tuple[Any, ...], offset: int, keep: bool) -> Any:
        """An instance made through copyreg, as the oldest protocols make them."""
        kind, rest = args[0], args[1:]
        if helper == "copyreg.__newobj__":
            return self.call(kind, rest, offset, not rest, keep)
        if helper == "copyreg.__newobj_ex__" or len(rest) != 2:
            return self.call(kind, rest[0] if rest else (), offset, False, keep)
        base, state = rest
        if type(base) is Global and base.canonical == "builtins.object":
            return self.call(kind, (), offset, True, keep)
        self.call_for_helper(base, (state,), offset)
        if type(kind) is not Global:
            return self.call(kind, (), offset, True, keep)
        kind.uses.add("instantiated")
        is_dict = type(base) is Global and base.canonical == "builtins.dict"
        return (
            Node(kind, (state,)) if keep else kind.hooked_instance if is_dict else kind.new_instance
        )

    def call_for_helper(self, callee: Any, args: Any, offset: int) -> None:
        if _is_helper(callee):
            self._refuse_chain(callee, offset)
            return
        if type(callee) is Global:
            callee.loose += 1  # it was passed, too
        self.call(callee, args, offset, False, False)

    def _refuse_chain(self, helper: Global, offset: int) -> None:
        helper.uses.add("irregular")
        self.note("it has one of pickle's helpers call another", offset)

    def _get_attribute(self, getter: Global, args: tuple[Any, ...], offset: int) -> object:
        owner, attribute = args if len(args) == 2 else (None, None)
        if type(owner) is Node:
            owner = owner.maker
        if (
            type(owner) is not Global
            or owner.owner is not None
            or not owner.resolved
            or not isinstance(attribute, str)
            or not attribute.isidentifier()
            or is_dunder(attribute)
        ):
            getter.uses.add("irregular")
            return COMPUTED
        self.words.add(attribute)
        found = self._fetched(owner.module, f"{owner.name}.{attribute}", offset, owner)
        if owner is not args[0]:
            found.uses.add("bound")
        return found

    def _fetched(self, module: str, name: str, offset: int, owner: Global) -> Global:
        found = self._register(module, name, offset, owner)
        found.loose += 1
        return found

    def _register(
        self,
        module: str,
        name: str,
        offset: int,
        owner: Global | None = None,
        resolved: bool = True,
    ) -> Global:
        python2 = owner.python2 if owner else self.protocol < 3
        key = (module, name, owner is None, resolved, python2)
        found = self.globals.get(key)
        if found is None:
            if len(self.globals) >= MAX_GLOBALS:
                raise LimitExceeded(f"it names more than the limit of {MAX_GLOBALS:,} globals")
            found = self.globals[key] = Global(module, name, offset, owner, resolved, python2)
            found.is_special = found.canonical in _SPECIAL
        self.touched.add(found)
        return found

    def _spelling(self, operand: object) -> str | None:
        """A name's text, or None if only the loader could know it."""
        require_kept(operand)
        if isinstance(operand, Span) and operand.encoding:
            operand = operand.text(MAX_NAME_LENGTH + 1)
        elif isinstance(operand, Span):
            operand = operand.window().read_at(0, _NAME_BYTES)
        if isinstance(operand, bytes):
            try:
                is_whole = len(operand) < _NAME_BYTES
                operand = codecs.utf_8_decode(operand, "strict", is_whole)[0]
            except UnicodeError:
                raise Damaged("a global's name is not UTF-8") from None
        if isinstance(operand, Global | Node):
            return None
        if not isinstance(operand, str):
            raise Damaged("a global's name is not a string")
        # Not an error yet: any long line of text that starts with `c` comes here.
        self.overlong_name |= len(operand) > MAX_NAME_LENGTH
        return str(operand[:MAX_NAME_LENGTH])
