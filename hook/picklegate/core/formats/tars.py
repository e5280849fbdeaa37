"""Tar archives. `tarfile` parses the headers; the members are read in place, never extracted."""

import io
import re
import tarfile
from collections.abc import Iterator
from functools import partial
from typing import Any

from picklegate.core.blobs import CHUNK, Blob, Sequential, Window
from picklegate.core.budget import MEMBER, Budget
from picklegate.core.errors import Damaged, LimitExceeded
from picklegate.core.formats.scan import Part, Parts, Scan
from picklegate.core.formats.sniff import is_tar

_TORCH_TAR = (
    "it is in torch's oldest format, a tar that mixes pickles with raw bytes, which picklegate"
    " cannot check and `weights_only=True` refuses"
)
_CORRUPT = "the tar archive is corrupt or breaks off"
_LONGEST_HEADER = 4 << 20
_TARFILE_ERRORS = (tarfile.TarError, ValueError, IndexError, RecursionError, OverflowError)


def read_tar(scan: Scan, part: Part) -> Parts:
    """Yield each member of the archives that lie end to end in a blob."""
    scan.found_container("tar")
    names_the_format = scan.pickles_found == 0
    is_torchs = False
    for member, content in _members(part.blob, scan.budget):
        scan.budget.spend_member(MEMBER)
        with content:
            if member.size:
                yield Part(content, part.place.inside("tar", member.name), is_file=True)

        # `torch.load` unpickles this member of any tar, before it looks for `tensors` and `pickle`.
        if member.name.rstrip("/") == "storages" and not member.isdir():
            is_torchs = True
            scan.found_pickle(part.place, "torch-tar", top=None)
            if names_the_format:
                scan.name_format(part.place, "torch-tar")  # the members before it said "tar>pickle"
            scan.unreadable(_TORCH_TAR, part.place, cause="torch-tar")
    if is_torchs:
        scan.found_torch_file(part)


def _members(blob: Blob, budget: Budget) -> Iterator[tuple[tarfile.TarInfo, Blob]]:
    start: int | None = 0
    while start is not None and is_tar(blob.read_at(start, tarfile.BLOCKSIZE)):
        rest = Window(blob, start)
        try:
            archive: Any = tarfile.TarFile(fileobj=_HeaderFile(rest, budget))
            while member := archive.next():
                archive.members.clear()  # or it keeps every member in memory
                budget.spend_work(10 * len(archive.pax_headers))  # each member gets them all
                if member.size < 0:
                    raise Damaged(_CORRUPT)
                if member.sparse is None:
                    yield member, Window(rest, member.offset_data, member.size)
                else:
                    yield member, Sequential(partial(_fill_holes, rest, member), budget.spend_bytes)
        except _TARFILE_ERRORS:
            raise Damaged(_CORRUPT) from None

        # `tarfile` stops at the blank blocks that end an archive, and as quietly at a bad header.
        end = start + archive.offset
        if any(blob.read_at(end, tarfile.BLOCKSIZE)):
            raise Damaged(_CORRUPT)
        start = blob.skip_zeros(end)


def _fill_holes(archive: Blob, member: Any) -> Iterator[bytes]:
    """A sparse member's content. The archive holds its pieces end to end, and the rest is zeros.

    With the pieces (0, 2) and (5, 1) and a size of 7, the stored `abc` stands for `ab000c0`.
    """
    done = 0
    source = member.offset_data
    for offset, length in member.sparse:
        if length == 0:
            continue
        if not done <= offset < offset + length <= member.size:
            raise LimitExceeded("a sparse tar member's pieces overlap")
        yield from _zeros(offset - done)
        yield from Window(archive, source, length).chunks()
        done = offset + length
        source += length
    yield from _zeros(member.size - done)


def _zeros(count: int) -> Iterator[bytes]:
    for done in range(0, count, CHUNK):
        yield bytes(min(CHUNK, count - done))


class _HeaderFile(io.RawIOBase):
    """A blob as the file that `tarfile` reads headers from, with what that costs kept in bounds."""

    def __init__(self, blob: Blob, budget: Budget) -> None:
        self._blob = blob
        self._budget = budget
        self._position = 0

    def read(self, size: int = -1) -> bytes:
        # tarfile reads an extended header whole, at whatever size it declares.
        if not 0 <= size <= _LONGEST_HEADER:
            raise LimitExceeded("a tar header is past the limit of 4 MiB")
        self._budget.spend_work(size // 4)
        data = self._blob.read_at(self._position, size)
        if size > tarfile.BLOCKSIZE:
            # Older Pythons search an extended header in time quadratic in its runs of digits.
            runs = re.findall(rb"\d{9,}", data)
            self._budget.spend_work(sum(len(run) ** 2 for run in runs) // 4)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        # tarfile steps back one byte to see that a member is whole. Any further is a loop.
        if offset < self._position - 1:
            raise Damaged(_CORRUPT)
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position
