import base64
import bz2
import gzip
import io
import itertools
import json
import lzma
import os
import struct
import sys
import tarfile
import zipfile
import zlib

import lz4.frame
import pytest

from picklegate.core.blobs import Blob
from picklegate.core.formats.contents import read_contents
from tests.support import (
    CANARY,
    GOOD,
    GUARD,
    ROOT,
    check,
    names_in,
    pickled,
    problems_in,
    read,
    ref,
    sample,
    tarred,
    torch_zip,
    write,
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


def test_a_directory_that_only_torch_would_find_is_irregular():
    # The end record's offset leads torch to one directory, while its size leads zipfile to another.
    bad, good = zipped({"a/data.pkl": GUARD.ljust(60)}), zipped({"a/data.pkl": GOOD.ljust(60)})
    assert "different directories" in problems_in(bad[:-22] + good)[-1]
    assert problems_in(good + good + good) == []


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


def test_torchs_oldest_tar_is_named_and_not_called_damaged():
    data = (ROOT / "tests/data/cases/reports/backbone.pth").read_bytes()
    contents = read(data)
    assert contents.format == "torch-tar"
    assert [(each.rule, each.cause) for each in contents.problems] == [("unreadable", "torch-tar")]
    assert read(gzip.compress(tarred({"m.pth": data}))).format == "gzip>tar>torch-tar"
    assert read(tarred({"first.pkl": GOOD, "m.pth": data})).format == "tar>pickle"


def test_torch_unpickles_storages_whatever_it_holds():
    assert "oldest format" in problems_in(tarred({"storages": b"ccanary_pkg\nno name\n"}))[0]
    assert names_in(tarred({"storages": GOOD, "pickle": GUARD})) == {CANARY}
    assert problems_in(tarred({"storages/a": GOOD, "app/storages": GOOD})) == []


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
    listing += central(b"a/version", 0, 0)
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


def test_storages_are_read_unless_the_zip_is_torchs():
    data = torch_zip(GOOD, [GUARD, b"\x80\x02\xff\xff"])
    assert names_in(data, path="m.pt") == names_in(tarred({"m.pt": data})) == set()
    unversioned = zipped({"a/data.pkl": GOOD, "a/data/0": GUARD})
    for contents in (
        read(data, path="m.npz"),
        read(data, path="m.ZIP"),
        read(tarred({"m.npz": data})),
        read(unversioned),
    ):
        assert ([each.dotted for each in contents.sightings], contents.problems) == ([CANARY], ())


def with_extra(name, extra):
    member = zipfile.ZipInfo(name)
    member.extra = extra
    return zipped([(member, b"text")])


def unicode_path(name):
    return struct.pack("<HHB4x", 0x7075, len(name) + 5, 1) + name


@pytest.mark.parametrize(
    "data",
    [
        zipped({"data?x": "{}"}).replace(b"?", b"\0"),
        with_extra("notes", unicode_path(b"data")),
        with_extra("m", struct.pack("<HHQ", 1, 8, 0) * 2),
        zipped({"m": b"text"}).replace(struct.pack("<II", 4, 4), struct.pack("<II", 4, 3)),
    ],
    ids=["nul", "two-names", "two-zip64-fields", "two-sizes"],
)
def test_a_member_that_loaders_could_read_in_two_ways_is_irregular(data):
    assert [each.rule for each in read(data).problems] == ["irregular"]


def test_ordinary_oddities_of_zips_stay_quiet():
    plain = zipped({"classes.dex": b"dex", "a": b"1", "A": b"2"})
    (directory,) = struct.unpack("<I", plain[-6:-2])
    block = b"APK Sig Block 42"
    signed = plain[:directory] + block + plain[directory:-6] + struct.pack("<IH", directory + 16, 0)
    for data in (signed, b"MZ" * 300 + plain, with_extra("_.txt", unicode_path("é.txt".encode()))):
        assert problems_in(data, path="m.zip") == []


@pytest.mark.parametrize(
    "checksum", [b"\x1c%06o\0", b"+%06o ", b"0o%05o\0", b" %o\0junk"], ids=range(4)
)
def test_a_tar_is_whatever_tarfile_opens(checksum):
    data = bytearray(tarred({"m": GUARD}, format=tarfile.USTAR_FORMAT))
    data[257:265], data[148:156] = bytes(8), b" " * 8
    data[148:156] = (checksum % sum(data[:512]))[:8].ljust(8, b"\0")
    assert tarfile.open(fileobj=io.BytesIO(data)).getnames() == ["m"]  # noqa: SIM115
    assert names_in(bytes(data)) == {CANARY}


@pytest.mark.parametrize("before", [b"", bytes(18), bytes(1800), b"\x01" + bytes(17)], ids=range(4))
@pytest.mark.parametrize("properties", [{}, {"lc": 0, "pb": 0}, {"lc": 1, "lp": 2}], ids=range(3))
def test_lzma_is_whatever_the_lzma_module_opens(before, properties):
    filters = [{"id": lzma.FILTER_LZMA1, **properties}]
    stream = lzma.compress(GUARD, lzma.FORMAT_ALONE, filters=filters)
    for data in (before + stream, before + lzma.compress(GUARD)):
        assert lzma.open(io.BytesIO(data)).read() == GUARD  # noqa: SIM115
        assert names_in(data) == {CANARY}


def test_a_header_that_also_suits_safetensors_hides_no_lzma():
    filters = [{"id": lzma.FILTER_LZMA1, "dict_size": 4096, "lc": 4}]
    stream = lzma.compress(GUARD + os.urandom(1_200_000), lzma.FORMAT_ALONE, filters=filters)
    data = stream[:5] + struct.pack("<Q", ord("{") << 24) + stream[13:]
    assert lzma.open(io.BytesIO(data)).read(len(GUARD)) == GUARD  # noqa: SIM115
    assert names_in(data) == {CANARY}


def test_numbers_that_start_like_lzma_are_no_archive():
    for numbers in ([0] * 5000, range(5000), [1, 2, 0, 0, 3] * 1000):
        assert read(struct.pack("<5000q", *numbers)) == read(b"")


@pytest.mark.parametrize(
    "data",
    [
        b"7z\xbc\xaf\x27\x1c\0\4",
        b"Rar!\x1a\x07\x01\0",
        b"MATLAB 7.3".ljust(512) + b"\x89HDF\r\n\x1a\n",
        zipped({"config.json": "{}", "model.weights.h5": b"\x89HDF\r\n\x1a\n"}),
    ],
    ids=["7z", "rar", "matlab", "keras"],
)
def test_what_is_not_opened_is_counted_as_not_read(data):
    write("m", data)
    outcome = check("m")
    assert (outcome.code, outcome.json["summary"]["not_read"]) == (0, 1)
    write("m", tarred({"a": data, "b": GOOD}))
    assert "not read" in check("m").json["warnings"][0]["message"]


def test_a_dictionary_past_the_limit_is_never_taken_for_chance():
    xz = bytearray(lzma.compress(GUARD))
    xz[16] = 34  # 512 MiB
    xz[20:24] = struct.pack("<I", zlib.crc32(xz[12:20]))
    for before in (b"", lzma.compress(b"", lzma.FORMAT_ALONE)):
        assert "256 MiB" in problems_in(before + xz)[0]


def test_damaged_gzip_is_not_excused_as_safetensors():
    first, second = bytearray(gzip.compress(b"", mtime=0)), bytearray(gzip.compress(GUARD))
    first[8], second[3] = ord("{"), 0x20  # a flag that zlib refuses and `gzip` ignores
    assert gzip.decompress(first + second) == GUARD
    assert "corrupt" in problems_in(bytes(first + second) + bytes(600_000))[0]


def test_a_zip_is_found_as_far_from_the_end_as_zipfile_looks():
    assert names_in(b"#" + zipped({"a": GUARD}) + bytes(0x10000), path="m.zip") == {CANARY}


def test_each_member_called_storages_counts():
    data = tarred({"storages": b""})[:512] + tarred({"storages": GOOD})
    assert "oldest format" in problems_in(data)[0]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (zipped({"a.npy": b"", "b.npy": b""}), "npz"),
        (zipped({"a.npy": b"", "b.txt": b""}), "zip"),
        (zipped({"_stable_baselines3_version": b"2"}), "zip"),
        (sample("torch/torchscript.pt"), "torchscript"),
        (torch_zip(GOOD) * 2, "distcp"),
        (zipped({"a": GOOD}) * 2, "zip>pickle"),
    ],
    ids=range(6),
)
def test_a_zip_is_named_for_its_layout(data, expected):
    assert read(data).format == expected


def test_text_called_zip_is_no_archive():
    assert read(b"<html>404</html>", path="m.zip") == read(b"")


def test_a_zip_that_torch_refuses_need_hold_no_pickle():
    assert problems_in(zipped({"a/data.pkl": b"not a pickle"})) == []


def test_storages_are_read_in_a_zip_that_torch_would_not_take_for_one():
    assert names_in(zipped({}) + torch_zip(GOOD, [GUARD])) == {CANARY}


def test_a_pickle_that_must_load_is_not_excused_as_safetensors():
    data = b"\x80\x02\0\0\0\0\0\0{".ljust(700)
    assert problems_in(data) == []
    assert problems_in(torch_zip(data))


def test_an_array_after_a_pickle_is_read():
    assert "numpy.dtype" in names_in(GOOD + sample("numpy/np2_object.npy"))


def test_names_are_bounded_over_all_members():
    members = {
        member: pickled(*(ref(member, f"B{number}") for number in range(5001))) for member in "ab"
    }
    assert "10,000 globals" in problems_in(zipped(members))[0]


def test_problems_of_one_kind_crowd_out_no_other():
    members = {f"{number}.pkl": GOOD[:-1] for number in range(30)}
    odd = {"z.npy": b"\x93NUMPY\7\0"}
    rules = [problem.rule for problem in read(zipped(members | odd)).problems]
    assert rules == ["unreadable"] * 20 + ["irregular"]
