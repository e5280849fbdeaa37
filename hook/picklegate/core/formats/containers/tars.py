"""Tar archives. Members are read in place, never extracted."""

import io
import re
import tarfile
from collections.abc import Iterator
from typing import Any

from picklegate.core.blobs import CHUNK, Blob, Sequential, Window
from picklegate.core.budget import MEMBER, Budget
from picklegate.core.errors import Damaged, LimitExceeded
from picklegate.core.formats.scan import Place, Scan
from picklegate.core.formats.sniff import is_tar

_TORCH_TAR = (
    "it is in torch's oldest format, a tar that mixes pickles with raw bytes, which picklegate"
    " cannot check and `weights_only=True` refuses"
)


class _Stream(io.RawIOBase):
    """A blob as the file that `tarfile` wants."""

    def __init__(self, blob: Blob, budget: Budget) -> None:
        self._blob, self._budget, self._position = blob, budget, 0

    def read(self, size: int = -1) -> bytes:
        # tarfile reads an extended header whole, at whatever size it declares.
        if not 0 <= size <= 4 * CHUNK:
            raise LimitExceeded("a tar header is past the limit of 4 MiB")
        self._budget.spend_work(size // 4)
        data = self._blob.read_at(self._position, size)
        if size > tarfile.BLOCKSIZE:  # older Pythons search it in time quadratic in its numbers
            self._budget.spend_work(sum(len(run) ** 2 for run in re.findall(rb"\d{9,}", data)) // 4)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        if offset < self._position - 1:
            raise Damaged("a tar member has a negative size")
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position


def read_tar(scan: Scan, blob: Blob, place: Place) -> None:
    scan.found_container("tar")
    names_the_format = not scan.pickles
    for member, content in _members(blob, scan.budget):
        scan.budget.spend_member(MEMBER)
        with content:
            if member.size:
                scan.read(content, place.inside("tar", member.name))
        # `torch.load` unpickles this member of any tar, before it looks for the others.
        if member.name.rstrip("/") == "storages" and not member.isdir():
            scan.problem("unreadable", _TORCH_TAR, place, cause="torch-tar")
            if names_the_format:
                scan.name_format(place.inside("torch-tar"))


def _members(blob: Blob, budget: Budget) -> Iterator[tuple[tarfile.TarInfo, Blob]]:
    start: int | None = 0
    while start is not None:
        part = Window(blob, start)
        try:
            archive: Any = tarfile.TarFile(fileobj=_Stream(part, budget))
            while member := archive.next():
                archive.members.clear()
                budget.spend_work(10 * len(archive.pax_headers))  # each member gets them all
                if member.size < 0:
                    raise Damaged("a tar member has a negative size")
                yield member, _content(part, member, budget)
        except (tarfile.TarError, ValueError, IndexError, RecursionError, OverflowError):
            raise Damaged("the tar archive is corrupt or breaks off") from None
        start = _next_archive(blob, start + archive.offset)


def _next_archive(blob: Blob, end: int) -> int | None:
    """tarfile stops quietly at a bad header, and at the blank blocks between joined archives."""
    if blob.read_at(end, tarfile.BLOCKSIZE).strip(b"\0"):
        raise Damaged("the tar archive is corrupt or breaks off")
    for chunk in blob.chunks(end):
        if chunk != bytes(len(chunk)):
            end += len(chunk) - len(chunk.lstrip(b"\0"))
            return end if is_tar(blob.read_at(end, tarfile.BLOCKSIZE)) else None
        end += len(chunk)
    return None


def _content(archive: Blob, member: tarfile.TarInfo, budget: Budget) -> Blob:
    pieces: Any = member.sparse
    if pieces is None:
        return Window(archive, member.offset_data, member.size)

    def fill_holes() -> Iterator[bytes]:
        done, source = 0, member.offset_data
        for offset, length in [*(piece for piece in pieces if piece[1]), (member.size, 0)]:
            if offset < done or length < 0:
                raise LimitExceeded("a sparse tar member's pieces overlap")
            for hole in range(done, offset, CHUNK):
                yield bytes(min(CHUNK, offset - hole))
            yield from Window(archive, source, length).chunks()
            done, source = offset + length, source + length

    return Sequential(fill_holes, budget.spend_bytes)
