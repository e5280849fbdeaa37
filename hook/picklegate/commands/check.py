"""`picklegate check`"""

import argparse
import os
import sys
from collections.abc import Sequence

from picklegate import report
from picklegate.commands.parser import Parser
from picklegate.commands.progress import progress
from picklegate.fixes.suggest.examiner import Examiner
from picklegate.gate import scope
from picklegate.gate.check import check
from picklegate.gate.project import Project
from picklegate.report import text
from picklegate.report.style import Style
from picklegate.results import Access, Options, Report


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="files or folders (default: --all)"
    )
    add_options(parser)
    args = parser.parse(arguments)
    with Project(args.policy) as project:
        chosen = chosen_scope(parser, project, args)
        if chosen and args.paths:
            parser.error("paths cannot be combined with --staged, --all or --from-ref")
        if chosen is None:
            chosen = scope.named(project, args.paths) if args.paths else scope.tracked(project)
        return check_and_print(project, chosen, args)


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
    add_shared_options(parser)
    parser.add_argument("--format", choices=report.FORMATS, default="text")


def add_shared_options(parser: Parser) -> None:
    parser.add_argument("--base-policy", metavar="FILE", help="an organisation's policy underneath")
    add_fetch_options(parser)
    parser.add_argument(
        "--allow-missing", action="store_true", help="warn of missing content instead of failing"
    )
    parser.add_argument("--verbose", action="store_true", help="leave nothing out of the report")


def add_fetch_options(parser: Parser) -> None:
    parser.add_argument(
        "--fetch", action="store_true", help="read missing checkpoints from the LFS server"
    )
    parser.add_argument("--fetch-all", action="store_true", help="the same for every LFS pointer")


def access(args: argparse.Namespace) -> Access:
    return Access(
        "all" if args.fetch_all else "missing" if args.fetch else "none",
        getattr(args, "allow_missing", False),
        os.environ.get("PICKLEGATE_TOKEN"),
        progress=progress,
    )


def chosen_scope(parser: Parser, project: Project, args: argparse.Namespace) -> scope.Scope | None:
    if args.no_policy and (args.policy or args.policy_ref):
        parser.error("--no-policy cannot be combined with --policy or --policy-ref")
    project.grant(access(args))
    if args.from_ref is not None:
        return scope.between(project, args.from_ref, args.to_ref or "HEAD")
    if args.to_ref is not None:
        parser.error("--to-ref needs --from-ref")
    if args.staged:
        return scope.staged(project)
    return scope.tracked(project) if args.all else None


def check_with_fixes(
    project: Project, chosen: scope.Scope, options: Options, operands: Sequence[str] = ("--all",)
) -> Report:
    """`operands` make `picklegate fix` look at the same files."""
    examiner = Examiner(project, chosen.view)
    outcome = check(project, chosen, options, examiner.on_read)
    return examiner.with_fixes(outcome, None if options.no_policy else operands)


def operands(project: Project, chosen: scope.Scope, args: argparse.Namespace) -> list[str]:
    # `commit -a` stages into an index of its own, which is gone once the commit is refused.
    index = os.path.basename(os.environ.get("GIT_INDEX_FILE", "index"))
    is_staged = chosen.view.is_recorded and not chosen.view.commit and index == "index"
    named = getattr(args, "paths", [] if project.repository else ["."])
    words = [f"./{each}" if each[:1] == "-" else each for each in named]
    words = words or ["--all"] * (not is_staged)
    base = getattr(args, "base_policy", None)
    return [*words, "--base-policy", base] if base else words


def check_and_print(project: Project, chosen: scope.Scope, args: argparse.Namespace) -> int:
    # Only `check` has paths. The hook's reader is the author, who knows what changed.
    with_changes = args.from_ref is not None and hasattr(args, "paths")
    options = Options(args.policy_ref, args.base_policy, access(args), args.no_policy, with_changes)
    return show(check_with_fixes(project, chosen, options, operands(project, chosen, args)), args)


def show(outcome: Report, args: argparse.Namespace) -> int:
    chosen = getattr(args, "format", "text")
    is_text = chosen == "text"
    sys.stdout.write(
        text.render(outcome, style(args)) if is_text else report.render(outcome, chosen)
    )
    return 1 if outcome.failed else 0


def style(args: argparse.Namespace) -> Style:
    is_in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    plain = Style(getattr(args, "verbose", False) or is_in_ci)
    if not sys.stdout.isatty():
        return plain
    has_colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    has_colour &= os.name != "nt" or "WT_SESSION" in os.environ
    columns = os.get_terminal_size(sys.stdout.fileno()).columns or plain.width
    return plain._replace(width=min(max(columns, 40), plain.width), has_colour=has_colour)
