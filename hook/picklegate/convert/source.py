"""The input of a conversion: one checkpoint, or all the shards of a model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy

from picklegate.convert.read import naming
from picklegate.convert.read.checkpoint import Checkpoint, open_checkpoint
from picklegate.convert.read.files import Files
from picklegate.convert.walk import Blocked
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

# What a brief reading may take in, so that advice never holds up a commit: about 3,000 tensors.
_BRIEF_OPCODES = 200_000
_BRIEF_LIMITS = Limits(members=6000, bytes=16 << 20)
# Planning a conversion costs ten times as much for a value as reading it does.
_MANY_VALUES = 10_000


class TooLong(Refused):
    """A pickle is past the limits of its reading."""


class Source:
    """A checkpoint's values, or those of the whole set that it is a shard of.

    Tensor data stays in the files, so `resources` keeps them open. With `alone`, a shard is read
    without its set. With `is_brief`, a long pickle is refused instead of being read to its end.
    `already_open` is the content of `path`, if the caller has it.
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
        self.index: naming.ShardIndex | None = None
        self.checkpoints: dict[str, Checkpoint] = {}

        members = [path]
        index_path = naming.find_index(path, files)
        if index_path and not alone:
            self.index = naming.read_index(index_path, files)
            members = self.index.shards
        for member in members:
            with self.reading(member):
                if member == path and already_open:
                    blob = already_open
                else:
                    blob = resources.enter_context(files.open(member))
                budget = _budget(blob, is_brief=is_brief)
                self.checkpoints[member] = open_checkpoint(blob, budget, resources)

        self.paths = tuple(members)  # every input, with the index last
        if self.index:
            self.paths += (self.index.source,)

    @property
    def path(self) -> str:
        """What stands for the whole model in a command: the index, or else the one file."""
        return self.paths[-1]

    def only(self, path: str) -> Source:
        """One of these checkpoints, as if it had been read alone."""
        alone = copy(self)
        alone.index = None
        alone.checkpoints = {path: self.checkpoints[path]}
        alone.paths = (path,)
        return alone

    def has_many_values(self) -> bool:
        """Whether planning a conversion would take much longer than checking the files did."""
        return any(_has_many_values(each.value) for each in self.checkpoints.values())

    @contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """Name the file in whatever goes wrong."""
        try:
            yield
        except (Refused, Unreadable, NotAFile) as error:
            self.files.require_unchanged(path)  # a file that is being saved looks damaged
            lines = [f"{path}: {line}" for line in error.args]
            if isinstance(error, Blocked):
                raise Blocked(lines, error.drops) from None
            if isinstance(error, LimitExceeded):
                raise TooLong(*lines) from None
            raise Refused(*lines) from None
        except ContentMissing as missing:
            raise UserError(f"{path}: {missing}; fetch it first, with `git lfs pull`") from None
        except (FileNotFoundError, IsADirectoryError):
            raise UserError(f"{path}: no such file; check the path") from None


def _budget(blob: Blob, *, is_brief: bool) -> Budget:
    if not is_brief:
        return Budget(Limits(), blob.size())
    budget = Budget(_BRIEF_LIMITS, blob.size())
    budget.lower_work_limit(QUICK_OPCODE * _BRIEF_OPCODES)
    return budget


def _has_many_values(root: object) -> bool:
    count = 0
    for value, _ in graph.walk(root, stop_at=_is_tensor):
        if isinstance(value, tuple):
            count += len(value)
        elif isinstance(value, Node):
            count += len(value.items) + len(value.pairs) // 2
        if count > _MANY_VALUES:
            return True
    return False


def _is_tensor(node: Node) -> bool:
    return node.kind.startswith("torch._utils._rebuild_")
