"""A policy file on disk, changed through checked edits and one atomic write, under a lock."""

import codecs
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from picklegate import atomic
from picklegate.core.errors import UserError
from picklegate.core.policy import load, syntax
from picklegate.core.policy.model import Entry, Policy, Trust
from picklegate.policy_editing import edit
from picklegate.policy_editing.edit import Item

_NEW_POLICY = "version: 1\n"


def items_of(policy: Policy, key: str) -> tuple[Any, ...]:
    """The list under a key, given as the file spells it: `allow` or `no-pickle`."""
    items: tuple[Any, ...] = getattr(policy, _field_for(key))
    return items


def _with_items(policy: Policy, key: str, items: Sequence[Item]) -> Policy:
    """The same policy, with another list under one key."""
    fields: dict[str, Any] = {_field_for(key): tuple(items)}
    return policy._replace(**fields)


class PolicyFile:
    """Edits change `policy` and its text, and are described in `changes`, until `save` writes."""

    def __init__(self, location: str, source: str) -> None:
        self.location = os.path.realpath(location)
        self.changes: list[str] = []
        try:
            with open(self.location, "rb") as file:
                self._original = file.read()
        except FileNotFoundError:
            self._original = b""
            self.policy = Policy(source)
        else:
            self.policy = load.load(self._original, source)

    def add_all(self, key: str, items: Sequence[Item]) -> None:
        if not items:
            return
        expected = [*items_of(self.policy, key), *items]
        self._adopt(edit.add_items(self._text, key, items), {key: expected})
        self.changes += [f"added to {key}: {edit.flow(item)}" for item in items]

    def remove(self, positions: Mapping[str, Sequence[int]]) -> None:
        """Remove the items at these positions, counted from 0, under each key."""
        positions = {key: chosen for key, chosen in positions.items() if chosen}
        if not positions:
            return
        expected = {}
        changes = []
        for key, chosen in positions.items():
            items = items_of(self.policy, key)
            expected[key] = [item for position, item in enumerate(items) if position not in chosen]
            changes += [f"removed from {key}: {edit.flow(items[each])}" for each in chosen]
        self._adopt(edit.remove_items(self._text, positions), expected)
        self.changes += changes

    def replace(self, key: str, position: int, item: Item) -> None:
        expected = list(items_of(self.policy, key))
        old = expected[position]
        expected[position] = item
        self._adopt(edit.replace_item(self._text, key, position, item), {key: expected})
        self.changes.append(f"replaced in {key}: {edit.flow(old)} with {edit.flow(item)}")

    def encoded(self) -> bytes:
        """The policy's text, in the encoding that the file had."""
        encoding = syntax.encoding_of(self._original)
        # Python writes these two in the machine's byte order, whichever one it read.
        if self._original.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
            return ("\ufeff" + self._text).encode(encoding + "-be")
        return self._text.encode(encoding)

    def save(self) -> None:
        atomic.write_bytes(self.location, self.encoded())

    @property
    def _text(self) -> str:
        if self.policy.text is None:
            return _NEW_POLICY
        return self.policy.text

    def _adopt(self, text: str, lists: Mapping[str, Sequence[Item]]) -> None:
        """Take an edited text only if it changes these lists as meant, and nothing else."""
        expected = self.policy
        for key, items in lists.items():
            expected = _with_items(expected, key, items)
        try:
            edited = load.parse(text, self.policy.source)
        except UserError:
            edited = None
        if edited is None or _meaning(edited) != _meaning(expected):
            keys = ", ".join(f"`{key}`" for key in lists)
            raise UserError(
                f"cannot edit {keys} in {self.policy.source} without changing something else"
                " (YAML anchors can cause this); nothing was written, so edit it by hand"
            )
        self.policy = edited


def _field_for(key: str) -> str:
    return key.replace("-", "_")


def _meaning(policy: Policy) -> Policy:
    """A policy without its text, or the lines that its entries stand on."""
    meaning = policy._replace(text=None)
    for key in ("allow", "deny", "trust"):
        meaning = _with_items(meaning, key, [unplaced(entry) for entry in items_of(policy, key)])
    return meaning


def unplaced(entry: Entry | Trust) -> Entry | Trust:
    """What an entry says, wherever it stands."""
    return entry._replace(source="", line=0)


# One edit at a time, by a lock that ends with its process.
if sys.platform == "win32":

    @contextmanager
    def locked(folders: Iterable[str]) -> Iterator[None]:
        """Windows cannot lock a folder, so all of a user's edits take turns."""
        import msvcrt
        import tempfile

        with open(os.path.join(tempfile.gettempdir(), "picklegate.lock"), "ab") as file:
            while True:
                with suppress(OSError):  # each try waits ten seconds
                    msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
                    break
            yield

else:

    @contextmanager
    def locked(folders: Iterable[str]) -> Iterator[None]:
        """Wait until no other picklegate holds any of these folders, and hold them."""
        import fcntl

        with ExitStack() as held:
            # Always in the same order, so that two processes never wait for each other.
            for folder in sorted(set(map(os.path.realpath, folders))):
                descriptor = os.open(folder, os.O_RDONLY)
                held.callback(os.close, descriptor)
                with suppress(OSError):  # some network file systems have no such locks
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
