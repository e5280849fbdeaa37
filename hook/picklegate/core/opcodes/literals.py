"""Decode the argument of each opcode that pushes a constant.

Each decoder takes whatever any loader takes, or a reading could stop where a loader goes on.
"""

import codecs
import struct
from collections.abc import Callable
from typing import Any

from picklegate.core.errors import LimitExceeded
from picklegate.core.opcodes.values import OPAQUE, Node, Py2String, Span

Argument = bytes | Span


def _digits(line: Argument) -> bytes:
    if isinstance(line, Span):
        # Only a memo index comes here. Padding can make a small one long.
        line = line.window().read_at(0, 4000)
        if not line.strip(b"0123456789_+ \t\r\v\f"):
            raise LimitExceeded("a memo index is padded past the length limit")
    # The C unpickler parses these as C strings, so it stops at a NUL.
    return line.partition(b"\0")[0].strip() or b"0"


def integer_line(line: Argument) -> int:
    if line in (b"00", b"01"):
        return line == b"01"
    digits = _digits(line).rstrip(b"Ll")
    try:
        return int(digits, 0)
    except ValueError:
        return int(digits)


def _number(parse: Callable[[Argument], object]) -> Callable[[Argument], object]:
    return lambda line: OPAQUE if isinstance(line, Span) else parse(line)


def _signed(data: Argument) -> object:
    return OPAQUE if isinstance(data, Span) else int.from_bytes(data, "little", signed=True)


def _quoted(line: Argument) -> object:
    if isinstance(line, Span):
        return Span(line.blob, line.offset + 1, line.length - 2, "unicode-escape")
    line = line.rstrip()
    if len(line) < 2 or line[0] != line[-1] or line[0] not in b"'\"":
        raise ValueError("a string has no quotes")
    unescaped: Any = codecs.escape_decode(line[1:-1])[0]
    return Py2String(unescaped, "latin-1")


def _text(encoding: str, kind: type[str] = str) -> Callable[[Argument], object]:
    def decode(data: Argument) -> object:
        if isinstance(data, Span):
            data.encoding = encoding
            return data
        return kind(data, encoding, "surrogatepass")

    return decode


DECODERS: dict[str, Callable[[Any], object]] = {
    "NONE": lambda _: None,
    "NEWTRUE": lambda _: True,
    "NEWFALSE": lambda _: False,
    "EMPTY_TUPLE": lambda _: (),
    "NEXT_BUFFER": lambda _: OPAQUE,
    **dict.fromkeys(["INT", "LONG"], _number(integer_line)),
    "BININT1": lambda data: data[0],
    "BININT2": lambda data: data[0] | data[1] << 8,
    **dict.fromkeys(["BININT", "LONG1", "LONG4"], _signed),
    "FLOAT": _number(lambda line: float(_digits(line))),
    "BINFLOAT": lambda data: struct.unpack(">d", data)[0],
    "STRING": _quoted,
    **dict.fromkeys(["BINSTRING", "SHORT_BINSTRING"], _text("latin-1", Py2String)),
    "UNICODE": _text("raw-unicode-escape"),
    **dict.fromkeys(["BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"], _text("utf-8")),
    **dict.fromkeys(["BINBYTES", "SHORT_BINBYTES", "BINBYTES8"], lambda data: data),
    "BYTEARRAY8": lambda data: Node("bytearray", (data,)),
}
