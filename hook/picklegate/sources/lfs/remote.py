"""An object on an LFS server, downloaded only where it is read.

Promise: every reply must agree with the pointer's size, and an object that ends up here whole must
have the pointer's hash, or reading raises FetchFailed. Parts of an object cannot be checked, so for
those the server is trusted.

The object is divided into blocks of 32 KiB. Reading a torch zip of any size fetches its last
block, for the directory, and the blocks that hold its pickles. While reads follow one another,
each request is twice as long as the one before. A server that ignores `Range` sends the object
from its start, and that reply stays open and is read only as far as needed.
"""

import tempfile
from collections.abc import Callable
from http import HTTPStatus

from urllib3 import BaseHTTPResponse

from picklegate.core.blobs import Blob
from picklegate.core.errors import FetchFailed
from picklegate.sources.lfs import web

_BLOCK = 32 << 10
_MOST_BLOCKS_AHEAD = (8 << 20) // _BLOCK
_ALWAYS_WHOLE = 256 << 10  # an object up to this size is fetched whole, so its hash is checked


class RemoteBlob(Blob):
    """`get` takes the value of a `Range` header, and returns a reply with status 200 or 206."""

    def __init__(
        self,
        sha256: str,
        size: int,
        get: Callable[[str], BaseHTTPResponse],
        session: web.Session,
    ) -> None:
        self.known_size = size
        self._size = size
        self._sha256 = sha256
        self._get = get
        self._session = session
        self._block_count = (size + _BLOCK - 1) // _BLOCK

        # Blocks are kept in a temporary file, in the order that they arrive.
        self._cache = tempfile.TemporaryFile()  # noqa: SIM115
        self._slot_of_block: dict[int, int] = {}

        self._response: BaseHTTPResponse | None = None
        self._next_block = 0  # that the latest response delivers
        self._last_block = 0  # that it was asked for
        self._ignores_range = False
        self._blocks_ahead = 1

    def read_at(self, offset: int, count: int) -> bytes:
        end = min(offset + count, self._size)
        if end <= offset:
            return b""
        first = offset // _BLOCK
        last = (end - 1) // _BLOCK
        pieces = []
        for block in range(first, last + 1):
            if block not in self._slot_of_block:
                self._download(block, last)
            pieces.append(self._cached(block))
        start = first * _BLOCK
        return b"".join(pieces)[offset - start : end - start]

    def verify(self) -> None:
        """Parts of an object cannot be checked, but a stream that was begun can be finished."""
        if self._ignores_range and not self._is_whole():
            last = self._block_count - 1
            self._download(last, last)

    def close(self) -> None:
        self._drop_response()
        self._cache.close()

    def _is_whole(self) -> bool:
        return len(self._slot_of_block) == self._block_count

    def _cached(self, block: int) -> bytes:
        self._cache.seek(self._slot_of_block[block] * _BLOCK)
        return self._cache.read(self._length(block))

    def _length(self, block: int) -> int:
        return min(_BLOCK, self._size - block * _BLOCK)

    def _download(self, first: int, last: int) -> None:
        """Get the block `first`, and if the server sends ranges, those up to `last` with it."""
        for _ in range(web.ATTEMPTS):
            try:
                self._receive(first, last)
                break
            except web.NETWORK_ERRORS:
                self._drop_response()
        else:
            raise web.Unserved("the download from the LFS server broke off")
        if self._is_whole() and self.sha256() != self._sha256:
            raise FetchFailed("the LFS server sent content that does not match its hash")

    def _receive(self, first: int, last: int) -> None:
        if self._response is None:
            self._request(self._blocks_to_ask_for(first, last))
        if self._ignores_range:
            self._receive_up_to(first)
        else:
            self._receive_up_to(self._last_block)
            self._drop_response()

    def _blocks_to_ask_for(self, first: int, last: int) -> range:
        if self._size <= _ALWAYS_WHOLE:
            return range(self._block_count)
        follows_last_read = first > 0 and first == self._next_block
        if follows_last_read:
            self._blocks_ahead = min(self._blocks_ahead * 2, _MOST_BLOCKS_AHEAD)
        else:
            self._blocks_ahead = 1
        end = max(last + 1, first + self._blocks_ahead)
        return range(first, min(end, self._block_count))

    def _request(self, blocks: range) -> None:
        first_byte = blocks.start * _BLOCK
        last_byte = min(blocks.stop * _BLOCK, self._size) - 1
        span = f"{first_byte}-{last_byte}"
        response = self._get(f"bytes={span}")
        self._response = response
        self._last_block = blocks[-1]

        if response.status == HTTPStatus.PARTIAL_CONTENT:
            self._ignores_range = False
            self._next_block = blocks.start
            sent = response.headers.get("Content-Range", "").strip()
            has_right_size = sent in (f"bytes {span}/{self._size}", f"bytes {span}/*")
        else:
            self._ignores_range = self._size > _ALWAYS_WHOLE
            self._next_block = 0
            has_right_size = response.headers.get("Content-Length") in (None, str(self._size))
        if not has_right_size:
            raise FetchFailed("the LFS server's object does not have the pointer's size")

    def _receive_up_to(self, last: int) -> None:
        assert self._response is not None
        while self._next_block <= last:
            block = self._next_block
            data = self._session.read_content(self._response, self._length(block))
            if len(data) < self._length(block):
                raise ConnectionError
            slot = self._slot_of_block.setdefault(block, len(self._slot_of_block))
            self._cache.seek(slot * _BLOCK)
            self._cache.write(data)
            self._next_block += 1

    def _drop_response(self) -> None:
        if self._response is not None:
            self._response.close()
            self._response = None
