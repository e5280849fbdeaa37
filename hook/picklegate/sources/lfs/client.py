"""The batch API, as far as it takes to read an object by ranges."""

import json
import threading
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from typing import Any

from urllib3 import BaseHTTPResponse

from picklegate.core.blobs import CHUNK, Blob
from picklegate.sources.git.network import Network, origin_of
from picklegate.sources.git.repository import Repository
from picklegate.sources.lfs import endpoint
from picklegate.sources.lfs.remote import RemoteBlob
from picklegate.sources.lfs.web import NETWORK_ERRORS, Session, Unserved
from picklegate.sources.pointers import Pointer

_BATCH_SIZE = 100
_MEDIA_TYPE = "application/vnd.git-lfs+json"
_MALFORMED = (*NETWORK_ERRORS, ValueError, LookupError, TypeError, AttributeError, RecursionError)


class Client:
    def __init__(
        self,
        repository: Repository,
        network: Network,
        session: Session,
        url: str,
        pointers: Iterable[Pointer],
    ) -> None:
        self._repository, self._session, self._url = repository, session, url
        self._headers = endpoint.first_headers(repository, network, url)
        self._unasked = list(dict.fromkeys(pointers))
        self._answers: dict[str | None, Any] = {}
        self._refusal: str | None = None  # after one, the server is not asked again
        self._lock = threading.Lock()

    def open(self, pointer: Pointer) -> Blob:
        assert pointer.sha256 is not None and pointer.size is not None
        with self._lock:
            while pointer.sha256 not in self._answers and self._unasked and not self._refusal:
                try:
                    self._ask(self._unasked[:_BATCH_SIZE])
                except Unserved as refusal:
                    self._refusal = str(refusal)
                del self._unasked[:_BATCH_SIZE]
        answer = self._answers.get(pointer.sha256, {})
        try:
            action = answer["actions"]["download"]
            url, given = str(action["href"]), action.get("header") or {}
            headers = {name.title(): str(value) for name, value in given.items()}
        except _MALFORMED:
            cause = f"the LFS server refuses the object{_words_in(answer.get('error'))}"
            raise Unserved(cause if answer else self._refusal or cause) from None
        if not answer.get("authenticated") and origin_of(url) == origin_of(self._url):
            headers = self._headers | headers
        get = partial(self._get, url, headers)
        return RemoteBlob(pointer.sha256, pointer.size, get, self._session)

    def _ask(self, pointers: list[Pointer]) -> None:
        objects = [{"oid": each.sha256, "size": each.size} for each in pointers]
        body = json.dumps({"operation": "download", "transfers": ["basic"], "objects": objects})
        headers = {"Accept": _MEDIA_TYPE, "Content-Type": _MEDIA_TYPE, **self._headers}
        response = self._session.request(self._url + "/objects/batch", headers, body.encode())
        reply = self._json_in(response)
        if response.status == 401:
            stored = endpoint.stored_credentials(self._repository, self._url)
            if stored and stored != self._headers:
                self._headers = stored
                return self._ask(pointers)
        if response.status != 200:
            raise Unserved(f"the LFS server answered {response.status}{_words_in(reply)}")
        try:
            return self._answers.update({answer["oid"]: answer for answer in reply["objects"]})
        except _MALFORMED:
            raise Unserved("the LFS server's answer is malformed or broke off") from None

    def _get(self, url: str, headers: dict[str, str], span: dict[str, str]) -> BaseHTTPResponse:
        response = self._session.request(url, headers | span)
        if response.status not in (200, 206):
            words = _words_in(self._json_in(response))
            raise Unserved(f"the LFS server answered {response.status}{words}")
        return response

    def _json_in(self, response: BaseHTTPResponse) -> Any:
        try:
            with closing(response):
                return json.loads(self._session.read(response, 16 * CHUNK))
        except _MALFORMED:
            return None


def _words_in(error: object) -> str:
    return f": {error['message']}" if isinstance(error, dict) and "message" in error else ""
