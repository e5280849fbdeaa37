"""The standard library's plain values need an entry, and are not condemned for their module."""

import http
import logging
import os
import pickle
import signal
import socket
import urllib.parse

import pytest

from picklegate.core.policy.danger import is_plain_value
from tests.support import check, policy, write

VALUES = {
    "enum": signal.SIGTERM,
    "enum in a network module": socket.AF_INET,
    "enum in one of fickling's modules": http.HTTPStatus.OK,
    "named tuple": urllib.parse.urlparse("https://example.org"),
    "struct sequence": os.terminal_size((80, 24)),
    "text method": str.split,
    "bytes method": bytes.lower,
    "logger": logging.getLogger("trainer"),
}


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("kind", VALUES)
def test_a_plain_value_needs_an_entry_and_no_more(kind, protocol):
    write("a.pkl", pickle.dumps({"value": VALUES[kind]}, protocol))
    verdicts = check("a.pkl").verdicts
    assert {rule for rule, _ in verdicts} == {"not-allowed"}
    policy(f"allow: {[name for _, name in verdicts]}")
    assert check("a.pkl").code == 0


@pytest.mark.parametrize(
    "name",
    [
        "builtins.str.format",  # It follows attributes.
        "builtins.str.__class__",
        "enum.IntEnum",  # Called, it makes a class.
        "importlib.metadata.EntryPoint",
        "logging.getLogger.__globals__",
        "signal.Signals._missing_",
        "signal.signal",
    ],
)
def test_what_only_lies_near_a_plain_value_is_not_one(name):
    assert not is_plain_value(name)
