"""Compressed streams: where one starts and ends, and when a magic number is only chance."""

import gzip
import lzma
import os
import struct
import zipfile
import zlib

import lz4.frame
import pytest

from picklegate.core.records import Limits
from tests.support import CANARY, GOOD, GUARD, names_in, problems_in, read, torch_zip, zipped

SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18" + struct.pack("<I", 3) + b"abc"
TEXT = b"id,name\n" + os.urandom(400).hex().encode()


def alone(data, **properties):
    return lzma.compress(data, lzma.FORMAT_ALONE, filters=[{"id": lzma.FILTER_LZMA1, **properties}])


def test_a_name_split_between_streams_counts_although_the_second_is_corrupt():
    data = bytearray(gzip.compress(GUARD[:9]) + gzip.compress(GUARD[9:]))
    data[-8] ^= 1
    assert names_in(bytes(data)) == {CANARY}


def test_a_weak_magic_number_counts_once_much_has_decompressed():
    assert problems_in(zlib.compress(TEXT[:400])[:-9]) == []
    assert "breaks off" in problems_in(zlib.compress(TEXT)[:-9])[0]
    assert read(zlib.compress(TEXT)).format == "zlib"


def test_a_weak_magic_number_counts_once_a_pickle_has_come_out():
    assert "breaks off" in problems_in(zlib.compress(GOOD)[:-2])[0]
    assert problems_in(alone(GUARD, lc=1)) == []
    sized = alone(GUARD + TEXT, lc=1, dict_size=5000)
    sized = sized[:5] + struct.pack("<Q", 5000) + sized[13:]
    assert problems_in(sized[: len(sized) // 2]) == ["the lzma stream breaks off before its end"]


def test_sound_lzma_with_an_unusual_header_is_no_problem():
    contents = read(bytes(18) + alone(GUARD))
    assert (contents.has_pickle, contents.problems) == (True, ())


@pytest.mark.parametrize("start", [b"\x1f\x8b\x08\xff", b"\x89HDF\r\n\x1a\n", b"\xfd7zXZ"])
def test_tensor_data_can_start_with_any_magic_number(start):
    contents = read(torch_zip(GOOD, [start + bytes(20)]), path="m.zip")
    assert (contents.problems, contents.not_read) == ((), None)


def test_old_joblibs_length_can_be_a_byte_wider():
    data = b"ZF" + hex(len(GUARD)).encode().ljust(20) + zlib.compress(GUARD)
    assert names_in(data) == {CANARY}


def test_lz4_goes_on_after_a_frame_that_is_skipped():
    data = lz4.frame.compress(GUARD[:9]) + SKIPPABLE_FRAME + lz4.frame.compress(GUARD[9:])
    assert names_in(data) == {CANARY}


@pytest.mark.parametrize("compress", [gzip.compress, lz4.frame.compress])
def test_other_bytes_after_a_stream_are_no_damage(compress):
    assert problems_in(compress(GOOD) + b"signature") == []
    assert problems_in(gzip.compress(GOOD) + SKIPPABLE_FRAME) == []


def test_xz_goes_on_with_an_lzma_stream_of_any_size():
    second = alone(GUARD[9:])
    second = second[:5] + struct.pack("<Q", 1 << 37) + second[13:]
    assert names_in(lzma.compress(GUARD[:9]) + second) == {CANARY}


def test_lzma_in_a_zip_needs_no_mark_at_its_end():
    data = bytearray(zipped({"m": GUARD + bytes(200)}, zipfile.ZIP_LZMA))
    stored_size = data.rindex(b"PK\1\2") + 20
    data[stored_size] -= 2
    assert (names_in(bytes(data)), problems_in(bytes(data))) == ({CANARY}, [])


def test_output_that_zlib_holds_back_is_asked_for():
    # All of the input is taken in long before its last run of zeros has come out.
    for count in range(1020, 1300, 7):
        data = zipped({"m": b"N" * count + b"."}, zipfile.ZIP_DEFLATED)
        assert (read(data).has_pickle, problems_in(data)) == (True, [])


def test_zeros_without_end_are_not_searched_for_lzma():
    assert problems_in(gzip.compress(bytes(1 << 22)), limits=Limits(bytes=1 << 20)) == []


def test_lzma_with_an_unusual_header_is_found_inside_another_stream():
    inner = alone(GUARD, lc=1, dict_size=5000)
    inner = inner[:5] + struct.pack("<Q", len(GUARD)) + inner[13:]
    assert names_in(gzip.compress(inner + bytes(5000))) == {CANARY}


def test_lzma_in_a_zip_that_runs_out_of_input_is_too_short():
    data = bytearray(zipped({"m": GUARD + TEXT}, zipfile.ZIP_LZMA))
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 20, 100)
    assert "shorter than the zip directory says" in problems_in(bytes(data))[0]


def test_lzip_is_read_wherever_python_reads_it():
    body = alone(GUARD, dict_size=1 << 16)[13:]
    trailer = struct.pack("<IQQ", zlib.crc32(GUARD), len(GUARD), len(body) + 26)
    data = b"LZIP\1\x10" + body + trailer
    try:
        lzma.decompress(data)
    except lzma.LZMAError:
        pytest.skip("this liblzma has no lzip")
    assert names_in(data) == {CANARY}


def test_an_lzma_header_may_ask_for_a_dictionary_that_it_does_not_need():
    data = alone(GUARD)
    data = data[:1] + struct.pack("<I", 1 << 30) + data[5:]
    assert (names_in(data), problems_in(data)) == ({CANARY}, [])
