"""The values of `--format`. Each is a module of this package with a `render` function."""

from collections.abc import Callable
from importlib import import_module

from picklegate.results import Report

NAMES = ("text", "json", "sarif", "github")


def render(report: Report, format_name: str) -> str:
    """Render the whole of a report, importing only the module for that format."""
    module = import_module(f"picklegate.report.{format_name}")
    renderer: Callable[[Report], str] = module.render
    return renderer(report)
