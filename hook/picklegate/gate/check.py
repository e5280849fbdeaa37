"""One run of the gate: settle the policy, judge the files, and work out the fixes."""

from collections.abc import Iterator

from picklegate.core.policy.match import Rules
from picklegate.core.policy.patterns import matches
from picklegate.gate import policy_choice
from picklegate.gate.files import NO_PICKLE, Gate
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.results import Access, FileResult, Options, Report
from picklegate.sources import pointers
from picklegate.sources.views import GitView

_REWRITTEN = "once checked out, as .gitattributes rewrites it"


def run(project: Project, scope: Scope, options: Options) -> Report:
    rules, scope, notices = policy_choice.settle(project, scope, options)
    access = options.access
    if scope.recorded:
        scope.recorded.prefetch((p for p in scope.paths if _is_wanted(p, rules, access)), access)
    gate = Gate(project, scope, rules, access)
    results = {result.path: result for result in gate.run()}
    results |= dict(_failing_once_checked_out(project, scope, rules, access, results))
    report = Report(tuple(results.values()), (*notices, *gate.notices))
    if not report.failed:
        return report
    from picklegate.fixes.fixer import with_fixes

    return with_fixes(report, project, rules)


def _is_wanted(path: str, rules: Rules, access: Access) -> bool:
    if access.fetch != "all" and pointers.is_plainly_other(path):
        return False
    return rules.floor_reaches(path) or not matches(rules.policy.exclude, path)


def _failing_once_checked_out(
    project: Project, scope: Scope, rules: Rules, access: Access, results: dict[str, FileResult]
) -> Iterator[tuple[str, FileResult]]:
    view = scope.view
    if not isinstance(view, GitView):
        return
    has_new_attributes = any(map(_is_attributes_file, scope.changed))
    seemed_clean = [
        path
        for path in (view.find() if has_new_attributes else scope.paths)
        if (result := results.get(path)) is None
        or (result.reason in (None, NO_PICKLE) and not result.findings)
    ]
    if not seemed_clean:
        return
    from picklegate.sources.git.checkout import rewritten

    view.prefetch(filter(_is_attributes_file, view.listing), access)
    with rewritten(view, seemed_clean) as (checkout, chosen):
        for result in Gate(project, Scope(checkout, chosen, scope.base), rules, access).run():
            findings = tuple(
                each._replace(detail="; ".join(filter(None, (each.detail, _REWRITTEN))))
                for each in result.findings
                # Line ends turn an honest text pickle's names into junk that nothing can import.
                if "\r" not in (each.name or "")
            )
            if findings:
                yield result.path, result._replace(findings=findings)


def _is_attributes_file(path: str) -> bool:
    return path.rpartition("/")[2].lower() == ".gitattributes"
