"""Decode the argument of each opcode that pushes a constant, and the memo's indexes.

Each decoder takes whatever any loader takes, or a reading could stop where a loader goes on. It
raises ValueError for an argument that none takes. A long argument arrives as a Span.
"""

import codecs
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

from picklegate.core.errors import LimitExceeded
from picklegate.core.opcodes.table import LINES, Opcode
from picklegate.core.opcodes.values import UNREAD, Node, Py2String, Span

Argument = bytes | Span

_LONGEST_INDEX = 4000  # bytes; `int` refuses more than 4,300 digits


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


def _integer_line(line: Argument) -> object:
    if isinstance(line, Span):
        return UNREAD
    if line in (b"00", b"01"):
        return line == b"01"  # as protocol 0 writes False and True
    return _parse_integer(line)


def _float_line(line: Argument) -> object:
    if isinstance(line, Span):
        return UNREAD
    return float(_digits(line))


def _signed_integer(data: Argument) -> object:
    if isinstance(data, Span):
        return UNREAD
    return int.from_bytes(data, "little", signed=True)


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
    "INT": _integer_line,
    "LONG": _integer_line,
    "BININT1": lambda data: data[0],
    "BININT2": lambda data: int.from_bytes(data, "little"),
    "BININT": _signed_integer,
    "LONG1": _signed_integer,
    "LONG4": _signed_integer,
    "FLOAT": _float_line,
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
