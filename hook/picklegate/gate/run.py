"""One run of the gate: settle the policy, and judge the files by every way to reach them."""

from collections.abc import Iterator

from picklegate.core.errors import UserError
from picklegate.core.policy.match import Policies
from picklegate.core.policy.model import Entry, Policy, Trust, days_left
from picklegate.gate import policy_changes, warnings
from picklegate.gate.checked_out import Results, changes_attributes, failing_once_checked_out
from picklegate.gate.project import Project, read_policy
from picklegate.gate.scope import Scope
from picklegate.gate.verdicts import Gate, Job
from picklegate.results import OFFLINE, Access, Notice, Report
from picklegate.sources.disk_view import DiskView
from picklegate.sources.view import View

_EXPIRY_WARNING_DAYS = 14


def check(
    project: Project,
    scope: Scope,
    access: Access = OFFLINE,
    *,
    policy_ref: str | None = None,
    with_changes: bool = False,
) -> Report:
    """Judge the files in scope by the project's policies, or with its own as of `policy_ref`."""
    policies, scope, notices = settle(project, scope, access, policy_ref)
    report = check_by(project, scope, policies, access)
    if project.no_policy:
        notices += warnings.about_remote_code(scope.view, scope.paths)
    report = report._replace(
        notices=(*notices, *report.notices),
        policy_ref=policy_ref,
        ignores_policy=project.no_policy,
    )
    return _reviewed(project, scope, access, report, with_changes)


def _reviewed(
    project: Project, scope: Scope, access: Access, report: Report, with_changes: bool
) -> Report:
    """Add what a reviewer wants to know. Most runs need none of it, and save the import."""
    adds_exemptions = any(notice.exempts for notice in report.notices)
    lists_changes = with_changes and scope.base is not None
    fails_by_older_policy = report.policy_ref and report.failed
    if not (adds_exemptions or lists_changes or fails_by_older_policy):
        return report

    from picklegate.gate import review

    reviewer = review.Reviewer(project, scope, access)
    if adds_exemptions:
        report = reviewer.explain_exemptions(report)
    if lists_changes:
        report = reviewer.explain_new_entries(report)
        report = reviewer.list_changed_globals(report)
    if fails_by_older_policy:
        report = reviewer.mark_files_awaiting_policy(report)
    return report


def check_by(
    project: Project, scope: Scope, policies: Policies, access: Access = OFFLINE
) -> Report:
    """Judge the files in scope by the given policies.

    A loader can meet other bytes, or another path, than git records. So files are also judged as
    a checkout rewrites them, behind DVC's pointers, and under the paths that links give them.
    """
    access = access.starting_from(scope.base)
    gate = Gate(project, policies, access)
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


def settle(
    project: Project, scope: Scope, access: Access, policy_ref: str | None = None
) -> tuple[Policies, Scope, list[Notice]]:
    """Decide which policies apply, and with that which files must be checked."""
    if project.no_policy:
        return project.policies(), scope, []

    if policy_ref:
        policy, notices = _policy_as_of(project, policy_ref, scope.view, access)
    else:
        policy, notices = _policy_beside_the_files(project, scope.view, access)

    changes_policy = any(name in scope.changed for name in project.policy_names)
    if changes_policy:
        scope, about_change = _follow_change(project, scope, access, policy_ref)
        notices += about_change

    policies = Policies(policy, project.base)
    if policy.strict:
        message = "`strict` has an effect only in a base policy"
        notices.append(Notice("policy", message, policy.source))
    notices += _expiring(policies.own)
    notices += _expiring(policies.base)
    return policies, scope, notices


def _policy_in(project: Project, view: View, access: Access) -> Policy:
    if view.is_recorded:
        view.prefetch(project.policy_names, access)
    return project.policy(view)


def _policy_beside_the_files(
    project: Project, judged: View, access: Access
) -> tuple[Policy, list[Notice]]:
    """Take the policy from the same place as the files: the disk, the index or a commit."""
    policy = _policy_in(project, judged, access)
    if not project.policy_option:
        return policy, list(_unstaged(project, judged, policy))
    if policy.text is None:
        # `--policy` may name a file that git does not track.
        policy = read_policy(project.disk_view(), project.policy_option)
    return policy, []


def _policy_as_of(
    project: Project, ref: str, judged: View, access: Access
) -> tuple[Policy, list[Notice]]:
    """Take the policy from another commit, so that a change cannot allow itself."""
    commit = project.git_view().repository.require_commit(ref)
    policy = _policy_in(project, project.git_view(commit), access)
    if judged.is_recorded:
        # The change's own policy is still read, to tell the reviewer about it.
        judged.prefetch(project.policy_names, access)
    if policy.text is not None:
        return policy, []
    if project.policy_path(judged):
        message = f"{ref} has no policy, so the defaults apply"
        return policy, [Notice("policy", message, policy.source)]
    if project.policy_option:
        raise UserError(f"{policy.source} is not in {ref}; check the path")
    return policy, []


def _follow_change(
    project: Project, scope: Scope, access: Access, policy_ref: str | None
) -> tuple[Scope, list[Notice]]:
    """Say what a change to the policy permits, and take in every file if it could fail one."""
    before = _policy_before(project, scope, access)
    old = Policies(before or Policy(), project.base)
    new = Policies(project.policy(scope.view), project.base)
    notices = list(policy_changes.newly_permitted(old, new))

    new_policy_is_in_force = not policy_ref
    could_fail_a_file = before is None or policy_changes.could_fail_a_file(old, new)
    if could_fail_a_file and new_policy_is_in_force and project.repository:
        message = "this change could fail a file that passed, so every tracked file was checked"
        notices.append(Notice("scope", message, new.own.source))
        scope = scope._replace(paths=scope.view.tracked())
    return scope, notices


def _policy_before(project: Project, scope: Scope, access: Access) -> Policy | None:
    """Return the policy that a change starts from, or None if that one is broken."""
    if not scope.base:
        return Policy()
    try:
        return _policy_in(project, project.git_view(scope.base), access)
    except UserError:
        return None


def _unstaged(project: Project, judged: View, policy: Policy) -> Iterator[Notice]:
    """Warn where the policy on disk is not the one that a commit is judged by."""
    if judged.commit:
        return
    if not judged.is_recorded:
        if policy.text is not None and project.is_untracked(policy.source):
            yield _please_add(policy.source, "it is untracked, so commits are judged without it")
        return
    on_disk = project.policy_path(DiskView(project.root))
    if on_disk is None:
        return
    if policy.text is None:
        yield _please_add(on_disk, "it is not staged, so the defaults apply")
    elif _differs_from_index(project, on_disk):
        yield _please_add(on_disk, "its latest edits are not staged, so they do not count")


def _differs_from_index(project: Project, path: str) -> bool:
    # With `-p`, git compares the content, and not only the file's times.
    repository = project.git_view().repository
    return repository.attempt("diff-files", "--quiet", "-p", "--", path).returncode != 0


def _please_add(path: str, cause: str) -> Notice:
    return Notice("policy", f"{cause}; run `git add {path}`", path)


def _expiring(policy: Policy) -> Iterator[Notice]:
    entries: list[Entry | Trust] = [*policy.allow, *policy.deny, *policy.trust]
    for entry in entries:
        if 0 <= days_left(entry) <= _EXPIRY_WARNING_DAYS:
            subject = entry.path if isinstance(entry, Trust) else entry.name
            message = f"the entry for {subject} expires on {entry.expires}"
            yield Notice("expiring", message, entry.source, entry.line)
