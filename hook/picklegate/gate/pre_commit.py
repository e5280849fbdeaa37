"""Work out from pre-commit's environment which bytes its names stand for."""

import os
import stat
from contextlib import suppress

from picklegate.gate import scope
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.sources.disk import is_inside
from picklegate.sources.disk_view import DiskView

_NEVER_SPLIT = 2000  # characters; pre-commit's lowest limit is twice that


def hook_scope(project: Project, arguments: list[str]) -> Scope:
    if project.repository is None:
        return scope.named(project, arguments)
    names = {project.path_of(argument) for argument in arguments}
    from_ref, to_ref = (os.environ.get(f"PRE_COMMIT_{end}_REF") for end in ("FROM", "TO"))
    if from_ref and to_ref:
        return _less_filtered_out(project, scope.between(project, from_ref, to_ref), names)
    if branch := os.environ.get("PRE_COMMIT_LOCAL_BRANCH"):
        # A push that includes a root commit. The names are those of the checkout, not of the push.
        pushed = scope.whole_commit(project, project.repository.require_commit(branch))
        unseen = set(pushed.paths).difference(project.git_view().tracked())
        return _less_filtered_out(project, pushed, names | unseen)
    if "GIT_INDEX_FILE" in os.environ:
        return _commit_scope(project, names)
    index = project.git_view()
    index.tracked()
    on_disk = [name for name in arguments if project.path_of(name) not in index.listing]
    paths = names.intersection(index.listing).union(scope.named(project, on_disk).paths)
    # A plain `pre-commit run` comes here too, so a staged change of policy counts.
    git = project.repository
    changed = [name for name in filter(is_inside, project.policy_names) if git.is_staged(name)]
    view = DiskView(project.root, index, follow_links=False)
    return Scope(view, sorted(paths), git.commit("HEAD") if changed else None, changed)


def once_per_run(project: Project, chosen: Scope, options: str, names: list[str]) -> Scope:
    """Leave a change of policy to the first of the calls that pre-commit splits its names over.

    No call can see the others, so the first leaves a note of its parent process and its task.
    """
    others = [path for path in chosen.changed if path not in project.policy_names]
    if len(others) == len(chosen.changed) or not project.repository:
        return chosen
    import hashlib

    task, caller = (
        hashlib.sha256(ascii(each).encode()).hexdigest()
        for each in ((os.getppid(), options, chosen.base, chosen.changed), names)
    )
    path = os.path.join(project.repository.git_dir, "picklegate-recheck")
    with suppress(OSError), open(path, encoding="latin-1") as note:
        noted_task, _, noted_caller = note.read().partition(" ")
        # Process ids recur, so the same names again are a new run.
        if noted_task == task and noted_caller != caller:
            return chosen._replace(changed=others)
    if "PRE_COMMIT" in os.environ and len(" ".join(names)) > _NEVER_SPLIT:
        with suppress(OSError), open(path, "w", encoding="latin-1") as note:
            note.write(f"{task} {caller}")
    return chosen


def _commit_scope(project: Project, names: set[str]) -> Scope:
    staged = scope.staged(project)
    assert project.repository is not None
    # At the end of a conflicted merge, pre-commit leaves out the files that merged cleanly.
    if os.path.exists(os.path.join(project.repository.git_dir, "MERGE_HEAD")):
        return staged
    chosen = _less_filtered_out(project, staged, names)
    if unchanged := names.difference(staged.paths):
        tracked = unchanged.intersection(staged.view.tracked())
        return chosen._replace(paths=[*chosen.paths, *sorted(tracked)])
    return chosen


def _less_filtered_out(project: Project, changes: Scope, names: set[str]) -> Scope:
    """Honour pre-commit's `files` and `exclude`, but keep what it drops for not being on disk."""

    def could_be_passed(path: str) -> bool:
        try:
            return stat.S_ISREG(os.lstat(project.location(path)).st_mode)
        except OSError:
            return False

    kept = [path for path in changes.paths if path in names or not could_be_passed(path)]
    return changes._replace(paths=kept)
