"""Running git where it may reach a server. Nothing here runs unless the user asks to fetch."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from picklegate.sources.git import deadline as patience

if TYPE_CHECKING:
    from subprocess import CompletedProcess

    from picklegate.sources.git.repository import Repository

TOKEN_USER = "x-access-token"

# git-lfs would offer a refused token for ever, so a file, where one is named, records the refusal.
_HELPER = (
    '!f() { [ "$1" != erase ] || touch "$PICKLEGATE_REFUSED" 2>/dev/null;'
    f' [ -e "$PICKLEGATE_REFUSED" ] || printf "username={TOKEN_USER}\\npassword=%s\\n"'
    ' "$PICKLEGATE_TOKEN"; }; f'
)
_LONGEST_FETCH = 1800  # git can tell a stall only over HTTP


class Network:
    def __init__(self, repository: Repository, token: str | None) -> None:
        self._repository, self._token = repository, token
        self.patience = patience.StallDeadline()
        self.remote_url = self.expand(repository.remote)
        homes = (as_http(self.remote_url), os.environ.get("GITHUB_SERVER_URL"))
        self._homes = {origin_of(home) for home in homes if home and token} - {""}
        settings = ["http.lowSpeedLimit=1024", f"http.lowSpeedTime={patience.SECONDS:.0f}"]
        for home in self._homes:
            # The empty value keeps the user's own helpers from storing the token.
            settings += [f"credential.{home}.helper={each}" for each in ("", _HELPER)]
        self.options = [word for setting in settings for word in ("-c", setting)]
        self.environment = {
            "GIT_NO_LAZY_FETCH": "0",
            "GIT_ALLOW_PROTOCOL": os.environ.get("GIT_ALLOW_PROTOCOL"),
            "PICKLEGATE_TOKEN": token,
        }

    def expand(self, remote_or_url: str) -> str:
        """Its URL, with `insteadOf` applied."""
        return self._repository.ask("ls-remote", "--get-url", "--", remote_or_url) or ""

    def token_for(self, url: str) -> str | None:
        return self._token if origin_of(url) in self._homes else None

    def attempt(self, *arguments: str, stdin: bytes = b"") -> CompletedProcess[bytes]:
        if self.patience.is_over:
            return self._repository.attempt(*arguments, stdin=stdin)
        done = self._repository.attempt(
            *self.options,
            *arguments,
            stdin=stdin,
            environment=self.environment,
            timeout=_LONGEST_FETCH,
        )
        self.patience.is_over |= b"Operation too slow" in done.stderr  # curl's words
        return done

    def fetch(self, *arguments: str, stdin: bytes = b"", settings: Sequence[str] = ()) -> None:
        """Whatever does not arrive is reported by whoever misses it."""
        quiet = ("--no-tags", "--no-write-fetch-head", "--recurse-submodules=no")
        self.attempt(*settings, "fetch", *quiet, *arguments, stdin=stdin)

    def redact(self, words: str) -> str:
        """A server's or git's words on one line, less whatever could be a credential."""
        words = words.replace(self._token, "***") if self._token else words
        words = re.sub(r"(?<=://)\S*@|\?\w\S*=[^\s\"]*", "", words)
        words = re.sub(r"\b(Basic|Bearer) (?![a-z]+\b)\S+", r"\1 ***", words)
        return " ".join(words.split())[:400]


def origin_of(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    default_port = ":443" if parts.scheme == "https" else ":80"
    host = parts.netloc.rpartition("@")[2].lower().removesuffix(default_port)
    return f"{parts.scheme}://{host}" if host else ""


def as_http(url: str) -> str | None:
    """The same place over HTTP, as git-lfs guesses it."""
    if url.startswith(("http://", "https://")):
        return url if origin_of(url) and url.isprintable() else None
    ssh = re.fullmatch(r"(?:(?:git\+)?ssh|git)://(?:[^@/]+@)?([^:/]+)(?::\d+)?/(.+)", url)
    ssh = ssh or re.fullmatch(r"(?:[^@/]+@)?([\w.-]{2,}):(?!//)/?(.+)", url)
    return f"https://{ssh[1]}/{ssh[2]}" if ssh else None
