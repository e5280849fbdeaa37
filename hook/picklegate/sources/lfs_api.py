"""The Git LFS batch API over plain HTTP, as far as it takes to read an object by ranges.

The client asks the server about a batch of objects, and gets for each an address and the headers
to download it with.

Promise: credentials go only to the origin that they were given for. A download from another origin
does not get them, a redirect to one drops them, and none is followed from HTTPS to HTTP or to any
other scheme. Every wait counts against the run's deadline, which only an object's bytes put off.
"""

import base64
import json
import re
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cache, partial
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import unquote, urljoin

import urllib3
from urllib3 import BaseHTTPResponse

from picklegate import __version__
from picklegate.core.blobs import Blob
from picklegate.sources.git import Repository, decode, encode
from picklegate.sources.network import DOWNLOAD_BONUS, TOKEN_USER, Deadline, Network, origin_of
from picklegate.sources.pointers import Pointer
from picklegate.sources.ranges import ATTEMPTS, RangedBlob, Reply, Unserved

Result = TypeVar("Result")

AT_ONCE = 4  # downloads
DEFAULT_ENDING = ".git/info/lfs"  # of a server's address, after the remote's

_MEDIA_TYPE = "application/vnd.git-lfs+json"
_WRONG_SHAPE = (LookupError, TypeError, AttributeError)  # what indexing unexpected JSON raises
_NO_PROMPTS = {"GIT_ASKPASS": "", "SSH_ASKPASS": "", "GCM_INTERACTIVE": "never"}

_NETWORK_ERRORS = (OSError, urllib3.exceptions.HTTPError)
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
_FIRST_PAUSE = 0.25  # seconds, and twice that before each further attempt
_MOST_REDIRECTS = 5
_CHUNK = 32 << 10
_LARGEST_JSON = 16 << 20
_PUBLIC_HEADERS = ("Accept", "Content-Type", "Range")
_TIMEOUT = urllib3.Timeout(connect=10, read=20)
# urllib3 only repeats a request that got no reply, as on a connection that the server had closed.
_RETRY = urllib3.Retry(
    ATTEMPTS - 1, connect=0, other=0, allowed_methods=None, respect_retry_after_header=False
)


class _Unauthorized(Unserved):
    """The server wants other credentials."""


class Client:
    """One LFS server. Its methods raise Unserved for whatever it does not give."""

    def __init__(self, repository: Repository, network: Network, url: str, http: "Http") -> None:
        self._repository = repository
        self._url = url
        self._http = http
        self._answers: dict[str | None, Any] = {}  # by the object's hash

        self._credentials: dict[str, str] = {}  # as headers
        if origin_of(url) in network.token_origins:
            self._credentials = _basic(TOKEN_USER, str(network.token))
        elif header := http_setting(repository, "http.extraheader", url):
            name, _, value = header.partition(":")
            self._credentials = {name.strip().title(): value.strip()}

    def ask_for(self, pointers: Iterable[Pointer]) -> None:
        """Learn where to download a batch of objects."""
        objects = [{"oid": each.sha256, "size": each.size} for each in dict.fromkeys(pointers)]
        body = json.dumps({"operation": "download", "transfers": ["basic"], "objects": objects})
        post = partial(self._http.request, self._url + "/objects/batch", body=body.encode())
        headers = {"Accept": _MEDIA_TYPE, "Content-Type": _MEDIA_TYPE}
        try:
            response = post(headers | self._credentials)
        except _Unauthorized:
            stored = self._stored_credentials()
            if not stored or stored == self._credentials:
                raise
            self._credentials = stored
            response = post(headers | stored)

        reply = self._http.read_json(response)
        try:
            self._answers |= {answer["oid"]: answer for answer in reply["objects"]}
        except _WRONG_SHAPE:
            raise Unserved("the LFS server's answer is malformed or broke off") from None

    def open(self, pointer: Pointer, path: str) -> Blob:
        """An object that has been asked for. Nothing is downloaded until it is read."""
        assert pointer.size is not None
        answer = self._answers.get(pointer.sha256, {})
        try:
            download = answer["actions"]["download"]
            url = str(download["href"])
            given_headers = download.get("header") or {}
            headers = {name.title(): str(value) for name, value in given_headers.items()}
        except _WRONG_SHAPE:
            refusal = _with_message("the LFS server refuses the object", answer.get("error"))
            raise Unserved(refusal) from None

        if not answer.get("authenticated") and origin_of(url) == origin_of(self._url):
            headers = self._credentials | headers
        get = partial(self._http.get_range, url, headers)
        return RangedBlob(get, pointer.size, pointer.sha256, path)

    def _stored_credentials(self) -> dict[str, str]:
        """What the URL or git's credential helper has for the server, without prompting."""
        question = f"url={self._url}\n\n".encode()
        done = self._repository.attempt(
            "credential", "fill", stdin=question, environment=_NO_PROMPTS, timeout=30
        )
        answer = dict(re.findall(r"^(\w+)=(.*)$", decode(done.stdout), re.MULTILINE))
        if "password" not in answer:
            return {}
        return _basic(answer.get("username", ""), answer["password"])


def http_setting(repository: Repository, key: str, url: str) -> str | None:
    """The value of `http.URL.*` that git-lfs would use for a server.

    For `https://host/org/repo.git/info/lfs` it also takes a setting for `https://host/org/repo`,
    which git does not. Azure Pipelines writes its credentials that way.
    """
    value_for = partial(repository.ask, "config", "--get-urlmatch", key)
    value = value_for(url)
    if not url.endswith(DEFAULT_ENDING):
        return value
    without_git = url.removesuffix(DEFAULT_ENDING)
    # Git does not say which key matched. A value that the parent lacks is this repository's own.
    parent = without_git.rpartition("/")[0]
    if value and value != value_for(parent):
        return value
    return value_for(without_git + "/info/lfs")


def _basic(user: str, password: str) -> dict[str, str]:
    login = base64.b64encode(encode(f"{user}:{password}")).decode()
    return {"Authorization": f"Basic {login}"}


class Http:
    """The connections of one run, for several threads. A request that fails raises Unserved."""

    def __init__(self, deadline: Deadline, on_bytes: Callable[[int], object]) -> None:
        self._deadline = deadline
        self._on_bytes = on_bytes
        self._threads = ThreadPoolExecutor(2 * AT_ONCE)
        self._pool = cache(_new_pool)  # by origin

    @contextmanager
    def get_range(self, url: str, headers: dict[str, str], byte_range: str) -> Iterator[Reply]:
        response = self.request(url, {**headers, "Range": byte_range})
        try:
            yield Reply(response.status, response.headers, self._chunks(response))
        finally:
            self._threads.submit(response.close)

    def _chunks(self, response: BaseHTTPResponse) -> Iterator[bytes]:
        with suppress(*_NETWORK_ERRORS):  # if the reply breaks off, `ranges` asks again
            while chunk := self._in_time(partial(response.read, _CHUNK)):
                self._deadline.earn(len(chunk))
                self._on_bytes(len(chunk))
                yield chunk
            self._deadline.earn(DOWNLOAD_BONUS)

    def read_json(self, response: BaseHTTPResponse) -> Any:
        """Read and close a reply. None if it is no JSON, or breaks off."""
        try:
            return json.loads(self._in_time(partial(response.read, _LARGEST_JSON)))
        except (*_NETWORK_ERRORS, ValueError, RecursionError):
            return None
        finally:
            self._threads.submit(response.close)

    def request(
        self, url: str, headers: dict[str, str], body: bytes | None = None
    ) -> BaseHTTPResponse:
        """GET, or with a body POST, following redirects. The reply's body is still to be read."""
        schemes: tuple[str, ...] = ("http://", "https://")
        try:
            for _ in range(_MOST_REDIRECTS + 1):
                origin = origin_of(url)
                if not origin.startswith(schemes):
                    raise Unserved("the LFS server points to an address that is not safe to follow")
                response = self._send(url, headers, body)
                location = response.get_redirect_location()
                if not location:
                    return response
                self.read_json(response)  # reading a reply to its end frees the connection

                url = urljoin(url, location)
                if origin_of(url) != origin:
                    headers = {name: headers[name] for name in _PUBLIC_HEADERS if name in headers}
                if origin.startswith("https://"):
                    schemes = ("https://",)
        except ValueError:  # its text would repeat a header, which may be a credential
            raise Unserved("the LFS server's address or headers are malformed") from None
        except _NETWORK_ERRORS as error:
            kind = type(getattr(error, "reason", error)).__name__
            self._deadline.last_error = f"the LFS server cannot be reached ({kind})"
            raise Unserved(self._deadline.last_error) from None
        raise Unserved("the LFS server redirects too often")

    def _send(self, url: str, headers: dict[str, str], body: bytes | None) -> BaseHTTPResponse:
        """Content or a redirect. A busy server is asked again, after the pause that it wants."""
        send = partial(
            self._pool(origin_of(url)).request,
            "POST" if body else "GET",
            url,
            body=body,
            headers={"User-Agent": f"git-lfs (picklegate {__version__})", **headers},
            retries=_RETRY,
            redirect=False,
            preload_content=False,
            decode_content=False,
        )
        for attempt in range(ATTEMPTS):
            response = self._in_time(send)
            has_content = response.status in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT)
            if has_content or response.get_redirect_location():
                return response

            error = f"the LFS server answered {response.status}"
            if response.status == HTTPStatus.TOO_MANY_REQUESTS:
                error += ", a rate limit"
            error = _with_message(error, self.read_json(response))
            if response.status == HTTPStatus.UNAUTHORIZED:
                raise _Unauthorized(error)
            if response.status not in _WORTH_RETRYING:
                break

            self._deadline.last_error = error
            pause = _FIRST_PAUSE * 2**attempt
            with suppress(urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
                pause = _RETRY.get_retry_after(response) or pause
            if pause > max(self._deadline.seconds_left, 1):
                self._deadline.expire(f"{error}; try again in {pause:,.0f} seconds")
                raise Unserved(self._deadline.failure)
            if attempt + 1 < ATTEMPTS:
                self._in_time(partial(time.sleep, pause))
        raise Unserved(error)

    def _in_time(self, call: Callable[[], Result]) -> Result:
        """Make a call that waits for a server, or raise Unserved when the deadline expires.

        A socket can drip for ever, so the call is made in a thread that can be left behind. A
        reply is closed in such a thread too, since closing waits for a read that was left.
        """
        if not self._deadline.failure:
            future = self._threads.submit(call)
            if self._deadline.wait(lambda seconds: wait([future], seconds).done):
                return future.result()
        raise Unserved(self._deadline.failure)


def _with_message(sentence: str, error: object) -> str:
    """Add the server's own words, which the LFS API gives as `{"message": ...}`."""
    if isinstance(error, dict) and "message" in error:
        return f"{sentence}: {error['message']}"
    return sentence


def _new_pool(origin: str) -> urllib3.PoolManager:
    """Connections to an origin, through the proxy that the environment names for it."""
    scheme, _, host = origin.partition("://")
    proxy = urllib.request.getproxies().get(scheme)
    if not proxy or urllib.request.proxy_bypass(host):
        return urllib3.PoolManager(maxsize=AT_ONCE, timeout=_TIMEOUT)

    address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
    return urllib3.ProxyManager(address.url, proxy_headers=login, maxsize=AT_ONCE, timeout=_TIMEOUT)
