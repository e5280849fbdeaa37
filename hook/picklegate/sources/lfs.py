"""Read Git LFS objects from their server. Nothing here runs unless the user asks to fetch.

Plain HTTP comes first, because it can read ranges. Whatever it does not get is left to git-lfs,
which knows every proxy, certificate and credential, and downloads whole objects into the
repository's store.

Promises:

- Every pointer gets a result. Either its content is read, or opening it raises FetchFailed with
  the cause, from which credentials have been removed.
- The change under review cannot choose the server. It controls `.lfsconfig`, so only an earlier
  commit's copy of that file is ever read, also by git-lfs.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

from picklegate.core.blobs import Blob, BytesBlob
from picklegate.core.errors import ContentMissing, FetchFailed
from picklegate.results import Access
from picklegate.sources.git import Repository, Variables, decode, encode, parse_config
from picklegate.sources.lfs_api import AT_ONCE, DEFAULT_ENDING, Client, Session, http_setting
from picklegate.sources.network import Network, as_http
from picklegate.sources.pointers import Pointer, lfs_object_location, lfs_store, open_local
from picklegate.sources.ranges import Unserved

Result = TypeVar("Result")
Read = Callable[[str, Callable[[], Blob]], Result]

_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:{0.sha256}\nsize {0.size}\n"
# git-lfs's lines of progress differ by version, and its last line only says that something failed.
_NOISE = r"\s*$|fetch: |Fetching |Downloading |hint: |warning: |error: failed to fetch"
_NO_GIT_LFS = "git-lfs, which has more ways to reach a server, is not installed"
_MOST_KEPT = 8  # objects


def fetch_each(
    repository: Repository, access: Access, pointers: Mapping[str, Pointer], read: Read[Result]
) -> dict[str, Result]:
    """Call `read` with each path and a way to open its content, a few at a time.

    `read` must let `Unserved` through, and is then called again for that path. The way to open
    the content still works afterwards, and then raises only ContentMissing.
    """
    with access.progress(f"fetching from {len(pointers)} LFS objects") as on_bytes:
        fetch = _Fetch(repository, access, pointers, on_bytes)
        results = fetch.read_by_ranges(read)
        unserved = [path for path in pointers if path not in results]
        if unserved:
            fetch.download(unserved)
    for path in unserved:
        results[path] = read(path, partial(fetch.open_downloaded, path))
    return results


class _Fetch:
    """The two attempts to get a run's objects, and what went wrong in each."""

    def __init__(
        self,
        repository: Repository,
        access: Access,
        pointers: Mapping[str, Pointer],
        on_bytes: Callable[[int], object],
    ) -> None:
        self._repository = repository
        self._pointers = pointers
        self._on_bytes = on_bytes
        self._network = repository.go_online(access.token)
        self._deadline = self._network.deadline
        self._lfsconfig = _trusted_lfsconfig(repository, self._network, access.lfsconfig_from)
        self._url = _server_url(repository, self._network, self._lfsconfig)
        self._http_errors: dict[str, str] = {}  # by path
        self._download_errors: list[str] = []

    # The first attempt: plain HTTP

    def read_by_ranges(self, read: Read[Result]) -> dict[str, Result]:
        """The results of the files that plain HTTP can serve."""
        # Only git-lfs knows how to use a proxy that git's configuration names.
        if self._url is None or http_setting(self._repository, "http.proxy", self._url):
            return {}
        session = Session(self._deadline, self._on_bytes)
        pointers = self._pointers.values()
        client = Client(self._repository, self._network, session, self._url, pointers)
        is_over = False

        # A file that fails is opened again to work out its fix, which should not download it twice.
        @lru_cache(_MOST_KEPT)
        def kept(path: str) -> Blob:
            return client.open(self._pointers[path], path)

        def open_content(path: str) -> Blob:
            return _Borrowed(kept(path), has_fallback=not is_over)

        results = {}

        def try_to_read(path: str) -> None:
            try:
                results[path] = read(path, partial(open_content, path))
            except Unserved as error:
                self._http_errors[path] = str(error)

        with ThreadPoolExecutor(AT_ONCE) as threads:
            try:
                list(threads.map(try_to_read, self._pointers))
            except BaseException:
                self._deadline.expire()  # as after Ctrl-C, so that the threads stop
                raise
        is_over = True
        return results

    # The second attempt: git-lfs

    def download(self, paths: list[str]) -> None:
        """Have git-lfs put the objects of these files in the repository's store.

        Its exit code proves nothing, so each object is looked for afterwards.
        """
        if self._deadline.has_expired:
            self._download_errors = [self._deadline.reason]
        elif self._repository.ask("lfs", "version"):
            self._download_errors = self._run_git_lfs(list({self._pointers[p] for p in paths}))
        else:
            self._download_errors = [_NO_GIT_LFS]

    def _run_git_lfs(self, pointers: Sequence[Pointer]) -> list[str]:
        """Returns the errors that it reported."""
        repository = self._repository
        remote = repository.remote
        store = _StoreWatcher(lfs_store(repository), pointers)
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
            process = repository.start(
                *self._network.options,
                *("-c", "lfs.fetchinclude=", "-c", "lfs.fetchexclude="),
                *("-c", "lfs.fetchrecentalways=false"),
                # git-lfs needs a remote by name, even with `lfs.url`. Any setting makes one.
                *("-c", f"remote.{remote}.prune=false"),
                *("lfs", "fetch", "--", remote, _tree_of(repository, pointers, scratch)),
                environment=self._git_lfs_variables(scratch),
                stdout=subprocess.DEVNULL,
                stderr=log,
            )
            with process:
                try:
                    has_ended = self._deadline.wait(partial(self._has_ended, process, store))
                finally:
                    process.terminate()  # which git passes on to git-lfs
            if not has_ended:
                return [self._deadline.reason]
            log.seek(0)
            lines = log.read().decode(errors="replace").splitlines()
        return [f"git-lfs says: {line}" for line in lines if not re.match(_NOISE, line)]

    def _git_lfs_variables(self, scratch: str) -> Variables:
        """If git-lfs must not see the work tree's `.lfsconfig`, `scratch` stands in for it."""
        refusal = os.path.join(scratch, "refused")
        variables = {**self._network.environment, "PICKLEGATE_REFUSED": refusal}
        # Only where needed, since a relative path in git's settings would count from there.
        if not _would_read(self._repository, self._lfsconfig):
            Path(scratch, ".lfsconfig").write_bytes(self._lfsconfig)
            variables |= {"GIT_DIR": self._repository.git_dir, "GIT_WORK_TREE": scratch}
        return variables

    def _has_ended(
        self, git_lfs: subprocess.Popen[bytes], store: "_StoreWatcher", timeout: float
    ) -> bool:
        """Wait a little for git-lfs, and count what it has downloaded meanwhile."""
        with suppress(subprocess.TimeoutExpired):
            git_lfs.wait(timeout)
            return True
        byte_count, object_count = store.look()
        if self._url is None:
            object_count += 1  # a transfer agent can work for long with nothing to show
        self._on_bytes(byte_count)
        self._deadline.earn(byte_count, object_count)
        return False

    def open_downloaded(self, path: str) -> Blob:
        try:
            return open_local(self._pointers[path], path, self._repository)
        except ContentMissing as missing:
            causes = map(self._network.redact, self._causes(path, missing))
            raise FetchFailed("; ".join(dict.fromkeys(causes))) from None

    def _causes(self, path: str, missing: ContentMissing) -> list[str]:
        """Why an object did not come: what git-lfs says of it, or else each attempt's error."""
        mark = f"[{self._pointers[path].sha256}] "
        for line in self._download_errors:
            if mark in line:
                return [line.replace(mark, "")]

        causes = []
        if path in self._http_errors:
            causes.append(self._http_errors[path])
        elif self._url is None and not self._repository.has_remote:
            causes.append("add a remote, or set `lfs.url`")
        if self._download_errors:
            causes.append(self._download_errors[0])
        else:
            causes.append(str(missing))
        return causes


class _Borrowed(Blob):
    """An object on the server, whose blocks are freed once it is neither borrowed nor kept."""

    def __init__(self, remote: Blob, *, has_fallback: bool) -> None:
        self.known_size = remote.size()
        self._remote = remote
        self._has_fallback = has_fallback

    def read_at(self, offset: int, count: int) -> bytes:
        try:
            return self._remote.read_at(offset, count)
        except Unserved:
            if self._has_fallback:
                raise
            raise FetchFailed("its content could not be downloaded a second time") from None

    def close(self) -> None:
        self._remote = BytesBlob(b"")


def _trusted_lfsconfig(repository: Repository, network: Network, base: str | None) -> bytes:
    """`.lfsconfig` as of the change's base, or else of the remote's default branch."""
    commit = base or _default_branch(repository)
    if commit is None:
        return b""
    return network.attempt("cat-file", "blob", f"{commit}:.lfsconfig").stdout


def _default_branch(repository: Repository) -> str | None:
    if not repository.has_remote:
        return repository.commit("HEAD")  # every commit was made here
    for name in ("HEAD", "main", "master"):
        commit = repository.commit(f"refs/remotes/{repository.remote}/{name}")
        if commit:
            return commit
    return None


def _server_url(repository: Repository, network: Network, lfsconfig: bytes) -> str | None:
    """The server's address. None where objects come from a disk or through a transfer agent."""
    if any(key.endswith(".standalonetransferagent") for key in repository.config):
        return None
    listed = repository.attempt("config", "--file=-", "--no-includes", "-lz", stdin=lfsconfig)
    settings = parse_config(decode(listed.stdout).split("\0")) | repository.config
    configured = settings.get("lfs.url") or settings.get(f"remote.{repository.remote}.lfsurl")

    url = as_http(network.expand(configured or repository.remote))
    if url is None:
        return None
    url = url.rstrip("/")
    if configured:
        return url
    return url.removesuffix(".git") + DEFAULT_ENDING


def _would_read(repository: Repository, lfsconfig: bytes) -> bool:
    """Whether git-lfs would find this very `.lfsconfig` by itself.

    It takes the file from the work tree, else from the index, else from HEAD.
    """
    file = Path(repository.root, ".lfsconfig")
    if os.path.lexists(file):
        return file.is_file() and file.read_bytes() == lfsconfig
    if lfsconfig:
        return False
    recorded_copies = (":.lfsconfig", "HEAD:.lfsconfig")
    return not any(repository.ask("rev-parse", "--verify", each) for each in recorded_copies)


def _tree_of(repository: Repository, pointers: Sequence[Pointer], scratch: str) -> str:
    """Write a git tree that holds just these pointers, and return its id.

    git-lfs fetches what a tree points to, and its patterns cannot pick out every file name.
    """
    files = [Path(scratch, str(number)) for number in range(len(pointers))]
    for file, pointer in zip(files, pointers, strict=True):
        file.write_bytes(_POINTER.format(pointer).encode())
    names = encode("\n".join(map(str, files)))
    blobs = repository.run("hash-object", "-w", "--no-filters", "--stdin-paths", stdin=names)
    entries = "".join(f"100644 blob {blob}\t{blob}\n" for blob in blobs.split())
    return repository.run("mktree", stdin=entries.encode()).strip()


class _StoreWatcher:
    """Tells the progress of git-lfs from the files that appear in its store."""

    def __init__(self, store: str, pointers: Iterable[Pointer]) -> None:
        self._incomplete = Path(store, "incomplete")
        self._awaited_sizes = {
            lfs_object_location(store, str(each.sha256)): each.size or 0 for each in pointers
        }
        self._finished_bytes = 0
        self._bytes_at_last_look = 0
        self.look()  # what is there already is no progress

    def look(self) -> tuple[int, int]:
        """How many bytes, and how many whole objects, have arrived since the last look."""
        finished = [location for location in self._awaited_sizes if os.path.exists(location)]
        for location in finished:
            self._finished_bytes += self._awaited_sizes.pop(location)

        total = self._finished_bytes
        for part in self._incomplete.glob("*"):
            with suppress(OSError):  # it may just have been finished
                total += part.stat().st_size
        new_bytes = max(total - self._bytes_at_last_look, 0)
        self._bytes_at_last_look = total
        return new_bytes, len(finished)
