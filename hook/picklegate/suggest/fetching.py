"""The commands that get the content of files which are only pointers here."""

import re
from collections.abc import Sequence
from functools import cached_property

from picklegate.escape import shell_line
from picklegate.gate.project import Project
from picklegate.remedies import Fix
from picklegate.results import FileResult
from picklegate.shell import Shell
from picklegate.sources.view import View
from picklegate.suggest import advice

_LFS = ("git", "lfs")
_ANNEX = ("git", "annex")
_PARTIAL_CLONE = ("git", "cat-file")
# A list of LFS paths is one argument, and Windows takes a command line of 8,191 characters.
_LONGEST_LFS_LIST = 4000


class Fetches:
    """Gives each file the command for itself, and one for all whose content is kept as its is."""

    def __init__(
        self, project: Project, view: View, shell: Shell, files: Sequence[FileResult]
    ) -> None:
        self._repository = project.repository
        self._commit = view.commit
        self._shell = shell

        by_tool: dict[tuple[str, ...], list[FileResult]] = {}
        for file in files:
            is_missing = any(finding.rule == "content-missing" for finding in file.findings)
            if is_missing and self._can_be_fetched(file):
                by_tool.setdefault(_tool(file), []).append(file)
        self._shared = {tool: self._command(alike) for tool, alike in by_tool.items()}

    def fix(self, file: FileResult) -> Fix:
        if not self._can_be_fetched(file):
            return Fix("fetch", advice.DOWNLOAD_AGAIN)
        return Fix(
            "fetch",
            advice.FETCH,
            command=self._command([file]),
            shared_command=self._shared[_tool(file)],
        )

    def _can_be_fetched(self, file: FileResult) -> bool:
        if self._repository is None:
            return False
        return bool(file.fetch or self._commit or self._shell.is_tracked(file.path))

    def _command(self, files: Sequence[FileResult]) -> str:
        """One command for files that all have the same `_tool`."""
        first = files[0]
        tool = _tool(first)
        if tool == _LFS:
            return self._lfs_command([file.path for file in files])
        if len(files) == 1 or tool not in (_ANNEX, _PARTIAL_CLONE):
            return shell_line(first.fetch)
        targets = dict.fromkeys(file.fetch[-1] for file in files)
        if tool == _ANNEX:
            return shell_line(["git", "annex", "get", "--", *targets])
        # `cat-file` takes one object. Git fetches each one that `rev-list` is asked about, too.
        return shell_line(["git", "rev-list", "--quiet", "--objects", *targets])

    def _lfs_command(self, paths: Sequence[str]) -> str:
        assert self._repository is not None
        patterns = ",".join(_lfs_pattern(path) for path in paths)
        if len(patterns) > _LONGEST_LFS_LIST:
            patterns = ""  # which means every object
        # An empty `--exclude` overrides `lfs.fetchexclude`.
        words = ["git", "lfs", "fetch", f"--include={patterns}", "--exclude="]
        if self._commit:
            return shell_line([*words, self._repository.remote, self._commit])
        # Unless it is given a tree, git-lfs looks for pointers only in HEAD.
        if any(path in self._staged for path in paths):
            return shell_line([*words, self._repository.remote]) + ' "$(git write-tree)"'
        return shell_line(words)

    @cached_property
    def _staged(self) -> set[str]:
        assert self._repository is not None
        return set(self._repository.staged_changes())


def _tool(file: FileResult) -> tuple[str, ...]:
    """What keeps a file's content. Files with the same answer can share a command."""
    if not file.fetch:
        return _LFS
    if file.fetch[:2] in (_ANNEX, _PARTIAL_CLONE):
        return file.fetch[:2]
    return file.fetch


def _lfs_pattern(path: str) -> str:
    """git-lfs has no way to escape a comma or a bracket, so `?` stands in for such characters."""
    return "/" + re.sub(r"[,\[\]*\\]|\s$", "?", path)
