"""From a GitHub Actions event to the commit to judge and the one to compare it with.

Promise: a pull request is judged by its own content, even if the workflow checked out something
else, or the run ends with an error. Where there is no base to compare with, every file is judged.

    pull_request, test merge checked out    that merge, against its first parent
    pull request, any other checkout        its head, fetched as data, against the merge base
    merge_group                             the checkout, against `base_sha`
    push, not forced                        the checkout, against `before`
    anything else                           all of the checkout
"""

import json
import os
import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from picklegate.core.errors import UserError
from picklegate.gate import scope
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.results import Notice
from picklegate.sources.git import is_null_id


class Event:
    """The event that started this job, as the runner's environment describes it."""

    def __init__(self, project: Project, token: str | None) -> None:
        self._project = project
        self._repository = project.git_view().repository
        self._network = self._repository.go_online(token)
        self._name = os.environ.get("GITHUB_EVENT_NAME", "")
        self._payload: Any = None  # Without it there is no base, so every file is judged.
        with suppress(OSError, ValueError), open(os.getenv("GITHUB_EVENT_PATH", ""), "rb") as file:
            self._payload = json.load(file)
        self._is_pull_request = self._field("pull_request") is not None
        checked_out = self._repository.commit("HEAD")
        if checked_out is None:
            raise UserError("nothing is checked out; run actions/checkout first")
        self._checked_out = checked_out

    def scope(self, everything: bool) -> tuple[Scope, list[Notice]]:
        """The files to judge, and a notice if they are not those that the workflow asked for."""
        if self._name == "push" and self._field("deleted"):
            notice = Notice("scope", "this push deleted a ref, so there is nothing to check")
            return Scope(self._project.git_view(self._checked_out), []), [notice]

        head, base = self._head_and_base
        if everything:
            return scope.whole_commit(self._project, head, base), []
        if base and base != head:
            return scope.between(self._project, base, head), []
        notice = Notice("scope", f"no base to compare with, so all of {head[:12]} was checked")
        return scope.whole_commit(self._project, head, base), [notice]

    def policy_base(self, chosen: Scope) -> str | None:
        """The commit whose policy the change could not have written."""
        if not self._is_pull_request and self._name != "merge_group":
            return chosen.base
        # Not the merge base, which an author can choose by branching from an old commit.
        _, base = self._head_and_base
        if base is None:
            raise UserError(
                "`policy-from: base` needs the base commit, which cannot be fetched;"
                " check out with `fetch-depth: 0`"
            )
        return base

    def lfsconfig_commit(self, chosen: Scope) -> str | None:
        """The default branch's tip, if a change with no base needs its `.lfsconfig`."""
        if chosen.base or not chosen.view.find([".lfsconfig"]):
            return None
        # A checkout in CI rarely has that branch, so the remote is asked.
        done = self._network.attempt("ls-remote", "--", self._repository.remote, "HEAD")
        tip = done.stdout.decode(errors="replace").partition("\t")[0]
        return self._obtain(tip)

    @cached_property
    def _head_and_base(self) -> tuple[str, str | None]:
        """The commit to judge, and the one to compare it with if that can be had."""
        head = self._checked_out
        is_event_commit = head == os.environ.get("GITHUB_SHA")
        if self._is_pull_request:
            return self._of_pull_request(is_event_commit)
        if self._name == "pull_request_target":
            raise UserError("the event names no pull request; use the `pull_request` event")
        if self._name == "merge_group" and is_event_commit:
            return head, self._obtain(self._field("merge_group", "base_sha"))
        if self._name == "push" and is_event_commit and not self._field("forced"):
            return head, self._obtain(self._field("before"))
        return head, None

    def _of_pull_request(self, is_event_commit: bool) -> tuple[str, str | None]:
        proposed = self._field("pull_request", "head", "sha")
        parents = self._parents(self._checked_out)
        is_merge = is_event_commit and len(parents) == 2 and self._checked_out != proposed
        # For other events than `pull_request` it may be the base's tip, which can be a merge too.
        is_test_merge = is_merge and (self._name == "pull_request" or parents[1] == proposed)
        if is_test_merge:
            return self._checked_out, self._obtain(parents[0])  # The payload's base can be stale.

        if self._obtain(proposed) is None:
            raise UserError(
                "the pull request's commit is not checked out and cannot be fetched;"
                " use the `pull_request` event with a plain actions/checkout"
            )
        base = self._obtain(self._field("pull_request", "base", "sha"))
        if base:
            # Or whatever the base has changed since would count as the pull request's doing.
            self._network.deepen_to_merge_base(proposed, base)
        return proposed, base

    def _parents(self, commit: str) -> list[str]:
        """Read from the commit itself, since a shallow clone hides them from other commands."""
        header = self._repository.run("cat-file", "commit", commit).partition("\n\n")[0]
        return re.findall(r"^parent (\w+)$", header, re.MULTILINE)

    def _obtain(self, commit: Any) -> str | None:
        """Fetch a commit by its id unless it is here. None if it cannot be had."""
        is_id = isinstance(commit, str) and re.fullmatch(r"[0-9a-f]{40,64}", commit)
        if not is_id or is_null_id(commit):
            return None
        repository = self._repository
        if repository.commit(commit) is None:
            options = []
            # `--depth` would make a full clone shallow for the job's later steps.
            if repository.ask("rev-parse", "--is-shallow-repository") == "true":
                options.append("--depth=1")
            self._network.fetch(*options, "--", repository.remote, commit)
        return repository.commit(commit)

    def _field(self, *keys: str) -> Any:
        """The value at these keys of the payload, or None."""
        value = self._payload
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value
