"""`picklegate hook`: what pre-commit runs."""

import os

from picklegate.commands import check, checking
from picklegate.commands.parser import Parser
from picklegate.gate.pre_commit import hook_scope, once_per_run
from picklegate.gate.project import Project


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument("names", nargs="*", metavar="NAME", help="the files that pre-commit passes")
    check.add_options(parser)
    args = parser.parse([_as_name_if_on_disk(argument) for argument in arguments])
    check.refuse_conflicts(parser, args)

    with Project(args.policy) as project:
        # The hook's reader is the author, who needs no list of what changed.
        options = check.read_options(project, args, with_changes=False)
        project.grant(options.access)
        scope = check.scope_from_options(project, args) or hook_scope(project, args.names)
        settings = repr(vars(args) | {"names": None})
        scope = once_per_run(project, scope, settings, args.names)
        # Outside a repository, `fix` has no tracked files to fall back on.
        paths = [] if project.repository else ["."]
        operands = checking.fix_operands(scope, paths=paths, base_policy=args.base_policy)
        report = checking.check_with_fixes(project, scope, options, operands)
    return checking.print_report(report, format_name=args.format, verbose=args.verbose)


def _as_name_if_on_disk(argument: str) -> str:
    """pre-commit puts no `--` before the names, and a file can be called `--help`."""
    if argument.startswith("-") and os.path.lexists(argument):
        return f"./{argument}"
    return argument
