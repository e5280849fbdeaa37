"""Judge files by the other ways in which a loader can meet them.

A loader can get other bytes, or use another path, than git records. Each of the three steps here
returns the verdicts to add to those that the run has so far.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from picklegate.core.policy.model import Demand, Policy
from picklegate.core.policy.paths import leads_through, restricts
from picklegate.core.records import Finding
from picklegate.gate.scope import Scope
from picklegate.gate.verdicts import Gate, Job, Verdicts
from picklegate.results import Notice, Verdict
from picklegate.sources.view import View, is_attributes_file

if TYPE_CHECKING:
    from picklegate.sources.dvc import DvcView, Unresolved

_DVC_FILES = (".dvc", "dvc.lock", "dvc.yaml")
_UNMATCHED = (
    "the files in the workspace were checked, but their hash is not the one in the DVC pointer;"
    " `dvc status` tells whether they differ"
)


# A checkout


def once_checked_out(gate: Gate, scope: Scope, jobs: list[Job], verdicts: Verdicts) -> Verdicts:
    """The files that fail only as a checkout writes them.

    Attributes such as `working-tree-encoding` make git rewrite a file, so a blob that is harmless
    text can arrive in the work tree as a pickle.
    """
    if not scope.view.is_recorded:
        return {}
    if _changes_attributes(scope):
        # New attributes can rewrite files that the change does not touch.
        jobs = gate.jobs(scope.view, scope.view.tracked())
    others = [job for job in jobs if not _has_failed(verdicts, job.path)]
    return _failing_once_rewritten(gate, scope.view, others)


def _failing_once_rewritten(gate: Gate, view: View, jobs: list[Job]) -> Verdicts:
    jobs = [job for job in jobs if job.demands.all]
    if not jobs:
        return {}
    stored_paths = list(dict.fromkeys(job.stored_at for job in jobs))
    checking_out = view.checked_out(stored_paths, gate.access)
    checkout, rewritten_paths = gate.project.cleanup.enter_context(checking_out)
    rewritten = set(rewritten_paths)
    again = [job._replace(view=checkout) for job in jobs if job.stored_at in rewritten]

    failures = {}
    for path, verdict in gate.judge_all(again).items():
        # CRLF turns an honest text pickle's names into junk that nothing can import.
        findings = tuple(finding for finding in verdict.findings if finding.cause != "line-ends")
        if findings:
            remark = "once checked out, as .gitattributes rewrites it"
            failures[path] = _with_remark(verdict._replace(findings=findings), remark)
    return failures


# DVC


def behind_dvc_pointers(gate: Gate, scope: Scope, verdicts: Verdicts) -> Verdicts:
    """The files that DVC pointers stand for, under their own paths."""
    dvc_files = _dvc_files(scope, scope.paths)
    if not dvc_files:
        return {}
    from picklegate.sources.dvc import pointer_of

    outputs, unresolved = _dvc_outputs(gate, scope, dvc_files)
    added: Verdicts = {}
    for pointer, problems in unresolved.items():
        if not _has_failed(verdicts, pointer):
            added |= _not_understood(gate, pointer, problems)

    pointers_in_scope = set(map(pointer_of, scope.paths))
    paths = []
    for path, output in outputs.files.items():
        is_in_scope = output.pointer in pointers_in_scope or scope.is_newly_guarded(path)
        # An output that was named, or lies in a folder that was, is judged as it is on disk.
        if is_in_scope and path not in verdicts:
            paths.append(path)
    judged = gate.judge_all(gate.jobs(outputs, paths))
    for path, verdict in judged.items():
        added[path] = verdict._replace(dvc_pointer=outputs.files[path].pointer)

    were_read = [
        path for path, each in judged.items() if each.outcome != "excluded" and not each.fetch
    ]
    for path in outputs.unmatched(were_read):
        gate.notices.append(Notice("content-missing", _UNMATCHED, path))
    return added


def _dvc_files(scope: Scope, paths: Iterable[str]) -> list[str]:
    """DVC's own files among `paths`, or all of them if any could have a newly guarded output."""
    if scope.guarding:
        paths = [*paths, *scope.view.tracked()]
    return [path for path in paths if path.endswith(_DVC_FILES)]


def _dvc_outputs(
    gate: Gate, scope: Scope, dvc_files: list[str]
) -> tuple[DvcView, dict[str, list[Unresolved]]]:
    """The outputs that these files list, and by pointer those whose paths are not known."""
    from picklegate.sources.dvc import DvcView, pipeline_of, pointer_of

    pointers = list(dict.fromkeys(filter(None, map(pointer_of, dvc_files))))
    pipelines = list(filter(None, map(pipeline_of, pointers)))
    is_strict = gate.policies.base.strict
    outputs = DvcView(gate.project.root, scope.view, refuses_other_versions=is_strict)
    scope.view.prefetch([*pointers, *pipelines], gate.access)

    known = {*scope.view.tracked(), *scope.paths}
    unresolved = {}
    for pointer in pointers:
        if pointer not in known:
            continue  # The pipeline has not been run yet.
        problems = outputs.add(pointer)
        if problems:
            unresolved[pointer] = problems
    return outputs, unresolved


def _not_understood(gate: Gate, pointer: str, problems: list[Unresolved]) -> Verdicts:
    """The verdict on a pointer with an output whose path is not known, unless it stays excluded.

    It counts as not read, and fails wherever that could hide something: under a strict base policy,
    and under a policy that guards paths, since a pointer can put an output anywhere.
    """
    base = gate.policies.base
    demands = gate.policies.demands(pointer)
    if demands.exempted_by_base:
        return {}
    inside = [problem for problem in problems if problem.may_be_inside]
    reason = (inside or problems)[0].reason

    from_base = base.strict or bool(inside and _guards_paths(base))
    from_own = inside and _guards_paths(gate.policies.own) and not demands.exemption
    if from_base or from_own:
        detail = f"{reason}, so an output could lie under `no-pickle` or `weights-only`"
        if base.strict:
            detail = f"{reason}, and the base policy is strict"
        finding = Finding("unreadable", detail, from_base=from_base, cause="dvc-pointer")
        return {pointer: Verdict(pointer, "failed", findings=(finding,))}
    if not demands.all:
        return {}
    gate.notices.append(Notice("content-missing", f"not read: {reason}", pointer))
    return {pointer: Verdict(pointer, "not_read", f"not read: {reason}")}


# Symbolic links


def through_links(gate: Gate, scope: Scope, verdicts: Verdicts) -> Verdicts:
    """The files that fail under a path that a tracked link gives them.

    A link has no content of its own, but it can put a file where the policy asks more of it. With
    `no-pickle: [release/]`, the link `release/model.pt -> ../runs/7.pt` fails if `runs/7.pt` holds
    a pickle. A link there that cannot be resolved fails too, since it could lead to any file.
    """
    base = gate.policies.base
    paths_matter = (
        _guards_paths(gate.policies.own) or _guards_paths(base) or base.deny or base.strict
    )
    links = scope.view.links() if paths_matter else {}
    if not links:
        return {}
    from picklegate.sources.links import aliases

    # A changed link can move any other, and changed attributes can rewrite any file.
    rechecks_all = _changes_attributes(scope) or any(path in links for path in scope.paths)
    # A link can lead to a file of git's or of DVC's, and each kind has its view.
    tracked = scope.view.tracked()
    view_of = dict.fromkeys(tracked, scope.view)
    if dvc_files := _dvc_files(scope, tracked if rechecks_all else scope.paths):
        outputs, _ = _dvc_outputs(gate, scope, dvc_files)
        view_of |= dict.fromkeys(outputs.files, outputs)

    failures: Verdicts = {}
    jobs: dict[View, list[Job]] = {}
    # Listing them is quick, so too many are refused before any is held to the policy.
    for alias in list(aliases(links, view_of)):
        if _has_failed(verdicts, alias.path):
            continue
        if alias.file is None:
            # Any file of a change could be the one that such a link comes back to.
            if rechecks_all or not scope.is_named:
                failures |= _unresolved_link(gate, alias.path)
        elif rechecks_all or alias.file in verdicts or scope.is_newly_guarded(alias.path):
            view = view_of[alias.file]
            demands = gate.policies.demands(alias.path).through_link()
            if demands.all:
                jobs.setdefault(view, []).append(Job(alias.path, view, alias.file, demands))

    for view, its_jobs in jobs.items():
        failures |= _failing_under_aliases(gate, view, its_jobs)
    return failures


def _failing_under_aliases(gate: Gate, view: View, jobs: list[Job]) -> Verdicts:
    """Judge each file both as git records it and as a checkout writes it."""
    view.prefetch((job.stored_at for job in jobs), gate.access)
    verdicts = gate.judge_all(jobs) | _failing_once_rewritten(gate, view, jobs)
    return {
        job.path: _with_remark(verdicts[job.path], f"a link leads from here to {job.stored_at}")
        for job in jobs
        if verdicts[job.path].findings
    }


def _unresolved_link(gate: Gate, path: str) -> Verdicts:
    """The failure of a path whose end is not known, if a policy guards that path."""
    demands = gate.policies.demands(path)
    if demands.exempted_by_base:
        return {}
    key = _guarding_key(gate.policies.base, path)
    from_base = key is not None
    if key is None and not demands.exemption:
        key = _guarding_key(gate.policies.own, path)
    if key is None:
        return {}
    detail = (
        "a link leads from here out of the repository or round in a circle,"
        f" and `{key}` applies here"
    )
    finding = Finding("unreadable", detail, from_base=from_base, cause="outside-link")
    return {path: Verdict(path, "failed", findings=(finding,))}


def _guarding_key(policy: Policy, path: str) -> Demand | None:
    """The key that names a path as a file, as a folder, or on the way to files below it."""
    keys: dict[Demand, tuple[str, ...]] = {
        "no-pickle": policy.no_pickle,
        "weights-only": policy.weights_only,
    }
    for key, patterns in keys.items():
        is_covered = restricts(patterns, path) or restricts(patterns, path + "/")
        if is_covered or leads_through(patterns, path):
            return key
    return None


# What the steps share


def _changes_attributes(scope: Scope) -> bool:
    return any(map(is_attributes_file, scope.changed))


def _guards_paths(policy: Policy) -> bool:
    return bool(policy.no_pickle or policy.weights_only)


def _has_failed(verdicts: Verdicts, path: str) -> bool:
    return path in verdicts and verdicts[path].outcome == "failed"


def _with_remark(verdict: Verdict, remark: str) -> Verdict:
    findings = []
    for finding in verdict.findings:
        detail = f"{finding.detail}; {remark}" if finding.detail else remark
        findings.append(finding._replace(detail=detail))
    return verdict._replace(findings=tuple(findings))
