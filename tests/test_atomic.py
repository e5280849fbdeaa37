import os
import signal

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
