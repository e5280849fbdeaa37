"""Running git. Paths are bytes to git, and survive here as surrogate escapes."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import IO, TYPE_CHECKING, NamedTuple

from picklegate.core.errors import UserError

if TYPE_CHECKING:
    import subprocess

    from picklegate.sources.git.network import Network

SYMLINK, SUBMODULE = "120000", "160000"
OLDEST_GIT = (2, 30)

_OPTIONS = (
    "--no-replace-objects",
    "--literal-pathspecs",
    # These keep git's own memory small while it streams a large blob.
    *("-c", "core.bigFileThreshold=1m"),
    *("-c", "core.packedGitWindowSize=8m"),
    *("-c", "core.packedGitLimit=32m"),
)
_PATHSPEC_MODES = ("GIT_GLOB_PATHSPECS", "GIT_NOGLOB_PATHSPECS", "GIT_ICASE_PATHSPECS")


class Recorded(NamedTuple):
    mode: str
    id: str


Listing = dict[str, Recorded]
Variables = Mapping[str, str | None]  # None unsets one


class Repository:
    def __init__(self, root: str, git_dir: str, common_dir: str) -> None:
        self.root, self.git_dir, self.common_dir = root, git_dir, common_dir
        self.environment = {
            key: value for key, value in os.environ.items() if key not in _PATHSPEC_MODES
        }
        # A partial clone fetches by itself. Older gits lack the first way to stop that.
        self.environment |= {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}
        self.environment["GIT_TERMINAL_PROMPT"] = "0"
        self._network: Network | None = None
        # Git runs at the root, where a relative value of these would mean something else.
        for key in ("GIT_INDEX_FILE", "GIT_DIR", "GIT_WORK_TREE"):
            if self.environment.get(key):
                self.environment[key] = os.path.abspath(self.environment[key])

    @staticmethod
    def find() -> Repository | None:
        if not _may_be_in_repository():
            return None
        import subprocess

        command = ["git", "rev-parse", "--show-toplevel", "--git-dir", "--git-common-dir"]
        try:
            done = subprocess.run(command, capture_output=True, env=os.environ | {"LC_ALL": "C"})
        except FileNotFoundError:
            return None
        if b"not a git repository" in done.stderr.lower():
            return None
        if done.returncode:
            # All of it, since git says what to do on the lines after the cause.
            lines = filter(None, map(str.strip, done.stderr.decode(errors="replace").splitlines()))
            raise UserError(f"git cannot open this repository: {' '.join(lines)}")
        *root, git_dir, common_dir = os.fsdecode(done.stdout).removesuffix("\n").split("\n")
        return Repository(*map(os.path.abspath, ("\n".join(root), git_dir, common_dir)))

    def go_online(self, token: str | None) -> Network:
        """From now on, listing a commit fetches the trees that a partial clone lacks."""
        if self._network is None:
            from picklegate.sources.git.network import Network

            self._require_recent_git()
            self._network = Network(self, token)
        return self._network

    def start(
        self, *arguments: str, environment: Variables | None = None, log: IO[bytes] | None = None
    ) -> subprocess.Popen[bytes]:
        import subprocess

        return subprocess.Popen(
            ["git", *_OPTIONS, *arguments],
            cwd=self.root,
            env=self._environment_with(environment),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL if log else subprocess.PIPE,
            stderr=log or subprocess.DEVNULL,
        )

    def attempt(
        self,
        *arguments: str,
        stdin: bytes = b"",
        environment: Variables | None = None,
        timeout: float | None = None,
    ) -> subprocess.CompletedProcess[bytes]:
        import subprocess

        command = ["git", *_OPTIONS, *arguments]
        try:
            return subprocess.run(
                command,
                cwd=self.root,
                env=self._environment_with(environment),
                input=stdin,
                capture_output=True,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            return subprocess.CompletedProcess(command, 1, b"", b"it timed out")

    def run(self, *arguments: str, stdin: bytes = b"") -> str:
        return self.output_of(arguments[0], self.attempt(*arguments, stdin=stdin))

    def output_of(self, command: str, done: subprocess.CompletedProcess[bytes]) -> str:
        if not done.returncode:
            return os.fsdecode(done.stdout)
        self._require_recent_git()
        message = f"git {command} failed: {_last_words(done.stderr)}"
        if self._network:
            message = self._network.redact(message)
        elif command != "config" and self.promisor:
            message += "; in a partial clone, run with `--fetch`"
        raise UserError(message)

    def ask(self, *arguments: str) -> str | None:
        """A one-line answer, or None where git has none."""
        done = self.attempt(*arguments)
        return None if done.returncode else os.fsdecode(done.stdout).strip()

    def commit(self, ref: str) -> str | None:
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
        """The one that git-lfs would choose."""
        config = self.config
        branch = self.ask("symbolic-ref", "-q", "--short", "HEAD")
        remotes = [key[7:-4] for key in config if re.fullmatch(r"remote\..+\.url", key)]
        chosen = config.get(f"branch.{branch}.remote") or config.get("remote.lfsdefault")
        return chosen if chosen in remotes else remotes[0] if len(remotes) == 1 else "origin"

    @cached_property
    def promisor(self) -> str | None:
        """The remote that has what a partial clone lacks."""
        config = self.config
        remotes = (
            key[7:-9] for key in config if key.endswith(".promisor") and config[key] == "true"
        )
        return config.get("extensions.partialclone") or next(remotes, None)

    def index(self, paths: Sequence[str] = ()) -> Listing:
        listing = self.run("ls-files", "--stage", "-z", "--", *paths)
        return _parse(r"(\d+) (\w+) \d\t([^\0]+)", listing)

    def tree(self, commit: str, paths: Sequence[str] = ()) -> Listing:
        listing = self._read_trees("ls-tree", "-r", "-z", "--full-tree", commit, "--", *paths)
        return _parse(r"(\d+) \w+ (\w+)\t([^\0]+)", listing)

    def changes(self, *commits: str) -> Listing:
        """What differs between two commits, or is staged. A deletion has a mode of zeros."""
        command = ("diff-tree", "-r", *commits) if commits else ("diff", "--cached")
        listing = self._read_trees(*command, "--raw", "-z", "--no-abbrev", "--no-renames")
        if not commits and re.search(r"(^|\0):[ \w]+ U\0", listing):
            raise UserError("the index has merge conflicts; resolve them and `git add` the files")
        return _parse(r":\d+ (\d+) \w+ (\w+) \w+\0([^\0]+)", listing)

    def is_staged(self, path: str) -> bool:
        return bool(self.run("diff", "--cached", "--raw", "--", path))

    def untracked(self, *options: str) -> list[str]:
        listing = self.run("ls-files", "--others", "--exclude-standard", "-z", *options)
        return [path for path in listing.split("\0") if path and not path.endswith("/")]

    def _read_trees(self, *arguments: str) -> str:
        return self.output_of(arguments[0], (self._network or self).attempt(*arguments))

    def _environment_with(self, changes: Variables | None) -> dict[str, str]:
        merged = {**self.environment, **(changes or {})}
        return {key: value for key, value in merged.items() if value is not None}

    def _require_recent_git(self) -> None:
        """It costs a process, so it is asked only after a failure and before fetching."""
        version = re.search(r"(\d+)\.(\d+)", self.ask("version") or "")
        if version and (int(version[1]), int(version[2])) < OLDEST_GIT:
            oldest = ".".join(map(str, OLDEST_GIT))
            raise UserError(f"git {version[0]} is too old; install git {oldest} or later")


def _may_be_in_repository() -> bool:
    """Outside one, not starting git saves a tenth of a small run."""
    folder, below = os.getcwd(), None
    while folder != below:
        if os.path.lexists(os.path.join(folder, ".git")):
            return True
        folder, below = os.path.dirname(folder), folder
    return "GIT_DIR" in os.environ


def parse_config(listing: str) -> dict[str, str]:
    pairs = (setting.partition("\n") for setting in listing.split("\0"))
    return {key: value for key, _, value in pairs}


def _parse(record: str, listing: str) -> Listing:
    return {path: Recorded(mode, id_) for mode, id_, path in re.findall(record, listing)}


def _last_words(stderr: bytes) -> str:
    lines = stderr.decode(errors="replace").strip().splitlines() or ["no reason given"]
    return next((line for line in lines if line.startswith("fatal:")), lines[-1])
