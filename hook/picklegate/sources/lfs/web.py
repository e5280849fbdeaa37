"""HTTP with reused connections, bounded retries, and credentials that stay on their own host."""

import urllib.request
from collections.abc import Callable
from urllib.parse import unquote, urljoin

import urllib3
from urllib3 import BaseHTTPResponse

from picklegate import __version__
from picklegate.sources.git.deadline import STALLED, StallDeadline
from picklegate.sources.git.network import origin_of

AT_ONCE = 4
ATTEMPTS = 3
NETWORK_ERRORS = (OSError, urllib3.exceptions.HTTPError)

_REDIRECTS = 5
_PUBLIC_HEADERS = ("Accept", "Content-Type", "Range")
_TIMEOUT = urllib3.Timeout(connect=10, read=20)
_RETRY = urllib3.Retry(
    ATTEMPTS - 1,
    connect=0,
    other=0,
    allowed_methods=None,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    backoff_factor=0.5,
    raise_on_status=False,
)


class Unserved(Exception):
    """Plain HTTP did not get the bytes. It is no `FetchFailed`, since git-lfs still may."""


class Session:
    def __init__(self, patience: StallDeadline, on_bytes: Callable[[int], object]) -> None:
        self._patience, self._on_bytes = patience, on_bytes
        self._pools: dict[str, urllib3.PoolManager] = {}
        self._unreachable: dict[str, str] = {}  # so that no host costs a time-out per file

    def request(
        self, url: str, headers: dict[str, str], body: bytes | None = None
    ) -> BaseHTTPResponse:
        schemes: tuple[str, ...] = ("http://", "https://")
        for _ in range(_REDIRECTS + 1):
            if not url.startswith(schemes):
                raise Unserved("the LFS server points to an address that is not safe to follow")
            if origin_of(url) in self._unreachable:
                raise Unserved(self._unreachable[origin_of(url)])
            try:
                response = self._send(url, headers, body)
                if not (location := response.get_redirect_location()):
                    return response
                self.read(response, 1 << 16)  # to its end, which frees the connection
                response.close()
                target = urljoin(url, location)
            except ValueError:  # its text would repeat a header
                raise Unserved("the LFS server's address or headers are malformed") from None
            except NETWORK_ERRORS as error:
                kind = type(getattr(error, "reason", error)).__name__
                self._unreachable[origin_of(url)] = f"the LFS server cannot be reached ({kind})"
                raise Unserved(self._unreachable[origin_of(url)]) from None
            if origin_of(target) != origin_of(url):
                headers = {name: headers[name] for name in _PUBLIC_HEADERS if name in headers}
            if url.startswith("https:"):
                schemes = ("https://",)
            url = target
        raise Unserved("the LFS server redirects too often")

    def read(self, response: BaseHTTPResponse, count: int) -> bytes:
        self._stop_if_over()
        with self._patience.waiting():
            data = response.read(count)
        self._stop_if_over()
        self._patience.earn(len(data), answers=response.closed)
        self._on_bytes(len(data))
        return data

    def close(self) -> None:
        for pool in list(self._pools.values()):
            pool.clear()

    def _send(self, url: str, headers: dict[str, str], body: bytes | None) -> BaseHTTPResponse:
        self._stop_if_over()
        origin = origin_of(url)
        pool = self._pools.get(origin) or self._pools.setdefault(origin, _pool_for(origin))
        with self._patience.waiting():
            return pool.request(
                "POST" if body else "GET",
                url,
                body=body,
                headers={"User-Agent": f"git-lfs (picklegate {__version__})", **headers},
                retries=_RETRY,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )

    def _stop_if_over(self) -> None:
        if self._patience.is_over:
            raise Unserved(STALLED)


def _pool_for(origin: str) -> urllib3.PoolManager:
    scheme, _, host = origin.partition("://")
    proxy = urllib.request.getproxies().get(scheme)
    if not proxy or urllib.request.proxy_bypass(host):
        return urllib3.PoolManager(maxsize=AT_ONCE, timeout=_TIMEOUT)
    address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
    return urllib3.ProxyManager(address.url, proxy_headers=login, maxsize=AT_ONCE, timeout=_TIMEOUT)
