import collections
import gzip
import os
import pickle
import re
import struct
import sys
import tarfile
import zipfile

import pytest

from picklegate.core import budget as budgets
from picklegate.core.blobs import CHUNK, FileBlob, Sequential
from picklegate.core.budget import Budget
from picklegate.core.errors import LimitExceeded
from picklegate.core.records import Limits
from tests.support import (
    CANARY,
    COMMAND,
    GOOD,
    GUARD,
    binary,
    check,
    names_in,
    pickled,
    policy,
    posix_only,
    problems_in,
    ref,
    run,
    tarred,
    write,
    zipped,
)


def nested(depth):
    data = GUARD
    for _ in range(depth):
        data = zipped({"inner": data})
    return data


def test_nesting_stops_at_eight_and_the_policy_can_raise_that():
    assert names_in(nested(8)) == {CANARY}
    write("deep.zip", nested(9))
    assert "limits.depth" in check("deep.zip").findings[0]["message"]
    policy("limits: {depth: 9}")
    assert check("deep.zip").verdicts == {("not-allowed", CANARY)}


def test_members_and_bytes_are_bounded():
    members = {str(number): b"x" for number in range(11)}
    for data in (zipped(members), tarred(members)):
        assert problems_in(data, limits=Limits(members=11)) == []
        assert "limits.members" in problems_in(data, limits=Limits(members=10))[0]
    zeros = gzip.compress(pickled(binary(bytes(100_000))))
    assert "limits.bytes" in problems_in(zeros, limits=Limits(bytes=50_000))[0]


def test_names_are_bounded_in_length_and_number():
    assert "length limit" in problems_in(pickled(ref("a" * 2000, "B")))[0]
    many = pickled(*(ref("a", f"B{number}") for number in range(10_001)))
    assert "10,000 globals" in problems_in(many)[0]


def test_nothing_is_allocated_from_a_declared_length():
    for opcode in (b"\x8e", b"\x8d", b"\x96"):
        assert "breaks off" in problems_in(b"\x80\x05" + opcode + b"\xff" * 8 + b"abc.")[0]


def repeated(unit, count):
    # With a name in it, a pickle is not skimmed.
    return gzip.compress(pickled(ref("builtins.getattr"))[:-1]) + gzip.compress(unit * count) * 50


def pax(kind, records, members):
    header = tarfile.TarInfo("pax")
    header.type, header.size = kind, len(records)
    padded = records + bytes(-len(records) % 512)
    return gzip.compress(
        header.tobuf() + padded + tarfile.TarInfo("a").tobuf() * members + bytes(1024)
    )


def overlapping(content, count):
    one = zipped({"a": content})
    start, end = one.rindex(b"PK\1\2"), one.rindex(b"PK\5\6")
    record = struct.pack("<4s4xHHIIH", b"PK\5\6", count, count, (end - start) * count, start, 0)
    return gzip.compress(one[:start] + one[start:end] * count + record)


BOMBS = {
    "pax digits": lambda: pax(tarfile.XHDTYPE, b"1" * 400_000, 1),
    "pax keys": lambda: pax(
        tarfile.XGLTYPE, b"".join(b"11 k%05d=\n" % n for n in range(50_000)), 20_000
    ),
    "overlapping": lambda: overlapping(b"V" * 20_000_000, 20_000),
    "marks": lambda: repeated(b"(", 1 << 20),
    "memo": lambda: repeated(b"\x94", 1 << 20),
    "strings": lambda: repeated(b"\x8c\xf0" + b"x" * 240, 1 << 15),
    "tuples": lambda: repeated(b"\x85", 1 << 20),
    "states": lambda: pickled(ref("pkg.Net"), b")R", b"}b" * 15_000),
    "arguments": lambda: pickled(
        ref("pkg.f"), b"q\0(", b"N" * 40_000, b"tq\1", b"h\0h\1R0" * 20_000
    ),
    "handed": lambda: pickled(
        b"(" + ref("pkg.Net") + b"2" * 20_000 + b"tq\0",
        *(ref(f"pkg.f{number}") + b"h\0R0" for number in range(300)),
    ),
    "skimmed": lambda: gzip.compress(b"\x80\x04") + gzip.compress(b"N0" * (1 << 22)) * 100,
    "pickles": lambda: gzip.compress(b"\x80\x04N." * (1 << 20)) * 50,
    "zips": lambda: zipped(
        dict.fromkeys(map(str, range(40)), zipped(dict.fromkeys(map(str, range(3000)), b"N."))),
        zipfile.ZIP_DEFLATED,
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_hits_a_limit_within_512_megabytes(name):
    import resource

    data = BOMBS[name]()
    assert len(data) < 2_000_000
    write("bomb", data)
    outcome = run(
        *COMMAND, "check", "--format", "json", "bomb",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (512 << 20, 512 << 20)),
    )  # fmt: skip
    (message,) = [each["message"] for each in outcome.findings if each["rule"] == "unreadable"]
    assert "limits.bytes" in message


def test_jumping_about_in_a_stream_restarts_it_only_a_few_times():
    starts = []

    def produce():
        starts.append(1)
        return (bytes([number]) * CHUNK for number in range(12))

    with Sequential(produce) as stream:
        for number in [11, 0] * 20:
            assert stream.read_at(number * CHUNK, 1) == bytes([number])
    assert len(starts) == 3


@posix_only
def test_odd_files_fail_by_name_and_the_run_goes_on():
    os.mkfifo("pipe")
    os.symlink("loop", "loop")
    os.symlink(".", "here")
    os.symlink("nothing", "dangling")
    assert check("dangling").code == 2
    write("good.pkl", GOOD)
    outcome = check(".")
    assert outcome.failed == ["loop", "pipe"]
    assert outcome.files["good.pkl"]["status"] == "pass"


@pytest.mark.parametrize(
    ("data", "limits"),
    [
        (nested(11), ""),
        (nested(3), "depth: 1"),
        (tarred(dict.fromkeys("abcdefghijk", b"x")), "members: 2"),
        (gzip.compress(pickled(binary(bytes(5_000_000)))), "bytes: 1000"),
    ],
    ids=["depth", "lowered-depth", "members", "bytes"],
)
def test_a_limits_message_gives_a_value_that_does(data, limits):
    write("m", data)
    policy(f"limits: {{{limits}}}")
    policy(re.search("`(limits: .*)`", check("m").findings[0]["message"])[1])
    assert ("unreadable", None) not in check("m").verdicts


def test_the_work_limit_is_raised_far_enough_for_the_part_not_yet_read():
    budget = Budget(Limits(), 100_000)
    budget.note_progress(100_000, 10_000)
    with pytest.raises(LimitExceeded) as raised:
        budget.spend_work(110_000_000)
    Budget(Limits(bytes=int(re.search(r"bytes: (\d+)", str(raised.value))[1])), 100_000).spend_work(
        1_100_000_000
    )


def test_a_file_that_passes_uncompressed_passes_compressed():
    table = pickle.dumps(collections.OrderedDict(ids=[f"user_{n}" for n in range(2_200_000)]), 4)
    assert problems_in(table) == problems_in(gzip.compress(table, 1)) == []


def test_a_large_file_may_decompress_past_the_default_limit():
    budget = Budget(Limits(), 2 << 20)
    budget.spend_bytes(2 * Limits().bytes)
    with pytest.raises(LimitExceeded):
        budget.spend_bytes(Limits().bytes)


@pytest.mark.parametrize(
    ("unit", "is_kept"),
    [(b"(", True), (b"\x8c\xf0" + b"x" * 240, True), (b"N0", False)],
    ids=["marks", "strings", "popped"],
)
def test_the_values_that_a_pickle_keeps_are_bounded(unit, is_kept, monkeypatch):
    monkeypatch.setattr(budgets, "_BYTES_PER_VALUE", Limits().bytes // 10_000)
    data = gzip.compress(pickled(ref("builtins.int"), unit * 20_000, b"N"))
    assert ["values" in problem for problem in problems_in(data)] == ([True] if is_kept else [])


def test_a_file_that_the_system_hands_over_in_pieces_is_read_whole(monkeypatch):
    write("m.pkl", GOOD + GUARD)
    descriptor = os.open("m.pkl", os.O_RDONLY | getattr(os, "O_BINARY", 0))
    whole_read = os.read
    monkeypatch.setattr(os, "read", lambda file, count: whole_read(file, min(count, 7)))
    # The size is that of a file which has shrunk since it was opened.
    with FileBlob(descriptor, 1000) as blob:
        assert blob.read_at(0, 1000) == GOOD + GUARD
