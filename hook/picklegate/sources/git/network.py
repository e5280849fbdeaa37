"""Run git where it may reach a server. Nothing here runs unless the user asks to fetch.

Promise: the token is offered only to the remote's own origin and to `GITHUB_SERVER_URL`. It is
passed in the environment, so it is on no command line, and no credential helper stores it.
"""

import os
import re
from collections.abc import Sequence
from subprocess import CompletedProcess

from picklegate.sources.git import deadline
from picklegate.sources.git.process import Git, config_options
from picklegate.sources.git.urls import as_http, origin_of

TOKEN_USER = "x-access-token"

# A credential helper that answers with the token. Git calls it with `erase` after a refusal.
# git-lfs would then offer the token for ever, so a file, where one is named, records the refusal.
_TOKEN_HELPER = (
    "!f() {"
    ' [ "$1" != erase ] || touch "$PICKLEGATE_REFUSED" 2>/dev/null;'
    ' [ -e "$PICKLEGATE_REFUSED" ] ||'
    f' printf "username={TOKEN_USER}\\npassword=%s\\n" "$PICKLEGATE_TOKEN";'
    " }; f"
)
_LONGEST_COMMAND = 1800  # seconds; git can tell a stall only over HTTP
_CURL_STALLED = b"Operation too slow"

_LOGIN_IN_URL = re.compile(r"(?<=://)\S*@")
_QUERY_IN_URL = re.compile(r'\?\w\S*=[^\s"]*')
_AUTHORIZATION = re.compile(r"\b(Basic|Bearer) (?![a-z]+\b)\S+")  # but not "Basic credentials"
_LONGEST_MESSAGE = 400


class Network:
    """Git with the network allowed. `options` and `environment` do the same for git-lfs."""

    def __init__(self, git: Git, remote: str, token: str | None) -> None:
        self._git = git
        self._token = token
        self.deadline = deadline.StallDeadline()

        self._token_origins: set[str] = set()
        if token:
            urls = (as_http(self.expand(remote)), os.environ.get("GITHUB_SERVER_URL"))
            self._token_origins = {origin_of(url) for url in urls if url} - {""}

        self.options = config_options(
            "http.lowSpeedLimit=1024", f"http.lowSpeedTime={deadline.SECONDS:.0f}"
        )
        for origin in self._token_origins:
            # The empty value switches off the user's own helpers, which would store the token.
            helper = f"credential.{origin}.helper"
            self.options += config_options(f"{helper}=", f"{helper}={_TOKEN_HELPER}")
        self.environment = {
            "GIT_NO_LAZY_FETCH": "0",
            "GIT_ALLOW_PROTOCOL": os.environ.get("GIT_ALLOW_PROTOCOL"),
            "PICKLEGATE_TOKEN": token,
        }

    def expand(self, remote_or_url: str) -> str:
        """Its URL, with `insteadOf` applied."""
        return self._git.ask("ls-remote", "--get-url", "--", remote_or_url) or ""

    def token_for(self, url: str) -> str | None:
        if origin_of(url) in self._token_origins:
            return self._token
        return None

    def attempt(self, *arguments: str, stdin: bytes = b"") -> CompletedProcess[bytes]:
        """Run a command that may use the network, or without it once a server has stalled."""
        if self.deadline.has_expired:
            return self._git.attempt(*arguments, stdin=stdin)
        done = self._git.attempt(
            *self.options,
            *arguments,
            stdin=stdin,
            environment=self.environment,
            timeout=_LONGEST_COMMAND,
        )
        if _CURL_STALLED in done.stderr:
            self.deadline.expire()
        return done

    def fetch(self, *arguments: str, stdin: bytes = b"", settings: Sequence[str] = ()) -> None:
        """Run `git fetch`. Whatever does not arrive is reported by whoever misses it."""
        objects_only = ("--no-tags", "--no-write-fetch-head", "--recurse-submodules=no")
        self.attempt(*config_options(*settings), "fetch", *objects_only, *arguments, stdin=stdin)

    def redact(self, message: str) -> str:
        """A server's or git's message on one line, less whatever could be a credential."""
        if self._token:
            message = message.replace(self._token, "***")
        message = _LOGIN_IN_URL.sub("", message)
        message = _QUERY_IN_URL.sub("", message)
        message = _AUTHORIZATION.sub(r"\1 ***", message)
        return " ".join(message.split())[:_LONGEST_MESSAGE]
