"""What every use of the network shares. Nothing here runs unless the user asks to fetch.

Promises:

- The token is offered only to the remote's own origin and to `GITHUB_SERVER_URL`. It is passed in
  the environment, so it is on no command line, and no credential helper stores it.
- Servers that deliver nothing hold a run for a minute in all, however many files it has, while a
  slow download may take as long as it needs.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from subprocess import CompletedProcess
from urllib.parse import urlsplit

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

_OBJECTS_ONLY = ("--no-tags", "--no-write-fetch-head", "--recurse-submodules=no")
# How many more commits to fetch each time. The last is git's number for all of them.
_DEEPENING_STEPS = (8, 32, 128, 512, 2048, 2**31 - 1)

_LOGIN_IN_URL = r"(?<=://)\S*@"
_QUERY_IN_URL = r'\?\w\S*=[^\s"]*'
_AUTHORIZATION = r"\b(Basic|Bearer) (?![a-z]+\b)\S+"  # but not "Basic credentials"
_LONGEST_MESSAGE = 400

# `ssh://git@host:22/org/repo`, and its short form `git@host:org/repo`. One letter is a drive.
_SSH_URL = r"(?:(?:git\+)?ssh|git)://(?:[^@/]+@)?(?P<host>[^:/]+)(?::\d+)?/(?P<path>.+)"
_SHORT_SSH_URL = r"(?:[^@/]+@)?(?P<host>[\w.-]{2,}):(?!//)/?(?P<path>.+)"

SECONDS = 60.0  # that servers may stall
_TICK = 0.25  # how many seconds pass between two looks at the deadline
_STALLED = "the server stalled or sent next to nothing for a minute; try again later"
_BYTES_PER_SECOND = 4096
_SECONDS_PER_DOWNLOAD = 2


class Network:
    """Git with the network allowed. `options` and `environment` do the same for git-lfs.

    `offline` is a repository's `attempt`.
    """

    def __init__(
        self, offline: Callable[..., CompletedProcess[bytes]], remote: str, token: str | None
    ) -> None:
        self._offline = offline
        self._remote = remote
        self._token = token
        self.deadline = StallDeadline()

        self._token_origins: set[str] = set()
        if token:
            urls = (as_http(self.expand(remote)), os.environ.get("GITHUB_SERVER_URL"))
            self._token_origins = {origin_of(url) for url in urls if url} - {""}

        self.options = ["-c", "http.lowSpeedLimit=1024", "-c", f"http.lowSpeedTime={SECONDS:.0f}"]
        for origin in self._token_origins:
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

    def token_for(self, url: str) -> str | None:
        if origin_of(url) in self._token_origins:
            return self._token
        return None

    def attempt(self, *arguments: str, stdin: bytes = b"") -> CompletedProcess[bytes]:
        """Run a command that may use the network, or without it once a server has stalled."""
        if self.deadline.has_expired:
            return self._offline(*arguments, stdin=stdin)
        done = self._offline(
            *self.options,
            *arguments,
            stdin=stdin,
            environment=self.environment,
            timeout=_LONGEST_COMMAND,
        )
        if _CURL_STALLED in done.stderr:
            self.deadline.expire()
        return done

    # Whatever a fetch does not bring is reported by whoever misses it.

    def fetch(self, *arguments: str) -> None:
        self.attempt("fetch", *_OBJECTS_ONLY, *arguments)

    def fetch_blobs(self, promisor: str, object_ids: Sequence[str]) -> None:
        """Get blobs that a partial clone lacks, as git itself would."""
        self.attempt(
            *("-c", "fetch.negotiationAlgorithm=noop"),
            *("fetch", *_OBJECTS_ONLY, "--filter=blob:none", "--stdin", "--", promisor),
            stdin="\n".join(object_ids).encode(),
        )

    def deepen_to_merge_base(self, first: str, second: str) -> None:
        """In a shallow clone, fetch history until `git merge-base` is right about two commits."""
        for count in _DEEPENING_STEPS:
            is_shallow = self._offline("rev-parse", "--is-shallow-repository").stdout == b"true\n"
            if not is_shallow or self._knows_merge_base(first, second):
                return
            self.fetch(f"--deepen={count}", "--", self._remote, first, second)

    def _knows_merge_base(self, first: str, second: str) -> bool:
        """Whether the histories meet, and neither is cut off before that.

        Behind such a cut they could have a later commit in common.
        """
        base = self._offline("merge-base", first, second).stdout.decode().strip()
        if not base:
            return False
        return not self._offline("rev-list", "--max-parents=0", first, second, f"^{base}").stdout

    def redact(self, message: str) -> str:
        """A server's or git's message on one line, less whatever could be a credential."""
        if self._token:
            message = message.replace(self._token, "***")
        message = re.sub(_LOGIN_IN_URL, "", message)
        message = re.sub(_QUERY_IN_URL, "", message)
        message = re.sub(_AUTHORIZATION, r"\1 ***", message)
        return " ".join(message.split())[:_LONGEST_MESSAGE]


class StallDeadline:
    """One deadline for all of a run's downloads, which only progress puts off.

    It starts with 60 seconds and never has more. Waiting for a server spends them. Every 4 KiB of
    content earns one back, and every finished download two. Errors, redirects and lists of
    addresses earn nothing. It is shared between threads.
    """

    def __init__(self) -> None:
        self.seconds_left = SECONDS
        self.has_expired = False
        self.reason = _STALLED  # what to tell the user if it expires
        self._spent_until = 0.0  # threads that wait together spend their time only once
        self._lock = threading.Lock()

    def wait(self, is_done: Callable[[float], object]) -> bool:
        """Wait for a server, and say whether it came in time. `is_done` takes a time-out."""
        while not self.has_expired:
            started = time.monotonic()
            has_come = is_done(_TICK)
            with self._lock:
                now = time.monotonic()
                elapsed = now - max(started, self._spent_until)
                self._spent_until = now
                self.seconds_left -= min(elapsed, _TICK)  # a laptop may have slept
                if self.seconds_left <= 0:
                    self.has_expired = True
            if has_come:
                return True
        return False

    def earn(self, byte_count: int, download_count: int) -> None:
        earned = byte_count / _BYTES_PER_SECOND + download_count * _SECONDS_PER_DOWNLOAD
        with self._lock:
            if earned and not self.has_expired:
                self.seconds_left = min(self.seconds_left + earned, SECONDS)
                self.reason = _STALLED

    def blame(self, error: str) -> None:
        """Give a server's error as the reason, should nothing more arrive before the deadline."""
        with self._lock:
            if not self.has_expired:
                self.reason = error

    def expire(self, reason: str = _STALLED) -> None:
        """Give up on all downloads now."""
        with self._lock:
            if not self.has_expired:
                self.has_expired = True
                self.reason = reason


def origin_of(url: str) -> str:
    """The scheme, host and port, which decide who may see a credential. "" if there is no host.

    The origin of `https://me@Host:443/repo` is `https://host`.
    """
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    default_port = ":443" if parts.scheme == "https" else ":80"
    host = parts.netloc.rpartition("@")[2].lower().removesuffix(default_port)
    if not host:
        return ""
    return f"{parts.scheme}://{host}"


def as_http(url: str) -> str | None:
    """The same place over HTTP, as git-lfs guesses it. None for a remote on disk."""
    if url.startswith(("http://", "https://")):
        if origin_of(url) and url.isprintable():
            return url
        return None
    ssh = re.fullmatch(_SSH_URL, url) or re.fullmatch(_SHORT_SSH_URL, url)
    if ssh is None:
        return None
    return f"https://{ssh['host']}/{ssh['path']}"
