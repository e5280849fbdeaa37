"""The files that DVC keeps outside git: what its pointers say, and where the content is.

A pointer is a `NAME.dvc` file, or a pipeline's `dvc.lock` with its `dvc.yaml`. DVC accepts more
than it writes, such as YAML merge keys and `${...}` in `wdir`, and only the form that it writes is
understood here:

    wdir: work                                  # optional; for a stage it is in dvc.yaml
    outs:
    - md5: 5d41402abc4b2a76b9719d911017c592
      size: 5
      hash: md5                                 # since DVC 3
      path: model.pkl

In `runs/a.dvc`, that is the output `runs/work/model.pkl`.

Promises:

- Each output is either listed under the path where DVC would put it, or reported as `Unresolved`.
  A path is never guessed.
- A file's bytes come from the project's own `.dvc/cache`, under the pointer's hash and with its
  size. If they are not there, they are the workspace's, which is what a loader here would open,
  and `unmatched` tells which of those could not be shown to be the pointer's version. So a shared
  cache, with any kind of link, needs no knowledge of DVC's configuration.
- DVC is never run and nothing is fetched. No link that git tracks is followed, so a change cannot
  have a file outside the repository opened.
"""

import json
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import yaml

from picklegate.core.blobs import Blob
from picklegate.core.errors import ContentMissing, Unreadable
from picklegate.core.formats.sniff import has_checkpoint_suffix
from picklegate.sources import disk
from picklegate.sources.pointers import Pointer, verified
from picklegate.sources.view import NOT_OPENED, View

_LOCK = "dvc.lock"
_PIPELINE = "dvc.yaml"
_LARGEST_LISTING = 256 << 20  # of a pointer, or of a folder in the cache
_YAML_TAG = "tag:yaml.org,2002:"

_MD5 = r"[0-9a-f]{32}(\.dir)?"
_NUMBER = r"[0-9]{1,18}"
_CLOUD_URL = r"(s3|gs|azure|oss|ssh|hdfs|webhdfs|https?)://"
# The root itself, above it, or with a character that systems disagree on.
_NOT_INSIDE = r"^\.\.?(/|$)|[\\\0\ud800-\udfff]"
_ABSOLUTE = r"^/|^[A-Za-z]:/|://"

_CACHE_FOLDERS = (".dvc/cache/files/md5", ".dvc/cache")  # of DVC 3, and of earlier versions
_NOT_HERE = "DVC's version of it is not here; run `dvc pull`"
_DAMAGED = "its copy in DVC's cache is damaged; delete that from .dvc/cache, and run `dvc pull`"
_OTHER_VERSION = (
    "the workspace has another version than DVC's; run `dvc pull`, or `dvc commit` to keep this one"
)
_PULL = ("dvc", "pull")

_Fields = dict[str, yaml.Node]


class Output(NamedTuple):
    """A file or folder that DVC keeps."""

    pointer: str  # the path of the file that lists it
    path: str  # from the repository's root
    md5: str | None  # a folder's ends in `.dir`
    is_md5_exact: bool = False  # DVC 2 hashed text with its line ends changed
    size: int | None = None  # where the pointer says; for a folder, of all its files
    file_count: int = 0

    @property
    def is_folder(self) -> bool:
        return self.md5 is not None and self.md5.endswith(".dir")


class Unresolved(NamedTuple):
    """Stands for one or more outputs whose paths are not known."""

    reason: str
    may_be_inside: bool = True  # the repository


def pointer_of(path: str) -> str | None:
    """The pointer whose outputs this file has a say in: itself, or the lock of a pipeline."""
    folder, name = posixpath.split(path)
    if name in (_LOCK, _PIPELINE):
        return posixpath.join(folder, _LOCK)
    return path if name.endswith(".dvc") else None


def pipeline_of(pointer: str) -> str | None:
    """The `dvc.yaml` that belongs to a `dvc.lock`."""
    folder, name = posixpath.split(pointer)
    return posixpath.join(folder, _PIPELINE) if name == _LOCK else None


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
        self._cache_location = cache(self._search_caches)
        self._file_md5 = cache(self._hash_file)
        self._opened_in_workspace: set[str] = set()
        # For each file, the output whose hash covers it: the file itself, or its folder.
        # A folder whose files are not all here is listed too, so that it is reported as missing.
        self.files: dict[str, Output] = {}

    def add(self, pointer: str) -> list[Unresolved]:
        """Add a pointer's outputs, and return what could not be added."""
        try:
            outputs = list(_read_pointer(self._project_files, pointer))
        except OSError as error:
            return [Unresolved(f"it cannot be opened: {error.strerror}")]
        except NOT_OPENED as error:
            return [Unresolved(str(error))]
        unresolved = []
        for output in outputs:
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
        has_own_hash = output.path == path and not output.is_folder
        cached = self._cache_location(output)
        if has_own_hash and cached:
            # Most of what DVC keeps is data in no known format, and too much to hash.
            md5 = output.md5 if output.is_md5_exact and has_checkpoint_suffix(path) else None
            with suppress(ContentMissing):
                file = disk.open_regular(cached)
                return verified(file, Pointer(md5, output.size, "md5"), path, _DAMAGED)
        if not os.path.isfile(self._location(path)):
            if cached:
                raise ContentMissing(_DAMAGED)
            raise ContentMissing(_NOT_HERE, _PULL)
        can_tell = has_own_hash and output.md5 and output.is_md5_exact
        if self._refuses_other_versions and can_tell and self._workspace_md5(path) != output.md5:
            raise ContentMissing(_OTHER_VERSION, _PULL)
        self._opened_in_workspace.add(path)
        return disk.open_regular(self._location(path))

    def unmatched(self, paths: Iterable[str]) -> Iterator[str]:
        """The outputs for which these files came from the workspace, and have another hash."""
        outputs = (self.files[path] for path in paths if path in self._opened_in_workspace)
        for output in dict.fromkeys(outputs):
            if output.md5 is None or self._workspace_md5(output.path) != output.md5:
                yield output.path

    def _add_output(self, output: Output) -> None:
        """Add a file, or a folder's files as the cache lists them or else as the workspace does."""
        self._require_no_link(output.path)
        cached = self._cache_location(output)
        if cached and output.is_folder:
            files = _listed_files(output, cached)
            for file in files:
                self._require_no_link(file.path)
                self._add_file(file.path, file)
            # The listing has no sizes, so only their sum can be checked. DVC 2 kept one copy of
            # texts that differ in their line ends, which changes that sum.
            locations = list(filter(None, map(self._cache_location, files)))
            has_total = output.is_md5_exact and len(locations) == len(files)
            if has_total and output.size not in (None, sum(map(os.path.getsize, locations))):
                self._add_file(output.path, output)
        elif not cached and os.path.isdir(self._location(output.path)):
            paths = self._workspace_files(output.path)
            for path in paths:
                self._add_file(path, output)
            is_wrongly_empty = not paths and self._workspace_md5(output.path) != output.md5
            if is_wrongly_empty or len(paths) < output.file_count:
                self._add_file(output.path, output)
        else:
            self._add_file(output.path, output)

    def _add_file(self, path: str, output: Output) -> None:
        if path in self._tracked:
            return  # it is judged as git records it
        earlier = self.files.get(path)
        if earlier and earlier.md5 != output.md5:
            # Either could be the one that DVC checks out, so only the workspace can tell.
            output = Output(output.pointer, path, md5=None)
        self.files[path] = output

    def _require_no_link(self, path: str) -> None:
        """Through a link that git tracks, DVC would write the output somewhere else."""
        links = self._project_files.links()
        for each in (path, *disk.folders_above(path)):
            if each in links:
                raise Unreadable(f"the way to its output {path} goes through a tracked link")

    def _search_caches(self, output: Output) -> str | None:
        """Where the cache of a DVC project around the output has its content or its listing."""
        if output.md5 is None:
            return None
        for project in disk.folders_above(output.path):
            for folder in _CACHE_FOLDERS:
                path = posixpath.join(project, folder, output.md5[:2], output.md5[2:])
                location = self._location(path)
                # Only DVC vouches for the name, and a change could commit a file or link there.
                if path in self._tracked or not os.path.isfile(location):
                    continue
                if os.path.normcase(os.path.realpath(location)) == os.path.normcase(location):
                    return location
        return None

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
        return disk.hash_of([json.dumps(listing).encode()], "md5") + ".dir"

    def _hash_file(self, path: str) -> str | None:
        if path not in self._project_files.links():
            with suppress(OSError, Unreadable), disk.open_regular(self._location(path)) as blob:
                return disk.hash_of(blob.chunks(), "md5")
        return None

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
    if disk.hash_of([listing], "md5") + ".dir" != folder.md5:
        raise damaged

    files = []
    for relative_path, md5 in rows:
        path = _inner_path(folder.path, str(relative_path))
        if path is None or not str(md5).isalnum():
            raise damaged
        files.append(Output(folder.pointer, path, str(md5), folder.is_md5_exact))
    return files


def _inner_path(*parts: str) -> str | None:
    """Join the parts of an output's path. None unless it lies in the repository on any system."""
    if any(re.search(_ABSOLUTE, part) for part in parts):
        return None
    path = posixpath.normpath(posixpath.join(*parts))
    if re.search(_NOT_INSIDE, path):
        return None
    return path


class _Document:
    """A YAML file. Each accessor raises Unreadable for a node that DVC would not have written.

    It is read as nodes, since Python values no longer show merge keys and keys that occur twice.
    Parts that say nothing of the outputs, such as `params`, may hold anything.
    """

    def __init__(self, view: View, path: str) -> None:
        self.path = path
        self._seen_lists: set[yaml.Node | None] = set()
        with view.open(path) as blob:
            if blob.size() > _LARGEST_LISTING:
                raise self.unlike_dvc("it is too large")
            self._source = blob.read_at(0, blob.size())
        try:
            self.top = self.fields(yaml.compose(self._source, yaml.SafeLoader))
        except (yaml.YAMLError, ValueError, OverflowError, RecursionError):
            raise self.unlike_dvc("it is not valid YAML") from None

    def unlike_dvc(self, cause: str, node: yaml.Node | None = None) -> Unreadable:
        subject = f"its {_PIPELINE}" if self.path.endswith(_PIPELINE) else "it"
        line = f"line {node.start_mark.line + 1} " if node else ""
        return Unreadable(f"{subject} is not as DVC writes it ({line}{cause})")

    def mentions(self, word: str) -> bool:
        """Whether any key or value in the file is this word, however it is quoted."""
        tokens = yaml.scan(self._source, yaml.SafeLoader)
        return any(isinstance(token, yaml.ScalarToken) and token.value == word for token in tokens)

    def fields(self, node: yaml.Node | None) -> _Fields:
        """A mapping's values by key. As for DVC, a key whose value is null is absent."""
        fields: _Fields = {}
        for key, value in self._value(node, yaml.MappingNode, "a mapping"):
            if key.tag == _YAML_TAG + "merge":
                raise self.unlike_dvc("has a merge key", key)
            if self.text(key) in fields:
                raise self.unlike_dvc("repeats a key", key)
            fields[key.value] = value
        return {name: value for name, value in fields.items() if value.tag != _YAML_TAG + "null"}

    def rows(self, node: yaml.Node | None) -> list[_Fields]:
        """A list of mappings."""
        items = self._value(node, yaml.SequenceNode, "a list")
        # Aliases can multiply a list without end, and no output belongs to two stages.
        if items and node in self._seen_lists:
            raise self.unlike_dvc("is used twice", node)
        self._seen_lists.add(node)
        return list(map(self.fields, items))

    def text(self, node: yaml.Node | None, pattern: str = "(?s).*") -> str:
        """A scalar as it is written, or "" if there is none."""
        text = str(self._value(node, yaml.ScalarNode, "text"))
        if text and not re.fullmatch(pattern, text):
            raise self.unlike_dvc("has a malformed value", node)
        return text

    def _value(self, node: yaml.Node | None, kind: type[yaml.Node], name: str) -> Any:
        if node is None:
            return ""  # which also iterates as an empty list
        if not isinstance(node, kind):
            raise self.unlike_dvc(f"is not {name}", node)
        return node.value


def _read_pointer(view: View, path: str) -> Iterator[Output | Unresolved]:
    """A pointer's outputs. A `.dvc` file is one stage, and a lock file has several."""
    pointer = _Document(view, path)
    pipeline_path = pipeline_of(path)
    if pipeline_path is None:
        yield from _outputs_of_stage(pointer, pointer.top, pointer.text(pointer.top.get("wdir")))
        return

    stages = pointer.top  # as DVC 1 wrote it
    if "schema" in stages:
        stages = pointer.fields(stages.get("stages"))
    wdirs: dict[str, str | Unresolved] = dict.fromkeys(stages, "")
    if view.find([pipeline_path]):
        wdirs = _working_folders(_Document(view, pipeline_path), stages)
    for name, wdir in wdirs.items():
        if isinstance(wdir, Unresolved):
            yield wdir
        else:
            yield from _outputs_of_stage(pointer, pointer.fields(stages[name]), wdir)


def _working_folders(pipeline: _Document, stages: Iterable[str]) -> dict[str, str | Unresolved]:
    """The `wdir` that a `dvc.yaml` gives to each stage of the lock file."""
    definitions = pipeline.fields(pipeline.top.get("stages"))
    if any("@" in name for name in definitions):
        raise pipeline.unlike_dvc("a stage has `@` in its name")
    # People write this file by hand. Their merge keys cannot bring a `wdir` that is not there.
    has_any_wdir = pipeline.mentions("wdir")

    wdirs: dict[str, str | Unresolved] = {}
    for stage in stages:
        name = stage.partition("@")[0]  # `train@small` comes from a `foreach` or `matrix`
        if name not in definitions:
            continue  # a stage that was removed stays in the lock file, and DVC ignores it
        try:
            definition = pipeline.fields(definitions[name]) if has_any_wdir else {}
            if "do" in definition:
                definition = pipeline.fields(definition["do"])
            wdir = pipeline.text(definition.get("wdir"))
            if "${" in wdir:
                raise Unreadable(f"a `wdir` in its {_PIPELINE} has a variable: {wdir}")
            wdirs[stage] = wdir
        except Unreadable as error:
            wdirs[stage] = Unresolved(str(error))
    return wdirs


def _outputs_of_stage(
    pointer: _Document, stage: _Fields, wdir: str
) -> Iterator[Output | Unresolved]:
    for out in pointer.rows(stage.get("outs")):
        path = pointer.text(out.get("path"))
        if not path:
            raise pointer.unlike_dvc("an output has no path")
        # With cloud versioning, a folder's files are listed in the pointer itself.
        files = pointer.rows(out.get("files"))
        if not files:
            yield _output(pointer, out, wdir, path, is_md5_exact="hash" in out)
        for file in files:
            file_path = f"{path}/{pointer.text(file.get('relpath'))}"
            yield _output(pointer, file, wdir, file_path, is_md5_exact="hash" in out)


def _output(
    pointer: _Document, fields: _Fields, wdir: str, written_path: str, *, is_md5_exact: bool
) -> Output | Unresolved:
    if re.match(_CLOUD_URL, written_path):
        return Unresolved("one of its outputs is in cloud storage", may_be_inside=False)
    if pipeline_of(pointer.path):
        # A pipeline keeps paths as they were typed, which on Windows is with backslashes.
        wdir = wdir.replace("\\", "/")
        written_path = written_path.replace("\\", "/")
    path = _inner_path(posixpath.dirname(pointer.path), wdir, written_path)
    if path is None:
        return Unresolved(f"its output {written_path} is not a path inside the repository")

    md5 = pointer.text(fields.get("md5"), _MD5) or None
    size = pointer.text(fields.get("size"), _NUMBER)
    file_count = int(pointer.text(fields.get("nfiles"), _NUMBER) or 0)
    return Output(pointer.path, path, md5, is_md5_exact, int(size) if size else None, file_count)
