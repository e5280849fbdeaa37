"""What the commands that change the policy have in common."""

from datetime import date

from picklegate.commands import Parser, checked, say
from picklegate.core.policy.load import parse_date
from picklegate.editing.file import PolicyFile
from picklegate.fixes.shell import Shell
from picklegate.gate.project import Project
from picklegate.sources.disk_view import DiskView


def add_expiry_option(parser: Parser) -> None:
    def future_date(text: str) -> date:
        day = parse_date(text)
        if day < date.today():
            raise ValueError(f"{day} is in the past, so the entry would do nothing")
        return day

    parser.add_argument(
        "--expires", metavar="DATE", type=checked(future_date), help="its last day: 2030-06-30"
    )


def open_policy(project: Project) -> PolicyFile:
    view = project.disk_view()
    path = project.policy_path(view) or project.policy_names[0]
    file = PolicyFile(project.location(path), path)
    if not DiskView(project.root).find([path]) and view.find([path]):
        # Left out by a sparse checkout: a new file would drop all that the tracked one says.
        file.policy = project.policy(view)
    return file


def finish(project: Project, file: PolicyFile) -> int:
    path = file.policy.source
    if file.changes:
        file.save()
    say(*(f"{path}: {change}" for change in file.changes or ["nothing to change"]))
    stage = Shell(project).git("add", path=path)
    if stage and file.changes and project.is_untracked(path):
        say(f"warning: {path} is untracked, and counts in a commit only once staged: {stage}")
    elif stage and file.changes:
        say(f"Stage it, so that it counts in the commit: {stage}")
    return 0
