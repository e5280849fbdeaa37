"""Inert stand-ins for what a loader would build. None of them is ever imported or called."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from typing import Any

from picklegate.core.blobs import Blob, BytesBlob, Sequential, Window
from picklegate.core.errors import Damaged
from picklegate.core.names import canonical
from picklegate.core.sightings import Sighting, Use

OPAQUE = object()  # a list, dict, set or number that was not kept
FORGOTTEN = object()  # any value but a global, dropped from a long pickle's memo
PLAIN_CONTAINERS = ("list", "dict", "set")  # as a Node's maker
LONG_BATCH = 200  # items; after so many, more of the same are likely
_LATIN1 = ("latin1", "latin-1")


class NotKept(Exception):
    """Something depends on a value that was dropped, so the reading must start again."""


def require_kept(*values: object) -> None:
    for value in values:
        if value is FORGOTTEN:
            raise NotKept


class Global:
    """A name that the loader would import, with a tally of what the pickle does with it.

    Each time it reaches the stack adds to `loose`, and each use that is understood takes one
    away. Whatever remains was passed or stored, however deep in a structure.
    """

    def __init__(
        self,
        module: str,
        name: str,
        offset: int,
        owner: Global | None,
        resolved: bool,
        python2: bool,
    ) -> None:
        self.module, self.name, self.offset = module, name, offset
        self.owner, self.resolved, self.python2 = owner, resolved, python2
        self.dotted = f"{module}.{name}"
        self.canonical = canonical(self.dotted, python2)
        self.uses: set[Use] = set()
        self.handed: set[tuple[int, str | None]] = set()
        self.loose = 0
        self.is_special = False  # what a call of it means depends on the arguments' values
        # These stand for each instance whose details are not kept: as made; with items that
        # could pass for its methods; and once it has been given state or taken from the memo.
        self.new_instance, self.hooked_instance, self.old_instance = (Node(self) for _ in range(3))

    def use(self, how: Use) -> None:
        self.uses.add(how)
        self.loose -= 1

    def sighting(self, member: str | None) -> Sighting:
        held: list[Use] = ["held"] if self.loose > 0 else []
        return Sighting(
            self.module,
            self.name,
            self.canonical,
            member,
            self.offset,
            frozenset([*self.uses, *held]),
            self.owner.canonical if self.owner else None,
            self.resolved,
            frozenset(self.handed),
        )


class Node:
    """A container or a call's result, with all that the pickle later did to it.

    `maker` is a Global, another value that was called, or one of "list", "dict", "set",
    "bytearray" and "persistent". Keys stay in a flat list, since hashing a crafted one can hang.
    """

    __slots__ = ("args", "is_shared", "items", "maker", "pairs", "states")

    def __init__(self, maker: object, args: Any = ()) -> None:
        self.maker, self.args = maker, args
        self.is_shared = False  # it was fetched again, so a call may have got hold of it
        # Lists, once there is something in them. `pairs` is key, value, key, value.
        self.items: Any = ()
        self.pairs: Any = ()
        self.states: Any = ()

    @property
    def kind(self) -> str:
        if isinstance(self.maker, Global):
            return self.maker.canonical
        return self.maker if isinstance(self.maker, str) else "?"

    def entries(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.pairs[::2], self.pairs[1::2], strict=True)

    def fields(self) -> dict[str, Any]:
        return {key: value for key, value in self.entries() if isinstance(key, str)}


COMPUTED = Node("computed")  # a value that only the loader could know
PERSISTENT = Node("persistent")  # what a loader keeps outside the pickle, such as a storage


class Py2String(str):
    """A Python 2 `str`, which may be text or bytes. Each character is one byte."""


class Span:
    """A long argument, left where it lies. `encoding` is None for bytes."""

    __slots__ = ("blob", "encoding", "length", "offset")

    def __init__(self, blob: Blob, offset: int, length: int, encoding: str | None = None) -> None:
        self.blob, self.offset, self.length, self.encoding = blob, offset, length, encoding

    def window(self) -> Window:
        return Window(self.blob, self.offset, self.length)

    def text(self, limit: int | None = None) -> str:
        data = self.blob.read_at(self.offset, min(limit or self.length, self.length))
        return data.decode(self.encoding or "latin-1", "replace")

    def as_latin1(self) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(self.encoding or "latin-1")()
        try:
            for chunk in self.window().chunks():
                yield decoder.decode(chunk).encode("latin-1")
            yield decoder.decode(b"", True).encode("latin-1")
        except UnicodeError:
            raise Damaged("text that stands for bytes is not Latin-1") from None


def may_be_callable(value: object) -> bool:
    return type(value) in (Global, Node) or value is FORGOTTEN


def fails_in_every_loader(callee: object, args: object) -> bool:
    """Whether a call certainly ends the loading, so that nothing after it can matter.

    Python's unpickler takes any iterable for the arguments, and pandas rescues a failed call
    whose first argument is a class.
    """
    if args is None or isinstance(args, int | float):
        return True
    if may_be_callable(callee):
        return False
    first = args[0] if type(args) is tuple and args else args
    return first is None or isinstance(first, int | float | str | bytes | tuple | Span)


def is_kind(value: object, *kinds: str) -> bool:
    return isinstance(value, Node) and value.kind in kinds


def is_constant_bytes(value: Any) -> bool:
    """Whether this is a `bytes` whose content is certain. A bytearray's is not: it can change."""
    if is_kind(value, "_codecs.encode"):
        args = value.args
        if len(args) != 2 or args[1] not in _LATIN1:
            return False
        if isinstance(args[0], Span):
            return args[0].encoding in ("utf-8", "raw-unicode-escape")
        # Each loader decodes a Python 2 string in its own way.
        is_text = type(args[0]) is str or (type(args[0]) is Py2String and args[0].isascii())
        return is_text and _is_latin1(args[0])
    return type(value) is bytes or (isinstance(value, Span) and value.encoding is None)


def identity_of_bytes(value: Any) -> object:
    """The same for the same constant bytes, in every reading of a pickle."""
    value = value.args[0] if type(value) is Node else value
    return (value.offset, value.length) if type(value) is Span else value


def _is_latin1(text: str) -> bool:
    return len(text.encode("latin-1", "ignore")) == len(text)


def open_bytes(value: Any) -> Blob:
    """The bytes that a value stands for, in whichever way its protocol spells them."""
    if is_kind(value, "bytearray", "builtins.bytearray", "builtins.bytes"):
        value = value.args[0] if value.args else b""
    if is_kind(value, "_codecs.encode") and is_constant_bytes(value):
        value = value.args[0]
    if isinstance(value, Span):
        return (
            value.window() if value.encoding in (None, "latin-1") else Sequential(value.as_latin1)
        )
    if isinstance(value, str) and _is_latin1(value):
        value = value.encode("latin-1")
    if not isinstance(value, bytes):
        raise Damaged("the bytes of a value are not in the file")
    return BytesBlob(value)
