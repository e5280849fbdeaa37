"""`picklegate inspect`"""

import json
import os

from picklegate.commands.check import check_with_fixes, operands
from picklegate.commands.parser import Parser, say
from picklegate.explain import inventory, render
from picklegate.explain.explainer import Explainer
from picklegate.fixes.shell import Shell
from picklegate.gate import scope
from picklegate.gate.project import Project
from picklegate.results import Options
from picklegate.sources.disk import as_typed


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, several, or folders")
    parser.add_argument("--decompile", action="store_true", help="show fickling's Python for it")
    parser.add_argument("--format", choices=("text", "json"), default="text")
    parser.add_policy_option()
    parser.add_argument("--no-policy", action="store_true", help="judge by the defaults alone")
    args = parser.parse(arguments)
    if args.no_policy and args.policy:
        parser.error("--no-policy cannot be combined with --policy")
    with Project(args.policy) as project:
        chosen = scope.named(project, args.paths)
        is_one = len(args.paths) == len(chosen.paths) == 1
        is_one &= not os.path.isdir(as_typed(args.paths[0]))
        if args.decompile and not is_one:
            parser.error("--decompile takes one file")
        options = Options(no_policy=args.no_policy)
        report = check_with_fixes(project, chosen, options, operands(project, chosen, args))
        shell = Shell(project)
        explainer = Explainer(
            project,
            chosen.view,
            report.policies,
            lambda offer: shell.picklegate(*offer.words(shell.argument)),
        )
        explained = {
            file.path: explainer.explain(file.path, args.decompile)
            for file in report.files
            if is_one or file.outcome in ("failed", "passed", "trusted")
        }
    if args.format == "json":
        document = render.document(report, explained)
        print(
            json.dumps(document | ({} if is_one else inventory.fields(report, explained)), indent=2)
        )
    elif is_one:
        say(*render.lines(report, explained[report.files[0].path]))
    else:
        say(*inventory.lines(report, explained))
    return 1 if report.failed else 0
