"""The project's files in one state: on disk, as git records them, or as a checkout writes them.

Promise: opening a file gives its bytes or raises one of NOT_OPENED. A view never gives an empty
file in place of one that it could not get. The bytes may be a Git LFS or git-annex pointer, which
`pointers` resolves.

`dvc` has one more view, of DVC's outputs.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TypeVar

from picklegate.core.blobs import Blob
from picklegate.core.errors import ContentMissing, NotAFile, Unreadable
from picklegate.core.policy.paths import folded
from picklegate.results import Access
from picklegate.sources import disk, pointers
from picklegate.sources.git import (
    LIST_INDEX,
    SUBMODULE,
    SYMLINK,
    Git,
    Recorded,
    Repository,
    decode,
    encode,
)

NOT_OPENED = (OSError, Unreadable, NotAFile, ContentMissing)

Item = TypeVar("Item")
Result = TypeVar("Result")

_SEARCHES_BEFORE_SPLITTING = 20
_ATTRIBUTES_FILE = r"\.(?i:gitattributes)"
_LONGEST_LINK = 4096
_REWRITING_ATTRIBUTES = ("working-tree-encoding", "ident", "eol", "text")
_REWRITING_WORDS = (b"working-tree-encoding", b"ident", b"eol=crlf")


class View:
    """One state of the project's files. Paths count from its root, and are separated by `/`."""

    is_recorded = False  # these are git's own bytes, from the index or a commit
    is_remote = False  # the files are on a server, and have nothing to do with the project
    commit: str | None = None
    may_lack_content = False  # most clones lack it, so missing content fails only under `strict`

    def find(self, paths: Sequence[str]) -> list[str]:
        """Those of the paths that exist."""
        raise NotImplementedError

    def open(self, path: str) -> Blob:
        """The bytes of a file that exists. The caller closes them."""
        raise NotImplementedError

    def tracked(self) -> list[str]:
        """Every path that git records."""
        return []

    def tracked_with(self, endings: tuple[str, ...]) -> list[str]:
        return [path for path in self.tracked() if path.endswith(endings)]

    def find_tracked(self, paths: Iterable[str]) -> list[str]:
        return []

    def links(self) -> dict[str, str]:
        """The symbolic links that git records, with their targets."""
        return {}

    def prefetch(self, paths: Iterable[str], access: Access) -> None:
        """Get the blobs that a partial clone lacks, if the network may be used."""

    @contextmanager
    def checked_out(self, paths: Sequence[str], access: Access) -> Iterator[tuple[View, list[str]]]:
        """A view of these paths as a checkout writes them, and those of them that it rewrites."""
        yield self, []

    def read_each(
        self, read: Callable[[Item], Result], items: Sequence[Item], access: Access
    ) -> list[Result]:
        """Call `read`, which opens a file of this view, with each item.

        A view of files on a server makes several calls at once, and shows its progress.
        """
        return [read(item) for item in items]

    def sha256(self, path: str) -> str | None:
        """The hash for a `trust` entry: of the bytes, or of the content that they point to."""
        try:
            with self.open(path) as blob:
                head = blob.read_at(0, pointers.HEAD_SIZE)
                return pointers.content_sha256(head, blob.size()) or blob.sha256()
        except NOT_OPENED:
            return None

    def recorded_sha256(self, path: str, *, filters: bool = False) -> str | None:
        """That hash for git's blob, if this file is a checkout of it.

        The two differ where git rewrites a file, as it may a text pickle's line ends. What a filter
        rewrites is seen only with `filters`, which runs that filter.
        """
        return None


class _Listing:
    """What `ls-files --stage` or `ls-tree` prints: for each file a record, a tab, its path and NUL.

    The hook lists every file on every commit, and then asks about a handful. Splitting 50,000 lines
    would take longer than all else that it does, so the first questions are answered by searching.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._searches_left = _SEARCHES_BEFORE_SPLITTING

    @cached_property
    def records(self) -> dict[str, str]:
        """By path, `MODE ID STAGE` of the index or `MODE TYPE ID` of a commit."""
        records = {}
        for line in self.text.split("\0")[:-1]:
            record, _, path = line.partition("\t")
            records[path] = record
        return records

    def record(self, path: str) -> str | None:
        if self._searches_left:
            self._searches_left -= 1
            position = self.text.rfind(f"\t{path}\0")
            if position < 0:
                return None
            record, whole_path = self._line_around(position)
            if whole_path == path:  # or else another path has a tab in it
                return record
        return self.records.get(path)

    def paths_with(self, ending: str) -> list[str]:
        """The paths that end in a match of this regular expression."""
        matches = re.finditer(ending + "\0", self.text)
        return list(dict.fromkeys(self._line_around(each.start())[1] for each in matches))

    def _line_around(self, position: int) -> tuple[str, str]:
        start = self.text.rfind("\0", 0, position) + 1
        end = self.text.index("\0", position)
        record, _, path = self.text[start:end].partition("\t")
        return record, path


class GitView(View):
    """A commit, or without one the index: the blobs' own bytes, whatever is on disk.

    No link is followed. The paths are listed once, when they are first needed.
    """

    is_recorded = True

    def __init__(self, repository: Repository, commit: str | None = None) -> None:
        self.repository = repository
        self.commit = commit
        self._links: dict[str, str] | None = None

    @cached_property
    def _listing(self) -> _Listing:
        if self.commit is None:
            return _Listing(self.repository.run(*LIST_INDEX))
        command = ("ls-tree", "-r", "-z", "--full-tree", self.commit)
        return _Listing(self.repository.read_trees(*command))

    def recorded(self, path: str) -> Recorded | None:
        record = self._listing.record(path)
        if record is None:
            return None
        fields = record.split()
        return Recorded(mode=fields[0], id=fields[2 if self.commit else 1])

    def find(self, paths: Sequence[str]) -> list[str]:
        return self.find_tracked(paths)

    def find_tracked(self, paths: Iterable[str]) -> list[str]:
        return [path for path in paths if self._listing.record(path)]

    def tracked(self) -> list[str]:
        return list(self._listing.records)

    def tracked_with(self, endings: tuple[str, ...]) -> list[str]:
        return [path for each in endings for path in self._listing.paths_with(re.escape(each))]

    def open(self, path: str) -> Blob:
        recorded = self.recorded(path)
        assert recorded is not None
        if recorded.mode == SUBMODULE:
            raise NotAFile("a submodule")
        blob = self.repository.objects.open(recorded.id, path)
        if recorded.mode == SYMLINK:
            return _as_link(blob)
        return blob

    def _bytes_of(self, path: str, count: int) -> bytes | None:
        """The start of what git records, even for a link. None if it cannot be read."""
        recorded = self.recorded(path)
        assert recorded is not None
        with suppress(*NOT_OPENED), self.repository.objects.open(recorded.id, path) as blob:
            return blob.read_at(0, count)
        return None

    def is_link(self, path: str) -> bool:
        return (self._listing.record(path) or "").startswith(SYMLINK)

    def _link_paths(self) -> list[str]:
        if SYMLINK + " " not in self._listing.text:
            return []
        return list(filter(self.is_link, self.tracked()))

    def links(self) -> dict[str, str]:
        if self._links is None:
            targets = {path: self._bytes_of(path, _LONGEST_LINK) for path in self._link_paths()}
            self._links = {path: decode(target) for path, target in targets.items() if target}
        return self._links

    def prefetch(self, paths: Iterable[str], access: Access) -> None:
        if not may_fetch(access) or not self.repository.promisor:
            return
        network = self.repository.go_online(access.token)
        # Any link may lead to one of the files, so all of them come along.
        wanted = map(self.recorded, [*paths, *self._link_paths()])
        blobs = [each.id for each in wanted if each and each.mode != SUBMODULE]
        self.repository.objects.fetch_absent(blobs, network)

    @contextmanager
    def checked_out(self, paths: Sequence[str], access: Access) -> Iterator[tuple[View, list[str]]]:
        """Attributes can re-encode a blob, or shift its bytes by expanding `$Id$` or line ends.

        Git itself does the rewriting, in a temporary folder and by this view's own attributes.
        """
        if not self._may_rewrite_any(paths, access):
            yield self, []
            return
        import tempfile

        with tempfile.TemporaryDirectory() as scratch:
            # The work tree starts empty, so that git takes the attributes from the index. That is
            # a full one, since a sparse checkout's would hide files.
            folder = os.path.join(scratch, "files")
            os.mkdir(folder)
            variables = {
                "GIT_DIR": self.repository.git_dir,
                "GIT_WORK_TREE": folder,
                "GIT_INDEX_FILE": os.path.join(scratch, "index"),
            }
            git = Git(folder, variables)
            options = ("-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false")
            entries = encode(self._listing.text)
            git.run(*options, "update-index", "-z", "--index-info", stdin=entries)

            rewritten = self._rewritten(git, paths, options)
            if rewritten:
                git.run(*options, "checkout-index", "--stdin", "-z", stdin=_nul_ended(rewritten))
            yield _Checkout(folder, self), rewritten

    def _may_rewrite_any(self, paths: Sequence[str], access: Access) -> bool:
        """Most runs can rule it out without a process, and most others without a new index."""
        files = list(filter(is_attributes_file, self._listing.paths_with(_ATTRIBUTES_FILE)))
        self.prefetch(files, access)
        clones_own = os.path.join(self.repository.common_dir, "info", "attributes")
        texts = [self._bytes_of(path, sys.maxsize) for path in files]
        has_words = any(text is None or word in text for text in texts for word in _REWRITING_WORDS)
        if not has_words and not os.path.exists(clones_own):
            return False
        return self.commit is not None or bool(self._rewritten(self.repository, paths))

    def _rewritten(self, git: Git, paths: Sequence[str], options: Sequence[str] = ()) -> list[str]:
        """Those of the paths that a checkout may change, by the attributes in `git`'s index."""
        command = ("check-attr", "--cached", "--stdin", "-z", *_REWRITING_ATTRIBUTES)
        output = git.run(*options, *command, stdin=_nul_ended(paths))
        # The output is path, attribute and value, over and over, in the order asked for.
        values = iter(output.split("\0")[2::3])
        rewritten = []
        for path in paths:
            encoding, ident, eol, text = (next(values) for _ in _REWRITING_ATTRIBUTES)
            is_converted = encoding not in ("unspecified", "unset") or ident == "set"
            gets_crlf = eol == "crlf" and text != "unset"
            if self.is_link(path) or not (is_converted or gets_crlf):
                continue
            # If the blob cannot be read, judging it reports that.
            with suppress(*NOT_OPENED), self.open(path) as blob:
                is_left_as_binary = text == "auto" and b"\0" in blob.read_at(0, pointers.HEAD_SIZE)
                if is_converted or not is_left_as_binary:
                    rewritten.append(path)
        return rewritten


class _Checkout(View):
    """The files that git has written into a temporary folder."""

    def __init__(self, folder: str, recorded: GitView) -> None:
        self._folder = folder
        self._recorded = recorded

    def open(self, path: str) -> Blob:
        return disk.open_regular(os.path.join(self._folder, path))

    def recorded_sha256(self, path: str, *, filters: bool = False) -> str | None:
        return self._recorded.sha256(path)


class DiskView(View):
    """The folder at `root` as a loader would find it now, with the index if it is a work tree.

    A tracked file that is not on disk, as in a sparse checkout, is read from the index and so is
    never passed over. Without `follow_links`, a link that git tracks has no content, just as in a
    commit.
    """

    def __init__(
        self, root: str, index: GitView | None = None, *, follow_links: bool = True
    ) -> None:
        self.root = root
        self.index = index
        self._recorded = index or View()  # which records nothing
        self._follow_links = follow_links
        self._prefix = os.path.join(root, "")
        # Git for Windows writes a link as a file that holds the target.
        self._has_real_links = not index or index.repository.is_on("core.symlinks", default=True)

    def find(self, paths: Sequence[str]) -> list[str]:
        """Those of the paths that are on disk or, if none is, that a sparse checkout left out."""
        on_disk = [path for path in paths if os.path.lexists(os.path.join(self.root, path))]
        inside = [path for path in paths if disk.is_inside(path)]
        if on_disk or not inside or self.index is None:
            return on_disk
        repository = self.index.repository
        if not repository.is_on("core.sparsecheckout"):
            return []
        # Git tags these with `S`, and a file that was merely deleted with another letter.
        tagged = repository.run("ls-files", "-t", "-z", "--", *inside).split("\0")
        return [path for path in inside if f"S {path}" in tagged]

    def tracked(self) -> list[str]:
        return self._recorded.tracked()

    def find_tracked(self, paths: Iterable[str]) -> list[str]:
        return [path for path in paths if self._recorded.find_tracked([self.as_tracked(path)])]

    def as_tracked(self, path: str) -> str:
        """A path as git spells it, where the file system takes `models/` for git's `Models/`."""
        if self._recorded.find_tracked([path]):
            return path
        for part in (path, *disk.folders_above(path)):
            spellings = self._spellings.get(folded(part), [])
            if part in spellings:
                break
            for spelling in spellings:
                if disk.is_same_file(self._prefix + spelling, self._prefix + part):
                    return spelling + path.removeprefix(part)
        return path

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        """Git's files and folders, by their folded paths."""
        files = self.tracked()
        parents = {path.rpartition("/")[0] for path in files}
        folders = parents.union(*map(disk.folders_above, parents))
        spellings: dict[str, list[str]] = {}
        for path in (*files, *folders):
            spellings.setdefault(folded(path), []).append(path)
        return spellings

    def links(self) -> dict[str, str]:
        return self._recorded.links()

    def prefetch(self, paths: Iterable[str], access: Access) -> None:
        self._recorded.prefetch(paths, access)

    def open(self, path: str) -> Blob:
        location = self._prefix + path  # much cheaper than joining, and this runs for every file
        if path[1:2] == ":":  # it may name a drive
            location = os.path.join(self.root, path)

        if not self._follow_links and self._is_tracked_link(path) and os.path.islink(location):
            return _link_on_disk(location)
        try:
            file = disk.open_regular(location)
        except OSError as error:
            return self._in_place_of_file(path, location, error)
        may_be_link = not self._has_real_links and file.size() <= _LONGEST_LINK
        if may_be_link and self._is_tracked_link(path) and not os.path.islink(location):
            return self._open_link_in_file(path, file)
        return file

    def _open_link_in_file(self, path: str, file: Blob) -> Blob:
        """What a link that git wrote as a file would give if it were a real one."""
        from picklegate.sources.links import resolve

        try:
            return _as_link(file)
        except NotAFile:
            target = resolve(path, self.links()) if self._follow_links else None
            if target is None or not os.path.isfile(self._prefix + target):
                raise
        return self.open(target)

    def _is_tracked_link(self, path: str) -> bool:
        return self.index is not None and self.index.is_link(path)

    def _in_place_of_file(self, path: str, location: str, error: OSError) -> Blob:
        """What stands for a file that did not open. Raises the cause if nothing does."""
        if disk.is_annex_link(location):
            return _link_on_disk(location)
        if os.path.islink(location) and disk.is_absent(location):
            raise NotAFile("a symbolic link to nothing")
        recorded = self.index.recorded(path) if self.index else None
        if self.index and recorded and (recorded.mode == SUBMODULE or disk.is_absent(location)):
            return self.index.open(path)
        if not os.path.isdir(location):
            raise error
        if disk.is_link(location):
            raise NotAFile("a link to a folder, which is not followed")
        os.scandir(location).close()  # a folder that cannot be listed fails with the cause
        raise NotAFile("a folder")

    def recorded_sha256(self, path: str, *, filters: bool = False) -> str | None:
        recorded = self.index.recorded(path) if self.index else None
        if self.index is None or recorded is None:
            return None
        if recorded.id == self.index.repository.ask("hash-object", "--", path, filters=filters):
            return self.index.sha256(path)
        return None


def may_fetch(access: Access) -> bool:
    """Whether the user has allowed getting the blobs and trees that a partial clone lacks."""
    return access.fetch != "none" or access.fetch_blobs


def is_attributes_file(path: str) -> bool:
    """In any case of letters, since some file systems ignore it."""
    return path.rpartition("/")[2].lower() == ".gitattributes"


def _link_on_disk(location: str) -> Blob:
    return pointers.link_as_pointer(os.fsencode(os.readlink(location)))


def _as_link(blob: Blob) -> Blob:
    """What a blob stands for that git records as a link's target.

    Where git writes links as files, it keeps calling one a link after a checkpoint has been saved
    over it. So what is no line of text is content.
    """
    target = blob.read_at(0, _LONGEST_LINK)
    if not decode(target).isprintable():
        return blob
    blob.close()
    return pointers.link_as_pointer(target)


def _nul_ended(lines: Iterable[str]) -> bytes:
    return b"".join(encode(line) + b"\0" for line in lines)
