"""`picklegate inspect`: judge files as `check` does, and explain the verdicts."""

import json
import os

from picklegate.commands.parser import Parser, say
from picklegate.gate import run, scope
from picklegate.gate.project import Project
from picklegate.inspect import render
from picklegate.inspect.explain import explain
from picklegate.remedies import NO_FIXES
from picklegate.sources.disk import as_typed
from picklegate.suggest.fixes import suggest


def inspect(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, several, or folders")
    parser.add_argument("--decompile", action="store_true", help="show fickling's Python for it")
    parser.add_argument("--format", choices=("text", "json"), default="text")
    parser.add_policy_option()
    parser.add_base_policy_option()
    parser.add_no_policy_option()
    args = parser.parse(arguments)

    with Project(args.policy, base_option=args.base_policy, no_policy=args.no_policy) as project:
        files = scope.named(project, args.paths)
        # A folder gets the inventory, even if it holds only one file.
        names_one_file = len(args.paths) == 1 and not os.path.isdir(as_typed(args.paths[0]))
        if args.decompile and not (names_one_file and len(files.paths) == 1):
            parser.error("--decompile takes one file")
        report = run.check(project, files)
        # One path can stand for more, as a DVC pointer does for its outputs.
        is_one_file = names_one_file and len(report.files) == 1
        explanations = explain(
            project, files, report, with_excluded=is_one_file, decompile=args.decompile
        )
        fixes = NO_FIXES
        if report.failed and (is_one_file or args.format == "json"):
            fixes = suggest(project, files, report)

    if args.format == "json":
        document = render.as_json(report, fixes, explanations, with_inventory=not is_one_file)
        print(json.dumps(document, indent=2))
    elif is_one_file:
        say(*render.one_file(report, fixes, explanations[0]))
    else:
        say(*render.many_files(report, explanations))
    return 1 if report.failed else 0
