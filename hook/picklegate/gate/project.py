"""The repository or folder that a command works in, and the policies that it holds.

Promise: a policy that is there is read whole or ends the run with an error. Only where there is no
policy file do the defaults apply. Outside a repository, a policy counts only if the user names it.
"""

from __future__ import annotations

import os
from contextlib import ExitStack
from functools import cached_property

from picklegate.core.errors import ContentMissing, NotAFile, Unreadable, UserError
from picklegate.core.policy.model import FILE_NAMES, Policies, Policy
from picklegate.results import Access
from picklegate.sources import disk
from picklegate.sources.git import Git, Repository
from picklegate.sources.view import DiskView, GitView, View, may_fetch

_LARGEST_POLICY = 8 << 20
_BASE_SETTING = "picklegate.basePolicy"


class Project:
    """The repository around the current folder or, outside one, that folder.

    A *path* counts from the root, as in reports and policies. A *location* can be given to `open`.
    Use a project in a `with` block, which ends the git processes that it starts.
    """

    def __init__(
        self,
        policy_option: str | None = None,
        *,
        base_option: str | None = None,
        no_policy: bool = False,
    ) -> None:
        if no_policy and policy_option:
            raise UserError("--no-policy cannot be combined with --policy")
        self.cleanup = ExitStack()  # what must last as long as the project is open
        self.repository = Repository.find()
        self.root = os.getcwd()
        if self.repository:
            self.root = self.repository.root
            self.cleanup.callback(self.repository.close)

        self.no_policy = no_policy
        self._base_option = base_option
        self.policy_option: str | None = None  # the path that `--policy` gave
        self.policy_names: tuple[str, ...] = FILE_NAMES  # the paths where the policy may be
        if policy_option:
            self.policy_option = self.path_of(policy_option)
            self.policy_names = (self.policy_option,)

    def __enter__(self) -> Project:
        return self

    def __exit__(self, *_: object) -> None:
        self.cleanup.close()

    def grant(self, access: Access) -> None:
        """Let git use the network if `access` allows it.

        Call this before working out a scope, which takes trees that a partial clone may lack.
        """
        if self.repository and may_fetch(access):
            self.repository.go_online(access.token)

    def path_of(self, argument: str) -> str:
        return disk.relative_path(disk.as_typed(argument), self.root)

    def location(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.root, path))

    def git_view(self, commit: str | None = None) -> GitView:
        """A commit, or without one the index. It lists the paths when it first needs them."""
        if self.repository is None:
            raise UserError(
                "this is not a git repository (or git is not installed);"
                " name the files or folders, as in `picklegate check .`"
            )
        return GitView(self.repository, commit)

    def disk_view(self, *, follow_links: bool = True) -> DiskView:
        index = self.git_view() if self.repository else None
        return DiskView(self.root, index, follow_links=follow_links)

    def policy_options(self, *, edits: bool = False) -> list[tuple[str, str | None]]:
        """The options, each with its path, that give a printed command the policies of this run.

        Outside a repository a policy counts only if it is named, so a command that `edits` the
        policy names it even before it exists.
        """
        options: list[tuple[str, str | None]] = []
        if self.no_policy:
            options.append(("--no-policy", None))
        elif self.policy_option or (edits and self.repository is None):
            options.append(("--policy", self.policy_names[0]))
        if self._base_option:
            options.append(("--base-policy", self.path_of(self._base_option)))
        return options

    def policies(self, view: View | None = None) -> Policies:
        """The policies to judge by, with the project's own taken from the disk or from `view`."""
        if self.no_policy:
            return Policies(Policy(), self.base)
        self.refuse_unnamed_policy()
        policy = self.policy(view or self.disk_view())
        if self.policy_option and policy.text is None:
            # `--policy` may name a file that git does not track.
            policy = _read_policy(self.disk_view(), self.policy_option)
        return Policies(policy, self.base)

    def refuse_unnamed_policy(self) -> None:
        """Outside a repository, nothing tells whether a policy that lies here is the user's.

        Obeying it would let a download excuse itself. Ignoring it would drop an owner's rules.
        """
        if self.repository or self.policy_option or self.no_policy:
            return
        path = self.policy_path(self.disk_view())
        if path:
            raise UserError(
                f"{path} lies here, and outside a git repository nothing tells whose it is",
                f"if it is yours, add `--policy {path}`",
                "if it came with the files, add `--no-policy` to `check`, `inspect` or `convert`",
            )

    @cached_property
    def base(self) -> Policy | None:
        """An organisation's policy: the one that `--base-policy` names, or git's configuration.

        `--no-policy` promises that a passing file is only data. A setting that the user may have
        forgotten, or that came in a stranger's `.git`, must not loosen that, so only its
        restrictions count there.
        """
        on_disk = DiskView(self.root)
        if self._base_option:
            return _read_policy(on_disk, self.path_of(self._base_option))
        configured = (self.repository or Git(self.root)).path_setting(_BASE_SETTING)
        if not configured:
            return None
        try:
            policy = _read_policy(on_disk, self.path_of(self.location(configured)))
        except UserError as error:
            source = f"`git config {_BASE_SETTING}` names this base policy"
            raise UserError(*error.args, source) from None
        if self.no_policy:
            return policy._replace(
                presets=(), defaults=None, allow=(), trust=(), exclude=(), limits={}
            )
        return policy

    def policy_path(self, view: View) -> str | None:
        """The path of the policy file in a view, if it has one."""
        names = list(self.policy_names)
        if view.is_recorded:
            names = [name for name in names if disk.is_inside(name)]
        found = view.find(names)
        if len(found) > 1:
            raise UserError(f"both {' and '.join(found)} exist; merge them and delete one")
        return found[0] if found else None

    def policy(self, view: View) -> Policy:
        """The policy in a view, or the defaults."""
        path = self.policy_path(view)
        if path is None:
            return Policy(self.policy_names[0])
        return _read_policy(view, path)


def _read_policy(view: View, path: str) -> Policy:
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
