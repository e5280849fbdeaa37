"""How a pickle uses each global, found by loading it with stand-ins. Nothing is imported."""

import pickle
from collections import defaultdict
from typing import IO, Any, NamedTuple


class Named(NamedTuple):
    """Stands for a global."""

    name: str


class Made:
    """Stands for what a call returned. `maker` is the global that was called, if one was."""

    def __init__(self, maker: str | None = None) -> None:
        self.maker = maker


class Recorder(pickle._Unpickler):
    """Fills `uses` with "called", "changed" (given state or appended to), and "takes=N"."""

    dispatch = dict(pickle._Unpickler.dispatch)  # noqa: RUF012

    def __init__(self, file: IO[bytes], uses: defaultdict[str, set[str]]) -> None:
        super().__init__(file, encoding="latin1")
        self.uses = uses

    def find_class(self, module: str, name: str) -> Named:
        self.uses.setdefault(f"{module}.{name}", set())
        return Named(f"{module}.{name}")

    def persistent_load(self, _: object) -> Made:
        return Made()

    def call(self, callee: Any, arguments: Any, *, is_bare: bool = False) -> Any:
        """Record a call. A bare one creates an instance without running its constructor."""
        if type(callee) is not Named:
            return Made()
        if type(arguments) is not tuple:
            arguments = ()
        if not is_bare:
            self.uses[callee.name].add("called")
        for position, argument in enumerate(arguments):
            if type(argument) is Named:
                self.uses[callee.name].add(f"takes={position}")
        if arguments and type(arguments[0]) is Named:
            return self._follow_helper(callee.name, *arguments)
        return Made(callee.name)

    def _follow_helper(self, helper: str, first: Named, *rest: Any) -> Any:
        """Record what one of pickle's or torch's helpers does with the global that it is handed."""
        short = helper.rpartition(".")[2]
        if short == "getattr":
            return self.find_class(first.name, rest[0])
        if short == "_reconstructor":
            base = rest[0]
            self.call(base, (), is_bare=base.name.endswith(".object"))
            return self.call(first, (), is_bare=True)
        if short == "__newobj__":
            return self.call(first, (), is_bare=not rest)
        if short.startswith("_rebuild_from_type"):
            self.call(first, rest[1])
        return Made(helper)

    def _instantiate(self, kind: Any, arguments: list[Any]) -> None:
        self.append(self.call(kind, tuple(arguments), is_bare=not arguments))

    def load_reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self.call(self.stack[-1], arguments)

    def load_newobj(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self.call(self.stack[-1], arguments, is_bare=not arguments)

    def load_newobj_ex(self) -> None:
        keywords = self.stack.pop()
        arguments = self.stack.pop()
        self.stack[-1] = self.call(self.stack[-1], arguments, is_bare=not (arguments or keywords))

    def load_build(self) -> None:
        self.stack.pop()
        self._note_change()

    def load_appends(self) -> None:
        self.pop_mark()
        self._note_change()

    def load_setitem(self) -> None:
        del self.stack[-2:]

    def _note_change(self) -> None:
        if type(self.stack[-1]) is Made and self.stack[-1].maker:
            self.uses[self.stack[-1].maker].add("changed")

    dispatch[pickle.REDUCE[0]] = load_reduce
    dispatch[pickle.NEWOBJ[0]] = load_newobj
    dispatch[pickle.NEWOBJ_EX[0]] = load_newobj_ex
    dispatch[pickle.BUILD[0]] = dispatch[pickle.APPEND[0]] = load_build
    dispatch[pickle.APPENDS[0]] = load_appends
    dispatch[pickle.SETITEM[0]] = load_setitem
    dispatch[pickle.SETITEMS[0]] = pickle._Unpickler.pop_mark
