"""Work out from the hook's environment which files it judges, and as of when.

pre-commit and prek pass names, but the files on disk need not be what is committed or pushed.
Promise: a commit is judged by the index that git will commit, and a push by the pushed commit.

    PRE_COMMIT_FROM_REF and _TO_REF    a push, or `run --from-ref`: that range
    PRE_COMMIT_LOCAL_BRANCH alone      a push with a root commit: all of that branch
    GIT_INDEX_FILE                     git is making a commit: that index
    PRE_COMMIT alone                   `pre-commit run`: the named files on disk
    none of these                      the index

Names can add files. They leave files out only under pre-commit, which has settings for that.
"""

import os
from contextlib import suppress

from picklegate.gate import scope
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.sources.disk import is_inside
from picklegate.sources.view import DiskView, GitView

_RECHECK_NOTE = "picklegate-recheck"
_NEVER_SPLIT = 2000  # characters of names; pre-commit's lowest limit is twice that


def hook_scope(project: Project, names: list[str]) -> Scope:
    """What to judge, given the names that the hook was called with."""
    if project.repository is None and names:
        return scope.named(project, names)
    index = project.git_view()
    is_commit = "GIT_INDEX_FILE" in os.environ
    if is_commit:
        index.repository.start_reading_index()
    on_disk = DiskView(project.root, index)
    passed = {on_disk.as_tracked(project.path_of(name)) for name in names}

    from_ref = os.environ.get("PRE_COMMIT_FROM_REF")
    to_ref = os.environ.get("PRE_COMMIT_TO_REF")
    if from_ref and to_ref:
        return _less_set_aside(project, scope.between(project, from_ref, to_ref), passed)

    branch = os.environ.get("PRE_COMMIT_LOCAL_BRANCH")
    if branch:
        pushed = scope.whole_commit(project, index.repository.require_commit(branch))
        # Here pre-commit passes the names of the checkout, which may be of another branch.
        not_in_checkout = set(pushed.paths).difference(index.tracked())
        return _less_set_aside(project, pushed, passed | not_in_checkout)

    if _is_under_pre_commit() and not is_commit:
        return _disk_scope(project, index, passed)

    staged = scope.staged(project)._replace(view=index)  # which is listed only once
    # A hook script of the user's own may call `pre-commit run --all-files` during a commit.
    unchanged = index.find(sorted(passed.difference(staged.changed)))

    # At the end of a conflicted merge, pre-commit leaves out the files that merged cleanly.
    if os.path.exists(os.path.join(index.repository.git_dir, "MERGE_HEAD")):
        return staged
    chosen = _less_set_aside(project, staged, passed)
    if not unchanged:
        return chosen
    return chosen._replace(paths=[*chosen.paths, *unchanged], arguments=None)


def untracked_names(project: Project, chosen: Scope, names: list[str]) -> list[str]:
    """The names that were typed by hand and are not in the index, so only the disk has them."""
    if _is_under_pre_commit() or not isinstance(chosen.view, GitView):
        return []
    on_disk = DiskView(project.root, chosen.view)
    known = {*chosen.paths, *chosen.changed}
    others = [name for name in names if on_disk.as_tracked(project.path_of(name)) not in known]
    if "GIT_INDEX_FILE" in os.environ:
        return list(filter(os.path.lexists, others))  # A script may pass a name that git quoted.
    return others


def _is_under_pre_commit() -> bool:
    return "PRE_COMMIT" in os.environ  # prek sets it too


def _disk_scope(project: Project, index: GitView, passed: set[str]) -> Scope:
    tracked = index.find(list(passed))
    others = [project.location(path) for path in sorted(passed.difference(tracked))]
    paths = sorted({*tracked, *scope.named(project, others).paths})
    view = DiskView(project.root, index, follow_links=False)

    # A plain `pre-commit run` comes here too, so a staged change of policy counts.
    repository = index.repository
    changed = [
        name for name in project.policy_names if is_inside(name) and repository.is_staged(name)
    ]
    return Scope(view, paths, repository.commit("HEAD") if changed else None, changed)


def _less_set_aside(project: Project, changes: Scope, passed: set[str]) -> Scope:
    """Honour pre-commit's `files` and `exclude`, but keep what it drops for not being on disk."""
    if not _is_under_pre_commit():
        return changes
    kept = [
        path
        for path in changes.paths
        if path in passed or not _is_regular_file(project.location(path))
    ]
    if len(kept) == len(changes.paths):
        return changes
    return changes._replace(paths=kept, arguments=None, set_aside=len(changes.paths) - len(kept))


def _is_regular_file(location: str) -> bool:
    return os.path.isfile(location) and not os.path.islink(location)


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

    import hashlib

    run = (os.getppid(), options, chosen.base, chosen.changed)
    this_run = hashlib.sha256(ascii(run).encode()).hexdigest()
    this_call = hashlib.sha256(ascii(names).encode()).hexdigest()
    note_location = os.path.join(project.repository.git_dir, _RECHECK_NOTE)
    with suppress(OSError), open(note_location, encoding="latin-1") as note:
        noted_run, _, noted_call = note.read().partition(" ")
        # Process ids recur, so the same names again are a new run.
        if noted_run == this_run and noted_call != this_call:
            return chosen._replace(changed=other_changes)

    may_be_split = _is_under_pre_commit() and len(" ".join(names)) > _NEVER_SPLIT
    if may_be_split:
        with suppress(OSError), open(note_location, "w", encoding="latin-1") as note:
            note.write(f"{this_run} {this_call}")
    return chosen
