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
from typing import Any, NamedTuple

from picklegate.core.errors import UserError
from picklegate.gate import scope
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.results import Notice
from picklegate.sources.git import is_null_id


class _Comparison(NamedTuple):
    head: str  # the commit to judge, which is here
    base: str | None  # as the event names it, so it may have to be fetched


class Event:
    """The event that started this job, as the runner's environment describes it."""

    def __init__(self, project: Project, token: str | None) -> None:
        self._project = project
        self._repository = project.git_view().repository
        self._network = self._repository.go_online(token)
        self._name = os.environ.get("GITHUB_EVENT_NAME", "")
        self._payload = _read_payload()
        self._is_pull_request = "pull_request" in self._payload

    def scope(self, everything: bool) -> tuple[Scope, list[Notice]]:
        """The files to judge, and a notice if they are not those that the workflow asked for."""
        checked_out = self._repository.commit("HEAD")
        if checked_out is None:
            raise UserError("nothing is checked out; run actions/checkout first")
        if self._name == "push" and self._payload.get("deleted"):
            notice = Notice("scope", "this push deleted a ref, so there is nothing to check")
            return Scope(self._project.git_view(checked_out), []), [notice]

        comparison = self._comparison(checked_out)
        head = comparison.head
        base = self._obtain(comparison.base)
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
        comparison = self._comparison(self._repository.require_commit("HEAD"))
        base = self._obtain(comparison.base)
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

    def _comparison(self, checked_out: str) -> _Comparison:
        is_event_commit = checked_out == os.environ.get("GITHUB_SHA")
        if self._is_pull_request:
            if is_event_commit and self._is_test_merge(checked_out):
                # The base in the payload can be stale.
                return _Comparison(checked_out, self._parents(checked_out)[0])
            return self._pull_request_as_data()
        if self._name == "pull_request_target":
            raise UserError("the event names no pull request; use the `pull_request` event")
        if self._name == "merge_group" and is_event_commit:
            return _Comparison(checked_out, self._text_at("merge_group", "base_sha"))
        if self._name == "push" and is_event_commit and not self._payload.get("forced"):
            return _Comparison(checked_out, self._text_at("before"))
        return _Comparison(checked_out, None)

    def _is_test_merge(self, commit: str) -> bool:
        """Whether the event's commit is GitHub's merge of the pull request into its base."""
        proposed = self._text_at("pull_request", "head", "sha")
        parents = self._parents(commit)
        if len(parents) != 2 or commit == proposed:
            return False
        # For other events it may be the tip of the base branch, which can be a merge too.
        return self._name == "pull_request" or parents[1] == proposed

    def _pull_request_as_data(self) -> _Comparison:
        """For a checkout of the base branch, or of whatever else the workflow chose."""
        proposed = self._text_at("pull_request", "head", "sha")
        if self._obtain(proposed) is None:
            raise UserError(
                "the pull request's commit is not checked out and cannot be fetched;"
                " use the `pull_request` event with a plain actions/checkout"
            )
        base = self._text_at("pull_request", "base", "sha")
        if self._obtain(base):
            # Or whatever the base has changed since would count as the pull request's doing.
            self._network.deepen_to_merge_base(proposed, base)
        return _Comparison(proposed, base)

    def _parents(self, commit: str) -> list[str]:
        """Read from the commit itself, since a shallow clone hides them from other commands."""
        header = self._repository.run("cat-file", "commit", commit).partition("\n\n")[0]
        return re.findall(r"^parent (\w+)$", header, re.MULTILINE)

    def _obtain(self, commit: str | None) -> str | None:
        """Fetch a commit by its id unless it is here. None if it cannot be had."""
        if not commit or not re.fullmatch(r"[0-9a-f]{40,64}", commit) or is_null_id(commit):
            return None
        repository = self._repository
        if repository.commit(commit) is None:
            options = []
            # `--depth` would make a full clone shallow for the job's later steps.
            if repository.ask("rev-parse", "--is-shallow-repository") == "true":
                options.append("--depth=1")
            self._network.fetch(*options, "--", repository.remote, commit)
        return repository.commit(commit)

    def _text_at(self, *keys: str) -> str:
        """The string at these keys of the payload, or "" if there is none."""
        value: Any = self._payload
        for key in keys:
            if not isinstance(value, dict):
                return ""
            value = value.get(key)
        if not isinstance(value, str):
            return ""
        return value


def _read_payload() -> dict[str, Any]:
    """The event's JSON. Without it there is no base, so every file is judged."""
    try:
        with open(os.environ.get("GITHUB_EVENT_PATH", ""), "rb") as file:
            payload = json.load(file)
    except (OSError, ValueError):
        return {}
    if not isinstance(payload, dict):
        return {}
    return payload
