"""Writing files so that none is ever left half written, and holding signals back meanwhile."""

import errno
import os
import re
import signal
import stat
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import IO

# Fills an open file with its content.
Writer = Callable[[IO[bytes]], object]

_Handler = Callable[[int, FrameType | None], object]
_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_KEPT_OF_NAME = 50  # characters, so that the name of a draft fits in 255 bytes


def write_bytes(location: str, data: bytes) -> None:
    """Create or replace one small file."""
    write_files({location: lambda file: file.write(data)})


def write_files(
    writers: Mapping[str, Writer],
    *,
    mode: int | None = None,
    before_renaming: Callable[[], object] | None = None,
) -> None:
    """Create or replace several files, given the writer for each location.

    Each is written in full as a draft beside its location. Only then are the drafts renamed, so a
    failed writer, a full disk or Ctrl-C changes nothing. `before_renaming` may raise to that end.

    The files get the permissions in `mode`. Without it, a file that exists keeps its own.
    """
    drafts = {location: draft_for(location) for location in writers}
    try:
        for location, write in writers.items():
            _write_draft(drafts[location], location, write, mode)
        if before_renaming:
            before_renaming()
        with uninterrupted():
            _rename_all(drafts)
    except BaseException:
        with uninterrupted():
            for draft in drafts.values():
                with suppress(OSError):
                    remove(draft)
        raise


def draft_for(location: str) -> str:
    """A new location beside this one, for content that is still being written."""
    folder, name = os.path.split(location)
    return os.path.join(folder, f"{name[:_KEPT_OF_NAME]}.{os.urandom(4).hex()}.tmp")


def is_draft(name: str) -> bool:
    """Whether a file or a folder has a draft's name. A process that is killed leaves its drafts."""
    return re.search(r"\.[0-9a-f]{8}\.tmp(\.old)?$", name) is not None


def remove(location: str) -> None:
    """Delete a file, even a read-only one."""
    _despite_read_only(location, lambda: os.unlink(location))


def replace(source: str, target: str) -> None:
    """Rename a file, even onto a read-only one."""
    _despite_read_only(target, lambda: os.replace(source, target))


def _despite_read_only(location: str, delete: Callable[[], None]) -> None:
    """Windows deletes no read-only file, and those of DVC and of `git lfs lock` are read-only."""
    try:
        delete()
    except PermissionError:
        if not os.path.isfile(location) or os.path.islink(location):
            raise
        mode = permissions_of(location)
        with ExitStack() as on_failure:
            os.chmod(location, mode | stat.S_IWUSR)
            on_failure.callback(os.chmod, location, mode)
            delete()
            on_failure.pop_all()


def permissions_of(location: str) -> int:
    """A file's permission bits, as `write_files` takes them."""
    return os.stat(location).st_mode & 0o777


def _rename_all(drafts: Mapping[str, str]) -> None:
    """Rename every draft or none. A rename can fail, as when Windows has its target open."""
    *others, last = drafts
    backups = {each: f"{drafts[each]}.old" for each in others if os.path.lexists(each)}
    with ExitStack() as on_failure:
        for location in others:
            if location in backups:
                os.replace(location, backups[location])
                on_failure.callback(os.replace, backups[location], location)
            os.replace(drafts[location], location)
            on_failure.callback(remove, location)
        replace(drafts[last], last)  # nothing can fail after this one, so it needs no backup
        on_failure.pop_all()
    for backup in backups.values():
        remove(backup)


def _write_draft(draft: str, location: str, write: Writer, mode: int | None) -> None:
    if os.path.isdir(location) and not os.path.islink(location):
        # Renaming would fail too, but only after the other files had been replaced.
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), location)
    if mode is None and os.path.exists(location):
        mode = permissions_of(location)
    with open(draft, "xb") as file:
        if mode is not None:
            with suppress(OSError):  # some file systems, such as FAT, have no permissions
                os.chmod(draft, mode)
        write(file)
        file.flush()
        os.fsync(file.fileno())


def signals_as_interrupts() -> ExitStack:
    """Make being terminated, or losing the terminal, raise KeyboardInterrupt as Ctrl-C does."""
    return _handled_by(_interrupt)


def _interrupt(number: int, frame: FrameType | None) -> None:
    # A second Ctrl-C would cut short the tidying up after the first.
    is_stopping_already = isinstance(sys.exc_info()[1], KeyboardInterrupt)
    if not is_stopping_already:
        raise KeyboardInterrupt


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Make Ctrl-C and the like wait until a short block has ended, however many arrive.

    The block must start no process: the terminal sends Ctrl-C to that process too.
    """
    received: list[int] = []
    try:
        with _handled_by(lambda number, frame: received.append(number)):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


def _handled_by(handler: _Handler) -> ExitStack:
    """Handle the signals that stop a process, until the result is closed."""
    restore = ExitStack()
    if threading.current_thread() is not threading.main_thread():
        return restore  # Python delivers signals to the main thread alone.
    for number in _STOP_SIGNALS:
        # What is ignored stays ignored, as SIGHUP is under `nohup`. None is a handler written in C.
        if signal.getsignal(number) not in (signal.SIG_IGN, None):
            previous = signal.signal(number, handler)
            restore.callback(signal.signal, number, previous)
    return restore
