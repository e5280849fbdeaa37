"""One state of the project's files: the disk, the index or a commit."""

import os
from collections.abc import Iterable, Sequence

from picklegate.core.blobs import Blob, BytesBlob
from picklegate.core.errors import NotAFile
from picklegate.results import Access
from picklegate.sources import disk
from picklegate.sources.git.objects import Objects
from picklegate.sources.git.repository import SUBMODULE, SYMLINK, Listing, Repository


class GitView:
    """The index, or a commit. `listing` holds the paths that have been looked up so far."""

    def __init__(self, repository: Repository, objects: Objects, commit: str | None = None) -> None:
        self.repository, self.objects, self.commit = repository, objects, commit
        self.listing: Listing = {}

    def find(self, paths: Sequence[str] = ()) -> list[str]:
        """Those of the paths that exist, or without any, every path."""
        git = self.repository
        found = git.tree(self.commit, paths) if self.commit else git.index(paths)
        self.listing |= found
        return [path for path in paths if path in found] if paths else list(found)

    def prefetch(self, paths: Iterable[str], access: Access) -> None:
        """Get the blobs that a partial clone lacks, if the network may be used."""
        if access.fetch != "none" and self.objects.is_partial_clone():
            from picklegate.sources.lfs.endpoint import token_environment

            self.find()
            recorded = (self.listing[path] for path in paths if path in self.listing)
            object_ids = [each.id for each in recorded if each.mode != SUBMODULE]
            self.objects.fetch_absent(object_ids, token_environment(self.repository, access.token))

    def open(self, path: str) -> Blob:
        mode, object_id = self.listing[path]
        if mode == SUBMODULE:
            raise NotAFile("a submodule")
        blob = self.objects.open(object_id, path)
        if mode != SYMLINK:
            return blob
        with blob:
            return _link(blob.read_at(0, 4096))


class DiskView:
    """The disk, and the index for a tracked file that is not checked out."""

    def __init__(self, root: str, index: GitView | None, follow_links: bool = True) -> None:
        self.root, self.index, self._follow_links = root, index, follow_links
        self._prefix = os.path.join(root, "")

    def find(self, paths: Sequence[str]) -> list[str]:
        found = [path for path in paths if os.path.lexists(os.path.join(self.root, path))]
        if found or self.index is None:
            return found
        # Left out by a sparse checkout, rather than deleted.
        flagged = self.index.repository.run("ls-files", "-t", "-z", "--", *paths).split("\0")
        sparse = [path for path in paths if f"S {path}" in flagged]
        return self.index.find(sparse) if sparse else []

    def open(self, path: str) -> Blob:
        location = self._prefix + path if path[1:2] != ":" else os.path.join(self.root, path)
        recorded = self.index.listing.get(path) if self.index else None
        mode = recorded.mode if recorded else None
        if mode == SUBMODULE:
            raise NotAFile("a submodule")
        if mode == SYMLINK and not self._follow_links and os.path.islink(location):
            return _link(os.fsencode(os.readlink(location)))
        try:
            return disk.open_regular(location)
        except OSError:
            if os.path.isdir(location):
                raise disk.explain_folder(location) from None
            if disk.is_annex_link(location):
                return _link(os.fsencode(os.readlink(location)))
            if self.index and recorded and not os.path.lexists(location):
                return self.index.open(path)
            if os.path.islink(location) and disk.is_absent(location):
                raise NotAFile("a symbolic link to nothing") from None
            raise


View = GitView | DiskView


def _link(target: bytes) -> Blob:
    """A git-annex link stands for its content, like the pointer file that it is returned as."""
    if b"annex/objects/" not in target:
        raise NotAFile("a symbolic link")
    return BytesBlob(b"/annex/objects/" + target.rpartition(b"/")[2])
