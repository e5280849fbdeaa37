"""From findings to advice, policy fragments and commands."""

from __future__ import annotations

from typing import TYPE_CHECKING

from picklegate.gate.files import Opened
from picklegate.gate.project import Project
from picklegate.results import Report
from picklegate.sources import View

if TYPE_CHECKING:
    from picklegate.fixes.evidence import Evidence


class Examiner:
    """Looks on while the gate reads, and then adds the fixes. A passing run imports no more."""

    def __init__(self) -> None:
        self.evidence: dict[str, Evidence] = {}

    def on_read(self, opened: Opened) -> None:
        if opened.result.findings:
            from picklegate.fixes.evidence import gather

            self.evidence[opened.result.path] = gather(opened)

    def with_fixes(self, report: Report, project: Project, view: View) -> Report:
        if not report.failed:
            return report
        from picklegate.fixes.fixer import Fixer

        fixer = Fixer(project, report.policies, view, self.evidence)
        files = tuple(fixer.fix(file) if file.findings else file for file in report.files)
        return report._replace(files=files, remedy=fixer.remedy())
