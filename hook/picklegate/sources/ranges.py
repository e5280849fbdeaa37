"""A file on an HTTP server, downloaded only where it is read.

Promise: a range must come back as that very range of a file of the expected size, and a file that
ends up here whole must have the expected hash. Otherwise reading raises FetchFailed. Parts of a
file cannot be checked, so for those the server is trusted.

The file is divided into blocks of 32 KiB. Reading a torch zip of any size fetches its last block,
for the directory, and the blocks that hold its pickles. While reads follow one another, each
request is twice as long as the one before. From a server that ignores `Range`, all of it is read.
"""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from http import HTTPStatus
from typing import NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.errors import FetchFailed

ATTEMPTS = 3

_BLOCK = 32 << 10
_MOST_BLOCKS_AHEAD = (8 << 20) // _BLOCK
_ALWAYS_WHOLE = 256 << 10  # a file up to this size is fetched whole, so its hash is checked


class Unserved(Exception):
    """HTTP did not get the bytes. It is no `FetchFailed`, since there may be another way."""


class Reply(NamedTuple):
    status: int  # 200 or 206
    headers: Mapping[str, str]  # whose keys ignore case
    read: Callable[[int], bytes]  # gives fewer bytes, or raises ConnectionError, if it breaks off


Get = Callable[[str], AbstractContextManager[Reply]]  # takes the value of a `Range` header


class RangedBlob(Blob):
    def __init__(self, get: Get, size: int, sha256: str | None) -> None:
        self.known_size = size
        self._get = get
        self._size = size
        self._sha256 = sha256
        self._all_blocks = range((size + _BLOCK - 1) // _BLOCK)

        # Blocks are kept in a temporary file, in the order that they arrive.
        self._cache = tempfile.TemporaryFile()  # noqa: SIM115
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
                self._download(self._worth_asking_for(block, blocks.stop))
            self._cache.seek(self._slot_of_block[block] * _BLOCK)
            pieces.append(self._cache.read(self._length(block)))
        start = blocks.start * _BLOCK
        return b"".join(pieces)[offset - start : end - start]

    def verify(self) -> None:
        if self._sha256 and not self._is_whole():
            self._download(self._all_blocks)

    def close(self) -> None:
        self._cache.close()

    def _is_whole(self) -> bool:
        return len(self._slot_of_block) == len(self._all_blocks)

    def _length(self, block: int) -> int:
        return min(_BLOCK, self._size - block * _BLOCK)

    def _worth_asking_for(self, start: int, stop: int) -> range:
        """These blocks, and those that are likely to be read next."""
        if self._size <= _ALWAYS_WHOLE:
            return self._all_blocks
        if start == self._last_request.stop:
            ahead = min(2 * len(self._last_request), _MOST_BLOCKS_AHEAD)
            stop = max(stop, start + ahead)
        return self._all_blocks[start:stop]

    def _download(self, blocks: range) -> None:
        self._last_request = blocks
        for _ in range(ATTEMPTS):
            with suppress(ConnectionError):
                self._receive(blocks)
                break
        else:
            raise Unserved("the download from the server broke off")
        if self._sha256 and self._is_whole() and self.sha256() != self._sha256:
            raise FetchFailed("the server sent content that does not match its hash")

    def _receive(self, blocks: range) -> None:
        last_byte = min(blocks.stop * _BLOCK, self._size) - 1
        span = f"{blocks.start * _BLOCK}-{last_byte}"
        with self._get(f"bytes={span}") as reply:
            if reply.status == HTTPStatus.PARTIAL_CONTENT:
                sent = reply.headers.get("Content-Range", "").strip()
                is_as_asked = sent in (f"bytes {span}/{self._size}", f"bytes {span}/*")
            else:
                blocks = self._all_blocks
                is_as_asked = reply.headers.get("Content-Length") in (None, str(self._size))
            if not is_as_asked:
                raise FetchFailed("the server's file does not have the expected size")

            for block in blocks:
                data = reply.read(self._length(block))
                if len(data) < self._length(block):
                    raise ConnectionError
                slot = self._slot_of_block.setdefault(block, len(self._slot_of_block))
                self._cache.seek(slot * _BLOCK)
                self._cache.write(data)
