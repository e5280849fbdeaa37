# FORWARD
from picklegate import report as package
from picklegate.results import Report

NAMES = package.FORMATS


def render(report: Report, format_name: str) -> str:
    return package.render(report, report.remedy, format_name)
