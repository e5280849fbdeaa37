"""How a pickle uses each global, found by loading it with stand-ins. Nothing is imported."""

import pickle
from collections import defaultdict
from typing import IO, Any, NamedTuple


class Named(NamedTuple):
    name: str


class Made:
    def __init__(self, maker: str) -> None:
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
        return Made("")

    def call(self, callee: Any, arguments: Any, bare: bool = False) -> Any:
        if type(callee) is not Named:
            return Made("")
        name, short = callee.name, callee.name.rpartition(".")[2]
        if not bare:
            self.uses[name].add("called")
        arguments = arguments if type(arguments) is tuple else ()
        handed = {at: each for at, each in enumerate(arguments) if type(each) is Named}
        self.uses[name] |= {f"takes={at}" for at in handed}
        if short == "getattr" and 0 in handed:
            return self.find_class(handed[0].name, arguments[1])
        if short == "_reconstructor":
            self.call(arguments[1], (), bare=arguments[1].name.endswith(".object"))
        if short in ("_reconstructor", "__newobj__") and 0 in handed:
            return self.call(arguments[0], (), bare=short != "__newobj__" or len(arguments) == 1)
        if short.startswith("_rebuild_from_type"):
            self.call(arguments[0], arguments[2])
        return Made(name)

    def _instantiate(self, kind: Any, arguments: list[Any]) -> None:
        self.append(self.call(kind, tuple(arguments), bare=not arguments))

    def load_reduce(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self.call(self.stack[-1], arguments)

    def load_newobj(self) -> None:
        arguments = self.stack.pop()
        self.stack[-1] = self.call(self.stack[-1], arguments, bare=not arguments)

    def load_newobj_ex(self) -> None:
        keywords, arguments = self.stack.pop(), self.stack.pop()
        self.stack[-1] = self.call(self.stack[-1], arguments, bare=not (arguments or keywords))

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
