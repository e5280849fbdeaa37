"""One edit of a policy at a time, by a lock that ends with its process and leaves no file."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def locked(folder: str) -> Iterator[None]:
    if sys.platform == "win32":
        import msvcrt
        import tempfile

        # Windows cannot lock a folder, so all of a user's edits take turns.
        with open(os.path.join(tempfile.gettempdir(), "picklegate.lock"), "ab") as file:
            while True:
                with suppress(OSError):  # each try waits ten seconds
                    msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
                    break
            yield
    else:
        import fcntl

        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems have no such locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
