"""Start git, find the repository, and read what it records.

Promises:

- Git runs nothing that a repository holds or configures, since a download can bring a `.git` of
  its own. `Git.start` is the only place that starts it, and a caller has to ask for filters.
- Git takes paths literally, ignores `git replace`, never prompts, and stays off the network until
  `Repository.go_online`.
- The index is the one that git itself would commit, which during `commit -a` or a partial commit
  is a temporary one. If git fails, or that index is missing, the run ends with an error. It never
  goes on with an empty listing.
- A blob's bytes are those with the given id, read in bounded memory.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import IO, TYPE_CHECKING, NamedTuple

from picklegate.core.blobs import CHUNK, Blob, BytesBlob, FileBlob
from picklegate.core.errors import ContentMissing, Unreadable, UserError
from picklegate.sources import disk

if TYPE_CHECKING:
    from picklegate.sources.network import Network

OLDEST_GIT = (2, 30)

# Git's modes for what is no regular file.
SYMLINK = "120000"
SUBMODULE = "160000"
DELETED = "000000"

Variables = Mapping[str, str | None]  # changes to the environment, where None unsets a variable

_OPTIONS = (
    *("--no-pager", "--no-replace-objects", "--literal-pathspecs"),
    *("-c", "core.fsmonitor="),
    # These keep git's own memory small while it streams a large blob.
    *("-c", "core.bigFileThreshold=1m"),
    *("-c", "core.packedGitWindowSize=8m"),
    *("-c", "core.packedGitLimit=32m"),
)
_VARIABLES: Variables = {
    "GIT_CONFIG": None,  # it would have `git config` list other settings than those in force
    # These conflict with `--literal-pathspecs`.
    "GIT_GLOB_PATHSPECS": None,
    "GIT_NOGLOB_PATHSPECS": None,
    "GIT_ICASE_PATHSPECS": None,
    # A partial clone fetches by itself. Older gits lack the first way to stop that, and are
    # allowed only a protocol that no URL, and no alias for a remote helper, can be named after.
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "_",
    "GIT_TERMINAL_PROMPT": "0",
}
# The endings of the settings that make git run a program, by their section.
_PROGRAM_SETTINGS = {
    "filter": (".clean", ".smudge", ".process", ".required"),
    "diff": (".textconv", ".command", ".external"),
    "hook": (".event",),
}

_RAW_DIFF = ("--raw", "-z", "--no-abbrev", "--no-renames")
_LIST_STAGED = ("diff", "--cached", *_RAW_DIFF)
LIST_INDEX = ("ls-files", "--stage", "-z")

_LARGEST_IN_MEMORY = 4 * CHUNK
_SHA1_ID_LENGTH = 40
_BROKEN_OBJECT = "git cannot read its object; run `git fsck`"


class Recorded(NamedTuple):
    """What git records for one path."""

    mode: str
    id: str


Listing = dict[str, Recorded]


def decode(output: bytes) -> str:
    """Git's bytes as text. `os.fsdecode` would raise on Windows for those that are not UTF-8."""
    return output.decode(sys.getfilesystemencoding(), "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode(sys.getfilesystemencoding(), "surrogateescape")


def is_null_id(ref: str) -> bool:
    """Whether this is the id of all zeros, which for git and GitHub means no commit."""
    return re.fullmatch("0{40,}", ref) is not None


class Git:
    """Runs git commands in the folder `root`, which need not be in a repository."""

    def __init__(self, root: str, variables: Variables | None = None) -> None:
        self.root = root
        self.environment = _changed(os.environ, {**_VARIABLES, **(variables or {})})
        self._started_early: dict[tuple[str, ...], subprocess.Popen[bytes]] = {}  # by arguments

    def start(
        self,
        *arguments: str,
        environment: Variables | None = None,
        filters: bool = False,
        stdout: int = subprocess.PIPE,
        stderr: int | IO[bytes] = subprocess.PIPE,
    ) -> subprocess.Popen[bytes]:
        """Start a command. Only with `filters` does it run the user's filters and hooks."""
        program = _find_program()
        if program is None:
            raise UserError("git is not installed, or is not on the PATH")
        without_programs = [] if filters else self._without_programs
        return subprocess.Popen(
            [program, *_OPTIONS, *without_programs, *arguments],
            cwd=self.root,
            env=_changed(self.environment, environment or {}),
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
        )

    def attempt(
        self,
        *arguments: str,
        stdin: bytes = b"",
        environment: Variables | None = None,
        filters: bool = False,
        timeout: float | None = None,
    ) -> subprocess.CompletedProcess[bytes]:
        """Run a command, and leave it to the caller whether a failure matters."""
        process = self._started_early.pop(arguments, None)
        if process is None:
            process = self.start(*arguments, environment=environment, filters=filters)
        with process:
            try:
                output, errors = process.communicate(stdin, timeout)
            except subprocess.TimeoutExpired:
                return subprocess.CompletedProcess(arguments, 1, b"", b"it timed out")
            finally:
                process.kill()  # if it still runs
        return subprocess.CompletedProcess(arguments, process.returncode, output, errors)

    def ask(self, *arguments: str, filters: bool = False) -> str | None:
        """A command's one-line answer, or None where git has none."""
        done = self.attempt(*arguments, filters=filters)
        return None if done.returncode else decode(done.stdout).strip()

    def run(self, *arguments: str, stdin: bytes = b"", filters: bool = False) -> str:
        """The output of a command that must succeed."""
        command = next(word for word in arguments if word[0] != "-" and "=" not in word)
        return self.output_of(command, self.attempt(*arguments, stdin=stdin, filters=filters))

    def output_of(self, command: str, done: subprocess.CompletedProcess[bytes]) -> str:
        """The output of a finished command. Raises UserError with git's reason if it failed."""
        if not done.returncode:
            return decode(done.stdout)
        self._require_recent_git()
        lines = done.stderr.decode(errors="replace").strip().splitlines() or ["no reason given"]
        reason = next((line for line in lines if line.startswith("fatal:")), lines[-1])
        raise UserError(f"git {command} failed: {reason}")

    def _require_recent_git(self) -> None:
        """Asking costs a process, so it is done only after a failure and before fetching."""
        version = re.search(r"(\d+)\.(\d+)", self.ask("version", filters=True) or "")
        if version and (int(version[1]), int(version[2])) < OLDEST_GIT:
            oldest = ".".join(map(str, OLDEST_GIT))
            raise UserError(f"git {version[0]} is too old; install git {oldest} or later")

    # Settings. A key's section and last name are in lower case, and its last value wins.

    @cached_property
    def config(self) -> dict[str, str]:
        return parse_config(setting for _, setting in self._settings)

    def is_on(self, key: str, *, default: bool = False) -> bool:
        if key not in self.config:
            return default
        return self.config[key].lower() not in ("", "false", "no", "off", "0")

    def path_setting(self, key: str) -> str | None:
        """A setting that names a file, with `~` expanded as git does it."""
        if key.lower() not in self.config:
            return None
        return self.run("config", "--null", "--type=path", "--get", key).removesuffix("\0")

    @cached_property
    def _settings(self) -> list[tuple[str, str]]:
        """The file and the text of each setting. Listing them runs no program."""
        if _find_program() is None:
            return []
        output = self.run("config", "--list", "-z", "--show-origin", filters=True)
        fields = output.split("\0")[:-1]
        return list(zip(fields[0::2], fields[1::2], strict=True))

    @cached_property
    def _without_programs(self) -> list[str]:
        """Options that switch off hooks, and blank each setting that names a program.

        The user's own filters go too: git-lfs is one, and runs what the repository configures.
        """
        options = ["-c", f"core.hooksPath={os.devnull}"]
        for key in self.config:
            section = key.partition(".")[0]
            if not key.endswith(_PROGRAM_SETTINGS.get(section, ())):
                continue
            if "=" in key or os.fsencode(key) != encode(key):
                raise UserError(
                    f"git's setting {key!a} names a program, and `git -c` cannot switch it off;"
                    " remove it from the configuration"
                )
            options += ["-c", f"{key}="]
        return options


def parse_config(settings: Iterable[str]) -> dict[str, str]:
    """Settings as `git config -z` prints them. A key without a value is true."""
    config = {}
    for setting in settings:
        key, has_value, value = setting.partition("\n")
        config[key] = value if has_value else "true"
    return config


def _find_program() -> str | None:
    """Git's location. The system's own search could pick a `git` in the current folder."""
    name = "git.exe" if os.name == "nt" else "git"
    for folder in os.get_exec_path():
        program = os.path.join(folder, name)
        if os.path.isabs(program) and os.path.isfile(program) and os.access(program, os.X_OK):
            return program
    return None


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(OSError), process:
        pass  # leaving the block closes its pipes and waits for it


def _changed(environment: Mapping[str, str], changes: Variables) -> dict[str, str]:
    merged = {**environment, **changes}
    return {name: value for name, value in merged.items() if value is not None}


class Repository(Git):
    """A work tree. In a linked one, `git_dir` is its own and `common_dir` is shared.

    Close it after use, which ends the process that reads its objects.
    """

    def __init__(self, root: str, git_dir: str, common_dir: str) -> None:
        self.git_dir = git_dir
        self.common_dir = common_dir
        self.objects = Objects(self)
        self._network: Network | None = None
        # Git counts a relative index from the root, wherever in the work tree it is started. That
        # matters under prek, which runs a nested project's hooks in that project's folder.
        is_in_work_tree = disk.is_inside(disk.relative_path(os.getcwd(), root))
        start = root if is_in_work_tree else os.getcwd()
        index = os.path.join(start, os.environ.get("GIT_INDEX_FILE", ""))
        # Git runs at the root, where a relative value of these would mean something else.
        resolved = {"GIT_DIR": git_dir, "GIT_WORK_TREE": root, "GIT_INDEX_FILE": index}
        super().__init__(root, {name: resolved[name] for name in resolved if name in os.environ})

    @staticmethod
    def find() -> "Repository | None":
        """The repository around the current folder, if there is one and git is installed."""
        here = os.path.realpath(os.getcwd())
        folders = disk.with_parents(here)
        root = next((each for each in folders if os.path.lexists(os.path.join(each, ".git"))), None)
        if _find_program() is None or (root is None and "GIT_DIR" not in os.environ):
            return None
        repository = Repository._if_ordinary(here, root) or Repository._as_git_finds_it(here)
        if repository is None:
            return None
        # Git takes a missing index for an empty one, in which nothing would be checked.
        index = repository.environment.get("GIT_INDEX_FILE")
        if index and not os.path.isfile(index) and repository.ask("rev-parse", "--verify", "HEAD"):
            raise UserError(
                f"GIT_INDEX_FILE names the index {index}, which is not there;"
                " correct or unset that variable"
            )
        return repository

    @staticmethod
    def _if_ordinary(here: str, root: str | None) -> "Repository | None":
        """The repository, if it is simply `root` with its `.git` folder.

        Git's settings are needed anyway, and where they come from shows that. It saves a process.
        """
        if root is None or "GIT_WORK_TREE" in os.environ or "GIT_CEILING_DIRECTORIES" in os.environ:
            return None
        git = Git(here, {"GIT_CEILING_DIRECTORIES": os.path.dirname(root)})
        reads_git_folder = any(origin == "file:.git/config" for origin, _ in git._settings)
        if not reads_git_folder or "core.worktree" in git.config or git.is_on("core.bare"):
            return None
        git_dir = os.path.join(root, ".git")
        repository = Repository(root, git_dir, git_dir)
        repository._settings = git._settings
        return repository

    @staticmethod
    def _as_git_finds_it(here: str) -> "Repository | None":
        question = ("rev-parse", "--show-toplevel", "--git-dir", "--git-common-dir")
        done = Git(here, {"LC_ALL": "C"}).attempt(*question, filters=True)  # it reads no file
        if b"not a git repository" in done.stderr.lower():
            return None
        if done.returncode:
            # All of it, since git says what to do on the lines after the cause.
            reason = " ".join(done.stderr.decode(errors="replace").split())
            raise UserError(f"git cannot open this repository: {reason}")
        # A folder's name can have line ends in it.
        locations = decode(done.stdout).removesuffix("\n").rsplit("\n", 2)
        return Repository(*map(os.path.abspath, locations))

    def start_reading_index(self) -> None:
        """Start the processes that checking a commit will wait for, so that they run together."""
        for arguments in (LIST_INDEX, _LIST_STAGED):
            self._started_early[arguments] = self.start(*arguments)
        self.objects.start()

    def close(self) -> None:
        self.objects.close()
        while self._started_early:
            _stop(self._started_early.popitem()[1])

    # Remotes

    def go_online(self, token: str | None) -> "Network":
        """Allow the network. From now on, listing a commit fetches the trees that it lacks."""
        if self._network is None:
            from picklegate.sources.network import Network

            self._require_recent_git()
            self._network = Network(self.attempt, self.remote, token)
        return self._network

    @cached_property
    def remote(self) -> str:
        """The name of the remote that git-lfs would choose, which need not exist."""
        keys = (key for key in self.config if re.fullmatch(r"remote\..+\.url", key))
        remotes = [key.removeprefix("remote.").removesuffix(".url") for key in keys]
        branch = self.ask("symbolic-ref", "-q", "--short", "HEAD")
        chosen = self.config.get(f"branch.{branch}.remote") or self.config.get("remote.lfsdefault")
        if chosen in remotes:
            return chosen
        return remotes[0] if len(remotes) == 1 else "origin"

    @property
    def has_remote(self) -> bool:
        return f"remote.{self.remote}.url" in self.config

    @cached_property
    def promisor(self) -> str | None:
        """In a partial clone, the remote that has what the clone lacks."""
        for key in self.config:
            if key.startswith("remote.") and key.endswith(".promisor") and self.is_on(key):
                return key.removeprefix("remote.").removesuffix(".promisor")
        return self.config.get("extensions.partialclone")

    # Commits, and the paths in them

    def commit(self, ref: str) -> str | None:
        """The id of the commit that `ref` names, if it is here."""
        return self.objects.id_of(ref + "^{commit}")

    def require_commit(self, ref: str) -> str:
        commit = self.commit(ref)
        if commit is None:
            raise UserError(f"`{ref}` is not a commit here; check its spelling, or fetch it first")
        return commit

    def read_trees(self, command: str, *arguments: str) -> str:
        """Run a command that reads trees, which in a partial clone may take the network."""
        done = (self._network or self).attempt(command, *arguments)
        try:
            return self.output_of(command, done)
        except UserError as error:
            if self._network:
                raise UserError(self._network.redact(str(error))) from None
            if self.promisor:
                raise UserError(f"{error}; in a partial clone, run with `--fetch`") from None
            raise

    def changes_between(self, old: str, new: str) -> Listing:
        """What `new` records wherever it differs from `old`. A deletion has the mode DELETED."""
        return _parse_changes(self.read_trees("diff-tree", "-r", old, new, *_RAW_DIFF))

    def staged_changes(self) -> Listing:
        """The same for the index against HEAD."""
        return _parse_changes(self.read_trees(*_LIST_STAGED))

    def is_staged(self, path: str) -> bool:
        return bool(self.run("diff", "--cached", "--raw", "--", path))

    def untracked(self, *options: str) -> list[str]:
        """The files that git neither tracks nor ignores, or with `--ignored` those it ignores."""
        output = self.run("ls-files", "--others", "--exclude-standard", "-z", *options)
        # A path that ends in `/` is another repository.
        return [path for path in output.split("\0") if path and not path.endswith("/")]


def _parse_changes(raw_diff: str) -> Listing:
    """Each change is `:OLD_MODE MODE OLD_ID ID STATUS` and its path, and each part ends in NUL."""
    fields = raw_diff.split("\0")[:-1]
    changes = {}
    for change, path in zip(fields[0::2], fields[1::2], strict=True):
        _, mode, _, object_id, status = change.split()
        if status == "U":
            raise UserError("the index has merge conflicts; resolve them and `git add` the files")
        changes[path] = Recorded(mode, object_id)
    return changes


class Objects:
    """A repository's objects, read through one `git cat-file`. Not for several threads at once."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._process: subprocess.Popen[bytes] | None = None

    def id_of(self, name: str) -> str | None:
        """The id of a small object that is named as for `git rev-parse`, if it is here."""
        if "\n" not in name:
            with suppress(Unreadable):
                object_id, size = self._request(name)
                self._receive(size).close()
                return object_id
        return None

    def open(self, object_id: str, path: str) -> Blob:
        """A blob. `path` is where the work tree may have a copy of it."""
        if self._is_absent(object_id):
            fetch = ("git", "cat-file", "-e", object_id)
            raise ContentMissing("this partial clone does not have its content", fetch)
        _, size = self._request(object_id)
        if size > _LARGEST_IN_MEMORY:
            self.close()  # the only way to decline the content
            if copy := self._proven_copy(object_id, path, size):
                return copy
            self._request(object_id)
        return self._receive(size)

    def fetch_absent(self, object_ids: Iterable[str], network: "Network") -> None:
        """In a partial clone, get blobs in one request, as git itself would."""
        if absent := "\n".join(filter(self._is_absent, object_ids)):
            arguments = ("--filter=blob:none", "--stdin", "--", str(self._repository.promisor))
            options = ("-c", "fetch.negotiationAlgorithm=noop")
            network.fetch(*arguments, stdin=absent.encode(), options=options)
            del self._present  # it is listed anew when it is next needed

    def start(self) -> None:
        if self._process is None:
            self._process = self._repository.start("cat-file", "--batch", stderr=subprocess.DEVNULL)

    def close(self) -> None:
        if self._process:
            _stop(self._process)
            self._process = None

    def _is_absent(self, object_id: str) -> bool:
        """Whether a partial clone lacks an object. Git would die of being asked for that one."""
        return self._repository.promisor is not None and object_id not in self._present

    @cached_property
    def _present(self) -> set[str]:
        listing = self._repository.run(
            "cat-file", "--batch-all-objects", "--unordered", "--batch-check=%(objectname)"
        )
        return set(listing.split())

    def _request(self, name: str) -> tuple[str, int]:
        """An object's id and size. Its content and a line end then wait in the pipe."""
        self.start()
        assert self._process and self._process.stdin and self._process.stdout
        with suppress(OSError):  # if git has ended, the missing header tells
            self._process.stdin.write(encode(name) + b"\n")
            self._process.stdin.flush()

        header = self._process.stdout.readline().split()  # id, type and size, or name and `missing`
        if not header:
            self.close()
        if not header or not header[-1].isdigit():
            raise Unreadable(_BROKEN_OBJECT)
        return header[0].decode(), int(header[-1])

    def _receive(self, size: int) -> Blob:
        assert self._process and self._process.stdout
        pipe = self._process.stdout
        try:
            blob = _copy_of(pipe, size)
            if pipe.read(1) != b"\n":
                blob.close()
                raise Unreadable(_BROKEN_OBJECT)
        except BaseException:
            self.close()  # the rest of the object is still in the pipe
            raise
        return blob

    def _proven_copy(self, object_id: str, path: str, size: int) -> Blob | None:
        """The work tree's file, if it has the blob's hash. That git sees no change is no proof."""
        try:
            file = disk.open_regular(os.path.join(self._repository.root, path))
        except (OSError, Unreadable):
            return None
        algorithm = "sha1" if len(object_id) == _SHA1_ID_LENGTH else "sha256"
        as_git_hashes_it = chain([b"blob %d\0" % size], file.chunks())
        if file.size() == size and disk.hash_of(as_git_hashes_it, algorithm) == object_id:
            return file
        file.close()
        return None


def _copy_of(pipe: IO[bytes], size: int) -> Blob:
    """The next bytes of a pipe, in memory or in a temporary file, since readers need to seek."""
    if size <= _LARGEST_IN_MEMORY:
        return BytesBlob(pipe.read(size))
    import tempfile

    with tempfile.TemporaryFile() as file:
        for done in range(0, size, CHUNK):
            file.write(pipe.read(min(CHUNK, size - done)))
        file.seek(0)
        return FileBlob(os.dup(file.fileno()), size)
