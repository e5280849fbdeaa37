"""The interface behind which the gate finds a file's bytes.

Promise: opening a file gives its bytes or raises one of NOT_OPENED. A view never gives an empty
file in place of one that it could not get. The bytes may be a Git LFS or git-annex pointer, which
`pointers` resolves.

The views are `DiskView`, `GitView` for the index or a commit, and `DvcView` for DVC's outputs.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from picklegate.core.blobs import Blob
from picklegate.core.errors import ContentMissing, NotAFile, Unreadable
from picklegate.results import Access
from picklegate.sources.pointers import HEAD_SIZE, content_sha256

NOT_OPENED = (OSError, Unreadable, NotAFile, ContentMissing)


class View:
    """One state of the project's files. Paths count from its root, and are separated by `/`."""

    is_recorded = False  # these are git's own bytes, from the index or a commit
    commit: str | None = None
    may_lack_content = False  # most clones lack it, so missing content fails only under `strict`

    def find(self, paths: Sequence[str]) -> list[str]:
        """Those of the paths that exist."""
        raise NotImplementedError

    def open(self, path: str) -> Blob:
        """The bytes of a file that `find` or `tracked` has listed. The caller closes them."""
        raise NotImplementedError

    def tracked(self) -> list[str]:
        """Every path that git records."""
        return []

    def links(self) -> dict[str, str]:
        """The symbolic links that git records, with their targets."""
        return {}

    def prefetch(self, paths: Iterable[str], access: Access) -> None:
        """Get the blobs that a partial clone lacks, if the network may be used."""

    def checked_out(
        self, paths: Sequence[str], access: Access
    ) -> AbstractContextManager[tuple[View, list[str]]]:
        """A view of these paths as a checkout writes them, and those of them that it rewrites."""
        return nullcontext((self, []))

    def sha256(self, path: str) -> str | None:
        """The hash for a `trust` entry: of the bytes, or of the content that they point to."""
        try:
            with self.open(path) as blob:
                head = blob.read_at(0, HEAD_SIZE)
                return content_sha256(head, blob.size()) or blob.sha256()
        except NOT_OPENED:
            return None

    def recorded_sha256(self, path: str) -> str | None:
        """That hash for git's blob, if this file is a checkout of it.

        The two differ where git rewrites a file, as it may a text pickle's line ends.
        """
        return None
