"""Looking after a policy: `picklegate presets` and `picklegate prune`.

The first shows what each preset admits. The second removes the entries that have expired, or that
no file needs.
"""

from picklegate.commands import editing
from picklegate.commands.parser import Parser, access_from, checked, say
from picklegate.core.errors import Refused
from picklegate.core.policy import catalog
from picklegate.core.policy.load import parse_preset
from picklegate.core.policy.model import Entry, Policies, Trust, days_left
from picklegate.gate import scope
from picklegate.gate.project import Project
from picklegate.gate.run import check_by
from picklegate.gate.scope import Scope
from picklegate.policy_editing.file import items_of
from picklegate.results import Access, Report
from picklegate.swap.index import Index

Needed = set[Entry | Trust]


def presets(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument("name", nargs="?", metavar="NAME", type=checked(parse_preset))
    args = parser.parse(arguments)
    if args.name:
        for name, marks in sorted(catalog.preset(args.name).globals.items()):
            shown = "state only" if marks == "effects" else ", ".join(marks.split())
            say(f"{name} ({shown})" if shown else name)
        return 0
    for name in catalog.names():
        preset = catalog.preset(name)
        default = "on by default" if name in catalog.DEFAULTS else ""
        say(f"{name:21} {len(preset.globals):4} names  {default:13}  {preset.description}")
    return 0


def prune(parser: Parser, arguments: list[str]) -> int:
    parser.add_shared("--policy", "--base-policy", "--fetch", "--fetch-all")
    args = parser.parse(arguments)
    with (
        Project(args.policy, base_option=args.base_policy) as project,
        editing.open_policy(project) as file,
    ):
        project.refuse_unnamed_policy()
        needed = _needed_entries(project, Policies(file.policy, project.base), access_from(args))
        unneeded: dict[str, list[int]] = {"allow": [], "trust": [], "deny": []}
        for key, positions in unneeded.items():
            for position, entry in enumerate(items_of(file.policy, key)):
                is_unused = key != "deny" and entry not in needed
                if is_unused or days_left(entry) < 0:
                    positions.append(position)
        file.remove(unneeded)
        editing.finish(project, file)
    return 0


def _needed_entries(project: Project, policies: Policies, access: Access) -> Needed:
    """The entries that let some file pass, be it on disk, in the index or ignored by git."""
    on_disk = scope.working_files(project)
    scopes = [on_disk]
    if project.repository:
        scopes.append(_recorded_otherwise(project, Index(project.repository)))

    needed: Needed = set()
    for files in scopes:
        report = check_by(project, files, policies, access)
        unread = editing.unread_files(report)
        if unread:
            raise Refused(
                *unread,
                "nothing was removed, since these files may need any entry;"
                " repair, fetch (`--fetch`), trust or exclude them first",
            )
        needed |= _needs(report)
        if policies.base.text is not None:
            # Another clone may lack the base policy, and then needs the entries that it repeats.
            needed |= _needs(check_by(project, files, Policies(policies.own), access))

    all_are_needed = needed.issuperset((*policies.own.allow, *policies.own.trust))
    if project.repository and not all_are_needed:
        # Files that git ignores may still be checked, before an upload.
        ignored = on_disk._replace(paths=project.repository.untracked("--ignored"))
        needed |= _needs(check_by(project, ignored, Policies(policies.own)))
    return needed


def _recorded_otherwise(project: Project, index: Index) -> Scope:
    """The index's versions of the files that may not be the same on disk."""
    view = project.git_view()
    paths = [
        path
        for path in view.tracked()
        if index.has_staged_changes(path)
        or index.has_unstaged_changes(path)
        or index.hides_changes(path)
    ]
    return scope.staged(project)._replace(view=view, paths=paths)


def _needs(report: Report) -> Needed:
    return {entry for file in report.files for entry in file.needs}
