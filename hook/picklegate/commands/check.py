"""`picklegate check`"""

import argparse
import os
import sys

from picklegate import report
from picklegate.commands import Parser
from picklegate.commands.progress import progress
from picklegate.fixes import Examiner
from picklegate.gate import scope
from picklegate.gate.check import check
from picklegate.gate.project import Project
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
    parser.add_argument("--base-policy", metavar="FILE", help="an organisation's policy underneath")
    add_fetch_options(parser)
    parser.add_argument(
        "--allow-missing", action="store_true", help="warn of missing content instead of failing"
    )
    parser.add_argument("--format", choices=report.FORMATS, default="text")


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
    project.grant(access(args))
    if args.from_ref is not None:
        return scope.between(project, args.from_ref, args.to_ref or "HEAD")
    if args.to_ref is not None:
        parser.error("--to-ref needs --from-ref")
    if args.staged:
        return scope.staged(project)
    return scope.tracked(project) if args.all else None


def check_with_fixes(project: Project, chosen: scope.Scope, options: Options) -> Report:
    examiner = Examiner()
    outcome = check(project, chosen, options, examiner.on_read)
    return examiner.with_fixes(outcome, project, chosen.view)


def check_and_print(project: Project, chosen: scope.Scope, args: argparse.Namespace) -> int:
    outcome = check_with_fixes(
        project, chosen, Options(args.policy_ref, args.base_policy, access(args))
    )
    sys.stdout.write(report.render(outcome, args.format))
    return 1 if outcome.failed else 0
