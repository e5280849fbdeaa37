"""`picklegate check`: judge named files, the index or a range of commits.

`picklegate hook` takes the same options, so it uses the public functions here too.
"""

import argparse
import os
import sys

from picklegate.commands import checking, options
from picklegate.commands.parser import Parser
from picklegate.gate import base_policy, scope
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.report import formats, text
from picklegate.report.style import Style
from picklegate.results import Options, Report

_NARROWEST = 40  # columns


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="files or folders (default: --all)"
    )
    add_options(parser)
    args = parser.parse(arguments)
    refuse_conflicts(parser, args)
    has_range = args.from_ref is not None
    if args.paths and (args.staged or args.all or has_range):
        parser.error("paths cannot be combined with --staged, --all or --from-ref")

    with Project(args.policy) as project:
        gate_options = read_options(project, args, with_changes=has_range)
        project.grant(gate_options.access)
        if args.paths:
            chosen = scope.named(project, args.paths)
        else:
            chosen = scope_from_options(project, args) or scope.tracked(project)
        operands = checking.fix_operands(chosen, paths=args.paths, base_policy=args.base_policy)
        report = checking.check_with_fixes(project, chosen, gate_options, operands)
    return print_report(report, format_name=args.format, verbose=args.verbose)


def add_options(parser: Parser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--staged", action="store_true", help="the changes in the index")
    what.add_argument("--all", action="store_true", help="every tracked file")
    what.add_argument("--from-ref", metavar="A", help="what --to-ref changed since it left A")
    parser.add_argument("--to-ref", metavar="B", help="the end of that range (default: HEAD)")
    parser.add_policy_option()
    parser.add_argument("--policy-ref", metavar="REF", help="use the policy as of this commit")
    parser.add_argument(
        "--no-policy", action="store_true", help="the defaults alone: for other people's files"
    )
    options.add_base_policy(parser)
    options.add_fetch(parser)
    options.add_allow_missing(parser)
    options.add_verbose(parser)
    parser.add_argument("--format", choices=formats.NAMES, default="text")


def refuse_conflicts(parser: Parser, args: argparse.Namespace) -> None:
    if args.no_policy and (args.policy or args.policy_ref):
        parser.error("--no-policy cannot be combined with --policy or --policy-ref")
    if args.to_ref is not None and args.from_ref is None:
        parser.error("--to-ref needs --from-ref")


def read_options(project: Project, args: argparse.Namespace, *, with_changes: bool) -> Options:
    """Turn the command line into the gate's options, reading the base policy if there is one."""
    return Options(
        policy_ref=args.policy_ref,
        base=base_policy.find(project, args.base_policy, no_policy=args.no_policy),
        access=options.access(args, allow_missing=args.allow_missing),
        no_policy=args.no_policy,
        with_changes=with_changes,
    )


def scope_from_options(project: Project, args: argparse.Namespace) -> Scope | None:
    """Return the files that `--from-ref`, `--staged` or `--all` asks for, if one is given."""
    if args.from_ref is not None:
        return scope.between(project, args.from_ref, args.to_ref or "HEAD")
    if args.staged:
        return scope.staged(project)
    if args.all:
        return scope.tracked(project)
    return None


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
