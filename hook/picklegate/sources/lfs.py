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
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import TypeVar

from picklegate.core.blobs import Blob, BytesBlob
from picklegate.core.errors import ContentMissing, FetchFailed
from picklegate.results import Access
from picklegate.sources.git import Repository, decode, encode, parse_config
from picklegate.sources.lfs_api import AT_ONCE, DEFAULT_ENDING, Client, Http, http_setting
from picklegate.sources.network import DOWNLOAD_BONUS, as_http
from picklegate.sources.pointers import Pointer, lfs_object_location, lfs_store, open_local
from picklegate.sources.ranges import Unserved

Result = TypeVar("Result")
Read = Callable[[str, Callable[[], Blob]], Result]

_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:{0.sha256}\nsize {0.size}\n"
# git-lfs's lines of progress differ by version, and its last line only says that something failed.
_NOISE = r"\s*$|fetch: |Fetching |Downloading |hint: |warning: |error: failed to fetch"
_BATCH_SIZE = 100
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
        errors = fetch.download({pointers[path] for path in unserved}) if unserved else []
    for path in unserved:
        results[path] = read(path, partial(fetch.open_downloaded, path, errors))
    return results


class _Fetch:
    """The two attempts to get a run's objects."""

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
        self._http_errors: dict[str, str] = {}  # by path

        self._lfsconfig = b""
        if trusted := access.lfsconfig_from or _default_branch(repository):
            shown = self._network.attempt("cat-file", "blob", f"{trusted}:.lfsconfig")
            self._lfsconfig = shown.stdout
        self._url = self._server_url()

    def _server_url(self) -> str | None:
        """None where objects come from a disk or through a transfer agent."""
        repository = self._repository
        if any(key.endswith(".standalonetransferagent") for key in repository.config):
            return None
        command = ("config", "--file=-", "--no-includes", "--list", "-z")
        listed = decode(repository.attempt(*command, stdin=self._lfsconfig).stdout)
        settings = parse_config(listed.split("\0")) | repository.config
        configured = settings.get("lfs.url") or settings.get(f"remote.{repository.remote}.lfsurl")

        url = as_http(self._network.expand(configured or repository.remote))
        if url is None or configured:
            return url
        return url.removesuffix(".git") + DEFAULT_ENDING

    # The first attempt: plain HTTP

    def read_by_ranges(self, read: Read[Result]) -> dict[str, Result]:
        """The results of the files that plain HTTP can serve."""
        # Only git-lfs knows how to use a proxy that git's configuration names.
        if self._url is None or http_setting(self._repository, "http.proxy", self._url):
            return {}
        http = Http(self._deadline, self._on_bytes)
        client = Client(self._repository, self._network, self._url, http)
        # A file that fails is opened again to work out its fix, which should not download it twice.
        kept = lru_cache(_MOST_KEPT)(client.open)
        has_fallback = True
        results = {}

        def open_content(path: str) -> Blob:
            return _Borrowed(kept(self._pointers[path], path), has_fallback=has_fallback)

        def try_to_read(path: str) -> None:
            try:
                results[path] = read(path, partial(open_content, path))
            except Unserved as error:
                self._http_errors[path] = str(error)

        paths = list(self._pointers)
        with ThreadPoolExecutor(AT_ONCE) as threads:
            try:
                for start in range(0, len(paths), _BATCH_SIZE):
                    batch = paths[start : start + _BATCH_SIZE]
                    client.ask_for(self._pointers[path] for path in batch)
                    list(threads.map(try_to_read, batch))
            except Unserved as refusal:
                self._http_errors |= dict.fromkeys(paths[start:], str(refusal))
            except BaseException:
                self._deadline.expire()  # as after Ctrl-C, so that the threads stop
                raise
        has_fallback = False
        return results

    # The second attempt: git-lfs

    def download(self, pointers: set[Pointer]) -> list[str]:
        """Have git-lfs put objects in the repository's store, and return its errors."""
        repository = self._repository
        if self._deadline.failure:
            return [self._deadline.failure]
        if not repository.ask("lfs", "version"):
            return ["git-lfs, which has more ways to reach a server, is not installed"]

        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
            refusal = os.path.join(scratch, "refused")
            variables = {**self._network.environment, "PICKLEGATE_REFUSED": refusal}
            # `scratch` stands in for the work tree only where it must, since a relative path in
            # git's settings would count from there.
            if not _would_read(repository, self._lfsconfig):
                Path(scratch, ".lfsconfig").write_bytes(self._lfsconfig)
                variables |= {"GIT_DIR": repository.git_dir, "GIT_WORK_TREE": scratch}
            git_lfs = repository.start(
                *self._network.options,
                *("-c", "lfs.fetchinclude=", "-c", "lfs.fetchexclude="),
                *("-c", "lfs.fetchrecentalways=false"),
                # git-lfs needs a remote by name, even with `lfs.url`. Any setting makes one.
                *("-c", f"remote.{repository.remote}.prune=false"),
                *("lfs", "fetch", "--", repository.remote, _tree_of(repository, pointers, scratch)),
                environment=variables,
                stdout=subprocess.DEVNULL,
                stderr=log,
            )
            with git_lfs:
                try:
                    self._wait_for(git_lfs, pointers)
                finally:
                    git_lfs.terminate()  # which git passes on to git-lfs
            if self._deadline.failure:
                return [self._deadline.failure]
            log.seek(0)
            lines = log.read().decode(errors="replace").splitlines()
        return [f"git-lfs says: {line}" for line in lines if not re.match(_NOISE, line)]

    def _wait_for(self, git_lfs: subprocess.Popen[bytes], pointers: set[Pointer]) -> None:
        """Wait for as long as the files in its store show that it makes progress."""
        store = lfs_store(self._repository)
        objects = [lfs_object_location(store, str(each.sha256)) for each in pointers]

        def stored() -> tuple[int, int]:
            """The number of bytes, and of finished objects."""
            total = 0
            for file in (*objects, *map(str, Path(store, "incomplete").glob("*"))):
                with suppress(OSError):  # it has not come yet, or has just been finished
                    total += os.path.getsize(file)
            return total, sum(map(os.path.exists, objects))

        size, count = stored()

        def has_ended(timeout: float) -> bool:
            nonlocal size, count
            with suppress(subprocess.TimeoutExpired):
                git_lfs.wait(timeout)
                return True
            size_before, count_before = size, count
            size, count = stored()
            if size > size_before:
                self._on_bytes(size - size_before)
                self._deadline.earn(size - size_before)
            # Without a server, a transfer agent can work for long with nothing to show.
            if count > count_before or self._url is None:
                self._deadline.earn(DOWNLOAD_BONUS)
            return False

        self._deadline.wait(has_ended)

    def open_downloaded(self, path: str, git_lfs_errors: list[str]) -> Blob:
        """The exit code of git-lfs proves nothing, so each object is looked for in the store."""
        pointer = self._pointers[path]
        try:
            return open_local(pointer, path, self._repository)
        except ContentMissing as missing:
            causes = git_lfs_errors[:1] or [str(missing)]

        mark = f"[{pointer.sha256}] "
        of_this_object = [line.replace(mark, "") for line in git_lfs_errors if mark in line]
        if of_this_object:
            causes = of_this_object[:1]
        elif path in self._http_errors:
            causes.insert(0, self._http_errors[path])
        elif self._url is None and not self._repository.has_remote:
            causes.insert(0, "add a remote, or set `lfs.url`")
        raise FetchFailed("; ".join(map(self._network.redact, dict.fromkeys(causes))))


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


def _default_branch(repository: Repository) -> str | None:
    if not repository.has_remote:
        return repository.commit("HEAD")  # every commit was made here
    refs = [f"refs/remotes/{repository.remote}/{name}" for name in ("HEAD", "main", "master")]
    return next(filter(None, map(repository.commit, refs)), None)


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


def _tree_of(repository: Repository, pointers: set[Pointer], scratch: str) -> str:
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
