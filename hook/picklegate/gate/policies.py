"""Which policies judge a run, and what a change to the repository's own policy means.

The policy comes from the same place as the files: the disk, the index or a commit. With
`--policy-ref` it comes from another commit, so that a change cannot allow itself.

A reviewer is told what a changed policy permits that the old one did not. If it could fail a file
that passed, files outside the change are checked again. Patterns are compared as text, so both
answers err on the safe side: `runs/a/` in place of `runs/` counts as a change in both directions.
"""

from collections.abc import Iterator
from contextlib import suppress

from picklegate.core.errors import UserError
from picklegate.core.names import canonical
from picklegate.core.policy.model import Entry, Policies, Policy, Trust, days_left
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.results import Access, Notice
from picklegate.sources.view import NOT_OPENED, DiskView, View

_EXPIRY_WARNING_DAYS = 14


def settle(
    project: Project, scope: Scope, access: Access, policy_ref: str | None = None
) -> tuple[Policies, Scope, list[Notice]]:
    """Decide which policies apply, and with that which files must be checked."""
    if scope.view.is_recorded:
        scope.view.prefetch(project.policy_names, access)
    if policy_ref:
        policies, notices = _as_of(project, policy_ref, scope.view, access)
    else:
        policies = project.policies(scope.view)
        notices = _about_staging(project, scope.view, policies.own)

    if any(name in scope.changed for name in project.policy_names):
        before = None  # if it is broken
        with suppress(UserError):
            before = _policy_in_commit(project, scope.base, access) if scope.base else Policy()
        old = Policies(before or Policy(), project.base)
        if policy_ref:
            notices += _newly_permitted(old, Policies(project.policy(scope.view), project.base))
        else:
            scope, about_scope = _with_files_at_risk(scope, old if before else None, policies)
            notices += [*_newly_permitted(old, policies), *about_scope]

    if policies.own.strict:
        message = "`strict` has an effect only in a base policy"
        notices.append(Notice("policy", message, policies.own.source))
    notices += _expiring(policies.own)
    notices += _expiring(policies.base)
    return policies, scope, notices


def _policy_in_commit(project: Project, commit: str, access: Access) -> Policy:
    view = project.git_view(commit)
    view.prefetch(project.policy_names, access)
    return project.policy(view)


def _as_of(
    project: Project, ref: str, judged: View, access: Access
) -> tuple[Policies, list[Notice]]:
    commit = project.git_view().repository.require_commit(ref)
    policy = _policy_in_commit(project, commit, access)
    notices = []
    if policy.text is None and project.policy_path(judged):
        message = f"{ref} has no policy, so the defaults apply"
        notices.append(Notice("policy", message, policy.source))
    elif policy.text is None and project.policy_option:
        raise UserError(f"{policy.source} is not in {ref}; check the path")
    return Policies(policy, project.base), notices


def _about_staging(project: Project, judged: View, policy: Policy) -> list[Notice]:
    """Warn where the policy on disk is not the one that a commit is judged by."""
    if project.repository is None or project.policy_option or judged.commit:
        return []
    disk = DiskView(project.root)
    path = project.policy_path(disk)
    if path is None:
        return []
    if not judged.is_recorded and not judged.find_tracked([path]):
        cause = "it is untracked, so commits are judged without it"
    elif judged.is_recorded and policy.text is None:
        cause = "it is not staged, so the defaults apply"
    elif judged.is_recorded and _lines(disk, path) != _lines(judged, policy.source):
        cause = "its latest edits are not staged, so they do not count"
    else:
        return []
    return [Notice("policy", f"{cause}; run `git add {path}`", path)]


def _lines(view: View, path: str) -> list[bytes] | None:
    """A file without its line ends, which git may change when it stages or checks it out."""
    try:
        with view.open(path) as blob:
            return blob.read_at(0, blob.size()).splitlines()
    except NOT_OPENED:
        return None


def _expiring(policy: Policy) -> Iterator[Notice]:
    entries: list[Entry | Trust] = [*policy.allow, *policy.deny, *policy.trust]
    for entry in entries:
        if 0 <= days_left(entry) <= _EXPIRY_WARNING_DAYS:
            subject = entry.path if isinstance(entry, Trust) else entry.name
            message = f"the entry for {subject} expires on {entry.expires}"
            yield Notice("expiring", message, entry.source, entry.line)


# A change to the policy


def _with_files_at_risk(
    scope: Scope, old: Policies | None, new: Policies
) -> tuple[Scope, list[Notice]]:
    """Add the files that passed under the old policy and could fail under the new one."""
    if old and not _is_stricter(old, new):
        return scope, []

    if old and _only_guards_more_paths(old, new):
        scope = scope._replace(guarding=(old, new))
        guarded = filter(scope.is_newly_guarded, scope.view.tracked())
        scope = scope._replace(paths=list(dict.fromkeys([*scope.paths, *guarded])))
        message = "this change guards more paths, so the files there were checked too"
    else:
        scope = scope._replace(paths=scope.view.tracked(), set_aside=0)
        message = "this change could fail a file that passed, so every tracked file was checked"
    return scope, [Notice("scope", message, new.own.source)]


def _only_guards_more_paths(old: Policies, new: Policies) -> bool:
    """Whether a policy is stricter in nothing but `no-pickle` and `weights-only`."""
    otherwise = new.own._replace(no_pickle=old.own.no_pickle, weights_only=old.own.weights_only)
    return not _is_stricter(old, Policies(otherwise, new.base))


def _is_stricter(old: Policies, new: Policies) -> bool:
    """Whether a change is stricter in some way: whether undoing it would permit something.

    This relies on the judge, in which no entry or preset can fail a file. A preset's rules on how
    its names are used hold whether or not it is on.
    """
    return any(_newly_permitted(old=new, new=old))


def _newly_permitted(old: Policies, new: Policies) -> Iterator[Notice]:
    """Yield a notice for each thing that `new` permits and `old` did not.

    Both lie over the same base policy, which matters for the presets and the limits in force.
    """
    for preset in sorted(set(new.presets).difference(old.presets)):
        yield _notice(new.own, f"allows the preset {preset}")._replace(preset=preset)
    yield from _new_allow_entries(old, new)
    yield from _new_trust_entries(old.own, new.own)
    yield from _lifted_restrictions(old.own, new.own)
    for key, limit in new.limits._asdict().items():
        if limit > getattr(old.limits, key):
            yield _notice(new.own, f"raises the limit on {key} to {limit}")


def _notice(policy: Policy, what: str, line: int | None = None) -> Notice:
    return Notice("policy-widened", f"the policy now {what}", policy.source, line)


def _new_allow_entries(old: Policies, new: Policies) -> Iterator[Notice]:
    # Unchanged entries are set aside first, or the cost would be the square of their number.
    unchanged = set(map(_without_place, old.own.allow))
    for entry in new.own.allow:
        if _without_place(entry) in unchanged:
            continue
        # A reason is more than a comment: a dangerous name is admitted only with one.
        was_allowed = any(
            _covers(earlier, entry) and (earlier.reason or not entry.reason)
            for earlier in old.allow.named([canonical(entry.name)])
        )
        if not was_allowed:
            notice = _notice(new.own, f"allows {_describe(entry)}", entry.line)
            yield notice._replace(allows=entry)


def _new_trust_entries(old: Policy, new: Policy) -> Iterator[Notice]:
    longest: dict[tuple[str, str], float] = {}  # the days left, by path and hash
    for trust in old.trust:
        key = (trust.path, trust.sha256)
        longest[key] = max(days_left(trust), longest.get(key, days_left(trust)))
    for trust in new.trust:
        days_before = longest.get((trust.path, trust.sha256))
        if days_before is None or days_left(trust) > days_before:
            what = f"trusts {trust.path} with sha256 {trust.sha256[:12]}"
            yield _notice(new, what, trust.line)._replace(exempts=trust.path)


def _lifted_restrictions(old: Policy, new: Policy) -> Iterator[Notice]:
    unchanged = set(map(_without_place, new.deny))
    for entry in old.deny:
        is_kept = _without_place(entry) in unchanged
        if not is_kept and not any(_covers(other, entry) for other in new.deny):
            yield _notice(new, f"stops denying {_describe(entry)}")
    for pattern in _beyond(new.exclude, old.exclude):
        notice = _notice(new, f"excludes {pattern}, where nothing is checked")
        yield notice._replace(exempts=pattern)
    for pattern in _beyond(old.no_pickle, new.no_pickle):
        yield _notice(new, f"stops forbidding pickles in {pattern}")
    for pattern in _beyond(old.weights_only, new.weights_only):
        yield _notice(new, f"stops requiring `weights_only=True` to work in {pattern}")


def _without_place(entry: Entry) -> Entry:
    return entry._replace(source="", line=0)


def _covers(wide: Entry, narrow: Entry) -> bool:
    """Tell whether `wide` holds for the same name, as long and in as many places as `narrow`."""
    if canonical(wide.name) != canonical(narrow.name):
        return False
    if days_left(wide) < days_left(narrow):
        return False
    if not wide.paths:  # It holds everywhere.
        return True
    return bool(narrow.paths) and not _beyond(narrow.paths, wide.paths)


def _beyond(patterns: tuple[str, ...], others: tuple[str, ...]) -> list[str]:
    """Return the patterns by which the first list may match a path that the second does not.

    For `("a/", "b/")` against `("a/", "!a/x")` they are `b/`, which is new, and `a/x`, which is
    no longer taken out.
    """
    in_both = set(patterns).intersection(others)
    added = [each for each in patterns if each not in in_both and not each.startswith("!")]
    lifted = [each for each in others if each not in in_both and each.startswith("!")]
    # The last pattern that matches decides, so a change of order may lift any negation.
    shared = [each for each in patterns if each in in_both]
    is_reordered = shared != [each for each in others if each in in_both]
    if is_reordered:
        lifted += [each for each in shared if each.startswith("!")]
    return added + [negation.removeprefix("!") for negation in lifted]


def _describe(entry: Entry) -> str:
    if entry.paths:
        return f"{entry.name} in {', '.join(entry.paths)}"
    return entry.name
