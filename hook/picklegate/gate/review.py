"""What a reviewer wants to know of a change. Nothing here can fail a file, or pass one."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from picklegate.core.errors import UserError
from picklegate.core.names import canonical
from picklegate.core.policy.match import Entries, Policies, wildcards_over
from picklegate.core.policy.model import Policy
from picklegate.core.policy.patterns import matches
from picklegate.gate.project import Project
from picklegate.gate.runner import Gate
from picklegate.gate.scope import Scope
from picklegate.results import Access, Changes, FileResult, Notice, Report
from picklegate.sources import pointers
from picklegate.sources.view import View

_MOST_FILES = 1000
_MOST_NAMES = 8
_INCOMPLETE = ("unreadable", "content-missing")


class Review:
    def __init__(self, project: Project, scope: Scope, access: Access) -> None:
        self._project, self._scope = project, scope
        self._access = access._replace(lfsconfig_from=scope.base or access.lfsconfig_from)

    def with_changes(self, report: Report) -> Report:
        """Give each changed file the globals that it gained and lost."""
        changed = [
            file
            for file in report.files
            if file.path in self._scope.changed and _is_known(file)
            if file.globals or not pointers.is_plainly_other(file.path)
        ]
        before = self._project.git_view(self._scope.base)
        changes = {}
        with suppress(UserError):
            existed = set(before.tracked()) if changed else set()
            paths = [file.path for file in changed if file.path in existed]
            bare = Policies(Policy(limits=report.policies.limits._asdict()))
            old = {each.path: each for each in self._judge(before, paths, bare)}
            for file in changed:
                if file.path not in old or _is_known(old[file.path]):
                    was, now = set(old[file.path].globals if file.path in old else ()), file.globals
                    added = tuple(name for name in now if name not in was)
                    changes[file.path] = Changes(added, tuple(sorted(was.difference(now))))
        files = (file._replace(changes=changes.get(file.path)) for file in report.files)
        return report._replace(files=tuple(files))

    def with_own_policy(self, report: Report) -> Report:
        """Mark the failing files that the change's own policy would pass."""
        view, passing = self._scope.view, set()
        with suppress(UserError):
            own = self._project.policy(view)
            if own.text != report.policies.own.text:
                paths = view.find([file.path for file in report.failed][:_MOST_FILES])
                results = self._judge(view, paths, Policies(own, report.policies.base))
                passing = {each.path for each in results if not each.findings}
        files = (file._replace(awaits_policy=file.path in passing) for file in report.files)
        return report._replace(files=tuple(files))

    def explained(self, notices: Iterable[Notice], report: Report) -> Iterator[Notice]:
        """Say what each new `trust` or `exclude` entry lets through."""
        own, base = report.policies.own, report.policies.base
        unexempted = Policies(own._replace(trust=(), exclude=()), base)
        for notice in notices:
            if notice.exempts:
                with suppress(UserError):
                    tracked = self._scope.view.tracked()
                    paths = [path for path in tracked if matches((notice.exempts,), path)]
                    results = self._judge(self._scope.view, paths[:_MOST_FILES], unexempted)
                    effect = _let_through(results, len(paths))
                    notice = notice._replace(message=f"{notice.message}; {effect}")
            yield notice

    def _judge(self, view: View, paths: list[str], policies: Policies) -> list[FileResult]:
        view.prefetch(paths, self._access)
        gate = Gate(self._project, policies, self._access._replace(allow_missing=False))
        return gate.judge_all(gate.jobs(view, paths))


def with_uses(notice: Notice, report: Report) -> Notice:
    """Add to the notice of a new `allow` entry whether the checked files call what it allows."""
    entry = notice.allows
    if entry is None:
        return notice
    entries = Entries([entry])
    callers: dict[str, list[str]] = {}  # the paths that call each name
    for file in report.files:
        for name in sorted(file.called.union(file.globals)):
            keys = [canonical(name), *wildcards_over(name)]
            if any(entries.in_force(keys, file.path)):
                paths = callers.setdefault(name, [])
                if name in file.called:
                    paths.append(file.path)

    uses = []
    for name, paths in callers.items():
        subject = name if entry.name.endswith("*") else "it"
        if paths:
            uses.append(f"{subject} is called by {_listed(paths)}")
        else:
            uses.append(f"{subject} is used, but not called")
    effect = "; ".join(uses) or "no checked file uses it, so whether it is called is not known"
    return notice._replace(message=f"{notice.message}; {effect}")


def _listed(items: list[str]) -> str:
    listed = ", ".join(items[:_MOST_NAMES])
    if len(items) > _MOST_NAMES:
        listed += f" and {len(items) - _MOST_NAMES} more"
    return listed


def _is_known(file: FileResult) -> bool:
    """Whether its globals are all listed."""
    was_read = file.outcome in ("failed", "passed", "skipped")
    return was_read and not any(each.rule in _INCOMPLETE for each in file.findings)


def _let_through(results: list[FileResult], matching: int) -> str:
    findings = [finding for result in results for finding in result.findings]
    findings.sort(key=lambda finding: finding.rule == "not-allowed")
    things = list(dict.fromkeys(each.name or f"a file that is {each.rule}" for each in findings))
    listed = ", ".join(things[:_MOST_NAMES])
    listed += f" and {len(things) - _MOST_NAMES} more" * (len(things) > _MOST_NAMES)
    among = f" in the first {len(results)} of {matching} files" * (len(results) < matching)
    return f"that lets through {listed or 'nothing that would fail today'}{among}"
