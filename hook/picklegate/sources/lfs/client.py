"""The Git LFS batch API, as far as it takes to read an object by ranges.

The client asks the server about a hundred objects at a time, and gets for each an address and the
headers to download it with. Promise: the repository's credentials go with a download only if that
address has the server's own origin.
"""

import json
import threading
from collections.abc import Iterable
from functools import partial
from http import HTTPStatus
from typing import Any

from urllib3 import BaseHTTPResponse

from picklegate.core.blobs import Blob
from picklegate.sources.git.network import Network
from picklegate.sources.git.repository import Repository
from picklegate.sources.git.urls import origin_of
from picklegate.sources.lfs import endpoint
from picklegate.sources.lfs.remote import RemoteBlob
from picklegate.sources.lfs.web import Session, Unserved, with_message
from picklegate.sources.pointers import Pointer

_BATCH_SIZE = 100
_MEDIA_TYPE = "application/vnd.git-lfs+json"
_WRONG_SHAPE = (LookupError, TypeError, AttributeError)  # what indexing unexpected JSON raises


class Client:
    """Opens the objects of the pointers that it is given, from several threads."""

    def __init__(
        self,
        repository: Repository,
        network: Network,
        session: Session,
        url: str,
        pointers: Iterable[Pointer],
    ) -> None:
        self._repository = repository
        self._session = session
        self._url = url
        self._credentials = endpoint.first_headers(repository, network, url)
        self._unasked = list(dict.fromkeys(pointers))
        self._answers: dict[str | None, Any] = {}  # by the object's hash
        self._refusal: str | None = None  # after one, the server is not asked again
        self._lock = threading.Lock()

    def open(self, pointer: Pointer) -> Blob:
        """The object, of which nothing is downloaded yet. Raises Unserved if it is not on offer."""
        assert pointer.sha256 is not None and pointer.size is not None
        answer = self._answer_for(pointer)
        try:
            download = answer["actions"]["download"]
            url = str(download["href"])
            given_headers = download.get("header") or {}
            headers = {name.title(): str(value) for name, value in given_headers.items()}
        except _WRONG_SHAPE:
            refusal = with_message("the LFS server refuses the object", answer.get("error"))
            raise Unserved(refusal) from None

        if not answer.get("authenticated") and origin_of(url) == origin_of(self._url):
            headers = self._credentials | headers
        get = partial(self._get, url, headers)
        return RemoteBlob(pointer.sha256, pointer.size, get, self._session)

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
            stored = endpoint.stored_credentials(self._repository, self._url)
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

    def _get(self, url: str, headers: dict[str, str], byte_range: str) -> BaseHTTPResponse:
        response = self._session.request(url, {**headers, "Range": byte_range})
        if response.status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
            raise Unserved(self._session.read_error(response))
        return response
