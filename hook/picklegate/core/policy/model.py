"""A policy file's settings, as `load` gives them. docs/policy.md says what each one means."""

from collections.abc import Mapping
from datetime import date
from typing import NamedTuple

FILE_NAMES = (".picklegate.yaml", ".picklegate.yml")


class Entry(NamedTuple):
    """One item of `allow` or `deny`."""

    name: str  # a global, or a wildcard such as `package.*`
    paths: tuple[str, ...] = ()  # empty for every path
    reason: str | None = None
    expires: date | None = None
    source: str = ""  # the policy file, unless the entry is not written yet
    line: int = 0


class Trust(NamedTuple):
    """One item of `trust`: an exact file that passes, whatever it holds."""

    path: str  # a pattern, or the file's very path
    sha256: str
    reason: str | None = None
    expires: date | None = None
    source: str = ""
    line: int = 0


class Policy(NamedTuple):
    """One policy file. `Policy()` stands for there being none."""

    source: str = FILE_NAMES[0]  # the file's name in messages
    text: str | None = None  # None if there is no such file
    presets: tuple[str, ...] = ()
    defaults: bool | None = None  # None if it does not say, which leaves it to the base policy
    allow: tuple[Entry, ...] = ()
    deny: tuple[Entry, ...] = ()
    no_pickle: tuple[str, ...] = ()
    trust: tuple[Trust, ...] = ()
    exclude: tuple[str, ...] = ()
    limits: Mapping[str, int] = {}  # only those that it sets
    strict: bool = False
    weights_only: tuple[str, ...] = ()


def days_left(item: Entry | Trust) -> float:
    """The days until an item expires. It still holds on its last day, when this is zero."""
    if item.expires is None:
        return float("inf")
    return (item.expires - date.today()).days


def cite(item: Entry | Trust) -> str:
    """Where an item is written, such as `.picklegate.yaml:4`."""
    return f"{item.source}:{item.line}"
