"""Watch a check as it reads files, so that fixes can be added to its report afterwards.

Every check makes an `Examiner`, and most checks pass. The rest of this package, and with it the
converter, is therefore imported only once a file has failed.
"""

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
    from picklegate.suggest.evidence import Evidence
    from picklegate.suggest.fixer import Fixer


class Examiner:
    """Give `on_read` to the check, and the check's report to `with_fixes` or `fixer`."""

    def __init__(self, project: Project, view: View) -> None:
        self._project = project
        self._view = view
        self.evidence: dict[str, Evidence] = {}  # by the path of each failing file

    def on_read(self, opened: Opened) -> None:
        if opened.result.findings:
            from picklegate.suggest.evidence import gather

            self.evidence[opened.result.path] = gather(opened, self._adviser)

    def fixer(self, report: Report, *, may_edit_policy: bool = True) -> Fixer:
        from picklegate.suggest.fixer import Fixer

        return Fixer(
            self._project, report, self._view, self.evidence, may_edit_policy=may_edit_policy
        )

    def with_fixes(self, report: Report, operands: Sequence[str] | None) -> Report:
        """Add the fixes to a report.

        `operands` are the arguments that make `picklegate fix` look at the same files. With None,
        as under `--no-policy`, no change to a policy is offered.
        """
        if not report.failed:
            return report
        fixer = self.fixer(report, may_edit_policy=operands is not None)
        return fixer.report(operands or ())

    @cached_property
    def _adviser(self) -> Adviser:
        from picklegate.convert.advice.offers import Adviser
        from picklegate.convert.read.files import Files

        return Adviser(Files(self._project.repository, self._project.root, self._view))
