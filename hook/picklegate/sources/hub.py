"""A repository on the Hugging Face Hub at one commit, read by ranges. Nothing is stored.

huggingface_hub finds the endpoint and the token, lists the files, follows redirects and retries.
Its file system is not used, since that reads 5 MB at a time and takes any answer for the range
that it asked for. `ranges` does that part.

Promise: what stands in the way of the whole repository ends the run with a UserError, without a
long wait. What stands in the way of one file raises FetchFailed when that file is read.
"""

import posixpath
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from http import HTTPStatus
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import constants, errors, utils
from huggingface_hub.utils import httpx

from picklegate.core.blobs import Blob, Window
from picklegate.core.errors import ContentMissing, FetchFailed, UserError
from picklegate.results import Access
from picklegate.sources.pointers import is_plainly_other
from picklegate.sources.ranges import ALWAYS_WHOLE, RangedBlob, Reply, Unserved
from picklegate.sources.view import View

Item = TypeVar("Item")
Result = TypeVar("Result")

_AT_ONCE = 16
_SECONDS_OF_SILENCE = 10
_FEWEST_BYTES_A_SECOND = 1000
_RETRIES = 2
_FILES_KEPT = 1024  # Advice and `inspect` read a file again, which should cost no request.
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class HubView(View):
    """The files at `hf://ORG/NAME[@REVISION][/PATH]`. Paths count from the repository's root."""

    is_remote = True

    def __init__(self, address: str, *, takes_any_suffix: bool) -> None:
        _configure_client()
        self._address = address
        self._takes_any_suffix = takes_any_suffix
        self._on_bytes: Callable[[int], object] = lambda count: None
        self._kept = lru_cache(_FILES_KEPT)(self._by_ranges)
        with self._explaining():
            self.uri = huggingface_hub.parse_hf_uri(address.rstrip("/"))
            if self.uri.is_bucket:
                raise UserError(f"{address}: a bucket has no commits to check; name a repository")
            self._api = huggingface_hub.HfApi(library_name="picklegate")
            self._repository: dict[str, Any] = {"repo_id": self.uri.id, "repo_type": self.uri.type}
            self.sha = str(self._api.repo_info(**self._repository, revision=self.uri.revision).sha)
            self._files = self._list(self.uri.path_in_repo)

        named = self.uri.path_in_repo
        self.named_paths = sorted(
            path for path in self._files if named in ("", path) or path.startswith(named + "/")
        )
        if named and not self.named_paths:
            raise UserError(f"{address}: the repository has no such file or folder; check the path")
        # Reports put this before a path.
        self.prefix = address.rstrip("/").removesuffix(named).rstrip("/") + "/"

    def _list(self, named: str) -> dict[str, huggingface_hub.RepoFile]:
        """The files at or below a path. Those beside it come too, since advice looks at them."""
        listing = partial(self._api.list_repo_tree, **self._repository, revision=self.sha)
        entries = list(listing(path_in_repo=posixpath.dirname(named), recursive=not named))
        folders = [each.path for each in entries if isinstance(each, huggingface_hub.RepoFolder)]
        if named in folders:
            entries += listing(path_in_repo=named, recursive=True)
        return {each.path: each for each in entries if isinstance(each, huggingface_hub.RepoFile)}

    def find(self, paths: Sequence[str]) -> list[str]:
        return [path for path in paths if path in self._files]

    def tracked(self) -> list[str]:
        return list(self._files)

    def open(self, path: str) -> Blob:
        file = self._files[path]
        if file.size > ALWAYS_WHOLE and is_plainly_other(path) and not self._takes_any_suffix:
            raise ContentMissing("it is large, and its suffix is no checkpoint's")
        if posixpath.normpath("/" + path) != "/" + path:
            raise FetchFailed("its name would lead to another file's address")
        return _File(self._kept(path), file.lfs.sha256 if file.lfs else None)

    def _by_ranges(self, path: str) -> Blob:
        file = self._files[path]
        # Only all of a file can be held against its hash.
        sha256 = file.lfs.sha256 if file.lfs and file.size <= ALWAYS_WHOLE else None
        return RangedBlob(partial(self._get, path), file.size, sha256, path)

    def read_each(
        self, read: Callable[[Item], Result], items: Sequence[Item], access: Access
    ) -> list[Result]:
        threads = ThreadPoolExecutor(_AT_ONCE)
        try:
            with access.progress(f"reading {len(items)} files on the Hub") as self._on_bytes:
                return list(threads.map(read, items))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    @contextmanager
    def _get(self, path: str, span: str) -> Iterator[Reply]:
        url = huggingface_hub.hf_hub_url(**self._repository, filename=path, revision=self.sha)
        headers = utils.build_hf_headers(library_name="picklegate")
        headers |= {"Range": span, "Accept-Encoding": "identity"}
        with (
            self._explaining(is_one_file=True),
            utils.http_stream_backoff("GET", url, headers=headers, max_retries=_RETRIES) as answer,
        ):
            huggingface_hub.hf_raise_for_status(answer)
            yield Reply(answer.status_code, answer.headers, self._chunks(answer))

    def _chunks(self, answer: httpx.Response) -> Iterator[bytes]:
        started = time.monotonic()
        # If the answer breaks off, `ranges` asks again.
        with suppress(httpx.NetworkError, httpx.RemoteProtocolError):
            for chunk in answer.iter_bytes():
                seconds_earned = answer.num_bytes_downloaded / _FEWEST_BYTES_A_SECOND
                if time.monotonic() - started > _SECONDS_OF_SILENCE + seconds_earned:
                    raise _Silence("it only trickles")
                self._on_bytes(len(chunk))
                yield chunk

    @contextmanager
    def _explaining(self, *, is_one_file: bool = False) -> Iterator[None]:
        """Turn what the client raises into the cause and the next step."""
        try:
            yield
        except errors.HfHubHTTPError as error:
            cause = _refusal(error)
            if cause is None and is_one_file:
                raise FetchFailed(_answer(error)) from None
            raise UserError(f"{self._address}: {cause or _answer(error)}") from None
        except errors.OfflineModeIsEnabled:
            raise UserError(f"{self._address}: HF_HUB_OFFLINE is set; unset it") from None
        except errors.HfUriError:
            raise UserError(f"{self._address}: write hf://ORG/NAME[@REVISION][/PATH]") from None
        except (httpx.HTTPError, _Silence, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{self._address}: no usable answer from {constants.ENDPOINT} ({error});"
                " check the connection and HF_ENDPOINT, and try again"
            ) from None


def _refusal(error: errors.HfHubHTTPError) -> str | None:
    """The cause and the next step, if the Hub would refuse the other files too."""
    if isinstance(error, errors.GatedRepoError):
        return f"the repository is gated; ask for access on its page, and {_LOG_IN}"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repository has no such branch, tag or commit; check the revision"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"there is no such repository, or it is private; check its name, or {_LOG_IN}"
    if error.response.status_code == HTTPStatus.UNAUTHORIZED:
        return f"the Hub refuses access; check the name, or {_LOG_IN}"
    if error.response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
        return f"the Hub's rate limit is reached; try again in a few minutes, or {_LOG_IN}"
    return None


def _answer(error: errors.HfHubHTTPError) -> str:
    if isinstance(error, errors.EntryNotFoundError):
        return "the repository has no such file or folder; check the path"
    message = (error.server_message or error.response.reason_phrase)[:200]
    return (
        f"the Hub answered {error.response.status_code} ({message}); check the name, or try later"
    )


class _File(Window):
    """One reading of a file that stays open for the next."""

    def __init__(self, kept: Blob, sha256: str | None) -> None:
        super().__init__(kept, 0)
        self._sha256 = sha256

    def read_at(self, offset: int, count: int) -> bytes:
        try:
            return super().read_at(offset, count)
        except Unserved as error:
            raise FetchFailed(str(error)) from None

    def sha256(self) -> str:
        return self._sha256 or super().sha256()


class _Silence(Exception):
    """A timeout, in a form that huggingface_hub does not retry."""


class _ImpatientClient(httpx.Client):
    """By itself, huggingface_hub waits for ever on silence, and for minutes at a rate limit."""

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        request.extensions["timeout"] = httpx.Timeout(_SECONDS_OF_SILENCE).as_dict()
        try:
            response = super().send(request, **options)
        except httpx.TimeoutException:
            raise _Silence(f"nothing came for {_SECONDS_OF_SILENCE} seconds") from None
        is_limited = response.status_code == HTTPStatus.TOO_MANY_REQUESTS
        if is_limited or "Retry-After" in response.headers:
            huggingface_hub.hf_raise_for_status(response)
        return response


def _configure_client() -> None:
    constants.HF_HUB_DISABLE_TELEMETRY = True
    huggingface_hub.logging.set_verbosity_error()  # It would print the server's words as they are.
    hooks = huggingface_hub.get_session().event_hooks
    huggingface_hub.set_client_factory(
        partial(_ImpatientClient, event_hooks=hooks, follow_redirects=True)
    )
