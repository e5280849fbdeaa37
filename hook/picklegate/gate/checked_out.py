"""Judge files again as a checkout writes them, where .gitattributes makes that differ."""

from picklegate.gate.runner import Gate, Job
from picklegate.gate.scope import Scope
from picklegate.results import Access, FileResult
from picklegate.sources.git.view import is_attributes_file

Results = dict[str, FileResult]


def changes_attributes(scope: Scope) -> bool:
    return any(map(is_attributes_file, scope.changed))


def failing_once_checked_out(gate: Gate, scope: Scope, access: Access, jobs: list[Job]) -> Results:
    jobs = [job for job in jobs if job.treatment.is_read]
    failing: Results = {}
    if not jobs:
        return failing
    stored = list(dict.fromkeys(job.stored_at for job in jobs))
    with scope.view.checked_out(stored, access) as (checkout, chosen):
        rewritten = set(chosen)
        again = [job._replace(view=checkout) for job in jobs if job.stored_at in rewritten]
        for result in gate.judge_all(again):
            # Line ends turn an honest text pickle's names into junk that nothing can import.
            if findings := tuple(each for each in result.findings if each.cause != "line-ends"):
                note = "once checked out, as .gitattributes rewrites it"
                failing[result.path] = noted(result._replace(findings=findings), note)
    return failing


def noted(result: FileResult, note: str) -> FileResult:
    findings = (
        each._replace(detail="; ".join(filter(None, (each.detail, note))))
        for each in result.findings
    )
    return result._replace(findings=tuple(findings))
