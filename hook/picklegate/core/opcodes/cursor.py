"""Split a blob into opcodes and their arguments, in constant memory, and decode the arguments.

Contract: nothing is allocated from a length that the file declares. An argument longer than
`longest_inline` is stepped over, and returned as a Span.

From protocol 4 on, opcodes come in frames: FRAME, a length, and that many bytes. No writer lets an
opcode cross the end of a frame. If one does, the C unpickler drops the rest of the frame and reads
on after it, while other loaders do not. The cursor then sets `broken_frame`, and the file fails.
"""

import codecs
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from picklegate.core.blobs import Blob
from picklegate.core.errors import Damaged, LimitExceeded
from picklegate.core.opcodes.table import BARE, COUNTED, FIXED, LINES, OPCODES, Opcode
from picklegate.core.opcodes.values import UNREAD, Node, Py2String, Span

Argument = bytes | Span

_LONGEST_INDEX = 4000  # bytes; `int` refuses more than 4,300 digits
# Reads start small, since most pickles are, and grow fourfold each time.
_SMALLEST_READ = 2048
_LARGEST_READ = 1 << 18


class Cursor:
    def __init__(self, blob: Blob, position: int, longest_inline: int) -> None:
        self.blob = blob
        self.broken_frame = False
        self.opcode_start = position  # where `next` last began
        self.longest_inline = longest_inline
        self._frame_end: int | None = None  # an offset in the blob
        self._buffer = b""
        self._base = position  # the offset in the blob of the buffer's first byte
        self._index = 0  # of the next byte in the buffer
        self._safe_end = 0  # before this index, neither the buffer nor the frame ends
        self._read_size = _SMALLEST_READ

    @property
    def position(self) -> int:
        return self._base + self._index

    def seek(self, position: int) -> None:
        is_buffered = 0 <= position - self._base <= len(self._buffer)
        if not is_buffered:
            self._buffer = b""
            self._base = position
            self._read_size = _SMALLEST_READ
        self._index = position - self._base
        self._safe_end = 0

    def bookmark(self) -> dict[str, Any]:
        return dict(vars(self))

    def roll_back(self, bookmark: dict[str, Any]) -> None:
        vars(self).update(bookmark)

    def peek(self, count: int) -> bytes:
        """The next `count` bytes, or as many as are left."""
        if self._index + count > len(self._buffer):
            self._refill(count)
        return self._buffer[self._index : self._index + count]

    def take(self, count: int) -> bytes:
        data = self._buffer[self._index : self._index + count]
        if len(data) < count:
            data = self.peek(count)
            if len(data) < count:
                raise self._ends_early()
        self._index += count
        return data

    def step_over(self, length: int) -> Span:
        span = Span(self.blob, self.position, length)
        if not self.blob.reaches(span.offset + length):
            raise self._ends_early()
        self.seek(span.offset + length)
        return span

    def next(self) -> tuple[Opcode, Any]:
        """Read one opcode. Its argument is None, bytes, a Span, or a pair of lines."""
        self.opcode_start = self._base + self._index
        if self._index >= self._safe_end:
            self._prepare()
        byte = self._buffer[self._index]
        opcode = OPCODES.get(byte)
        if opcode is None:
            raise Damaged(f"byte 0x{byte:02x} is no pickle opcode")
        self._index += 1

        if opcode.layout == BARE:
            return opcode, None
        if opcode.layout == FIXED:
            return opcode, self.take(opcode.width)
        if opcode.layout == COUNTED:
            length = int.from_bytes(self.take(opcode.width), "little")
            if length > self.longest_inline:
                return opcode, self.step_over(length)
            return opcode, self.take(length)
        return opcode, self._lines(opcode)

    def window(self) -> tuple[bytes, int, int, int]:
        """For reading opcodes in bulk: a buffer, a start and an end in it, and its own offset."""
        self.peek(_SMALLEST_READ)
        self._prepare()
        return self._buffer, self._index, self._safe_end, self._base

    def enter_frame(self, length: bytes) -> None:
        self.leave_frame()
        self._frame_end = self.position + int.from_bytes(length, "little")

    def leave_frame(self) -> bool:
        """Call this where a frame has to end. Returns whether one ends elsewhere."""
        end = self._frame_end
        self._frame_end = None
        self._safe_end = 0
        if end is None or end == self.position:
            return False
        # A loader that skips to the frame's end finds something to read only if the file goes on.
        if self.blob.reaches(end + 1):
            self.broken_frame = True
        return True

    def break_off(self) -> None:
        """Call this when an opcode failed. If it crossed a frame's end, some loader may go on."""
        if self._frame_end is not None and self.position > self._frame_end:
            self.broken_frame = True

    def _ends_early(self) -> Damaged:
        self.leave_frame()
        return Damaged("the pickle breaks off before its end")

    def _refill(self, count: int) -> None:
        self._buffer = self._buffer[self._index :]
        self._base += self._index
        self._index = 0
        self._safe_end = 0
        end = self._base + len(self._buffer)
        self._buffer += self.blob.read_at(end, max(count, self._read_size))
        self._read_size = min(self._read_size * 4, _LARGEST_READ)

    def _prepare(self) -> None:
        """Make the next opcode readable, and note how far that holds for those after it."""
        if self._frame_end is not None and self.position >= self._frame_end:
            self.leave_frame()
        if not self.peek(1):
            raise self._ends_early()
        self._safe_end = len(self._buffer)
        if self._frame_end is not None:
            self._safe_end = min(self._safe_end, self._frame_end - self._base)

    def _lines(self, opcode: Opcode) -> Any:
        if opcode.name == "PERSID":
            # Every zip starts with this opcode's letter. Do not search its weights for a line end.
            first_line = self.peek(256).partition(b"\n")[0]
            if not first_line.isascii():
                raise Damaged("a persistent id is not ASCII")
        first = self._line(may_end_the_file=False)
        if opcode.width == 1:
            return first
        # At the end of the file, Python's own unpickler takes the last byte for the line end. INST
        # has then made its call before the loader finds that nothing follows.
        second = self._line(may_end_the_file=opcode.name == "INST")
        return first, second

    def _line(self, *, may_end_the_file: bool) -> bytes | Span:
        line, newline, _ = self.peek(self.longest_inline + 1).partition(b"\n")
        if newline:
            self._index += len(line) + 1
            return line

        start = self.position
        found_newline = False
        while not found_newline and self.peek(1):
            newline_at = self._buffer.find(b"\n", self._index)
            found_newline = newline_at >= 0
            self._index = newline_at + 1 if found_newline else len(self._buffer)
        ends_the_file = may_end_the_file and self.position > start
        if not found_newline and not ends_the_file:
            raise self._ends_early()
        return Span(self.blob, start, self.position - 1 - start)


# Each decoder takes whatever any loader takes, or a reading could stop where a loader goes on. It
# raises ValueError for an argument that none takes.


def memo_index(opcode: Opcode, argument: Any) -> int:
    if opcode.layout != LINES:
        return int.from_bytes(argument, "little")
    if isinstance(argument, Span):
        # Padding can make a small index long, and the C unpickler stops reading it at a NUL.
        argument = argument.window().read_at(0, _LONGEST_INDEX)
        if not argument.strip(b"0123456789_+ \t\r\v\f"):
            raise LimitExceeded("a memo index is padded past the length limit")
    index = int(_parse_integer(argument))
    if index < 0:
        raise ValueError("a memo index is negative")
    return index


def _digits(line: bytes) -> bytes:
    # The C unpickler parses a number as a C string, so it stops at a NUL.
    return line.partition(b"\0")[0].strip() or b"0"


def _parse_integer(line: bytes) -> int:
    digits = _digits(line).rstrip(b"Ll")
    try:
        return int(digits, 0)  # loaders take `0x10` too
    except ValueError:
        return int(digits)  # leading zeros


def _integer_line(line: bytes) -> int:
    if line in (b"00", b"01"):
        return line == b"01"  # as protocol 0 writes False and True
    return _parse_integer(line)


def _signed_integer(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


def _number(parse: Callable[[bytes], object], data: Argument) -> object:
    if isinstance(data, Span):
        return UNREAD
    return parse(data)


def _quoted_string(line: Argument) -> object:
    """Python 2's `repr` of a string, such as `'caf\\xe9'`."""
    if isinstance(line, Span):
        return Span(line.blob, line.offset + 1, line.length - 2, "unicode-escape")
    line = line.rstrip()
    is_quoted = len(line) >= 2 and line[0] == line[-1] and line[0] in b"'\""
    if not is_quoted:
        raise ValueError("a string has no quotes")
    unescaped: Any = codecs.escape_decode(line[1:-1])[0]
    return Py2String(unescaped, "latin-1")


def _text(encoding: str, kind: type[str], data: Argument) -> object:
    if isinstance(data, Span):
        data.encoding = encoding
        return data
    return kind(data, encoding, "surrogatepass")


DECODERS: dict[str, Callable[[Any], object]] = {
    "NONE": lambda _: None,
    "NEWTRUE": lambda _: True,
    "NEWFALSE": lambda _: False,
    "EMPTY_TUPLE": lambda _: (),
    "NEXT_BUFFER": lambda _: UNREAD,
    "INT": partial(_number, _integer_line),
    "LONG": partial(_number, _integer_line),
    "BININT1": lambda data: data[0],
    "BININT2": lambda data: int.from_bytes(data, "little"),
    "BININT": _signed_integer,
    "LONG1": partial(_number, _signed_integer),
    "LONG4": partial(_number, _signed_integer),
    "FLOAT": partial(_number, lambda line: float(_digits(line))),
    "BINFLOAT": lambda data: struct.unpack(">d", data)[0],
    "STRING": _quoted_string,
    "BINSTRING": partial(_text, "latin-1", Py2String),
    "SHORT_BINSTRING": partial(_text, "latin-1", Py2String),
    "UNICODE": partial(_text, "raw-unicode-escape", str),
    "BINUNICODE": partial(_text, "utf-8", str),
    "SHORT_BINUNICODE": partial(_text, "utf-8", str),
    "BINUNICODE8": partial(_text, "utf-8", str),
    "BINBYTES": lambda data: data,
    "SHORT_BINBYTES": lambda data: data,
    "BINBYTES8": lambda data: data,
    "BYTEARRAY8": lambda data: Node("bytearray", (data,)),
}
