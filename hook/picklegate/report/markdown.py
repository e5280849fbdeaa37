# FORWARD
from picklegate.remedies import NO_FIXES
from picklegate.report import github
from picklegate.results import Report

render_error = github.error_summary


def render(report: Report) -> str:
    return github.step_summary(report, report.remedy or NO_FIXES)
