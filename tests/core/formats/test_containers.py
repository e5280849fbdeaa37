import base64
import bz2
import gzip
import itertools
import json
import lzma
import struct
import sys
import tarfile
import zipfile
import zlib

import lz4.frame
import pytest

from picklegate.core.blobs import Blob
from picklegate.core.formats import read_contents
from tests.support import (
    CANARY,
    GOOD,
    GUARD,
    names_in,
    problems_in,
    read,
    sample,
    tarred,
    torch_zip,
    zipped,
)

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CODECS = {
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "lzma": lambda data: lzma.compress(data, lzma.FORMAT_ALONE),
    "zlib": zlib.compress,
    "lz4": lz4.frame.compress,
    "zstd": zstd.compress,
    "zfile": lambda data: b"ZF" + hex(len(data)).encode().ljust(19) + zlib.compress(data),
    "zfile-bare": lambda data: b"ZF" + (b"%x" % len(data)).ljust(19) + zlib.compress(data),
    "lzma-lc4": lambda data: lzma.compress(
        data, lzma.FORMAT_ALONE, filters=[{"id": lzma.FILTER_LZMA1, "lc": 4}]
    ),
}
WRAPPERS = {
    **CODECS,
    "tar": lambda data: tarred({"notes.txt": b"hello", "inner": data}),
    "zip": lambda data: zipped({"inner": data}),
    "deflated": lambda data: zipped({"inner": data}, zipfile.ZIP_DEFLATED),
    "zip-bz2": lambda data: zipped({"inner": data}, zipfile.ZIP_BZIP2),
    "zip-lzma": lambda data: zipped({"inner": data}, zipfile.ZIP_LZMA),
}


def test_containers_nest_in_any_order():
    for outer, inner in itertools.product(WRAPPERS, repeat=2):
        data = WRAPPERS[outer](WRAPPERS[inner](torch_zip(GUARD)))
        assert (names_in(data), problems_in(data)) == ({CANARY}, []), (outer, inner)


def test_a_finding_names_the_member_path():
    data = gzip.compress(tarred({"run/model.pt": torch_zip(GUARD)}))
    contents = read(data)
    assert contents.sightings[0].member == "run/model.pt!archive/data.pkl"
    assert contents.format == "gzip>tar>torch-zip"


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_cut_off_container_is_unreadable(name):
    pickle_with_text = (
        GOOD[:2] + b"".join(b"\x8c\x04%04d0" % (n * n % 9973) for n in range(3000)) + b"N."
    )
    whole = WRAPPERS[name](pickle_with_text)
    assert problems_in(whole[: len(whole) // 2])


@pytest.mark.parametrize("name", ["gzip", "bz2", "xz", "lz4", "zstd"])
def test_joined_streams_are_one(name):
    compress = CODECS[name]
    assert names_in(compress(GUARD[:9]) + compress(GUARD[9:])) == {CANARY}


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrapped_text_is_no_pickle(name):
    contents = read(WRAPPERS[name](b"id,name\n1,a\n" * 1000))
    assert (contents.has_pickle, contents.problems) == (False, ())


def test_names_before_a_bad_checksum_count():
    data = bytearray(gzip.compress(GUARD))
    data[-8] ^= 1
    assert names_in(bytes(data)) == {CANARY}
    assert problems_in(bytes(data)) == ["the gzip stream is corrupt"]


def test_a_gzip_that_looks_like_safetensors_is_still_read():
    data = b"\x1f\x8b\x08\0\0\0\0\0{" + gzip.compress(GUARD)[9:] + bytes(600_000)
    assert names_in(data) == {CANARY}


def test_text_that_starts_like_zlib_is_no_archive():
    assert read(b"x^2 + y^2 = z^2, as every schoolchild knows\n" * 5) == read(b"")


def test_torch_storages_are_never_sniffed():
    assert names_in(torch_zip(GOOD, [GUARD])) == set()
    assert names_in(zipped({"project/data/0": GUARD})) == {CANARY}
    assert names_in(zipped({"a/data.pkl": GOOD, "a/data/model.pkl": GUARD})) == {CANARY}


def test_torch_needs_its_data_pkl_to_be_a_pickle():
    assert problems_in(torch_zip(b"not a pickle"))
    assert problems_in(zipped({"a/DATA.PKL": b"", "a/version": b"3"}))


def test_every_archive_in_a_row_is_read_and_what_follows_them():
    assert names_in(torch_zip(GUARD) + torch_zip(GOOD)) == {CANARY}
    assert names_in(torch_zip(GOOD) + GUARD) == {CANARY}
    assert names_in(GOOD + torch_zip(GUARD)) == {CANARY}
    assert names_in(GOOD + zlib.compress(GUARD)) == {CANARY}
    assert names_in(GOOD.ljust(512, b"\0") * 2 + GUARD) == {CANARY}  # as `shelve` lays them out
    assert names_in(tarred({"a": b"x"}) + tarred({"b": GUARD})) == {CANARY}
    assert problems_in(torch_zip(GOOD) + torch_zip(GOOD)[:-30])


def test_a_directory_that_only_torch_would_find_is_read():
    # The end record's offset leads torch to one directory, while its size leads zipfile to another.
    bad, good = zipped({"a/data.pkl": GUARD.ljust(60)}), zipped({"a/data.pkl": GOOD.ljust(60)})
    assert CANARY in names_in(bad[:-22] + good)


def test_a_zip_behind_a_prefix_is_found_by_its_name():
    assert names_in(b"#!/bin/sh\n" + zipped({"m": GUARD}), path="model.zip") == {CANARY}


def test_tar_variants():
    long_name = "folder/" * 40 + "model.pkl"
    for tar_format in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        assert read(tarred({long_name: GUARD}, format=tar_format)).sightings[0].member == long_name
    oldest = bytearray(tarred({"m": GUARD}, format=tarfile.USTAR_FORMAT))
    oldest[257:265], oldest[148:156] = bytes(8), b" " * 8
    oldest[148:156] = b"%06o\0 " % sum(oldest[:512])
    assert names_in(bytes(oldest)) == {CANARY}


def test_torchs_oldest_tar_is_refused():
    assert "oldest" in problems_in(tarred({"storages": GOOD, "tensors": GOOD, "pickle": GOOD}))[0]


def test_ordinary_members_with_special_names_are_no_alarm():
    assert problems_in(tarred({"tensors": torch_zip(GOOD)})) == []
    assert problems_in(zipped({"data": '{"a": "\\u003c"}\n{"a": 2}\n'})) == []


def test_torchs_pickle_stays_one_whatever_else_the_zip_holds():
    members = {"p/data.pkl": b"ccanary_pkg\ntouch\n.x", "p/version": b"3", "p/archive_format": b""}
    assert names_in(zipped(members)) == {CANARY}


def test_stable_baselines_json_is_read_even_with_an_escaped_key():
    data = json.dumps({"space": {":serialized:": base64.b64encode(GUARD).decode()}})
    for spelling in (data, data.replace(":serialized:", "\\u003aserialized:")):
        assert read(zipped({"data": spelling})).sightings[0].member == "data!space"


def test_shipped_code_is_reported():
    pt2 = {"m/archive_format": b"pt2", "m/data/weights/weight_0": b"\x80\x02\xff\xff"}
    assert read(zipped(pt2)).problems == ()
    for data in (zipped({**pt2, "m/data/aot/model.so": b"\x7fELF"}), sample("torch/package.pt")):
        assert [problem.rule for problem in read(data).problems] == ["embedded-code"]
    assert read(zipped({"pkg/module.py": b"x = 1", "pkg/native.so": b"\x7fELF"})).problems == ()


def test_a_five_gibibyte_zip64_checkpoint_costs_only_its_pickle():
    weights = 5 << 30

    def local(name):
        return b"PK\x03\x04" + bytes(22) + struct.pack("<HH", len(name), 0) + name

    def central(name, size, offset):
        wide = 0xFFFFFFFF
        fixed = struct.pack("<4s16xIIHH10xI", b"PK\x01\x02", wide, wide, len(name), 28, wide)
        return fixed + name + struct.pack("<HHQQQ", 1, 24, size, size, offset)

    head = local(b"a/data/0")
    tail_start = len(head) + weights
    body = local(b"a/data.pkl") + GUARD
    listing = central(b"a/data/0", weights, 0) + central(b"a/data.pkl", len(GUARD), tail_start)
    end = tail_start + len(body) + len(listing)
    tail = (
        body
        + listing
        + struct.pack("<4s36xQQ", b"PK\x06\x06", len(listing), tail_start + len(body))
    )
    tail += struct.pack("<4s4xQ4x", b"PK\x06\x07", end) + b"PK\x05\x06" + b"\xff" * 16 + bytes(2)

    class Sparse(Blob):
        known_size, bytes_read = tail_start + len(tail), 0

        def read_at(self, offset, count):
            self.bytes_read += count
            if offset >= tail_start:
                return tail[offset - tail_start :][:count]
            return head[offset : offset + count].ljust(min(count, 1 << 20), b"\xff")

    blob = Sparse()
    contents = read_contents(blob)
    assert ([each.dotted for each in contents.sightings], contents.problems) == ([CANARY], ())
    assert blob.bytes_read < 100_000
