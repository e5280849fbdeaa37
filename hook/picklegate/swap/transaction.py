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

If a file has changed since the kill, as when the model was trained again, the drafts are out of
date. The next run then abandons them, and takes them out of the index.
"""

import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import IO, NamedTuple

from picklegate import atomic
from picklegate.core.blobs import CHUNK
from picklegate.core.errors import UserError
from picklegate.sources.disk import is_inside, walk
from picklegate.sources.git import Recorded, Repository
from picklegate.swap.index import Index, Staging

_ABSENT = "absent"  # the stamp of a file that does not exist
_DRAFTS_FOLDER = r"\.picklegate-[0-9a-f]{8}"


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
    staging_before: Staging
    summary: list[str]  # what to tell the user once the steps are done
    way_back: list[str]  # the lines that say how to undo them


class Transaction:
    """Collects changes to files, and makes them all in `apply`."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.steps: dict[str, Step] = {}
        self.staged_as: dict[str, Recorded | None] = {}  # where that is not what will be on disk
        self.kept_bytes = 0
        self.is_applied = False
        self._root = index.repository.root
        self._scratch = _Scratch(index)
        self._stamps: dict[str, str] = {}
        self._attributes_from: dict[str, str] = {}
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
        self.index.match_line_ends(written, path)
        self.replace(path, written)
        self.steps = {path: self.steps[path], **self.steps}

    def copy(self, path: str, location: str, mode: int | None) -> None:
        """Have a copy of the file at `location` become `path`."""
        written = self.name_beside(path)
        atomic.write_files({written: partial(copy_from, location)}, mode=mode)
        self.replace(path, written)

    def delete(self, path: str) -> None:
        self.watch(path)
        self.steps[path] = Step(path, None, self._stamps[path], _ABSENT)

    def keep(self, location: str, write: atomic.Writer, *, mode: int | None = None) -> None:
        """Have a file in the git directory written, before anything else changes."""
        if location not in self._copies:
            draft = self._scratch.name_in_git_dir()
            atomic.write_files({draft: write}, mode=mode)
            self._copies[location] = draft
            self.kept_bytes += os.path.getsize(draft)

    def apply(self, summary: Sequence[str], way_back: Sequence[str]) -> None:
        """Make all the changes. The lines are for another run to print, if this one is killed."""
        # Stopped between the two, a model is there in both forms rather than in neither.
        steps = sorted(self.steps.values(), key=lambda step: step.draft is None)
        staging = self._staging()
        before = {path: self.index.staged_entry(path) for path in staging}
        self._carry_out(Journal(steps, staging, before, list(summary), list(way_back)))

    def finish_stopped_run(self) -> list[str]:
        """Do what a run that was killed had left to do. Returns what to tell the user."""
        if not self.is_half_done:
            return []
        self._scratch.unlock_index()
        journal = _read_journal(self._scratch.journal)
        changed = self._changed_path(journal)
        if changed is None:
            self._carry_out(journal)
            return ["Finished an earlier `fix`, which had been stopped.", *journal.summary]
        self._abandon(journal)
        warning = (
            f"warning: an earlier `fix` was stopped part way, and {changed} has changed since,"
            " so that run was abandoned. `git status` shows how far it got."
        )
        return [warning, *journal.way_back]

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
        steps = [step for step in self.steps.values() if is_inside(step.path)]
        staging: dict[str, Recorded | None] = {each.path: None for each in steps if not each.draft}
        drafts = {step.path: step.draft for step in steps if step.draft}
        for path in self.index.ignored(drafts):
            del drafts[path]
        ids = self.index.store({drafts[path]: self._attributes_from[path] for path in drafts})
        for path, draft in drafts.items():
            staging[path] = Recorded(self.index.mode_for(path, self.location(draft)), ids[draft])
        staging |= self.staged_as
        # `--policy` can name a file elsewhere.
        return {path: entry for path, entry in staging.items() if is_inside(path)}

    def _carry_out(self, journal: Journal) -> None:
        self._scratch.draft_index(journal.staging)
        with atomic.uninterrupted():
            if changed := self._changed_path(journal):
                raise UserError(
                    f"{changed} changed while this was running, so nothing was changed;"
                    " run it again"
                )
            self._keep_copies()
            atomic.write_bytes(self._scratch.journal, json.dumps(journal._asdict()).encode())
            os.replace(self._scratch.index_draft, self.index.location)
            for step in journal.steps:
                with suppress(FileNotFoundError):  # a run that was killed has taken this step
                    if step.draft is None:
                        atomic.remove(self.location(step.path))
                    else:
                        atomic.replace(self.location(step.draft), self.location(step.path))
            os.unlink(self._scratch.journal)
            self.is_applied = True

    def _abandon(self, journal: Journal) -> None:
        """Give each file that a stopped run did not get to its old entry, unless it has a newer."""
        staging = {}
        for step in journal.steps:
            is_taken = _stamp(self.location(step.path)) == step.stamp_after
            if is_taken or step.path not in journal.staging_before:
                continue
            if self.index.entries.get(step.path) == journal.staging[step.path]:
                staging[step.path] = journal.staging_before[step.path]
        self._scratch.draft_index(staging)
        os.replace(self._scratch.index_draft, self.index.location)
        os.unlink(self._scratch.journal)

    def _keep_copies(self) -> None:
        folders = {os.path.dirname(location) for location in self._copies}
        for folder in folders:
            os.makedirs(folder, exist_ok=True)
        for location, draft in self._copies.items():
            atomic.replace(draft, location)
        # The new names must survive a power cut. Windows cannot open a folder, and does without.
        for folder in folders:
            with suppress(OSError), ExitStack() as closing:
                descriptor = os.open(folder, os.O_RDONLY)
                closing.callback(os.close, descriptor)
                os.fsync(descriptor)

    def _changed_path(self, journal: Journal) -> str | None:
        """A file whose step is neither still to be taken, nor taken already."""
        for step in journal.steps:
            if step.draft is None:
                expected = [step.stamp_before, _ABSENT]
            elif os.path.exists(self.location(step.draft)):
                expected = [step.stamp_before]
            else:
                expected = [step.stamp_after]
            if _stamp(self.location(step.path)) not in expected:
                return step.path
        return None


@contextmanager
def transaction(repository: Repository) -> Iterator[Transaction]:
    """A transaction that is cleared away however the block ends, with what a killed one left.

    The caller holds the lock that keeps other picklegates out, and has first had any stopped run
    finished.
    """
    pending = Transaction(Index(repository))
    with atomic.signals_as_interrupts():
        try:
            yield pending
        except BrokenPipeError:
            raise
        except OSError as error:
            cause = f"cannot write: {error.strerror or error}"
            if isinstance(error, PermissionError) and error.filename:
                cause += f" ({error.filename})"
            if pending.is_half_done:
                cause += "; no original is lost, and running this again finishes the change"
            elif not pending.is_applied:
                cause += "; nothing was changed"
            raise UserError(cause) from None
        finally:
            with atomic.uninterrupted():
                pending.close()


def copy_from(location: str, target: IO[bytes]) -> None:
    with open(location, "rb") as file:
        shutil.copyfileobj(file, target, CHUNK)


def _read_journal(location: str) -> Journal:
    with open(location, "rb") as file:
        fields = json.load(file)

    def staging(key: str) -> Staging:
        return {path: entry and Recorded(*entry) for path, entry in fields.get(key, {}).items()}

    return Journal(
        [Step(*step) for step in fields["steps"]],
        staging("staging"),
        staging("staging_before"),
        fields["summary"],
        fields.get("way_back", []),
    )


def _stamp(location: str) -> str:
    """A file's size and time, which change when it is written to and not when it is renamed."""
    try:
        status = os.lstat(location)
    except FileNotFoundError:
        return _ABSENT
    return f"{status.st_size} bytes, written at {status.st_mtime_ns}"


class _Scratch:
    """The temporary files of one transaction, laid out so that the next run can clear them away.

        .git/picklegate-run/
            folders            lists each folder of drafts, before that is made
            claim              .git/index.lock is a hard link to this while we hold the lock
            journal.json       exists from the first change to the last
        run/.picklegate-5f3a9c1e/
            .gitignore         hides the drafts from git
            1, 2, ...          drafts of files in run/

    Drafts lie beside their files, since only a rename within one file system cannot be cut short.
    Nothing is created until it is needed.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        self._root = index.repository.root
        self._home = os.path.join(index.repository.git_dir, "picklegate-run")
        self._folder_list = os.path.join(self._home, "folders")
        self._claim = os.path.join(self._home, "claim")
        self.journal = os.path.join(self._home, "journal.json")
        self.index_draft = index.location + ".picklegate"
        self._lock = index.location + ".lock"
        self._drafts_folders: dict[str, str] = {}
        self._numbers = itertools.count(1)
        self._holds_lock = False

    def name_beside(self, location: str) -> str:
        """An unused name for a file or folder, on the same file system as `location`."""
        parent = os.path.dirname(location)
        if parent not in self._drafts_folders:
            self._drafts_folders[parent] = self._make_drafts_folder(parent)
        return os.path.join(self._drafts_folders[parent], str(next(self._numbers)))

    def name_in_git_dir(self) -> str:
        os.makedirs(self._home, exist_ok=True)
        return os.path.join(self._home, str(next(self._numbers)))

    def draft_index(self, staging: Staging) -> None:
        """Take git's own lock, in a way that shows later whose it is, and write `index_draft`."""
        os.makedirs(self._home, exist_ok=True)
        open(self._claim, "ab").close()
        try:
            try:
                os.link(self._claim, self._lock)
            except OSError:  # It is there already, or the file system has no hard links.
                open(self._lock, "xb").close()
        except FileExistsError:
            raise UserError(
                f"{self._lock} exists; wait for the git that is running, or remove it"
            ) from None
        self._holds_lock = True
        self._index.write_copy(self.index_draft, staging)

    def unlock_index(self) -> None:
        """Give up the lock, if this run or one that was killed holds it."""
        for leftover in (self.index_draft, self.index_draft + ".lock"):
            with suppress(FileNotFoundError):
                os.unlink(leftover)
        with suppress(FileNotFoundError):
            if self._holds_lock or os.path.samefile(self._lock, self._claim):
                os.unlink(self._lock)
        self._holds_lock = False

    def clear(self) -> None:
        """Remove all of it, whether this run made it or one that was killed."""
        if not os.path.isdir(self._home):
            return
        self.unlock_index()
        for folder in (*self._listed_folders(), self._home):
            shutil.rmtree(folder, ignore_errors=True)
            for location in walk(folder):  # On Windows, that has left the read-only files.
                with suppress(OSError):
                    atomic.remove(location)
            shutil.rmtree(folder, ignore_errors=True)

    def _make_drafts_folder(self, parent: str) -> str:
        folder = os.path.join(parent, f".picklegate-{os.urandom(4).hex()}")
        os.makedirs(self._home, exist_ok=True)
        with open(self._folder_list, "ab") as file:
            # From the root, so that a copy of the repository clears its own folders.
            file.write(os.fsencode(folder.removeprefix(os.path.join(self._root, ""))) + b"\0")
        os.makedirs(folder)
        with open(os.path.join(folder, ".gitignore"), "xb") as file:
            file.write(b"*\n")
        return folder

    def _listed_folders(self) -> list[str]:
        try:
            with open(self._folder_list, "rb") as file:
                listed = os.fsdecode(file.read()).split("\0")
        except FileNotFoundError:
            return []
        # A full disk can cut the last line short, and it would then name one of the user's folders.
        whole = [path for path in listed if re.fullmatch(_DRAFTS_FOLDER, os.path.basename(path))]
        return [os.path.join(self._root, path) for path in whole]
