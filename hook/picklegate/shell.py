"""Command lines that run as printed, from the folder that the user is in."""

import os
import re
import shutil
import sys
import sysconfig
from functools import cached_property

from picklegate.escape import shell_line
from picklegate.gate.project import Project
from picklegate.sources.disk import is_inside, relative_path

# What git reads in a path as a wildcard or as pathspec magic.
_SPECIAL_TO_GIT = re.compile(r"^:|[*?[\\]")


class Shell:
    """Spells commands for the user to paste. Its methods take paths as reports write them."""

    def __init__(self, project: Project) -> None:
        self._project = project

    def argument(self, path: str) -> str:
        """A path from the user's folder, spelled so that it cannot be taken for an option."""
        # A hook does not run where the user is, so git says where that is. At the root it says "".
        users_folder = os.path.join(self._project.root, os.environ.get("GIT_PREFIX", os.getcwd()))
        relative = relative_path(self._project.location(path), os.path.normpath(users_folder))
        if relative.startswith("-"):
            return "./" + relative
        return relative

    def picklegate(self, *words: str) -> str:
        return shell_line([*self._program, *words])

    def edit_policy(self, command: str, *words: str) -> str:
        """A picklegate command that edits the policy file of this run."""
        options = []
        for option, path in self._project.policy_options(edits=True):
            if path and option not in words and (option == "--policy" or command == "fix"):
                options += [option, self.argument(path)]
        return self.picklegate(command, *words, *options)

    def git(self, *words: str, path: str) -> str | None:
        """A git command on one file, or None if that is in no repository."""
        if self._project.repository is None or not is_inside(path):
            return None
        argument = self.argument(path)
        if _SPECIAL_TO_GIT.search(argument):
            words = ("--literal-pathspecs", *words)
        return shell_line(["git", *words, argument])

    def untrack(self, path: str) -> str | None:
        """The command that takes a file out of git and leaves it on disk, if it is tracked."""
        if not self.is_tracked(path):
            return None
        return self.git("rm", "--cached", "-f", path=path)

    def is_tracked(self, path: str) -> bool:
        return path in self._tracked

    def is_addable(self, path: str) -> bool:
        """Whether a file is in git, or `git add` would put it there."""
        return path in self._tracked or path in self._untracked

    @cached_property
    def _tracked(self) -> set[str]:
        if self._project.repository is None:
            return set()
        return set(self._project.git_view().tracked())

    @cached_property
    def _untracked(self) -> set[str]:
        if self._project.repository is None:
            return set()
        return set(self._project.repository.untracked())

    @cached_property
    def _program(self) -> list[str]:
        """The words that start picklegate in the user's own shell."""
        if os.environ.get("GITHUB_ACTIONS"):
            return ["picklegate"]  # the reader is on another machine
        scripts = sysconfig.get_path("scripts")
        folders = os.environ.get("PATH", "").split(os.pathsep)
        starts_with_ours = os.path.realpath(folders[0]) == os.path.realpath(scripts)
        if os.environ.get("PRE_COMMIT") and starts_with_ours:
            del folders[0]  # pre-commit puts the hook's environment there only while it runs.
        if shutil.which("picklegate", path=os.pathsep.join(folders)):
            return ["picklegate"]
        script = shutil.which("picklegate", path=scripts)
        # Git Bash would strip backslashes, and the other shells of Windows take either slash.
        if script:
            return [script.replace(os.sep, "/")]
        return [sys.executable.replace(os.sep, "/"), "-I", "-m", "picklegate"]
