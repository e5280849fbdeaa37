"""The globals that a reading has met, and what each call of one amounts to."""

from collections.abc import Container
from typing import Any

from picklegate.core.budget import MAX_GLOBALS, MAX_NAME_LENGTH
from picklegate.core.errors import Damaged, LimitExceeded
from picklegate.core.names import GETATTR, LOAD_FROM_BYTES, is_dunder
from picklegate.core.opcodes.joblib import WRAPPERS
from picklegate.core.opcodes.values import COMPUTED, Global, Node, Span, is_constant_bytes

# The results of these decide where the next opcode is, or what a nested file holds.
_ALWAYS_KEPT = {"numpy.dtype", "_codecs.encode", *WRAPPERS}
_ALWAYS_WATCHED = {GETATTR, LOAD_FROM_BYTES, *WRAPPERS}


class Calls:
    def __init__(self, watched: Container[str] = ()) -> None:
        self._watched = watched
        self.globals: dict[tuple[str, str, bool, bool], Global] = {}
        self.touched: set[Global] = set()  # since the caller last cleared it
        self.nested_files: dict[int, tuple[int, Any]] = {}  # by identity: offset and bytes
        self.overlong_name = False

    def is_watched(self, found: Global) -> bool:
        """Whether the verdict on a global depends on how it is used."""
        return found.canonical in _ALWAYS_WATCHED or found.canonical in self._watched

    def name(self, module: object, name: object, offset: int) -> Global:
        module_text, name_text = self._spelling(module), self._spelling(name)
        if module_text is None or name_text is None:
            return self._register(module_text or "?", name_text or "?", offset, resolved=False)
        return self._register(module_text, name_text, offset)

    def extension(self, number: int, offset: int) -> Global:
        return self._register("?", f"extension {number}", offset, resolved=False)

    def assume_called(self) -> None:
        """Part of the pickle was skimmed, so the worst is assumed of what it names."""
        for found in self.touched:
            if not self.is_watched(found):
                found.uses.add("called")

    def call(self, callee: Any, args: Any, offset: int, bare: bool, keep: bool) -> Any:
        if type(callee) is not Global:
            return Node((callee,), args) if keep else COMPUTED
        name = callee.canonical
        if name == GETATTR:
            return self._get_attribute(callee, args, offset)
        if name == LOAD_FROM_BYTES:
            certain = type(args) is tuple and len(args) == 1 and is_constant_bytes(args[0])
            callee.use("called" if certain else "irregular")
            if certain:
                self.nested_files[id(args[0])] = (offset, args[0])
        else:
            callee.use("instantiated" if bare else "called")
        if created := _created_by_helper(name, args):
            callee, args = created, ()
            callee.use("instantiated")
        kept = keep or callee.canonical in _ALWAYS_KEPT
        return Node(callee, args) if kept else callee.any_instance

    def _get_attribute(self, getter: Global, args: Any, offset: int) -> object:
        owner, attribute = args if type(args) is tuple and len(args) == 2 else (None, None)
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
            getter.use("irregular")
            return COMPUTED
        getter.use("called")
        found = self._register(owner.module, f"{owner.name}.{attribute}", offset, owner)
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
        key = (module, name, owner is None, resolved)
        found = self.globals.get(key)
        if found is None:
            if len(self.globals) >= MAX_GLOBALS:
                raise LimitExceeded(f"it names more than the limit of {MAX_GLOBALS:,} globals")
            found = self.globals[key] = Global(module, name, offset, owner, resolved)
        self.touched.add(found)
        return found

    def _spelling(self, operand: object) -> str | None:
        """A name's text, or None if only the loader could know it."""
        if isinstance(operand, Span):
            operand = operand.text(MAX_NAME_LENGTH + 1)
        elif isinstance(operand, bytes):
            try:
                operand = operand.decode()
            except UnicodeError:
                raise Damaged("a global's name is not UTF-8") from None
        if isinstance(operand, Global | Node):
            return None
        if not isinstance(operand, str):
            raise Damaged("a global's name is not a string")
        # Not an error yet: any long line of text that starts with `c` comes here.
        self.overlong_name |= len(operand) > MAX_NAME_LENGTH
        return str(operand[:MAX_NAME_LENGTH])


def _created_by_helper(helper: str, args: Any) -> Global | None:
    """The class of a bare instance made as protocols 0 and 1 make them, through copyreg."""
    if type(args) is not tuple or not args or type(args[0]) is not Global:
        return None
    if helper == "copyreg.__newobj__" and len(args) == 1:
        return args[0]
    if helper == "copyreg._reconstructor" and len(args) == 3 and type(args[1]) is Global:
        return args[0] if args[1].canonical == "builtins.object" else None
    return None
