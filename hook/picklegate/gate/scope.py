"""Which files a run judges, and as of when.

Promise: no file that was asked for is left out. A path that does not exist is an error, and where
a change's start is in doubt, more files are judged, never fewer.
"""

import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from picklegate.core.errors import UserError
from picklegate.gate.project import Project
from picklegate.sources import disk, hub_cache
from picklegate.sources.disk_view import DiskView
from picklegate.sources.git.repository import DELETED, Listing, is_null_id
from picklegate.sources.git.view import GitView
from picklegate.sources.view import View


class Scope(NamedTuple):
    view: View
    paths: Sequence[str]  # the files to judge
    base: str | None = None  # the commit that the change starts from
    changed: Collection[str] = ()  # every path that the change touches, deletions included
    is_named: bool = False  # the user chose these paths, and asks about no others
    # The arguments with which `check` or `fix`, run afterwards, takes the same files as its scope:
    # the paths as typed, `--all`, or none for what is staged. It is None where nothing does.
    arguments: Sequence[str] | None = None


def named(project: Project, arguments: Sequence[str]) -> Scope:
    """Files and folders from the command line, as they are on disk."""
    view = project.disk_view()
    paths: list[str] = []
    for argument in arguments:
        location = disk.as_typed(argument)
        path = project.path_of(argument)
        if os.path.isdir(location):
            paths += _files_below(location, path)
        elif disk.is_absent(location):
            paths += _tracked_but_not_on_disk(view, argument, path)
        else:
            paths.append(path)
    typed = [f"./{each}" if each.startswith("-") else each for each in arguments]
    return Scope(view, list(dict.fromkeys(paths)), is_named=True, arguments=typed)


def _files_below(location: str, path: str) -> list[str]:
    """The paths of the files below the folder at `location`, whose own path is `path`."""
    prefix = "" if path == "." else path + "/"
    folder = os.path.join(location, "")
    paths = []
    for found in hub_cache.without_linked_blobs(list(disk.walk(location))):
        if found == location:  # it cannot be listed, and fails under its own name
            return [path]
        paths.append(prefix + found.removeprefix(folder).replace(os.sep, "/"))
    return sorted(paths)


def _tracked_but_not_on_disk(view: DiskView, argument: str, path: str) -> list[str]:
    """The index's files at or below a path, such as one that a sparse checkout leaves out."""
    found = [each for each in view.tracked() if each == path or each.startswith(path + "/")]
    if not argument or not found:
        raise UserError(f"{argument}: no such file or folder; check the path")
    return found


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
    present = {path: recorded for path, recorded in changes.items() if recorded.mode != DELETED}
    view.listing |= present  # so that the view can open them without asking git again
    return Scope(view, list(present), base, changes)
