"""What the commands that change the policy have in common."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date

from picklegate.commands.parser import Parser, checked, say
from picklegate.core.policy.load import parse_date
from picklegate.fixes.shell import Shell
from picklegate.gate.project import Project
from picklegate.policy_editing.file import PolicyFile
from picklegate.policy_editing.lock import locked


def add_expiry_option(parser: Parser) -> None:
    def future_date(text: str) -> date:
        day = parse_date(text)
        if day < date.today():
            raise ValueError(f"{day} is in the past, so the entry would do nothing")
        return day

    parser.add_argument(
        "--expires", metavar="DATE", type=checked(future_date), help="its last day: 2030-06-30"
    )


@contextmanager
def open_policy(project: Project) -> Iterator[PolicyFile]:
    """The policy, which no other picklegate can change meanwhile."""
    view = project.disk_view()
    with locked(os.path.dirname(os.path.realpath(project.location(project.policy_names[0])))):
        path = project.policy_path(view) or project.policy_names[0]
        file = PolicyFile(project.location(path), path)
        if file.policy.text is None and view.find([path]):
            # Left out by a sparse checkout: a new file would drop all that the tracked one says.
            file.policy = project.policy(view)
        yield file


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
