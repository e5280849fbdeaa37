"""Deciding which pickles `fix --convert` replaces, and why it leaves the others alone."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from picklegate.convert.advice.offers import Adviser, Offer
from picklegate.convert.advice.trials import ruling_of
from picklegate.convert.read import naming
from picklegate.convert.read.files import Files
from picklegate.convert.stale import later_conversion
from picklegate.core.policy import patterns
from picklegate.core.policy.match import Policies
from picklegate.core.records import Finding
from picklegate.gate.check import check_by
from picklegate.gate.project import Project
from picklegate.gate.runner import Opened
from picklegate.gate.scope import Scope
from picklegate.results import Access
from picklegate.shell import Shell
from picklegate.sources.disk_view import DiskView
from picklegate.swap.history import History
from picklegate.swap.index import Index


class Swap(NamedTuple):
    """One conversion that takes the place of its pickle."""

    offer: Offer
    outdated: tuple[str, ...]  # earlier outputs, which are replaced or deleted
    needs_lfs: tuple[str, ...] = ()  # outputs to put in Git LFS, because the pickle is there

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys([*self.offer.inputs, *self.offer.outputs, *self.outdated]))


class Failure(NamedTuple):
    """A conversion that is called for, and cannot be made."""

    path: str  # the pickle, or its shard index
    inputs: tuple[str, ...]
    cause: str


class Plan:
    """What one `fix --convert` is to do. A swap can still fail while it is being written."""

    def __init__(self) -> None:
        self.swaps: list[Swap] = []
        self.failures: list[Failure] = []
        self.ignored: list[Offer] = []  # not made, because git ignores the pickle
        self.converted_before: list[str] = []  # pickles that the policy should go on refusing

    def paths(self) -> list[str]:
        """Each file that the swaps create, replace or delete."""
        return [path for swap in self.swaps for path in swap.paths]

    def left_alone(self) -> set[str]:
        """The pickles that should have been converted. The policy must not admit them instead."""
        failed = {path for failure in self.failures for path in failure.inputs}
        return failed | {path for offer in self.ignored for path in offer.inputs}

    def fail(self, offer: Offer, cause: str) -> None:
        self.swaps = [swap for swap in self.swaps if swap.offer is not offer]
        self.failures.append(Failure(offer.path, offer.inputs, cause))


class Planner:
    """Makes one plan, by asking the adviser about each pickle and git about each path."""

    def __init__(self, project: Project, index: Index, files: Files, policies: Policies) -> None:
        self._project = project
        self._index = index
        self._policies = policies
        self._files = files
        self._shell = Shell(project)
        self._history = History(index, files)
        self._adviser = Adviser(files, is_thorough=True, may_unwrap=False)
        self._offers: dict[str, Offer] = {}
        self._forced: set[str] = set()  # the offers for pickles that the policy refuses
        self._plan = Plan()

    def plan(self, paths: Sequence[str], *, with_earlier: bool) -> Plan:
        """Plan the swaps for these files.

        With `with_earlier`, the plan also covers every pickle that was converted before.
        """
        self._consult(paths)
        asked_for = set(self._offers)
        if with_earlier:
            self._plan.converted_before = list(self._history.converted_pickles)
            self._consult(sorted(set(self._saved_again()).difference(paths)))
        swaps = []
        for offer in self._offers.values():
            outdated = self._history.outdated_by(offer)
            # However the new pickle stands with git, a tracked conversion must not go stale.
            refreshes_tracked = any(path in self._index.entries for path in outdated)
            is_addable = all(map(self._shell.is_addable, offer.inputs))
            if refreshes_tracked or (is_addable and offer.path in asked_for):
                swaps.append(Swap(offer, tuple(outdated)))
            elif offer.path in asked_for:
                self._plan.ignored.append(offer)
        self._accept(swaps)
        return self._plan

    def _saved_again(self) -> list[str]:
        """Untracked files that may be new versions of pickles which were converted."""
        forbidden = self._policies.own.no_pickle
        return [
            path
            for path in self._index.untracked_beside_tracked()
            if patterns.matches(forbidden, path) or self._history.conversion_of(path)
        ]

    def _consult(self, paths: Sequence[str]) -> None:
        """Collect the offers for the files as they are on disk, since those are what changes."""
        disk = DiskView(self._project.root)
        on_disk = Scope(disk, disk.find(paths))
        check_by(self._project, on_disk, self._policies, Access(allow_missing=True), self._consider)

    def _consider(self, opened: Opened) -> None:
        if not opened.contents.has_pickle:
            return
        path = opened.result.path
        findings = opened.result.findings
        stale = self._history.conversion_of(path)
        if stale and opened.result.outcome in ("passed", "failed"):
            # An earlier release wrote no policy. Act as if it had listed this file.
            findings = (*findings, Finding("pickle-forbidden", "it was converted before"))
        is_forced = ruling_of(findings).leaves_no_choice
        if not is_forced:
            findings = ()  # the adviser then tries only conversions that need no change of code
        advice = self._adviser.consult(
            path, opened.blob, opened.contents, findings, opened.allows_pickle
        )
        offer = advice.offer
        if offer and offer.is_automatic:
            self._offers[offer.path] = offer
            if is_forced:
                self._forced.add(offer.path)
            return
        stale = stale or self._history.plain_copy_of(path)
        if stale and is_forced:
            cause = f"no conversion can stand in for it now, so {stale} may be out of date"
            self._plan.failures.append(Failure(path, (path,), cause))

    def _accept(self, swaps: list[Swap]) -> None:
        """Put each swap in the plan, or else the reason why it cannot be made."""
        outputs = [path for swap in swaps for path in swap.offer.outputs]
        inputs = [swap.offer.inputs[0] for swap in swaps]
        ignored = self._index.ignored(outputs)
        attributes = self._index.attributes([*inputs, *outputs], ["filter"])
        filters = {path: found["filter"] for path, found in attributes.items()}
        claims = Counter(name for swap in swaps for name in _claimed_by(swap.offer))
        for swap in swaps:
            needs_lfs = _outputs_outside_lfs(swap.offer, filters)
            cause = (
                _clash(swap.offer, claims)
                or self._objection_from_git(swap, ignored)
                or _objection_to_lfs(needs_lfs, filters)
                or self._file_in_the_way(swap)
                or self._newer_conversion(swap)
            )
            if cause:
                self._plan.fail(swap.offer, cause)
            else:
                self._plan.swaps.append(swap._replace(needs_lfs=needs_lfs))

    def _objection_from_git(self, swap: Swap, ignored: set[str]) -> str | None:
        for path in swap.paths:
            location = self._project.location(path)
            if os.path.islink(location):
                return f"{path} is a link; convert the file that it leads to"
            if os.path.isdir(location):
                return f"the folder {path} is in the way; move it first"
            if path in ignored:
                return f"git would ignore {path}; change .gitignore, so that it can be committed"
            if self._index.hides_changes(path):
                return f"{path} is marked skip-worktree or assume-unchanged in git; clear the mark"
        return None

    def _file_in_the_way(self, swap: Swap) -> str | None:
        """An earlier output is replaced if it bears our mark, or if the policy has chosen so.

        The policy has if it refuses the pickle. But a pickle that is committed already may be the
        older of the two, so then only the mark counts.
        """
        offer = swap.offer
        is_new = not all(map(self._index.is_as_committed, offer.inputs))
        theirs = [
            path for path in swap.outdated if self._history.is_from_another_model(path, offer)
        ]
        if not (offer.path in self._forced and is_new):
            theirs += self._history.unmarked(offer, swap.outdated)
        if theirs:
            return f"{theirs[0]} is in the way; delete whichever of the two is out of date"
        return None

    def _newer_conversion(self, swap: Swap) -> str | None:
        """A pickle that was left lying must not replace a conversion that was pulled since."""
        later = later_conversion(swap.offer, swap.outdated, self._files)
        if later:
            return f"{later} is newer, and differs; delete whichever of the two is out of date"
        return None


def _claimed_by(offer: Offer) -> set[str]:
    """Its outputs' names. Shards also claim the name that the model has as a single file."""
    return {naming.unsharded(path) for path in offer.outputs}


def _clash(offer: Offer, claims: Counter[str]) -> str | None:
    shared = sorted(name for name in _claimed_by(offer) if claims[name] > 1)
    if shared:
        return f"another pickle would become {shared[0]} too; delete or rename one of them"
    return None


def _outputs_outside_lfs(offer: Offer, filters: dict[str, str]) -> tuple[str, ...]:
    """The outputs that should follow their pickle into Git LFS. JSON is better as text."""
    if filters[offer.inputs[0]] != "lfs":
        return ()
    binary = [path for path in offer.outputs if not path.endswith(".json")]
    return tuple(path for path in binary if filters[path] != "lfs")


def _objection_to_lfs(needs_lfs: Sequence[str], filters: dict[str, str]) -> str | None:
    for path in needs_lfs:
        if filters[path] != "unspecified":
            return f"it is in Git LFS, but a `filter` attribute keeps {path} out; remove that"
    return None
