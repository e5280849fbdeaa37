"""A zip's central directory, read as leniently as torch reads it.

`zipfile` will not do: it refuses wrong CRCs and mismatched local names, which torch ignores, sees
only the last of several archives, and is slow on 30,000 members.
"""

import struct
from typing import NamedTuple

from picklegate.core.blobs import Blob, Window
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged
from picklegate.core.formats.compression import inflate

MAGIC = (b"PK\x03\x04", b"PK\x05\x06")

_END = struct.Struct("<12xIIH")
_LOCATOR = struct.Struct("<8xQ4x")
_END64 = struct.Struct("<40xQQ")
_ENTRY = struct.Struct("<4s4xHH8xIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_CODECS = {8: "deflate", 12: "bz2", 14: "zip-lzma", 93: "zstd"}
_IN_ZIP64 = 0xFFFFFFFF


class Entry(NamedTuple):
    name: str
    flags: int
    method: int
    stored_size: int
    size: int
    header_offset: int


class Archive(NamedTuple):
    start: int
    end: int
    directory: tuple[int, int]  # offset in the file, and size
    # Loaders that do not allow for bytes before the archive look for the directory here instead.
    unshifted_directory: tuple[int, int] | None


def find_archive(blob: Blob, before: int) -> Archive | None:
    """The archive whose end record is the last one before an offset."""
    for reach in (_END.size, _END.size + 0xFFFF):
        tail_start = max(before - reach, 0)
        tail = blob.read_at(tail_start, before - tail_start)
        index = tail.rfind(b"PK\x05\x06", 0, max(len(tail) - _END.size + 4, 0))
        if index >= 0:
            break
    else:
        return None
    size, offset, comment_length = _END.unpack_from(tail, index)
    directory_end = tail_start + index
    end = min(directory_end + _END.size + comment_length, before)
    unshifted = offset, size

    zip64_length = _END64.size + _LOCATOR.size
    zip64 = blob.read_at(directory_end - zip64_length, zip64_length) if directory_end > 76 else b""
    if zip64[_END64.size :].startswith(b"PK\x06\x07"):
        if not zip64.startswith(b"PK\x06\x06"):
            raise Damaged("the zip64 end record is missing")
        size, offset = _END64.unpack_from(zip64)
        directory_end -= zip64_length
        located = blob.read_at(_LOCATOR.unpack_from(zip64, _END64.size)[0], _END64.size)
        if located.startswith(b"PK\x06\x06") and len(located) == _END64.size:
            unshifted = _END64.unpack(located)[::-1]

    start = directory_end - size - offset
    if start < 0:
        raise Damaged("the zip directory lies outside the file")
    directory = (start + offset, size)
    if unshifted == directory or blob.read_at(unshifted[0], 4) != b"PK\x01\x02":
        return Archive(start, end, directory, None)
    return Archive(start, end, directory, unshifted)


def read_entries(blob: Blob, directory: tuple[int, int], shift: int, budget: Budget) -> list[Entry]:
    entries = []
    listing = Window(blob, *directory)
    buffer, base, index = b"", 0, 0
    longest_entry = _ENTRY.size + 3 * 0xFFFF
    refill_at = -1
    while base + index < directory[1]:
        if index > refill_at:
            base, index = base + index, 0
            buffer = listing.read_at(base, 8 * longest_entry)
            at_end = base + len(buffer) >= directory[1]
            refill_at = len(buffer) if at_end else len(buffer) - longest_entry
        try:
            magic, flags, method, stored, size, name_size, extra_size, comment_size, offset = (
                _ENTRY.unpack_from(buffer, index)
            )
            if magic != b"PK\x01\x02":
                raise struct.error
            name_end = index + _ENTRY.size + name_size
            if _IN_ZIP64 in (size, stored, offset):
                extra = buffer[name_end : name_end + extra_size]
                size, stored, offset = _widen(extra, (size, stored, offset))
        except struct.error:
            raise Damaged("the zip directory is corrupt") from None
        name = buffer[index + _ENTRY.size : name_end].decode("utf-8", "replace")
        entries.append(Entry(name, flags, method, stored, size, offset + shift))
        index = name_end + extra_size + comment_size
        budget.spend_member(100 + name_size)
    return entries


def _widen(extra: bytes, values: tuple[int, ...]) -> tuple[int, ...]:
    """Replace each placeholder with its value from the zip64 extra field."""
    index = 0
    while index + 4 <= len(extra):
        tag, length = struct.unpack_from("<HH", extra, index)
        if tag == 1:
            wide = iter(struct.unpack_from(f"<{values.count(_IN_ZIP64)}Q", extra, index + 4))
            return tuple(next(wide) if value == _IN_ZIP64 else value for value in values)
        index += 4 + length
    return values


def open_entry(blob: Blob, entry: Entry, budget: Budget) -> Blob:
    if entry.flags & 1:
        raise Damaged("the member is encrypted")
    magic, name_size, extra_size = _LOCAL.unpack(
        blob.read_exactly(entry.header_offset, _LOCAL.size)
    )
    start = entry.header_offset + _LOCAL.size + name_size + extra_size
    if magic != MAGIC[0] or start + entry.stored_size > blob.size():
        raise Damaged("the member is not where the zip directory says")
    if entry.method == 0:
        return Window(blob, start, min(entry.size, entry.stored_size))
    if entry.method not in _CODECS:
        raise Damaged(f"the member uses zip compression method {entry.method}, which is unknown")
    return inflate(Window(blob, start, entry.stored_size), _CODECS[entry.method], budget)
