"""Annotations for GitHub Actions, followed by the text report, since only ten are shown."""

from collections.abc import Iterable

from picklegate.escape import workflow_data, workflow_property
from picklegate.report import text, wording
from picklegate.results import Report

_LONGEST_MESSAGE = 3000


def render(report: Report) -> str:
    lines = []
    for file in report.failed:
        rules = ", ".join(dict.fromkeys(finding.rule for finding in file.findings))
        messages = [wording.message(finding) for finding in file.findings]
        lines.append(annotation("error", messages, rules, file.path))
    for notice in report.notices:
        level = "notice" if notice.kind == "scope" else "warning"
        lines.append(annotation(level, [notice.message], notice.kind, notice.path, notice.line))
    return "".join(line + "\n" for line in lines) + text.render(report)


def annotation(
    level: str,
    messages: Iterable[str],
    title: str,
    path: str | None = None,
    line: int | None = None,
) -> str:
    where = f"file={workflow_property(path)},line={line or 1}," if path else ""
    body = "%0A".join(map(workflow_data, messages))[:_LONGEST_MESSAGE]
    return f"::{level} {where}title={workflow_property('picklegate: ' + title)}::{body}"
