"""`picklegate allow`: add presets and entries to the policy."""

import argparse
from collections.abc import Iterator

from picklegate.commands import editing
from picklegate.commands.parser import Parser, checked, say
from picklegate.core.errors import UserError
from picklegate.core.names import LOAD_TYPE, canonical
from picklegate.core.policy.load import parse_global, parse_pattern, parse_preset
from picklegate.core.policy.match import Policies, denying_names
from picklegate.core.policy.model import Entry, cite, days_left
from picklegate.core.sightings import Sighting, Use
from picklegate.core.uses import danger_of
from picklegate.gate import base_policy
from picklegate.gate.project import Project
from picklegate.policy_editing.file import PolicyFile
from picklegate.report.style import COMPLETE
from picklegate.report.wording import ABOUT_PRESETS, listed


def main(parser: Parser, arguments: list[str]) -> int:
    _add_options(parser)
    args = parser.parse(arguments)
    _check_usage(parser, args)
    paths = tuple(dict.fromkeys(args.path))
    entries = [Entry(name, paths, args.reason or None, args.expires) for name in args.names]

    with Project(args.policy) as project, editing.open_policy(project) as file:
        policies = Policies(file.policy, base_policy.find(project))
        refusals: list[str] = []
        for entry in entries:
            refusals += _refusals(entry, policies, may_be_dangerous=args.dangerous)
        if refusals:
            raise UserError(*refusals)

        for preset in args.preset:
            if preset not in Policies(file.policy).presets:
                file.add("presets", preset)
        for entry in entries:
            _add_or_update(file, entry)

        exit_code = editing.finish(project, file)
        if file.changes:
            for caution in _cautions(entries, args):
                say(*COMPLETE.prose(caution))
        return exit_code


def _add_options(parser: Parser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        type=checked(parse_global),
        help="a name as the report gives it, such as pkg.Net, or pkg.* for a whole package",
    )
    parser.add_argument(
        "--preset",
        action="append",
        default=[],
        metavar="PRESET",
        type=checked(parse_preset),
        help="allow one library's names everywhere; `picklegate presets` lists them",
    )
    parser.add_argument(
        "--path",
        action="append",
        default=[],
        metavar="GLOB",
        type=checked(_parse_path),
        help="only in files that match this gitignore pattern, from the repository's root",
    )
    parser.add_argument("--reason", metavar="TEXT", type=str.strip, help="why, for the reviewer")
    parser.add_argument(
        "--dangerous",
        action="store_true",
        help="also names that can run code; needs --path and --reason",
    )
    editing.add_expiry_option(parser)
    parser.add_policy_option()


def _parse_path(text: str) -> str:
    """A policy spells paths with `/`, but a Windows shell completes them with backslashes."""
    return parse_pattern(text.replace("\\", "/"))


def _check_usage(parser: Parser, args: argparse.Namespace) -> None:
    if not args.names and not args.preset:
        parser.error("give a name to allow, or a --preset")
    if not args.names and (args.path or args.reason or args.expires or args.dangerous):
        parser.error(
            "--path, --reason, --expires and --dangerous are for names; a preset applies everywhere"
        )
    if args.dangerous and not (args.path and args.reason):
        parser.error("--dangerous needs both --path and --reason")
    if args.dangerous and any(name.endswith("*") for name in args.names):
        parser.error("--dangerous needs exact names, since no wildcard covers a dangerous one")


def _refusals(entry: Entry, policies: Policies, *, may_be_dangerous: bool) -> Iterator[str]:
    """Say why an entry must not be written, or would have no effect."""
    sighting = _as_sighting(entry)
    danger = danger_of(sighting)
    if danger and not may_be_dangerous:
        yield (
            f"{entry.name} is dangerous: it {danger}. Such an entry takes"
            " `--dangerous --path GLOB --reason TEXT`, and lets any file on those paths run code."
            " To accept just one reviewed file, run `picklegate trust PATH --reason TEXT`"
        )
    elif danger and policies.base.strict:
        yield (
            f"{entry.name} is dangerous, and the base policy {policies.base.source} is `strict`,"
            " so only an entry there can allow it"
        )

    names = denying_names(sighting, is_dangerous=danger is not None)
    for denial in dict.fromkeys(policies.deny.named(names)):
        if not denial.paths and days_left(denial) >= 0:
            yield f"{entry.name} is denied by {cite(denial)}; remove that entry first"


def _as_sighting(entry: Entry) -> Sighting:
    """Picture an entry's name in a file, in its most harmless use, so that it can be judged."""
    module, _, name = entry.name.rpartition(".")

    # `commands` ran programs in Python 2, and `commands.Job` may well be the user's own class. The
    # old meaning counts for a function, and for an entry that would admit a dangerous name.
    could_admit_danger = bool(entry.paths and entry.reason)
    meant = canonical(entry.name, python2=could_admit_danger or name.islower())

    use: Use = "instantiated"
    if meant == LOAD_TYPE:
        use = "called"  # its only harmless use
    return Sighting(module, name, meant, member=None, offset=0, uses=frozenset([use]))


def _add_or_update(file: PolicyFile, entry: Entry) -> None:
    """An entry for the same name and paths is updated, and keeps what the new one does not set."""
    for position, old in enumerate(file.policy.allow):
        if canonical(old.name) != canonical(entry.name) or set(old.paths) != set(entry.paths):
            continue
        expires = entry.expires
        if expires is None and days_left(old) >= 0:
            expires = old.expires
        updated = old._replace(reason=entry.reason or old.reason, expires=expires)
        if updated != old:
            file.replace("allow", position, updated)
        return
    file.add("allow", entry)


def _cautions(entries: list[Entry], args: argparse.Namespace) -> Iterator[str]:
    if args.preset:
        yield ABOUT_PRESETS
    if args.dangerous:
        paths = listed([f"`{path}`" for path in entries[0].paths], len(entries[0].paths))
        yield (
            f"Any file at {paths} may now use these names, and so run code when it is loaded."
            " Review each change to such a file as you would a change to a program."
        )
