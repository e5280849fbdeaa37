"""Reading Git LFS objects from their server. Nothing here runs unless the user asks to fetch.

Plain HTTP comes first, because it can read ranges. Whatever it does not get is left to git-lfs.
"""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import TypeVar

from picklegate.core.blobs import Blob
from picklegate.core.errors import ContentMissing, FetchFailed
from picklegate.results import Access
from picklegate.sources.git.deadline import STALLED, TICK, StallDeadline
from picklegate.sources.git.repository import Repository
from picklegate.sources.lfs import endpoint, git_lfs, web
from picklegate.sources.lfs.client import Client
from picklegate.sources.pointers import Pointer, open_local

Result = TypeVar("Result")


def fetch_each(
    repository: Repository,
    access: Access,
    pointers: Mapping[str, Pointer],
    read: Callable[[str, Callable[[], Blob]], Result],
) -> dict[str, Result]:
    """Call `read` with each path and a way to open its content, a few at a time.

    It must let `Unserved` through, and is then called again for that path.
    """
    network = repository.go_online(access.token)
    lfsconfig = endpoint.trusted_lfsconfig(repository, network, access.lfsconfig_from)
    url = endpoint.server_url(repository, network, lfsconfig)
    results: dict[str, Result] = {}
    has_server = url or f"remote.{repository.remote}.url" in repository.config
    causes = dict.fromkeys(pointers, "" if has_server else "add a remote, or set `lfs.url`")
    complaints: list[str] = []
    with access.progress(f"fetching from {len(pointers)} LFS objects") as on_bytes:
        if url and not endpoint.has_proxy(repository, url):
            session = web.Session(network.patience, on_bytes)
            client = Client(repository, network, session, url, pointers.values())
            tasks = {
                path: partial(read, path, partial(client.open, pointer))
                for path, pointer in pointers.items()
            }
            results, causes = _run_all(tasks, network.patience)
            session.close()
        if causes and network.patience.is_over:
            complaints = [STALLED]
        elif causes and repository.ask("lfs", "version"):
            left = list({pointers[path] for path in causes})
            is_timed = url is not None  # an agent can work for long with nothing to show
            complaints = git_lfs.download(repository, network, lfsconfig, left, on_bytes, is_timed)
        else:
            complaints = ["git-lfs, which has more ways to reach a server, is not installed"]

    def open_stored(path: str) -> Blob:
        pointer = pointers[path]
        try:
            return open_local(pointer, path, repository)
        except ContentMissing as missing:
            mark = f"[{pointer.sha256}] "
            own = [line.replace(mark, "") for line in complaints if mark in line]
            words = own[:1] or dict.fromkeys([causes[path], *(complaints or [str(missing)])[:1]])
            raise FetchFailed("; ".join(map(network.redact, filter(None, words)))) from None

    return results | {path: read(path, partial(open_stored, path)) for path in causes}


def _run_all(
    tasks: Mapping[str, Callable[[], Result]], patience: StallDeadline
) -> tuple[dict[str, Result], dict[str, str]]:
    """The results, and why the others have none. A thread that hangs on a socket is left behind."""
    results, causes = {}, {}
    pool = ThreadPoolExecutor(web.AT_ONCE)
    try:
        for path, future in [(path, pool.submit(task)) for path, task in tasks.items()]:
            while not patience.is_over and not future.done():
                started = time.monotonic()
                wait([future], TICK)
                patience.spend(min(time.monotonic() - started, TICK))  # a laptop may have slept
            if not future.done():
                causes[path] = STALLED
            elif isinstance(future.exception(), web.Unserved):
                causes[path] = str(future.exception())
            else:
                results[path] = future.result()
    except BaseException:
        patience.is_over = True  # as after Ctrl-C, so that the threads stop
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return results, causes
