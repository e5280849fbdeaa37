"""Files as a checkout would rewrite them.

`.gitattributes` can re-encode a blob, or shift its bytes by expanding `$Id$` or line ends, so that
what a loader opens is not what git records.

Promise: git itself does the rewriting, in a temporary folder, by the attributes of the index or
commit under review. The user's index and work tree are not touched, and no filter is run.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.errors import ContentMissing, NotAFile, Unreadable
from picklegate.sources.disk import open_regular
from picklegate.sources.git.process import config_options
from picklegate.sources.git.repository import SYMLINK, Listing, Repository
from picklegate.sources.view import View

_OFF = ("unspecified", "unset")
_HEAD_SIZE = 1024


class _Attributes(NamedTuple):
    """Each is `set`, `unset`, `unspecified` or a value, as `git check-attr` prints it."""

    encoding: str
    ident: str
    eol: str
    text: str


_ATTRIBUTE_NAMES = ("working-tree-encoding", "ident", "eol", "text")


@contextmanager
def rewritten(
    repository: Repository, recorded: View, listing: Listing, paths: Sequence[str]
) -> Iterator[tuple[View, list[str]]]:
    """A view of those paths that git may rewrite, and a list of them.

    `recorded` is the index or a commit, and `listing` is that view's.
    """
    with tempfile.TemporaryDirectory() as scratch:
        checkout = _Checkout(repository, recorded, listing, scratch)
        chosen = checkout.paths_to_rewrite(paths)
        if chosen:
            checkout.write(chosen)
        yield checkout, chosen


class _Checkout(View):
    """A work tree in `scratch`. It starts empty, so git takes the attributes from the index."""

    def __init__(
        self, repository: Repository, recorded: View, listing: Listing, scratch: str
    ) -> None:
        self._repository = repository
        self._recorded = recorded
        self._listing = listing
        self._index_file = os.path.join(scratch, "index")
        self._folder = os.path.join(scratch, "files")
        os.mkdir(self._folder)
        self._environment = {"GIT_DIR": repository.git_dir, "GIT_WORK_TREE": self._folder}
        self._options = [
            "-C",
            self._folder,
            *config_options("core.splitIndex=false"),
            *_without_filters(repository),
        ]

    def open(self, path: str) -> Blob:
        return open_regular(os.path.join(self._folder, path))

    def recorded_sha256(self, path: str) -> str | None:
        return self._recorded.sha256(path)

    def paths_to_rewrite(self, paths: Sequence[str]) -> list[str]:
        # Most runs find none, and for staged files the user's own index can tell that.
        if self._recorded.commit:
            self._use_own_index()
        output = self._git(
            "check-attr", "--cached", "--stdin", "-z", *_ATTRIBUTE_NAMES, lines=paths
        )
        # The output is path, attribute and value, over and over, in the order asked for.
        values = output.split("\0")[2::3]
        count = len(_ATTRIBUTE_NAMES)
        rows = [
            _Attributes(*values[start : start + count]) for start in range(0, len(values), count)
        ]
        return [path for path, row in zip(paths, rows, strict=True) if self._may_change(path, row)]

    def write(self, paths: Sequence[str]) -> None:
        if not self._recorded.commit:
            self._use_own_index()
        self._git("checkout-index", "--stdin", "-z", lines=paths)

    def _may_change(self, path: str, attributes: _Attributes) -> bool:
        is_converted = attributes.encoding not in _OFF or attributes.ident == "set"
        gets_crlf = attributes.eol == "crlf" and attributes.text != "unset"
        if not is_converted and not gets_crlf:
            return False
        if self._listing[path].mode == SYMLINK:
            return False
        try:
            with self._recorded.open(path) as blob:
                head = blob.read_at(0, _HEAD_SIZE)
        except (ContentMissing, NotAFile, Unreadable):
            return False  # judging the blob itself reports this
        is_left_as_binary = attributes.text == "auto" and b"\0" in head
        return is_converted or not is_left_as_binary

    def _use_own_index(self) -> None:
        """Build a full index. A sparse checkout's would hide files, and their attributes too."""
        self._environment["GIT_INDEX_FILE"] = self._index_file
        self._options += config_options("core.sparseCheckout=false")
        commit = self._recorded.commit
        # `read-tree` is faster, but in older gits it wants every blob of a partial clone.
        if commit and not self._repository.promisor:
            self._git("read-tree", commit)
            return
        entries = []
        for path in self._recorded.tracked():
            recorded = self._listing[path]
            entries.append(f"{recorded.mode} {recorded.id}\t{path}")
        self._git("update-index", "-z", "--index-info", lines=entries)

    def _git(self, command: str, *arguments: str, lines: Iterable[str] = ()) -> str:
        stdin = b"".join(os.fsencode(line) + b"\0" for line in lines)
        done = self._repository.attempt(
            *self._options, command, *arguments, stdin=stdin, environment=self._environment
        )
        return self._repository.output_of(command, done)


def _without_filters(repository: Repository) -> list[str]:
    """Options that switch off each filter: it could use the network, or run the change's code."""
    drivers = {key.rpartition(".")[0] for key in repository.config if key.startswith("filter.")}
    options = []
    for driver in drivers:
        options += config_options(
            f"{driver}.smudge=", f"{driver}.process=", f"{driver}.required=false"
        )
    return options
