"""The use marks of a preset's names, and whether real pickles agree with them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from patterns import select
from releases import Definitions, last
from source import ARGUMENTS, REDUCERS

Marked = dict[str, set[str]]

ENUMS = {"Enum", "IntEnum", "StrEnum", "Flag", "IntFlag"}
# Any of these traits, in any release, means that pickle calls the name. Subclasses of dict and
# list are missing on purpose: they are created bare and filled.
CALLED = {"compiled", "rebuilder", *REDUCERS, *ARGUMENTS}
CALLED |= {*ENUMS, "NamedTuple", "namedtuple"}
CALLED |= {"tuple", "str", "bytes", "int", "float", "set", "frozenset", "Exception"}
CALLED |= {"OrderedDict", "defaultdict", "deque", "Counter", "MaskedArray"}
CALLED |= {"SimpleNamespace", "PosixPath", "WindowsPath"}
ORDER = ("called", "takes", "calls", "sealed", "effects")


def derive(recipe: dict[str, Any], names: Definitions, problems: list[str]) -> Marked:
    # A class that moved may have been pickled either way in a release that is not read.
    kin: Definitions = defaultdict(set)
    for name, traits in names.items():
        kin[last(name)] |= traits
    marked: Marked = {name: set() for name in names}
    for name, traits in names.items():
        if CALLED & kin[last(name)]:
            marked[name].add("called")
        if ENUMS & kin[last(name)]:
            marked[name].add("sealed")  # A member is shared by the whole process.
        if ENUMS & traits and "members" not in traits:
            problems.append(f"{name} is an enum without members, so calling it makes a class")
        if {"Enum", "named-members"} <= traits:
            marked[name].add("takes=0")  # It is called with its member's value.
    for name in select(recipe.get("uncalled", ""), names, problems):
        marked[name].discard("called")
    for mark, patterns in recipe.get("marks", {}).items():
        for name in select(patterns, names, problems):
            marked[name] |= {*mark.split()} | ({"called"} if "=" in mark else set())
    return {name: {"effects"} if "effects" in each else each for name, each in marked.items()}


def spell(marks: set[str]) -> list[str]:
    return sorted(marks, key=lambda mark: ORDER.index(mark.partition("=")[0]))


def disagreements(uses: list[str], marks: set[str]) -> Iterator[str]:
    """The recorded uses that the marks forbid."""
    positions = [mark.partition("=")[2].split(",") for mark in marks if "=" in mark]
    granted = marks | {f"takes={at}" for each in positions for at in each}
    if "sealed" not in marks:
        granted.add("changed")
    return (use for use in uses if use not in granted)
