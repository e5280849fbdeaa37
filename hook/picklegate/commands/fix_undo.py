"""`picklegate fix --undo RUN`: the way back from one `fix --convert`."""

import os

from picklegate.commands import editing
from picklegate.commands.parser import say
from picklegate.gate.project import Project
from picklegate.shell import Shell
from picklegate.sources.git.repository import Repository
from picklegate.swap import summary, undo, unstaged
from picklegate.swap.index import Index
from picklegate.swap.originals import Originals
from picklegate.swap.transaction import transaction


def run(project: Project, repository: Repository, run_name: str, *, is_dry_run: bool) -> int:
    originals = Originals(repository)
    earlier_run = originals.read_run(run_name)
    index = Index(repository)
    with transaction(index) as pending:
        undoing = undo.plan_undo(earlier_run, pending)
        paths = [changed.path for changed in undoing.files]
        settings = [earlier_run.policy_path] if undoing.edited_policy else []
        # A file that is gone from the disk was moved out of the way, as a refusal may have asked.
        present = [path for path in paths if os.path.lexists(project.location(path))]
        unstaged.refuse_unstaged_edits(
            index, Shell(project), checkpoints=present, settings=settings
        )
        lines = list(summary.undone(undoing, is_dry_run=is_dry_run))
        if is_dry_run or undoing.changes_nothing:
            say(*lines)
        else:
            undo.draft_undo(undoing, originals, pending)
            editing.apply_and_say(pending, lines)
    return 0
