"""Changing the work tree and the index together, in an order that needs no undoing.

1. Prepare. New content is written as drafts and stored in git's objects, the files that will be
   replaced are copied, and a new index is built beside the old one. This is all the slow work and
   all that needs space. A failure here changes nothing.
2. Put the copies of the originals in safe keeping.
3. Write the journal: the list of what stage 4 does.
4. Rename the new index into place, then each draft, and then delete the files that go.

Signals wait for stages 2 to 4, which are short: they write one small file, rename and delete. If
the process is killed before stage 3, the next run clears the drafts away. If it is killed later,
the next run reads the journal and does what is left of stage 4. Either way:

- Each original is in the work tree or in safe keeping at every moment.
- The index holds all of the change or none of it.
- A file is replaced or deleted only if it is still the one that was copied.
"""

import json
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from picklegate import atomic
from picklegate.core.errors import UserError
from picklegate.sources.disk import is_inside
from picklegate.sources.git.repository import Recorded
from picklegate.swap import attributes
from picklegate.swap.index import Index, Staging
from picklegate.swap.scratch import Scratch

_ABSENT = "absent"  # the stamp of a file that does not exist


class Step(NamedTuple):
    """The replacement or deletion of one file. Both paths start from the repository's root."""

    path: str
    draft: str | None  # None deletes the file
    stamp_before: str
    stamp_after: str


class Journal(NamedTuple):
    """All that another process needs to finish a transaction."""

    steps: list[Step]
    staging: Staging
    summary: list[str]  # what to tell the user once the steps are done


class Transaction:
    """Collects changes to files, and makes them all in `apply`."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.steps: dict[str, Step] = {}
        self.is_applied = False
        self._root = index.repository.root
        self._scratch = Scratch(index)
        self._stamps: dict[str, str] = {}
        self._attributes_from: dict[str, str] = {}
        self._chosen_entries: dict[str, Recorded | None] = {}
        self._copies: dict[str, str] = {}  # by its place in safe keeping, each copy's draft

    def location(self, path: str) -> str:
        return os.path.join(self._root, path)

    def watch(self, path: str) -> None:
        """Note a file's state. If it is replaced later, it must not have changed since."""
        self._stamps.setdefault(path, _stamp(self.location(path)))

    def name_beside(self, path: str) -> str:
        """A location at which to write a draft of `path`, or to make a folder for drafts."""
        return self._scratch.name_beside(self.location(path))

    def replace(self, path: str, written: str, *, attributes_from: str | None = None) -> None:
        """Have a file that was written at or below `name_beside(path)` become `path`.

        It is staged by the git attributes of `attributes_from`, or else by its own.
        """
        self.watch(path)
        draft = self.name_beside(path)
        os.rename(written, draft)
        from_root = draft.removeprefix(os.path.join(self._root, "")).replace(os.sep, "/")
        self.steps[path] = Step(path, from_root, self._stamps[path], _stamp(draft))
        self._attributes_from[path] = attributes_from or path

    def write(self, path: str, data: bytes) -> None:
        """Have a settings file created or replaced, ahead of the files that it governs."""
        location = self.location(path)
        mode = atomic.permissions_of(location) if os.path.exists(location) else None
        written = self.name_beside(path)
        atomic.write_files({written: lambda file: file.write(data)}, mode=mode)
        self.replace(path, written)
        self.steps = {path: self.steps[path], **self.steps}

    def delete(self, path: str) -> None:
        self.watch(path)
        self.steps[path] = Step(path, None, self._stamps[path], _ABSENT)

    def stage_as(self, path: str, entry: Recorded | None) -> None:
        """Have the index hold this for a path, and not what the work tree will."""
        self._chosen_entries[path] = entry

    def keep(self, location: str, write: atomic.Writer, *, mode: int | None = None) -> None:
        """Have a file in the git directory written, before anything else changes."""
        if location not in self._copies:
            draft = self._scratch.name_in_git_dir()
            atomic.write_files({draft: write}, mode=mode)
            self._copies[location] = draft

    def apply(self, summary: Sequence[str]) -> None:
        """Make all the changes. If another run has to finish them, it prints `summary`."""
        # Stopped between the two, a model is there in both forms rather than in neither.
        steps = sorted(self.steps.values(), key=lambda step: step.draft is None)
        self._carry_out(Journal(steps, self._staging(), list(summary)))

    def finish_stopped_run(self) -> list[str]:
        """Do what a run that was killed had left to do. Returns what to tell the user."""
        if not self._scratch.exists():
            return []
        self._scratch.unlock_index()
        journal = _read_journal(self._scratch.journal)
        if journal is None:
            message = []
        elif changed := self._changed_paths(journal):
            message = [
                f"warning: an earlier `fix` was stopped part way, and {changed[0]} has changed"
                " since, so that run was not finished. `git status` shows how far it got."
            ]
        else:
            self._carry_out(journal)
            message = ["Finished an earlier `fix`, which had been stopped.", *journal.summary]
        self._scratch.clear()
        return message

    @property
    def is_half_done(self) -> bool:
        return os.path.exists(self._scratch.journal)

    def close(self) -> None:
        """Clear the drafts away, unless the next run needs them to finish."""
        if self.is_half_done:
            self._scratch.unlock_index()
        else:
            self._scratch.clear()

    def _staging(self) -> Staging:
        """Store the drafts in git's objects, and return the index's new entries."""
        staging: dict[str, Recorded | None] = {}
        drafts = {}
        for path, step in self.steps.items():
            if step.draft is None:
                staging[path] = None
            elif is_inside(path):  # `--policy` can name a file elsewhere
                drafts[path] = step.draft
        for path in self.index.ignored(drafts):
            del drafts[path]
        attributes.lend(self.index, {drafts[path]: self._attributes_from[path] for path in drafts})
        object_ids = self.index.store(list(drafts.values()))
        for path, object_id in zip(drafts, object_ids, strict=True):
            is_executable = bool(os.stat(self.location(drafts[path])).st_mode & stat.S_IXUSR)
            mode = self.index.mode_for(path, is_executable=is_executable)
            staging[path] = Recorded(mode, object_id)
        staging |= self._chosen_entries
        return {path: entry for path, entry in staging.items() if is_inside(path)}

    def _carry_out(self, journal: Journal) -> None:
        self._scratch.lock_index()
        self.index.write_copy(self._scratch.index_draft, journal.staging)
        with atomic.uninterrupted():
            if changed := self._changed_paths(journal):
                raise UserError(
                    f"{changed[0]} changed while this was running, so nothing was changed;"
                    " run it again"
                )
            self._keep_copies()
            atomic.write_bytes(self._scratch.journal, json.dumps(journal._asdict()).encode())
            os.replace(self._scratch.index_draft, self.index.location)
            for step in journal.steps:
                self._take(step)
            os.unlink(self._scratch.journal)
            self.is_applied = True

    def _keep_copies(self) -> None:
        folders = {os.path.dirname(location) for location in self._copies}
        for folder in folders:
            os.makedirs(folder, exist_ok=True)
        for location, draft in self._copies.items():
            os.replace(draft, location)
        for folder in folders:
            _flush_folder(folder)

    def _changed_paths(self, journal: Journal) -> list[str]:
        """The files for which a step is neither still to be taken, nor taken already."""
        return [step.path for step in journal.steps if not self._is_possible(step)]

    def _is_possible(self, step: Step) -> bool:
        stamp = _stamp(self.location(step.path))
        if step.draft is None:
            return stamp in (step.stamp_before, _ABSENT)
        if os.path.exists(self.location(step.draft)):
            return stamp == step.stamp_before
        return stamp == step.stamp_after

    def _take(self, step: Step) -> None:
        with suppress(FileNotFoundError):  # a run that was killed has taken this step
            if step.draft is None:
                os.unlink(self.location(step.path))
            else:
                os.replace(self.location(step.draft), self.location(step.path))


@contextmanager
def transaction(index: Index) -> Iterator[Transaction]:
    """A transaction that is cleared away however the block ends.

    The caller holds the lock that keeps other picklegates out, and has first had any stopped run
    finished.
    """
    pending = Transaction(index)
    with atomic.signals_as_interrupts():
        try:
            yield pending
        except BrokenPipeError:
            raise
        except OSError as error:
            raise UserError(_explain(error, pending)) from None
        finally:
            with atomic.uninterrupted():
                pending.close()


def _explain(error: OSError, pending: Transaction) -> str:
    cause = f"cannot write: {error.strerror or error}"
    if isinstance(error, PermissionError) and error.filename:
        cause += f" ({error.filename})"
    if pending.is_half_done:
        return f"{cause}; no original is lost, and running this again finishes the change"
    if pending.is_applied:
        return cause
    return f"{cause}; nothing was changed"


def _read_journal(location: str) -> Journal | None:
    try:
        with open(location, "rb") as file:
            fields = json.load(file)
    except FileNotFoundError:
        return None
    staging = {path: entry and Recorded(*entry) for path, entry in fields["staging"].items()}
    return Journal([Step(*step) for step in fields["steps"]], staging, fields["summary"])


def _stamp(location: str) -> str:
    """A file's size and time, which change when it is written to and not when it is renamed."""
    try:
        status = os.lstat(location)
    except FileNotFoundError:
        return _ABSENT
    return f"{status.st_size} bytes, written at {status.st_mtime_ns}"


def _flush_folder(folder: str) -> None:
    """Have its new names survive a power cut. Windows cannot open a folder, and does without."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
