"""What is said of a whole file: what was not read, a zip at its end, and the torch files in it."""

import gzip
import os
import zlib

import pytest

from tests.core.formats.test_npy import of_type
from tests.core.formats.test_streams import CASES, handing, legacy_file
from tests.support import (
    CANARY,
    GOOD,
    GUARD,
    binary,
    names_in,
    pickled,
    problems_in,
    read,
    sample,
    tarred,
    text,
    torch_zip,
    zipped,
)

FIRMWARE = b"\x7f\xe0\x13\xff" * 300
HDF5 = b"\x89HDF\r\n\x1a\n"


def test_an_archive_with_a_clean_pickle_and_members_that_are_not_opened_is_read_in_part():
    contents = read((CASES / "partly-read.zip").read_bytes())
    assert (contents.has_pickle, contents.problems) == (True, ())
    assert contents.not_read == "HDF5 files are not opened (member w.h5)"


@pytest.mark.parametrize(
    ("name", "data", "said", "is_misnamed"),
    [
        ("m.pt", FIRMWARE, "no format", True),
        ("run/pytorch_model.bin", FIRMWARE, "no format", True),
        ("m.pkl.gz", gzip.compress(FIRMWARE), "no format", False),
        ("m.ckpt", bytes(5000), "no format", True),
        ("m.pt", b"", "empty", True),
        ("m.bin", b"<!DOCTYPE html><html>", "web page", True),
        ("m.pkl", GOOD.decode("latin-1").encode(), "re-encoded", True),
        ("pytorch_model/firmware.bin", FIRMWARE, "no format", False),
        ("survey.sav", b"$FL2@(#) SPSS DATA FILE", "no format", False),
        ("m.zip", zipped({"a.pkl": GOOD, "b.pkl": FIRMWARE}), "member b.pkl", False),
    ],
    ids=range(10),
)
def test_a_checkpoints_name_in_an_unknown_format_is_not_read(name, data, said, is_misnamed):
    contents = read(data, path=name)
    assert said in contents.not_read
    assert (contents.problems, contents.is_misnamed) == ((), is_misnamed)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("._pytorch_model.bin", (CASES / "reports/._pytorch_model.bin").read_bytes()),
        ("pytorch_model.bin", sample("nopickle/model.safetensors")),
        ("m.pt", sample("nopickle/model.gguf")),
        ("m.pt", sample("nopickle/header_0x280.safetensors")),
        ("sheet.xlsx", zipped({"xl/printerSettings1.bin": FIRMWARE})),
        ("firmware.dat", FIRMWARE),
        ("notes.txt", b"HK is a city, and x^2 a square\n"),
    ],
    ids=range(7),
)
def test_other_formats_hold_no_pickle(name, data):
    contents = read(data, path=name)
    assert (contents.has_pickle, contents.problems, contents.not_read) == (False, (), None)


@pytest.mark.parametrize("window", range(9, 16))
@pytest.mark.parametrize("level", [1, 3, 6, 9])
def test_any_zlib_header_counts(window, level):
    compressor = zlib.compressobj(level, wbits=window)
    assert names_in(compressor.compress(GUARD) + compressor.flush()) == {CANARY}


def test_a_text_pickle_may_start_with_a_zlib_header():
    contents = read(b"(S'\\x01'\np0\ntp1\n.", path="m.pkl")
    assert (contents.format, contents.problems, contents.not_read) == ("pickle", (), None)


@pytest.mark.parametrize("header", [b"\x78\x5e", b"\x68\x81", b"\x5d\x00\x00"])
def test_a_stream_that_is_damaged_from_its_start_is_never_without_a_pickle(header):
    data = header + b"\xff" * 100
    assert "stream" in problems_in(data, path="m.joblib")[0]
    for name in ("m.dat", "firmware.bin"):
        contents = read(data, path=name)
        assert (contents.problems, "stream" in contents.not_read) == ((), True)


def test_compressed_text_that_is_cut_off_is_not_read():
    whole = gzip.compress(b"log " + os.urandom(9000).hex().encode())
    assert read(whole, path="log.gz").not_read is None
    cut = read(whole[:5000], path="log.gz")
    assert (cut.problems, cut.not_read) == ((), "the gzip stream breaks off before its end")


def test_damage_far_from_the_start_counts_under_a_checkpoints_name_or_behind_a_pickle():
    rest = b"\xff" + os.urandom(2_000_000)
    for start, name in ((b"", "m.pkl.gz"), (GOOD, "m.gz")):
        assert "breaks off" in problems_in(gzip.compress(start + rest)[:-20], path=name)[0]


@pytest.mark.parametrize("name", ["m.pth", "m.bin", "m.sav", "m.zip"])
@pytest.mark.parametrize(
    "data",
    [
        b"04" + torch_zip(GUARD)[2:],
        b"04" + torch_zip(GOOD, [GUARD])[2:],
        b"header" + torch_zip(GUARD) + b"signature",
        GOOD + b"header" + torch_zip(GUARD),
    ],
    ids=["tag", "storage", "between-other-bytes", "after-a-pickle"],
)
def test_a_zip_at_the_end_counts_under_a_checkpoints_name(name, data):
    assert (names_in(data, path=name), problems_in(data, path=name)) == ({CANARY}, [])


@pytest.mark.parametrize("start", [b"header", GOOD + b"header"])
def test_a_member_can_end_in_a_zip_too(start):
    assert names_in(tarred({"m.pth": start + torch_zip(GUARD)})) == {CANARY}


def test_under_a_zips_name_anything_may_lie_before_and_after_it():
    assert names_in(GOOD + b"header" + torch_zip(GUARD) + b"signature", path="m.zip") == {CANARY}


def test_an_end_record_without_a_directory_is_chance():
    assert problems_in(FIRMWARE + b"PK\5\6" + FIRMWARE, path="firmware.bin") == []


def test_a_zip_that_is_a_value_in_a_pickle_is_only_data():
    contents = read(pickled(binary(zipped({"weights.h5": HDF5}))), path="m.pkl")
    assert (contents.format, contents.problems, contents.not_read) == ("pickle", (), None)


@pytest.mark.parametrize("name", ["m.npy", "m.NPZ", "m.npy.gz"])
def test_under_a_name_of_numpys_no_storage_is_left_unread(name):
    assert names_in(torch_zip(GOOD, [GUARD]), path=name) == {CANARY}


def torch_files_in(data):
    found = []

    def note(place, blob):
        found.append((place.member, blob.read_at(0, 1 << 20)))

    assert read(data, on_torch_file=note).has_torch_file == bool(found)
    return found


def test_each_torch_file_is_shown_at_any_depth():
    new, old = torch_zip(GOOD), legacy_file(b"N")
    assert torch_files_in(new) == [(None, new)]
    assert torch_files_in(gzip.compress(old)) == [(None, old)]
    nested = tarred({"a.zip": zipped({"new.pt": new, "plain.pt": GOOD}), "old.pt": old})
    assert torch_files_in(nested) == [("a.zip!new.pt", new), ("old.pt", old)]


def test_what_torch_load_is_never_given_is_no_torch_file():
    assert torch_files_in(handing(legacy_file(b"N"), "torch.storage._load_from_bytes")) == []
    assert torch_files_in(zipped({"project/data.pkl": GOOD})) == []


def test_a_token_is_noted_in_training_arguments_only():
    with_token = pickled(text("hf_" + "a" * 34))
    assert read(tarred({"training_args.bin": with_token})).secret.member == "training_args.bin"
    assert read(torch_zip(with_token), path="run/training_args.bin").secret
    assert read(with_token, path="corpus.pkl").secret is None
    assert read(GOOD, path="training_args.bin").secret is None


@pytest.mark.parametrize("name", ["m.pth.gz", "m.zip.gz"])
def test_a_zip_at_the_end_counts_inside_a_compressed_file(name):
    data = gzip.compress(b"04" + torch_zip(GUARD)[2:])
    assert (names_in(data, path=name), problems_in(data, path=name)) == ({CANARY}, [])


def test_a_name_counts_through_two_compressions():
    data = gzip.compress(zlib.compress(b"ccanary_pkg\ntouch\n.x"))
    assert names_in(data, path="m.sav.z.gz") == {CANARY}


def test_a_compressed_tar_is_an_archive_whatever_its_name_says_before_that():
    data = gzip.compress(tarred({"config.json": b"{\n}\n"}))
    assert read(data, path="run.ckpt.tar.gz") == read(data)


def test_storages_after_an_array_are_read_under_a_name_of_numpys():
    member = of_type("'|u1'") + b"ab" + torch_zip(GOOD, [GUARD])
    assert names_in(tarred({"m.npy": member})) == {CANARY}


@pytest.mark.parametrize("before", [GOOD, of_type("'|u1'") + b"ab"], ids=["pickle", "array"])
def test_a_tar_can_follow_a_pickle_or_an_array(before):
    assert names_in(before + tarred({"m": GUARD})) == {CANARY}


def test_a_stream_that_is_cut_off_counts_at_any_depth():
    cut = gzip.compress(b"log " + os.urandom(9000).hex().encode())[:5000]
    contents = read(zipped({"m.pkl": GOOD, "log.gz": cut}))
    assert contents.problems == ()
    assert contents.not_read == "the gzip stream breaks off before its end (member log.gz)"
    assert "breaks off" in problems_in(gzip.compress(cut), path="m.pt")[0]
