"""`picklegate inspect`: judge files as `check` does, and explain the verdicts."""

import json
import os
from contextlib import ExitStack

from picklegate.commands.check import CheckPart, check_parts, joined_fixes, joined_report
from picklegate.commands.parser import Parser, progress, say
from picklegate.inspect import render
from picklegate.inspect.explain import explain
from picklegate.report.fixes import Fixes
from picklegate.results import Access
from picklegate.sources.disk import as_typed


def inspect(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="files, folders or hf://ORG/NAME")
    parser.add_argument("--decompile", action="store_true", help="show fickling's Python for it")
    parser.add_argument("--format", choices=("text", "json"), default="text")
    parser.add_shared("--policy", "--base-policy", "--no-policy")
    args = parser.parse(arguments)

    access = Access(progress=progress)
    with ExitStack() as resources:
        parts = list(check_parts(args, access, resources))
        report = joined_report(parts)
        names_one_file = len(args.paths) == 1 and _names_one_file(args.paths[0], parts[0])
        if args.decompile and not names_one_file:
            parser.error("--decompile takes one file")
        # One path can stand for more, as a DVC pointer does for its outputs.
        is_one_file = names_one_file and len(report.files) == 1
        explanations = [
            each._replace(verdict=part.renamed(each.verdict))
            for part in parts
            for each in explain(
                part.project,
                part.scope,
                part.report,
                with_excluded=is_one_file,
                decompile=args.decompile,
            )
        ]
        fixes = Fixes()
        if is_one_file or args.format == "json":
            fixes = joined_fixes(parts, access)

    if args.format == "json":
        document = render.as_json(report, fixes, explanations, with_inventory=not is_one_file)
        print(json.dumps(document, indent=2))
    elif is_one_file:
        say(*render.one_file(report, fixes, explanations[0]))
    else:
        say(*render.many_files(report, explanations))
    return 1 if report.failed else 0


def _names_one_file(argument: str, part: CheckPart) -> bool:
    """A folder gets the inventory, even if it holds only one file."""
    if len(part.scope.paths) != 1:
        return False
    if part.hub:
        return argument == part.prefix + part.scope.paths[0]
    return not os.path.isdir(as_typed(argument))
