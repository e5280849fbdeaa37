"""DVC's `.dvc` files and `dvc.lock`, as pointers to outputs that git does not hold.

Nothing is run or fetched, and no path is followed out of the repository.
"""

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import yaml

from picklegate.core.blobs import Blob
from picklegate.core.errors import ContentMissing, Unreadable
from picklegate.sources import disk
from picklegate.sources.view import NOT_OPENED, View

_LARGEST_LISTING = 256 << 20
_MALFORMED = (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
_PULL = ("dvc", "pull")


class Output(NamedTuple):
    path: str
    md5: str  # a folder's ends in `.dir`


class DvcView(View):
    """The outputs of the pointers that have been added."""

    may_lack_content = True

    def __init__(self, root: str, recorded: View) -> None:
        self._root, self._recorded = os.path.realpath(root), recorded
        self._tracked = set(recorded.tracked())
        self.outputs: dict[str, str] = {}

    def add(self, pointer: str) -> None:
        """Raises Unreadable, after adding what it can, if a pointer is not all understood."""
        try:
            outputs = [each for output in self._outputs(pointer) for each in self._files(output)]
        except _MALFORMED:
            raise Unreadable("it is not as DVC writes it") from None
        inside = [each for each in outputs if _stays_inside(each.path)]
        self.outputs |= {path: md5 for path, md5 in inside if path not in self._tracked}
        if len(inside) < len(outputs):
            raise Unreadable("one of its outputs lies outside the repository")

    def find(self, paths: Sequence[str]) -> list[str]:
        return [path for path in paths if path in self.outputs]

    def open(self, path: str) -> Blob:
        md5 = self.outputs[path]
        blob = None if md5.endswith(".dir") else self._cached(path, md5)
        if blob is None and md5 and self._md5(path) == md5:
            blob = self._open(path)
        if blob is None:
            raise ContentMissing("DVC's version of it is not here; run `dvc pull`", _PULL)
        return blob

    def _outputs(self, pointer: str) -> Iterator[Output]:
        folder, document = posixpath.dirname(pointer), self._document(pointer)
        stages, definitions = {"": document}, {"": document}
        if posixpath.basename(pointer) == "dvc.lock":
            stages = document.get("stages", {}) if "schema" in document else document
            beside = self._recorded.find([posixpath.join(folder, "dvc.yaml")])
            definitions = self._document(beside[0]).get("stages", {}) if beside else {}
        seen: set[int] = set()

        def once(rows: Any) -> Any:
            """YAML's aliases can multiply a list without end, and no output belongs to two."""
            if rows and id(rows) in seen:
                raise ValueError
            seen.add(id(rows))
            return rows or ()

        for name, stage in stages.items():
            definition = definitions.get(name.partition("@")[0], {})
            start = definition.get("do", definition).get("wdir", "")
            for out in once(stage.get("outs")):
                path = posixpath.normpath(posixpath.join(folder, start, out["path"]))
                if "files" in out:  # with cloud versioning, a folder is listed in place
                    yield from _listed(path, once(out["files"]))
                else:
                    yield Output(path, out.get("md5", "").strip())

    def _document(self, path: str) -> Any:
        with self._recorded.open(path) as blob:
            return yaml.load(blob.read_at(0, _LARGEST_LISTING), yaml.BaseLoader) or {}

    def _files(self, output: Output) -> list[Output]:
        """A folder's files, or the folder itself if they are not known."""
        if not output.md5.endswith(".dir") or not _stays_inside(output.path):
            return [output]
        if cached := self._cached(output.path, output.md5):
            with cached:
                listing = cached.read_at(0, _LARGEST_LISTING)
        else:
            folder = os.path.join(self._root, output.path)
            below = disk.walk(folder) if self._is_here(folder) else ()
            names = sorted(os.path.relpath(each, folder).replace(os.sep, "/") for each in below)
            rows = [{"md5": self._md5(f"{output.path}/{n}"), "relpath": n} for n in names]
            listing = json.dumps(rows).encode()
        if hashlib.md5(listing, usedforsecurity=False).hexdigest() + ".dir" != output.md5:
            return [output]
        return _listed(output.path, json.loads(listing))

    def _cached(self, path: str, md5: str) -> Blob | None:
        folder = path
        while folder and re.fullmatch(r"[0-9a-f]{32}(\.dir)?", md5):
            folder = posixpath.dirname(folder)
            for cache in (".dvc/cache/files/md5", ".dvc/cache"):
                stored = posixpath.join(folder, cache, md5[:2], md5[2:])
                # Only DVC vouches for the name, and a change could commit a file of that name.
                if stored not in self._tracked and (blob := self._open(stored, may_be_link=False)):
                    return blob
        return None

    def _md5(self, path: str) -> str | None:
        blob = self._open(path)
        if blob is None:
            return None
        digest = hashlib.md5(usedforsecurity=False)
        with blob:
            for chunk in blob.chunks():
                digest.update(chunk)
        return digest.hexdigest()

    def _open(self, path: str, may_be_link: bool = True) -> Blob | None:
        location = os.path.normpath(os.path.join(self._root, path))
        if not os.path.isfile(location) or not self._is_here(location):
            return None
        try:
            is_fit = may_be_link or os.path.realpath(location) == location
            return disk.open_regular(location) if is_fit else None
        except NOT_OPENED:
            return None

    def _is_here(self, location: str) -> bool:
        return os.path.realpath(location).startswith(os.path.join(self._root, ""))


def _listed(folder: str, rows: Any) -> list[Output]:
    return [
        Output(posixpath.normpath(f"{folder}/{row['relpath']}"), row["md5"].strip()) for row in rows
    ]


def _stays_inside(path: str) -> bool:
    return not re.search(r"^(/|\.\.?(/|$)|\w+:)|[\\\0]", path)
