"""A policy file on disk, changed through checked edits and one atomic write."""

import codecs
import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence

from picklegate.core.errors import UserError
from picklegate.core.policy import load
from picklegate.core.policy.model import Policy
from picklegate.policy_editing import edit, render
from picklegate.policy_editing.render import Item


class PolicyFile:
    def __init__(self, location: str, source: str) -> None:
        self._location = os.path.realpath(location)
        try:
            with open(self._location, "rb") as file:
                data = file.read()
        except FileNotFoundError:
            data = None
        self._original = data or b""
        self.policy = Policy(source) if data is None else load.load(data, source)
        self.changes: list[str] = []

    @property
    def _text(self) -> str:
        return "version: 1\n" if self.policy.text is None else self.policy.text

    def add(self, key: str, item: Item) -> None:
        self.add_all(key, [item])

    def add_all(self, key: str, items: Sequence[Item]) -> None:
        if items:
            expected = {key: [*getattr(self.policy, key), *items]}
            self._adopt(edit.add_items(self._text, key, items), expected)
            self.changes += [f"added to {key}: {render.flow(item)}" for item in items]

    def remove(self, positions: Mapping[str, Sequence[int]]) -> None:
        expected, changes = {}, []
        for key, chosen in positions.items():
            items = dict(enumerate(getattr(self.policy, key)))
            changes += [f"removed from {key}: {render.flow(items.pop(each))}" for each in chosen]
            expected[key] = list(items.values())
        if changes:
            self._adopt(edit.remove_items(self._text, positions), expected)
            self.changes += changes

    def replace(self, key: str, position: int, item: Item) -> None:
        expected = list(getattr(self.policy, key))
        old, expected[position] = expected[position], item
        self._adopt(edit.replace_item(self._text, key, position, item), {key: expected})
        self.changes.append(f"replaced in {key}: {render.flow(old)} with {render.flow(item)}")

    def _adopt(self, text: str, lists: Mapping[str, list[Item]]) -> None:
        """Take an edit only if it changed what was meant, and nothing else."""
        expected = self.policy._replace(**{key: tuple(lists[key]) for key in lists})  # type: ignore[arg-type]
        try:
            edited = load.parse(text, self.policy.source)
        except UserError:
            edited = None
        if edited is None or _meaning(edited) != _meaning(expected):
            raise UserError(
                f"cannot edit `{'`, `'.join(lists)}` in {self.policy.source} without changing"
                " something else (YAML anchors can cause this); nothing was written,"
                " so edit it by hand"
            )
        self.policy = edited

    def save(self) -> None:
        data = _encoded_like(self._original, self._text)
        descriptor, scratch = tempfile.mkstemp(dir=os.path.dirname(self._location), suffix=".tmp")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            if os.path.exists(self._location):
                shutil.copymode(self._location, scratch)
            else:
                os.chmod(scratch, 0o644)
            os.replace(scratch, self._location)
        except BaseException:
            os.unlink(scratch)
            raise


def _meaning(policy: Policy) -> object:
    entries = [[item[:4] for item in each] for each in (policy.allow, policy.deny, policy.trust)]
    return policy._replace(text=None, allow=(), deny=(), trust=()), entries


def _encoded_like(original: bytes, text: str) -> bytes:
    encoding = json.detect_encoding(original)
    # Python writes these two in the machine's byte order, whichever one it read.
    if original.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return ("\ufeff" + text).encode(encoding + "-be")
    return text.encode(encoding)
