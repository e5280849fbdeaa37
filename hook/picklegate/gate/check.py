"""One run of the gate: settle the policy, and judge the files by every way to reach them."""

from picklegate.core.policy.match import Policies
from picklegate.gate import policy_choice, warnings
from picklegate.gate.checked_out import Results, changes_attributes, failing_once_checked_out
from picklegate.gate.project import Project
from picklegate.gate.runner import Gate, Job, OnRead
from picklegate.gate.scope import Scope
from picklegate.results import Access, Options, Report


def check(
    project: Project, scope: Scope, options: Options, on_read: OnRead | None = None
) -> Report:
    """Judge the files in scope by the policies that the options call for."""
    policies, scope, notices = policy_choice.settle(project, scope, options)
    report = check_by(project, scope, policies, options.access, on_read)
    if options.no_policy:
        notices += warnings.about_remote_code(scope.view, scope.paths)
    report = report._replace(
        notices=(*notices, *report.notices),
        policy_ref=options.policy_ref,
        ignores_policy=options.no_policy,
    )
    return _reviewed(project, scope, options, report)


def _reviewed(project: Project, scope: Scope, options: Options, report: Report) -> Report:
    """Add what a reviewer wants to know. Most runs need none of it, and save the import."""
    adds_exemptions = any(notice.exempts for notice in report.notices)
    lists_changes = options.with_changes and scope.base is not None
    fails_by_older_policy = options.policy_ref and report.failed
    if not (adds_exemptions or lists_changes or fails_by_older_policy):
        return report

    from picklegate.gate import review

    reviewer = review.Reviewer(project, scope, options.access)
    if adds_exemptions:
        report = reviewer.explain_exemptions(report)
    if lists_changes:
        report = reviewer.explain_new_entries(report)
        report = reviewer.list_changed_globals(report)
    if fails_by_older_policy:
        report = reviewer.mark_files_awaiting_policy(report)
    return report


def check_by(
    project: Project,
    scope: Scope,
    policies: Policies,
    access: Access,
    on_read: OnRead | None = None,
) -> Report:
    """Judge the files in scope by the given policies.

    A loader can meet other bytes, or another path, than git records. So files are also judged as
    a checkout rewrites them, behind DVC's pointers, and under the paths that links give them.
    """
    access = access.starting_from(scope.base)
    gate = Gate(project, policies, access, on_read)
    jobs = gate.jobs(scope.view, scope.paths)
    _prefetch(gate, scope, access, jobs)
    results = {result.path: result for result in gate.judge_all(jobs)}

    if scope.view.is_recorded:
        results |= _failing_after_checkout(gate, scope, access, jobs, results)

    if any(path.endswith((".dvc", "dvc.lock", "dvc.yaml")) for path in scope.paths):
        from picklegate.gate.dvc_outputs import dvc_results

        results |= dvc_results(gate, project, scope, access, results)

    if _links_matter(policies):
        from picklegate.gate.through_links import link_failures

        results |= link_failures(gate, project, scope, access, results)

    # A file that was judged twice has given its warnings twice.
    notices = tuple(dict.fromkeys(gate.notices))
    return Report(tuple(results.values()), policies, notices)


def _prefetch(gate: Gate, scope: Scope, access: Access, jobs: list[Job]) -> None:
    """Have a partial clone get the blobs that it lacks, in one request."""
    is_a_change_in_the_action = access.fetch_blobs and scope.base
    takes_any_suffix = access.fetch == "all" or is_a_change_in_the_action
    wanted = (
        job.path
        for job in jobs
        if job.treatment.is_read and (takes_any_suffix or not gate.may_go_unread(job))
    )
    scope.view.prefetch(wanted, access)


def _failing_after_checkout(
    gate: Gate, scope: Scope, access: Access, jobs: list[Job], results: Results
) -> Results:
    if changes_attributes(scope):
        # New attributes can rewrite files that the change does not touch.
        jobs = gate.jobs(scope.view, scope.view.tracked())
    failed = {path for path, result in results.items() if result.findings}
    others = [job for job in jobs if job.path not in failed]
    return failing_once_checked_out(gate, scope, access, others)


def _links_matter(policies: Policies) -> bool:
    """Tell whether a file could pass under its own path and fail under another."""
    own = policies.own
    base = policies.base
    guards_paths = own.no_pickle or own.weights_only or base.no_pickle or base.weights_only
    return bool(guards_paths or base.deny or base.strict)
