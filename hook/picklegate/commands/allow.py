"""`picklegate allow` admits names and presets. `picklegate trust` accepts one exact file."""

import argparse
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import date

from picklegate.commands import editing
from picklegate.commands.parser import Parser, checked, say
from picklegate.core.errors import UserError
from picklegate.core.names import LOAD_TYPE, canonical
from picklegate.core.policy.danger import danger_of
from picklegate.core.policy.judge import denying_names
from picklegate.core.policy.load import parse_date, parse_global, parse_preset, parse_sha256
from picklegate.core.policy.model import Entry, Policies, Trust, cite, days_left
from picklegate.core.policy.paths import parse_pattern
from picklegate.core.records import Sighting, Use
from picklegate.gate import scope
from picklegate.gate.project import Project
from picklegate.gate.run import check_by
from picklegate.policy_editing.file import PolicyFile
from picklegate.policy_editing.patterns import literal_pattern
from picklegate.report.text import COMPLETE
from picklegate.suggest.sentences import about_overridden_trust


def allow(parser: Parser, arguments: list[str]) -> int:
    _add_options(parser)
    args = parser.parse(arguments)
    _check_usage(parser, args)
    paths = tuple(dict.fromkeys(args.path))
    names = {canonical(name): name for name in args.names}.values()
    entries = [Entry(name, paths, args.reason or None, args.expires) for name in names]

    with Project(args.policy) as project, editing.open_policy(project) as file:
        policies = Policies(file.policy, project.base)
        refusals: list[str] = []
        for entry in entries:
            refusals += _refusals(entry, policies, may_be_dangerous=args.dangerous)
        if refusals:
            raise UserError(*refusals)

        for preset in args.preset:
            if preset not in Policies(file.policy).presets:
                file.add_all("presets", [preset])
        _add_or_update(file, entries)
        editing.finish(project, file)

    if file.changes and args.dangerous:
        where = ", ".join(f"`{path}`" for path in paths)
        caution = (
            f"Any file at {where} may now use these names, and so run code when it is loaded."
            " Review each change to such a file as you would a change to a program."
        )
        say(*COMPLETE.prose(caution))
    return 0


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
    _add_expiry_option(parser)
    parser.add_shared("--policy")


def _add_expiry_option(parser: Parser) -> None:
    parser.add_argument(
        "--expires", metavar="DATE", type=checked(_future_date), help="its last day: 2030-06-30"
    )


def _future_date(text: str) -> str:
    day = parse_date(text)
    if date.fromisoformat(day) < date.today():
        raise ValueError(f"{day} is in the past, so the entry would do nothing")
    return day


def _parse_path(text: str) -> str:
    """A policy spells paths with `/`, but a Windows shell completes them with backslashes."""
    return parse_pattern(text.strip().replace("\\", "/"))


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

    use: Use = "called" if meant == LOAD_TYPE else "instantiated"
    return Sighting(module, name, meant, member=None, offset=0, uses=frozenset([use]))


def _add_or_update(file: PolicyFile, entries: list[Entry]) -> None:
    """An entry for the same name and paths is updated, and keeps what the new one does not set."""
    positions: dict[tuple[str, frozenset[str]], int] = {}
    for position, old in enumerate(file.policy.allow):
        positions.setdefault((canonical(old.name), frozenset(old.paths)), position)

    new = []
    updated = {}
    for entry in entries:
        key = (canonical(entry.name), frozenset(entry.paths))
        if key not in positions:
            new.append(entry)
            continue
        old = file.policy.allow[positions[key]]
        expires = entry.expires
        if expires is None and days_left(old) >= 0:
            expires = old.expires
        updated[positions[key]] = old._replace(reason=entry.reason or old.reason, expires=expires)
    file.replace("allow", updated)
    file.add_all("allow", new)


def trust(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument("path", metavar="PATH")
    parser.add_argument("--reason", required=True, metavar="TEXT", help="why it is safe to load")
    _add_expiry_option(parser)
    parser.add_argument(
        "--sha256",
        metavar="HASH",
        type=checked(parse_sha256),
        help="trust this content, rather than what the file holds now",
    )
    parser.add_shared("--policy")
    args = parser.parse(arguments)
    reason = args.reason.strip()
    if not reason:
        parser.error("--reason is empty")

    with Project(args.policy) as project, editing.open_policy(project) as file:
        path = _path_meant_by(project, args.path)
        view = project.disk_view()
        sha256 = args.sha256 or view.recorded_sha256(path, filters=True) or view.sha256(path)
        if sha256 is None:
            raise UserError(f"{args.path}: not a file that can be read; check the path")
        _set_trust(file, path, Trust(literal_pattern(path), sha256, reason, args.expires))
        editing.finish(project, file)
        # The entry is written by now. If the file or the base policy is absent, `check` says so.
        with suppress(UserError):
            _warn_if_overridden(project, file, path)
    return 0


def _warn_if_overridden(project: Project, file: PolicyFile, path: str) -> None:
    """Warn if the base policy in git's configuration fails the file, trusted or not."""
    if project.base is None:
        return
    trusted_file = scope.named(project, [project.location(path)])
    policies = Policies(file.policy, project.base)
    for verdict in check_by(project, trusted_file, policies).failed:
        if verdict.overridden_trust:
            warning = about_overridden_trust(verdict.overridden_trust, project.base)
            say(*COMPLETE.prose(f"warning: {warning}"))


def _path_meant_by(project: Project, argument: str) -> str:
    """A path from the current folder, or else from the root, as `pre-commit run` prints them."""
    from_here = project.path_of(argument)
    from_root = project.location(argument)
    if os.path.lexists(from_root) and not os.path.lexists(project.location(from_here)):
        return project.path_of(from_root)
    return from_here


def _set_trust(file: PolicyFile, path: str, entry: Trust) -> None:
    """Make this the path's only entry, in the place of its first earlier one."""
    spellings = (path, entry.path, "/" + entry.path)
    positions = [
        position for position, old in enumerate(file.policy.trust) if old.path in spellings
    ]
    if not positions:
        file.add_all("trust", [entry])
        return
    first, *others = positions
    in_old_spelling = entry._replace(path=file.policy.trust[first].path)
    file.replace("trust", {first: in_old_spelling, **dict.fromkeys(others)})
