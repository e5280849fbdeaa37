"""SARIF 2.1.0, with the extra fields that GitHub's code scanning requires."""

import hashlib
import json
from urllib.parse import quote

from picklegate import __version__
from picklegate.core.records import Finding
from picklegate.escape import printable
from picklegate.report import wording
from picklegate.results import Report

_MOST_RESULTS = 25_000


def render(report: Report) -> str:
    results = [_result(file.path, finding) for file in report.failed for finding in file.findings]
    rules = [
        {
            "id": rule,
            "shortDescription": {"text": f"A checkpoint fails: {words.heading}."},
            "fullDescription": {"text": f"A checkpoint fails: {words.heading}. {words.help}"},
            "help": {"text": words.help},
            "defaultConfiguration": {"level": "error"},
            "properties": {"tags": ["security"], "security-severity": words.severity},
        }
        for rule, words in wording.WORDING.items()
    ]
    notifications = [
        {"level": "warning", "message": {"text": _inert(wording.notice_text(notice))}}
        for notice in report.notices
    ]
    run = {
        "tool": {"driver": {"name": "picklegate", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notifications}],
        "results": results[:_MOST_RESULTS],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _result(path: str, finding: Finding) -> dict[str, object]:
    identity = json.dumps([finding.rule, path, finding.name or finding.member])
    place = wording.place(finding)
    text = wording.message(finding) + (f" ({place})" if place else "")
    return {
        "ruleId": finding.rule,
        "level": "error",
        "message": {"text": _inert(text)},
        "locations": [
            {
                "physicalLocation": {
                    "artifactLocation": {"uri": quote(path, errors="surrogateescape")},
                    # Code scanning needs a line even for a binary file.
                    "region": {"startLine": 1, "startColumn": 1, "endLine": 1, "endColumn": 2},
                }
            }
        ],
        # `upload-sarif` computes `primaryLocationLineHash` itself, and warns of any other value.
        "partialFingerprints": {
            "picklegateFinding/v1": hashlib.sha256(identity.encode()).hexdigest()[:32]
        },
    }


def _inert(text: str) -> str:
    """In a SARIF message, brackets make a link and braces a placeholder."""
    return printable(text).translate({91: "\\[", 93: "\\]", 123: "{{", 125: "}}"})
