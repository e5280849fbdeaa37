"""Run the gate and print its report: the steps that every command which judges has in common."""

import os
import sys
from collections.abc import Sequence

from picklegate.gate.check import check
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.report import formats, text
from picklegate.report.style import Style
from picklegate.results import Options, Report
from picklegate.suggest.examiner import Examiner

_NARROWEST = 40  # columns


def check_with_fixes(
    project: Project, scope: Scope, options: Options, operands: Sequence[str] = ("--all",)
) -> Report:
    """Judge the files in scope, and add a fix to each finding.

    `operands` go after `picklegate fix` where the report suggests it; see `fix_operands`.
    """
    examiner = Examiner(project, scope.view)
    report = check(project, scope, options, examiner.on_read)
    if options.no_policy:
        return examiner.with_fixes(report, operands=None)
    return examiner.with_fixes(report, operands)


def fix_operands(
    scope: Scope, *, paths: Sequence[str] = (), base_policy: str | None = None
) -> list[str]:
    """Return the arguments that make `picklegate fix` judge what this run judged.

    `paths` and `base_policy` are as the user typed them.
    """
    operands = [_not_an_option(path) for path in paths]
    if not paths and not _is_what_is_staged(scope):
        operands.append("--all")
    if base_policy:
        operands += ["--base-policy", base_policy]
    return operands


def _not_an_option(path: str) -> str:
    if path.startswith("-"):
        return f"./{path}"
    return path


def _is_what_is_staged(scope: Scope) -> bool:
    """Tell whether a bare `picklegate fix`, run afterwards, would find the same files."""
    is_an_index = scope.view.is_recorded and not scope.view.commit
    # `git commit -a` stages into a temporary index, which is gone once the commit is refused.
    index_name = os.path.basename(os.environ.get("GIT_INDEX_FILE", "index"))
    return is_an_index and index_name == "index"


def print_report(report: Report, *, format_name: str = "text", verbose: bool = False) -> int:
    """Print a report, and return the exit code for its verdict."""
    if format_name == "text":
        sys.stdout.write(text.render(report, _style(verbose=verbose)))
    else:
        sys.stdout.write(formats.render(report, format_name))
    return 1 if report.failed else 0


def _style(*, verbose: bool) -> Style:
    # Nobody can rerun a CI job with `--verbose`, so its log is always complete.
    is_in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    style = Style(is_complete=verbose or is_in_ci, is_verbose=verbose)
    if not sys.stdout.isatty():
        return style
    columns = os.get_terminal_size(sys.stdout.fileno()).columns or style.width
    width = min(max(columns, _NARROWEST), style.width)
    return style._replace(width=width, has_colour=_terminal_has_colour())


def _terminal_has_colour() -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    # The old Windows console prints colour codes as text. Windows Terminal sets this variable.
    return os.name != "nt" or "WT_SESSION" in os.environ
