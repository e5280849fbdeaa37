"""The report for programs. Keys are only ever added to version 1."""

import json

from picklegate.core.records import Finding
from picklegate.remedies import Fix
from picklegate.report import wording
from picklegate.results import FileResult, Notice, Report


def render(report: Report) -> str:
    files = [file_record(file) for file in report.files]
    return json.dumps(document(report, files)) + "\n"


def document(report: Report, files: list[dict[str, object]]) -> dict[str, object]:
    """The whole report. The caller gives the files' records, since `inspect` adds to them."""
    return {
        "version": 1,
        "ok": not report.failed,
        "files": files,
        "warnings": [_warning_record(notice) for notice in report.notices],
        "summary": wording.counts(report),
    }


def file_record(file: FileResult) -> dict[str, object]:
    findings = [_finding_record(finding, file.fixes.get(finding, ())) for finding in file.findings]
    changes = None
    if file.changes:
        changes = {"added": file.changes.added, "removed": file.changes.removed}
    return {
        "path": file.path,
        "format": file.format,
        "status": file.status,
        "reason": file.reason,
        "globals": file.globals,
        "findings": findings,
        "advice": file.advice,
        "changes": changes,
    }


def _finding_record(finding: Finding, fixes: tuple[Fix, ...]) -> dict[str, object]:
    return {
        "rule": finding.rule,
        "global": finding.name,
        "member": finding.member,
        "offset": finding.offset,
        "message": wording.message(finding),
        "fixes": [_fix_record(fix) for fix in fixes],
    }


def _fix_record(fix: Fix) -> dict[str, object]:
    return {
        "kind": fix.kind,
        "description": fix.description,
        "policy": fix.policy,
        "command": fix.command,
    }


def _warning_record(notice: Notice) -> dict[str, object]:
    return {
        "kind": notice.kind,
        "message": notice.message,
        "path": notice.path,
        "line": notice.line,
    }
