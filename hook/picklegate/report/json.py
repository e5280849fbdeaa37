"""The report for programs. Keys are only ever added to version 1."""

import json

from picklegate.core.records import Finding
from picklegate.remedies import Fix
from picklegate.report import wording
from picklegate.results import FileResult, Report


def render(report: Report) -> str:
    return json.dumps(document(report, [file_record(file) for file in report.files])) + "\n"


def document(report: Report, files: list[dict[str, object]]) -> dict[str, object]:
    return {
        "version": 1,
        "ok": not report.failed,
        "files": files,
        "warnings": [
            {"kind": each.kind, "message": each.message, "path": each.path, "line": each.line}
            for each in report.notices
        ],
        "summary": wording.counts(report),
    }


def file_record(file: FileResult) -> dict[str, object]:
    return {
        "path": file.path,
        "format": file.format,
        "status": file.status,
        "reason": file.reason,
        "globals": file.globals,
        "findings": [
            _finding_record(finding, file.fixes.get(finding, ())) for finding in file.findings
        ],
        "advice": file.advice,
        "changes": file.changes._asdict() if file.changes else None,
    }


def _finding_record(finding: Finding, fixes: tuple[Fix, ...]) -> dict[str, object]:
    return {
        "rule": finding.rule,
        "global": finding.name,
        "member": finding.member,
        "offset": finding.offset,
        "message": wording.message(finding),
        "fixes": [
            {"kind": kind, "description": description, "policy": policy, "command": command}
            for kind, description, policy, command, _ in fixes
        ],
    }
