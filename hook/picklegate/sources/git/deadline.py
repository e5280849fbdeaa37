"""One deadline for all of a run's downloads, which only progress puts off."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

SECONDS = 60.0
TICK = 0.25  # how often it is looked at
STALLED = "the server stalled or sent next to nothing for a minute; try again later"

_SLOWEST = 4096  # bytes a second
_SECONDS_PER_ANSWER = 2


class StallDeadline:
    """Waiting for a server uses it up, and what the server delivers earns it back."""

    def __init__(self) -> None:
        self._left, self._waiters = SECONDS, 0
        self._lock = threading.Lock()
        self.is_over = False

    @contextmanager
    def waiting(self) -> Iterator[None]:
        with self._lock:
            self._waiters += 1
        try:
            yield
        finally:
            with self._lock:
                self._waiters -= 1

    def spend(self, seconds: float) -> None:
        with self._lock:
            if self._waiters:  # judging a file is not the server's time
                self._left -= seconds
                self.is_over |= self._left <= 0

    def earn(self, count: int, answers: int = 0) -> None:
        with self._lock:
            earned = count / _SLOWEST + answers * _SECONDS_PER_ANSWER
            self._left = min(self._left + earned, SECONDS)
