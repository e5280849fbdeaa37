"""Turn a run's verdicts and fixes into what people and programs read.

totals    the summary line, which is all that most runs print
wording   how each rule, finding and warning is put
fixes     the records of fixes, and the folding of files that fail alike
text      the report for a terminal
github    the Action's annotations and step summary
data      JSON and SARIF
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from picklegate.escape import printable
from picklegate.report import totals
from picklegate.results import Report

if TYPE_CHECKING:
    from picklegate.report.fixes import Fixes

FORMATS = ("text", "json", "sarif", "github")


def render(
    report: Report, fixes: Fixes | None, format_name: str = "text", *, verbose: bool = False
) -> str:
    """The whole of a report. `fixes` may be None if no file failed."""
    has_news = report.notices or any(
        file.outcome in ("failed", "not_read") or file.changes for file in report.files
    )
    if format_name == "text" and not has_news and not verbose:
        return printable(totals.summary_line(report)) + "\n"

    from picklegate.report.fixes import Fixes

    fixes = fixes or Fixes()
    if format_name == "text":
        from picklegate.report import text

        return text.render(report, fixes, text.style_for_stdout(verbose=verbose))
    if format_name == "github":
        from picklegate.report import github

        return github.log(report, fixes)

    from picklegate.report import data

    if format_name == "sarif":
        return data.as_sarif(report, fixes)
    return data.as_json(report, fixes)
