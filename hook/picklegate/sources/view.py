"""Where a file's bytes come from: the disk, git's objects, Git LFS, git-annex or DVC."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from picklegate.core.blobs import Blob
from picklegate.core.errors import ContentMissing, NotAFile, Unreadable
from picklegate.results import Access
from picklegate.sources.pointers import content_sha256

NOT_OPENED = (OSError, Unreadable, NotAFile, ContentMissing)


class View:
    """One state of the project's files: the disk, the index or a commit."""

    is_recorded = False  # these are git's own bytes
    may_lack_content = False  # most checkouts do, so that only warns
    commit: str | None = None

    def find(self, paths: Sequence[str]) -> list[str]:
        """Those of the paths that exist."""
        raise NotImplementedError

    def open(self, path: str) -> Blob:
        """The bytes of a file that was found, or one of the errors in NOT_OPENED."""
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
        """Those of the paths that a checkout would rewrite, and a view of them rewritten."""
        return nullcontext((self, []))

    def sha256(self, path: str) -> str | None:
        """What a `trust` entry holds: the hash of the bytes, or of a pointer's content."""
        try:
            with self.open(path) as blob:
                return content_sha256(blob.read_at(0, 1024), blob.size()) or blob.sha256()
        except NOT_OPENED:
            return None

    def recorded_sha256(self, path: str) -> str | None:
        """The same, for the bytes that git records for this very file, if those differ."""
        return None
