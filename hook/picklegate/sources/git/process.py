"""Start git for one repository.

Promise: git runs at the root, takes paths literally, ignores `git replace`, never prompts, and
stays off the network. Only `Network` lifts the last of these, through the environment.

Paths are bytes to git, and survive here as surrogate escapes. `subprocess` is imported late,
because a run outside a repository never needs it.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    import subprocess

Variables = Mapping[str, str | None]  # changes to the environment, where None unsets a variable


def config_options(*settings: str) -> list[str]:
    """Git's options for settings such as `core.splitIndex=false`."""
    options = []
    for setting in settings:
        options += ["-c", setting]
    return options


_GIT = (
    "git",
    "--no-replace-objects",
    "--literal-pathspecs",
    # These keep git's own memory small while it streams a large blob.
    *config_options(
        "core.bigFileThreshold=1m", "core.packedGitWindowSize=8m", "core.packedGitLimit=32m"
    ),
)

_ALWAYS: Variables = {
    # These conflict with `--literal-pathspecs`.
    "GIT_GLOB_PATHSPECS": None,
    "GIT_NOGLOB_PATHSPECS": None,
    "GIT_ICASE_PATHSPECS": None,
    # A partial clone fetches by itself. Older gits lack the first way to stop that.
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_ALLOW_PROTOCOL": "none",
    "GIT_TERMINAL_PROMPT": "0",
}


class Git:
    """Runs git commands in the work tree at `root`, each with `variables` set."""

    def __init__(self, root: str, variables: Variables) -> None:
        self.root = root
        self.environment = _changed(os.environ, {**_ALWAYS, **variables})

    def start(
        self, *arguments: str, environment: Variables | None = None, log: IO[bytes] | None = None
    ) -> subprocess.Popen[bytes]:
        """Start a command. Its output goes to a pipe or, given a `log`, its errors go there."""
        import subprocess

        return subprocess.Popen(
            [*_GIT, *arguments],
            cwd=self.root,
            env=_changed(self.environment, environment or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL if log else subprocess.PIPE,
            stderr=log or subprocess.DEVNULL,
        )

    def attempt(
        self,
        *arguments: str,
        stdin: bytes = b"",
        environment: Variables | None = None,
        timeout: float | None = None,
    ) -> subprocess.CompletedProcess[bytes]:
        """Run a command, and leave it to the caller whether a failure matters."""
        import subprocess

        command = [*_GIT, *arguments]
        try:
            return subprocess.run(
                command,
                cwd=self.root,
                env=_changed(self.environment, environment or {}),
                input=stdin,
                capture_output=True,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            return subprocess.CompletedProcess(command, 1, b"", b"it timed out")

    def ask(self, *arguments: str) -> str | None:
        """A command's one-line answer, or None where git has none."""
        done = self.attempt(*arguments)
        if done.returncode:
            return None
        return os.fsdecode(done.stdout).strip()


def _changed(environment: Mapping[str, str], changes: Variables) -> dict[str, str]:
    merged = {**environment, **changes}
    return {name: value for name, value in merged.items() if value is not None}
