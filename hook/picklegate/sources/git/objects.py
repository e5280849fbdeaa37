"""Read git's blobs, through two long-lived processes and in bounded memory.

Promise: the bytes are those of the blob with the given id. A large blob is read from the work tree
to save a copy, but only after hashing that file has proved it the same. A blob that a partial
clone lacks is ContentMissing, and is never fetched on the side.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import IO, TYPE_CHECKING, NamedTuple

from picklegate.core.blobs import CHUNK, Blob, BytesBlob, FileBlob
from picklegate.core.errors import ContentMissing, Unreadable
from picklegate.sources.disk import open_regular
from picklegate.sources.git.repository import Repository

if TYPE_CHECKING:
    from subprocess import Popen

    from picklegate.sources.git.network import Network

_LARGEST_IN_MEMORY = 4 * CHUNK
_SHA1_ID_LENGTH = 40


class _Reply(NamedTuple):
    """What `git cat-file` answers. With `--batch`, the blob and a line end follow in `stream`."""

    size: int
    stream: IO[bytes]


class Objects:
    """A repository's object store. It is not for several threads at once, and must be closed."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._processes: dict[str, Popen[bytes]] = {}  # by the option that they were started with

    def open(self, object_id: str, path: str) -> Blob:
        """A blob. `path` is where the work tree may have a copy of it."""
        if self._is_absent(object_id):
            fetch = ("git", "cat-file", "-e", object_id)
            raise ContentMissing("this partial clone does not have its content", fetch)
        size = self._request("--batch-check", object_id).size
        if size > _LARGEST_IN_MEMORY:
            copy = self._proven_copy(object_id, path, size)
            if copy is not None:
                return copy

        reply = self._request("--batch", object_id)
        try:
            return _receive(reply)
        except BaseException:
            self.close()  # the rest of the blob is still in the pipe
            raise

    def fetch_absent(self, object_ids: Iterable[str], network: Network) -> None:
        """In a partial clone, get blobs in one request."""
        remote = self._repository.promisor
        absent = [each for each in object_ids if self._is_absent(each)]
        if not absent or remote is None:
            return
        network.fetch(
            "--filter=blob:none",
            "--stdin",
            "--",
            remote,
            stdin="\n".join(absent).encode(),
            settings=["fetch.negotiationAlgorithm=noop"],
        )
        del self._present  # it is listed anew when it is next needed

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
            with suppress(OSError), process:
                pass  # leaving the block closes its pipes and waits for it
        self._processes.clear()

    def _is_absent(self, object_id: str) -> bool:
        """Whether a partial clone lacks an object. Asking git for that one would fetch it."""
        return self._repository.promisor is not None and object_id not in self._present

    @cached_property
    def _present(self) -> set[str]:
        listing = self._repository.run(
            "cat-file", "--batch-all-objects", "--unordered", "--batch-check=%(objectname)"
        )
        return set(listing.split())

    def _request(self, option: str, object_id: str) -> _Reply:
        if option not in self._processes:
            self._processes[option] = self._repository.start("cat-file", option)
        process = self._processes[option]
        assert process.stdin and process.stdout
        with suppress(OSError):  # if git has ended, the missing header tells
            process.stdin.write(object_id.encode() + b"\n")
            process.stdin.flush()

        header = process.stdout.readline().split()  # id, type and size, or id and `missing`
        if len(header) != 3:
            self.close()
            raise Unreadable("git cannot read its object; run `git fsck`")
        return _Reply(int(header[2]), process.stdout)

    def _proven_copy(self, object_id: str, path: str, size: int) -> Blob | None:
        """The work tree's file, if it has the blob's hash. That git sees no change is no proof."""
        try:
            file = open_regular(os.path.join(self._repository.root, path))
        except (OSError, Unreadable):
            return None
        algorithm = "sha1" if len(object_id) == _SHA1_ID_LENGTH else "sha256"
        if file.size() == size and _blob_id(file, algorithm) == object_id:
            return file
        file.close()
        return None


def _blob_id(content: Blob, algorithm: str) -> str:
    """The id that git would give this content."""
    import hashlib

    digest = hashlib.new(algorithm, b"blob %d\0" % content.size())
    for chunk in content.chunks():
        digest.update(chunk)
    return digest.hexdigest()


def _receive(reply: _Reply) -> Blob:
    blob: Blob
    if reply.size <= _LARGEST_IN_MEMORY:
        blob = BytesBlob(reply.stream.read(reply.size))
    else:
        blob = _receive_to_disk(reply)
    if reply.stream.read(1) != b"\n":
        blob.close()
        raise Unreadable("git's object breaks off; run `git fsck`")
    return blob


def _receive_to_disk(reply: _Reply) -> Blob:
    """Copy a blob to a temporary file, since readers seek and a pipe cannot."""
    import tempfile

    with tempfile.TemporaryFile() as file:
        for done in range(0, reply.size, CHUNK):
            file.write(reply.stream.read(min(CHUNK, reply.size - done)))
        file.seek(0)
        return FileBlob(os.dup(file.fileno()), reply.size)
