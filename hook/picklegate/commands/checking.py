"""FORWARD"""

import os
from collections.abc import Sequence

from picklegate.gate.check import check
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.report import render
from picklegate.results import Options, Report
from picklegate.suggest.examiner import Examiner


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
    print(render(report, report.remedy, format_name, verbose=verbose), end="")
    return 1 if report.failed else 0
