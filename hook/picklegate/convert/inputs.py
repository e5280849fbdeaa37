"""What a conversion reads: the files, and the one checkpoint or set of shards among them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import cached_property, partial
from typing import Any, NamedTuple

from picklegate import atomic
from picklegate.convert import naming
from picklegate.convert.checkpoint import Checkpoint, open_checkpoint
from picklegate.convert.tensors import REBUILD, text_count
from picklegate.core import graph
from picklegate.core.blobs import Blob
from picklegate.core.budget import QUICK_OPCODE, Budget
from picklegate.core.errors import (
    ContentMissing,
    LimitExceeded,
    NotAFile,
    Refused,
    Unreadable,
    UserError,
)
from picklegate.core.opcodes.values import Node
from picklegate.core.records import Limits
from picklegate.provenance import Provenance, read_provenance
from picklegate.sources import disk, hub_cache, pointers
from picklegate.sources.git import Repository
from picklegate.sources.view import NOT_OPENED, View

_LARGEST_TEXT = 64 << 20
# What a brief reading may take in, so that advice never holds up a commit: about 3,000 tensors.
_BRIEF_OPCODES = 200_000
_BRIEF_LIMITS = Limits(members=6000, bytes=16 << 20)
# Planning a conversion costs ten times as much for a value as reading it does.
_MANY_VALUES = 10_000
_PADDLE_SUFFIXES = (".pdparams", ".pdopt", ".pdstates", ".pdema", ".pdtensor")


class ShardIndex(NamedTuple):
    path: str
    metadata: dict[str, Any]
    keys: dict[str, str]  # each with the path of its shard

    @property
    def shards(self) -> list[str]:
        return list(dict.fromkeys(self.keys.values()))


class Files:
    """Opens a checkpoint and its neighbours, and notices if one is saved anew meanwhile.

    Paths start from `root`. If `view` is git's index or a commit, a file comes from there, and
    one that git does not have comes from the disk.
    """

    def __init__(
        self, repository: Repository | None, root: str = "", view: View | None = None
    ) -> None:
        self.repository = repository
        self._root = root
        self._view = view
        self._stamps: dict[str, object] = {}

    def location(self, path: str) -> str:
        """Where a path is on the disk."""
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
        return pointers.open_content(stored, os.path.abspath(self.location(path)), self.repository)

    def read(self, path: str) -> bytes:
        """A small file's content, which is empty if it cannot be had."""
        try:
            with self.open(path) as blob:
                return blob.read_at(0, _LARGEST_TEXT)
        except NOT_OPENED:
            return b""

    def read_json(self, path: str) -> dict[str, Any]:
        """A JSON object, which is empty if the file is anything else."""
        document = self._parse(path)
        return document if isinstance(document, dict) else {}

    def read_json_objects(self, path: str) -> list[dict[str, Any]]:
        """The objects in a JSON list, of which there are none if the file is anything else."""
        document = self._parse(path)
        items = document if isinstance(document, list) else []
        return [item for item in items if isinstance(item, dict)]

    def find_index(self, path: str) -> str | None:
        """The index of a sharded model, given that or one of the shards."""
        if naming.is_index(path):
            return path
        return next(filter(self.exists, naming.possible_indexes(path)), None)

    def read_index(self, path: str) -> ShardIndex:
        document = self.read_json(path)
        weight_map = document.get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise Refused(f"{path}: it is no shard index, which is JSON with a `weight_map`")
        folder = os.path.dirname(self.location(path))
        for name in dict.fromkeys(map(str, weight_map.values())):
            if not _stays_inside(folder, name):
                raise Refused(f"{path}: the shard `{name}` is not a file in the index's own folder")
        metadata = document.get("metadata")
        keys = {key: naming.beside(path, str(name)) for key, name in weight_map.items()}
        return ShardIndex(path, metadata if isinstance(metadata, dict) else {}, keys)

    def provenance_of(self, path: str) -> Provenance | None:
        """What a file says that it was converted from, if it can be read and says so."""
        try:
            with self.open(path) as blob:
                return read_provenance(path, blob)
        except NOT_OPENED:
            return None

    def shared_permissions(self, paths: Iterable[str]) -> int | None:
        """The permissions that all of these files have, or None if they are not on the disk."""
        shared = 0o777
        try:
            for path in paths:
                shared &= atomic.permissions_of(self.location(path))
        except OSError:
            return None
        return shared

    def watch(self, path: str) -> None:
        """Note how a file is now, for `require_unchanged`. Opening it does this too."""
        self._stamps.setdefault(path, self._stamp(path))

    def require_unchanged(self, *paths: str) -> None:
        """Fail if a file has been written to, or replaced, since it was first opened."""
        for path in paths:
            if path in self._stamps and self._stamps[path] != self._stamp(path):
                raise UserError(
                    f"{path} changed while it was being read; nothing was written."
                    " Run this again once it has been saved"
                )

    def _parse(self, path: str) -> object:
        try:
            return json.loads(self.read(path), parse_constant=str)  # Strict JSON has no NaN.
        except (ValueError, RecursionError):
            return None

    def _stamp(self, path: str) -> object:
        try:
            status = os.stat(self.location(path))
        except (OSError, ValueError):
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    @cached_property
    def _recorded(self) -> set[str]:
        """The paths that come from git."""
        if self._view and self._view.is_recorded:
            return set(self._view.tracked())
        return set()


def _stays_inside(folder: str, name: str) -> bool:
    """Whether a name from an index is a file of this folder, and no path or link that leaves it."""
    if name in ("", ".", "..") or re.search(r"[/\\:\0\ud800-\udfff]", name):
        return False
    location = os.path.join(folder, name)
    real_folder = os.path.dirname(os.path.realpath(location))
    return real_folder == os.path.realpath(folder) or hub_cache.leads_into_own_blobs(location)


class TooLong(Refused):
    """A pickle is past the limits of its reading."""


class _OnDemand(Blob):
    """A file that may be closed between two reads. `get` gives it open."""

    def __init__(self, get: Callable[[], Blob]) -> None:
        self._get = get
        self.known_size = get().size()

    def read_at(self, offset: int, count: int) -> bytes:
        return self._get().read_at(offset, count)


class Source:
    """A checkpoint's values, or those of the whole set that it is a shard of.

    Tensor data stays in the files, and can be read until `resources` closes. With `alone`, a shard
    is read without its set. With `is_brief`, a long pickle is refused instead of being read to its
    end. `already_open` is the content of `path`, if the caller has it.
    """

    def __init__(
        self,
        path: str,
        files: Files,
        resources: ExitStack,
        *,
        alone: bool = False,
        is_brief: bool = False,
        already_open: Blob | None = None,
    ) -> None:
        self.files = files
        self.resources = resources
        self.index: ShardIndex | None = None
        self.checkpoints: dict[str, Checkpoint] = {}
        self._open: dict[str, Blob] = {}
        resources.callback(self._close)

        members = [path]
        index_path = files.find_index(path)
        if index_path and not alone:
            self.index = files.read_index(index_path)
            members = self.index.shards
        for member in members:
            with self.reading(member):
                blob = already_open if member == path else None
                blob = blob or _OnDemand(partial(self.content, member))
                budget = Budget(_BRIEF_LIMITS if is_brief else Limits(), blob.size())
                if is_brief:
                    budget.lower_work_limit(QUICK_OPCODE * _BRIEF_OPCODES)
                checkpoint = open_checkpoint(blob, budget, resources)
            if member.lower().endswith(_PADDLE_SUFFIXES):
                checkpoint = checkpoint._replace(is_paddle=True)
            self.checkpoints[member] = checkpoint

        self.paths = tuple(members)  # every input, with the index last
        if self.index:
            self.paths += (self.index.path,)

    @property
    def path(self) -> str:
        """What stands for the whole model in a command: the index, or else the one file."""
        return self.paths[-1]

    def content(self, path: str) -> Blob:
        """One input, which stays open until another is asked for.

        A model can have more shards than the 256 files that macOS lets a process open.
        """
        if path not in self._open:
            self._close()
            self._open[path] = self.files.open(path)
        return self._open[path]

    def _close(self) -> None:
        while self._open:
            _, blob = self._open.popitem()
            blob.close()

    def only(self, path: str) -> Source:
        """One of these checkpoints, as if it had been read alone."""
        alone = copy(self)
        alone.index = None
        alone.checkpoints = {path: self.checkpoints[path]}
        alone.paths = (path,)
        return alone

    def has_many_values(self) -> bool:
        """Whether planning a conversion would take much longer than checking the files did."""
        for checkpoint in self.checkpoints.values():
            count = 0
            visits = graph.walk(checkpoint.value, lambda node: node.kind.startswith(REBUILD))
            for value, _ in visits:
                if isinstance(value, tuple):
                    count += len(value)
                elif isinstance(value, Node):
                    count += len(value.items) + len(value.pairs) // 2 + text_count(value)
                if count > _MANY_VALUES:
                    return True
        return False

    @contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """Name the file in whatever goes wrong."""
        try:
            yield
        except (Refused, Unreadable, NotAFile) as error:
            self.files.require_unchanged(path)  # a file that is being saved looks damaged
            lines = [f"{path}: {line}" for line in error.args]
            if isinstance(error, Refused):
                error.args = tuple(lines)
                raise
            if isinstance(error, LimitExceeded):
                raise TooLong(*lines) from None
            raise Refused(*lines) from None
        except ContentMissing as missing:
            raise UserError(f"{path}: {missing}; fetch it first, with `git lfs pull`") from None
        except (FileNotFoundError, IsADirectoryError):
            raise UserError(f"{path}: no such file; check the path") from None
