"""Git's blobs, through two long-lived processes and in bounded memory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from functools import cached_property
from typing import IO, TYPE_CHECKING

from picklegate.core.blobs import CHUNK, Blob, BytesBlob, FileBlob
from picklegate.core.errors import ContentMissing, Unreadable
from picklegate.sources.disk import open_regular
from picklegate.sources.git.repository import Repository

if TYPE_CHECKING:
    from subprocess import Popen

    from picklegate.sources.git.network import Network

_IN_MEMORY = 4 * CHUNK


class Objects:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._processes: dict[str, Popen[bytes]] = {}

    def open(self, object_id: str, path: str) -> Blob:
        if self._present is not None and object_id not in self._present:
            fetch = ("git", "cat-file", "-e", object_id)
            raise ContentMissing("this partial clone does not have its content", fetch)
        size, _ = self._request("--batch-check", object_id)
        if size > _IN_MEMORY and (same := self._same_on_disk(object_id, path, size)):
            return same
        size, stream = self._request("--batch", object_id)
        try:
            return _receive(stream, size)
        except BaseException:
            self.close()  # the rest of the blob is still in the pipe
            raise

    def fetch_absent(self, object_ids: Iterable[str], network: Network) -> None:
        """In a partial clone, get blobs in one go rather than one at a time."""
        present, remote = self._present, self._repository.promisor
        wanted = [each for each in object_ids if present is not None and each not in present]
        if wanted and remote:
            network.fetch(
                *("--filter=blob:none", "--stdin", "--", remote),
                stdin="\n".join(wanted).encode(),
                settings=("-c", "fetch.negotiationAlgorithm=noop"),
            )
            del self._present

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
            with contextlib.suppress(OSError), process:
                pass
        self._processes.clear()

    @cached_property
    def _present(self) -> set[str] | None:
        """In a partial clone, what is here. Asking for anything else would use the network."""
        if self._repository.promisor is None:
            return None
        listing = self._repository.run(
            "cat-file", "--batch-all-objects", "--unordered", "--batch-check=%(objectname)"
        )
        return set(listing.split())

    def _request(self, mode: str, object_id: str) -> tuple[int, IO[bytes]]:
        if mode not in self._processes:
            self._processes[mode] = self._repository.start("cat-file", mode)
        process = self._processes[mode]
        assert process.stdin and process.stdout
        with contextlib.suppress(OSError):
            process.stdin.write(object_id.encode() + b"\n")
            process.stdin.flush()
        header = process.stdout.readline().split()
        if len(header) != 3:
            self.close()
            raise Unreadable("git cannot read its object; run `git fsck`")
        return int(header[2]), process.stdout

    def _same_on_disk(self, object_id: str, path: str, size: int) -> Blob | None:
        """The work tree's file, if its hash proves that it is the blob. Git's word is no proof."""
        import hashlib

        try:
            file = open_regular(os.path.join(self._repository.root, path))
        except (OSError, Unreadable):
            return None
        digest = hashlib.new("sha1" if len(object_id) == 40 else "sha256", b"blob %d\0" % size)
        for chunk in file.chunks() if file.size() == size else ():
            digest.update(chunk)
        if digest.hexdigest() == object_id:
            return file
        file.close()
        return None


def _receive(stream: IO[bytes], size: int) -> Blob:
    blob = BytesBlob(stream.read(size)) if size <= _IN_MEMORY else _spool(stream, size)
    if stream.read(1) != b"\n":
        blob.close()
        raise Unreadable("git's object breaks off; run `git fsck`")
    return blob


def _spool(stream: IO[bytes], size: int) -> Blob:
    import tempfile

    with tempfile.TemporaryFile() as spool:
        for done in range(0, size, CHUNK):
            spool.write(stream.read(min(CHUNK, size - done)))
        spool.seek(0)
        return FileBlob(os.dup(spool.fileno()), size)
