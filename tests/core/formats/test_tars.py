"""Tar members that `tarfile` puts together, and archives that it stops at quietly."""

import io
import tarfile

import pytest

from picklegate.core.blobs import CHUNK
from picklegate.core.records import Limits
from tests.support import CANARY, GOOD, GUARD, binary, call, names_in, pickled, problems_in, tarred


def sparse_tar(stored, pieces, size):
    """GNU's format 0.1, which lists the pieces in an extended header."""
    member = tarfile.TarInfo("m.pkl")
    member.size = len(stored)
    member.pax_headers = {
        "GNU.sparse.map": ",".join(f"{offset},{length}" for offset, length in pieces),
        "GNU.sparse.size": str(size),
    }
    header = member.tobuf(tarfile.PAX_FORMAT)
    return header + stored + bytes(-len(stored) % 512) + bytes(1024)


def extracted(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return archive.extractfile("m.pkl").read()


@pytest.mark.parametrize("hole", [1, 5000, CHUNK + 1])
def test_a_sparse_members_holes_are_zeros(hole):
    whole = pickled(binary(bytes(hole)), b"0", call(CANARY))
    head, tail = whole[:7], whole[7 + hole :]
    pieces = [(0, len(head)), (7 + hole, len(tail)), (len(whole), 0)]
    data = sparse_tar(head + tail, pieces, len(whole))
    assert extracted(data) == whole
    assert (names_in(data), problems_in(data)) == ({CANARY}, [])


def test_a_sparse_member_can_end_in_a_hole():
    head = b"\x80\x04" + binary(bytes(300))[:5]
    data = sparse_tar(GOOD + head, [(0, len(GOOD + head))], len(GOOD + head) + 301)
    assert problems_in(data) == ["byte 0x00 is no pickle opcode"]


def test_empty_pieces_of_a_sparse_member_are_passed_over():
    # The oldest format always lists four pieces, and fills the list with these.
    data = sparse_tar(GUARD, [(0, 5), (0, 0), (5, len(GUARD) - 5)], len(GUARD))
    assert (names_in(data), problems_in(data)) == ({CANARY}, [])


@pytest.mark.parametrize(
    "pieces", [[(0, 10), (9, 10)], [(0, 10), (10, -1)], [(0, 10), (10, 500)]], ids=range(3)
)
def test_pieces_that_overlap_or_overrun_are_unreadable(pieces):
    assert "overlap" in problems_in(sparse_tar(GOOD, pieces, len(GOOD)))[0]


def test_holes_count_as_decompressed_bytes():
    head = b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little")
    data = sparse_tar(head, [(0, len(head))], 1 << 41)
    assert "limits.bytes" in problems_in(data, limits=Limits(bytes=1 << 22))[0]


def test_a_bad_header_after_the_first_is_damage():
    data = bytearray(tarred({"a": b"x", "b": GUARD}, format=tarfile.USTAR_FORMAT))
    data[1024] ^= 1
    assert "corrupt" in problems_in(bytes(data))[0]


def test_other_bytes_after_the_blank_blocks_are_ignored():
    assert problems_in(tarred({"a": GOOD}) + b"signature") == []


@pytest.mark.parametrize("size", [-1, -512, -1024])
def test_a_negative_size_is_damage(size):
    member = tarfile.TarInfo("a")
    member.size = size
    data = tarred({"first": b"x"})[:1024] + member.tobuf(tarfile.GNU_FORMAT) + bytes(1024)
    assert problems_in(data)


def test_an_extended_header_is_not_read_at_any_size():
    header = tarfile.TarInfo("pax")
    header.type, header.size = tarfile.XHDTYPE, 5 << 20
    assert "4 MiB" in problems_in(header.tobuf() + bytes(1024))[0]


@pytest.mark.parametrize("name", ["m", "\xe9" * 50])
@pytest.mark.parametrize("is_signed", [False, True])
def test_a_checksum_in_binary_is_one_too(name, is_signed):
    data = bytearray(tarred({name: GUARD}, format=tarfile.USTAR_FORMAT))
    data[257:265], data[148:156] = bytes(8), b" " * 8
    total = sum(memoryview(data[:512]).cast("b" if is_signed else "B"))
    data[148:156] = total.to_bytes(8, "big", signed=True)
    data[148] |= 0x80
    assert tarfile.open(fileobj=io.BytesIO(data)).getnames() == [name]  # noqa: SIM115
    assert names_in(bytes(data)) == {CANARY}


def test_a_folder_called_storages_is_not_torchs():
    folder = tarfile.TarInfo("storages")
    folder.type = tarfile.DIRTYPE
    assert problems_in(folder.tobuf() + bytes(1024)) == []
    link = tarfile.TarInfo("storages")
    link.type, link.linkname = tarfile.SYMTYPE, "other"
    assert "oldest format" in problems_in(link.tobuf() + bytes(1024))[0]


def test_a_header_that_is_nothing_like_one_is_damage():
    assert "corrupt" in problems_in(tarred({"a": b"x"})[:1024] + b"junk" * 128)[0]


def test_a_tar_with_a_wrong_first_checksum_is_damage():
    data = bytearray(tarred({"a": GUARD}))
    data[150] ^= 1
    assert "corrupt" in problems_in(bytes(data))[0]
