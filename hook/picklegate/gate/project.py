"""The repository or folder that a command works in, and the policies that it holds."""

from __future__ import annotations

import os

from picklegate.core.errors import ContentMissing, NotAFile, Unreadable, UserError
from picklegate.core.policy.model import FILE_NAMES, Policy
from picklegate.results import Access
from picklegate.sources import disk
from picklegate.sources.disk_view import DiskView
from picklegate.sources.git.objects import Objects
from picklegate.sources.git.repository import Repository
from picklegate.sources.git.view import GitView, may_fetch
from picklegate.sources.view import View

_LARGEST_POLICY = 8 << 20


class Project:
    def __init__(self, policy_option: str | None = None) -> None:
        self.repository = Repository.find()
        self.root = self.repository.root if self.repository else os.getcwd()
        self._objects = Objects(self.repository) if self.repository else None
        self.policy_option = self.path_of(policy_option) if policy_option else None
        self.policy_names = (self.policy_option,) if self.policy_option else FILE_NAMES

    def __enter__(self) -> Project:
        return self

    def __exit__(self, *_: object) -> None:
        if self._objects:
            self._objects.close()

    def grant(self, access: Access) -> None:
        """Before the scope is worked out, since that takes trees which a partial clone may lack."""
        if self.repository and may_fetch(access):
            self.repository.go_online(access.token)

    def path_of(self, argument: str) -> str:
        return disk.relative_path(disk.as_typed(argument), self.root)

    def location(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.root, path))

    def git_view(self, commit: str | None = None) -> GitView:
        """A commit, or without one the index."""
        if self.repository is None or self._objects is None:
            raise UserError(
                "this is not a git repository (or git is not installed);"
                " name the files or folders, as in `picklegate check .`"
            )
        return GitView(self.repository, self._objects, commit)

    def disk_view(self, *, follow_links: bool = True) -> DiskView:
        return DiskView(self.root, self.git_view() if self.repository else None, follow_links)

    def is_untracked(self, path: str) -> bool:
        return bool(self.repository) and disk.is_inside(path) and not self.git_view().find([path])

    def policy_path(self, view: View) -> str | None:
        found = view.find(
            [n for n in self.policy_names if disk.is_inside(n) or not view.is_recorded]
        )
        if len(found) > 1:
            raise UserError(f"both {' and '.join(found)} exist; merge them and delete one")
        return found[0] if found else None

    def policy(self, view: View) -> Policy:
        path = self.policy_path(view)
        return Policy(self.policy_names[0]) if path is None else read_policy(view, path)


def read_policy(view: View, path: str) -> Policy:
    from picklegate.core.policy.load import load

    try:
        with view.open(path) as blob:
            if blob.size() > _LARGEST_POLICY:
                raise Unreadable("it is too large to be a policy")
            return load(blob.read_at(0, blob.size()), path)
    except OSError as error:
        raise UserError(
            f"cannot read the policy {path}: {error.strerror}; check the path"
        ) from None
    except (Unreadable, NotAFile, ContentMissing) as error:
        raise UserError(f"cannot read the policy {path}: {error}") from None
