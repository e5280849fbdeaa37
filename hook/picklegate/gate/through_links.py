"""Judge files under the other paths that symbolic links give them."""

from collections.abc import Iterator

from picklegate.core.exemption import Treatment
from picklegate.gate.checked_out import Results, changes_attributes, failing_once_checked_out, noted
from picklegate.gate.runner import Gate, Job
from picklegate.gate.scope import Scope
from picklegate.results import Access, FileResult
from picklegate.sources.links import aliases


def failing_through_links(
    gate: Gate, scope: Scope, access: Access, results: Results
) -> Iterator[tuple[str, FileResult]]:
    """A link has no content of its own, but puts another file where it may be forbidden."""
    jobs, in_scope = [], set(scope.paths)
    takes_all = changes_attributes(scope) or not in_scope.isdisjoint(scope.view.links())
    for path, file in aliases(scope.view):
        base, own, *_ = gate.treatment(path)
        treatment = Treatment(base, own if own == "no-pickle" else "nothing", "excluded")
        has_failed = path in results and results[path].findings
        if treatment.is_read and not has_failed and (takes_all or file in in_scope):
            jobs.append(Job(path, scope.view, file, treatment))
    scope.view.prefetch((job.stored_at for job in jobs), access)
    rewritten = (
        failing_once_checked_out(gate, scope, access, jobs) if scope.view.is_recorded else {}
    )
    for job, recorded in zip(jobs, gate.judge_all(jobs), strict=True):
        if (result := rewritten.get(job.path, recorded)).findings:
            yield job.path, noted(result, f"a link leads from here to {job.stored_at}")
