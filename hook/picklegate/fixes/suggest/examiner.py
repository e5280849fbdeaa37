"""From findings to a plan: policy additions, conversions and advice; and applying that plan."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from picklegate.gate.project import Project
from picklegate.gate.runner import Opened
from picklegate.results import Report
from picklegate.sources.view import View

if TYPE_CHECKING:
    from picklegate.convert.advice.offers import Adviser
    from picklegate.fixes.suggest.evidence import Evidence
    from picklegate.fixes.suggest.fixer import Fixer


class Examiner:
    """Looks on while the gate reads, and then adds the fixes. A passing run imports no more."""

    def __init__(self, project: Project, view: View) -> None:
        self._project, self._view = project, view
        self.evidence: dict[str, Evidence] = {}

    def on_read(self, opened: Opened) -> None:
        if opened.result.findings:
            from picklegate.fixes.suggest.evidence import gather

            self.evidence[opened.result.path] = gather(opened, self._adviser)

    def fixer(self, report: Report, may_edit_policy: bool = True) -> Fixer:
        from picklegate.fixes.suggest.fixer import Fixer

        return Fixer(self._project, report, self._view, self.evidence, may_edit_policy)

    def with_fixes(self, report: Report, operands: Sequence[str] | None) -> Report:
        """`operands` make `picklegate fix` look at these files. None: no policy is to change."""
        if not report.failed:
            return report
        return self.fixer(report, operands is not None).report(operands or ())

    @cached_property
    def _adviser(self) -> Adviser:
        from picklegate.convert.advice.offers import Adviser
        from picklegate.convert.read.files import Files

        return Adviser(Files(self._project.repository, self._project.root, self._view))
