"""`picklegate inspect`"""

import json
import os

from picklegate.commands import Parser, say
from picklegate.commands.check import check_with_fixes
from picklegate.core.errors import UserError
from picklegate.explain import explain, render
from picklegate.gate import scope
from picklegate.gate.project import Project
from picklegate.results import Options
from picklegate.sources.disk import as_typed


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument("path", metavar="PATH")
    parser.add_argument("--decompile", action="store_true", help="show fickling's Python for it")
    parser.add_argument("--format", choices=("text", "json"), default="text")
    parser.add_policy_option()
    args = parser.parse(arguments)
    if os.path.isdir(as_typed(args.path)):
        raise UserError(f"{args.path} is a folder; name one file, or use `picklegate check`")
    with Project(args.policy) as project:
        chosen = scope.named(project, [args.path])
        chosen = chosen._replace(paths=chosen.paths[:1])
        report = check_with_fixes(project, chosen, Options())
        explained = explain(project, chosen, args.decompile)
    if args.format == "json":
        print(json.dumps(render.document(report, explained), indent=2))
    else:
        say(*render.lines(report, explained))
    return 1 if report.failed else 0
