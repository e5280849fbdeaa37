"""`picklegate allow`"""

import argparse

from picklegate.commands import editing
from picklegate.commands.parser import Parser, checked
from picklegate.core.errors import UserError
from picklegate.core.names import LOAD_TYPE, canonical
from picklegate.core.policy.load import parse_global, parse_pattern, parse_preset
from picklegate.core.policy.match import Policies, denying_names
from picklegate.core.policy.model import Entry, cite, days_left
from picklegate.core.sightings import Sighting, Use
from picklegate.core.uses import danger_of
from picklegate.gate.project import Project
from picklegate.policy_editing.file import PolicyFile


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument(
        "globals", nargs="*", metavar="GLOBAL", type=checked(parse_global), help="pkg.Name or pkg.*"
    )
    parser.add_argument(
        "--preset", action="append", default=[], metavar="NAME", type=checked(parse_preset)
    )
    parser.add_argument(
        "--path",
        action="append",
        default=[],
        metavar="GLOB",
        type=checked(lambda text: parse_pattern(text.replace("\\", "/"))),
        help="only in files that match this gitignore pattern, from the repository's root",
    )
    parser.add_argument("--reason", metavar="TEXT")
    editing.add_expiry_option(parser)
    parser.add_policy_option()
    args = parser.parse(arguments)
    if not args.globals and not args.preset:
        parser.error("name a global or a --preset")
    if not args.globals and (args.path or args.reason or args.expires):
        parser.error("--path, --reason and --expires are for globals; a preset applies everywhere")

    with Project(args.policy) as project, editing.open_policy(project) as file:
        _refuse_the_unfit(args, file)
        for preset in args.preset:
            if preset not in Policies(file.policy).presets:
                file.add("presets", preset)
        for name in args.globals:
            _allow(file, name, args)
        return editing.finish(project, file)


def _refuse_the_unfit(args: argparse.Namespace, file: PolicyFile) -> None:
    refusals = []
    deny = Policies(file.policy).deny
    for name in args.globals:
        module, _, last = name.rpartition(".")
        # `commands.Job` can be the user's own, but with these two an entry admits danger.
        meant = canonical(name, python2=bool(args.path and args.reason) or last.islower())
        use: Use = "called" if meant == LOAD_TYPE else "instantiated"
        sighting = Sighting(module, last, meant, None, 0, frozenset([use]))
        if danger := danger_of(sighting):
            refusals.append(
                f"{name} is dangerous: it {danger}. To accept one file that you have reviewed,"
                " run `picklegate trust PATH --reason TEXT`"
            )
        for entry in dict.fromkeys(deny.named(denying_names(sighting, is_dangerous=False))):
            if not entry.paths and days_left(entry) >= 0:
                refusals.append(f"{name} is denied by {cite(entry)}; remove that entry first")
    if refusals:
        raise UserError(*refusals)


def _allow(file: PolicyFile, name: str, args: argparse.Namespace) -> None:
    reason = (args.reason or "").strip() or None
    entry = Entry(name, tuple(dict.fromkeys(args.path)), reason, args.expires)
    for position, old in enumerate(file.policy.allow):
        if canonical(old.name) == canonical(name) and set(old.paths) == set(entry.paths):
            expires = entry.expires or (old.expires if days_left(old) >= 0 else None)
            entry = old._replace(reason=entry.reason or old.reason, expires=expires)
            if entry != old:
                file.replace("allow", position, entry)
            return
    file.add("allow", entry)
