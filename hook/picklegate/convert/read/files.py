"""The files that a conversion reads: on disk, or as git's index or a commit has them."""

import json
import os
from functools import cached_property
from typing import Any

from picklegate.core.blobs import Blob
from picklegate.core.errors import UserError
from picklegate.sources import disk, pointers
from picklegate.sources.git.repository import Repository
from picklegate.sources.view import NOT_OPENED, View

_LARGEST_TEXT = 64 << 20


class Files:
    """Paths start from `root`. What a recorded `view` lacks is looked for on disk."""

    def __init__(
        self, repository: Repository | None, root: str = "", view: View | None = None
    ) -> None:
        self._repository, self._root, self._view = repository, root, view
        self._stamps: dict[str, object] = {}

    def location(self, path: str) -> str:
        return os.path.join(self._root, path)

    def exists(self, path: str) -> bool:
        return path in self._recorded or os.path.lexists(self.location(path))

    def open(self, path: str) -> Blob:
        """A file's content, also where a pointer stands for it."""
        if self._view and path in self._recorded:
            stored = self._view.open(path)
        else:
            self.watch(path)
            stored = disk.open_regular(self.location(path))
        return pointers.open_content(stored, os.path.abspath(self.location(path)), self._repository)

    def read(self, path: str) -> bytes:
        """A small file's content, which is empty if it cannot be had."""
        try:
            with self.open(path) as blob:
                return blob.read_at(0, _LARGEST_TEXT)
        except NOT_OPENED:
            return b""

    def read_json(self, path: str) -> dict[str, Any]:
        """A JSON object, which is empty if the file is anything else."""
        try:
            document = json.loads(self.read(path))
        except (ValueError, RecursionError):
            return {}
        return document if isinstance(document, dict) else {}

    def watch(self, path: str) -> None:
        self._stamps.setdefault(path, self._stamp(path))

    def require_unchanged(self, *paths: str) -> None:
        """Fail if a file has been written to, or replaced, since it was first opened."""
        for path in paths:
            if path in self._stamps and self._stamps[path] != self._stamp(path):
                raise UserError(
                    f"{path} changed while it was being read; nothing was written."
                    " Run this again once it has been saved"
                )

    def _stamp(self, path: str) -> object:
        try:
            status = os.stat(self.location(path))
        except (OSError, ValueError):
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    @cached_property
    def _recorded(self) -> set[str]:
        return set(self._view.tracked() if self._view and self._view.is_recorded else ())
