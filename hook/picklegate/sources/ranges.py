"""A file on an HTTP server, downloaded only where it is read.

Promise: a range must come back as that very range of a file of the expected size, and a file that
ends up here whole must have the expected hash. Otherwise reading raises FetchFailed. Parts of a
file cannot be checked, so the server is trusted for them only if the file's start is recognised.
Any other file that has a hash is downloaded whole.

The file is divided into blocks of 32 KiB. Reading a torch zip of any size fetches its last block,
for the directory, and the blocks that hold its pickles. While reads follow one another, each
request is twice as long as the one before. From a server that ignores `Range`, all of it is read,
unless its start shows a format without pickles.
"""

import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from http import HTTPStatus
from typing import NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.errors import FetchFailed
from picklegate.sources.pointers import HEAD_SIZE, is_other_format, is_recognised

ATTEMPTS = 3
ALWAYS_WHOLE = 256 << 10  # a file up to this size is fetched whole, so its hash is checked

_BLOCK = 32 << 10
_MOST_BLOCKS_AHEAD = (8 << 20) // _BLOCK
_MOST_IN_MEMORY = 1 << 20
_OTHER_SIZE = "the server's file does not have the expected size"


class Unserved(Exception):
    """HTTP did not get the bytes. It is no `FetchFailed`, since there may be another way."""


class Reply(NamedTuple):
    status: int  # 200 or 206
    headers: Mapping[str, str]  # whose keys ignore case
    chunks: Iterator[bytes]  # if the reply breaks off, they end early


Get = Callable[[str], AbstractContextManager[Reply]]  # takes the value of a `Range` header


class RangedBlob(Blob):
    def __init__(self, get: Get, size: int, sha256: str | None, path: str) -> None:
        self.known_size = size
        self._get = get
        self._size = size
        self._sha256 = sha256
        self._path = path
        self._all_blocks = range((size + _BLOCK - 1) // _BLOCK)

        # Blocks are kept in the order that they arrive, in memory or else in a temporary file.
        self._cache = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._cache.close)  # it may be kept open, to be read again
        self._slot_of_block: dict[int, int] = {}
        self._last_request = range(0)

    def read_at(self, offset: int, count: int) -> bytes:
        end = min(offset + count, self._size)
        if end <= offset:
            return b""
        blocks = range(offset // _BLOCK, (end - 1) // _BLOCK + 1)
        pieces = []
        for block in blocks:
            if block not in self._slot_of_block:
                try:
                    self._download(self._worth_asking_for(block, blocks.stop))
                except (FetchFailed, Unserved):
                    self._slot_of_block.clear()  # or another read would get unchecked bytes
                    raise
            self._cache.seek(self._slot_of_block[block] * _BLOCK)
            pieces.append(self._cache.read(self._length(block)))
        start = blocks.start * _BLOCK
        return b"".join(pieces)[offset - start : end - start]

    def close(self) -> None:
        self._cache.close()

    def _length(self, block: int) -> int:
        return min(_BLOCK, self._size - block * _BLOCK)

    def _worth_asking_for(self, start: int, stop: int) -> range:
        """These blocks, and those that are likely to be read next."""
        if self._size <= ALWAYS_WHOLE:
            return self._all_blocks
        if start == self._last_request.stop:
            ahead = min(2 * len(self._last_request), _MOST_BLOCKS_AHEAD)
            stop = max(stop, start + ahead)
        return self._all_blocks[start:stop]

    def _download(self, blocks: range) -> None:
        self._last_request = blocks
        if not any(self._receive(blocks) for _ in range(ATTEMPTS)):
            raise Unserved("the download from the server broke off")
        if self._sha256 is None:
            return
        if len(self._slot_of_block) == len(self._all_blocks):
            if self.sha256() != self._sha256:
                raise FetchFailed("the server sent content that does not match its hash")
        elif blocks.start == 0 and not self._starts_as(is_recognised):
            self._download(self._all_blocks[blocks.stop :])

    def _starts_as(self, test: Callable[[bytes, int, str], bool]) -> bool:
        return test(self.read_at(0, HEAD_SIZE), self._size, self._path)

    def _receive(self, blocks: range) -> bool:
        """Make one request, and say whether the reply came to its end."""
        last_byte = min(blocks.stop * _BLOCK, self._size) - 1
        span = f"{blocks.start * _BLOCK}-{last_byte}"
        with self._get(f"bytes={span}") as reply:
            may_stop_early = False
            if reply.status == HTTPStatus.PARTIAL_CONTENT:
                sent = reply.headers.get("Content-Range", "").strip()
                if sent not in (f"bytes {span}/{self._size}", f"bytes {span}/*"):
                    raise FetchFailed(_OTHER_SIZE)
            else:
                # The server has ignored the range. Without a length, it may be sending any page.
                length = reply.headers.get("Content-Length")
                if length not in (None, str(self._size)):
                    raise FetchFailed(_OTHER_SIZE)
                may_stop_early = length is not None and blocks == range(1)
                blocks = self._all_blocks

            pieces = _in_blocks(reply.chunks)
            for block in blocks:
                data = next(pieces, b"")
                if len(data) < self._length(block):
                    return False
                if len(data) > self._length(block):
                    raise FetchFailed(_OTHER_SIZE)
                slot = self._slot_of_block.setdefault(block, len(self._slot_of_block))
                self._cache.seek(slot * _BLOCK)
                self._cache.write(data)
                if block == 0 and may_stop_early and self._starts_as(is_other_format):
                    return True
            if next(pieces, None):
                raise FetchFailed(_OTHER_SIZE)
        return True


def _in_blocks(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """The same bytes in pieces of a block's length, of which the last may be shorter."""
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        while len(pending) >= _BLOCK:
            yield bytes(pending[:_BLOCK])
            del pending[:_BLOCK]
    if pending:
        yield bytes(pending)
