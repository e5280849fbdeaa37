"""The bytes that a pickled value stands for, in whichever way its protocol spells them.

From protocol 3 on, bytes have opcodes of their own. Before that they are written as text with one
character for each byte, and a call that encodes it: `_codecs.encode("\\x80...", "latin1")`.
"""

from typing import Any

from picklegate.core.blobs import Blob, BytesBlob, Sequential
from picklegate.core.errors import Damaged
from picklegate.core.opcodes.values import Node, Py2String, Span, is_kind

ENCODE = "_codecs.encode"
LATIN1_NAMES = ("latin1", "latin-1")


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
        return value.encoding in ("utf-8", "raw-unicode-escape")
    if type(value) is Py2String:
        return value.isascii()  # each loader decodes any other in its own way
    return type(value) is str and _fits_latin1(value)


def identity_of_bytes(value: Any) -> object:
    """A key that is the same for the same constant bytes, in every reading of a pickle."""
    if type(value) is Node:
        value = value.args[0]
    if type(value) is Span:
        return (value.offset, value.length)
    return value


def open_bytes(value: Any) -> Blob:
    if is_kind(value, "bytearray", "builtins.bytearray", "builtins.bytes"):
        if not value.args:
            return BytesBlob(b"")
        value = value.args[0]
    if is_kind(value, ENCODE) and is_constant_bytes(value):
        value = value.args[0]

    if isinstance(value, Span):
        if value.encoding in (None, "latin-1"):
            return value.window()
        return Sequential(value.as_latin1)
    if isinstance(value, str) and _fits_latin1(value):
        return BytesBlob(value.encode("latin-1"))
    if isinstance(value, bytes):
        return BytesBlob(value)
    raise Damaged("the bytes of a value are not in the file")


def _fits_latin1(text: str) -> bool:
    return len(text.encode("latin-1", "ignore")) == len(text)
