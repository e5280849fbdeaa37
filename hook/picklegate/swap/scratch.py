"""The temporary files of one transaction, laid out so that the next run can clear them away.

    .git/picklegate-run/
        folders            lists each folder of drafts, before that is made
        claim              .git/index.lock is a hard link to this while we hold the lock
        journal.json       exists from the first change to the last
    run/.picklegate-5f3a9c1e/
        .gitignore         hides the drafts from git
        1, 2, ...          drafts of files in run/

Drafts lie beside their files, since only a rename within one file system cannot be cut short.
"""

import itertools
import os
import re
import shutil
from contextlib import suppress

from picklegate.core.errors import UserError
from picklegate.swap.index import Index

_DRAFTS_FOLDER = re.compile(r"\.picklegate-[0-9a-f]{8}")


class Scratch:
    """Nothing is created until it is needed. Only one process may use it at a time."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._root = index.repository.root
        self._home = os.path.join(index.repository.git_dir, "picklegate-run")
        self._folder_list = os.path.join(self._home, "folders")
        self._claim = os.path.join(self._home, "claim")
        self.journal = os.path.join(self._home, "journal.json")
        self._drafts_folders: dict[str, str] = {}
        self._numbers = itertools.count(1)
        self._holds_lock = False

    @property
    def index_draft(self) -> str:
        return self._index.location + ".picklegate"

    def exists(self) -> bool:
        return os.path.isdir(self._home)

    def name_beside(self, location: str) -> str:
        """An unused name for a file or folder, on the same file system as `location`."""
        parent = os.path.dirname(location)
        if parent not in self._drafts_folders:
            self._drafts_folders[parent] = self._make_drafts_folder(parent)
        return os.path.join(self._drafts_folders[parent], str(next(self._numbers)))

    def name_in_git_dir(self) -> str:
        os.makedirs(self._home, exist_ok=True)
        return os.path.join(self._home, str(next(self._numbers)))

    def lock_index(self) -> None:
        """Take git's own lock on the index, in a way that shows later whose it is."""
        os.makedirs(self._home, exist_ok=True)
        open(self._claim, "ab").close()
        try:
            _create_as_link(self._lock, self._claim)
        except FileExistsError:
            raise UserError(
                f"{self._lock} exists; wait for the git that is running, or remove it"
            ) from None
        self._holds_lock = True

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
        if not self.exists():
            return
        self.unlock_index()
        with suppress(FileNotFoundError):
            os.unlink(self.journal)
        for folder in self._listed_folders():
            shutil.rmtree(folder, ignore_errors=True)
        shutil.rmtree(self._home, ignore_errors=True)
        self._drafts_folders.clear()

    @property
    def _lock(self) -> str:
        return self._index.location + ".lock"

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
        whole = [path for path in listed if _DRAFTS_FOLDER.fullmatch(os.path.basename(path))]
        return [os.path.join(self._root, path) for path in whole]


def _create_as_link(location: str, existing: str) -> None:
    """Create a file that must not exist yet, as a hard link where the file system has them."""
    try:
        os.link(existing, location)
    except FileExistsError:
        raise
    except OSError:
        open(location, "xb").close()
