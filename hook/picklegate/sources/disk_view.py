"""The files as they are on disk.

Promise: a file is read as a loader would find it now, unstaged edits included. A tracked file that
is not on disk, as in a sparse checkout, is read from the index and so is never passed over.
"""

import os
from collections.abc import Iterable, Sequence

from picklegate.core.blobs import Blob
from picklegate.core.errors import NotAFile
from picklegate.results import Access
from picklegate.sources import disk
from picklegate.sources.git.repository import SUBMODULE, SYMLINK
from picklegate.sources.git.view import GitView
from picklegate.sources.pointers import link_as_pointer
from picklegate.sources.view import View


class DiskView(View):
    """The folder at `root`, with the repository's index if it is a work tree.

    Without `follow_links`, a link that git tracks has no content, just as in a commit.
    """

    def __init__(
        self, root: str, index: GitView | None = None, *, follow_links: bool = True
    ) -> None:
        self.root = root
        self.index = index
        self._follow_links = follow_links
        self._prefix = os.path.join(root, "")

    def find(self, paths: Sequence[str]) -> list[str]:
        """Those of the paths that are on disk or, if none is, that a sparse checkout left out."""
        on_disk = [path for path in paths if os.path.lexists(os.path.join(self.root, path))]
        inside = [path for path in paths if disk.is_inside(path)]
        if on_disk or not inside or self.index is None:
            return on_disk
        # Git tags these with `S`, and a file that was merely deleted with another letter.
        tagged = self.index.repository.run("ls-files", "-t", "-z", "--", *inside).split("\0")
        return self.index.find([path for path in inside if f"S {path}" in tagged])

    def tracked(self) -> list[str]:
        if self.index is None:
            return []
        return self.index.tracked()

    def links(self) -> dict[str, str]:
        if self.index is None:
            return {}
        return self.index.links()

    def prefetch(self, paths: Iterable[str], access: Access) -> None:
        if self.index:
            self.index.prefetch(paths, access)

    def open(self, path: str) -> Blob:
        location = self._location(path)
        mode = self._recorded_mode(path)
        if mode == SUBMODULE:
            raise NotAFile("a submodule")
        if mode == SYMLINK and not self._follow_links and os.path.islink(location):
            return _open_link(location)
        try:
            return disk.open_regular(location)
        except OSError:
            if os.path.isdir(location):
                raise disk.explain_folder(location) from None
            if disk.is_annex_link(location):
                return _open_link(location)
            if self.index and mode and not os.path.lexists(location):
                return self.index.open(path)
            if os.path.islink(location) and disk.is_absent(location):
                raise NotAFile("a symbolic link to nothing") from None
            raise

    def recorded_sha256(self, path: str) -> str | None:
        index = self.index
        if index is None or not disk.is_inside(path) or not index.find([path]):
            return None
        id_if_added = index.repository.ask("hash-object", "--", path)
        if id_if_added != index.listing[path].id:
            return None
        return index.sha256(path)

    def _location(self, path: str) -> str:
        may_name_a_drive = path[1:2] == ":"
        if may_name_a_drive:
            return os.path.join(self.root, path)
        return self._prefix + path  # much cheaper, and this runs for every file

    def _recorded_mode(self, path: str) -> str | None:
        """Git's mode for a path, if the index has been asked about it."""
        if self.index is None or path not in self.index.listing:
            return None
        return self.index.listing[path].mode


def _open_link(location: str) -> Blob:
    return link_as_pointer(os.fsencode(os.readlink(location)))
