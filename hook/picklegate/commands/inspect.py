"""`picklegate inspect`"""

import json
import os

from picklegate import scope
from picklegate.commands import Parser, say
from picklegate.errors import UserError
from picklegate.explain import explain
from picklegate.project import Project
from picklegate.records import Options
from picklegate.report import explanation
from picklegate.run import run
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
        report = run(project, chosen, Options())
        explained = explain(project, chosen, args.decompile)
    if args.format == "json":
        print(json.dumps(explanation.document(report, explained), indent=2))
    else:
        say(*explanation.lines(report, explained))
    return 1 if report.failed else 0
