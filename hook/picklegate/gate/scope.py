"""Which files a run judges, and as of when.

Promise: no file that was asked for is left out. A path that does not exist is an error, and where
a change's start is in doubt, more files are judged, never fewer.
"""

import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from picklegate.core.errors import UserError
from picklegate.core.policy.model import Policies
from picklegate.gate.project import Project
from picklegate.sources import disk
from picklegate.sources.git import DELETED, Listing, is_null_id
from picklegate.sources.view import DiskView, GitView, View


class Scope(NamedTuple):
    view: View
    paths: Sequence[str]  # the files to judge
    base: str | None = None  # the commit that the change starts from
    changed: Collection[str] = ()  # every path that the change touches, deletions included
    is_named: bool = False  # the user chose these paths, and asks about no others
    # The arguments with which `check` or `fix`, run afterwards, takes the same files as its scope:
    # the paths as typed, `--all`, or none for what is staged. It is None where nothing does.
    arguments: Sequence[str] | None = None
    set_aside: int = 0  # how many changed files pre-commit left out
    # The policies before and after a change that adds to `no-pickle` or `weights-only`.
    guarding: tuple[Policies, Policies] | None = None

    def is_newly_guarded(self, path: str) -> bool:
        """Whether the change asks more of a path, be it a file's own, a link's or DVC's."""
        if self.guarding is None:
            return False
        before, after = self.guarding
        return bool(after.demands(path).own - before.demands(path).own)


def named(project: Project, arguments: Sequence[str]) -> Scope:
    """Files and folders from the command line, as they are on disk."""
    view = project.disk_view()
    paths: list[str] = []
    for argument in arguments:
        location = disk.as_typed(argument)
        if disk.is_absent(location):
            paths += _meant_by_absent(project, argument)
        else:
            paths += _files_at(project, location)
    if project.repository and project.repository.is_on("core.ignorecase"):
        paths = [view.as_tracked(path) for path in paths]
    typed = [f"./{each}" if each.startswith("-") else each for each in arguments]
    return Scope(view, list(dict.fromkeys(paths)), is_named=True, arguments=typed)


def _files_at(project: Project, location: str) -> list[str]:
    """The path of a file, or the paths of the files below a folder."""
    path = project.path_of(location)
    if not os.path.isdir(location):
        return [path]
    from picklegate.sources import hub_cache

    prefix = "" if path == "." else path + "/"
    folder = os.path.join(location, "")
    paths = []
    for found in hub_cache.without_linked_blobs(list(disk.walk(location))):
        if found == location:  # It cannot be listed, and fails under its own name.
            return [path]
        paths.append(prefix + found.removeprefix(folder).replace(os.sep, "/"))
    return sorted(paths)


def _meant_by_absent(project: Project, argument: str) -> list[str]:
    """The files that an argument stands for, though nothing on disk has that name.

    A sparse checkout may have left them out, or it is a pattern: Windows' shells expand none.
    """
    import glob

    path = project.path_of(argument)
    in_index = project.disk_view().tracked()
    left_out = [each for each in in_index if each == path or each.startswith(path + "/")]
    if argument and left_out:
        return left_out
    matches = sorted(glob.glob(disk.as_typed(argument), recursive=True))
    locations = [location for location in matches if not disk.is_absent(location)]
    if not locations:
        raise UserError(f"{argument}: no such file or folder; check the path")
    return [path for location in locations for path in _files_at(project, location)]


def tracked(project: Project) -> Scope:
    """Every file that git tracks, as it is on disk."""
    index = project.git_view()
    view = DiskView(project.root, index, follow_links=False)
    return Scope(view, index.tracked(), arguments=["--all"])


def working_files(project: Project) -> Scope:
    """Every file that is tracked or could be added, as it is on disk."""
    if project.repository is None:
        return named(project, ["."])
    scope = tracked(project)
    return scope._replace(paths=[*scope.paths, *project.repository.untracked()], arguments=None)


def staged(project: Project) -> Scope:
    """What the next commit would change."""
    index = project.git_view()
    repository = index.repository
    scope = _of_changes(index, repository.staged_changes(), repository.commit("HEAD"))
    # `git commit -a` stages into a temporary index, which is gone once the commit is refused.
    if os.path.basename(os.environ.get("GIT_INDEX_FILE", "index")) != "index":
        return scope
    return scope._replace(arguments=[])


def between(project: Project, from_ref: str, to_ref: str) -> Scope:
    """What `to_ref` changed since it left `from_ref`."""
    repository = project.git_view().repository
    head = repository.require_commit(to_ref)
    if is_null_id(from_ref):
        return whole_commit(project, head)
    start = repository.require_commit(from_ref)
    # In a shallow clone the histories may not meet. The two trees then differ by no less.
    base = repository.ask("merge-base", start, head) or start
    return _of_changes(project.git_view(head), repository.changes_between(base, head), base)


def whole_commit(project: Project, commit: str, base: str | None = None) -> Scope:
    """Every file of a commit. With a `base`, the run can still tell what changed."""
    view = project.git_view(commit)
    if base is None:
        return Scope(view, view.tracked())
    return Scope(view, view.tracked(), base, view.repository.changes_between(base, commit))


def _of_changes(view: GitView, changes: Listing, base: str | None) -> Scope:
    present = [path for path, recorded in changes.items() if recorded.mode != DELETED]
    return Scope(view, present, base, changes)
