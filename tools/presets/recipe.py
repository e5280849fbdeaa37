"""Follow one recipe: choose a preset's names among a library's, and mark them."""

import fnmatch
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import marks
from hazards import CONSTRUCTORS, HOOKS, Release
from marks import Marked
from patterns import expand, select
from releases import Definitions, download, inherit, read_wheel

Recipe = dict[str, Any]  # a table of recipes.toml, whose header explains the keys

_OLD_SPELLINGS = {"numpy.core.": "numpy._core.", "pathlib._local.": "pathlib."}


class Sources(NamedTuple):
    """Where a library's names are found."""

    exports: dict[str, Definitions]  # of each installed module
    cache: Path  # for the wheels
    skip: str  # a pattern for the modules in them that are not read


class Derived(NamedTuple):
    marked: Marked
    traits: Definitions  # of the same names, for the presets that extend this one
    problems: list[str]


def canonical(name: str) -> str:
    """The one spelling that a policy compares."""
    for old, new in _OLD_SPELLINGS.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def derive(recipe: Recipe, sources: Sources, outside: Definitions) -> Derived:
    """`outside` holds the base classes that the library takes from another."""
    problems: list[str] = []
    wheels = [
        read_wheel(download(project, version, sources.cache), sources.skip)
        for project, versions in recipe.get("releases", {}).items()
        for version in versions.split()
    ]
    found = [sources.exports[module] for module in expand(recipe.get("modules", ""))]
    found += [inherit(wheel, outside) for wheel in wheels]
    chosen = _choose(recipe, found, problems)

    releases = [Release(wheel) for wheel in wheels]
    for name, traits in chosen.items():
        if "class" in traits and any(any(each.hazards(name, CONSTRUCTORS)) for each in releases):
            traits.add("suspect")
    marked = marks.derive(recipe, chosen, problems)
    problems += _unreviewed_hazards(recipe, marked, releases)
    _add_former_names(recipe, marked)
    return Derived(marked, chosen, problems)


def _choose(recipe: Recipe, found: list[Definitions], problems: list[str]) -> Definitions:
    added = expand(recipe.get("add", ""))
    definitions: Definitions = defaultdict(set, {name: set() for name in added})
    for each in found:
        for name, traits in each.items():
            definitions[canonical(name)].update(traits)
    taken = select(recipe.get("take", ""), definitions, problems)
    dropped = select(recipe.get("drop", ""), definitions, problems)
    return {name: definitions[name] for name in (taken - dropped).union(added)}


def _unreviewed_hazards(recipe: Recipe, marked: Marked, releases: list[Release]) -> list[str]:
    problems = {}
    for release in releases:
        for name in sorted(marked):
            methods = HOOKS
            if "called" in marked[name]:
                methods += CONSTRUCTORS
            for method, trail in release.hazards(name, methods):
                problems[method] = f"read {method}, which {name} runs: it calls {trail}"
    for glob in expand(recipe.get("reviewed", "")):
        for method in fnmatch.filter(list(problems), glob):
            del problems[method]
    return [problems[method] for method in sorted(problems)]


def _add_former_names(recipe: Recipe, marked: Marked) -> None:
    for prefix, former_prefixes in recipe.get("formerly", {}).items():
        moved = [name for name in marked if name.startswith(prefix)]
        for former in expand(former_prefixes):
            for name in moved:
                marked[former + name.removeprefix(prefix)] = marked[name]
