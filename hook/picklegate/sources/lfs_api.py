"""The Git LFS batch API over plain HTTP, as far as it takes to read an object by ranges.

The client asks the server about a hundred objects at a time, and gets for each an address and the
headers to download it with.

Promise: credentials go only to the origin that they were given for. A download from another origin
does not get them, a redirect to one drops them, and none is followed from HTTPS to HTTP or to any
other scheme. Every wait counts against the run's deadline, which only an object's bytes put off.
"""

import base64
import json
import re
import threading
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache, partial
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import unquote, urljoin

import urllib3
from urllib3 import BaseHTTPResponse

from picklegate import __version__
from picklegate.core.blobs import Blob
from picklegate.sources.git import Repository, decode, encode
from picklegate.sources.network import TOKEN_USER, Network, StallDeadline, origin_of
from picklegate.sources.pointers import Pointer
from picklegate.sources.ranges import ATTEMPTS, RangedBlob, Reply, Unserved

Result = TypeVar("Result")

AT_ONCE = 4  # downloads
DEFAULT_ENDING = ".git/info/lfs"  # of a server's address, after the remote's

_BATCH_SIZE = 100
_MEDIA_TYPE = "application/vnd.git-lfs+json"
_WRONG_SHAPE = (LookupError, TypeError, AttributeError)  # what indexing unexpected JSON raises

_NO_PROMPTS = {"GIT_ASKPASS": "", "SSH_ASKPASS": "", "GCM_INTERACTIVE": "never"}
_SECONDS_FOR_HELPER = 30

_NETWORK_ERRORS = (OSError, urllib3.exceptions.HTTPError)
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
_FIRST_PAUSE = 0.25  # seconds, and twice that before each further attempt
_MOST_REDIRECTS = 5
_CHUNK = 32 << 10
_LARGEST_REPLY = 16 << 20  # of those that are no object
_PUBLIC_HEADERS = ("Accept", "Content-Type", "Range")
_TIMEOUT = urllib3.Timeout(connect=10, read=20)
# urllib3 only repeats a request that got no reply, as on a connection that the server had closed.
_RETRY = urllib3.Retry(
    ATTEMPTS - 1, connect=0, other=0, allowed_methods=None, respect_retry_after_header=False
)


class Client:
    """Opens the objects of the pointers that it is given, from several threads."""

    def __init__(
        self,
        repository: Repository,
        network: Network,
        session: "Session",
        url: str,
        pointers: Iterable[Pointer],
    ) -> None:
        self._repository = repository
        self._session = session
        self._url = url
        self._credentials = _first_headers(repository, network, url)
        self._unasked = list(dict.fromkeys(pointers))
        self._answers: dict[str | None, Any] = {}  # by the object's hash
        self._refusal: str | None = None  # after one, the server is not asked again
        self._lock = threading.Lock()

    def open(self, pointer: Pointer, path: str) -> Blob:
        """The object, of which nothing is downloaded yet. Raises Unserved if it is not on offer."""
        assert pointer.size is not None
        answer = self._answer_for(pointer)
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
        get = partial(self._session.get, url, headers)
        return RangedBlob(get, pointer.size, pointer.sha256, path)

    def _answer_for(self, pointer: Pointer) -> Any:
        """What the server says of one object, after asking for batches until it is among them."""
        with self._lock:
            while pointer.sha256 not in self._answers and self._unasked and not self._refusal:
                batch = self._unasked[:_BATCH_SIZE]
                del self._unasked[:_BATCH_SIZE]
                try:
                    self._answers |= self._ask(batch)
                except Unserved as refusal:
                    self._refusal = str(refusal)
        if pointer.sha256 not in self._answers and self._refusal:
            raise Unserved(self._refusal)
        return self._answers.get(pointer.sha256, {})

    def _ask(self, pointers: list[Pointer]) -> dict[str | None, Any]:
        response = self._post(pointers)
        if response.status == HTTPStatus.UNAUTHORIZED:
            error = self._session.read_error(response)
            stored = _stored_credentials(self._repository, self._url)
            if not stored or stored == self._credentials:
                raise Unserved(error)
            self._credentials = stored
            response = self._post(pointers)
        if response.status != HTTPStatus.OK:
            raise Unserved(self._session.read_error(response))

        reply = self._session.read_json(response)
        try:
            return {answer["oid"]: answer for answer in reply["objects"]}
        except _WRONG_SHAPE:
            raise Unserved("the LFS server's answer is malformed or broke off") from None

    def _post(self, pointers: list[Pointer]) -> BaseHTTPResponse:
        objects = [{"oid": each.sha256, "size": each.size} for each in pointers]
        body = json.dumps({"operation": "download", "transfers": ["basic"], "objects": objects})
        headers = {"Accept": _MEDIA_TYPE, "Content-Type": _MEDIA_TYPE, **self._credentials}
        return self._session.request(self._url + "/objects/batch", headers, body.encode())


def _first_headers(repository: Repository, network: Network, url: str) -> dict[str, str]:
    """The credentials to send before the server has asked for any."""
    token = network.token_for(url)
    if token:
        return _basic(TOKEN_USER, token)
    name, _, value = http_setting(repository, "http.extraheader", url).partition(":")
    if not name:
        return {}
    return {name.strip().title(): value.strip()}


def _stored_credentials(repository: Repository, url: str) -> dict[str, str]:
    """What the URL or git's credential helper has for a server, without prompting."""
    done = repository.attempt(
        "credential",
        "fill",
        stdin=f"url={url}\n\n".encode(),
        environment=_NO_PROMPTS,
        timeout=_SECONDS_FOR_HELPER,
    )
    answer = dict(re.findall(r"^(\w+)=(.*)$", decode(done.stdout), re.MULTILINE))
    if "password" not in answer:
        return {}
    return _basic(answer.get("username", ""), answer["password"])


def http_setting(repository: Repository, key: str, url: str) -> str:
    """The value of `http.URL.*` that git-lfs would use for a server.

    For `https://host/org/repo.git/info/lfs` it also takes a setting for `https://host/org/repo`,
    which git does not. Azure Pipelines writes its credentials that way.
    """

    def value_for(address: str) -> str:
        return repository.ask("config", "--get-urlmatch", key, address) or ""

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


class Session:
    """The HTTP connections of one run. Its methods may be called from several threads."""

    def __init__(self, deadline: StallDeadline, on_bytes: Callable[[int], object]) -> None:
        self._deadline = deadline
        self._on_bytes = on_bytes
        self._threads = ThreadPoolExecutor(2 * AT_ONCE)
        self._pool = cache(_new_pool)  # by origin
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

    @contextmanager
    def get(self, url: str, headers: dict[str, str], byte_range: str) -> Iterator[Reply]:
        """Download a range of an object."""
        response = self.request(url, {**headers, "Range": byte_range})
        if response.status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
            raise Unserved(self.read_error(response))
        try:
            yield Reply(response.status, response.headers, self._chunks(response))
        finally:
            self._close(response)

    def _chunks(self, response: BaseHTTPResponse) -> Iterator[bytes]:
        try:
            while chunk := self._in_time(partial(response.read, _CHUNK)):
                self._deadline.earn(len(chunk), download_count=int(response.closed))
                self._on_bytes(len(chunk))
                yield chunk
        except _NETWORK_ERRORS as error:
            raise ConnectionError from error

    def read_json(self, response: BaseHTTPResponse) -> Any:
        """Read and close a reply. None if it is no JSON, or breaks off."""
        try:
            return json.loads(self._in_time(partial(response.read, _LARGEST_REPLY)))
        except (*_NETWORK_ERRORS, ValueError, RecursionError):
            return None
        finally:
            self._close(response)

    def read_error(self, response: BaseHTTPResponse) -> str:
        """Read and close an error reply, and say what it means."""
        error = f"the LFS server answered {response.status}"
        if response.status == HTTPStatus.TOO_MANY_REQUESTS:
            error += ", a rate limit"
        return _with_message(error, self.read_json(response))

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
                raise Unserved(self._deadline.reason)
            if attempt + 1 < ATTEMPTS:
                self._in_time(partial(time.sleep, asked_pause or _FIRST_PAUSE * 2**attempt))
        raise Unserved(error)

    def _send(self, url: str, headers: dict[str, str], body: bytes | None) -> BaseHTTPResponse:
        origin = origin_of(url)
        if origin in self._unreachable:
            raise Unserved(self._unreachable[origin])
        try:
            send = partial(
                self._pool(origin).request,
                "POST" if body else "GET",
                url,
                body=body,
                headers={"User-Agent": f"git-lfs (picklegate {__version__})", **headers},
                retries=_RETRY,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
            return self._in_time(send)
        except ValueError:  # its text would repeat a header, which may be a credential
            raise Unserved("the LFS server's address or headers are malformed") from None
        except _NETWORK_ERRORS as error:
            kind = type(getattr(error, "reason", error)).__name__
            self._unreachable[origin] = f"the LFS server cannot be reached ({kind})"
            raise Unserved(self._unreachable[origin]) from None

    def _in_time(self, call: Callable[[], Result]) -> Result:
        """Make a call that waits for a server, or raise Unserved when the deadline expires.

        A socket can drip for ever, so the call is made in a thread that can be left behind.
        """
        if not self._deadline.has_expired:
            future = self._threads.submit(call)
            if self._deadline.wait(lambda seconds: wait([future], seconds).done):
                return future.result()
        raise Unserved(self._deadline.reason)

    def _close(self, response: BaseHTTPResponse) -> None:
        self._threads.submit(response.close)  # it waits for a read that was left behind


def _with_message(sentence: str, error: object) -> str:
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
