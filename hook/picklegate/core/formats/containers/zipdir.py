"""A zip's central directory, read as leniently as torch reads it.

`zipfile` will not do: it refuses wrong CRCs and mismatched local names, which torch ignores, sees
only the last of several archives, and is slow on 30,000 members.
"""

import contextlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

from picklegate.core.blobs import Blob, Window
from picklegate.core.budget import MEMBER, Budget
from picklegate.core.errors import Damaged, Irregular
from picklegate.core.formats.containers.compression import inflate

MAGIC = (b"PK\x03\x04", b"PK\x05\x06")

_END = struct.Struct("<12xIIH")
_LOCATOR = struct.Struct("<8xQ4x")
_END64 = struct.Struct("<40xQQ")
_ENTRY = struct.Struct("<4s4xHH8xIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")
_CODECS = {8: "deflate", 12: "bz2", 14: "zip-lzma", 93: "zstd"}
_IN_ZIP64 = 0xFFFFFFFF


class _Corrupt(Damaged):
    """What should be an entry of the directory is none."""


class Member(NamedTuple):
    name: str
    flags: int
    method: int
    stored_size: int
    size: int
    header_offset: int


class Archive(NamedTuple):
    start: int
    end: int
    members: list[Member]
    is_joined: bool  # other archives lie before or after it


class _Extent(NamedTuple):
    start: int
    end: int
    directory: tuple[int, int]  # offset in the file, and size
    # Where a loader that does not allow for bytes before the archive may look for the directory.
    as_stated: tuple[tuple[int, int], ...]


def open_zip(blob: Blob, budget: Budget) -> Iterator[Archive]:
    """Yield each of the archives that lie end to end in a blob: at least one, or it raises.

    Damage to the whole is raised after the last archive, so that a scan has seen what there is.
    Always iterate to the end.
    """
    extents: list[_Extent] = []
    end = blob.size()
    while end and (extent := find_archive(blob, end)):
        budget.spend_work(MEMBER)
        extents.append(extent)
        end = extent.start
    extents.reverse()
    for extent in extents:
        members = read_entries(blob, extent.directory, extent.start, budget)
        yield Archive(extent.start, extent.end, members, is_joined=len(extents) > 1)
    if extents:
        require_one_reading(blob, extents, budget)
    if not extents or (end and blob.read_at(0, 4) in MAGIC):
        raise Damaged("the zip archive has no directory: it was probably cut off")


def find_archive(blob: Blob, before: int) -> _Extent | None:
    """The archive whose end record is the last one before an offset."""
    for reach in (_END.size, _END.size + 0x10000):  # as far back as `zipfile` looks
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
    as_stated = [(offset, size)]

    zip64_length = _END64.size + _LOCATOR.size
    zip64 = blob.read_at(directory_end - zip64_length, zip64_length) if directory_end > 76 else b""
    if zip64[_END64.size :].startswith(b"PK\x06\x07"):
        if not zip64.startswith(b"PK\x06\x06"):
            raise Irregular("the zip64 end record is not where writers put it")
        size, offset = _END64.unpack_from(zip64)
        directory_end -= zip64_length
        located = blob.read_at(_LOCATOR.unpack_from(zip64, _END64.size)[0], _END64.size)
        if located.startswith(b"PK\x06\x06") and len(located) == _END64.size:
            as_stated = [_END64.unpack(located)[::-1]]
        else:
            as_stated.append((offset, size))

    start = directory_end - size - offset
    if start < 0:
        raise Damaged("the zip directory lies outside the file")
    return _Extent(start, end, (start + offset, size), tuple(as_stated))


def require_one_reading(blob: Blob, archives: list[_Extent], budget: Budget) -> None:
    """Loaders start from the last end record. Wherever that leads one, it must be to what is read.

    In joined archives it can lead to the first one's directory, which is read as it stands.
    """
    first = archives[0]
    for offset, size in archives[-1].as_stated:
        if (offset, size) == first.directory and first.start == 0:
            continue
        if blob.read_at(offset, 4) != b"PK\x01\x02":
            continue
        listed = set(read_entries(blob, first.directory, 0, budget)) if first.start == 0 else set()
        # torch stops after the stated number of entries, so it does not mind what follows them.
        with contextlib.suppress(_Corrupt):
            if any(each not in listed for each in _entries(blob, (offset, size), 0, budget)):
                raise Irregular("loaders would find different directories in this zip")


def read_entries(
    blob: Blob, directory: tuple[int, int], shift: int, budget: Budget
) -> list[Member]:
    return list(_entries(blob, directory, shift, budget))


def _entries(
    blob: Blob, directory: tuple[int, int], shift: int, budget: Budget
) -> Iterator[Member]:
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
            name = buffer[index + _ENTRY.size : name_end]
            if extra_size:
                extra = buffer[name_end : name_end + extra_size]
                size, stored, offset = _apply_extra(extra, name, (size, stored, offset))
        except struct.error:
            raise _Corrupt("the zip directory is corrupt") from None
        if 0 in name:
            raise Irregular("a member's name has a NUL, at which only some loaders end it")
        yield Member(name.decode("utf-8", "replace"), flags, method, stored, size, offset + shift)
        index = name_end + extra_size + comment_size
        budget.spend_member(100 + name_size)


def _apply_extra(extra: bytes, name: bytes, values: tuple[int, ...]) -> tuple[int, ...]:
    """Replace each placeholder with its value from the zip64 field."""
    index, is_widened = 0, False
    while index + 4 <= len(extra):
        tag, length = struct.unpack_from("<HH", extra, index)
        body = extra[index + 4 : index + 4 + length]
        if tag == 1 and is_widened:
            raise Irregular("a member has two zip64 fields, and loaders choose differently")
        if tag == 1:
            wide = iter(struct.unpack_from(f"<{values.count(_IN_ZIP64)}Q", body))
            values = tuple(next(wide) if value == _IN_ZIP64 else value for value in values)
            is_widened = True
        # This field is for names that are not ASCII, and only some loaders read it.
        elif tag == 0x7075 and body[5:].isascii() and body[5:] not in (b"", name):
            raise Irregular("a member has two names, and loaders choose differently")
        index += 4 + length
    return values


def open_member(blob: Blob, entry: Member, budget: Budget) -> Blob:
    if entry.flags & 1:
        raise Damaged("the member is encrypted")
    magic, name_size, extra_size = _LOCAL.unpack(
        blob.read_exactly(entry.header_offset, _LOCAL.size)
    )
    start = entry.header_offset + _LOCAL.size + name_size + extra_size
    if magic != MAGIC[0] or start + entry.stored_size > blob.size():
        raise Damaged("the member is not where the zip directory says")
    if entry.method == 0:
        if entry.size != entry.stored_size:
            raise Irregular("the member is stored as it is, and yet has two sizes")
        return Window(blob, start, entry.size)
    if entry.method not in _CODECS:
        raise Damaged(f"the member uses zip compression method {entry.method}, which is unknown")
    return inflate(Window(blob, start, entry.stored_size), _CODECS[entry.method], budget)


open_entry = open_member
