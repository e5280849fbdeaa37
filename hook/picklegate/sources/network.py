"""What every use of the network shares. Nothing here runs unless the user asks to fetch.

Promises:

- The token is offered only to the remote's own origin and to `GITHUB_SERVER_URL`. It is passed in
  the environment, so it is on no command line, and no credential helper stores it.
- Servers that deliver nothing hold a run for a minute in all, however many files it has, while a
  slow download may take as long as it needs.
"""

import os
import re
import time
from collections.abc import Callable
from subprocess import CompletedProcess
from urllib.parse import urlsplit

TOKEN_USER = "x-access-token"
SECONDS = 60.0  # that servers may stall
DOWNLOAD_BONUS = 8192  # a finished download counts for this many bytes more

_BYTES_PER_SECOND = 4096
_TICK = 0.25  # seconds between two looks at the deadline
_STALLED = "the server stalled or sent next to nothing for a minute; try again later"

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

_FETCH = ("fetch", "--no-tags", "--no-write-fetch-head", "--recurse-submodules=no")
# How many more commits to fetch each time. The last is git's number for all of them.
_DEEPENING_STEPS = (8, 32, 128, 512, 2048, 2**31 - 1)

_LOGIN_IN_URL = r"(?<=://)\S*@"
_QUERY_IN_URL = r'\?\w\S*=[^\s"]*'
_AUTHORIZATION = r"\b(Basic|Bearer) (?![a-z]+\b)\S+"  # but not "Basic credentials"
_LONGEST_MESSAGE = 400

# `ssh://git@host:22/org/repo`, and its short form `git@host:org/repo`. One letter is a drive.
_SSH_URL = r"(?:(?:git\+)?ssh|git)://(?:[^@/]+@)?(?P<host>[^:/]+)(?::\d+)?/(?P<path>.+)"
_SHORT_SSH_URL = r"(?:[^@/]+@)?(?P<host>[\w.-]{2,}):(?!//)/?(?P<path>.+)"


class Network:
    """Git with the network allowed. `options` and `environment` do the same for git-lfs.

    `offline` is a repository's `attempt`.
    """

    def __init__(
        self, offline: Callable[..., CompletedProcess[bytes]], remote: str, token: str | None
    ) -> None:
        self._offline = offline
        self._remote = remote
        self.token = token
        self.deadline = Deadline()

        self.token_origins: set[str] = set()
        if token:
            urls = (as_http(self.expand(remote)), os.environ.get("GITHUB_SERVER_URL"))
            self.token_origins = {origin_of(url) for url in urls if url} - {""}

        self.options = ["-c", "http.lowSpeedLimit=1024", "-c", f"http.lowSpeedTime={SECONDS:.0f}"]
        for origin in self.token_origins:
            # The empty value switches off the user's own helpers, which would store the token.
            helper = f"credential.{origin}.helper"
            self.options += ["-c", f"{helper}=", "-c", f"{helper}={_TOKEN_HELPER}"]
        self.environment = {
            "GIT_NO_LAZY_FETCH": "0",
            "GIT_ALLOW_PROTOCOL": os.environ.get("GIT_ALLOW_PROTOCOL"),
            "PICKLEGATE_TOKEN": token,
        }

    def expand(self, remote_or_url: str) -> str:
        """Its URL, with `insteadOf` applied."""
        done = self._offline("ls-remote", "--get-url", "--", remote_or_url)
        return done.stdout.decode(errors="replace").strip()

    def attempt(self, *arguments: str, stdin: bytes = b"") -> CompletedProcess[bytes]:
        """Run a command that may use the network, or without it once a server has stalled."""
        if self.deadline.failure:
            return self._offline(*arguments, stdin=stdin)
        done = self._offline(
            *self.options,
            *arguments,
            stdin=stdin,
            environment=self.environment,
            timeout=_LONGEST_COMMAND,
        )
        if b"Operation too slow" in done.stderr:  # curl's words for a stall
            self.deadline.expire()
        return done

    def fetch(self, *arguments: str, stdin: bytes = b"", options: tuple[str, ...] = ()) -> None:
        """Whatever a fetch does not bring is reported by whoever misses it."""
        self.attempt(*options, *_FETCH, *arguments, stdin=stdin)

    def deepen_to_merge_base(self, first: str, second: str) -> None:
        """In a shallow clone, fetch history until `git merge-base` is right about two commits."""
        git = self._offline
        for count in _DEEPENING_STEPS:
            if git("rev-parse", "--is-shallow-repository").stdout != b"true\n":
                return
            base = git("merge-base", first, second).stdout.decode().strip()
            # If a history is cut off before the two meet, the cut may hide a later common commit.
            if base and not git("rev-list", "--max-parents=0", first, second, f"^{base}").stdout:
                return
            self.fetch(f"--deepen={count}", "--", self._remote, first, second)

    def redact(self, message: str) -> str:
        """A server's or git's message on one line, less whatever could be a credential."""
        if self.token:
            message = message.replace(self.token, "***")
        message = re.sub(_LOGIN_IN_URL, "", message)
        message = re.sub(_QUERY_IN_URL, "", message)
        message = re.sub(_AUTHORIZATION, r"\1 ***", message)
        return " ".join(message.split())[:_LONGEST_MESSAGE]


class Deadline:
    """One deadline for all of a run's downloads, which only progress puts off.

    It starts with 60 seconds and never has more. Waiting for a server spends them, and every 4 KiB
    of content earns one back. Errors, redirects and lists of addresses earn nothing. Threads share
    it without a lock, since a race costs or earns a moment at most.
    """

    def __init__(self) -> None:
        self.seconds_left = SECONDS
        self.last_error: str | None = None  # since the last progress
        self.failure: str | None = None  # once it has expired, what to tell the user
        self._last_tick = 0

    def wait(self, is_done: Callable[[float], object]) -> bool:
        """Wait for a server, and say whether it came in time. `is_done` takes a time-out."""
        while not self.failure:
            # Each tick of the clock is spent once, however many threads wait during it.
            tick = int(time.monotonic() / _TICK)
            if tick != self._last_tick:
                self._last_tick = tick
                self.seconds_left -= _TICK
            if self.seconds_left <= 0:
                self.expire(self.last_error or _STALLED)
            elif is_done(_TICK):
                return True
        return False

    def earn(self, byte_count: int) -> None:
        self.seconds_left = min(self.seconds_left + byte_count / _BYTES_PER_SECOND, SECONDS)
        self.last_error = None

    def expire(self, failure: str = _STALLED) -> None:
        """Give up on all downloads now."""
        self.failure = self.failure or failure


def origin_of(url: str) -> str:
    """The scheme, host and port, which decide who may see a credential. "" if they are unclear.

    The origin of `https://me@Host:443/repo` is `https://host`.
    """
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    default_port = ":443" if parts.scheme == "https" else ":80"
    host = parts.netloc.rpartition("@")[2].lower().removesuffix(default_port)
    # For urllib3 a backslash ends the host, so it would send `https://a\@b` to `a`.
    if not host or "\\" in parts.netloc:
        return ""
    return f"{parts.scheme}://{host}"


def as_http(url: str) -> str | None:
    """The same place over HTTP, as git-lfs guesses it. None for a remote on disk."""
    if ssh := re.fullmatch(_SSH_URL, url) or re.fullmatch(_SHORT_SSH_URL, url):
        url = f"https://{ssh['host']}/{ssh['path']}"
    if origin_of(url).startswith(("http://", "https://")) and url.isprintable():
        return url.rstrip("/")
    return None
