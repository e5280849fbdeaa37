"""`picklegate trust`: accept one exact file, whatever it holds."""

import os
from contextlib import suppress

from picklegate.commands import editing
from picklegate.commands.parser import Parser, checked, say
from picklegate.core.errors import UserError
from picklegate.core.policy.load import parse_sha256
from picklegate.core.policy.model import Trust
from picklegate.gate import base_policy, scope
from picklegate.gate.check import check
from picklegate.gate.project import Project
from picklegate.policy_editing.file import PolicyFile, unplaced
from picklegate.policy_editing.patterns import literal_pattern
from picklegate.report.style import COMPLETE
from picklegate.results import Options
from picklegate.suggest.advice import about_overridden_trust


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument("path", metavar="PATH")
    parser.add_argument("--reason", required=True, metavar="TEXT", help="why it is safe to load")
    editing.add_expiry_option(parser)
    parser.add_argument(
        "--sha256",
        metavar="HASH",
        type=checked(parse_sha256),
        help="trust this content, rather than what the file holds now",
    )
    parser.add_policy_option()
    args = parser.parse(arguments)
    reason = args.reason.strip()
    if not reason:
        parser.error("--reason is empty")

    with Project(args.policy) as project, editing.open_policy(project) as file:
        path = _path_meant_by(project, args.path)
        view = project.disk_view()
        sha256 = args.sha256 or view.recorded_sha256(path) or view.sha256(path)
        if sha256 is None:
            raise UserError(f"{args.path}: not a file that can be read; check the path")
        _set_entry(file, path, Trust(literal_pattern(path), sha256, reason, args.expires))
        exit_code = editing.finish(project, file)
        # The entry is written by now. If the file or the base policy is absent, `check` says so.
        with suppress(UserError):
            _warn_if_overridden(project, path)
        return exit_code


def _warn_if_overridden(project: Project, path: str) -> None:
    """Warn if the base policy in git's configuration fails the file, trusted or not."""
    base = base_policy.find(project)
    if base is None:
        return
    trusted_file = scope.named(project, [project.location(path)])
    for result in check(project, trusted_file, Options(base=base)).failed:
        if result.overridden_trust:
            warning = about_overridden_trust(result.overridden_trust, base)
            say(*COMPLETE.prose(f"warning: {warning}"))


def _path_meant_by(project: Project, argument: str) -> str:
    """A path from the current folder, or else from the root, as `pre-commit run` prints them."""
    from_here = project.path_of(argument)
    if os.path.lexists(project.location(from_here)):
        return from_here
    if os.path.lexists(project.location(argument)):
        return project.path_of(project.location(argument))
    return from_here


def _set_entry(file: PolicyFile, path: str, entry: Trust) -> None:
    """Make this the path's only entry, in the place of its first earlier one."""
    spellings = (path, entry.path, "/" + entry.path)
    positions = [
        position for position, old in enumerate(file.policy.trust) if old.path in spellings
    ]
    if not positions:
        file.add("trust", entry)
        return
    first, *others = positions
    file.remove({"trust": others})
    old = file.policy.trust[first]
    new = entry._replace(path=old.path)
    if unplaced(old) != new:
        file.replace("trust", first, new)
