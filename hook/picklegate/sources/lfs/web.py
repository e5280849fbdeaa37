"""HTTP with time-outs, bounded retries, and credentials that stay on their own host.

No error repeats a URL or a server's words, since either can hold a token.
"""

import email.utils
import http.client
import time
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import urljoin

from picklegate import __version__
from picklegate.core.errors import FetchFailed
from picklegate.sources.lfs.endpoint import origin_of

TIMEOUT = 20
ATTEMPTS = 3
NETWORK_ERRORS = (OSError, http.client.HTTPException)

_LONGEST_WAIT = 60
_REDIRECTS = 5
_PUBLIC_HEADERS = ("Accept", "Content-Type", "Range")


class Status(FetchFailed):
    def __init__(self, code: int) -> None:
        super().__init__(f"the LFS server answered {code} {http.client.responses.get(code, '')}")
        self.code = code


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        return None


def request(
    url: str, headers: dict[str, str], body: bytes | None = None
) -> http.client.HTTPResponse:
    for attempt in range(ATTEMPTS):
        wait = 0.5 * 2**attempt
        failure: FetchFailed
        try:
            return _follow(url, headers, body)
        except urllib.error.HTTPError as error:
            error.close()
            failure = Status(error.code)
            wait = _retry_after(error.headers.get("Retry-After"), wait)
            if error.code not in (408, 429, 500, 502, 503, 504) or wait > _LONGEST_WAIT:
                break
        except (ValueError, http.client.InvalidURL):
            raise FetchFailed("the LFS server's address or headers are malformed") from None
        except NETWORK_ERRORS as error:
            cause = getattr(error, "reason", error)
            detail = getattr(cause, "strerror", None) or type(cause).__name__
            failure = FetchFailed(f"the LFS server cannot be reached ({detail})")
        if attempt < ATTEMPTS - 1:
            time.sleep(wait)
    raise failure


def _follow(url: str, headers: dict[str, str], body: bytes | None) -> http.client.HTTPResponse:
    opener = urllib.request.build_opener(_NoRedirects)
    schemes = ["http", "https"]
    for _ in range(_REDIRECTS + 1):
        if origin_of(url)[0] not in schemes:
            raise FetchFailed("the LFS server points to an address that is not safe to follow")
        sent = {"User-Agent": f"git-lfs (picklegate {__version__})", **headers}
        try:
            response: http.client.HTTPResponse = opener.open(
                urllib.request.Request(url, body, sent), timeout=TIMEOUT
            )
            return response
        except urllib.error.HTTPError as error:
            if error.code not in (301, 302, 303, 307, 308) or "Location" not in error.headers:
                raise
            error.close()
            target = urljoin(url, error.headers["Location"])
        if origin_of(target) != origin_of(url):
            headers = {name: headers[name] for name in _PUBLIC_HEADERS if name in headers}
        if url.startswith("https:"):
            schemes = ["https"]
        url = target
    raise FetchFailed("the LFS server redirects too often")


def _retry_after(header: str | None, default: float) -> float:
    if header and header.strip().isdecimal():
        return float(header)
    moment = email.utils.parsedate_tz(header)
    return max(email.utils.mktime_tz(moment) - time.time(), 0) if moment else default
