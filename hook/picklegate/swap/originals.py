"""Safe keeping for every file that `fix` replaces or deletes, and putting them back from there.

.git/picklegate/originals/
    9f86d081884c...               a file's content, named by its SHA-256 and so kept once
    20300630-141500-5f3a9c.json   one run: which content each path had before it
"""

import glob
import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from picklegate import atomic
from picklegate.core.errors import ContentMissing, Refused, Unreadable, UserError
from picklegate.policy_editing.file import PolicyFile, items_of
from picklegate.sources import disk, pointers
from picklegate.sources.git import Recorded
from picklegate.swap.index import ATTRIBUTES_FILE, Index
from picklegate.swap.transaction import Step, Transaction, copy_from


class ChangedFile(NamedTuple):
    """What a run did to one path. A hash is None where there was no file."""

    path: str
    sha256_before: str | None
    sha256_after: str | None
    permissions_before: int | None
    entry_before: Recorded | None  # in the index


class Originals:
    """Keeps the files that a transaction replaces, or has it put back those of an earlier run."""

    def __init__(self, pending: Transaction) -> None:
        self._pending = pending
        self._index = pending.index
        self.folder = os.path.join(pending.index.repository.common_dir, "picklegate", "originals")

    def keep(self, policy_path: str) -> str:
        """Returns the name of the run."""
        files = [self._keep_file(step)._asdict() for step in self._pending.steps.values()]
        record = {"version": 1, "files": files, "policy_path": policy_path, "patterns": {}}
        data = json.dumps(record, indent=2).encode()
        run = time.strftime("%Y%m%d-%H%M%S-") + os.urandom(3).hex()
        self._pending.keep(self._location(f"{run}.json"), lambda file: file.write(data))
        return run

    def size(self) -> int:
        """The bytes in safe keeping, with those that the transaction is about to add."""
        kept = filter(os.path.isfile, disk.walk(self.folder))
        return sum(map(os.path.getsize, kept)) + self._pending.kept_bytes

    def _location(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def _keep_file(self, step: Step) -> ChangedFile:
        location = self._pending.location(step.path)
        entry = self._index.staged_entry(step.path)
        before = _sha256_of(location)
        after = _sha256_of(self._pending.location(step.draft)) if step.draft else None
        if entry and self._index.has_two_versions(step.path):
            self._keep_staged(step.path, entry)
        if before is None:
            return ChangedFile(step.path, None, after, None, entry)
        permissions = atomic.permissions_of(location)
        kept = self._location(before)
        if before != after and _sha256_of(kept) != before:
            # A copy, since a hard link would change when a script saves over the file.
            self._pending.keep(kept, partial(copy_from, location), mode=permissions)
        return ChangedFile(step.path, before, after, permissions, entry)

    def _keep_staged(self, path: str, entry: Recorded) -> None:
        """Keep content that only the index has, since git prunes it once it leaves there."""
        repository = self._index.repository
        with (
            suppress(ContentMissing),
            repository.objects.open(entry.id, path) as stored,
            pointers.open_content(stored, self._pending.location(path), repository) as blob,
        ):
            sha256 = blob.sha256()
            kept = self._location(sha256)
            if _sha256_of(kept) != sha256:
                self._pending.keep(kept, lambda file: file.writelines(blob.chunks()))

    # Undoing a run

    def plan_undo(self, run: str) -> tuple[list[ChangedFile], PolicyFile | None]:
        """The files to put back as they were, and the policy if it only loses the run's patterns.

        Nothing is overwritten or deleted but what the run itself wrote, so nothing is lost.
        """
        files, policy_path, patterns = self._read_record(run)
        to_restore = []
        edited_policy = None
        for changed in files:
            location = self._pending.location(changed.path)
            self._pending.watch(changed.path)
            present = _sha256_of(location)
            if present == changed.sha256_before and _is_staged_as_before(changed, self._index):
                continue
            is_known = present in (changed.sha256_after, changed.sha256_before, None)
            if is_known or _is_checkout_of_result(changed, self._index):
                to_restore.append(changed)
            elif changed.path == policy_path:
                edited_policy = _without_patterns(PolicyFile(location, policy_path), patterns)
            elif changed.path != ATTRIBUTES_FILE:  # a spare line there does no harm
                raise Refused(
                    f"{changed.path} has changed since that run, so nothing was put back;"
                    " undo any later run first, or move the file away"
                )
        return to_restore, edited_policy

    def restore(self, changed: ChangedFile) -> None:
        if changed.sha256_before is None:
            self._pending.delete(changed.path)
        elif changed.sha256_before != changed.sha256_after:  # otherwise no copy was needed
            kept = self._location(changed.sha256_before)
            if _sha256_of(kept) != changed.sha256_before:
                raise UserError(
                    f"the kept copy of {changed.path} is missing or damaged, so nothing was put"
                    f" back; it should be {kept}"
                )
            self._pending.copy(changed.path, kept, changed.permissions_before)
        entry = changed.entry_before
        # Git prunes what was staged and never committed. Then the restored file is staged anew.
        if entry is None or self._index.has_object(entry.id):
            self._pending.staged_as[changed.path] = entry

    def _read_record(self, run: str) -> tuple[list[ChangedFile], str, dict[str, list[str]]]:
        records = sorted(glob.glob("*.json", root_dir=self.folder))
        known = [name.removesuffix(".json") for name in records]
        if run not in known:
            latest = f"the latest is {known[-1]}" if known else f"there is none in {self.folder}"
            raise UserError(f"`{run}` is no run of `fix` in this clone; {latest}")
        location = self._location(f"{run}.json")
        try:
            with open(location, "rb") as file:
                record = json.load(file)
            files = []
            for fields in record["files"]:
                entry = fields.pop("entry_before")
                files.append(ChangedFile(**fields, entry_before=entry and Recorded(*entry)))
            return files, record["policy_path"], record["patterns"]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise UserError(
                f"{location} is damaged; the originals lie beside it, named by their SHA-256"
            ) from None


def _sha256_of(location: str) -> str | None:
    """The hash of a file's own bytes, even if it is a pointer. None if there is no such file."""
    try:
        with disk.open_regular(location) as blob:
            return blob.sha256()
    except FileNotFoundError:
        return None
    except (IsADirectoryError, Unreadable):
        raise UserError(f"{location} is not a regular file; move it away by hand") from None


def _is_checkout_of_result(changed: ChangedFile, index: Index) -> bool:
    """Whether git has written what the run did with other line ends, as on a change of branch."""
    path = changed.path
    if path not in index.entries or index.has_unstaged_changes(path) or index.hides_changes(path):
        return False
    with index.repository.objects.open(index.entries[path].id, path) as blob:
        return blob.sha256() == changed.sha256_after


def _is_staged_as_before(changed: ChangedFile, index: Index) -> bool:
    before = changed.entry_before
    now = index.staged_entry(changed.path)
    if before and now and before != now:
        return not index.has_object(before.id)  # git has pruned it, so it cannot come back
    return before == now


def _without_patterns(file: PolicyFile, patterns: Mapping[str, Sequence[str]]) -> PolicyFile | None:
    """Release 0.3.0 listed each pickle that it converted. None if no such pattern is left."""
    for key, added in patterns.items():
        listed = items_of(file.policy, key)
        file.remove({key: [position for position, each in enumerate(listed) if each in added]})
    return file if file.changes else None
