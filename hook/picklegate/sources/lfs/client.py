"""The batch API, with git-lfs itself as the fallback where only it can get in."""

import json
import tempfile
import threading
from collections.abc import Callable, Sequence
from http.client import HTTPResponse
from typing import Any

from picklegate.core.blobs import Blob
from picklegate.core.errors import ContentMissing, FetchFailed
from picklegate.sources.git.repository import Repository
from picklegate.sources.lfs import web
from picklegate.sources.lfs.endpoint import find_endpoint, origin_of, stored_credentials
from picklegate.sources.lfs.remote import RemoteBlob
from picklegate.sources.pointers import Pointer, open_local

BATCH_SIZE = 100

_MEDIA_TYPE = "application/vnd.git-lfs+json"
_TURNED_AWAY = (401, 403, 404)


class Client:
    def __init__(
        self,
        repository: Repository,
        base: str | None,
        token: str | None,
        on_bytes: Callable[[int], object],
    ) -> None:
        self._repository, self._on_bytes = repository, on_bytes
        self._endpoint = find_endpoint(repository, base, token)
        self._headers = self._endpoint.headers
        self._answers: dict[str | None, Any] = {}
        self._failure: FetchFailed | None = None
        self._git_lfs = threading.Lock()
        self._cancelled = False

    def locate(self, pointers: Sequence[Pointer]) -> None:
        """Ask where some objects are. After one failure the server is not asked again."""
        try:
            if self._failure is None:
                self._ask(pointers)
        except FetchFailed as failure:
            self._failure = failure

    def open(self, pointer: Pointer, path: str) -> Blob:
        assert pointer.sha256 is not None and pointer.size is not None
        if self._failure and pointer.sha256 not in self._answers:
            return self._through_git_lfs(pointer, path, self._failure)

        def get(headers: dict[str, str]) -> HTTPResponse:
            try:
                return self._get(pointer, headers)
            except web.Status as status:
                if status.code not in _TURNED_AWAY:
                    raise
            self._ask([pointer])  # the address may have expired
            return self._get(pointer, headers)

        return RemoteBlob(pointer.sha256, pointer.size, get, self._received)

    def cancel(self) -> None:
        """Make downloads in other threads stop, as after Ctrl-C."""
        self._cancelled = True

    def _received(self, count: int) -> None:
        if self._cancelled:
            raise FetchFailed("the download was interrupted")
        self._on_bytes(count)

    def _ask(self, pointers: Sequence[Pointer]) -> None:
        url = self._endpoint.url
        if url is None:
            raise FetchFailed(
                "no LFS server can be reached over HTTP; check the remote or `lfs.url`"
            )
        objects = [{"oid": each.sha256, "size": each.size} for each in dict.fromkeys(pointers)]
        body = json.dumps({"operation": "download", "transfers": ["basic"], "objects": objects})
        headers = {"Accept": _MEDIA_TYPE, "Content-Type": _MEDIA_TYPE, **self._headers}
        try:
            with web.request(url + "/objects/batch", headers, body.encode()) as response:
                answers = json.loads(response.read(1 << 24))["objects"]
            self._answers.update({answer["oid"]: answer for answer in answers})
        except web.Status as status:
            if status.code == 413 and len(pointers) > 1:
                self._ask(pointers[::2])
                self._ask(pointers[1::2])
                return
            stored = stored_credentials(self._repository, url) if status.code == 401 else None
            if not stored or stored == self._headers:
                raise
            self._headers = stored
            self._ask(pointers)
        except (*web.NETWORK_ERRORS, ValueError, LookupError, TypeError, RecursionError):
            raise FetchFailed("the LFS server's answer is malformed or broke off") from None

    def _get(self, pointer: Pointer, headers: dict[str, str]) -> HTTPResponse:
        answer = self._answers.get(pointer.sha256, {})
        try:
            action = answer["actions"]["download"]
            url = str(action["href"])
            given = {
                name.title(): str(value) for name, value in (action.get("header") or {}).items()
            }
        except (LookupError, TypeError, AttributeError):
            raise FetchFailed("the LFS server does not have the object; was it pushed?") from None
        if not answer.get("authenticated") and origin_of(url) == origin_of(
            self._endpoint.url or ""
        ):
            given = self._headers | given
        return web.request(url, given | headers)

    def _through_git_lfs(self, pointer: Pointer, path: str, failure: FetchFailed) -> Blob:
        endpoint = self._endpoint
        turned_away = isinstance(failure, web.Status) and failure.code in _TURNED_AWAY
        if not endpoint.for_git_lfs or not (turned_away or endpoint.is_ssh or not endpoint.url):
            raise failure
        text = (
            "version https://git-lfs.github.com/spec/v1\n"
            f"oid sha256:{pointer.sha256}\nsize {pointer.size}\n"
        )
        # `smudge` would install hooks, and `.lfsconfig` could make it skip or go elsewhere.
        with self._git_lfs, tempfile.TemporaryDirectory() as no_hooks:
            settings = (
                f"lfs.url={endpoint.for_git_lfs}",
                f"core.hooksPath={no_hooks}",
                "lfs.fetchinclude=",
                "lfs.fetchexclude=",
                "lfs.transfer.maxretries=2",
            )
            self._repository.attempt(
                *(word for setting in settings for word in ("-c", setting)),
                *("lfs", "smudge", "--", path),
                stdin=text.encode(),
                environment={"GIT_LFS_SKIP_SMUDGE": "0"},
                timeout=3600,
                discard_output=True,
            )
        try:
            blob = open_local(pointer, path, self._repository)
        except ContentMissing:
            raise FetchFailed(f"{failure}, and git-lfs could not fetch it either") from None
        if blob.sha256() != pointer.sha256:
            blob.close()
            raise FetchFailed("git-lfs fetched content that does not match its hash")
        return blob
