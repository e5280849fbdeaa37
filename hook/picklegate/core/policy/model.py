"""A policy file's settings, each with the line that it came from."""

from collections.abc import Mapping
from datetime import date
from typing import NamedTuple

FILE_NAMES = (".picklegate.yaml", ".picklegate.yml")


class Entry(NamedTuple):
    """One item of `allow` or `deny`."""

    name: str
    paths: tuple[str, ...] = ()
    reason: str | None = None
    expires: date | None = None
    source: str = ""
    line: int = 0


class Trust(NamedTuple):
    path: str
    sha256: str
    reason: str | None = None
    expires: date | None = None
    source: str = ""
    line: int = 0


class Policy(NamedTuple):
    source: str = FILE_NAMES[0]
    text: str | None = None  # None: there is no such file
    presets: tuple[str, ...] = ()
    defaults: bool | None = None
    allow: tuple[Entry, ...] = ()
    deny: tuple[Entry, ...] = ()
    no_pickle: tuple[str, ...] = ()
    trust: tuple[Trust, ...] = ()
    exclude: tuple[str, ...] = ()
    limits: Mapping[str, int] = {}
    strict: bool = False
    weights_only: tuple[str, ...] = ()


def days_left(entry: Entry | Trust) -> float:
    """An entry still holds on the day that it expires, when this is zero."""
    if entry.expires is None:
        return float("inf")
    return (entry.expires - date.today()).days


def cite(entry: Entry | Trust) -> str:
    return f"{entry.source}:{entry.line}"
