"""One run of the gate: settle the policy, judge the files, and work out the fixes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from picklegate.errors import UserError
from picklegate.gate import NO_PICKLE, Access, Gate
from picklegate.policy import changes
from picklegate.policy.model import Policy
from picklegate.policy.patterns import matches
from picklegate.policy.rules import Rules
from picklegate.project import Project, is_inside, read_policy
from picklegate.records import FileResult, Notice, Report
from picklegate.scope import Scope
from picklegate.sources import pointers
from picklegate.sources.git import SUBMODULE
from picklegate.sources.views import DiskView, GitView


class Options(NamedTuple):
    policy_ref: str | None = None
    base_policy: str | None = None
    access: Access = Access()


def run(project: Project, scope: Scope, options: Options) -> Report:
    if isinstance(scope.view, GitView):
        _complete_partial_clone(scope.view, project.policy_names, options.access)
    notices: list[Notice] = []
    policy = _judging_policy(project, scope, options, notices)
    if any(name in scope.changed for name in project.policy_names):
        scope = _after_policy_change(project, scope, options, notices)
    rules = Rules(policy, _base_policy(project, options.base_policy))
    notices += [*changes.expiring(rules.policy), *changes.expiring(rules.base)]

    if view := _recorded_view(scope):
        wanted = (
            path
            for path in scope.paths
            if (options.access.fetch == "all" or not pointers.is_plainly_other(path))
            and (rules.floor_reaches(path) or not matches(policy.exclude, path))
        )
        _complete_partial_clone(view, wanted, options.access)
    gate = Gate(project, scope, rules, options.access)
    results = {result.path: result for result in gate.run()}
    if isinstance(scope.view, GitView):
        results |= _failing_once_checked_out(project, scope, rules, options.access, results)
    report = Report(tuple(results.values()), (*notices, *gate.notices))
    if not report.failed:
        return report
    from picklegate.fixes import with_fixes

    return with_fixes(report, project, rules)


def _failing_once_checked_out(
    project: Project, scope: Scope, rules: Rules, access: Access, results: dict[str, FileResult]
) -> Iterator[tuple[str, FileResult]]:
    view = scope.view
    assert isinstance(view, GitView)
    has_new_attributes = any(map(_is_attributes_file, scope.changed))
    paths = [
        path
        for path in (view.find() if has_new_attributes else scope.paths)
        if path not in results or results[path].reason in (None, NO_PICKLE)
    ]
    if not paths:
        return
    from picklegate.sources.checkout import rewritten

    _complete_partial_clone(view, filter(_is_attributes_file, view.listing), access)
    with rewritten(view, paths) as (checkout, chosen):
        for result in Gate(project, Scope(checkout, chosen, scope.base), rules, access).run():
            # Line ends turn an honest text pickle's names into junk that no loader can import.
            kept = tuple(each for each in result.findings if "\r" not in (each.name or ""))
            if kept and not (result.path in results and results[result.path].findings):
                note = "once checked out, as .gitattributes rewrites it"
                findings = (
                    f._replace(detail="; ".join(filter(None, (f.detail, note)))) for f in kept
                )
                yield result.path, result._replace(findings=tuple(findings))


def _is_attributes_file(path: str) -> bool:
    return path.rpartition("/")[2].lower() == ".gitattributes"


def _recorded_view(scope: Scope) -> GitView | None:
    return scope.view if isinstance(scope.view, GitView) else scope.view.index


def _judging_policy(
    project: Project, scope: Scope, options: Options, notices: list[Notice]
) -> Policy:
    view, on_disk = scope.view, project.disk_view()
    if options.policy_ref:
        commit = project.git_view().repository.require_commit(options.policy_ref)
        earlier = project.git_view(commit)
        _complete_partial_clone(earlier, project.policy_names, options.access)
        policy = project.policy(earlier)
        if policy.text is None and (project.policy_path(view) or project.policy_option):
            if not project.policy_path(view):
                raise UserError(f"{policy.source} is not in {options.policy_ref}; check the path")
            message = f"{options.policy_ref} has no policy, so the defaults apply"
            notices.append(Notice("policy", message, policy.source))
        return policy

    policy = project.policy(view)
    if policy.text is None and project.policy_option:
        return read_policy(on_disk, project.policy_option)
    if isinstance(view, GitView):
        path = None if view.commit else project.policy_path(DiskView(project.root, None))
        if path and policy.text is None:
            message = f"it is not staged, so the defaults apply; run `git add {path}`"
            notices.append(Notice("policy", message, path))
        elif path and view.repository.attempt("diff-files", "--quiet", "-p", "--", path).returncode:
            message = f"its latest edits are not staged, so they do not count; run `git add {path}`"
            notices.append(Notice("policy", message, path))
    elif (
        policy.text is not None
        and not project.policy_option
        and is_untracked(project, policy.source)
    ):
        message = (
            f"it is untracked, so commits are judged without it; run `git add {policy.source}`"
        )
        notices.append(Notice("policy", message, policy.source))
    return policy


def is_untracked(project: Project, path: str) -> bool:
    return bool(project.repository) and is_inside(path) and not project.git_view().find([path])


def _base_policy(project: Project, argument: str | None) -> Policy | None:
    return (
        read_policy(DiskView(project.root, None), project.path_of(argument)) if argument else None
    )


def _after_policy_change(
    project: Project, scope: Scope, options: Options, notices: list[Notice]
) -> Scope:
    """Say what the change permits, and widen the run if it could fail a file that passed."""
    new = project.policy(scope.view)
    old, old_is_known = Policy(), True
    if scope.base:
        earlier = project.git_view(scope.base)
        _complete_partial_clone(earlier, project.policy_names, options.access)
        try:
            old = project.policy(earlier)
        except UserError:
            old_is_known = False
    notices += changes.newly_permitted(old, new)
    if options.policy_ref or (old_is_known and not changes.could_fail_a_file(old, new)):
        return scope
    message = "this change could fail a file that passed, so every tracked file was checked"
    notices.append(Notice("scope", message, new.source))
    recorded = _recorded_view(scope)
    return scope._replace(paths=recorded.find() if recorded else scope.paths)


def _complete_partial_clone(view: GitView, paths: Iterable[str], access: Access) -> None:
    if access.fetch != "none" and view.objects.is_partial_clone():
        from picklegate.sources.lfs.endpoint import token_environment

        view.find()
        recorded = (view.listing[path] for path in paths if path in view.listing)
        object_ids = [each.id for each in recorded if each.mode != SUBMODULE]
        view.objects.fetch_absent(object_ids, token_environment(view.repository, access.token))
