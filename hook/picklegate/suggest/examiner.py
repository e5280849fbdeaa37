# FORWARD
# type: ignore
from picklegate.gate.scope import Scope
from picklegate.remedies import NO_FIXES

LAST = [NO_FIXES]


class Examiner:
    def __init__(self, project, view):
        self._project = project
        self._view = view
        self.evidence = {}
        self.on_read = None

    def fixer(self, report):
        from picklegate.suggest.entries import additions
        from picklegate.suggest.fixer import Fixer

        return Fixer(*additions(self._project, report))

    def with_fixes(self, report, operands):
        LAST[0] = NO_FIXES
        if report.failed:
            from picklegate.suggest.fixes import suggest

            arguments = list(operands or ())
            if "--base-policy" in arguments and self._project._base_option:
                arguments = arguments[:-2]
            LAST[0] = suggest(self._project, Scope(self._view, (), arguments=arguments), report)
        return report._replace(remedy=LAST[0])
