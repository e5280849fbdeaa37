"""`picklegate check`, and `picklegate hook`, which is the same with the files chosen for it."""

import argparse
import os
import sys
from contextlib import ExitStack

from picklegate.commands.parser import Parser, access_from, is_on_hub
from picklegate.gate import run, scope
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.report import FORMATS, render
from picklegate.results import OFFLINE, Access, Report


def check(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="files, folders or hf://ORG/NAME (default: --all)"
    )
    args = _parse(parser, arguments)
    has_range = args.from_ref is not None
    if args.paths and (args.staged or args.all or has_range):
        parser.error("paths cannot be combined with --staged, --all or --from-ref")

    access = access_from(args, allow_missing=args.allow_missing)
    if any(map(is_on_hub, args.paths)):
        return _check_with_hub(args, access)
    with Project(args.policy, base_option=args.base_policy, no_policy=args.no_policy) as project:
        project.grant(access)
        if args.paths:
            chosen = scope.named(project, args.paths)
        else:
            chosen = _scope_from_options(project, args) or scope.tracked(project)
        report = run.check(
            project, chosen, access, policy_ref=args.policy_ref, with_changes=has_range
        )
        return print_report(
            project, chosen, report, access, format_name=args.format, verbose=args.verbose
        )


def _check_with_hub(args: argparse.Namespace, access: Access) -> int:
    from picklegate.commands.parts import check_parts, joined_fixes, joined_report

    with ExitStack() as resources:
        parts = list(check_parts(args, access, resources, args.policy_ref))
        fixes = joined_fixes(parts, access)
    report = joined_report(parts)
    sys.stdout.write(render(report, fixes, args.format, verbose=args.verbose))
    return 1 if report.failed else 0


def hook(parser: Parser, arguments: list[str]) -> int:
    from picklegate.gate.pre_commit import hook_scope, once_per_run

    parser.add_argument("names", nargs="*", metavar="NAME", help="the files that pre-commit passes")
    args = _parse(parser, [_as_name_if_on_disk(argument) for argument in arguments])

    access = access_from(args, allow_missing=args.allow_missing)
    with Project(args.policy, base_option=args.base_policy, no_policy=args.no_policy) as project:
        project.grant(access)
        chosen = _scope_from_options(project, args) or hook_scope(project, args.names)
        options = repr(vars(args) | {"names": None})
        chosen = once_per_run(project, chosen, options, args.names)
        report = run.check(project, chosen, access, policy_ref=args.policy_ref)
        return print_report(
            project, chosen, report, access, format_name=args.format, verbose=args.verbose
        )


def print_report(
    project: Project,
    chosen: Scope,
    report: Report,
    access: Access = OFFLINE,
    *,
    format_name: str = "text",
    verbose: bool = False,
) -> int:
    """Suggest fixes for the files that failed, print the report, and return its exit code."""
    fixes = None
    if report.failed:
        from picklegate.suggest.fixes import suggest

        fixes = suggest(project, chosen, report, access)
    sys.stdout.write(render(report, fixes, format_name, verbose=verbose))
    return 1 if report.failed else 0


def _parse(parser: Parser, arguments: list[str]) -> argparse.Namespace:
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--staged", action="store_true", help="the changes in the index")
    what.add_argument("--all", action="store_true", help="every tracked file")
    what.add_argument("--from-ref", metavar="A", help="what --to-ref changed since it left A")
    parser.add_argument("--to-ref", metavar="B", help="the end of that range (default: HEAD)")
    parser.add_policy_option()
    parser.add_argument("--policy-ref", metavar="REF", help="use the policy as of this commit")
    parser.add_no_policy_option()
    parser.add_base_policy_option()
    parser.add_fetch_options()
    parser.add_allow_missing_option()
    parser.add_verbose_option()
    parser.add_argument("--format", choices=FORMATS, default="text")

    args = parser.parse(arguments)
    if args.no_policy and (args.policy or args.policy_ref):
        parser.error("--no-policy cannot be combined with --policy or --policy-ref")
    if args.to_ref is not None and args.from_ref is None:
        parser.error("--to-ref needs --from-ref")
    return args


def _scope_from_options(project: Project, args: argparse.Namespace) -> Scope | None:
    """The files that `--from-ref`, `--staged` or `--all` asks for, if one is given."""
    if args.from_ref is not None:
        return scope.between(project, args.from_ref, args.to_ref or "HEAD")
    if args.staged:
        return scope.staged(project)
    if args.all:
        return scope.tracked(project)
    return None


def _as_name_if_on_disk(argument: str) -> str:
    """pre-commit puts no `--` before the names, and a file can be called `--help`."""
    if argument.startswith("-") and os.path.lexists(argument):
        return f"./{argument}"
    return argument
