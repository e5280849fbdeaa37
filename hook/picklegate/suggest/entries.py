"""Which preset or entry would allow each refused name, and what `fix` and `init` add by themselves.

They add presets, names that the repository defines, Python's plain values, and other packages'
classes. A class that the repository defines is allowed everywhere. Every other entry has a path.

The rest is held back, and the report prints an `allow` command for a person to run:

    function    any other function, be it called or only stored
    dangerous   a library's own class that can run code, such as a SciPy distribution
    expired     the name had an entry, and whoever wrote that meant it to end

Other dangerous names get no entry at all. Nor do names that a policy cannot spell, or that imitate
a known one. A file is given all that it needs, or nothing.
"""

import difflib
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, timedelta
from functools import cache
from typing import Literal, NamedTuple

from picklegate.core.names import is_listable
from picklegate.core.policy import catalog
from picklegate.core.policy.danger import (
    is_imported_danger,
    is_library_class,
    is_library_method,
    is_plain_value,
)
from picklegate.core.policy.judge import wildcard_allows
from picklegate.core.policy.model import Entry, Policies, cite, days_left, wildcards_over
from picklegate.core.policy.paths import permits
from picklegate.core.records import Finding, Sighting
from picklegate.gate.project import Project
from picklegate.policy_editing.patterns import folder_patterns, lasting_pattern, lasting_patterns
from picklegate.results import Report, Verdict
from picklegate.sources.view import NOT_OPENED
from picklegate.suggest.homes import installed_in
from picklegate.suggest.origins import Origins

# Tracing numbers an archive's classes anew each time (`___torch_mangle_7`), so no exact name lasts.
TORCHSCRIPT_CLASSES = "__torch__.*"
REVIEWED = "Reviewed and accepted."  # the `reason` of a suggested entry
RENEWAL_DAYS = 90

_MOST_PATTERNS = 30  # in all the entries together; nobody reviews more
_MOST_NAMES_IN_A_COMMAND = 100  # JSON repeats the command for each name, so it needs a bound
_LARGE_PRESET = 50  # names
_FEW_NAMES = 5
_ALIKE = 0.8  # as difflib rates `nunpy` and `numpy`
# `trust` is not offered against a choice that the policy made, or for absent content.
_NEVER_TRUSTED = ("pickle-forbidden", "weights-only", "content-missing")
_UNLESS_KNOWN = "do not load the file unless you know what it does"
_CALLED_FUNCTION = f"loading calls this function, so {_UNLESS_KNOWN}"
_STORED_FUNCTION = f"this may be a function, which the file can have called, so {_UNLESS_KNOWN}"


class Permission(NamedTuple):
    """How the policy could allow one name in one file."""

    entry: Entry
    preset: str | None = None  # one that has the name, and is preferred to the entry
    held_back: Literal["function", "dangerous", "expired"] | None = None
    remarks: tuple[str, ...] = ()  # what the report should add about the name


# Those of one file's findings that a preset or an entry could clear.
Permissions = Mapping[Finding, Permission]


class Additions(NamedTuple):
    """What one command adds to the policy."""

    presets: list[str]
    entries: list[Entry]
    paths: list[str]  # of the files that then pass


def additions(project: Project, report: Report) -> Additions:
    """What `fix` and `init` add for the files of a report."""
    return for_fix(report, permissions_by_path(project, report))


def for_fix(report: Report, by_path: Mapping[str, Permissions]) -> Additions:
    return combined([file for file in report.failed if not held_back(by_path[file.path])], by_path)


def held_back(permitted: Permissions) -> set[str]:
    """The reasons why `fix` leaves a file to a person."""
    return {each.held_back for each in permitted.values() if each.held_back}


def combined(
    files: Iterable[Verdict], by_path: Mapping[str, Permissions], *, for_allow: bool = False
) -> Additions:
    """All that some files need. One `allow` command gives all its entries the same paths."""
    cleared = []
    presets = set()
    paths_by_name: dict[str, list[str]] = {}  # with no paths for a name that is allowed everywhere
    for file in files:
        permitted = by_path[file.path]
        # A change that already has the right policy only waits for that to be merged.
        if file.awaits_policy or installed_in(file.path) or set(file.findings) - permitted.keys():
            continue
        cleared.append(file.path)
        for each in permitted.values():
            if each.preset:
                presets.add(each.preset)
            elif each.held_back != "expired":  # which has a command of its own, to renew it
                paths = paths_by_name.setdefault(each.entry.name, [])
                if each.entry.paths:
                    paths.append(file.path)
    if for_allow:
        if len(paths_by_name) > _MOST_NAMES_IN_A_COMMAND:
            return Additions([], [], [])
        paths_by_name = dict.fromkeys(paths_by_name, cleared)

    # A preset that another turns on anyway need not be named.
    for preset in sorted(presets):
        presets -= set(catalog.with_companions([preset])) - {preset}
    return Additions(sorted(presets), _entries(paths_by_name), cleared)


def _entries(paths_by_name: Mapping[str, list[str]]) -> list[Entry]:
    """Their patterns are by folder if they would otherwise be too many to review."""
    named = sorted((name, tuple(paths)) for name, paths in paths_by_name.items())
    distinct = {paths for _, paths in named}  # Most names occur in the same files as others do.
    patterns = {paths: lasting_patterns(paths) for paths in distinct}
    if sum(len(patterns[paths]) for _, paths in named) > _MOST_PATTERNS:
        patterns = {paths: folder_patterns(paths) for paths in distinct}
    return [Entry(name, patterns[paths]) for name, paths in named]


def calls_for_trust(finding: Finding) -> bool:
    """Whether to offer `trust`: it would clear the finding, and an ordinary entry would not."""
    if finding.rule == "not-allowed":
        return not is_listable(finding.name or "")
    if finding.rule in _NEVER_TRUSTED or finding.from_base:
        return False
    return finding.cause != "line-ends"  # trusted or not, such a file does not load


def hash_to_trust(file: Verdict) -> str | None:
    """A file's hash, only if `trust` is to be offered, since hashing reads all the weights."""
    if file.reopen is None or not any(map(calls_for_trust, file.findings)):
        return None
    if any(finding.rule in ("secret", "stale-conversion") for finding in file.findings):
        return None  # it would let the token or the wrong weights through as well
    if file.sha256:
        return file.sha256
    try:
        with file.reopen() as blob:
            return blob.sha256()
    except NOT_OPENED:
        return None


# One name at a time


def permissions_by_path(project: Project, report: Report) -> dict[str, Permissions]:
    origins = Origins(project)
    return {file.path: _permissions(file, report.policies, origins) for file in report.failed}


def _permissions(file: Verdict, policies: Policies, origins: Origins) -> Permissions:
    sightings: dict[str, Sighting] = {}
    for sighting in file.contents.sightings:
        # A name may occur in several members, and then counts with all its uses.
        first = sightings.setdefault(sighting.dotted, sighting)
        sightings[sighting.dotted] = first._replace(uses=first.uses | sighting.uses)
    refused = {
        finding: sightings[finding.name]
        for finding in file.findings
        if finding.name in sightings and is_listable(finding.name) and not finding.from_base
    }
    unlisted = [each for finding, each in refused.items() if finding.rule == "not-allowed"]
    presets = _choose_presets(unlisted, sightings.values())
    paths = (lasting_pattern(file.path),)

    found = {}
    for finding, sighting in refused.items():
        entry = Entry(sighting.dotted, paths)
        if finding.rule == "dangerous" and _is_part_of_ordinary_objects(sighting):
            permission = Permission(entry._replace(reason=REVIEWED), None, "dangerous")
        elif finding.rule != "not-allowed":
            continue
        elif sighting.canonical in presets:
            permission = Permission(entry, presets[sighting.canonical])
        elif file.contents.is_torchscript and _is_torchscript_class(sighting):
            permission = Permission(entry._replace(name=TORCHSCRIPT_CLASSES))
        elif _imitated_package(sighting.canonical, policies) and not origins.find(sighting.dotted):
            continue
        else:
            permission = _by_entry(entry, sighting, origins)
        found[finding] = _heeding_expiry(permission, finding, sighting, file.path, policies)
    return found


def _by_entry(entry: Entry, sighting: Sighting, origins: Origins) -> Permission:
    """Decide for a name that is not dangerous, and that no preset is offered for."""
    is_called = "called" in sighting.uses
    remarks = ["loading calls it"] if is_called else []
    origin = origins.find(sighting.dotted)
    if origin:
        # `__main__` is whichever script is running, so elsewhere it may mean another class.
        if origin.is_class and sighting.module != "__main__":
            entry = entry._replace(paths=())
        remarks.insert(0, f"yours, defined in {origin.path}:{origin.line}")
    elif not is_plain_value(sighting.canonical) and not _is_class(sighting):
        remark = _CALLED_FUNCTION if is_called else _STORED_FUNCTION
        return Permission(entry, None, "function", (remark,))
    return Permission(entry, remarks=tuple(remarks))


def _is_class(sighting: Sighting) -> bool:
    """Whether a name is surely a class, or a member of an enum. Nothing is imported to find out."""
    if not sighting.uses & {"called", "held", "bound"} and "instantiated" in sighting.uses:
        return True  # only a class can be created bare
    last = sighting.name.rpartition(".")[2]
    is_capitalised = last.lstrip("_")[:1].isupper()
    return is_capitalised and "bound" not in sighting.uses and not is_imported_danger(last)


def why_no_entry(finding: Finding, policies: Policies) -> tuple[str, ...]:
    """The remarks on a name that has no permission."""
    if finding.rule == "not-allowed" and (meant := _imitated_package(finding.name or "", policies)):
        return (
            f"this looks like `{meant}` but is another package, so no entry is offered",
            "if you know that package, write one yourself",
        )
    return ()


@cache
def _imitated_package(name: str, policies: Policies) -> str | None:
    """`torch` for `torchh.Size`, which a reviewer could read as a name that is allowed already."""
    package, _, rest = name.partition(".")
    known = {_package_of(entry.name) for entry in policies.allow.all}.union(_packages_in_presets())
    if package in known or package in sys.stdlib_module_names:
        return None
    for other in difflib.get_close_matches(package, sorted(known), cutoff=_ALIKE):
        meant = f"{other}.{rest}"
        if _presets_with(meant) or any(policies.allow.named([meant, *wildcards_over(meant)])):
            return other
    return None


def _is_part_of_ordinary_objects(sighting: Sighting) -> bool:
    """Whether a dangerous name is a library's own class, or a method of one that is only stored."""
    if "bound" in sighting.uses and "called" not in sighting.uses:
        return is_library_method(sighting.dotted)
    return is_library_class(sighting.module, sighting.name)


def _is_torchscript_class(sighting: Sighting) -> bool:
    is_in_package = TORCHSCRIPT_CLASSES in wildcards_over(sighting.dotted)
    return is_in_package and wildcard_allows(Entry(TORCHSCRIPT_CLASSES), sighting)


def _heeding_expiry(
    permission: Permission, finding: Finding, sighting: Sighting, path: str, policies: Policies
) -> Permission:
    """Where an addition would take the place of an expired entry, offer to renew that instead."""
    is_dangerous = permission.held_back == "dangerous"
    new = permission.entry
    for old in policies.allow.named([sighting.canonical, *wildcards_over(sighting.canonical)]):
        if old.name.endswith("*"):
            used_to_allow = not is_dangerous and wildcard_allows(old, sighting)
        else:
            used_to_allow = not is_dangerous or bool(old.paths and old.reason)
        if not used_to_allow or days_left(old) >= 0:
            continue

        if not old.paths or permits(old.paths, path):
            renewed = Entry(old.name, old.paths, old.reason)
        elif not new.paths or any(permits(new.paths, pattern) for pattern in old.paths):
            # It is for `checkpoint-1/`, say, and the new entry is for every checkpoint.
            renewed = new
        else:
            continue
        remarks = permission.remarks
        if str(old.expires) not in finding.detail:
            remarks = (f"the entry at {cite(old)} expired on {old.expires}", *remarks)
        last_day = date.today() + timedelta(RENEWAL_DAYS)
        return Permission(renewed._replace(expires=last_day.isoformat()), None, "expired", remarks)
    return permission


# Presets


def _choose_presets(refused: Sequence[Sighting], all_names: Iterable[Sighting]) -> dict[str, str]:
    """Give each refused name a preset that has it, using as few presets as will do.

    A YOLO model names `torch.nn` classes too. `ultralytics` has all of its names, so that is
    chosen first, and `torch-modules` is not needed.
    """
    waiting = {each.canonical for each in refused}
    if not waiting:
        return {}
    candidates = set(catalog.DEFAULTS)
    for name in {each.canonical for each in all_names}:
        if not catalog.presets_with(name, catalog.DEFAULTS):
            candidates.update(each for each in _presets_with(name) if not _only_borrows(each, name))

    def covered_by(preset: str) -> set[str]:
        return {name for name in waiting if preset in _presets_with(name)}

    def merit(preset: str) -> tuple[int, int]:
        """How many names it covers and, to break a tie, how much it has of their packages."""
        covered = covered_by(preset)
        sizes = _package_sizes(preset)
        return len(covered), sum(sizes[package] for package in set(map(_package_of, covered)))

    chosen: dict[str, str] = {}
    while True:
        best = max(sorted(candidates), key=merit)
        covered = covered_by(best)
        if not covered:
            return chosen
        chosen.update(dict.fromkeys(covered, best))
        waiting -= covered


def _only_borrows(preset: str, name: str) -> bool:
    """Whether a name is another library's, and so no reason for a preset: PIL's in `fastai`."""
    package = _package_of(name)
    if package in sys.stdlib_module_names:
        return True
    sizes = _package_sizes(preset)
    is_named_after_it = preset.partition("-")[0] in name.lower()
    is_a_trifle = sizes[package] < _FEW_NAMES and sizes.total() > _LARGE_PRESET
    return is_a_trifle and not is_named_after_it


@cache
def _presets_with(name: str) -> list[str]:
    """The presets that would allow a canonical name. An enum's member goes with its class."""
    presets = catalog.presets_with(name)
    owner, _, last = name.rpartition(".")
    is_member = last.isupper() and "." in owner
    if is_member and not presets:
        return catalog.presets_with(owner)
    return presets


@cache
def _package_sizes(preset: str) -> Counter[str]:
    """How many names a preset has from each top-level package."""
    return Counter(map(_package_of, catalog.preset(preset).globals))


@cache
def _packages_in_presets() -> set[str]:
    return {package for preset in catalog.names() for package in _package_sizes(preset)}


def _package_of(name: str) -> str:
    return name.partition(".")[0]
