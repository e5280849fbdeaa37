"""The report as SARIF 2.1.0, with the extra fields that GitHub's code scanning requires."""

import hashlib
import json
from urllib.parse import quote

from picklegate import __version__
from picklegate.core.records import Finding, Rule
from picklegate.escape import printable
from picklegate.report import wording
from picklegate.report.rules import WORDING
from picklegate.results import Notice, Report

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_MOST_RESULTS = 25_000  # Code scanning refuses a run with more.
# Code scanning needs a line even for a binary file.
_START_OF_FILE = {"startLine": 1, "startColumn": 1, "endLine": 1, "endColumn": 2}
# In a SARIF message, brackets make a link and braces a placeholder.
_ESCAPES = str.maketrans({"[": "\\[", "]": "\\]", "{": "{{", "}": "}}"})


def render(report: Report) -> str:
    rules = [_rule(rule) for rule in WORDING]
    notifications = [_notification(notice) for notice in report.notices]
    results = [_result(file.path, finding) for file in report.failed for finding in file.findings]
    run = {
        "tool": {"driver": {"name": "picklegate", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notifications}],
        "results": results[:_MOST_RESULTS],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(rule: Rule) -> dict[str, object]:
    words = WORDING[rule]
    return {
        "id": rule,
        "shortDescription": {"text": f"A checkpoint fails: {words.heading}."},
        "fullDescription": {"text": f"A checkpoint fails: {words.heading}. {words.help}"},
        "help": {"text": words.help},
        "defaultConfiguration": {"level": "error"},
        "properties": {"tags": ["security"], "security-severity": words.severity},
    }


def _notification(notice: Notice) -> dict[str, object]:
    return {"level": "warning", "message": _message(wording.notice_text(notice))}


def _result(path: str, finding: Finding) -> dict[str, object]:
    text = wording.message(finding)
    if finding.member:
        text += f" (member {finding.member})"
    location = {
        "artifactLocation": {"uri": quote(path, errors="surrogateescape")},
        "region": _START_OF_FILE,
    }
    return {
        "ruleId": finding.rule,
        "level": "error",
        "message": _message(text),
        "locations": [{"physicalLocation": location}],
        # GitHub's own key is left to `upload-sarif`, which warns of any value that it did not make.
        "partialFingerprints": {"picklegateFinding/v1": _fingerprint(path, finding)},
    }


def _fingerprint(path: str, finding: Finding) -> str:
    """Identify a finding in a way that lasts when the model is trained again."""
    identity = json.dumps([finding.rule, path, finding.name or finding.member])
    return hashlib.sha256(identity.encode()).hexdigest()[:32]


def _message(text: str) -> dict[str, str]:
    return {"text": printable(text).translate(_ESCAPES)}
