"""The end records and the directory of a zip, where `zipfile` and torch can part ways."""

import io
import struct
import zipfile

import pytest

from picklegate.core.blobs import BytesBlob
from picklegate.core.budget import Budget
from picklegate.core.errors import Irregular
from picklegate.core.formats import zipdir
from picklegate.core.records import Limits
from tests.support import CANARY, GOOD, GUARD, names_in, problems_in, read, torch_zip, zipped

BAD_ZIP = zipped({"a/data.pkl": GUARD.ljust(60)})
GOOD_ZIP = zipped({"a/data.pkl": GOOD.ljust(60)})
BODY = len(GOOD_ZIP) - 22  # of either: the member and the directory
SIZE, OFFSET = struct.unpack("<II", GOOD_ZIP[-10:-2])
NOWHERE = 3  # an offset at which no record lies


def end64(offset):
    return struct.pack("<4sQ12xQQQQ", b"PK\6\6", 44, 1, 1, SIZE, offset)


def locator(offset):
    return struct.pack("<4s4xQI", b"PK\6\7", offset, 1)


def end(offset=0xFFFFFFFF):
    return struct.pack("<4s4xHHIIH", b"PK\5\6", 1, 1, SIZE, offset, 0)


def archives(data):
    return list(zipdir.open_zip(BytesBlob(data), Budget(Limits(), len(data))))


def test_a_zip64_archive_is_read():
    data = BAD_ZIP[:BODY] + end64(OFFSET) + locator(BODY) + end()
    assert zipfile.ZipFile(io.BytesIO(data)).namelist() == ["a/data.pkl"]
    assert (names_in(data), problems_in(data)) == ({CANARY}, [])


def test_a_locator_that_points_at_another_end_record_is_irregular():
    # All offsets count from the first byte, and the first directory lies among the members.
    hidden = BAD_ZIP[:BODY] + end64(OFFSET)
    shown = GOOD_ZIP[: BODY - 14] + struct.pack("<I", len(hidden)) + b"a/data.pkl"
    body = hidden + shown + end64(len(hidden) + OFFSET)
    assert problems_in(body + locator(len(hidden) + BODY) + end()) == []
    assert "different directories" in problems_in(body + locator(BODY) + end())[0]


def test_with_a_locator_that_points_nowhere_both_end_records_must_be_safe():
    shown = GOOD_ZIP[: BODY - 14] + struct.pack("<I", BODY) + b"a/data.pkl"
    body = BAD_ZIP[:BODY] + shown + end64(BODY + OFFSET)
    assert problems_in(body + locator(NOWHERE) + end()) == []
    assert "different directories" in problems_in(body + locator(NOWHERE) + end(OFFSET))[0]
    # With a record where the locator points, no loader goes by the short one.
    assert problems_in(body + locator(2 * BODY) + end(OFFSET)) == []
    shifted = BAD_ZIP[:BODY] + GOOD_ZIP[:BODY] + end64(OFFSET) + locator(NOWHERE) + end()
    assert "irregular" in [problem.rule for problem in read(shifted).problems]


def test_a_locator_without_its_end_record_before_it_is_irregular():
    data = GOOD_ZIP[:BODY] + end64(OFFSET) + b"more" + locator(BODY) + end(OFFSET)
    assert problems_in(data) == ["the zip64 end record is not where writers put it"]


def test_a_directory_cannot_start_before_the_file():
    assert "outside the file" in problems_in(GOOD_ZIP[:BODY] + end(OFFSET + 1))[0]


def test_joined_archives_are_yielded_in_order_with_their_gaps():
    first, second = archives(BAD_ZIP + b"gap" + torch_zip(GOOD) + b"tail!")
    assert (first.start, first.end, first.gap, first.is_joined) == (0, len(BAD_ZIP), 3, True)
    assert (second.start, second.gap) == (len(BAD_ZIP) + 3, 5)
    assert not archives(GOOD_ZIP)[0].is_joined


def test_a_comment_belongs_to_its_archive():
    (archive,) = archives(GOOD_ZIP[:-2] + struct.pack("<H", 7) + b"comment")
    assert archive.gap == 0


def test_an_archive_that_was_cut_off_before_a_whole_one_is_damage():
    assert "cut off" in problems_in(BAD_ZIP[:50] + GOOD_ZIP)[0]


def test_a_directory_longer_than_its_buffer_is_listed_whole():
    names = [f"{number:060000}" for number in range(40)]
    (archive,) = archives(zipped(dict.fromkeys(names, b"")))
    assert [member.name for member in archive.members] == names


def with_listing_changed(data, offset, value):
    at = data.rindex(b"PK\1\2") + offset
    return data[:at] + value + data[at + len(value) :]


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [
        (3, b"\3", "directory is corrupt"),
        (8, b"\1", "encrypted"),
        (10, b"\x0b", "method 11"),
        (20, b"\xff\xff", "not where the zip directory says"),
        (24, b"\xff", "shorter than the zip directory says"),
        (28, b"\0", "directory is corrupt"),
        (42, b"\1", "not where the zip directory says"),
    ],
    ids=["magic", "flags", "method", "stored-size", "size", "name-size", "offset"],
)
def test_a_member_that_cannot_be_read_as_listed_fails(offset, value, message):
    data = zipped({"m": GOOD}, zipfile.ZIP_DEFLATED)
    assert message in problems_in(with_listing_changed(data, offset, value))[0]


def test_a_member_in_deflate64_is_not_read_and_not_called_damaged():
    data = with_listing_changed(zipped({"m": GOOD}, zipfile.ZIP_DEFLATED), 10, b"\x09")
    assert problems_in(data) == []
    assert read(data).not_read == "zip members in Deflate64 are not opened (member m)"


@pytest.mark.parametrize("size", [4, 7])
def test_a_zip64_field_that_is_too_short_is_damage(size):
    member = zipfile.ZipInfo("m")
    member.extra = struct.pack("<HH", 1, size) + bytes(size)
    data = with_listing_changed(zipped([(member, GOOD)]), 42, b"\xff" * 4)
    assert problems_in(data) == ["the zip directory is corrupt"]


def test_a_member_ends_at_the_size_in_the_directory():
    data = zipped({"m": GOOD + GUARD}, zipfile.ZIP_DEFLATED)
    assert names_in(with_listing_changed(data, 24, bytes([len(GOOD)]))) == set()


def test_an_empty_zip_holds_nothing():
    assert read(zipped({})) == read(b"")._replace(format="zip")


def test_a_member_needs_its_own_header():
    data = zipped({"a": b"text", "m": GOOD})
    at = data.rindex(b"PK\3\4")
    assert "not where" in problems_in(data[:at] + b"XX" + data[at + 2 :])[0]


def test_a_second_name_that_is_the_same_is_no_problem():
    member = zipfile.ZipInfo("m")
    member.extra = struct.pack("<HHB4x", 0x7075, 6, 1) + b"m"
    assert problems_in(zipped([(member, GOOD)])) == []


def test_offsets_that_lead_to_some_of_the_first_archives_members_are_no_problem():
    first = zipped({"a/data.pkl": GOOD.ljust(29), "b": b""})  # its directory is at OFFSET too
    assert first[OFFSET:].startswith(b"PK\1\2")
    assert problems_in(first + GOOD_ZIP) == []


def test_a_locator_that_points_at_a_record_cut_off_by_the_end_points_nowhere():
    body = BAD_ZIP[:BODY] + end64(OFFSET)
    data = body + locator(len(body) + 42) + end() + b"PK\6\6"
    assert names_in(data) == {CANARY}


def test_a_second_zip64_field_counts_although_it_is_empty():
    member = zipfile.ZipInfo("m")
    member.extra = struct.pack("<HHQHH", 1, 8, 0, 1, 0)
    assert "two zip64 fields" in problems_in(zipped([(member, GOOD)]))[0]


def test_offsets_that_lead_to_an_archive_behind_other_bytes_are_irregular():
    # Torch would take that directory's offsets from the first byte, and so find other members.
    last = zipped({"a/data.pkl": GOOD.ljust(65)})
    with pytest.raises(Irregular, match="different directories"):
        archives(b"other" + GOOD_ZIP + last)
