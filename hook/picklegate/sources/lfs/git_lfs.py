"""Whole objects through git-lfs, which knows every proxy, certificate, agent and credential."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from picklegate.sources.git.deadline import STALLED, TICK
from picklegate.sources.git.network import Network
from picklegate.sources.git.repository import Repository
from picklegate.sources.pointers import Pointer

_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:{0.sha256}\nsize {0.size}\n"


def download(
    repository: Repository,
    network: Network,
    lfsconfig: bytes,
    pointers: Sequence[Pointer],
    on_bytes: Callable[[int], object],
    is_timed: bool,
) -> list[str]:
    """Fetch into the repository's own store. Returns the complaints."""
    remote, patience = repository.remote, network.patience
    settings = (
        *("lfs.fetchinclude=", "lfs.fetchexclude=", "lfs.fetchrecentalways=false"),
        f"remote.{remote}.prune=false",  # git-lfs needs a remote by name, even with `lfs.url`
    )
    options = [*network.options, *(word for setting in settings for word in ("-c", setting))]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        variables = {**network.environment, "PICKLEGATE_REFUSED": os.path.join(scratch, "refused")}
        if not _would_read(repository, lfsconfig):
            # Only then, since a relative path in git's settings would count from that work tree.
            Path(scratch, ".lfsconfig").write_bytes(lfsconfig)
            variables |= {"GIT_DIR": repository.git_dir, "GIT_WORK_TREE": scratch}
        command = (*options, "lfs", "fetch", "--", remote, _tree_of(repository, pointers, scratch))
        arrivals = _arrivals(repository, pointers)
        next(arrivals)  # what was there before
        process = repository.start(*command, environment=variables, log=log)
        with process, patience.waiting():
            try:
                while not _ends_within(process, TICK):
                    count, objects = next(arrivals)
                    on_bytes(count)
                    patience.earn(count, objects)
                    patience.spend(TICK * is_timed)
                    if patience.is_over:
                        return [STALLED]
            finally:
                process.terminate()  # which git passes on to git-lfs
        log.seek(0)
        lines = log.read().decode(errors="replace").splitlines()
    # Its lines of progress differ by version, and its last line only says that something failed.
    noise = re.compile(
        r"\s*$|fetch: |Fetching |Downloading |hint: |warning: |error: failed to fetch"
    )
    return [f"git-lfs says: {line}" for line in lines if not noise.match(line)]


def _would_read(repository: Repository, lfsconfig: bytes) -> bool:
    """git-lfs takes `.lfsconfig` from the work tree, else from the index, else from HEAD."""
    file = Path(repository.root, ".lfsconfig")
    if os.path.lexists(file):
        return file.is_file() and file.read_bytes() == lfsconfig
    recorded = (repository.ask("rev-parse", "--verify", f"{at}:.lfsconfig") for at in ("", "HEAD"))
    return not lfsconfig and not any(recorded)


def _tree_of(repository: Repository, pointers: Sequence[Pointer], scratch: str) -> str:
    """git-lfs fetches what a tree points to, and no pattern can pick out just any file name."""
    files = [Path(scratch, str(number)) for number in range(len(pointers))]
    for file, pointer in zip(files, pointers, strict=True):
        file.write_bytes(_POINTER.format(pointer).encode())
    names = b"\n".join(map(os.fsencode, files))
    blobs = repository.run("hash-object", "-w", "--no-filters", "--stdin-paths", stdin=names)
    entries = "".join(f"100644 blob {blob}\t{blob}\n" for blob in blobs.split())
    return repository.run("mktree", stdin=entries.encode()).strip()


def _arrivals(repository: Repository, pointers: Sequence[Pointer]) -> Iterator[tuple[int, int]]:
    """The bytes and the whole objects that have reached the store since the last look."""
    store = Path(repository.common_dir, repository.config.get("lfs.storage") or "lfs")
    pending = {str(each.sha256): each.size or 0 for each in pointers}
    whole = seen = 0
    while True:
        done = [oid for oid in pending if (store / "objects" / oid[:2] / oid[2:4] / oid).exists()]
        total = whole = whole + sum(map(pending.pop, done))
        for part in store.glob("incomplete/*"):
            with suppress(OSError):
                total += part.stat().st_size
        yield max(total - seen, 0), len(done)
        seen = total


def _ends_within(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None
