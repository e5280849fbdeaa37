"""One run of the gate: settle the policy, and judge the files by every way to reach them."""

from collections.abc import Callable, Iterator

from picklegate.core.exemption import Treatment
from picklegate.core.policy.match import Policies
from picklegate.gate import policy_choice
from picklegate.gate.project import Project
from picklegate.gate.runner import Gate, Job, Opened
from picklegate.gate.scope import Scope
from picklegate.results import Access, FileResult, Notice, Options, Report
from picklegate.sources.git.view import is_attributes_file
from picklegate.sources.view import NOT_OPENED

Results = dict[str, FileResult]


def check(
    project: Project,
    scope: Scope,
    options: Options,
    on_read: Callable[[Opened], object] | None = None,
) -> Report:
    policies, scope, notices = policy_choice.settle(project, scope, options)
    report = check_by(project, scope, policies, options.access, on_read)
    has_changes = options.with_changes and scope.base
    is_judged_by_base = options.policy_ref and report.failed
    if has_changes or is_judged_by_base or any(each.exempts for each in notices):
        from picklegate.gate.review import Review

        review = Review(project, scope, options.access)
        notices = list(review.explained(notices, report))
        report = review.with_changes(report) if has_changes else report
        report = review.with_own_policy(report) if is_judged_by_base else report
    return report._replace(
        notices=(*notices, *report.notices),
        policy_ref=options.policy_ref,
        ignores_policy=options.no_policy,
    )


def check_by(
    project: Project,
    scope: Scope,
    policies: Policies,
    access: Access,
    on_read: Callable[[Opened], object] | None = None,
) -> Report:
    access = access._replace(lfsconfig_from=scope.base or access.lfsconfig_from)
    gate = Gate(project, policies, access, on_read)
    jobs = gate.jobs(scope.view, scope.paths)
    takes_all = access.fetch == "all" or (access.fetch_blobs and scope.base)
    wanted = (job for job in jobs if takes_all or not gate.may_go_unread(job))
    scope.view.prefetch((job.path for job in wanted if job.treatment.is_read), access)
    results = {result.path: result for result in gate.judge_all(jobs)}
    if scope.view.is_recorded:
        if _changes_attributes(scope):
            jobs = gate.jobs(scope.view, scope.view.tracked())
        left = [job for job in jobs if job.path not in results or not results[job.path].findings]
        results |= _failing_once_checked_out(gate, scope, access, left)
    if pointers := [path for path in scope.paths if path.endswith((".dvc", "dvc.lock"))]:
        results = {
            each.path: each for each in _dvc_outputs(gate, project, scope, pointers)
        } | results
    base = policies.base
    if policies.own.no_pickle or base.no_pickle or base.deny or base.strict:
        results |= dict(_failing_through_links(gate, scope, access, results))
    return Report(tuple(results.values()), policies, tuple(dict.fromkeys(gate.notices)))


def _dvc_outputs(
    gate: Gate, project: Project, scope: Scope, pointers: list[str]
) -> list[FileResult]:
    from picklegate.sources.dvc import DvcView

    view = DvcView(project.root, scope.view)
    for pointer in pointers:
        try:
            view.add(pointer)
        except NOT_OPENED as error:
            if gate.treatment(pointer).is_read:
                gate.notices.append(Notice("content-missing", f"not read: {error}", pointer))
    # What is on disk and was asked for is judged as it is.
    asked = set(scope.paths)
    return gate.judge_all(gate.jobs(view, (path for path in view.outputs if path not in asked)))


def _changes_attributes(scope: Scope) -> bool:
    return any(map(is_attributes_file, scope.changed))


def _failing_once_checked_out(gate: Gate, scope: Scope, access: Access, jobs: list[Job]) -> Results:
    jobs = [job for job in jobs if job.treatment.is_read]
    failing: Results = {}
    if not jobs:
        return failing
    stored = list(dict.fromkeys(job.stored_at for job in jobs))
    with scope.view.checked_out(stored, access) as (checkout, chosen):
        rewritten = set(chosen)
        again = [job._replace(view=checkout) for job in jobs if job.stored_at in rewritten]
        for result in gate.judge_all(again):
            # Line ends turn an honest text pickle's names into junk that nothing can import.
            if findings := tuple(each for each in result.findings if each.cause != "line-ends"):
                note = "once checked out, as .gitattributes rewrites it"
                failing[result.path] = _noted(result._replace(findings=findings), note)
    return failing


def _failing_through_links(
    gate: Gate, scope: Scope, access: Access, results: Results
) -> Iterator[tuple[str, FileResult]]:
    """A link has no content of its own, but puts another file where it may be forbidden."""
    from picklegate.sources.links import aliases

    jobs, in_scope = [], set(scope.paths)
    takes_all = _changes_attributes(scope) or not in_scope.isdisjoint(scope.view.links())
    for path, file in aliases(scope.view):
        base, own, *_ = gate.treatment(path)
        treatment = Treatment(base, own if own == "no-pickle" else "nothing", "excluded")
        has_failed = path in results and results[path].findings
        if treatment.is_read and not has_failed and (takes_all or file in in_scope):
            jobs.append(Job(path, scope.view, file, treatment))
    scope.view.prefetch((job.stored_at for job in jobs), access)
    rewritten = (
        _failing_once_checked_out(gate, scope, access, jobs) if scope.view.is_recorded else {}
    )
    for job, recorded in zip(jobs, gate.judge_all(jobs), strict=True):
        if (result := rewritten.get(job.path, recorded)).findings:
            yield job.path, _noted(result, f"a link leads from here to {job.stored_at}")


def _noted(result: FileResult, note: str) -> FileResult:
    findings = (
        each._replace(detail="; ".join(filter(None, (each.detail, note))))
        for each in result.findings
    )
    return result._replace(findings=tuple(findings))
