"""HTTP for the LFS client.

Promise: credentials go only to the origin that they were given for. A redirect to another origin
drops them, and none is followed from HTTPS to HTTP or to any other scheme. Every wait counts
against the run's `StallDeadline`, and only an object's bytes put that deadline off.
"""

import json
import time
import urllib.request
from collections.abc import Callable
from contextlib import closing, suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote, urljoin

import urllib3
from urllib3 import BaseHTTPResponse

from picklegate import __version__
from picklegate.sources.git.deadline import StallDeadline
from picklegate.sources.git.urls import origin_of

AT_ONCE = 4
ATTEMPTS = 3
NETWORK_ERRORS = (OSError, urllib3.exceptions.HTTPError)

_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
_FIRST_PAUSE = 0.25  # seconds, and twice that before each further attempt
_MOST_REDIRECTS = 5
_LARGEST_REPLY = 16 << 20  # of those that are no object
_PUBLIC_HEADERS = ("Accept", "Content-Type", "Range")
_TIMEOUT = urllib3.Timeout(connect=10, read=20)
# urllib3 only repeats a request that got no reply, as on a connection that the server had closed.
_RETRY = urllib3.Retry(
    ATTEMPTS - 1, connect=0, other=0, allowed_methods=None, respect_retry_after_header=False
)


class Unserved(Exception):
    """Plain HTTP did not get the bytes. It is no `FetchFailed`, since git-lfs still may."""


class Session:
    """The connections of one run. Its methods may be called from several threads."""

    def __init__(self, deadline: StallDeadline, on_bytes: Callable[[int], object]) -> None:
        self._deadline = deadline
        self._on_bytes = on_bytes
        self._pools: dict[str, urllib3.PoolManager] = {}
        # Why an origin cannot be reached, so that it does not cost a time-out for each file.
        self._unreachable: dict[str, str] = {}

    def request(
        self, url: str, headers: dict[str, str], body: bytes | None = None
    ) -> BaseHTTPResponse:
        """GET, or with a body POST, following redirects. The reply's body is still to be read."""
        schemes: tuple[str, ...] = ("http://", "https://")
        for _ in range(_MOST_REDIRECTS + 1):
            if not url.startswith(schemes):
                raise Unserved("the LFS server points to an address that is not safe to follow")
            response = self._send_until_answered(url, headers, body)
            location = response.get_redirect_location()
            if not location:
                return response
            self.read_json(response)  # reading a reply to its end frees the connection

            try:
                target = urljoin(url, location)
            except ValueError:
                raise Unserved("the LFS server redirects to a malformed address") from None
            if origin_of(target) != origin_of(url):
                headers = {name: headers[name] for name in _PUBLIC_HEADERS if name in headers}
            if url.startswith("https:"):
                schemes = ("https://",)
            url = target
        raise Unserved("the LFS server redirects too often")

    def read_content(self, response: BaseHTTPResponse, count: int) -> bytes:
        """The next `count` bytes of an object, or fewer at the reply's end."""
        data = self._receive(response, count)
        self._deadline.earn(len(data), download_count=int(response.closed))
        self._on_bytes(len(data))
        return data

    def read_json(self, response: BaseHTTPResponse) -> Any:
        """Read and close a reply. None if it is no JSON, or breaks off."""
        with suppress(*NETWORK_ERRORS, ValueError, RecursionError), closing(response):
            return json.loads(self._receive(response, _LARGEST_REPLY))
        return None

    def read_error(self, response: BaseHTTPResponse) -> str:
        """Read and close an error reply, and say what it means."""
        error = f"the LFS server answered {response.status}"
        if response.status == HTTPStatus.TOO_MANY_REQUESTS:
            error += ", a rate limit"
        return with_message(error, self.read_json(response))

    def close(self) -> None:
        for pool in list(self._pools.values()):
            pool.clear()

    def _send_until_answered(
        self, url: str, headers: dict[str, str], body: bytes | None
    ) -> BaseHTTPResponse:
        """Repeat a request a few times while the server is busy, pausing as long as it asks."""
        for attempt in range(ATTEMPTS):
            response = self._send(url, headers, body)
            if response.status not in _WORTH_RETRYING:
                return response
            error = self.read_error(response)
            self._deadline.blame(error)

            asked_pause = _retry_after(response)
            if asked_pause >= max(self._deadline.seconds_left, 1):
                self._deadline.expire(f"{error}; try again in {asked_pause:,.0f} seconds")
            self._stop_if_expired()
            if attempt + 1 < ATTEMPTS:
                with self._deadline.waiting():
                    time.sleep(asked_pause or _FIRST_PAUSE * 2**attempt)
        raise Unserved(error)

    def _send(self, url: str, headers: dict[str, str], body: bytes | None) -> BaseHTTPResponse:
        self._stop_if_expired()
        origin = origin_of(url)
        if origin in self._unreachable:
            raise Unserved(self._unreachable[origin])
        try:
            with self._deadline.waiting():
                return self._pool(origin).request(
                    "POST" if body else "GET",
                    url,
                    body=body,
                    headers={"User-Agent": f"git-lfs (picklegate {__version__})", **headers},
                    retries=_RETRY,
                    redirect=False,
                    preload_content=False,
                    decode_content=False,
                )
        except ValueError:  # its text would repeat a header, which may be a credential
            raise Unserved("the LFS server's address or headers are malformed") from None
        except NETWORK_ERRORS as error:
            kind = type(getattr(error, "reason", error)).__name__
            self._unreachable[origin] = f"the LFS server cannot be reached ({kind})"
            raise Unserved(self._unreachable[origin]) from None

    def _receive(self, response: BaseHTTPResponse, count: int) -> bytes:
        self._stop_if_expired()
        with self._deadline.waiting():
            data = response.read(count)
        self._stop_if_expired()
        return data

    def _pool(self, origin: str) -> urllib3.PoolManager:
        if origin not in self._pools:
            self._pools.setdefault(origin, _new_pool(origin))  # another thread may come first
        return self._pools[origin]

    def _stop_if_expired(self) -> None:
        if self._deadline.has_expired:
            raise Unserved(self._deadline.reason)


def with_message(sentence: str, error: object) -> str:
    """Add the server's own words, which the LFS API gives as `{"message": ...}`."""
    if isinstance(error, dict) and "message" in error:
        return f"{sentence}: {error['message']}"
    return sentence


def _retry_after(response: BaseHTTPResponse) -> float:
    """The seconds that the server asks for before the next request, or 0."""
    try:
        return float(_RETRY.get_retry_after(response) or 0)
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return 0


def _new_pool(origin: str) -> urllib3.PoolManager:
    """Connections to an origin, through the proxy that the environment names for it."""
    scheme, _, host = origin.partition("://")
    proxy = urllib.request.getproxies().get(scheme)
    if not proxy or urllib.request.proxy_bypass(host):
        return urllib3.PoolManager(maxsize=AT_ONCE, timeout=_TIMEOUT)

    if "://" not in proxy:
        proxy = f"http://{proxy}"
    address = urllib3.util.parse_url(proxy)
    login = {}
    if address.auth:
        login = urllib3.make_headers(proxy_basic_auth=unquote(address.auth))
    return urllib3.ProxyManager(address.url, proxy_headers=login, maxsize=AT_ONCE, timeout=_TIMEOUT)
