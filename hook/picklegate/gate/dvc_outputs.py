"""Judge the files that DVC pointers stand for, under their own paths.

An output whose path is not known cannot be judged. Its pointer then counts as not read, and fails
wherever that could hide something: under a strict base policy, and under a policy that has
`no-pickle` or `weights-only` paths, since a pointer can put an output anywhere.
"""

from collections.abc import Iterable

from picklegate.core.policy.model import Policy
from picklegate.core.records import Finding
from picklegate.gate.checked_out import Results
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.gate.verdicts import Gate
from picklegate.results import Access, Notice, Verdict
from picklegate.sources.dvc.pointers import Unresolved, pipeline_of, pointer_of
from picklegate.sources.dvc.view import DvcView

_UNMATCHED = (
    "the files in the workspace were checked, but their hash is not the one in the DVC pointer;"
    " `dvc status` tells whether they differ"
)


def dvc_results(
    gate: Gate, project: Project, scope: Scope, access: Access, results: Results
) -> Results:
    """The results to add to `results`: of the outputs, and of pointers that were not understood."""
    view, unresolved = load_outputs(gate, project, scope, access, scope.paths)
    added: Results = {}
    for pointer, problems in unresolved.items():
        has_failed = pointer in results and results[pointer].findings
        if not has_failed:
            added |= _not_understood(gate, pointer, problems)

    # An output that was named, or lies in a folder that was, is already judged as it is on disk.
    paths = [path for path in view.files if path not in results]
    judged = gate.judge_all(gate.jobs(view, paths))
    added |= {result.path: result for result in judged}

    were_read = [each.path for each in judged if each.outcome != "excluded" and not each.fetch]
    for path in view.unmatched(were_read):
        gate.notices.append(Notice("content-missing", _UNMATCHED, path))
    return added


def load_outputs(
    gate: Gate, project: Project, scope: Scope, access: Access, paths: Iterable[str]
) -> tuple[DvcView, dict[str, list[Unresolved]]]:
    """The outputs of the pointers among `paths`, and by pointer those that are unresolved."""
    pointers = list(dict.fromkeys(filter(None, map(pointer_of, paths))))
    pipelines = list(filter(None, map(pipeline_of, pointers)))
    view = DvcView(project.root, scope.view, refuses_other_versions=gate.policies.base.strict)
    scope.view.prefetch([*pointers, *pipelines], access)

    known = {*scope.view.tracked(), *scope.paths}
    unresolved = {}
    for pointer in pointers:
        if pointer not in known:
            continue  # the pipeline has not been run yet
        problems = view.add(pointer)
        if problems:
            unresolved[pointer] = problems
    return view, unresolved


def _not_understood(gate: Gate, pointer: str, problems: list[Unresolved]) -> Results:
    """The result for a pointer that has unresolved outputs, unless it stays excluded."""
    base = gate.policies.base
    treatment = gate.treatment(pointer)
    if treatment.exempted_by_base:
        return {}
    inside = [problem for problem in problems if problem.may_be_inside]
    reason = (inside or problems)[0].reason

    if base.strict:
        return _failed(pointer, f"{reason}, and the base policy is strict", from_base=True)
    could_hide = f"{reason}, so an output could lie under `no-pickle` or `weights-only`"
    if inside and _guards_paths(base):
        return _failed(pointer, could_hide, from_base=True)
    if inside and _guards_paths(gate.policies.own) and not treatment.exemption:
        return _failed(pointer, could_hide, from_base=False)
    if not treatment.is_read:
        return {}
    gate.notices.append(Notice("content-missing", f"not read: {reason}", pointer))
    return {pointer: Verdict(pointer, "not_read", f"not read: {reason}")}


def _guards_paths(policy: Policy) -> bool:
    return bool(policy.no_pickle or policy.weights_only)


def _failed(pointer: str, detail: str, *, from_base: bool) -> Results:
    finding = Finding("unreadable", detail, from_base=from_base, cause="dvc-pointer")
    return {pointer: Verdict(pointer, "failed", findings=(finding,))}
