"""The marks of a preset's names, and whether real pickles agree with them."""

from collections import defaultdict
from typing import Any

from patterns import select
from releases import Definitions, last_name
from source import ARGUMENTS, REDUCERS

Marked = dict[str, set[str]]  # the marks of each dotted name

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
    """The marks that the source shows, with the recipe's corrections."""
    marked = _from_source(names, problems)
    for name in select(recipe.get("uncalled", ""), names, problems):
        marked[name].discard("called")
    for spelled, patterns in recipe.get("marks", {}).items():
        marks = set(spelled.split())
        if "=" in spelled:  # What is handed an argument is called.
            marks.add("called")
        for name in select(patterns, names, problems):
            marked[name] |= marks
    return marked


def _from_source(names: Definitions, problems: list[str]) -> Marked:
    # A class that moved may have been pickled either way in a release that is not read, so all
    # classes with one last name share their traits.
    shared: Definitions = defaultdict(set)
    for name, traits in names.items():
        shared[last_name(name)] |= traits

    marked: Marked = {name: set() for name in names}
    for name, traits in names.items():
        if CALLED & shared[last_name(name)]:
            marked[name].add("called")
        if ENUMS & shared[last_name(name)]:
            marked[name].add("sealed")  # A member is shared by the whole process.
        if ENUMS & traits and "members" not in traits:
            problems.append(f"{name} is an enum without members, so calling it makes a class")
        if {"Enum", "named-members"} <= traits:
            marked[name].add("takes=0")  # It is called with its member's value.
    return marked


def spell(marks: set[str]) -> list[str]:
    """The marks in the order in which a preset's file gives them."""
    return sorted(marks, key=lambda mark: ORDER.index(mark.partition("=")[0]))


def forbidden_uses(uses: list[str], marks: set[str]) -> list[str]:
    """Those of the uses that usage.py recorded which the marks do not allow."""
    allowed = set(marks)
    for mark in marks:
        positions = mark.partition("=")[2]
        if positions:
            allowed.update(f"takes={position}" for position in positions.split(","))
    if "sealed" not in marks:
        allowed.add("changed")
    return [use for use in uses if use not in allowed]
