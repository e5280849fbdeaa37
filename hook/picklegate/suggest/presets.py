"""Choose the presets to offer for a file's names."""

import sys
from collections import Counter
from collections.abc import Sequence
from functools import cache

from picklegate.core.policy import catalog
from picklegate.core.records import Finding
from picklegate.suggest.evidence import Evidence

# A preset with this many names of a package is about it. With fewer, it has only borrowed them.
_ENOUGH_NAMES = 5


def choose_presets(findings: Sequence[Finding], evidence: Evidence) -> dict[Finding, str]:
    """Give each name that is not allowed a preset that has it, using as few presets as will do.

    A YOLO model names `torch.nn` classes too. `ultralytics` has all of its names, so that is
    chosen first, and `torch-modules` is not needed.
    """
    waiting: dict[Finding, list[str]] = {}
    for finding in findings:
        if finding.rule == "not-allowed":
            for sighting in evidence.sightings_of(finding):
                waiting[finding] = presets_for(sighting.canonical)

    candidates = sorted({*catalog.DEFAULTS, *_presets_of_its_libraries(evidence)})
    chosen: dict[Finding, str] = {}
    while waiting:
        best = max(candidates, key=lambda preset: _merit(preset, waiting))
        covered = _covered_by(best, waiting)
        if not covered:
            break
        for finding in covered:
            chosen[finding] = best
            del waiting[finding]
    return chosen


def _presets_of_its_libraries(evidence: Evidence) -> set[str]:
    """One borrowed class, such as `argparse.Namespace`, is no reason for a library's preset."""
    found: set[str] = set()
    for sightings in evidence.sightings.values():
        for sighting in sightings:
            name = sighting.canonical
            if not catalog.presets_with(name, catalog.DEFAULTS):
                package = package_of(name)
                found.update(preset for preset in presets_for(name) if _is_about(preset, package))
    return found


def _covered_by(preset: str, waiting: dict[Finding, list[str]]) -> list[Finding]:
    return [finding for finding, presets in waiting.items() if preset in presets]


def _merit(preset: str, waiting: dict[Finding, list[str]]) -> tuple[int, int]:
    """How many names a preset covers and, to break a tie, how much it has of their packages."""
    covered = _covered_by(preset, waiting)
    packages = {package_of(finding.name or "") for finding in covered}
    sizes = package_sizes(preset)
    return len(covered), sum(sizes[package] for package in packages)


def without_companions(presets: Sequence[str]) -> list[str]:
    """Drop the presets that another of them turns on anyway."""
    companions: set[str] = set()
    for preset in presets:
        companions.update(other for other in catalog.with_companions([preset]) if other != preset)
    return [preset for preset in presets if preset not in companions]


@cache
def presets_for(name: str) -> list[str]:
    """The presets that would allow a canonical name. An enum's member goes with its class."""
    presets = catalog.presets_with(name)
    owner, _, last = name.rpartition(".")
    is_member = last.isupper() and "." in owner
    if is_member and not presets:
        return catalog.presets_with(owner)
    return presets


@cache
def has_preset(package: str) -> bool:
    """Whether some preset is about a package, so that we know how the package pickles."""
    return any(_is_about(preset, package) for preset in catalog.names())


def _is_about(preset: str, package: str) -> bool:
    if package in sys.stdlib_module_names:
        return False
    if package.replace("_", "-") == preset:
        return True
    sizes = package_sizes(preset)
    is_its_largest = sizes[package] == max(sizes.values())
    return is_its_largest or sizes[package] >= _ENOUGH_NAMES


@cache
def package_sizes(preset: str) -> Counter[str]:
    """How many names a preset has from each top-level package."""
    return Counter(package_of(name) for name in catalog.preset(preset).globals)


def package_of(name: str) -> str:
    return name.partition(".")[0]
