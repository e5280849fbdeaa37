"""Command lines that run as printed, from the folder that the user is in."""

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from functools import cached_property

from picklegate.escape import shell_line
from picklegate.gate.project import Project
from picklegate.sources.disk import is_inside, relative_path


def git_line(words: Sequence[str], paths: Sequence[str]) -> str:
    has_pattern = any(re.search(r"^:|[*?[\\]", path) for path in paths)
    return shell_line(["git", *(["--literal-pathspecs"] if has_pattern else []), *words, *paths])


class Shell:
    def __init__(self, project: Project) -> None:
        self._project = project

    def argument(self, path: str) -> str:
        """A reported path, as an argument that cannot be taken for an option."""
        # Git runs a hook at the root, and says where the user is.
        here = os.path.join(self._project.root, os.environ.get("GIT_PREFIX") or os.getcwd())
        relative = relative_path(self._project.location(path), os.path.normpath(here))
        return "./" + relative if relative.startswith("-") else relative

    def picklegate(self, *words: str) -> str:
        return shell_line([*self._program, *words])

    def edit_policy(self, *words: str) -> str:
        other = self._project.policy_option
        return self.picklegate(*words, *(("--policy", self.argument(other)) if other else ()))

    def git(self, *words: str, path: str) -> str | None:
        if self._project.repository is None or not is_inside(path):
            return None
        return git_line(words, [self.argument(path)])

    def untrack(self, path: str) -> str | None:
        return self.git("rm", "--cached", "-f", path=path) if self.is_tracked(path) else None

    def is_tracked(self, path: str) -> bool:
        return path in self._tracked

    def is_addable(self, path: str) -> bool:
        """Whether a file is in git, or `git add` would put it there."""
        return path in self._tracked or path in self._untracked

    @cached_property
    def _tracked(self) -> set[str]:
        return set(self._project.git_view().tracked() if self._project.repository else ())

    @cached_property
    def _untracked(self) -> set[str]:
        return set(self._project.repository.untracked() if self._project.repository else ())

    @cached_property
    def _program(self) -> list[str]:
        if os.environ.get("GITHUB_ACTIONS"):
            return ["picklegate"]  # the reader is on another machine
        scripts = sysconfig.get_path("scripts")
        search = os.environ.get("PATH", "").split(os.pathsep)
        if os.environ.get("PRE_COMMIT") and os.path.realpath(search[0]) == os.path.realpath(
            scripts
        ):
            del search[0]  # the hook's environment is on PATH only while the hook runs
        if shutil.which("picklegate", path=os.pathsep.join(search)):
            return ["picklegate"]
        script = shutil.which("picklegate", path=scripts)
        return [script] if script else [sys.executable, "-I", "-m", "picklegate"]
