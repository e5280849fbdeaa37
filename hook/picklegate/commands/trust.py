"""`picklegate trust`"""

import os

from picklegate.commands import editing
from picklegate.commands.parser import Parser, checked
from picklegate.core.errors import UserError
from picklegate.core.policy.load import parse_sha256
from picklegate.core.policy.model import Trust
from picklegate.gate.project import Project
from picklegate.policy_editing.patterns import literal_pattern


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
    if not args.reason.strip():
        parser.error("--reason is empty")

    with Project(args.policy) as project, editing.open_policy(project) as file:
        path, view = project.path_of(args.path), project.disk_view()
        # `pre-commit run` prints paths from the root, whichever folder it was started in.
        if not os.path.lexists(project.location(path)) and os.path.lexists(
            project.location(args.path)
        ):
            path = project.path_of(project.location(args.path))
        sha256 = args.sha256 or view.recorded_sha256(path) or view.sha256(path)
        if sha256 is None:
            raise UserError(f"{args.path}: not a file that can be read; check the path")
        entry = Trust(literal_pattern(path), sha256, args.reason.strip(), args.expires)

        spellings = (path, entry.path, "/" + entry.path)
        earlier = [n for n, old in enumerate(file.policy.trust) if old.path in spellings]
        file.remove({"trust": earlier[1:]})
        if not earlier:
            file.add("trust", entry)
        elif (old := file.policy.trust[earlier[0]])[1:4] != entry[1:4]:
            file.replace("trust", earlier[0], entry._replace(path=old.path))
        return editing.finish(project, file)
