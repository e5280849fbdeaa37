"""Bytes read by offset, wherever they come from: a file, git, a server or a decompressor.

Every reader takes a `Blob`, so it can step over gigabytes of weights without knowing where they
lie. A kind of blob needs only `read_at`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterator
from typing import IO, TYPE_CHECKING

from picklegate.core.errors import Damaged

if TYPE_CHECKING:
    from typing_extensions import Self

CHUNK = 1 << 20
_RESTARTS = 2


class Blob:
    known_size: int | None = None  # None until a stream has been read to its end
    damage: str | None = None  # why a stream ended early, once it has been read that far

    def read_at(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes. Fewer always means that the blob ends there."""
        raise NotImplementedError

    def size(self) -> int:
        """The exact size, which for a compressed stream costs reading all of it."""
        if self.known_size is None:
            self.known_size = sum(map(len, self.chunks()))
        return self.known_size

    def reaches(self, end: int) -> bool:
        """Whether there are at least `end` bytes. A stream is read no further than that."""
        if self.known_size is not None:
            return end <= self.known_size
        return end == 0 or bool(self.read_at(end - 1, 1))

    def read_exactly(self, offset: int, count: int) -> bytes:
        if offset < 0 or len(data := self.read_at(offset, count)) < count:
            raise Damaged("the file ends too early")
        return data

    def chunks(self, offset: int = 0) -> Generator[bytes, None, None]:
        # Start small: most callers stop after the first bytes.
        count = 4096
        while chunk := self.read_at(offset, count):
            yield chunk
            offset += len(chunk)
            count = min(count * 4, CHUNK)

    def skip_zeros(self, offset: int) -> int | None:
        """The offset of the next byte that is not zero, if there is one."""
        for chunk in self.chunks(offset):
            if chunk != bytes(len(chunk)):  # far quicker than stripping every chunk
                return offset + len(chunk) - len(chunk.lstrip(b"\0"))
            offset += len(chunk)
        return None

    def sha256(self) -> str:
        import hashlib

        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()

    def close(self) -> None:
        """Release files and connections."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class BytesBlob(Blob):
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.known_size = len(data)

    def read_at(self, offset: int, count: int) -> bytes:
        return self._data[offset : offset + count]


class FileBlob(Blob):
    """Owns an open descriptor. A file object would double the cost of a run over source files."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor = descriptor
        self._size = size
        self.known_size = size
        self._position = 0

    def read_at(self, offset: int, count: int) -> bytes:
        count = min(count, self._size - offset)
        if count <= 0:
            return b""
        if offset != self._position:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
        data = os.read(self._descriptor, count)
        while len(data) < count and (more := os.read(self._descriptor, count - len(data))):
            data += more
        self._position = offset + len(data)
        return data

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1


class Window(Blob):
    """A stretch of another blob. Without a size it runs to the end."""

    def __init__(self, whole: Blob, start: int, size: int | None = None) -> None:
        if size is None and whole.known_size is not None:
            size = max(whole.known_size - start, 0)
        self._whole = whole
        self._start = start
        self.known_size = size

    def read_at(self, offset: int, count: int) -> bytes:
        if self.known_size is not None:
            count = min(count, self.known_size - offset)
        if count <= 0:
            return b""
        return self._whole.read_at(self._start + offset, count)


class Sequential(Blob):
    """Random access to a stream that can only be produced from its start.

    The last few megabytes stay in memory. Going further back starts the stream again. After
    `_RESTARTS` of those it is kept in a temporary file, so that the total cost stays linear.

    A stream that raises `Damaged` ends there, with the message in `damage`. Its reader thus gets
    all that came before, and must look at `damage` afterwards.
    """

    def __init__(
        self,
        produce: Callable[[], Iterator[bytes]],
        on_new_bytes: Callable[[int], None] = lambda count: None,
    ) -> None:
        self._produce = produce
        self._on_new_bytes = on_new_bytes  # is not told of bytes that are produced again
        self._restarts_left = _RESTARTS
        self._spool: IO[bytes] | None = None
        self._furthest = 0  # how far the stream has ever been produced
        self._begin()

    def _begin(self) -> None:
        self._stream = self._produce()
        self._produced = 0
        self._recent = bytearray()  # the last bytes produced, unless they go to the spool
        self._recent_start = 0
        if self._restarts_left == 0:
            import tempfile

            self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._restarts_left -= 1

    def read_at(self, offset: int, count: int) -> bytes:
        if self.known_size is not None and offset >= self.known_size:
            return b""
        if self._spool is None and offset < self._recent_start:
            self._begin()
        while self._produced < offset + count and self._advance():
            surplus = min(offset, self._produced) - self._recent_start - 2 * CHUNK
            if surplus > CHUNK:
                del self._recent[:surplus]
                self._recent_start += surplus
        if offset >= self._produced:
            return b""
        if self._spool is not None:
            self._spool.seek(offset)
            return self._spool.read(min(count, self._produced - offset))
        index = offset - self._recent_start
        return bytes(memoryview(self._recent)[index : index + count])

    def _advance(self) -> bool:
        """Produce one more chunk, and say whether there was one."""
        try:
            chunk = next(self._stream, None)
        except Damaged as error:
            self.damage = str(error)
            chunk = None
        if chunk is None:
            self.known_size = self._produced
            return False
        if self._spool is None:
            self._recent += chunk
        else:
            self._spool.seek(self._produced)
            self._spool.write(chunk)
        self._produced += len(chunk)
        if self._produced > self._furthest:
            self._on_new_bytes(self._produced - self._furthest)
            self._furthest = self._produced
        return True

    def size(self) -> int:
        while self.known_size is None:
            self.read_at(self._furthest, CHUNK)
        return self.known_size

    def close(self) -> None:
        self._stream = iter(())
        if self._spool is not None:
            self._spool.close()
