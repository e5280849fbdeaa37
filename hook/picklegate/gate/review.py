"""Add to a report what the reviewer of a change wants to know. Nothing here alters a verdict.

Most of it takes a second look at some files, in another commit or by another policy. Where that
ends in an error, as when a commit cannot be fetched, the report goes without the addition.
"""

from contextlib import suppress

from picklegate.core.errors import UserError
from picklegate.core.formats.sniff import has_checkpoint_suffix
from picklegate.core.policy.danger import danger_of
from picklegate.core.policy.model import Entries, Entry, Policies, Policy, applies, wildcards_over
from picklegate.core.policy.paths import Shortlist, permits
from picklegate.core.records import Sighting
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.gate.verdicts import Gate, Verdicts
from picklegate.prose import listed
from picklegate.results import Access, Changes, Notice, Report, Verdict
from picklegate.sources import pointers
from picklegate.sources.view import View

_MOST_FILES = 1000  # to judge again for one question
_MOST_LISTED = 8
_CALLS = ("called", "irregular")  # The second is a call that could not be followed.

_InFile = tuple[str, Sighting]  # with the path of the file


def reviewed(
    project: Project, scope: Scope, access: Access, report: Report, *, with_changes: bool
) -> Report:
    reviewer = _Reviewer(project, scope, access)
    steps = [reviewer.explain_exemptions]
    if with_changes and scope.base:
        steps += [reviewer.explain_new_entries, reviewer.list_changed_globals]
    if report.policy_ref and report.failed:
        steps.append(reviewer.mark_files_awaiting_policy)
    for step in steps:
        with suppress(UserError):
            report = step(report)
    return report


class _Reviewer:
    def __init__(self, project: Project, scope: Scope, access: Access) -> None:
        self._project = project
        self._scope = scope
        # A file that is missing must show as such, or it would seem to hold nothing.
        self._access = access.starting_from(scope.base)._replace(allow_missing=False)

    def explain_exemptions(self, report: Report) -> Report:
        """Add to the notice of each new `trust` or `exclude` entry what it lets through."""
        patterns = list(dict.fromkeys(each.exempts for each in report.notices if each.exempts))
        if not patterns:
            return report
        view = self._scope.view
        paths_by_pattern: dict[str, list[str]] = {pattern: [] for pattern in patterns}
        shortlist = Shortlist([(pattern,) for pattern in patterns])
        for path in view.tracked():
            for position in shortlist.at(path):
                if permits((patterns[position],), path):
                    paths_by_pattern[patterns[position]].append(path)

        own = report.policies.own._replace(trust=(), exclude=())
        to_judge = {path for paths in paths_by_pattern.values() for path in paths[:_MOST_FILES]}
        verdicts = self._judge(view, sorted(to_judge), Policies(own, report.policies.base))
        notices = []
        for notice in report.notices:
            if notice.exempts:
                paths = paths_by_pattern[notice.exempts]
                judged = [verdicts[path] for path in paths[:_MOST_FILES]]
                effect = f"that lets through {_what_fails(judged)}"
                if len(judged) < len(paths):
                    effect += f" in the first {len(judged)} of {len(paths)} files"
                notice = _with_effect(notice, effect)
            notices.append(notice)
        return report._replace(notices=tuple(notices))

    def explain_new_entries(self, report: Report) -> Report:
        """Add to the notice of each new `allow` entry how the files use its names."""
        entries = [notice.allows for notice in report.notices if notice.allows]
        if not entries:
            return report
        # A policy can change on its own, so the checkpoints outside the change are read too.
        view = self._scope.view
        checked = {file.path for file in report.files}
        others = [path for path in view.tracked() if path not in checked]
        shortlist = Shortlist([entry.paths for entry in entries])
        covered = [
            path
            for path in filter(has_checkpoint_suffix, others)
            if any(applies(entries[position], path) for position in shortlist.at(path))
        ]
        unchanged = self._judge(view, covered[:_MOST_FILES], report.policies)

        by_name = Entries(entries)
        sightings: dict[Entry, list[_InFile]] = {entry: [] for entry in entries}
        for file in [*report.files, *unchanged.values()]:
            for sighting in file.contents.sightings:
                spellings = [sighting.canonical, *wildcards_over(sighting.dotted)]
                for entry in by_name.in_force(spellings, file.path):
                    sightings[entry].append((file.path, sighting))
        notices = []
        for notice in report.notices:
            if notice.allows:
                notice = _with_effect(notice, _how_used(notice.allows, sightings[notice.allows]))
            notices.append(notice)
        return report._replace(notices=tuple(notices))

    def list_changed_globals(self, report: Report) -> Report:
        """Give each changed file the globals that it gained and lost."""
        changed = [
            file
            for file in report.files
            if file.path in self._scope.changed and _all_globals_are_known(file)
            if file.globals or not pointers.is_plainly_other(file.path)
        ]
        if not changed:
            return report
        view = self._project.git_view(self._scope.base)
        existed = view.find([file.path for file in changed])
        # Any other setting could keep a file from being read.
        limits_only = Policies(Policy(limits=report.policies.limits._asdict()))
        earlier = self._judge(view, existed, limits_only)
        changes = {file.path: _changes(earlier.get(file.path), file) for file in changed}
        files = (file._replace(changes=changes.get(file.path)) for file in report.files)
        return report._replace(files=tuple(files))

    def mark_files_awaiting_policy(self, report: Report) -> Report:
        """Mark the failing files that the change's own policy, once merged, would pass."""
        view = self._scope.view
        proposed = self._project.policy(view)
        if proposed.text == report.policies.own.text:
            return report
        paths = view.find([file.path for file in report.failed[:_MOST_FILES]])
        verdicts = self._judge(view, paths, Policies(proposed, report.policies.base))
        passing = {path for path, verdict in verdicts.items() if not verdict.findings}
        files = (file._replace(awaits_policy=file.path in passing) for file in report.files)
        return report._replace(files=tuple(files))

    def _judge(self, view: View, paths: list[str], policies: Policies) -> Verdicts:
        view.prefetch(paths, self._access)
        gate = Gate(self._project, policies, self._access)
        return gate.judge_all(gate.jobs(view, paths))


def _all_globals_are_known(file: Verdict) -> bool:
    was_read = file.outcome in ("failed", "passed", "skipped") or bool(file.contents.not_read)
    rules = {finding.rule for finding in file.findings}
    return was_read and rules.isdisjoint(("unreadable", "content-missing"))


def _changes(earlier: Verdict | None, file: Verdict) -> Changes | None:
    """Compare a file with its earlier version, if it has one. None means that we cannot tell."""
    if earlier is None:
        return Changes(added=file.globals, removed=())
    if not _all_globals_are_known(earlier):
        return None
    added = set(file.globals).difference(earlier.globals)
    removed = set(earlier.globals).difference(file.globals)
    return Changes(added=tuple(sorted(added)), removed=tuple(sorted(removed)))


def _what_fails(verdicts: list[Verdict]) -> str:
    findings = [finding for verdict in verdicts for finding in verdict.findings]
    if not findings:
        return "nothing that would fail today"
    # The list may be cut, so names that merely lack an entry go last.
    findings.sort(key=lambda finding: finding.rule == "not-allowed")
    things = (each.name or f"a file that fails as {each.rule}" for each in findings)
    return listed(list(dict.fromkeys(things)), _MOST_LISTED)


def _how_used(entry: Entry, sightings: list[_InFile]) -> str:
    if not sightings:
        return "no checked file uses it, so whether it is called is not known"
    if not entry.name.endswith("*"):
        return f"it {_use(sightings)}"
    by_name: dict[str, list[_InFile]] = {}
    for path, sighting in sightings:
        by_name.setdefault(sighting.dotted, []).append((path, sighting))
    return "; ".join(f"{name} {_use(by_name[name])}" for name in sorted(by_name))


def _use(sightings: list[_InFile]) -> str:
    """Describe how one name is used, as in `is called by a.pkl`."""
    callers = [path for path, sighting in sightings if not sighting.uses.isdisjoint(_CALLS)]
    use = "is used, but not called"
    if callers:
        use = f"is called by {listed(list(dict.fromkeys(callers)), _MOST_LISTED)}"
    # "Not called" must not reassure anyone about a name that can run code in other ways.
    if any(danger_of(sighting) for _, sighting in sightings):
        return f"is dangerous, and {use}"
    return use


def _with_effect(notice: Notice, effect: str) -> Notice:
    return notice._replace(message=f"{notice.message}; {effect}")
