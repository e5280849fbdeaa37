"""Choose the policy that governs a run, and act on a change to that policy."""

from collections.abc import Iterator
from typing import NamedTuple

from picklegate.core.errors import UserError
from picklegate.core.policy.match import Policies
from picklegate.core.policy.model import Entry, Policy, Trust, days_left
from picklegate.gate import policy_changes
from picklegate.gate.project import Project, read_policy
from picklegate.gate.scope import Scope
from picklegate.results import Access, Notice, Options
from picklegate.sources.disk_view import DiskView
from picklegate.sources.view import View

_EXPIRY_WARNING_DAYS = 14


class Settled(NamedTuple):
    policies: Policies
    scope: Scope  # widened to every tracked file if the policy became stricter
    notices: list[Notice]


def settle(project: Project, scope: Scope, options: Options) -> Settled:
    """Decide which policies apply, and with that which files must be checked."""
    if options.no_policy:
        return Settled(Policies(Policy(), options.base), scope, [])

    if options.policy_ref:
        policy, notices = _policy_as_of(project, options.policy_ref, scope.view, options.access)
    else:
        policy, notices = _policy_beside_the_files(project, scope.view, options.access)

    changes_policy = any(name in scope.changed for name in project.policy_names)
    if changes_policy:
        scope, about_change = _follow_change(project, scope, options)
        notices += about_change

    policies = Policies(policy, options.base)
    if policy.strict:
        message = "`strict` has an effect only in a base policy"
        notices.append(Notice("policy", message, policy.source))
    notices += _expiring(policies.own)
    notices += _expiring(policies.base)
    return Settled(policies, scope, notices)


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


def _follow_change(project: Project, scope: Scope, options: Options) -> tuple[Scope, list[Notice]]:
    """Say what a change to the policy permits, and take in every file if it could fail one."""
    before = _policy_before(project, scope, options.access)
    old = Policies(before or Policy(), options.base)
    new = Policies(project.policy(scope.view), options.base)
    notices = list(policy_changes.newly_permitted(old, new))

    new_policy_is_in_force = not options.policy_ref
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
