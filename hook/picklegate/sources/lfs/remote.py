"""An object on an LFS server, downloaded only where it is read."""

import tempfile
from collections.abc import Callable

from urllib3 import BaseHTTPResponse

from picklegate.core.blobs import CHUNK, Blob
from picklegate.core.errors import FetchFailed
from picklegate.sources.lfs import web

_BLOCK = 1 << 15
_ALWAYS_WHOLE = 1 << 18  # so that its hash can be checked


class RemoteBlob(Blob):
    """Blocks are kept in a temporary file, in the order that they arrive."""

    def __init__(
        self,
        sha256: str,
        size: int,
        get: Callable[[dict[str, str]], BaseHTTPResponse],
        session: web.Session,
    ) -> None:
        self._sha256, self._get, self._session = sha256, get, session
        self._size = self.known_size = size
        self._block_count = -(-size // _BLOCK)
        self._cache = tempfile.TemporaryFile()  # noqa: SIM115
        self._slots: dict[int, int] = {}
        self._response: BaseHTTPResponse | None = None
        self._next_block = self._last_block = 0  # what the open response has left
        self._ignores_range = False
        self._read_ahead = 1

    def read_at(self, offset: int, count: int) -> bytes:
        end = min(offset + count, self._size)
        pieces = []
        last = (end - 1) // _BLOCK
        for block in range(offset // _BLOCK, last + 1) if end > offset else ():
            if block not in self._slots:
                self._download(block, last)
            pieces.append(self._cached(block))
        return b"".join(pieces)[offset % _BLOCK : offset % _BLOCK + end - offset]

    def verify(self) -> None:
        """Parts of an object cannot be checked, but a stream that was begun can be finished."""
        if self._ignores_range and len(self._slots) < self._block_count:
            self._download(self._block_count - 1, self._block_count - 1)

    def close(self) -> None:
        self._drop_response()
        self._cache.close()

    def _cached(self, block: int) -> bytes:
        self._cache.seek(self._slots[block] * _BLOCK)
        return self._cache.read(self._length(block))

    def _length(self, block: int) -> int:
        return min(_BLOCK, self._size - block * _BLOCK)

    def _download(self, block: int, last: int) -> None:
        for _ in range(web.ATTEMPTS):
            try:
                if self._response is None:
                    self._request(block, last)
                while self._next_block <= (block if self._ignores_range else self._last_block):
                    self._receive_block()
                break
            except web.NETWORK_ERRORS:
                self._drop_response()
        else:
            raise web.Unserved("the download from the LFS server broke off")
        if not self._ignores_range:
            self._drop_response()
        if len(self._slots) == self._block_count and self.sha256() != self._sha256:
            raise FetchFailed("the LFS server sent content that does not match its hash")

    def _request(self, block: int, last: int) -> None:
        in_sequence = block > 0 and block == self._next_block
        self._read_ahead = min(self._read_ahead * 2, 8 * CHUNK // _BLOCK) if in_sequence else 1
        last = min(max(last, block + self._read_ahead - 1), self._block_count - 1)
        if self._size <= _ALWAYS_WHOLE:
            block, last = 0, self._block_count - 1
        first_byte, last_byte = block * _BLOCK, last * _BLOCK + self._length(last) - 1
        self._response = response = self._get({"Range": f"bytes={first_byte}-{last_byte}"})
        self._ignores_range = response.status != 206 and self._size > _ALWAYS_WHOLE
        self._next_block, self._last_block = block if response.status == 206 else 0, last
        if response.status == 206:
            agrees = response.headers.get("Content-Range", "").strip() in (
                f"bytes {first_byte}-{last_byte}/{total}" for total in (self._size, "*")
            )
        else:
            agrees = response.headers.get("Content-Length") in (None, str(self._size))
        if not agrees:
            raise FetchFailed("the LFS server's object does not have the pointer's size")

    def _receive_block(self) -> None:
        assert self._response is not None
        data = self._session.read(self._response, self._length(self._next_block))
        if len(data) < self._length(self._next_block):
            raise ConnectionError
        self._cache.seek(self._slots.setdefault(self._next_block, len(self._slots)) * _BLOCK)
        self._cache.write(data)
        self._next_block += 1

    def _drop_response(self) -> None:
        if self._response is not None:
            self._response.close()
            self._response = None
