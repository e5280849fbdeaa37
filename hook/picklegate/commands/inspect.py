"""`picklegate inspect`: judge files as `check` does, and explain the verdicts."""

import argparse
import json
import os

from picklegate.commands import checking, options
from picklegate.commands.parser import Parser, say
from picklegate.convert.advice.offers import Offer
from picklegate.gate import base_policy, scope
from picklegate.gate.project import Project
from picklegate.inspect import as_json, as_text
from picklegate.inspect.explainer import Explainer, Explanation
from picklegate.results import Options, Report
from picklegate.shell import Shell
from picklegate.sources.disk import as_typed


def main(parser: Parser, arguments: list[str]) -> int:
    args = _parse(parser, arguments)
    with Project(args.policy) as project:
        chosen = scope.named(project, args.paths)
        is_one_file = _names_one_file(args.paths, chosen)
        if args.decompile and not is_one_file:
            parser.error("--decompile takes one file")
        report = _judge(project, chosen, args)
        explainer = _explainer(project, chosen, report)
        explained = {}
        for file in report.files:
            # A file that is named on its own is explained even if the policy excludes it.
            if is_one_file or file.status != "skipped":
                explained[file.path] = explainer.explain(file.path, decompile=args.decompile)
            else:
                explained[file.path] = Explanation()

    if args.format == "json":
        document = as_json.one_file if is_one_file else as_json.many_files
        print(json.dumps(document(report, explained), indent=2))
    elif is_one_file:
        say(*as_text.one_file(report, explained))
    else:
        say(*as_text.many_files(report, explained))
    return 1 if report.failed else 0


def _parse(parser: Parser, arguments: list[str]) -> argparse.Namespace:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, several, or folders")
    parser.add_argument("--decompile", action="store_true", help="show fickling's Python for it")
    parser.add_argument("--format", choices=("text", "json"), default="text")
    parser.add_policy_option()
    options.add_base_policy(parser)
    parser.add_argument("--no-policy", action="store_true", help="judge by the defaults alone")
    args = parser.parse(arguments)
    if args.no_policy and args.policy:
        parser.error("--no-policy cannot be combined with --policy")
    return args


def _names_one_file(typed: list[str], chosen: scope.Scope) -> bool:
    """A folder gets the inventory, even if it holds only one file."""
    if len(typed) != 1 or len(chosen.paths) != 1:
        return False
    return not os.path.isdir(as_typed(typed[0]))


def _judge(project: Project, chosen: scope.Scope, args: argparse.Namespace) -> Report:
    base = base_policy.find(project, args.base_policy, no_policy=args.no_policy)
    operands = checking.fix_operands(chosen, paths=args.paths, base_policy=args.base_policy)
    settings = Options(base=base, no_policy=args.no_policy)
    return checking.check_with_fixes(project, chosen, settings, operands)


def _explainer(project: Project, chosen: scope.Scope, report: Report) -> Explainer:
    shell = Shell(project)

    def command_for(offer: Offer) -> str:
        return shell.picklegate(*offer.words(shell.argument))

    return Explainer(project, chosen.view, report.policies, command_for)
