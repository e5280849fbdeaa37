"""Work out from the hook's environment which bytes its file names stand for.

pre-commit and prek pass names, but the files on disk need not be what is committed or pushed.
Promise: a commit is judged by the index that git will commit, and a push by the pushed commit.

    PRE_COMMIT_FROM_REF and _TO_REF    a push, or `run --from-ref`: that range
    PRE_COMMIT_LOCAL_BRANCH alone      a push with a root commit: all of that branch
    GIT_INDEX_FILE                     git is making a commit: that index
    none of these                      `pre-commit run`: the disk
"""

import os
import stat
from contextlib import suppress

from picklegate.gate import scope
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.sources.disk import is_inside
from picklegate.sources.disk_view import DiskView
from picklegate.sources.git.repository import Repository

_RECHECK_NOTE = "picklegate-recheck"
_NEVER_SPLIT = 2000  # characters of names; pre-commit's lowest limit is twice that


def hook_scope(project: Project, arguments: list[str]) -> Scope:
    """What to judge, given the names that the hook was called with."""
    repository = project.repository
    if repository is None:
        return scope.named(project, arguments)
    passed = {project.path_of(argument) for argument in arguments}

    from_ref = os.environ.get("PRE_COMMIT_FROM_REF")
    to_ref = os.environ.get("PRE_COMMIT_TO_REF")
    if from_ref and to_ref:
        return _less_filtered_out(project, scope.between(project, from_ref, to_ref), passed)
    branch = os.environ.get("PRE_COMMIT_LOCAL_BRANCH")
    if branch:
        return _first_push_scope(project, repository.require_commit(branch), passed)
    if "GIT_INDEX_FILE" in os.environ:
        return _commit_scope(project, repository, passed)
    return _disk_scope(project, repository, arguments)


def _first_push_scope(project: Project, commit: str, passed: set[str]) -> Scope:
    """Here pre-commit passes the names of the checkout, which may be of another branch."""
    pushed = scope.whole_commit(project, commit)
    not_in_checkout = set(pushed.paths).difference(project.git_view().tracked())
    return _less_filtered_out(project, pushed, passed | not_in_checkout)


def _commit_scope(project: Project, repository: Repository, passed: set[str]) -> Scope:
    staged = scope.staged(project)
    # At the end of a conflicted merge, pre-commit leaves out the files that merged cleanly.
    if os.path.exists(os.path.join(repository.git_dir, "MERGE_HEAD")):
        return staged
    chosen = _less_filtered_out(project, staged, passed)

    # A hook script of the user's own may call `pre-commit run --all-files` during a commit.
    unchanged = passed.difference(staged.paths)
    if not unchanged:
        return chosen
    tracked = unchanged.intersection(staged.view.tracked())
    return chosen._replace(paths=[*chosen.paths, *sorted(tracked)], arguments=None)


def _disk_scope(project: Project, repository: Repository, arguments: list[str]) -> Scope:
    index = project.git_view()
    tracked = set(index.tracked())
    paths = set()
    untracked_arguments = []
    for argument in arguments:
        path = project.path_of(argument)
        if path in tracked:
            paths.add(path)
        else:
            untracked_arguments.append(argument)
    paths.update(scope.named(project, untracked_arguments).paths)
    view = DiskView(project.root, index, follow_links=False)

    # A plain `pre-commit run` comes here too, so a staged change of policy counts.
    changed = [
        name for name in project.policy_names if is_inside(name) and repository.is_staged(name)
    ]
    if not changed:
        return Scope(view, sorted(paths))
    return Scope(view, sorted(paths), repository.commit("HEAD"), changed)


def _less_filtered_out(project: Project, changes: Scope, passed: set[str]) -> Scope:
    """Honour pre-commit's `files` and `exclude`, but keep what it drops for not being on disk."""
    kept = [
        path
        for path in changes.paths
        if path in passed or not _is_regular_file(project.location(path))
    ]
    if len(kept) == len(changes.paths):
        return changes
    return changes._replace(paths=kept, arguments=None)


def _is_regular_file(location: str) -> bool:
    try:
        return stat.S_ISREG(os.lstat(location).st_mode)
    except OSError:
        return False


def once_per_run(project: Project, chosen: Scope, options: str, names: list[str]) -> Scope:
    """Leave a change of policy to the first of the calls that pre-commit splits its names over.

    A stricter policy rechecks every file, and once is enough. No call can see the others, so the
    first leaves a note in the git directory, with one hash for the run and one for its own names.
    A call that finds the same run with other names takes the policy for unchanged.
    """
    other_changes = [path for path in chosen.changed if path not in project.policy_names]
    changes_policy = len(other_changes) < len(chosen.changed)
    if not changes_policy or project.repository is None:
        return chosen

    this_run = _hash_of((os.getppid(), options, chosen.base, chosen.changed))
    this_call = _hash_of(names)
    note_location = os.path.join(project.repository.git_dir, _RECHECK_NOTE)
    with suppress(OSError), open(note_location, encoding="latin-1") as note:
        noted_run, _, noted_call = note.read().partition(" ")
        # Process ids recur, so the same names again are a new run.
        if noted_run == this_run and noted_call != this_call:
            return chosen._replace(changed=other_changes)

    may_be_split = "PRE_COMMIT" in os.environ and len(" ".join(names)) > _NEVER_SPLIT
    if may_be_split:
        with suppress(OSError), open(note_location, "w", encoding="latin-1") as note:
            note.write(f"{this_run} {this_call}")
    return chosen


def _hash_of(value: object) -> str:
    import hashlib

    return hashlib.sha256(ascii(value).encode()).hexdigest()
