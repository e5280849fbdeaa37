"""Open a zip as leniently as torch does, and refuse one that loaders would read differently.

`zipfile` will not do. It refuses wrong CRCs and mismatched local names, which torch ignores. It
sees only the last of several archives, and it is slow on 30,000 members.

Contract: if `open_zip` ends without raising, then every member that `zipfile` or torch could get
from the blob is among those that it yielded, with the same name and the same bytes.

A zip is read from its end:

    | members | directory | zip64 end record | zip64 locator | end record |

The two zip64 parts are optional. The end record states the directory's size and its offset.
`zipfile` trusts the size: the directory ends where the end records begin, and if the offset says
otherwise, other bytes must have been put before the archive. Torch trusts the offset. A file can
be built so that the two arrive at different directories, and show a harmless `data.pkl` to only
one of them. We list the members as `zipfile` does, and then check where torch would go.
"""

import contextlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

from picklegate.core.blobs import CHUNK, Blob, Window
from picklegate.core.budget import MEMBER, Budget
from picklegate.core.errors import Damaged, Irregular
from picklegate.core.formats.sniff import ZIP_END_MAGIC, ZIP_MAGIC, ZIP_MEMBER_MAGIC

_LISTING_MAGIC = b"PK\x01\x02"
_END64_MAGIC = b"PK\x06\x06"
_LOCATOR_MAGIC = b"PK\x06\x07"

# The fixed part of each record, with the fields that matter here.
_LOCAL = struct.Struct("<4s22xHH")  # magic, sizes of the name and the extra fields
_LISTING = struct.Struct("<4s4xHH8xIIHHH8xI")  # a member in the directory: see `_list_members`
_END = struct.Struct("<12xIIH")  # the directory's size and offset, the comment's size
_END64 = struct.Struct("<40xQQ")  # the directory's size and offset
_LOCATOR = struct.Struct("<8xQ4x")  # the offset of the zip64 end record
_EXTRA = struct.Struct("<HH")  # an extra field's tag and size

_LONGEST_LISTING = _LISTING.size + 3 * 0xFFFF
_LONGEST_COMMENT = 0x10000  # as far back as `zipfile` looks for the end record
_ZIP64_FIELD = 0x0001
_UNICODE_NAME_FIELD = 0x7075
_IN_ZIP64_FIELD = 0xFFFFFFFF  # stands for a value that is too large for its place
_ENCRYPTED = 0x1
_STORED = 0
DEFLATE64 = 9  # Windows Explorer's method for large files, which neither Python nor torch reads
_CODECS = {8: "deflate", 12: "bz2", 14: "zip-lzma", 93: "zstd"}


class Member(NamedTuple):
    name: str
    flags: int
    method: int
    stored_size: int
    size: int
    header_offset: int  # in the blob


class Archive(NamedTuple):
    start: int
    end: int
    members: list[Member]
    is_joined: bool  # other archives lie before or after it
    gap: int  # how many bytes follow it, up to the next archive or the end of the blob


class _Directory(NamedTuple):
    offset: int
    size: int


class _Location(NamedTuple):
    """Where an archive lies in a blob, according to its end records."""

    start: int
    end: int
    directory: _Directory
    # Where a loader may look for the directory if it takes the offsets as they are stated.
    stated_directories: list[_Directory]


class _CorruptListing(Damaged):
    def __init__(self) -> None:
        super().__init__("the zip directory is corrupt")


def open_zip(blob: Blob, budget: Budget) -> Iterator[Archive]:
    """Yield each of the archives that lie end to end in a blob: at least one, or it raises.

    Damage to the whole is raised after the last archive, so that a scan has seen what there is.
    Always iterate to the end.
    """
    # Each archive is found from the start of the next.
    locations = []
    before = blob.size()
    while (end_record := _find_end_record(blob, before)) is not None:
        budget.spend_work(MEMBER)
        locations.append(_locate(blob, end_record, before))
        before = locations[-1].start
    locations.reverse()

    next_starts = [location.start for location in locations[1:]] + [blob.size()]
    for location, next_start in zip(locations, next_starts, strict=False):
        members = list(_list_members(blob, location.directory, location.start, budget))
        gap = next_start - location.end
        yield Archive(location.start, location.end, members, len(locations) > 1, gap)
    if locations:
        _require_one_directory(blob, locations[0], locations[-1], budget)
    starts_as_zip = blob.read_at(0, 4) in ZIP_MAGIC
    if not locations or (starts_as_zip and locations[0].start > 0):
        raise Damaged("the zip archive has no directory: it was probably cut off")


def has_directory(blob: Blob, *, must_end_the_blob: bool) -> bool:
    """Whether a blob ends in an end record that leads some loader to a directory."""
    end_record = _find_end_record(blob, blob.size())
    if end_record is None:
        return False
    size, offset, comment_size = _END.unpack(blob.read_exactly(end_record, _END.size))
    if must_end_the_blob and end_record + _END.size + comment_size < blob.size():
        return False

    def magic_at(position: int) -> bytes:
        return blob.read_at(max(position, 0), 4)

    if magic_at(end_record - _LOCATOR.size) == _LOCATOR_MAGIC:
        return True
    return _LISTING_MAGIC in (magic_at(end_record - size), magic_at(offset))


def open_member(blob: Blob, member: Member, budget: Budget) -> Blob:
    """A member's content. As in torch, its CRC and the name in its own header are ignored."""
    if member.flags & _ENCRYPTED:
        raise Damaged("the member is encrypted")
    header = blob.read_exactly(member.header_offset, _LOCAL.size)
    magic, name_size, extra_size = _LOCAL.unpack(header)
    start = member.header_offset + _LOCAL.size + name_size + extra_size
    # Some programs write a tag of their own over a file's first two bytes, in place of `PK`.
    is_tagged = member.header_offset == 0 and magic[2:] == ZIP_MEMBER_MAGIC[2:]
    is_header = magic == ZIP_MEMBER_MAGIC or is_tagged
    if not is_header or start + member.stored_size > blob.size():
        raise Damaged("the member is not where the zip directory says")
    stored = Window(blob, start, member.stored_size)
    if member.method == _STORED:
        if member.size != member.stored_size:
            raise Irregular("the member is stored as it is, and yet has two sizes")
        return stored
    if member.method not in _CODECS:
        raise Damaged(f"the member uses zip compression method {member.method}, which is unknown")

    from picklegate.core.formats.compression import inflate  # torch compresses nothing

    return inflate(stored, _CODECS[member.method], budget)


def _find_end_record(blob: Blob, before: int) -> int | None:
    """The offset of the last whole end record before an offset. Usually no comment follows it."""
    if before < _END.size:
        return None
    for reach in (_END.size, _END.size + _LONGEST_COMMENT):
        tail_start = max(before - reach, 0)
        tail = blob.read_at(tail_start, before - tail_start)
        end_of_last_magic = max(len(tail) - _END.size + len(ZIP_END_MAGIC), 0)
        index = tail.rfind(ZIP_END_MAGIC, 0, end_of_last_magic)
        if index >= 0:
            return tail_start + index
    return None


def _locate(blob: Blob, end_record: int, before: int) -> _Location:
    size, offset, comment_size = _END.unpack(blob.read_exactly(end_record, _END.size))
    end = min(end_record + _END.size + comment_size, before)
    stated = _Directory(offset, size)
    stated_directories = [stated]
    directory_end = end_record

    locator = end_record - _LOCATOR.size
    end64 = locator - _END64.size
    if end64 > 0 and blob.read_at(locator, 4) == _LOCATOR_MAGIC:
        # `zipfile` takes the zip64 end record from just before the locator.
        wide = _read_end64(blob, end64)
        if wide is None:
            raise Irregular("the zip64 end record is not where writers put it")
        # Torch takes it from where the locator points, and goes by another if none is there.
        (pointed_at,) = _LOCATOR.unpack(blob.read_exactly(locator, _LOCATOR.size))
        by_locator = _read_end64(blob, pointed_at)
        if by_locator is None:
            stated_directories.append(wide)
        else:
            stated_directories = [by_locator]
        stated = wide
        directory_end = end64

    directory = _Directory(directory_end - stated.size, stated.size)
    start = directory.offset - stated.offset
    if start < 0:
        raise Damaged("the zip directory lies outside the file")
    return _Location(start, end, directory, stated_directories)


def _read_end64(blob: Blob, position: int) -> _Directory | None:
    record = blob.read_at(position, _END64.size)
    if len(record) < _END64.size or not record.startswith(_END64_MAGIC):
        return None
    size, offset = _END64.unpack(record)
    return _Directory(offset, size)


def _require_one_directory(blob: Blob, first: _Location, last: _Location, budget: Budget) -> None:
    """Check that the last end record's offsets, taken as stated, lead to no member that is unread.

    In a plain zip they lead to its directory. Where archives are joined, they lead to no directory
    or, if the archives are alike, to the first one's.
    """
    starts_the_blob = first.start == 0
    for directory in last.stated_directories:
        if starts_the_blob and directory == first.directory:
            continue
        if blob.read_at(directory.offset, 4) != _LISTING_MAGIC:
            continue
        read: set[Member] = set()
        if starts_the_blob:
            read.update(_list_members(blob, first.directory, 0, budget))
        # Torch stops after the stated number of members, so it does not mind what follows them.
        with contextlib.suppress(_CorruptListing):
            if any(member not in read for member in _list_members(blob, directory, 0, budget)):
                raise Irregular("loaders would find different directories in this zip")


def _list_members(
    blob: Blob, directory: _Directory, archive_start: int, budget: Budget
) -> Iterator[Member]:
    """Yield the members in a directory. A checkpoint can have 30,000, so this loop calls little."""
    listings = Window(blob, directory.offset, directory.size)
    done = 0
    while done < directory.size:
        # The buffer reaches far enough past the stretch to hold the last listing that starts in it.
        stretch = min(directory.size - done, CHUNK)
        buffer = listings.read_at(done, stretch + _LONGEST_LISTING)
        index = 0
        while index < stretch:
            try:
                fields = _LISTING.unpack_from(buffer, index)
            except struct.error:
                raise _CorruptListing from None
            magic, flags, method, stored_size, size, name_size, extra_size, comment_size, offset = (
                fields
            )
            if magic != _LISTING_MAGIC:
                raise _CorruptListing
            name_end = index + _LISTING.size + name_size
            name = buffer[index + _LISTING.size : name_end]
            if extra_size:
                extra = buffer[name_end : name_end + extra_size]
                size, stored_size, offset = _apply_extra(extra, name, [size, stored_size, offset])
            if 0 in name:
                raise Irregular("a member's name has a NUL, at which only some loaders end it")
            text = name.decode("utf-8", "replace")
            yield Member(text, flags, method, stored_size, size, archive_start + offset)
            index = name_end + extra_size + comment_size
            budget.spend_member(100 + name_size)
        done += index


def _apply_extra(extra: bytes, name: bytes, values: list[int]) -> list[int]:
    """Check a member's extra fields. Returns its size, stored size and offset at full width."""
    has_zip64_field = False
    index = 0
    while index + _EXTRA.size <= len(extra):
        tag, size = _EXTRA.unpack_from(extra, index)
        index += _EXTRA.size
        body = extra[index : index + size]
        index += size
        if tag == _ZIP64_FIELD:
            if has_zip64_field:
                raise Irregular("a member has two zip64 fields, and loaders choose differently")
            has_zip64_field = True
            # Each placeholder stands for the field's next eight bytes.
            wide = list(struct.unpack_from(f"<{len(body) // 8}Q", body))
            if len(wide) < values.count(_IN_ZIP64_FIELD):
                raise _CorruptListing
            values = [wide.pop(0) if value == _IN_ZIP64_FIELD else value for value in values]
        elif tag == _UNICODE_NAME_FIELD:
            # This field is for names that are not ASCII, and only some loaders read it.
            other_name = body[5:]  # after a version and a CRC
            if other_name.isascii() and other_name not in (b"", name):
                raise Irregular("a member has two names, and loaders choose differently")
    return values
