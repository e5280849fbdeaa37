"""Download whole objects through git-lfs, which knows every proxy, certificate and credential.

Promise: git-lfs is asked for exactly the given objects, sees only the trusted `.lfsconfig`, and is
stopped when the run's deadline expires. Its exit code proves nothing, so the caller looks for each
object in the store afterwards.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from picklegate.sources.git.deadline import TICK
from picklegate.sources.git.network import Network
from picklegate.sources.git.process import Variables, config_options
from picklegate.sources.git.repository import Repository
from picklegate.sources.pointers import Pointer, lfs_object_location, lfs_store

_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:{0.sha256}\nsize {0.size}\n"

# Its lines of progress differ by version, and its last line only says that something failed.
_NOISE = re.compile(r"\s*$|fetch: |Fetching |Downloading |hint: |warning: |error: failed to fetch")


def download(
    repository: Repository,
    network: Network,
    lfsconfig: bytes,
    pointers: Sequence[Pointer],
    on_bytes: Callable[[int], object],
    *,
    has_deadline: bool,
) -> list[str]:
    """Fetch into the repository's own store, and return the errors that were reported."""
    deadline = network.deadline
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        arguments = _arguments(repository, network, _tree_of(repository, pointers, scratch))
        variables = _variables(repository, network, lfsconfig, scratch)
        store = _StoreWatcher(repository, pointers)
        process = repository.start(*arguments, environment=variables, log=log)
        with process, deadline.waiting():
            try:
                while not _ends_within(process, TICK):
                    arrived = store.look()
                    on_bytes(arrived.byte_count)
                    deadline.earn(arrived.byte_count, arrived.object_count)
                    if has_deadline:
                        deadline.spend(TICK)
                    if deadline.has_expired:
                        return [deadline.reason]
            finally:
                process.terminate()  # which git passes on to git-lfs
        log.seek(0)
        lines = log.read().decode(errors="replace").splitlines()
    return [f"git-lfs says: {line}" for line in lines if not _NOISE.match(line)]


def _arguments(repository: Repository, network: Network, tree: str) -> list[str]:
    remote = repository.remote
    options = config_options(
        "lfs.fetchinclude=",
        "lfs.fetchexclude=",
        "lfs.fetchrecentalways=false",
        f"remote.{remote}.prune=false",  # git-lfs needs a remote by name, even with `lfs.url`
    )
    return [*network.options, *options, "lfs", "fetch", "--", remote, tree]


def _variables(
    repository: Repository, network: Network, lfsconfig: bytes, scratch: str
) -> Variables:
    """The environment for git-lfs. If it must not see the work tree, `scratch` stands in."""
    variables = {**network.environment, "PICKLEGATE_REFUSED": os.path.join(scratch, "refused")}
    # Only where needed, since a relative path in git's settings would count from that work tree.
    if not _would_read(repository, lfsconfig):
        Path(scratch, ".lfsconfig").write_bytes(lfsconfig)
        variables |= {"GIT_DIR": repository.git_dir, "GIT_WORK_TREE": scratch}
    return variables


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
    names = b"\n".join(map(os.fsencode, files))
    blobs = repository.run("hash-object", "-w", "--no-filters", "--stdin-paths", stdin=names)
    entries = "".join(f"100644 blob {blob}\t{blob}\n" for blob in blobs.split())
    return repository.run("mktree", stdin=entries.encode()).strip()


class _Arrivals(NamedTuple):
    byte_count: int
    object_count: int


class _StoreWatcher:
    """Tells the progress of git-lfs from the files that appear in its store."""

    def __init__(self, repository: Repository, pointers: Sequence[Pointer]) -> None:
        self._incomplete = Path(lfs_store(repository), "incomplete")
        self._awaited_sizes = {
            lfs_object_location(repository, str(each.sha256)): each.size or 0 for each in pointers
        }
        self._finished_bytes = 0
        self._bytes_at_last_look = 0
        self.look()  # what is there already is no progress

    def look(self) -> _Arrivals:
        """What has arrived since the last look."""
        finished = [location for location in self._awaited_sizes if os.path.exists(location)]
        for location in finished:
            self._finished_bytes += self._awaited_sizes.pop(location)

        total = self._finished_bytes
        for part in self._incomplete.glob("*"):
            with suppress(OSError):  # it may just have been finished
                total += part.stat().st_size
        new_bytes = max(total - self._bytes_at_last_look, 0)
        self._bytes_at_last_look = total
        return _Arrivals(new_bytes, len(finished))


def _ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None
