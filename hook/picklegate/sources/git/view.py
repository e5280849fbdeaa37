"""The files as git records them, in the index or in a commit.

Promise: these are the blobs' own bytes, whatever is on disk. No link is followed. What a checkout
would make of a blob is a separate view, from `checked_out`.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress

from picklegate.core.blobs import Blob
from picklegate.core.errors import NotAFile
from picklegate.results import Access
from picklegate.sources.git.objects import Objects
from picklegate.sources.git.repository import SUBMODULE, SYMLINK, Listing, Repository
from picklegate.sources.pointers import link_as_pointer
from picklegate.sources.view import NOT_OPENED, View

_LONGEST_LINK = 4096


class GitView(View):
    """A commit, or without one the index.

    Listing a large repository is slow, so `listing` has only the paths looked up so far.
    """

    is_recorded = True

    def __init__(self, repository: Repository, objects: Objects, commit: str | None = None) -> None:
        self.repository = repository
        self.objects = objects
        self.commit = commit
        self.listing: Listing = {}
        self._tracked: list[str] | None = None
        self._links: dict[str, str] | None = None

    def find(self, paths: Sequence[str]) -> list[str]:
        if not paths:
            return []
        found = self._look_up(paths)
        return [path for path in paths if path in found]

    def tracked(self) -> list[str]:
        if self._tracked is None:
            self._tracked = list(self._look_up())
        return self._tracked

    def links(self) -> dict[str, str]:
        if self._links is None:
            self._links = {}
            for path in self._link_paths():
                with suppress(*NOT_OPENED):
                    self._links[path] = os.fsdecode(self._target_of(path))
        return self._links

    def prefetch(self, paths: Iterable[str], access: Access) -> None:
        if not may_fetch(access) or not self.repository.promisor:
            return
        network = self.repository.go_online(access.token)
        # Any link may lead to one of the files, so all of them come along.
        link_paths = self._link_paths()
        wanted = [self.listing[path] for path in (*paths, *link_paths) if path in self.listing]
        self.objects.fetch_absent([each.id for each in wanted if each.mode != SUBMODULE], network)

    def checked_out(
        self, paths: Sequence[str], access: Access
    ) -> AbstractContextManager[tuple[View, list[str]]]:
        from picklegate.sources.git.checkout import rewritten

        self.prefetch(filter(is_attributes_file, self.listing), access)
        return rewritten(self.repository, self, self.listing, paths)

    def open(self, path: str) -> Blob:
        recorded = self.listing[path]
        if recorded.mode == SUBMODULE:
            raise NotAFile("a submodule")
        if recorded.mode == SYMLINK:
            return link_as_pointer(self._target_of(path))
        return self.objects.open(recorded.id, path)

    def _link_paths(self) -> list[str]:
        return [path for path in self.tracked() if self.listing[path].mode == SYMLINK]

    def _target_of(self, link: str) -> bytes:
        with self.objects.open(self.listing[link].id, link) as blob:
            return blob.read_at(0, _LONGEST_LINK)

    def _look_up(self, paths: Sequence[str] = ()) -> Listing:
        """Add these paths to the listing, or with none, every path."""
        if self.commit:
            found = self.repository.tree(self.commit, paths)
        else:
            found = self.repository.index(paths)
        self.listing |= found
        return found


def may_fetch(access: Access) -> bool:
    """Whether the user has allowed getting the blobs and trees that a partial clone lacks."""
    return access.fetch != "none" or access.fetch_blobs


def is_attributes_file(path: str) -> bool:
    """In any case of letters, since some file systems ignore it."""
    name = path.rpartition("/")[2]
    return name.lower() == ".gitattributes"
