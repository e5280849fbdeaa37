"""Read Git LFS objects from their server. Nothing here runs unless the user asks to fetch.

Promise: every pointer gets a result. Either its content is read, or opening it raises FetchFailed
with the cause, from which credentials have been removed.

Plain HTTP comes first, because it can read ranges. Whatever it does not get is left to git-lfs,
which downloads whole objects into the repository's store.
"""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Generic, TypeVar

from picklegate.core.blobs import Blob
from picklegate.core.errors import ContentMissing, FetchFailed
from picklegate.results import Access
from picklegate.sources.git.deadline import TICK
from picklegate.sources.git.repository import Repository
from picklegate.sources.lfs import endpoint, git_lfs, web
from picklegate.sources.lfs.client import Client
from picklegate.sources.pointers import Pointer, open_local

Result = TypeVar("Result")
Read = Callable[[str, Callable[[], Blob]], Result]


def fetch_each(
    repository: Repository, access: Access, pointers: Mapping[str, Pointer], read: Read[Result]
) -> dict[str, Result]:
    """Call `read` with each path and a way to open its content, a few at a time.

    `read` must let `Unserved` through, and is then called again for that path.
    """
    fetch = _Fetch(repository, access, pointers, read)
    with access.progress(f"fetching from {len(pointers)} LFS objects") as on_bytes:
        results = fetch.read_by_ranges(on_bytes)
        unserved = [path for path in pointers if path not in results]
        if unserved:
            fetch.download(unserved, on_bytes)
    for path in unserved:
        results[path] = read(path, partial(fetch.open_downloaded, path))
    return results


class _Fetch(Generic[Result]):
    """The two attempts to get a run's objects, and what went wrong in each."""

    def __init__(
        self,
        repository: Repository,
        access: Access,
        pointers: Mapping[str, Pointer],
        read: Read[Result],
    ) -> None:
        self._repository = repository
        self._pointers = pointers
        self._read = read
        self._network = repository.go_online(access.token)
        self._deadline = self._network.deadline
        self._lfsconfig = endpoint.trusted_lfsconfig(
            repository, self._network, access.lfsconfig_from
        )
        self._url = endpoint.server_url(repository, self._network, self._lfsconfig)
        self._http_errors: dict[str, str] = {}  # by path
        self._download_errors: list[str] = []

    def read_by_ranges(self, on_bytes: Callable[[int], object]) -> dict[str, Result]:
        """The results of the files that plain HTTP can serve."""
        if self._url is None or endpoint.has_proxy(self._repository, self._url):
            return {}
        session = web.Session(self._deadline, on_bytes)
        pointers = self._pointers.values()
        client = Client(self._repository, self._network, session, self._url, pointers)
        threads = ThreadPoolExecutor(web.AT_ONCE)
        try:
            futures = {
                path: threads.submit(self._read, path, partial(client.open, pointer))
                for path, pointer in self._pointers.items()
            }
            results = self._collect(futures)
        except BaseException:
            self._deadline.expire()  # as after Ctrl-C, so that the threads stop
            raise
        finally:
            # A thread that hangs on a socket is left behind.
            threads.shutdown(wait=False, cancel_futures=True)
        session.close()
        return results

    def download(self, paths: list[str], on_bytes: Callable[[int], object]) -> None:
        """Have git-lfs put the objects of these files in the repository's store."""
        if self._deadline.has_expired:
            self._download_errors = [self._deadline.reason]
        elif self._repository.ask("lfs", "version"):
            self._download_errors = git_lfs.download(
                self._repository,
                self._network,
                self._lfsconfig,
                list({self._pointers[path] for path in paths}),
                on_bytes,
                # A transfer agent can work for long with nothing to show.
                has_deadline=self._url is not None,
            )
        else:
            self._download_errors = [
                "git-lfs, which has more ways to reach a server, is not installed"
            ]

    def open_downloaded(self, path: str) -> Blob:
        try:
            return open_local(self._pointers[path], path, self._repository)
        except ContentMissing as missing:
            causes = map(self._network.redact, self._causes(path, missing))
            raise FetchFailed("; ".join(dict.fromkeys(causes))) from None

    def _collect(self, futures: Mapping[str, Future[Result]]) -> dict[str, Result]:
        results = {}
        for path, future in futures.items():
            self._wait_for(future)
            if not future.done():
                self._http_errors[path] = self._deadline.reason
            elif isinstance(future.exception(), web.Unserved):
                self._http_errors[path] = str(future.exception())
            else:
                results[path] = future.result()
        return results

    def _wait_for(self, future: Future[Result]) -> None:
        """Wait until a file is done or the deadline expires. This thread keeps the time."""
        while not self._deadline.has_expired and not future.done():
            started = time.monotonic()
            wait([future], TICK)
            elapsed = time.monotonic() - started
            self._deadline.spend(min(elapsed, TICK))  # a laptop may have slept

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
