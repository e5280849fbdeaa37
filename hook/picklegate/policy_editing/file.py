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
from picklegate.core.policy.model import Policy
from picklegate.policy_editing import edit
from picklegate.policy_editing.edit import Item

_NEW_POLICY = "version: 1\n"


def items_of(policy: Policy, key: str) -> tuple[Any, ...]:
    """The list under a key, given as the file spells it: `allow` or `no-pickle`."""
    items: tuple[Any, ...] = getattr(policy, key.replace("-", "_"))
    return items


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
        self._adopt(edit.add_items(self._text, key, items), key, expected)
        self.changes += [f"added to {key}: {edit.flow(item)}" for item in items]

    def remove(self, positions: Mapping[str, Sequence[int]]) -> None:
        """Remove the items at these positions, counted from 0, under each key."""
        for key, chosen in positions.items():
            self.replace(key, dict.fromkeys(chosen))

    def replace(self, key: str, replacements: Mapping[int, Item | None]) -> None:
        """Put other items at these positions under a key. None removes the one that is there."""
        expected = []
        changed: dict[int, Item | None] = {}
        for position, old in enumerate(items_of(self.policy, key)):
            new = replacements.get(position, old)
            if new is None:
                changed[position] = None
                self.changes.append(f"removed from {key}: {edit.flow(old)}")
                continue
            expected.append(new)
            if edit.as_data(new) != edit.as_data(old):
                changed[position] = new
                self.changes.append(f"replaced in {key}: {edit.flow(old)} with {edit.flow(new)}")
        if changed:
            self._adopt(edit.replace_items(self._text, key, changed), key, expected)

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

    def _adopt(self, text: str, key: str, items: Sequence[Item]) -> None:
        """Take an edited text only if it has these items under the key, and no other change."""
        expected = _meaning(self.policy) | {key: tuple(map(edit.as_data, items))}
        with suppress(UserError):
            edited = load.parse(text, self.policy.source)
            if _meaning(edited) == expected:
                self.policy = edited
                return
        raise UserError(
            f"cannot edit `{key}` in {self.policy.source} without changing something else"
            " (YAML anchors can cause this); nothing was written, so edit it by hand"
        )


def _meaning(policy: Policy) -> dict[str, object]:
    """What a policy says under each key, without its text or the lines that entries stand on."""
    meaning = {field.replace("_", "-"): value for field, value in policy._asdict().items()}
    del meaning["text"]
    for key in ("allow", "deny", "trust"):
        meaning[key] = tuple(map(edit.as_data, meaning[key]))
    return meaning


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
