"""Inert stand-ins for what a loader would build. None of them is ever imported or called.

A value on the machine's stack is one of these:

- None, a bool, a number, a short string, short bytes or a tuple, as itself;
- a `Span`, for a long string or long bytes;
- a `Global`, for a name that the loader would import;
- a `Node`, for a container or for the result of a call;
- one of the placeholders below, for a value whose details are not kept.

Invariant: a Global is always itself. No placeholder ever stands for one.
"""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from typing import Any, Literal

from picklegate.core.blobs import Blob, Window
from picklegate.core.errors import Damaged
from picklegate.core.names import canonical
from picklegate.core.policy import catalog
from picklegate.core.sightings import Use

DROPPED = object()  # a list, dict or set whose contents were not kept
FORGOTTEN = object()  # any plain data, removed from a long pickle's stack or memo
UNREAD = object()  # a number with very many digits, or a buffer that lies outside the pickle

# The helpers that create an instance of their first argument.
CREATORS = ("copyreg.__newobj__", "copyreg.__newobj_ex__", "copyreg._reconstructor")

# The makers of the Nodes that are data, and no call's result.
PLAIN_CONTAINERS = ("list", "dict", "set", "bytearray")

# How far along an object is that the reader does not keep. See mutations.py.
Stage = Literal["fresh", "hooked", "finished"]


class NotKept(Exception):
    """Something depends on a value that was not kept, so the reading must start again."""


class Global:
    """A name that the loader would import, and what the pickle has done with it so far."""

    def __init__(
        self,
        module: str,
        name: str,
        offset: int,
        *,
        owner: Global | None,
        resolved: bool,
        python2: bool,
    ) -> None:
        self.module = module
        self.name = name
        self.offset = offset
        self.owner = owner  # the global that `getattr` took it from
        self.resolved = resolved  # False if only the loader could know the name
        self.python2 = python2
        self.dotted = f"{module}.{name}"
        self.canonical = canonical(self.dotted, python2)
        self.default_marks = catalog.default_marks(self.canonical)
        self.is_creator = self.canonical in CREATORS
        marks = self.default_marks
        self.takes_attributes = marks is not None and marks.attributes
        self.makes_arrays = marks is not None and marks.takes.get(0) == "array"

        self.uses: set[Use] = set()
        self.handed: set[tuple[int, str | None]] = set()
        # A million objects that this global makes share these three Nodes, unless they are kept.
        self.stand_ins: dict[Stage, Node] = {
            "fresh": Node(self, stage="fresh"),
            "hooked": Node(self, stage="hooked"),
            "finished": Node(self, stage="finished"),
        }


class Node:
    """A container or a call's result, with all that the pickle later did to it.

    `maker` is the Global that was called, a tuple around another value that was called, or a word:
    one of PLAIN_CONTAINERS, "persistent", "keywords" or "computed".
    """

    __slots__ = ("args", "is_frozen", "is_shared", "items", "maker", "pairs", "stage", "states")

    def __init__(self, maker: object, args: Any = (), stage: Stage | None = None) -> None:
        self.maker = maker
        self.args = args
        self.stage = stage  # None, unless this stands in for many objects that are not kept
        self.is_shared = False  # it was fetched again, so a call may have got hold of it
        self.is_frozen = False  # it was checked, and an object goes on reading it
        # These become lists once there is something in them.
        self.items: Any = ()
        self.pairs: Any = ()  # key, value, key, value; hashing a crafted key could hang
        self.states: Any = ()

    @property
    def kind(self) -> str:
        """The maker's canonical name or word."""
        if isinstance(self.maker, Global):
            return self.maker.canonical
        if isinstance(self.maker, str):
            return self.maker
        return "?"

    def entries(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.pairs[::2], self.pairs[1::2], strict=True)

    def fields(self) -> dict[str, Any]:
        """The entries whose keys are strings."""
        return {key: value for key, value in self.entries() if isinstance(key, str)}


COMPUTED = Node("computed")  # the result of a call that could not be followed
PERSISTENT = Node("persistent")  # what a loader keeps outside the pickle, such as a storage


class Py2String(str):
    """A Python 2 `str`, which may be text or bytes. Each character is one byte."""


class Span:
    """A long argument, left where it lies in the file. `encoding` is None for bytes."""

    __slots__ = ("blob", "encoding", "length", "offset")

    def __init__(self, blob: Blob, offset: int, length: int, encoding: str | None = None) -> None:
        self.blob = blob
        self.offset = offset
        self.length = length
        self.encoding = encoding

    def window(self) -> Window:
        return Window(self.blob, self.offset, self.length)

    def text(self, limit: int | None = None) -> str:
        """The text of its first `limit` bytes, with any that do not decode replaced."""
        data = self.window().read_at(0, limit or self.length)
        return data.decode(self.encoding or "latin-1", "replace")

    def as_latin1(self) -> Iterator[bytes]:
        """The bytes that its text stands for, at one byte a character."""
        decoder = codecs.getincrementaldecoder(self.encoding or "latin-1")()
        try:
            for chunk in self.window().chunks():
                yield decoder.decode(chunk).encode("latin-1")
            yield decoder.decode(b"", final=True).encode("latin-1")
        except UnicodeError:
            raise Damaged("text that stands for bytes is not Latin-1") from None


def is_kind(value: object, *kinds: str) -> bool:
    return isinstance(value, Node) and value.kind in kinds


def is_object(value: object) -> bool:
    """Whether a value is something that code made, as against plain data or a global."""
    return type(value) is Node and value.maker not in PLAIN_CONTAINERS


def is_array(value: object) -> bool:
    """Whether a value is an array that one of numpy's own functions made, to be given its state."""
    return type(value) is Node and type(value.maker) is Global and value.maker.makes_arrays


def require_kept(*values: object) -> None:
    """Start the reading again unless it is known what type each of these values has."""
    for value in values:
        if value is FORGOTTEN:
            raise NotKept


def require_details(*values: object) -> None:
    """Start the reading again unless it is also known what each of these values holds."""
    for value in values:
        if value is FORGOTTEN or value is DROPPED:
            raise NotKept
        if type(value) is Node and value.stage is not None:
            raise NotKept
