"""Reading Git LFS objects from their server. Nothing here runs unless the user asks to fetch."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

from picklegate.core.blobs import Blob
from picklegate.results import Access
from picklegate.sources.git.repository import Repository
from picklegate.sources.pointers import Pointer

_AT_ONCE = 4
Result = TypeVar("Result")


def fetch_each(
    repository: Repository,
    access: Access,
    pointers: Mapping[str, Pointer],
    read: Callable[[str, Callable[[], Blob]], Result],
) -> dict[str, Result]:
    """Call `read` with each path and a way to open its content, a few at a time."""
    from concurrent.futures import ThreadPoolExecutor

    from picklegate.sources.lfs.client import BATCH_SIZE, Client

    results: dict[str, Result] = {}
    paths = list(pointers)
    pool = ThreadPoolExecutor(_AT_ONCE)
    with access.progress(f"fetching from {len(paths)} LFS objects") as on_bytes:
        client = Client(repository, access.lfsconfig_from, access.token, on_bytes)
        try:
            for start in range(0, len(paths), BATCH_SIZE):
                batch = paths[start : start + BATCH_SIZE]
                client.locate([pointers[path] for path in batch])
                openers = (partial(client.open, pointers[path], path) for path in batch)
                results.update(zip(batch, pool.map(read, batch, openers), strict=True))
        finally:
            client.cancel()
            pool.shutdown(cancel_futures=True)
    return results
