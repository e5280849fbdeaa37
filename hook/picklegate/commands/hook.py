"""`picklegate hook`: what pre-commit runs."""

import os

from picklegate.commands import check
from picklegate.commands.parser import Parser
from picklegate.gate.pre_commit import hook_scope, once_per_run
from picklegate.gate.project import Project


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument("names", nargs="*", metavar="NAME", help="the files that pre-commit passes")
    check.add_options(parser)
    # pre-commit puts no `--` before the names, and a file can be called `--help`.
    args = parser.parse(
        [f"./{each}" if each[:1] == "-" and os.path.lexists(each) else each for each in arguments]
    )
    with Project(args.policy) as project:
        chosen = check.chosen_scope(parser, project, args) or hook_scope(project, args.names)
        chosen = once_per_run(project, chosen, repr(vars(args) | {"names": None}), args.names)
        return check.check_and_print(project, chosen, args)
