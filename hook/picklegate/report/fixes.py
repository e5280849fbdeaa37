"""The records in which `suggest` tells `report` how to clear the findings."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from picklegate.core.records import Finding

FixKind = Literal["preset", "allow", "trust", "exclude", "convert", "remove", "fetch"]


class Fix(NamedTuple):
    """One way to clear a finding, or the like findings of many files."""

    kind: FixKind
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
        return [fix for each in self.fixes.values() for fix in each]


class Fixes(NamedTuple):
    """All the fixes for one report."""

    failures: Mapping[str, Failure] = {}  # by path
    shared: tuple[Fix, ...] = ()  # each deals with many files at once
    notes: tuple[str, ...] = ()  # what to know before following any of them
