"""Add to a report what the reviewer of a change wants to know. Nothing here alters a verdict.

Most of it takes a second look at some files, in another commit or by another policy. Where that
ends in an error, as when a commit cannot be fetched, the report goes without the addition.
"""

from picklegate.core.errors import UserError
from picklegate.core.formats.sniff import has_checkpoint_suffix
from picklegate.core.policy.match import Entries, Policies, applies, wildcards_over
from picklegate.core.policy.model import Entry, Policy
from picklegate.core.policy.patterns import matches
from picklegate.core.sightings import Sighting
from picklegate.core.uses import danger_of
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.gate.verdicts import Gate
from picklegate.results import Access, Changes, Notice, Report, Verdict
from picklegate.sources import pointers
from picklegate.sources.view import View

_MOST_FILES = 1000  # to judge again for one question
_MOST_LISTED = 8
_CALLS = ("called", "irregular")  # The second is a call that could not be followed.

_InFile = tuple[str, Sighting]  # with the path of the file


class Reviewer:
    """Answers the questions that need files to be judged again."""

    def __init__(self, project: Project, scope: Scope, access: Access) -> None:
        self._project = project
        self._scope = scope
        # A file that is missing must show as such, or it would seem to hold nothing.
        self._access = access.starting_from(scope.base)._replace(allow_missing=False)

    def list_changed_globals(self, report: Report) -> Report:
        """Give each changed file the globals that it gained and lost."""
        changed = [file for file in report.files if self._is_worth_comparing(file)]
        if not changed:
            return report
        try:
            earlier = self._read_at_base(changed, report.policies)
        except UserError:
            return report
        changes = {file.path: _changes(earlier.get(file.path), file) for file in changed}
        files = (file._replace(changes=changes.get(file.path)) for file in report.files)
        return report._replace(files=tuple(files))

    def _is_worth_comparing(self, file: Verdict) -> bool:
        if file.path not in self._scope.changed or not _all_globals_are_known(file):
            return False
        return bool(file.globals) or not pointers.is_plainly_other(file.path)

    def _read_at_base(self, files: list[Verdict], policies: Policies) -> dict[str, Verdict]:
        """Read the versions that the change starts from, of those files that existed then."""
        view = self._project.git_view(self._scope.base)
        existed = set(view.tracked())
        paths = [file.path for file in files if file.path in existed]
        # Any other setting could keep a file from being read.
        limits_only = Policies(Policy(limits=policies.limits._asdict()))
        return {result.path: result for result in self._judge(view, paths, limits_only)}

    def mark_files_awaiting_policy(self, report: Report) -> Report:
        """Mark the failing files that the change's own policy, once merged, would pass."""
        try:
            passing = self._passing_by_proposed_policy(report)
        except UserError:
            return report
        files = (file._replace(awaits_policy=file.path in passing) for file in report.files)
        return report._replace(files=tuple(files))

    def _passing_by_proposed_policy(self, report: Report) -> set[str]:
        view = self._scope.view
        proposed = self._project.policy(view)
        if proposed.text == report.policies.own.text:
            return set()
        paths = view.find([file.path for file in report.failed[:_MOST_FILES]])
        results = self._judge(view, paths, Policies(proposed, report.policies.base))
        return {result.path for result in results if not result.findings}

    def explain_exemptions(self, report: Report) -> Report:
        """Add to the notice of each new `trust` or `exclude` entry what it lets through."""
        own = report.policies.own._replace(trust=(), exclude=())
        without_exemptions = Policies(own, report.policies.base)
        notices = (self._explained(notice, without_exemptions) for notice in report.notices)
        return report._replace(notices=tuple(notices))

    def _explained(self, notice: Notice, without_exemptions: Policies) -> Notice:
        if not notice.exempts:
            return notice
        view = self._scope.view
        try:
            paths = [path for path in view.tracked() if matches((notice.exempts,), path)]
            results = self._judge(view, paths[:_MOST_FILES], without_exemptions)
        except UserError:
            return notice
        effect = f"that lets through {_what_fails(results)}"
        if len(results) < len(paths):
            effect += f" in the first {len(results)} of {len(paths)} files"
        return _with_effect(notice, effect)

    def explain_new_entries(self, report: Report) -> Report:
        """Add to the notice of each new `allow` entry how the files use its names."""
        entries = [notice.allows for notice in report.notices if notice.allows]
        if not entries:
            return report
        files = [*report.files, *self._unchanged_checkpoints(entries, report)]
        sightings = [
            (file.path, sighting) for file in files for sighting in file.contents.sightings
        ]
        notices = []
        for notice in report.notices:
            if notice.allows:
                notice = _with_effect(notice, _how_used(notice.allows, sightings))
            notices.append(notice)
        return report._replace(notices=tuple(notices))

    def _unchanged_checkpoints(self, entries: list[Entry], report: Report) -> list[Verdict]:
        """Read what the entries cover outside the change, since a policy can change on its own."""
        view = self._scope.view
        checked = {file.path for file in report.files}
        try:
            others = [path for path in view.tracked() if path not in checked]
            covered = [
                path
                for path in filter(has_checkpoint_suffix, others)
                if any(applies(entry, path) for entry in entries)
            ]
            return self._judge(view, covered[:_MOST_FILES], report.policies)
        except UserError:
            return []

    def _judge(self, view: View, paths: list[str], policies: Policies) -> list[Verdict]:
        view.prefetch(paths, self._access)
        gate = Gate(self._project, policies, self._access)
        return gate.judge_all(gate.jobs(view, paths))


def _all_globals_are_known(file: Verdict) -> bool:
    was_read = file.outcome in ("failed", "passed", "skipped")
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


def _what_fails(results: list[Verdict]) -> str:
    findings = [finding for result in results for finding in result.findings]
    # The list may be cut, so names that merely lack an entry go last.
    findings.sort(key=lambda finding: finding.rule == "not-allowed")
    things = (each.name or f"a file that fails as {each.rule}" for each in findings)
    return _listed(list(dict.fromkeys(things))) or "nothing that would fail today"


def _how_used(entry: Entry, sightings: list[_InFile]) -> str:
    entries = Entries([entry])
    by_name: dict[str, list[_InFile]] = {}
    for path, sighting in sightings:
        spellings = [sighting.canonical, *wildcards_over(sighting.dotted)]
        if any(entries.in_force(spellings, path)):
            by_name.setdefault(sighting.dotted, []).append((path, sighting))

    if not by_name:
        return "no checked file uses it, so whether it is called is not known"
    if not entry.name.endswith("*"):
        return f"it {_use([each for group in by_name.values() for each in group])}"
    return "; ".join(f"{name} {_use(by_name[name])}" for name in sorted(by_name))


def _use(sightings: list[_InFile]) -> str:
    """Describe how one name is used, as in `is called by a.pkl`."""
    callers = [path for path, sighting in sightings if not sighting.uses.isdisjoint(_CALLS)]
    use = "is used, but not called"
    if callers:
        use = f"is called by {_listed(list(dict.fromkeys(callers)))}"
    # "Not called" must not reassure anyone about a name that can run code in other ways.
    if any(danger_of(sighting) for _, sighting in sightings):
        return f"is dangerous, and {use}"
    return use


def _with_effect(notice: Notice, effect: str) -> Notice:
    return notice._replace(message=f"{notice.message}; {effect}")


def _listed(items: list[str]) -> str:
    listed = ", ".join(items[:_MOST_LISTED])
    if len(items) > _MOST_LISTED:
        listed += f" and {len(items) - _MOST_LISTED} more"
    return listed
