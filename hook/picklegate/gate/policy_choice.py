"""Which policy governs a run, and what a change to the policy means for that run."""

from collections.abc import Iterator

from picklegate.core.errors import UserError
from picklegate.core.policy.match import Policies
from picklegate.core.policy.model import Policy
from picklegate.gate import base_policy, policy_changes
from picklegate.gate.project import Project, read_policy
from picklegate.gate.scope import Scope
from picklegate.results import Notice, Options
from picklegate.sources.disk_view import DiskView
from picklegate.sources.view import View


def settle(
    project: Project, scope: Scope, options: Options
) -> tuple[Policies, Scope, list[Notice]]:
    """The policies, the files that they make it necessary to check, and what to say about both."""
    if options.no_policy:
        return Policies(Policy(), _base(project, options)), scope, []
    if options.policy_ref:
        policy, notices = _as_of(project, scope.view, options)
    else:
        policy = _policy_in(project, scope.view, options)
        if policy.text is None and project.policy_option:
            policy = read_policy(project.disk_view(), project.policy_option)
        notices = [] if project.policy_option else list(_unstaged(project, scope.view, policy))

    if any(name in scope.changed for name in project.policy_names):
        old, new = _before(project, scope, options), project.policy(scope.view)
        notices += policy_changes.newly_permitted(old or Policy(), new)
        is_stricter = old is None or policy_changes.could_fail_a_file(old, new)
        if is_stricter and project.repository and not options.policy_ref:
            message = "this change could fail a file that passed, so every tracked file was checked"
            notices.append(Notice("scope", message, new.source))
            scope = scope._replace(paths=scope.view.tracked())

    if policy.strict:
        notices.append(
            Notice("policy", "`strict` has an effect only in a base policy", policy.source)
        )
    policies = Policies(policy, _base(project, options))
    notices += [*policy_changes.expiring(policy), *policy_changes.expiring(policies.base)]
    return policies, scope, notices


def _base(project: Project, options: Options) -> Policy | None:
    if options.base_policy:
        return base_policy.read(project, options.base_policy)
    return options.base


def _policy_in(project: Project, view: View, options: Options) -> Policy:
    if view.is_recorded:
        view.prefetch(project.policy_names, options.access)
    return project.policy(view)


def _as_of(project: Project, judged: View, options: Options) -> tuple[Policy, list[Notice]]:
    ref = options.policy_ref or "HEAD"
    commit = project.git_view().repository.require_commit(ref)
    policy = _policy_in(project, project.git_view(commit), options)
    if judged.is_recorded:
        judged.prefetch(project.policy_names, options.access)
    if policy.text is None and project.policy_path(judged):
        return policy, [
            Notice("policy", f"{ref} has no policy, so the defaults apply", policy.source)
        ]
    if policy.text is None and project.policy_option:
        raise UserError(f"{policy.source} is not in {ref}; check the path")
    return policy, []


def _before(project: Project, scope: Scope, options: Options) -> Policy | None:
    """The policy that a change starts from, or None if that one is broken."""
    try:
        return (
            _policy_in(project, project.git_view(scope.base), options) if scope.base else Policy()
        )
    except UserError:
        return None


def _unstaged(project: Project, view: View, policy: Policy) -> Iterator[Notice]:
    """Warn where the policy on disk is not the one that a commit is judged by."""
    path, cause = policy.source, None
    if not view.is_recorded:
        if policy.text is not None and project.is_untracked(path):
            cause = "it is untracked, so commits are judged without it"
    elif not view.commit and (on_disk := project.policy_path(DiskView(project.root))):
        path = on_disk
        if policy.text is None:
            cause = "it is not staged, so the defaults apply"
        elif (
            project.git_view()
            .repository.attempt("diff-files", "--quiet", "-p", "--", path)
            .returncode
        ):
            cause = "its latest edits are not staged, so they do not count"
    if cause:
        yield Notice("policy", f"{cause}; run `git add {path}`", path)
