"""Judge files again as a checkout writes them.

Attributes such as `working-tree-encoding` make git rewrite a file on checkout, so a blob that is
harmless text can arrive in the work tree as a pickle.
"""

from picklegate.gate.scope import Scope
from picklegate.gate.verdicts import Gate, Job
from picklegate.results import Access, Verdict
from picklegate.sources.git.view import is_attributes_file

Results = dict[str, Verdict]  # by path


def changes_attributes(scope: Scope) -> bool:
    return any(map(is_attributes_file, scope.changed))


def failing_once_checked_out(gate: Gate, scope: Scope, access: Access, jobs: list[Job]) -> Results:
    """Return the results of those jobs whose files git rewrites into something that fails."""
    jobs = [job for job in jobs if job.treatment.is_read]
    if not jobs:
        return {}
    stored_paths = list(dict.fromkeys(job.stored_at for job in jobs))
    checking_out = scope.view.checked_out(stored_paths, access)
    checkout, rewritten_paths = gate.project.cleanup.enter_context(checking_out)
    rewritten = set(rewritten_paths)
    again = [job._replace(view=checkout) for job in jobs if job.stored_at in rewritten]
    results = gate.judge_all(again)

    failing = {}
    for result in results:
        # CRLF turns an honest text pickle's names into junk that nothing can import.
        findings = tuple(finding for finding in result.findings if finding.cause != "line-ends")
        if findings:
            note = "once checked out, as .gitattributes rewrites it"
            failing[result.path] = noted(result._replace(findings=findings), note)
    return failing


def noted(result: Verdict, note: str) -> Verdict:
    """Add a remark to each of a file's findings."""
    findings = []
    for finding in result.findings:
        detail = f"{finding.detail}; {note}" if finding.detail else note
        findings.append(finding._replace(detail=detail))
    return result._replace(findings=tuple(findings))
