import os
import signal
from pathlib import Path

import pytest

from picklegate import atomic
from tests.support import posix_only

pytestmark = posix_only


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_waits_for_the_end_of_an_uninterrupted_block(name):
    number = getattr(signal, name)
    before = signal.signal(number, signal.SIG_DFL)
    reached = []
    with pytest.raises(KeyboardInterrupt), atomic.signals_as_interrupts(), atomic.uninterrupted():
        signal.raise_signal(number)
        signal.raise_signal(number)
        reached.append("the end")
    assert reached and signal.signal(number, before) == signal.SIG_DFL


def test_a_second_signal_does_not_cut_the_tidying_up_short():
    reached = []
    with pytest.raises(KeyboardInterrupt), atomic.signals_as_interrupts():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)
            reached.append("the end")
    assert reached


def test_a_replaced_file_keeps_its_permissions():
    atomic.write_bytes("private", b"old")
    os.chmod("private", 0o600)
    atomic.write_bytes("private", b"new")
    assert os.listdir() == ["private"] and atomic.permissions_of("private") == 0o600


@pytest.fixture
def as_on_windows(monkeypatch):
    """Windows neither deletes a read-only file nor renames another onto it."""

    def guarded(real):
        def delete(*locations):
            if os.path.exists(locations[-1]) and not atomic.permissions_of(locations[-1]) & 0o200:
                raise PermissionError(13, "Access is denied")
            real(*locations)

        return delete

    monkeypatch.setattr(os, "unlink", guarded(os.unlink))
    monkeypatch.setattr(os, "replace", guarded(os.replace))


def test_read_only_files_are_replaced_and_removed(as_on_windows):
    for content in (b"old", b"new"):
        writers = dict.fromkeys("ab", lambda file, content=content: file.write(content))
        atomic.write_files(writers, mode=0o444)
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"a": b"new", "b": b"new"}
    assert atomic.permissions_of("b") == 0o444
    atomic.remove("a")
    assert os.listdir() == ["b"]


def test_a_file_that_cannot_be_removed_stays_read_only(monkeypatch):
    def refuse(location):
        raise PermissionError(13, "It is open in another program")

    atomic.write_files({"a": lambda file: None}, mode=0o444)
    monkeypatch.setattr(os, "unlink", refuse)
    with pytest.raises(PermissionError):
        atomic.remove("a")
    assert atomic.permissions_of("a") == 0o444
