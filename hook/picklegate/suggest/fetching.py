"""The commands that get the content of files which are only pointers here."""

import os
import re
from collections.abc import Sequence

from picklegate.escape import shell_line
from picklegate.gate.project import Project
from picklegate.report.fixes import Fix
from picklegate.results import Verdict
from picklegate.sources.view import View
from picklegate.suggest import sentences

_LFS = ("git", "lfs")
_ANNEX = ("git", "annex")
_PARTIAL_CLONE = ("git", "cat-file")
# A list of LFS paths is one argument, and cmd.exe takes a line of 8,191 characters.
_LONGEST_LFS_LIST = 4000


def fetches(
    project: Project, view: View, files: Sequence[Verdict]
) -> tuple[dict[str, Fix], list[Fix]]:
    """Each file's own fix by its path, and a shared one for each tool that keeps content."""
    own = {file.path: Fix("fetch", sentences.DOWNLOAD_AGAIN) for file in files}
    if project.repository is None or not files:
        return own, []

    tracked = set(view.tracked())
    by_tool: dict[tuple[str, ...], list[Verdict]] = {}
    for file in files:
        if file.fetch[:2] in (_ANNEX, _PARTIAL_CLONE):
            by_tool.setdefault(file.fetch[:2], []).append(file)
        elif file.fetch or file.path in tracked:
            by_tool.setdefault(file.fetch or _LFS, []).append(file)

    shared = []
    for tool, alike in by_tool.items():
        if tool == _LFS:
            words = _lfs_words(project, view, alike)
            patterns = [_lfs_pattern(file.path) for file in alike]
            lines = [shell_line([*words, f"--include={pattern}"]) for pattern in patterns]
            shared.append(_from_lfs(words, ",".join(patterns)))
        else:
            lines = [shell_line(file.fetch) for file in alike]
            shared.append(_from_elsewhere(tool, alike))
        for file, line in zip(alike, lines, strict=True):
            own[file.path] = Fix("fetch", sentences.FETCH, (line,), is_covered=True)
    return own, shared


def _lfs_words(project: Project, view: View, files: Sequence[Verdict]) -> list[str]:
    """The command without the files. An empty `--exclude` overrides `lfs.fetchexclude`."""
    repository = project.git_view().repository
    tree = view.commit
    # Unless it is given a tree, git-lfs looks for pointers only in HEAD.
    if tree is None and repository.staged_changes().keys() & {file.path for file in files}:
        tree = repository.ask("write-tree")
    if tree:
        return ["git", "lfs", "fetch", repository.remote, tree, "--exclude="]
    # `fetch` would leave the pointer on disk, where no loader can use it.
    return ["git", "lfs", "pull", "--exclude="]


def _lfs_pattern(path: str) -> str:
    """git-lfs has no way to escape a comma or a bracket, so `?` stands in for such characters."""
    pattern = re.sub(r"[,\[\]*\\]|\s$", "?", path)
    if os.name == "nt":
        return pattern  # Git Bash would take a leading `/` for its own folder
    return "/" + pattern


def _from_lfs(words: Sequence[str], patterns: str) -> Fix:
    if len(patterns) > _LONGEST_LFS_LIST:
        return Fix("fetch", sentences.FETCH_EVERYTHING, (shell_line([*words, "--include="]),))
    return Fix("fetch", sentences.FETCH_ALL, (shell_line([*words, f"--include={patterns}"]),))


def _from_elsewhere(tool: tuple[str, ...], files: Sequence[Verdict]) -> Fix:
    targets = dict.fromkeys(file.fetch[-1] for file in files)
    words = list(files[0].fetch)
    if tool == _ANNEX:
        words = ["git", "annex", "get", "--", *targets]
    elif tool == _PARTIAL_CLONE and len(targets) > 1:
        # `cat-file` takes one object. Git fetches each one that `rev-list` is asked about, too.
        words = ["git", "rev-list", "--quiet", "--objects", *targets]
    return Fix("fetch", sentences.FETCH_ALL, (shell_line(words),))
