"""The records in which `suggest` tells a report how to clear the findings, and their folding."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from picklegate.core.records import Finding
from picklegate.report.wording import rank


class Fix(NamedTuple):
    """One way to clear a finding, or the like findings of many files."""

    kind: Literal["preset", "allow", "trust", "exclude", "convert", "remove", "fetch"]
    description: str
    commands: tuple[str, ...] = ()  # to run in this order
    policy: Mapping[str, list[object]] | None = None  # what it adds to the policy, as parsed YAML
    is_covered: bool = False  # a shared fix does this, so a report for people need not repeat it
    preview: tuple[str, ...] = ()  # what a shared fix would change
    paste: tuple[str, ...] = ()  # the lines with which to make that change by hand


class Failure(NamedTuple):
    """A failing file, with what there is to do about it."""

    path: str
    findings: Sequence[Finding]  # the worst first, and with remarks added to their details
    fixes: Mapping[Finding, tuple[Fix, ...]]  # in the verdict's order. Each one's come best first.
    ordinary: frozenset[Finding]  # those about names that a library's preset has
    hints: tuple[str, ...]

    @property
    def all_fixes(self) -> list[Fix]:
        """Those for the worst finding come first."""
        return [fix for finding in self.findings for fix in self.fixes[finding]]


class Fixes(NamedTuple):
    """All the fixes for one report."""

    failures: Mapping[str, Failure] = {}  # by path
    shared: tuple[Fix, ...] = ()  # each deals with many files at once
    notes: tuple[str, ...] = ()  # what to know before following any of them


class Error(NamedTuple):
    """The files that fail alike, as the checkpoints of one run do. People read of them once."""

    paths: list[str]
    worst: Finding
    unusual: list[Finding]  # for a person to look at, the worst first. Each file has all of them.
    ordinary: list[Finding]  # one for each name that a preset has, from any of the files
    scripted: list[Finding]  # likewise for TorchScript's classes
    hints: tuple[str, ...]
    steps: dict[str, list[str]]  # the commands that no shared fix covers, by their description


def fold(failures: Iterable[Failure]) -> list[Error]:
    """The worst comes first. An error's files differ only in names that the same fix allows."""
    groups: dict[Hashable, list[Failure]] = {}
    for failure in failures:
        unusual = tuple((each.rule, each.name, each.detail) for each in _unusual(failure))
        presets = frozenset(fix.commands for fix in failure.all_fixes if fix.kind == "preset")
        groups.setdefault((unusual, presets, failure.hints), []).append(failure)
    errors = map(_as_error, groups.values())
    return sorted(errors, key=lambda error: (rank(error.worst), not error.unusual))


def _as_error(group: list[Failure]) -> Error:
    ordinary: dict[str | None, Finding] = {}
    scripted: dict[str | None, Finding] = {}
    commands: dict[str, list[str]] = {}
    for failure in group:
        for finding in failure.fixes:
            if finding in failure.ordinary:
                ordinary.setdefault(finding.name, finding)
            elif _is_scripted(finding):
                scripted.setdefault(finding.name, finding)
        for fix in failure.all_fixes:
            if not fix.is_covered:
                commands.setdefault(fix.description, []).extend(fix.commands)
    first = group[0]
    return Error(
        paths=[failure.path for failure in group],
        worst=first.findings[0],
        unusual=_unusual(first),
        ordinary=list(ordinary.values()),
        scripted=list(scripted.values()),
        hints=first.hints,
        steps={description: list(dict.fromkeys(each)) for description, each in commands.items()},
    )


def _unusual(failure: Failure) -> list[Finding]:
    findings = failure.findings
    return [each for each in findings if each not in failure.ordinary and not _is_scripted(each)]


def _is_scripted(finding: Finding) -> bool:
    is_plain = finding.rule == "not-allowed" and not finding.detail
    return is_plain and (finding.name or "").startswith("__torch__.")
