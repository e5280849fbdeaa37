"""The reports for programs: JSON, and SARIF 2.1.0 with the fields that code scanning requires.

Keys are only ever added to version 1 of the JSON report.
"""

import hashlib
import json
from urllib.parse import quote

from picklegate import __version__
from picklegate.core.records import Finding
from picklegate.escape import printable
from picklegate.report import totals, wording
from picklegate.report.fixes import Fix, Fixes
from picklegate.results import Report, Verdict

_SARIF_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_MOST_RESULTS = 25_000  # Code scanning refuses a run with more.
_MOST_PATHS = 50  # in one message
# Code scanning needs a line even for a binary file.
_START_OF_FILE = {"startLine": 1, "startColumn": 1, "endLine": 1, "endColumn": 2}
# In a SARIF message, brackets make a link and braces a placeholder.
_SARIF_ESCAPES = str.maketrans({"[": "\\[", "]": "\\]", "{": "{{", "}": "}}"})

Record = dict[str, object]


def as_json(report: Report, fixes: Fixes) -> str:
    files = [file_record(file, fixes) for file in report.files]
    return json.dumps(document(report, files)) + "\n"


def document(report: Report, files: list[Record]) -> Record:
    """The whole report. The caller gives the files' records, since `inspect` adds to them."""
    warnings = [
        {"kind": each.kind, "message": each.message, "path": each.path, "line": each.line}
        for each in report.notices
    ]
    summary = totals.counts(report)
    if report.set_aside:
        summary["set_aside"] = report.set_aside
    return {
        "version": 1,
        "ok": not report.failed,
        "files": files,
        "warnings": warnings,
        "summary": summary,
    }


def file_record(file: Verdict, fixes: Fixes) -> Record:
    findings = []
    hints: tuple[str, ...] = ()
    if failure := fixes.failures.get(file.path):
        findings = [_finding_record(finding, each) for finding, each in failure.fixes.items()]
        hints = failure.hints
    return {
        "path": file.path,
        "format": file.contents.format,
        "status": file.status,
        "reason": file.reason,
        "globals": file.globals,
        "findings": findings,
        "advice": hints,
        "changes": file.changes._asdict() if file.changes else None,
    }


def _finding_record(finding: Finding, fixes: tuple[Fix, ...]) -> Record:
    fix_records = [
        {
            "kind": fix.kind,
            "description": fix.description,
            "policy": fix.policy,
            "command": "\n".join(fix.commands) or None,
        }
        for fix in fixes
    ]
    return {
        "rule": finding.rule,
        "global": finding.name,
        "member": finding.member,
        "offset": finding.offset,
        "message": wording.message(finding),
        "fixes": fix_records,
    }


def as_sarif(report: Report, fixes: Fixes) -> str:
    rules = [
        {
            "id": rule,
            "shortDescription": {"text": f"A checkpoint fails: {words.heading}."},
            "fullDescription": {"text": f"A checkpoint fails: {words.heading}. {words.help}"},
            "help": {"text": words.help},
            "defaultConfiguration": {"level": "error"},
            "properties": {"tags": ["security"], "security-severity": words.severity},
        }
        for rule, words in wording.RULES.items()
    ]
    notes = totals.about_not_read(report, _MOST_PATHS)
    if report.set_aside:
        notes.append(totals.about_set_aside(report))
    notifications = [
        {"level": "warning", "message": _sarif_message(wording.notice_text(notice))}
        for notice in report.notices
    ]
    notifications += [{"level": "note", "message": _sarif_message(note)} for note in notes]
    results = [
        _sarif_result(failure.path, finding)
        for failure in fixes.failures.values()
        for finding in failure.fixes
    ]
    run = {
        "tool": {"driver": {"name": "picklegate", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notifications}],
        "results": results[:_MOST_RESULTS],
    }
    log = {"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=2) + "\n"


def _sarif_result(path: str, finding: Finding) -> Record:
    text = wording.message(finding)
    if finding.member:
        text += f" (member {finding.member})"
    unquoted = "/:@" if path.startswith("hf://") else "/"
    location = {
        "artifactLocation": {"uri": quote(path, unquoted, errors="surrogateescape")},
        "region": _START_OF_FILE,
    }
    # This identifies a finding in a way that lasts when the model is trained again.
    identity = json.dumps([finding.rule, path, finding.name or finding.member])
    fingerprint = hashlib.sha256(identity.encode()).hexdigest()[:32]
    return {
        "ruleId": finding.rule,
        "level": "error",
        "message": _sarif_message(text),
        "locations": [{"physicalLocation": location}],
        # GitHub's own key is left to `upload-sarif`, which warns of any value that it did not make.
        "partialFingerprints": {"picklegateFinding/v1": fingerprint},
    }


def _sarif_message(text: str) -> dict[str, str]:
    return {"text": printable(text).translate(_SARIF_ESCAPES)}
