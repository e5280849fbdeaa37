"""The disk, and the index for a tracked file that is not checked out."""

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
    def __init__(self, root: str, index: GitView | None = None, follow_links: bool = True) -> None:
        self.root, self.index, self._follow_links = root, index, follow_links
        self._prefix = os.path.join(root, "")

    def find(self, paths: Sequence[str]) -> list[str]:
        found = [path for path in paths if os.path.lexists(os.path.join(self.root, path))]
        inside = list(filter(disk.is_inside, paths))
        if found or self.index is None or not inside:
            return found
        # Left out by a sparse checkout, rather than deleted.
        flagged = self.index.repository.run("ls-files", "-t", "-z", "--", *inside).split("\0")
        return self.index.find([path for path in inside if f"S {path}" in flagged])

    def tracked(self) -> list[str]:
        return self.index.tracked() if self.index else []

    def links(self) -> dict[str, str]:
        return self.index.links() if self.index else {}

    def prefetch(self, paths: Iterable[str], access: Access) -> None:
        if self.index:
            self.index.prefetch(paths, access)

    def open(self, path: str) -> Blob:
        location = self._prefix + path if path[1:2] != ":" else os.path.join(self.root, path)
        recorded = self.index.listing.get(path) if self.index else None
        mode = recorded.mode if recorded else None
        if mode == SUBMODULE:
            raise NotAFile("a submodule")
        if mode == SYMLINK and not self._follow_links and os.path.islink(location):
            return link_as_pointer(os.fsencode(os.readlink(location)))
        try:
            return disk.open_regular(location)
        except OSError:
            if os.path.isdir(location):
                raise disk.explain_folder(location) from None
            if disk.is_annex_link(location):
                return link_as_pointer(os.fsencode(os.readlink(location)))
            if self.index and recorded and not os.path.lexists(location):
                return self.index.open(path)
            if os.path.islink(location) and disk.is_absent(location):
                raise NotAFile("a symbolic link to nothing") from None
            raise

    def recorded_sha256(self, path: str) -> str | None:
        """A checkout can differ from its blob, as when git rewrites a text pickle's line ends."""
        index = self.index
        if index and disk.is_inside(path) and index.find([path]):
            converted = index.repository.ask("hash-object", "--", path)
            if converted == index.listing[path].id:
                return index.sha256(path)
        return None
