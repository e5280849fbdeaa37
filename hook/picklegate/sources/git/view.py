"""The index, or a commit."""

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cached_property

from picklegate.core.blobs import Blob
from picklegate.core.errors import NotAFile
from picklegate.results import Access
from picklegate.sources.git.objects import Objects
from picklegate.sources.git.repository import SUBMODULE, SYMLINK, Listing, Repository
from picklegate.sources.pointers import link_as_pointer
from picklegate.sources.view import NOT_OPENED, View


class GitView(View):
    """`listing` holds the paths that have been looked up so far."""

    is_recorded = True

    def __init__(self, repository: Repository, objects: Objects, commit: str | None = None) -> None:
        self.repository, self.objects, self.commit = repository, objects, commit
        self.listing: Listing = {}
        self._tracked: list[str] | None = None

    def find(self, paths: Sequence[str]) -> list[str]:
        found = self._look_up(paths) if paths else {}
        return [path for path in paths if path in found]

    def tracked(self) -> list[str]:
        if self._tracked is None:
            self._tracked = list(self._look_up(()))
        return self._tracked

    def links(self) -> dict[str, str]:
        return self._links

    @cached_property
    def _links(self) -> dict[str, str]:
        targets = {}
        for path in self.tracked():
            mode, object_id = self.listing[path]
            if mode == SYMLINK:
                with suppress(*NOT_OPENED), self.objects.open(object_id, path) as blob:
                    targets[path] = os.fsdecode(blob.read_at(0, 4096))
        return targets

    def prefetch(self, paths: Iterable[str], access: Access) -> None:
        if may_fetch(access) and self.repository.promisor:
            network = self.repository.go_online(access.token)
            links = [path for path in self.tracked() if self.listing[path].mode == SYMLINK]
            recorded = (self.listing[path] for path in (*paths, *links) if path in self.listing)
            object_ids = [each.id for each in recorded if each.mode != SUBMODULE]
            self.objects.fetch_absent(object_ids, network)

    def checked_out(
        self, paths: Sequence[str], access: Access
    ) -> AbstractContextManager[tuple[View, list[str]]]:
        from picklegate.sources.git.checkout import rewritten

        self.prefetch(filter(is_attributes_file, self.listing), access)
        return rewritten(self, paths)

    def open(self, path: str) -> Blob:
        mode, object_id = self.listing[path]
        if mode == SUBMODULE:
            raise NotAFile("a submodule")
        blob = self.objects.open(object_id, path)
        if mode != SYMLINK:
            return blob
        with blob:
            return link_as_pointer(blob.read_at(0, 4096))

    def _look_up(self, paths: Sequence[str]) -> Listing:
        git = self.repository
        found = git.tree(self.commit, paths) if self.commit else git.index(paths)
        self.listing |= found
        return found


def may_fetch(access: Access) -> bool:
    return access.fetch != "none" or access.fetch_blobs


def is_attributes_file(path: str) -> bool:
    return path.rpartition("/")[2].lower() == ".gitattributes"
