"""The Action's log: annotations, and then the text report, since GitHub shows only ten of them."""

from collections.abc import Iterable

from picklegate.escape import workflow_data, workflow_property
from picklegate.report import text, wording
from picklegate.results import FileResult, Notice, Report

_LONGEST_MESSAGE = 3000  # The runner cuts a message at 4,096 characters.
_NEWLINE = "%0A"


def render(report: Report) -> str:
    annotations = [*map(_about_file, report.failed), *map(_about_notice, report.notices)]
    return "".join(f"{line}\n" for line in annotations) + text.render(report)


def _about_file(file: FileResult) -> str:
    rules = dict.fromkeys(finding.rule for finding in file.findings)
    messages = map(wording.message, file.findings)
    return annotation("error", messages, title=", ".join(rules), path=file.path)


def _about_notice(notice: Notice) -> str:
    level = "notice" if notice.kind == "scope" else "warning"
    return annotation(
        level, [notice.message], title=notice.kind, path=notice.path, line=notice.line
    )


def annotation(
    level: str,
    messages: Iterable[str],
    *,
    title: str,
    path: str | None = None,
    line: int | None = None,
) -> str:
    """Make a workflow command, such as `::error file=m.pt,line=1,title=T::MESSAGE`."""
    properties = []
    if path:
        properties += [f"file={workflow_property(path)}", f"line={line or 1}"]
    properties.append("title=" + workflow_property(f"picklegate: {title}"))
    body = _NEWLINE.join(map(workflow_data, messages))
    return f"::{level} {','.join(properties)}::{body[:_LONGEST_MESSAGE]}"
