"""Judge files under the other paths that tracked symbolic links give them.

A link has no content of its own, but it can put a file where the policy asks more of it. With
`no-pickle: [release/]`, the link `release/model.pt -> ../runs/7.pt` fails if `runs/7.pt` holds a
pickle. A link there that leaves the repository fails too, since it could lead to any file.
"""

from picklegate.core.exemption import Demand
from picklegate.core.policy.model import Policy
from picklegate.core.policy.patterns import leads_through, matches
from picklegate.core.records import Finding
from picklegate.gate.checked_out import Results, changes_attributes, failing_once_checked_out, noted
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.gate.verdicts import Gate, Job
from picklegate.results import Access, Verdict
from picklegate.sources.links import aliases
from picklegate.sources.view import View


def link_failures(
    gate: Gate, project: Project, scope: Scope, access: Access, results: Results
) -> Results:
    """The failures to add to `results`, each under the path that a link provides."""
    links = scope.view.links()
    if not links:
        return {}
    # A changed link can move any other, and changed attributes can rewrite any file.
    rechecks_all = changes_attributes(scope) or any(path in links for path in scope.paths)
    view_of = _files_to_reach(gate, project, scope, access, rechecks_all=rechecks_all)

    failures: Results = {}
    jobs = []
    for alias in aliases(links, view_of):
        has_failed = alias.path in results and results[alias.path].findings
        if has_failed:
            continue
        if alias.file is None:
            # Any file of a change could be the one that such a link comes back to.
            if rechecks_all or not scope.is_named:
                failures |= _failure_for_leaving(gate, alias.path)
        elif rechecks_all or alias.file in results:
            treatment = gate.treatment(alias.path).through_link()
            if treatment.is_read:
                jobs.append(Job(alias.path, view_of[alias.file], alias.file, treatment))
    return failures | _failing(gate, scope, access, jobs)


def _files_to_reach(
    gate: Gate, project: Project, scope: Scope, access: Access, *, rechecks_all: bool
) -> dict[str, View]:
    """Each path that a link can lead to, with the view that opens it: git's, or DVC's."""
    tracked = scope.view.tracked()
    view_of = dict.fromkeys(tracked, scope.view)
    if any(path.endswith((".dvc", "dvc.lock")) for path in tracked):
        from picklegate.gate.dvc_outputs import load_outputs

        paths = tracked if rechecks_all else scope.paths
        outputs, _ = load_outputs(gate, project, scope, access, paths)
        view_of |= dict.fromkeys(outputs.files, outputs)
    return view_of


def _failing(gate: Gate, scope: Scope, access: Access, jobs: list[Job]) -> Results:
    """Judge each file under its alias, both as git records it and as a checkout writes it."""
    in_git = [job for job in jobs if job.view is scope.view]
    scope.view.prefetch((job.stored_at for job in in_git), access)
    rewritten: Results = {}
    if scope.view.is_recorded:
        rewritten = failing_once_checked_out(gate, scope, access, in_git)

    failures = {}
    for job, recorded in zip(jobs, gate.judge_all(jobs), strict=True):
        result = rewritten.get(job.path, recorded)
        if result.findings:
            failures[job.path] = noted(result, f"a link leads from here to {job.stored_at}")
    return failures


def _failure_for_leaving(gate: Gate, path: str) -> Results:
    """The failure of a path that leaves the repository, if a policy guards that path."""
    treatment = gate.treatment(path)
    if treatment.exempted_by_base:
        return {}
    key = _guarding_key(gate.policies.base, path)
    from_base = key is not None
    if key is None and not treatment.exemption:
        key = _guarding_key(gate.policies.own, path)
    if key is None:
        return {}
    detail = f"a link leads from here out of the repository, and `{key}` applies here"
    finding = Finding("unreadable", detail, from_base=from_base, cause="outside-link")
    return {path: Verdict(path, "failed", findings=(finding,))}


def _guarding_key(policy: Policy, path: str) -> Demand | None:
    if _reaches(policy.no_pickle, path):
        return "no-pickle"
    if _reaches(policy.weights_only, path):
        return "weights-only"
    return None


def _reaches(patterns: tuple[str, ...], path: str) -> bool:
    """Whether the patterns name a path as a file, as a folder, or on their way to files below."""
    return matches(patterns, path) or matches(patterns, path + "/") or leads_through(patterns, path)
