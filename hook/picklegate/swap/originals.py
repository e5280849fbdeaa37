"""Safe keeping for every file that `fix --convert` replaces or deletes.

    .git/picklegate/originals/
        9f86d081884c...               a file's content, named by its SHA-256 and so kept once
        20300630-141500-5f3a9c.json   one run: which content each path had before it

Earlier releases left one folder here for each run, with the files under their own paths. Those
folders are not touched.
"""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple

from picklegate import atomic
from picklegate.core.errors import UserError
from picklegate.sources.git.repository import Recorded, Repository
from picklegate.swap.transaction import Step, Transaction

_CHUNK = 1 << 20
_RECORD_NAME = re.compile(r"(\d{8}-\d{6}-[0-9a-f]{6})\.json")


class ChangedFile(NamedTuple):
    """What a run did to one path. A hash is None where there was no file."""

    path: str
    sha256_before: str | None
    sha256_after: str | None
    permissions_before: int | None
    entry_before: Recorded | None  # in the index


class RunRecord(NamedTuple):
    """All that is needed to undo one `fix --convert`."""

    files: list[ChangedFile]
    policy_path: str
    patterns: Mapping[str, Sequence[str]]  # by policy key, those that it added


class Originals:
    def __init__(self, repository: Repository) -> None:
        self.folder = os.path.join(repository.common_dir, "picklegate", "originals")
        self._added: dict[str, int] = {}  # the size of each file that this run adds

    def location_of(self, sha256: str) -> str:
        return os.path.join(self.folder, sha256)

    def keep(
        self, pending: Transaction, policy_path: str, patterns: Mapping[str, Sequence[str]]
    ) -> str:
        """Have a transaction keep each file that it replaces. Returns the name of the run."""
        files = [self._keep_file(pending, step) for step in pending.steps.values()]
        record = {
            "version": 1,
            "files": [each._asdict() for each in files],
            "policy_path": policy_path,
            "patterns": patterns,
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
            raise UserError(f"`{name}` is no run of `fix --convert` in this clone; {latest}")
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
        before = sha256_of(location)
        after = sha256_of(pending.location(step.draft)) if step.draft else None
        if before is None:
            return ChangedFile(step.path, None, after, None, entry)
        permissions = atomic.permissions_of(location)
        kept = self.location_of(before)
        if before != after and sha256_of(kept) != before:
            # A copy, since a hard link would change when a script saves over the file.
            pending.keep(kept, copier(location), mode=permissions)
            self._added[before] = os.path.getsize(location)
        return ChangedFile(step.path, before, after, permissions, entry)


def sha256_of(location: str) -> str | None:
    """The hash of a file's own bytes, even if it is a pointer. None if there is no such file."""
    digest = hashlib.sha256()
    try:
        with open(location, "rb") as file:
            while chunk := file.read(_CHUNK):
                digest.update(chunk)
    except FileNotFoundError:
        return None
    return digest.hexdigest()


def copier(source: str) -> atomic.Writer:
    def copy(target: IO[bytes]) -> None:
        with open(source, "rb") as file:
            shutil.copyfileobj(file, target, _CHUNK)

    return copy


def _changed_file(fields: dict[str, object]) -> ChangedFile:
    changed = ChangedFile(**fields)  # type: ignore[arg-type]
    if changed.entry_before is None:
        return changed
    return changed._replace(entry_before=Recorded(*changed.entry_before))
