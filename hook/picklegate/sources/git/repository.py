"""Find the repository, and ask it what it records.

Promise: listings are those of the index that git itself would commit, which during `commit -a` or
a partial commit is a temporary one. If git fails, or that index is missing, the run ends with an
error. It never goes on with an empty listing.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from picklegate.core.errors import UserError
from picklegate.sources.git.process import Git

if TYPE_CHECKING:
    from subprocess import CompletedProcess

    from picklegate.sources.git.network import Network

OLDEST_GIT = (2, 30)

# Git's modes for what is no regular file.
SYMLINK = "120000"
SUBMODULE = "160000"
DELETED = "000000"

# One record in the output of each command. The groups are the mode, the object's id and the path.
_LS_FILES_RECORD = r"(\d+) (\w+) \d\t([^\0]+)"
_LS_TREE_RECORD = r"(\d+) \w+ (\w+)\t([^\0]+)"
_RAW_DIFF_RECORD = r":\d+ (\d+) \w+ (\w+) \w+\0([^\0]+)"
_UNMERGED_RECORD = r"(^|\0):[ \w]+ U\0"
_RAW_DIFF = ("--raw", "-z", "--no-abbrev", "--no-renames")


class Recorded(NamedTuple):
    """What git records for one path."""

    mode: str
    id: str


Listing = dict[str, Recorded]


class Repository(Git):
    """A work tree. In a linked one, `git_dir` is its own and `common_dir` is shared."""

    def __init__(self, root: str, git_dir: str, common_dir: str) -> None:
        self.git_dir = git_dir
        self.common_dir = common_dir
        self._named_index = _named_index(root)
        # Git runs at the root, where a relative value of these would mean something else.
        resolved = {"GIT_DIR": git_dir, "GIT_WORK_TREE": root, "GIT_INDEX_FILE": self._named_index}
        super().__init__(root, {name: resolved[name] for name in resolved if name in os.environ})
        self._network: Network | None = None

    @staticmethod
    def find() -> Repository | None:
        """The repository around the current folder, if there is one and git is installed."""
        lines = _locate()
        if lines is None:
            return None
        *root_lines, git_dir, common_dir = lines  # a folder's name can have line ends in it
        locations = ("\n".join(root_lines), git_dir, common_dir)
        repository = Repository(*map(os.path.abspath, locations))
        repository._require_named_index()
        return repository

    def go_online(self, token: str | None) -> Network:
        """Allow the network. From now on, listing a commit fetches the trees that it lacks."""
        if self._network is None:
            from picklegate.sources.git.network import Network

            self._require_recent_git()
            self._network = Network(self, self.remote, token)
        return self._network

    def run(self, *arguments: str, stdin: bytes = b"") -> str:
        """The output of a command that must succeed."""
        return self.output_of(arguments[0], self.attempt(*arguments, stdin=stdin))

    def output_of(self, command: str, done: CompletedProcess[bytes]) -> str:
        """The output of a finished command. Raises UserError with git's reason if it failed."""
        if not done.returncode:
            return os.fsdecode(done.stdout)
        self._require_recent_git()
        message = f"git {command} failed: {_reason_in(done.stderr)}"
        if self._network:
            message = self._network.redact(message)
        elif command != "config" and self.promisor:
            message += "; in a partial clone, run with `--fetch`"
        raise UserError(message)

    def commit(self, ref: str) -> str | None:
        """The id of the commit that `ref` names, if it is here."""
        if ref.startswith("-"):
            return None
        return self.ask("rev-parse", "-q", "--verify", ref + "^{commit}")

    def require_commit(self, ref: str) -> str:
        commit = self.commit(ref)
        if commit is None:
            raise UserError(f"`{ref}` is not a commit here; check its spelling, or fetch it first")
        return commit

    @cached_property
    def config(self) -> dict[str, str]:
        return parse_config(self.run("config", "--list", "-z"))

    @cached_property
    def remote(self) -> str:
        """The name of the remote that git-lfs would choose, which need not exist."""
        remotes = self._remotes_with("url")
        branch = self.ask("symbolic-ref", "-q", "--short", "HEAD")
        chosen = self.config.get(f"branch.{branch}.remote") or self.config.get("remote.lfsdefault")
        if chosen in remotes:
            return chosen
        if len(remotes) == 1:
            return next(iter(remotes))
        return "origin"

    @property
    def has_remote(self) -> bool:
        return f"remote.{self.remote}.url" in self.config

    @cached_property
    def promisor(self) -> str | None:
        """In a partial clone, the remote that has what the clone lacks."""
        promisors = (
            name for name, flag in self._remotes_with("promisor").items() if flag == "true"
        )
        return self.config.get("extensions.partialclone") or next(promisors, None)

    def index(self, paths: Sequence[str] = ()) -> Listing:
        """What the index has at or below these paths, or with none, all of it."""
        return _parse(_LS_FILES_RECORD, self.run("ls-files", "--stage", "-z", "--", *paths))

    def tree(self, commit: str, paths: Sequence[str] = ()) -> Listing:
        """The same for a commit."""
        output = self._read_trees("ls-tree", "-r", "-z", "--full-tree", commit, "--", *paths)
        return _parse(_LS_TREE_RECORD, output)

    def changes_between(self, old: str, new: str) -> Listing:
        """What `new` records wherever it differs from `old`. A deletion has the mode DELETED."""
        return _parse(_RAW_DIFF_RECORD, self._read_trees("diff-tree", "-r", old, new, *_RAW_DIFF))

    def staged_changes(self) -> Listing:
        """The same for the index against HEAD."""
        output = self._read_trees("diff", "--cached", *_RAW_DIFF)
        if re.search(_UNMERGED_RECORD, output):
            raise UserError("the index has merge conflicts; resolve them and `git add` the files")
        return _parse(_RAW_DIFF_RECORD, output)

    def is_staged(self, path: str) -> bool:
        return bool(self.run("diff", "--cached", "--raw", "--", path))

    def untracked(self, *options: str) -> list[str]:
        """The files that git neither tracks nor ignores, or with `--ignored` those it ignores."""
        output = self.run("ls-files", "--others", "--exclude-standard", "-z", *options)
        # A path that ends in `/` is another repository.
        return [path for path in output.split("\0") if path and not path.endswith("/")]

    def _remotes_with(self, setting: str) -> dict[str, str]:
        """The value of `remote.NAME.SETTING` for each NAME that has one."""
        values = {}
        for key, value in self.config.items():
            if key.startswith("remote.") and key.endswith(f".{setting}") and key.count(".") > 1:
                values[key.removeprefix("remote.").removesuffix(f".{setting}")] = value
        return values

    def _read_trees(self, *arguments: str) -> str:
        """Run a command that reads trees, which in a partial clone may take the network."""
        runner = self._network or self
        return self.output_of(arguments[0], runner.attempt(*arguments))

    def _require_named_index(self) -> None:
        """Git takes a missing index for an empty one, in which nothing would be checked."""
        is_missing = self._named_index is not None and not os.path.isfile(self._named_index)
        if is_missing and self.commit("HEAD"):
            raise UserError(
                f"GIT_INDEX_FILE names the index {self._named_index}, which is not there;"
                " correct or unset that variable"
            )

    def _require_recent_git(self) -> None:
        """Asking costs a process, so it is done only after a failure and before fetching."""
        version = re.search(r"(\d+)\.(\d+)", self.ask("version") or "")
        if version and (int(version[1]), int(version[2])) < OLDEST_GIT:
            oldest = ".".join(map(str, OLDEST_GIT))
            raise UserError(f"git {version[0]} is too old; install git {oldest} or later")


def is_null_id(ref: str) -> bool:
    """Whether this is the id of all zeros, which for git and GitHub means no commit."""
    return re.fullmatch("0{40,}", ref) is not None


def parse_config(output: str) -> dict[str, str]:
    """The settings that `git config --list -z` prints. The last value of a key wins."""
    settings = {}
    for setting in output.split("\0"):
        key, _, value = setting.partition("\n")
        settings[key] = value
    return settings


def _locate() -> list[str] | None:
    """The lines in which git names the root, the git directory and the common directory."""
    if not _may_be_in_repository():
        return None
    import subprocess

    locations = ("--show-toplevel", "--git-dir", "--git-common-dir")
    in_english = os.environ | {"LC_ALL": "C"}
    try:
        done = subprocess.run(["git", "rev-parse", *locations], capture_output=True, env=in_english)
    except FileNotFoundError:
        return None
    if b"not a git repository" in done.stderr.lower():
        return None
    if done.returncode:
        # All of it, since git says what to do on the lines after the cause.
        reason = " ".join(done.stderr.decode(errors="replace").split())
        raise UserError(f"git cannot open this repository: {reason}")
    return os.fsdecode(done.stdout).removesuffix("\n").split("\n")


def _named_index(root: str) -> str | None:
    """The location of the index that `GIT_INDEX_FILE` names, if it is set.

    Git counts a relative name from the root, wherever in the work tree it is started. That matters
    under prek, which runs a nested project's hooks in that project's folder.
    """
    name = os.environ.get("GIT_INDEX_FILE")
    if name is None:
        return None
    is_in_work_tree = os.path.join(os.getcwd(), "").startswith(os.path.join(root, ""))
    if is_in_work_tree:
        return os.path.join(root, name)
    return os.path.abspath(name)


def _may_be_in_repository() -> bool:
    """Outside a repository, not starting git saves a tenth of a small run."""
    folder = os.getcwd()
    while not os.path.lexists(os.path.join(folder, ".git")):
        parent = os.path.dirname(folder)
        if parent == folder:
            return "GIT_DIR" in os.environ
        folder = parent
    return True


def _parse(record: str, output: str) -> Listing:
    return {path: Recorded(mode, object_id) for mode, object_id, path in re.findall(record, output)}


def _reason_in(stderr: bytes) -> str:
    """The line of git's error output that gives the cause."""
    lines = stderr.decode(errors="replace").strip().splitlines()
    if not lines:
        return "no reason given"
    fatal = (line for line in lines if line.startswith("fatal:"))
    return next(fatal, lines[-1])
