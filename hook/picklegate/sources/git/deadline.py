"""One deadline for all of a run's downloads, which only progress puts off.

Promise: servers that deliver nothing hold a run for a minute in all, however many files it has,
while a slow download may take as long as it needs.

The deadline starts with 60 seconds and never has more. Waiting for a server spends them. Every
4 KiB of content earns one back, and every finished download two. Errors, redirects and lists of
addresses earn nothing.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

SECONDS = 60.0
TICK = 0.25  # how many seconds pass between two looks at the deadline

_STALLED = "the server stalled or sent next to nothing for a minute; try again later"
_BYTES_PER_SECOND = 4096
_SECONDS_PER_DOWNLOAD = 2


class StallDeadline:
    """The time that servers have left. It is shared between threads."""

    def __init__(self) -> None:
        self.seconds_left = SECONDS
        self.has_expired = False
        self.reason = _STALLED  # what to tell the user if it expires
        self._waiters = 0
        self._lock = threading.Lock()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark a wait for a server. Other time, such as judging a file, is not spent."""
        with self._lock:
            self._waiters += 1
        try:
            yield
        finally:
            with self._lock:
                self._waiters -= 1

    def spend(self, seconds: float) -> None:
        with self._lock:
            if self._waiters:
                self.seconds_left -= seconds
            if self.seconds_left <= 0:
                self.has_expired = True

    def earn(self, byte_count: int, download_count: int) -> None:
        earned = byte_count / _BYTES_PER_SECOND + download_count * _SECONDS_PER_DOWNLOAD
        with self._lock:
            if earned and not self.has_expired:
                self.seconds_left = min(self.seconds_left + earned, SECONDS)
                self.reason = _STALLED

    def blame(self, error: str) -> None:
        """Give a server's error as the reason, should nothing more arrive before the deadline."""
        with self._lock:
            if not self.has_expired:
                self.reason = error

    def expire(self, reason: str = _STALLED) -> None:
        """Give up on all downloads now."""
        with self._lock:
            if not self.has_expired:
                self.has_expired = True
                self.reason = reason
