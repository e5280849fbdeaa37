"""Safe keeping for every file that `fix` replaces or deletes, and putting them back from there.

.git/picklegate/originals/
    9f86d081884c...               a file's content, named by its SHA-256 and so kept once
    20300630-141500-5f3a9c.json   one run: which content each path had before it
"""

import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from picklegate import atomic
from picklegate.core.errors import ContentMissing, Refused, UserError
from picklegate.policy_editing.file import PolicyFile, items_of
from picklegate.sources import disk, pointers
from picklegate.sources.git import Recorded, Repository
from picklegate.swap.index import ATTRIBUTES_FILE, Index
from picklegate.swap.transaction import Step, Transaction, copier

_RECORD_NAME = re.compile(r"(\d{8}-\d{6}-[0-9a-f]{6})\.json")


class ChangedFile(NamedTuple):
    """What a run did to one path. A hash is None where there was no file."""

    path: str
    sha256_before: str | None
    sha256_after: str | None
    permissions_before: int | None
    entry_before: Recorded | None  # in the index


class RunRecord(NamedTuple):
    """All that is needed to undo one run."""

    files: list[ChangedFile]
    policy_path: str
    patterns: Mapping[str, Sequence[str]]  # by policy key, those that release 0.3.0 added


class Originals:
    def __init__(self, repository: Repository) -> None:
        self.folder = os.path.join(repository.common_dir, "picklegate", "originals")
        self._added: dict[str, int] = {}  # the size of each file that this run adds

    def location_of(self, sha256: str) -> str:
        return os.path.join(self.folder, sha256)

    def keep(self, pending: Transaction, policy_path: str) -> str:
        """Have a transaction keep each file that it replaces. Returns the name of the run."""
        files = [self._keep_file(pending, step) for step in pending.steps.values()]
        record = {
            "version": 1,
            "files": [each._asdict() for each in files],
            "policy_path": policy_path,
            "patterns": {},
        }
        data = json.dumps(record, indent=2).encode()
        name = time.strftime("%Y%m%d-%H%M%S-") + os.urandom(3).hex()
        pending.keep(self._record_location(name), lambda file: file.write(data))
        self._added[name] = len(data)
        return name

    def size(self) -> int:
        """The bytes in safe keeping, with those that `keep` is about to add."""
        total = sum(self._added.values())
        for folder, _, names in os.walk(self.folder):
            total += sum(os.lstat(os.path.join(folder, name)).st_size for name in names)
        return total

    def run_names(self) -> list[str]:
        """The runs that can be undone, oldest first."""
        names = os.listdir(self.folder) if os.path.isdir(self.folder) else []
        return sorted(match[1] for match in map(_RECORD_NAME.fullmatch, names) if match)

    def read_run(self, name: str) -> RunRecord:
        known = self.run_names()
        if name not in known:
            latest = f"the latest is {known[-1]}" if known else f"there is none in {self.folder}"
            raise UserError(f"`{name}` is no run of `fix` in this clone; {latest}")
        location = self._record_location(name)
        try:
            with open(location, "rb") as file:
                record = json.load(file)
            files = [_changed_file(fields) for fields in record["files"]]
            return RunRecord(files, record["policy_path"], record["patterns"])
        except (ValueError, LookupError, TypeError):
            raise UserError(
                f"{location} is damaged; the originals lie beside it, named by their SHA-256"
            ) from None

    def _record_location(self, name: str) -> str:
        return os.path.join(self.folder, f"{name}.json")

    def _keep_file(self, pending: Transaction, step: Step) -> ChangedFile:
        location = pending.location(step.path)
        entry = pending.index.staged_entry(step.path)
        before = _sha256_of(location)
        after = _sha256_of(pending.location(step.draft)) if step.draft else None
        if entry and pending.index.has_two_versions(step.path):
            self._keep_staged(pending, step.path, entry)
        if before is None:
            return ChangedFile(step.path, None, after, None, entry)
        permissions = atomic.permissions_of(location)
        kept = self.location_of(before)
        if before != after and _sha256_of(kept) != before:
            # A copy, since a hard link would change when a script saves over the file.
            pending.keep(kept, copier(location), mode=permissions)
            self._added[before] = os.path.getsize(location)
        return ChangedFile(step.path, before, after, permissions, entry)

    def _keep_staged(self, pending: Transaction, path: str, entry: Recorded) -> None:
        """Keep content that only the index has, since git prunes it once it leaves there."""
        repository = pending.index.repository
        with (
            suppress(ContentMissing),
            repository.objects.open(entry.id, path) as stored,
            pointers.open_content(stored, pending.location(path), repository) as blob,
        ):
            sha256 = blob.sha256()
            if _sha256_of(self.location_of(sha256)) != sha256:
                pending.keep(self.location_of(sha256), lambda file: file.writelines(blob.chunks()))
                self._added[sha256] = blob.size()


def _sha256_of(location: str) -> str | None:
    """The hash of a file's own bytes, even if it is a pointer. None if there is no such file."""
    try:
        with disk.open_regular(location) as blob:
            return blob.sha256()
    except FileNotFoundError:
        return None


def _changed_file(fields: dict[str, Any]) -> ChangedFile:
    changed = ChangedFile(**fields)
    if changed.entry_before is None:
        return changed
    return changed._replace(entry_before=Recorded(*changed.entry_before))


# Undoing a run


class Undoing(NamedTuple):
    """How each file of a run is to be put back."""

    files: list[ChangedFile]  # these become exactly what they were, and are not so yet
    edited_policy: PolicyFile | None  # edited since the run, so it only loses the run's patterns


def plan_undo(run: RunRecord, pending: Transaction) -> Undoing:
    """Nothing is overwritten or deleted but what the run itself wrote, so nothing is lost."""
    files = []
    edited_policy = None
    for changed in run.files:
        pending.watch(changed.path)
        present = _sha256_of(pending.location(changed.path))
        if present == changed.sha256_before and _is_staged_as_before(changed, pending.index):
            continue
        is_known = present in (changed.sha256_after, changed.sha256_before, None)
        if is_known or _is_checkout_of_result(changed, pending.index):
            files.append(changed)
        elif changed.path == run.policy_path:
            edited_policy = _without_patterns(run, pending)
        elif changed.path != ATTRIBUTES_FILE:  # a spare line there does no harm
            raise Refused(
                f"{changed.path} has changed since that run, so nothing was put back;"
                " undo any later run first, or move the file away"
            )
    return Undoing(files, edited_policy)


def draft_undo(undoing: Undoing, originals: Originals, pending: Transaction) -> None:
    for changed in undoing.files:
        _draft_file(changed, originals, pending)
        entry = changed.entry_before
        # Git prunes what was staged and never committed. Then the restored file is staged anew.
        if entry is None or pending.index.has_object(entry.id):
            pending.stage_as(changed.path, entry)
    policy = undoing.edited_policy
    if policy:
        pending.write(policy.policy.source, policy.encoded())


def _is_checkout_of_result(changed: ChangedFile, index: Index) -> bool:
    """Whether git has written what the run did with other line ends, as on a change of branch."""
    entry = index.entries.get(changed.path)
    if (
        entry is None
        or index.has_unstaged_changes(changed.path)
        or index.hides_changes(changed.path)
    ):
        return False
    with index.repository.objects.open(entry.id, changed.path) as blob:
        return blob.sha256() == changed.sha256_after


def _is_staged_as_before(changed: ChangedFile, index: Index) -> bool:
    before = changed.entry_before
    now = index.staged_entry(changed.path)
    if before and now and before != now:
        return not index.has_object(before.id)  # git has pruned it, so it cannot come back
    return before == now


def _draft_file(changed: ChangedFile, originals: Originals, pending: Transaction) -> None:
    if changed.sha256_before is None:
        pending.delete(changed.path)
        return
    if changed.sha256_before == changed.sha256_after:
        return  # the run wrote it again just as it was, and kept no copy
    kept = originals.location_of(changed.sha256_before)
    if _sha256_of(kept) != changed.sha256_before:
        raise UserError(
            f"the kept copy of {changed.path} is missing or damaged, so nothing was put back;"
            f" it should be {kept}"
        )
    pending.copy(changed.path, kept, changed.permissions_before)


def _without_patterns(run: RunRecord, pending: Transaction) -> PolicyFile | None:
    """The policy less the patterns that the run added, or None if it has none of them left."""
    file = PolicyFile(pending.location(run.policy_path), run.policy_path)
    positions = {}
    for key, added in run.patterns.items():
        listed = items_of(file.policy, key)
        positions[key] = [position for position, pattern in enumerate(listed) if pattern in added]
    if not any(positions.values()):
        return None
    file.remove(positions)
    return file
