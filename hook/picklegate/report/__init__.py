"""A report, rendered as text, JSON, SARIF or GitHub's workflow commands."""

from collections.abc import Callable
from importlib import import_module

from picklegate.results import Report

FORMATS = ("text", "json", "sarif", "github")


def render(report: Report, format_name: str) -> str:
    """With nothing left out."""
    renderer: Callable[[Report], str] = import_module(f"{__name__}.{format_name}").render
    return renderer(report)
