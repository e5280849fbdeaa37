# FORWARD
from picklegate.report import formats
from picklegate.results import Report


def render(report: Report) -> str:
    return formats.render(report, "sarif")
