import hashlib
import random
from contextlib import contextmanager

import pytest

from picklegate.core.errors import FetchFailed
from picklegate.sources.ranges import RangedBlob, Reply, Unserved

NOISE = random.Random(0).randbytes(1_000_000)
ZIP = b"PK\x03\x04" + NOISE


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def serving(content, asked, *, honours_range=True, chunk_size=5_000):
    @contextmanager
    def get(header):
        first, last = map(int, header.removeprefix("bytes=").split("-"))
        asked.append(last + 1 - first)
        status, headers, body = 200, {}, content
        if honours_range:
            status, body = 206, content[first : last + 1]
            headers = {"Content-Range": f"bytes {first}-{last}/{len(content)}"}
        starts = range(0, len(body), chunk_size)
        yield Reply(status, headers, (body[start : start + chunk_size] for start in starts))

    return get


@pytest.mark.parametrize("honours_range", [True, False])
@pytest.mark.parametrize("chunk_size", [999, 1 << 15, 1 << 20])
def test_any_read_gives_the_files_own_bytes(honours_range, chunk_size):
    get = serving(ZIP, [], honours_range=honours_range, chunk_size=chunk_size)
    chance = random.Random(1)
    with RangedBlob(get, len(ZIP), sha256(ZIP), "m.pt") as blob:
        for _ in range(200):
            offset, count = chance.randrange(len(ZIP) + 9), chance.randrange(70_000)
            assert blob.read_at(offset, count) == ZIP[offset : offset + count]


def test_reading_on_takes_few_requests_and_no_byte_twice():
    asked = []
    with RangedBlob(serving(ZIP, asked), len(ZIP), sha256(ZIP), "m.pt") as blob:
        for offset in range(0, len(ZIP), 4096):
            blob.read_at(offset, 4096)
    assert (len(asked), sum(asked)) == (5, len(ZIP))


@pytest.mark.parametrize("size", [100, 1 << 15, 1 << 16])
@pytest.mark.parametrize(("surplus", "error"), [(1, FetchFailed), (-1, Unserved)])
def test_a_reply_without_a_length_must_end_where_the_file_does(size, surplus, error):
    get = serving(NOISE[: size + surplus], [], honours_range=False)
    with RangedBlob(get, size, None, "m.pt") as blob, pytest.raises(error):
        blob.read_at(0, 1)


def test_content_that_failed_its_hash_is_not_given_on_a_second_try():
    get = serving(bytes(len(ZIP)), [])
    with RangedBlob(get, len(ZIP), sha256(ZIP), "m.pt") as blob:
        for _ in range(2):
            with pytest.raises(FetchFailed, match="hash"):
                blob.read_at(0, 1)
