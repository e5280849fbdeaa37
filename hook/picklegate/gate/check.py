"""One run of the gate: settle the policy, and judge the files by every way to reach them."""

from collections.abc import Callable

from picklegate.core.policy.match import Policies
from picklegate.gate import policy_choice, warnings
from picklegate.gate.checked_out import changes_attributes, failing_once_checked_out
from picklegate.gate.project import Project
from picklegate.gate.runner import Gate, Opened
from picklegate.gate.scope import Scope
from picklegate.results import Access, Options, Report


def check(
    project: Project,
    scope: Scope,
    options: Options,
    on_read: Callable[[Opened], object] | None = None,
) -> Report:
    policies, scope, notices = policy_choice.settle(project, scope, options)
    report = check_by(project, scope, policies, options.access, on_read)
    if options.no_policy:
        notices += warnings.about_remote_code(scope.view, scope.paths)
    has_changes = options.with_changes and scope.base
    is_judged_by_base = options.policy_ref and report.failed
    if has_changes or is_judged_by_base or any(each.exempts for each in notices):
        from picklegate.gate.review import Review, with_uses

        review = Review(project, scope, options.access)
        notices = list(review.explained(notices, report))
        if has_changes:
            notices = [with_uses(notice, report) for notice in notices]
            report = review.with_changes(report)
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
        if changes_attributes(scope):
            jobs = gate.jobs(scope.view, scope.view.tracked())
        left = [job for job in jobs if job.path not in results or not results[job.path].findings]
        results |= failing_once_checked_out(gate, scope, access, left)
    if pointers := [path for path in scope.paths if path.endswith((".dvc", "dvc.lock"))]:
        from picklegate.gate.dvc_outputs import dvc_outputs

        results = {
            each.path: each for each in dvc_outputs(gate, project, scope, pointers)
        } | results
    base = policies.base
    if (
        any(each.no_pickle or each.weights_only for each in (policies.own, base))
        or base.deny
        or base.strict
    ):
        from picklegate.gate.through_links import failing_through_links

        results |= dict(failing_through_links(gate, scope, access, results))
    return Report(tuple(results.values()), policies, tuple(dict.fromkeys(gate.notices)))
