"""Inert stand-ins for what a loader would build. None of them is ever imported or called.

A value on the machine's stack is one of these:

- None, a bool, a number, a short string, short bytes or a tuple, as itself;
- a `Span`, for a long string or long bytes;
- a `Global`, for a name that the loader would import;
- a `Node`, for a container or for the result of a call;
- a `CountedList` or one of the placeholders below, for a value whose details are not kept.

Invariant: a Global is always itself. No placeholder ever stands for one.
"""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from typing import Any, Literal

from picklegate.core.blobs import Blob, BytesBlob, Sequential, Window
from picklegate.core.errors import Damaged
from picklegate.core.names import canonical
from picklegate.core.opcodes.table import FIRST_BYTES
from picklegate.core.policy import catalog
from picklegate.core.records import Use

DROPPED = object()  # a list, dict or set whose contents were not kept
FORGOTTEN = object()  # any plain data, removed from a long pickle's stack or memo
UNREAD = object()  # a number with very many digits, or a buffer that lies outside the pickle

# The helpers that create an instance of their first argument.
CREATORS = ("copyreg.__newobj__", "copyreg.__newobj_ex__", "copyreg._reconstructor")
# joblib pickles one of these in place of each array. See joblib.py.
WRAPPERS = (
    "joblib.numpy_pickle.NumpyArrayWrapper",
    "sklearn.externals.joblib.numpy_pickle.NumpyArrayWrapper",
)
ALIGNMENT = "numpy_array_alignment_bytes"  # a field that joblib writes since 1.2
WRAPPER_FIELDS = {"subclass", "shape", "order", "dtype", "allow_mmap", ALIGNMENT}

DTYPE = "numpy.dtype"
ENCODE = "_codecs.encode"
BYTES_CLASSES = ("builtins.bytearray", "builtins.bytes")
LATIN1_NAMES = ("latin1", "latin-1")
_TEXT_ENCODINGS = ("utf-8", "raw-unicode-escape")  # any other Span is bytes, or Python 2's `str`

# Each of torch's storage classes, with its dtype and bytes per element.
TORCH_STORAGES = {
    "DoubleStorage": ("float64", 8),
    "FloatStorage": ("float32", 4),
    "HalfStorage": ("float16", 2),
    "BFloat16Storage": ("bfloat16", 2),
    "LongStorage": ("int64", 8),
    "IntStorage": ("int32", 4),
    "ShortStorage": ("int16", 2),
    "CharStorage": ("int8", 1),
    "ByteStorage": ("uint8", 1),
    "BoolStorage": ("bool", 1),
    "ComplexFloatStorage": ("complex64", 8),
    "ComplexDoubleStorage": ("complex128", 16),
    "QInt8Storage": ("qint8", 1),
    "QUInt8Storage": ("quint8", 1),
    "QInt32Storage": ("qint32", 4),
    "QUInt4x2Storage": ("quint4x2", 1),
    "QUInt2x4Storage": ("quint2x4", 1),
    "UntypedStorage": ("uint8", 1),
}

# The makers of the Nodes that are data, and no call's result.
PLAIN_CONTAINERS = ("list", "dict", "set", "bytearray")

# What has been done so far to an object that the reader does not keep. See state.py.
Stage = Literal["fresh", "hooked", "finished"]

# Each way to name a global has one of these: a line end, STACK_GLOBAL, or an extension code.
_NAMING_BYTES = frozenset(b"\n\x93\x82\x83\x84")


class NotKept(Exception):
    """Something depends on a value that was not kept, so the reading must start again."""


class Global:
    """A name that the loader would import, and what the pickle has done with it so far.

    The contents of lists and dicts are not kept, so whether it is stored in one is found out by
    counting. Each time it reaches the stack, its `tally` goes up. Each time it leaves the stack in
    a way that the reader understands, its tally goes down. Whatever remains went somewhere else:
    into a container, into an object's state, or out as the pickle's result.

        GLOBAL collections defaultdict    defaultdict: 1
        GLOBAL builtins list              list: 1
        TUPLE1
        REDUCE                            defaultdict: 0, called. list: 0, passed.
        GLOBAL builtins int               int: 1
        TUPLE2
        STOP                              int: 1, so it is stored.

    `is_held` can always be relied on, and so can `is_stored` for a default function. For other
    names `is_stored` can be wrongly false in a long pickle, so no rule uses it for them: memory.py
    may forget a call's tuple of arguments, and the globals in it are not counted if it is fetched.
    """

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

        self.tally = 0
        self.is_passed = False  # to a call, as an argument
        self.uses: set[Use] = set()
        self.handed: set[tuple[int, str | None]] = set()
        # A million objects that this global makes share these three Nodes, unless they are kept.
        self.stand_ins: dict[Stage, Node] = {
            "fresh": Node(self, stage="fresh"),
            "hooked": Node(self, stage="hooked"),
            "finished": Node(self, stage="finished"),
        }

    @property
    def is_stored(self) -> bool:
        return self.tally > 0

    @property
    def is_held(self) -> bool:
        """Whether anything got hold of it."""
        return self.is_passed or self.is_stored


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


class CountedList:
    """A list of which only the length is kept: the elements of an array of objects."""

    length = 0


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


class Memo:
    """The values that a pickle has numbered, so as to fetch them again.

    Picklers number them 0, 1, 2, and those go in a list. Any other goes in a dict.
    """

    def __init__(self) -> None:
        self.dense: list[Any] = []
        # The keys are the indexes in hex, since a file can choose numbers whose hashes collide.
        self.sparse: dict[str, Any] = {}

    def get(self, index: int) -> Any:
        if index < len(self.dense):
            return self.dense[index]
        if hex(index) not in self.sparse:
            raise Damaged(f"memo entry {index} is used before it is set")
        return self.sparse[hex(index)]

    def put(self, index: int, value: Any) -> None:
        if index < len(self.dense):
            self.dense[index] = value
        elif index == len(self.dense) and not self.sparse:
            self.dense.append(value)
        else:
            # From here on the list stays as long as it is, so that no index is in both.
            self.sparse[hex(index)] = value

    def put_next(self, value: Any) -> None:
        """MEMOIZE numbers a value by how many the memo holds, whatever their indexes."""
        self.put(len(self.dense) + len(self.sparse), value)


def is_kind(value: object, *kinds: str) -> bool:
    return isinstance(value, Node) and value.kind in kinds


def is_object(value: object) -> bool:
    """Whether a value is something that code made, as against plain data or a global."""
    return type(value) is Node and value.maker not in PLAIN_CONTAINERS


def is_array(value: object) -> bool:
    """Whether a value is an array that one of numpy's own functions made, to be given its state."""
    return type(value) is Node and type(value.maker) is Global and value.maker.makes_arrays


def is_wrapper(value: object) -> bool:
    return type(value) is Node and type(value.maker) is Global and value.maker.canonical in WRAPPERS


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


# From protocol 3 on, bytes have opcodes of their own. Before that they are written as text with one
# character for each byte, and a call that encodes it: `_codecs.encode("\x80...", "latin1")`.


def is_constant_bytes(value: Any) -> bool:
    """Whether a value is a `bytes` whose content is certain. A bytearray's can change."""
    if is_kind(value, ENCODE):
        return len(value.args) == 2 and value.args[1] in LATIN1_NAMES and _is_text(value.args[0])
    if isinstance(value, Span):
        return value.encoding is None
    return type(value) is bytes


def _is_text(value: Any) -> bool:
    """Whether every loader takes a value for the same text, which Latin-1 can encode."""
    if isinstance(value, Span):
        return value.encoding in _TEXT_ENCODINGS
    if type(value) is Py2String:
        return value.isascii()  # each loader decodes any other in its own way
    return type(value) is str and _fits_latin1(value)


def _fits_latin1(text: str) -> bool:
    return len(text.encode("latin-1", "ignore")) == len(text)


def spelling_of_bytes(value: Any) -> Any:
    """The string or bytes in the file from which a `bytes` or a `bytearray` is made."""
    if is_kind(value, "bytearray", *BYTES_CLASSES):
        value = value.args[0] if value.args else b""
    if is_kind(value, ENCODE) and is_constant_bytes(value):
        value = value.args[0]
    return value


def could_be_a_pickle(value: Any) -> bool:
    """Whether a value is bytes that could name a global. Long ones are not looked at."""
    kind = type(value)
    if kind is Node and value.args:
        value = spelling_of_bytes(value)
    elif kind is Span:
        return value.encoding not in _TEXT_ENCODINGS
    elif kind is not bytes and kind is not Py2String:
        return False

    if isinstance(value, str) and _fits_latin1(value):
        value = value.encode("latin-1")
    if type(value) is not bytes:
        return type(value) is Span
    return b"." in value and value[0] in FIRST_BYTES and not _NAMING_BYTES.isdisjoint(value)


def open_bytes(value: Any) -> Blob:
    value = spelling_of_bytes(value)
    if isinstance(value, Span):
        if value.encoding in (None, "latin-1"):
            return value.window()
        return Sequential(value.as_latin1)
    if isinstance(value, str) and _fits_latin1(value):
        return BytesBlob(value.encode("latin-1"))
    if isinstance(value, bytes):
        return BytesBlob(value)
    raise Damaged("the bytes of a value are not in the file")
