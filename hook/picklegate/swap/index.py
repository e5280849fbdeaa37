"""What `fix` needs to know from git about the files that it changes, and how it stages them."""

import os
import posixpath
import re
import shutil
import stat
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from picklegate import atomic
from picklegate.core.errors import UserError
from picklegate.sources.disk import folders_above, is_inside, is_link
from picklegate.sources.git import Recorded, Repository, decode, encode

# The entry that each path is to have in the index. None takes the path out.
Staging = Mapping[str, Recorded | None]

ATTRIBUTES_FILE = ".gitattributes"

_REGULAR = "100644"
_EXECUTABLE = "100755"
_OUR_STAGE = "2"
_STORE = ("-c", "core.safecrlf=false", "hash-object", "-w")  # line ends mean nothing in our text
_PATHS_PER_COMMAND = 100  # few enough for any system's command line
# One row of `git ls-files --stage -v`: a tag, the mode, the object, the merge stage and the path.
_INDEX_ROW = re.compile(r"(\S) (\d+) (\w+) (\d)\t([^\0]+)")

# The attributes that decide which bytes git stores for a file.
_FOR_STORING = ("filter", "text", "eol", "crlf", "ident", "working-tree-encoding")
# How an attributes file spells what `git check-attr` answers in words.
_PREFIXES = {"set": "", "unset": "-", "unspecified": "!"}


class Index:
    """Git's index, as it was when first asked. Nothing here changes it."""

    def __init__(self, repository: Repository) -> None:
        self.repository = repository

    @property
    def location(self) -> str:
        # Git is not asked, since this is needed while tidying up, when Ctrl-C would stop it.
        named = self.repository.environment.get("GIT_INDEX_FILE")
        return named or os.path.join(self.repository.git_dir, "index")

    @cached_property
    def entries(self) -> dict[str, Recorded]:
        """Of a file in a merge conflict, this has our side, as the last commit does."""
        rows = sorted(self._rows, key=lambda row: row[3] == _OUR_STAGE)
        return {path: Recorded(mode, object_id) for _, mode, object_id, _, path in rows}

    def staged_entry(self, path: str) -> Recorded | None:
        """What a commit would record for a path, which is nothing after `git add -N`."""
        if self._status.get(path) == " A":
            return None
        return self.entries.get(path)

    def has_staged_changes(self, path: str) -> bool:
        return self._status.get(path, "  ")[0] != " "

    def has_unstaged_changes(self, path: str) -> bool:
        return self._status.get(path, "  ")[1] != " "

    def has_two_versions(self, path: str) -> bool:
        """Whether what is staged is neither committed nor on disk."""
        return self.has_staged_changes(path) and self.has_unstaged_changes(path)

    def is_committed(self, path: str) -> bool:
        """Whether the last commit has some version of a file that is still tracked."""
        return path in self.entries and "A" not in self._status.get(path, "")

    def is_as_committed(self, path: str) -> bool:
        return path in self.entries and path not in self._status

    def hides_changes(self, path: str) -> bool:
        """Whether the file is marked skip-worktree or assume-unchanged."""
        return path in self._marked

    def can_hold(self, path: str) -> bool:
        """Whether a path is in this work tree: not behind a link, nor in another repository."""
        if not is_inside(path) or ".git" in path.split("/"):
            return False
        root = self.repository.root
        folders = [os.path.join(root, each) for each in folders_above(path) if each]
        return not any(is_link(each) or os.path.lexists(f"{each}/.git") for each in folders)

    def ignored(self, paths: Iterable[str]) -> set[str]:
        """Those of the paths that git ignores. It never ignores a tracked file."""
        # The `./` keeps a leading colon from being read as pathspec magic.
        asked = [f"./{path}" for path in paths if path not in self.entries]
        if not asked:
            return set()
        command = ("--no-literal-pathspecs", "check-ignore", "--no-index", "--stdin", "-z")
        done = self.repository.attempt(*command, stdin=_nul_separated(asked))
        if done.returncode == 1:  # none of them is ignored
            return set()
        listing = self.repository.output_of("check-ignore", done)
        return {path.removeprefix("./") for path in listing.split("\0") if path}

    def attributes(self, paths: Sequence[str], names: Sequence[str]) -> dict[str, dict[str, str]]:
        """For each path, the named attributes: `set`, `unset`, `unspecified` or a value."""
        found: dict[str, dict[str, str]] = {path: {} for path in paths}
        command = ("check-attr", "--stdin", "-z", *names)
        listing = self.repository.run(*command, stdin=_nul_separated(paths))
        for path, name, value in re.findall(r"([^\0]*)\0([^\0]*)\0([^\0]*)\0", listing):
            found[path][name] = value
        return found

    def store(self, drafts: Mapping[str, str]) -> dict[str, str]:
        """Put drafts into git's objects, each as git would the file at another path.

        Returns each one's id. A line in the draft's own folder gives it that path's attributes.
        `git hash-object --path` would be shorter. But Git LFS takes a file's size from whatever is
        at that path now, and stores only the first kilobyte of the draft if that is small.
        """
        attributes = self.attributes(list(drafts.values()), _FOR_STORING)
        for draft, path in drafts.items():
            folder, name = posixpath.split(draft)
            settings = [
                _PREFIXES[value] + attribute if value in _PREFIXES else f"{attribute}={value}"
                for attribute, value in attributes[path].items()
            ]
            with open(os.path.join(self.repository.root, folder, ATTRIBUTES_FILE), "ab") as file:
                file.write(encode(f"/{name} {' '.join(settings)}\n"))

        paths = list(drafts)
        object_ids = []
        for start in range(0, len(paths), _PATHS_PER_COMMAND):
            batch = paths[start : start + _PATHS_PER_COMMAND]
            try:
                object_ids += self.repository.run(*_STORE, "--", *batch, filters=True).split()
            except UserError as error:
                raise UserError(f"{error}; nothing was changed") from None
        return dict(zip(drafts, object_ids, strict=True))

    def match_line_ends(self, location: str, path: str) -> None:
        """Give a draft of the text file at `path` the line ends that a checkout would.

        Under `core.safecrlf`, the user's next `git add` or `git commit -a` would refuse any others.
        """
        if self.repository.is_on("core.safecrlf") and is_inside(path):
            as_path = f"--path={path}"
            object_id = self.repository.run(*_STORE, as_path, "--", location).strip()
            text = self.repository.run("cat-file", "--filters", as_path, object_id)
            atomic.write_bytes(location, encode(text))

    def has_object(self, object_id: str) -> bool:
        return self.repository.ask("cat-file", "-e", object_id) is not None

    def mode_for(self, path: str, location: str) -> str:
        """The mode that `git add` would record if the regular file at `location` were at `path`."""
        if self.repository.is_on("core.filemode", default=True):
            return _EXECUTABLE if os.stat(location).st_mode & stat.S_IXUSR else _REGULAR
        entry = self.entries.get(path)
        return entry.mode if entry else _REGULAR

    def write_copy(self, location: str, staging: Staging) -> None:
        """Write a copy of the present index, with these changes."""
        if os.path.exists(self.location):
            # Git compares the index's time with its entries' to notice edits of the same second.
            shutil.copy2(self.location, location)
        # Mode 0 takes a path out. Its id is not used, but must be as long as the repository's are.
        removal = Recorded("0", self.repository.run("hash-object", "--stdin").strip())
        rows = [f"{' '.join(entry or removal)}\t{path}" for path, entry in staging.items()]
        done = self.repository.attempt(
            *("update-index", "-z", "--index-info"),
            stdin=_nul_separated(rows),
            environment={"GIT_INDEX_FILE": location},
        )
        if done.returncode:
            raise UserError(f"git cannot stage the result: {decode(done.stderr).strip()}")

    @cached_property
    def _rows(self) -> list[tuple[str, ...]]:
        return _INDEX_ROW.findall(self.repository.run("ls-files", "--stage", "-v", "-z"))

    @cached_property
    def _marked(self) -> set[str]:
        return {path for tag, *_, path in self._rows if tag == "S" or tag.islower()}

    @cached_property
    def _status(self) -> dict[str, str]:
        """The two letters of `git status --short` for each tracked file that has changed."""
        # Unlike `git diff`, this does not write to the index.
        command = ("--no-optional-locks", "status", "-z", "-uno", "--no-renames")
        listing = self.repository.run(*command, filters=True)
        return {row[3:]: row[:2] for row in listing.split("\0") if row}


def _nul_separated(lines: Iterable[str]) -> bytes:
    return b"".join(encode(line) + b"\0" for line in lines)
