"""What the commands that change the policy have in common."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from picklegate.commands.parser import say
from picklegate.gate.project import Project
from picklegate.policy_editing.file import PolicyFile, locked
from picklegate.results import Report
from picklegate.shell import Shell


@contextmanager
def open_policy(project: Project) -> Iterator[PolicyFile]:
    """The policy, which no other picklegate can change meanwhile."""
    with taking_turns(project):
        yield read_policy(project)


def taking_turns(project: Project) -> AbstractContextManager[None]:
    """Keep other picklegates from changing the policy or the index."""
    folders = [os.path.dirname(os.path.realpath(project.location(project.policy_names[0])))]
    if project.repository:
        folders.append(project.repository.git_dir)
    return locked(folders)


def read_policy(project: Project) -> PolicyFile:
    view = project.disk_view()
    path = project.policy_path(view) or project.policy_names[0]
    file = PolicyFile(project.location(path), path)
    if file.policy.text is None and view.find([path]):
        # Left out by a sparse checkout: a new file would drop all that the tracked one says.
        file.policy = project.policy(view)
    return file


def unread_files(report: Report) -> list[str]:
    """A line for each file that may hold a pickle and could not be read, with the cause."""
    lines = [
        f"{file.path}: {finding.detail}"
        for file in report.files
        for finding in file.findings
        if finding.rule in ("unreadable", "content-missing")
    ]
    # DVC content that is absent only warns. A file that is here in a format that is never opened,
    # such as HDF5, needs no policy entry.
    absent = {
        file.path
        for file in report.files
        if file.outcome == "not_read" and not file.contents.not_read
    }
    lines += [f"{each.path}: {each.message}" for each in report.notices if each.path in absent]
    return lines


def finish(project: Project, file: PolicyFile) -> None:
    """Save the policy, and say what changed and how to stage it."""
    path = file.policy.source
    if not file.changes:
        say(f"{path}: nothing to change")
        return
    file.save()
    say(*(f"{path}: {change}" for change in file.changes))
    if project.repository is None and not project.policy_option:
        say(f"Outside a git repository, name it in each command: --policy {path}")
    shell = Shell(project)
    staging = shell.git("add", path=path)
    if staging and not shell.is_tracked(path):
        say(f"warning: {path} is untracked, and counts in a commit only once staged: {staging}")
    elif staging:
        say(f"Stage it, so that it counts in the commit: {staging}")
