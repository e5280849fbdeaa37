"""The content of DVC's outputs.

Promise: a file's bytes come from the project's own `.dvc/cache`, under the hash in the pointer.
If they are not there, they are the workspace's, which is what a loader here would open, and
`unmatched` tells which of those could not be shown to be the pointer's version. So a shared cache,
with any kind of link, needs no knowledge of DVC's configuration.

DVC is never run and nothing is fetched. No link that git tracks is followed, so a change cannot
have a file outside the repository opened.
"""

import hashlib
import json
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from picklegate.core.blobs import Blob
from picklegate.core.errors import ContentMissing, Unreadable
from picklegate.sources import disk
from picklegate.sources.dvc.pointers import Output, Unresolved, inner_path, read_pointer
from picklegate.sources.view import View

_CACHE_FOLDERS = (".dvc/cache/files/md5", ".dvc/cache")  # of DVC 3, and of earlier versions
_LARGEST_LISTING = 256 << 20
_NOT_HERE = "DVC's version of it is not here; run `dvc pull`"
_OTHER_VERSION = (
    "the workspace has another version than DVC's; run `dvc pull`, or `dvc commit` to keep this one"
)
_PULL = ("dvc", "pull")


class DvcView(View):
    """The outputs of the pointers that have been added, as files under their own paths.

    The pointers are read from `project_files`. With `refuses_other_versions`, a workspace file
    that is certainly not the pointer's version counts as missing.
    """

    may_lack_content = True

    def __init__(self, root: str, project_files: View, *, refuses_other_versions: bool) -> None:
        self._root = os.path.realpath(root)
        self._project_files = project_files
        self._tracked = set(project_files.tracked())
        self._refuses_other_versions = refuses_other_versions
        self._cache_locations: dict[Output, str | None] = {}
        self._file_md5s: dict[str, str] = {}
        # For each file, the output whose hash covers it: the file itself, or its folder.
        # A folder whose files are not all here is listed too, so that it is reported as missing.
        self.files: dict[str, Output] = {}

    def add(self, pointer: str) -> list[Unresolved]:
        """Add a pointer's outputs, and return what could not be added."""
        unresolved = []
        for output in read_pointer(self._project_files, pointer):
            if isinstance(output, Unresolved):
                unresolved.append(output)
                continue
            try:
                self._add_output(output)
            except Unreadable as error:
                unresolved.append(Unresolved(str(error)))
        return unresolved

    def find(self, paths: Sequence[str]) -> list[str]:
        return [path for path in paths if path in self.files]

    def open(self, path: str) -> Blob:
        output = self.files[path]
        has_own_hash = output.path == path and not _is_folder(output)
        if has_own_hash:
            cached = self._cache_location(output)
            if cached:
                return disk.open_regular(cached)
        if not os.path.isfile(self._location(path)):
            raise ContentMissing(_NOT_HERE, _PULL)
        if has_own_hash and self._refuses_other_versions and self._differs(output):
            raise ContentMissing(_OTHER_VERSION, _PULL)
        return disk.open_regular(self._location(path))

    def unmatched(self, paths: Iterable[str]) -> Iterator[str]:
        """The outputs for which these files came from the workspace, and have another hash."""
        for output in dict.fromkeys(self.files[path] for path in paths):
            if self._cache_location(output):
                continue
            if output.md5 is None or self._workspace_md5(output.path) != output.md5:
                yield output.path

    def _add_output(self, output: Output) -> None:
        """Add a file, or a folder's files as the cache lists them or else as the workspace does."""
        self._require_no_link(output.path)
        cached = self._cache_location(output)
        if cached and _is_folder(output):
            for file in _listed_files(output, cached):
                self._require_no_link(file.path)
                self._add_file(file.path, file)
        elif not cached and os.path.isdir(self._location(output.path)):
            self._add_workspace_folder(output)
        else:
            self._add_file(output.path, output)

    def _add_workspace_folder(self, folder: Output) -> None:
        paths = self._workspace_files(folder.path)
        for path in paths:
            self._add_file(path, folder)
        is_wrongly_empty = not paths and self._workspace_md5(folder.path) != folder.md5
        if is_wrongly_empty or len(paths) < folder.file_count:
            self._add_file(folder.path, folder)

    def _add_file(self, path: str, output: Output) -> None:
        if path in self._tracked:
            return  # it is judged as git records it
        earlier = self.files.get(path)
        if earlier and earlier.md5 != output.md5:
            # Either could be the one that DVC checks out, so only the workspace can tell.
            output = Output(path, md5=None)
        self.files[path] = output

    def _require_no_link(self, path: str) -> None:
        """Through a link that git tracks, DVC would write the output somewhere else."""
        links = self._project_files.links()
        for each in (path, *_folders_above(path)):
            if each in links:
                raise Unreadable(f"the way to its output {path} goes through a tracked link")

    def _cache_location(self, output: Output) -> str | None:
        """Where the cache of a DVC project around the output has its content or its listing."""
        if output not in self._cache_locations:
            self._cache_locations[output] = self._search_caches(output)
        return self._cache_locations[output]

    def _search_caches(self, output: Output) -> str | None:
        if output.md5 is None:
            return None
        for project in _folders_above(output.path):
            for cache in _CACHE_FOLDERS:
                path = posixpath.join(project, cache, output.md5[:2], output.md5[2:])
                location = self._location(path)
                # Only DVC vouches for the name, and a change could commit a file or link there.
                if path in self._tracked or not os.path.isfile(location):
                    continue
                if os.path.realpath(location) == location:
                    return location
        return None

    def _differs(self, file: Output) -> bool:
        """Whether the workspace certainly has another version of a file than the pointer's."""
        if file.md5 is None or not file.is_md5_exact:
            return False
        return self._workspace_md5(file.path) != file.md5

    def _workspace_files(self, folder: str) -> list[str]:
        below = (os.path.relpath(each, self._root) for each in disk.walk(self._location(folder)))
        return sorted(path.replace(os.sep, "/") for path in below)

    def _workspace_md5(self, path: str) -> str | None:
        """The hash that DVC 3 would record for what is in the workspace."""
        if not os.path.isdir(self._location(path)):
            return self._file_md5(path)
        listing = [
            {"md5": self._file_md5(file), "relpath": posixpath.relpath(file, path)}
            for file in self._workspace_files(path)
        ]
        return _md5([json.dumps(listing).encode()]) + ".dir"

    def _file_md5(self, path: str) -> str | None:
        if path not in self._file_md5s and path not in self._project_files.links():
            with suppress(OSError, Unreadable), disk.open_regular(self._location(path)) as blob:
                self._file_md5s[path] = _md5(blob.chunks())
        return self._file_md5s.get(path)

    def _location(self, path: str) -> str:
        # `os.path.join` would take the `a:` of `a:b.pkl` for a drive on Windows.
        return os.path.normpath(f"{self._root}/{path}")


def _listed_files(folder: Output, listing_location: str) -> list[Output]:
    """The files in the cache's listing of a folder: `[{"md5": ..., "relpath": ...}, ...]`."""
    damaged = Unreadable(f"DVC's cache has a damaged listing of {folder.path}")
    try:
        with disk.open_regular(listing_location) as blob:
            listing = blob.read_at(0, _LARGEST_LISTING)
        rows = [(row["relpath"], row["md5"]) for row in json.loads(listing)]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        raise damaged from None
    if _md5([listing]) + ".dir" != folder.md5:
        raise damaged

    files = []
    for relative_path, md5 in rows:
        path = inner_path(folder.path, str(relative_path))
        if path is None or not str(md5).isalnum():
            raise damaged
        files.append(Output(path, str(md5), folder.is_md5_exact))
    return files


def _is_folder(output: Output) -> bool:
    return output.md5 is not None and output.md5.endswith(".dir")


def _folders_above(path: str) -> Iterator[str]:
    """For `a/b/c`, these are `a/b`, `a` and the root, which is the empty string."""
    while path:
        path = posixpath.dirname(path)
        yield path


def _md5(chunks: Iterable[bytes]) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()
