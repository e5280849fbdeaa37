"""One edit at a time, by a lock that ends with its process and leaves no file behind."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

if sys.platform == "win32":

    @contextmanager
    def locked(folders: Iterable[str]) -> Iterator[None]:
        """Windows cannot lock a folder, so all of a user's edits take turns."""
        import msvcrt
        import tempfile

        with open(os.path.join(tempfile.gettempdir(), "picklegate.lock"), "ab") as file:
            while True:
                with suppress(OSError):  # each try waits ten seconds
                    msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
                    break
            yield

else:

    @contextmanager
    def locked(folders: Iterable[str]) -> Iterator[None]:
        """Wait until no other picklegate holds any of these folders, and hold them."""
        import fcntl

        with ExitStack() as held:
            # Always in the same order, so that two processes never wait for each other.
            for folder in sorted(set(map(os.path.realpath, folders))):
                descriptor = os.open(folder, os.O_RDONLY)
                held.callback(os.close, descriptor)
                with suppress(OSError):  # some network file systems have no such locks
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
