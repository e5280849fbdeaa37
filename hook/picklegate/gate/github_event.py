"""From a GitHub Actions event to the commit to judge and the one to compare it with."""

import json
import os
import re
from typing import Any

from picklegate.core.errors import UserError
from picklegate.gate import scope
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.results import Notice


class Event:
    def __init__(self, project: Project, token: str | None) -> None:
        self._project = project
        self._repository = project.git_view().repository
        self._network = self._repository.go_online(token)
        self._name = os.environ.get("GITHUB_EVENT_NAME", "")
        self._payload = _read_payload()

    def scope(self, everything: bool) -> tuple[Scope, list[Notice]]:
        head = self._repository.commit("HEAD")
        if head is None:
            raise UserError("nothing is checked out; run actions/checkout first")
        if self._name == "push" and self._payload.get("deleted"):
            notice = Notice("scope", "this push deleted a ref, so there is nothing to check")
            return Scope(self._project.git_view(head), []), [notice]
        head, wanted_base = self._commits(head)
        base = self._obtain(wanted_base)
        if base and not everything and base != head:
            return scope.between(self._project, base, head), []
        notice = Notice("scope", f"no base to compare with, so all of {head[:12]} was checked")
        return scope.whole_commit(self._project, head, base), [] if everything else [notice]

    def policy_base(self, chosen: Scope) -> str | None:
        """The commit whose policy the change could not have written."""
        if "pull_request" not in self._payload and self._name != "merge_group":
            return chosen.base
        # Not the merge base, which an author can choose by branching from an old commit.
        base = self._obtain(self._commits(self._repository.require_commit("HEAD"))[1])
        if base is None:
            raise UserError(
                "`policy-from: base` needs the base commit, which cannot be fetched;"
                " check out with `fetch-depth: 0`"
            )
        return base

    def lfsconfig_commit(self, chosen: Scope) -> str | None:
        """With no base, the default branch says where the LFS server is. It is rarely fetched."""
        if chosen.base or not chosen.view.find([".lfsconfig"]):
            return None
        tip = self._network.attempt("ls-remote", "--", self._repository.remote, "HEAD")
        return self._obtain(tip.stdout.decode(errors="replace").partition("\t")[0])

    def _commits(self, head: str) -> tuple[str, str | None]:
        is_event_commit = head == os.environ.get("GITHUB_SHA")
        if "pull_request" in self._payload:
            proposed = self._get("pull_request", "head", "sha")
            parents = self._parents(head)
            is_test_merge = is_event_commit and len(parents) == 2 and head != proposed
            if is_test_merge and (self._name == "pull_request" or parents[1] == proposed):
                return head, parents[0]  # the payload's base can be stale
            # The checkout is the base branch, or whatever the workflow chose. The change is data.
            if self._obtain(proposed) is None:
                raise UserError(
                    "the pull request's commit is not checked out and cannot be fetched;"
                    " use the `pull_request` event with a plain actions/checkout"
                )
            return proposed, self._get("pull_request", "base", "sha")
        if self._name == "pull_request_target":
            raise UserError("the event names no pull request; use the `pull_request` event")
        if self._name == "merge_group" and is_event_commit:
            return head, self._get("merge_group", "base_sha")
        if self._name == "push" and is_event_commit and not self._payload.get("forced"):
            return head, self._get("before")
        return head, None

    def _parents(self, commit: str) -> list[str]:
        """Read from the commit itself, since a shallow clone hides them from other commands."""
        header = self._repository.run("cat-file", "commit", commit).partition("\n\n")[0]
        return re.findall(r"^parent (\w+)$", header, re.MULTILINE)

    def _obtain(self, commit: str | None) -> str | None:
        if not commit or not re.fullmatch(r"[0-9a-f]{40,64}", commit) or not commit.strip("0"):
            return None
        repository = self._repository
        if repository.commit(commit) is None:
            # `--depth` would make a full clone shallow for the job's later steps.
            is_shallow = repository.ask("rev-parse", "--is-shallow-repository") == "true"
            self._network.fetch(*["--depth=1"] * is_shallow, "--", repository.remote, commit)
        return repository.commit(commit)

    def _get(self, *keys: str) -> str:
        value: Any = self._payload
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value if isinstance(value, str) else ""


def _read_payload() -> dict[str, Any]:
    try:
        with open(os.environ.get("GITHUB_EVENT_PATH", ""), "rb") as file:
            payload = json.load(file)
    except (OSError, ValueError):
        return {}
    return payload if isinstance(payload, dict) else {}
