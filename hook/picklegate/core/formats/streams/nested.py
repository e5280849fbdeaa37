"""The torch file that a pickled tensor hands to `_load_from_bytes`."""

import re
from functools import cache

from picklegate.core.blobs import Sequential
from picklegate.core.budget import MEMBER, PICKLE
from picklegate.core.errors import Damaged
from picklegate.core.formats.scan import Place, Scan
from picklegate.core.opcodes.byte_values import open_bytes

_HEAD_SIZE = 400


def read_nested_file(scan: Scan, value: object, offset: int, outer: Place) -> None:
    place = outer.inside("bytes", f"bytes@{offset}")
    before = scan.pickles_found
    try:
        with open_bytes(value) as nested:
            form = _form(nested.read_at(0, _HEAD_SIZE))
            scan.budget.spend_work(PICKLE if form in scan.nested_forms_read else MEMBER)
            if form in scan.nested_forms_read:
                return
            scan.read(nested, place)
            if isinstance(nested, Sequential) and nested.damage:
                raise Damaged(nested.damage)
        if scan.pickles_found == before:
            raise Damaged("the bytes given to `_load_from_bytes` are no torch file")
        if form:
            scan.nested_forms_read.add(form)
    except Damaged as damage:
        scan.damaged(damage, place)


def _form(head: bytes) -> bytes | None:
    """A lone storage's five pickles without its key and length, which alone differ between them.

    torch unpickles nothing after these, so one file of each form tells what all of them name.
    """
    match = _lone_storage().match(head)
    return match and match["start"] + match["device"]


@cache
def _lone_storage() -> re.Pattern[bytes]:
    def text(pattern: bytes, lengths: range) -> bytes:
        sized = (b"\\x%02x\0\0\0%s{%d}" % (length, pattern, length) for length in lengths)
        return b"X(?:%s)" % b"|".join(sized)

    def word(value: bytes, slot: int) -> bytes:
        return b"X\\x%02x\0\0\0%sq\\x%02x" % (len(value), value, slot)

    parts = [
        rb"(?P<start>\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19\.\x80\x02M\xe9\x03\.\x80\x02\}q\0\(",
        word(b"protocol_version", 1) + rb"M\xe9\x03" + word(b"little_endian", 2) + rb"\x88",
        word(b"type_sizes", 3) + rb"\}q\x04\(" + word(b"short", 5) + rb"K\x02",
        word(b"int", 6) + rb"K\x04" + word(b"long", 7) + rb"K\x04uu\.",
        rb"\x80\x02\(" + word(b"storage", 0) + rb"ctorch[.a-z]*\n\w+\nq\x01)",
        b"(?P<key>" + text(rb"\d", range(1, 21)) + rb")q\x02",
        b"(?P<device>" + text(rb"[\w:]", range(3, 9)) + rb")q\x03",
        rb"(?:K.|M..|J....)Ntq\x04Q\.\x80\x02\]q\0(?P=key)q\x01a\.",
    ]
    return re.compile(b"".join(parts), re.DOTALL)
