"""Which files a run judges, and as of when."""

import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from picklegate.core.errors import UserError
from picklegate.gate.project import Project
from picklegate.sources import disk, hub_cache
from picklegate.sources.disk_view import DiskView
from picklegate.sources.git.repository import Listing
from picklegate.sources.git.view import GitView
from picklegate.sources.view import View


class Scope(NamedTuple):
    view: View
    paths: Sequence[str]
    base: str | None = None  # the commit that the change starts from
    changed: Collection[str] = ()  # deletions included
    is_named: bool = False  # the user chose these paths, and asks about no others


def named(project: Project, arguments: Sequence[str]) -> Scope:
    view = project.disk_view()
    paths: list[str] = []
    for argument in arguments:
        location, path = disk.as_typed(argument), project.path_of(argument)
        if os.path.isdir(location):
            paths += _below(location, path)
        elif not disk.is_absent(location):
            paths.append(path)
        else:
            paths += _not_on_disk(view, argument, path)
    return Scope(view, list(dict.fromkeys(paths)), is_named=True)


def _below(location: str, path: str) -> list[str]:
    """The paths of the files below the folder at `location`, whose own path is `path`."""
    prefix = "" if path == "." else path + "/"
    folder = os.path.join(location, "")
    paths = []
    for found in hub_cache.without_linked_blobs(list(disk.walk(location))):
        if found == location:  # it cannot be listed, and fails under its own name
            return [path]
        paths.append(prefix + found.removeprefix(folder).replace(os.sep, "/"))
    return sorted(paths)


def _not_on_disk(view: DiskView, argument: str, path: str) -> list[str]:
    if argument:
        tracked = view.tracked()
        if found := [each for each in tracked if each == path or each.startswith(path + "/")]:
            return found
    raise UserError(f"{argument}: no such file or folder; check the path")


def tracked(project: Project) -> Scope:
    index = project.git_view()
    return Scope(DiskView(project.root, index, follow_links=False), index.tracked())


def working_files(project: Project) -> Scope:
    """Every file that is tracked or could be added."""
    if project.repository is None:
        return named(project, ["."])
    scope = tracked(project)
    return scope._replace(paths=[*scope.paths, *project.repository.untracked()])


def staged(project: Project) -> Scope:
    view = project.git_view()
    return _of_changes(view, view.repository.changes(), view.repository.commit("HEAD"))


def between(project: Project, from_ref: str, to_ref: str) -> Scope:
    """What `to_ref` changed since it left `from_ref`."""
    repository = project.git_view().repository
    head = repository.require_commit(to_ref)
    if len(from_ref) >= 40 and not from_ref.strip("0"):  # git's word for "no earlier commit"
        return whole_commit(project, head)
    start = repository.require_commit(from_ref)
    # In a shallow clone the histories may not meet. The two trees then differ by no less.
    base = repository.ask("merge-base", start, head) or start
    return _of_changes(project.git_view(head), repository.changes(base, head), base)


def whole_commit(project: Project, commit: str, base: str | None = None) -> Scope:
    view = project.git_view(commit)
    return Scope(view, view.tracked(), base, view.repository.changes(base, commit) if base else ())


def _of_changes(view: GitView, changes: Listing, base: str | None) -> Scope:
    present = {path: each for path, each in changes.items() if each.mode.strip("0")}
    view.listing |= present
    return Scope(view, list(present), base, changes)
