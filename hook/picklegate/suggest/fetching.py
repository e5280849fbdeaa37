"""The commands that get the content of files which are only pointers here."""

import os
import re
from collections.abc import Sequence

from picklegate.escape import shell_line
from picklegate.gate.project import Project
from picklegate.report.fixes import Fix
from picklegate.results import Verdict
from picklegate.sources.pointers import CORRUPT_LFS_OBJECT
from picklegate.sources.view import View

# A list of LFS paths is one argument, and cmd.exe takes a line of 8,191 characters.
_LONGEST_LFS_LIST = 4000
_DOWNLOAD_AGAIN = (
    "This is only a pointer, as in a zip download. Get the file itself, or clone its repository"
    " with git-lfs installed."
)


def fetches(
    project: Project, view: View, files: Sequence[Verdict]
) -> tuple[dict[str, Fix], list[Fix]]:
    """Each file's own fix by its path, and a shared one for each tool that keeps content."""
    own = {file.path: Fix("fetch", _DOWNLOAD_AGAIN) for file in files}
    if project.repository is None or not files:
        return own, []

    tracked = set(view.tracked())
    by_tool: dict[tuple[str, ...], list[Verdict]] = {}  # with () for Git LFS
    for file in files:
        if file.fetch or file.path in tracked:
            by_tool.setdefault(file.fetch[:2], []).append(file)

    shared = []
    for tool, alike in by_tool.items():
        lfs_words = [] if tool else _lfs_words(project, view, alike)
        shared.append(_fetch(view, alike, lfs_words))
        for file in alike:
            commands = _fetch(view, [file], lfs_words).commands
            own[file.path] = Fix("fetch", "Fetch the content.", commands, is_covered=True)
    return own, shared


def _fetch(view: View, files: Sequence[Verdict], lfs_words: Sequence[str]) -> Fix:
    """The commands for files that one tool keeps."""
    description = "To fetch their content:"
    words = list(files[0].fetch)
    targets = dict.fromkeys(file.fetch[-1] for file in files if file.fetch)
    if lfs_words:
        patterns = ",".join(_lfs_pattern(file.path) for file in files)
        if len(patterns) > _LONGEST_LFS_LIST:
            description, patterns = "To fetch every LFS file:", ""
        words = [*lfs_words, f"--include={patterns}"]
    elif "annex" in words[:2]:
        words = ["git", "annex", "get", "--", *targets]
    elif "cat-file" in words[:2] and len(targets) > 1:
        # `cat-file` takes one object. Git fetches each one that `rev-list` is asked about, too.
        words = ["git", "rev-list", "--quiet", "--objects", *targets]
    commands = [words]
    if any(CORRUPT_LFS_OBJECT in finding.detail for file in files for finding in file.findings):
        # git-lfs takes any object of the right size as fetched, and would check that out.
        commands.insert(0, ["git", "lfs", "fsck", "--objects", *filter(None, [view.commit])])
    return Fix("fetch", description, tuple(map(shell_line, commands)))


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
