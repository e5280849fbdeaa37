"""Bytes read by offset, wherever they come from. A short read always means the end."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterator
from typing import IO, TypeVar

from picklegate.core.errors import Damaged

CHUNK = 1 << 20
AnyBlob = TypeVar("AnyBlob", bound="Blob")


class Blob:
    known_size: int | None = None

    def read_at(self, offset: int, count: int) -> bytes:
        raise NotImplementedError

    def size(self) -> int:
        """The exact size, which for a compressed stream costs reading all of it."""
        if self.known_size is None:
            self.known_size = sum(map(len, self.chunks()))
        return self.known_size

    def reaches(self, end: int) -> bool:
        if self.known_size is not None:
            return end <= self.known_size
        return end == 0 or bool(self.read_at(end - 1, 1))

    def read_exactly(self, offset: int, count: int) -> bytes:
        data = self.read_at(offset, count) if offset >= 0 else b""
        if len(data) < count:
            raise Damaged("the file ends too early")
        return data

    def chunks(self, offset: int = 0) -> Generator[bytes, None, None]:
        # Start small: most callers stop after the first bytes.
        count = 4096
        while chunk := self.read_at(offset, count):
            yield chunk
            offset += len(chunk)
            count = min(count * 4, CHUNK)

    def sha256(self) -> str:
        import hashlib

        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()

    def verify(self) -> None:
        """Prove, where that is possible and due, that what was read is the true content."""

    def close(self) -> None:
        """Release files and connections."""

    def __enter__(self: AnyBlob) -> AnyBlob:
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
        self._size = self.known_size = size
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
        self._whole, self._start = whole, start
        self.known_size = size

    def read_at(self, offset: int, count: int) -> bytes:
        if self.known_size is not None:
            count = min(count, self.known_size - offset)
        return self._whole.read_at(self._start + offset, count) if count > 0 else b""


class Sequential(Blob):
    """Random access to a stream that can only be produced from its start.

    The last few megabytes stay in memory. Going further back starts the stream again, and after
    `restarts` of those it is kept in a temporary file, so the total cost stays linear.
    A stream that breaks ends there, with the cause in `damage`.
    """

    def __init__(
        self,
        produce: Callable[[], Iterator[bytes]],
        on_new_bytes: Callable[[int], None] = lambda count: None,
        restarts: int = 2,
    ) -> None:
        self._produce, self._on_new_bytes, self._restarts = produce, on_new_bytes, restarts
        self._spool: IO[bytes] | None = None
        self.damage: str | None = None
        self.furthest = 0
        self._begin()

    def _begin(self) -> None:
        self._stream = self._produce()
        self._recent = bytearray()
        self._end = 0
        if self._restarts == 0:
            import tempfile

            self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._restarts -= 1

    def read_at(self, offset: int, count: int) -> bytes:
        if self.known_size is not None and offset >= self.known_size:
            return b""
        if self._spool is None and offset < self._end - len(self._recent):
            self._begin()
        while self._end < offset + count and self._advance():
            surplus = min(offset, self._end) - 2 * CHUNK - (self._end - len(self._recent))
            if surplus > CHUNK:
                del self._recent[:surplus]
        if offset >= self._end:
            return b""
        if self._spool is not None:
            self._spool.seek(offset)
            return self._spool.read(min(count, self._end - offset))
        index = offset - (self._end - len(self._recent))
        return bytes(memoryview(self._recent)[index : index + count])

    def _advance(self) -> bool:
        try:
            chunk = next(self._stream, None)
        except Damaged as error:
            self.damage, chunk = str(error), None
        if chunk is None:
            self.known_size = self._end
            return False
        if self._spool is None:
            self._recent += chunk
        else:
            self._spool.seek(self._end)
            self._spool.write(chunk)
        self._end += len(chunk)
        if self._end > self.furthest:
            new, self.furthest = self._end - self.furthest, self._end
            self._on_new_bytes(new)
        return True

    def size(self) -> int:
        while self.known_size is None:
            self.read_at(self.furthest, CHUNK)
        return self.known_size

    def close(self) -> None:
        self._stream = iter(())
        if self._spool is not None:
            self._spool.close()
