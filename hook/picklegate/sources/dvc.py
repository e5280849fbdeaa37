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
from typing import NamedTuple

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


class Output(NamedTuple):
    """A file or folder that DVC keeps."""

    pointer: str  # the path of the file that lists it
    path: str  # from the repository's root
    md5: str | None  # a folder's ends in `.dir`
    is_md5_exact: bool = False  # DVC 2 hashed text with its line ends changed
    size: int | None = None  # where the pointer says; for a folder, of all its files
    file_count: int | None = None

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
    if name.endswith(".dvc"):
        return path
    return None


def pipeline_of(pointer: str) -> str | None:
    """The `dvc.yaml` that belongs to a `dvc.lock`."""
    folder, name = posixpath.split(pointer)
    if name == _LOCK:
        return posixpath.join(folder, _PIPELINE)
    return None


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
        unresolved = []
        for output in _read_pointer(self._project_files, pointer):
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
        if has_own_hash and self._refuses_other_versions and self._differs(output):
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
            self._add_cached_folder(output, _listed_files(output, cached))
        elif not cached and os.path.isdir(self._location(output.path)):
            self._add_workspace_folder(output)
        else:
            self._add_file(output.path, output)

    def _add_cached_folder(self, folder: Output, files: list[Output]) -> None:
        for file in files:
            self._require_no_link(file.path)
            self._add_file(file.path, file)
        # The listing has no sizes, so only their sum can be checked. DVC 2 kept one copy of texts
        # that differ in their line ends, which changes that sum.
        locations = list(filter(None, map(self._cache_location, files)))
        has_total = folder.is_md5_exact and folder.size is not None and len(locations) == len(files)
        if has_total and sum(map(os.path.getsize, locations)) != folder.size:
            self._add_file(folder.path, folder)

    def _add_workspace_folder(self, folder: Output) -> None:
        paths = self._workspace_files(folder.path)
        for path in paths:
            self._add_file(path, folder)
        is_wrongly_empty = not paths and self._workspace_md5(folder.path) != folder.md5
        if is_wrongly_empty or len(paths) < (folder.file_count or 0):
            self._add_file(folder.path, folder)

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


def _read_pointer(view: View, pointer: str) -> list[Output | Unresolved]:
    """The outputs of a pointer that `view` has found."""
    try:
        return list(_PointerReader(view, pointer).outputs())
    except OSError as error:
        return [Unresolved(f"it cannot be opened: {error.strerror}")]
    except NOT_OPENED as error:
        return [Unresolved(str(error))]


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

    It is read as nodes, since Python values no longer show merge keys, tags and keys that occur
    twice. Parts that say nothing of the outputs, such as `params`, may hold anything.
    """

    def __init__(self, view: View, path: str, subject: str) -> None:
        self._subject = subject  # what to call the file in a message
        self._seen_lists: set[yaml.Node] = set()
        with view.open(path) as blob:
            if blob.size() > _LARGEST_LISTING:
                raise self.unlike_dvc("it is too large")
            self._text = blob.read_at(0, blob.size())
        try:
            self.root: yaml.Node | None = yaml.compose(self._text, yaml.SafeLoader)
        except (yaml.YAMLError, ValueError, OverflowError, RecursionError):
            raise self.unlike_dvc("it is not valid YAML") from None

    def unlike_dvc(self, cause: str) -> Unreadable:
        return Unreadable(f"{self._subject} is not as DVC writes it ({cause})")

    def mentions(self, word: str) -> bool:
        """Whether any key or value in the file is this word, however it is quoted."""
        tokens = yaml.scan(self._text, yaml.SafeLoader)
        return any(isinstance(token, yaml.ScalarToken) and token.value == word for token in tokens)

    def fields(self, node: yaml.Node | None) -> dict[str, yaml.Node]:
        """A mapping's values by key. As for DVC, a key whose value is null is absent."""
        if node is None:
            return {}
        if not isinstance(node, yaml.MappingNode) or node.tag != _YAML_TAG + "map":
            raise self._fault_at(node, "is not a mapping")
        fields: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if key.tag == _YAML_TAG + "merge":
                raise self._fault_at(key, "has a merge key")
            name = self.text(key)
            if name in fields:
                raise self._fault_at(key, "repeats a key")
            fields[name] = value
        return {name: value for name, value in fields.items() if value.tag != _YAML_TAG + "null"}

    def items(self, node: yaml.Node | None) -> list[yaml.Node]:
        if node is None:
            return []
        if not isinstance(node, yaml.SequenceNode) or node.tag != _YAML_TAG + "seq":
            raise self._fault_at(node, "is not a list")
        # Aliases can multiply a list without end, and no output belongs to two stages.
        if node.value and node in self._seen_lists:
            raise self._fault_at(node, "is used twice")
        self._seen_lists.add(node)
        return list(node.value)

    def text(self, node: yaml.Node | None) -> str:
        """A scalar as it is written, or "" if there is none."""
        if node is None:
            return ""
        if not isinstance(node, yaml.ScalarNode):
            raise self._fault_at(node, "is not text")
        return str(node.value)

    def number(self, node: yaml.Node | None) -> int | None:
        if node is None:
            return None
        if not re.fullmatch(r"[0-9]{1,18}", self.text(node)):
            raise self._fault_at(node, "is not a number")
        return int(node.value)

    def _fault_at(self, node: yaml.Node, fault: str) -> Unreadable:
        return self.unlike_dvc(f"line {node.start_mark.line + 1} {fault}")


class _Pipeline:
    """A `dvc.yaml`, which says in which folder each stage of the lock file works."""

    def __init__(self, view: View, path: str) -> None:
        self._document = _Document(view, path, f"its {_PIPELINE}")
        top = self._document.fields(self._document.root)
        self._definitions = self._document.fields(top.get("stages"))
        if any("@" in name for name in self._definitions):
            raise self._document.unlike_dvc("a stage has `@` in its name")
        # People write this file by hand. Their merge keys cannot bring a `wdir` that is not there.
        self._has_any_wdir = self._document.mentions("wdir")

    def defines(self, stage: str) -> bool:
        return _definition_name(stage) in self._definitions

    def working_folder(self, stage: str) -> str:
        if not self._has_any_wdir:
            return ""
        definition = self._document.fields(self._definitions[_definition_name(stage)])
        if "do" in definition:
            definition = self._document.fields(definition["do"])
        wdir = self._document.text(definition.get("wdir"))
        if "${" in wdir:
            raise Unreadable(f"a `wdir` in its {_PIPELINE} has a variable: {wdir}")
        return wdir


def _definition_name(stage: str) -> str:
    """The stage `train@small` comes from the `foreach` or `matrix` in the definition `train`."""
    return stage.partition("@")[0]


class _PointerReader:
    """Lists one pointer's outputs. A `.dvc` file is one stage, and a lock file has several."""

    def __init__(self, view: View, pointer: str) -> None:
        self._view = view
        self._pointer = pointer
        self._pipeline_path = pipeline_of(pointer)  # None for a `.dvc` file
        self._document = _Document(view, pointer, "it")

    def outputs(self) -> Iterator[Output | Unresolved]:
        top = self._document.fields(self._document.root)
        if self._pipeline_path:
            return self._outputs_of_lock(top, self._pipeline_path)
        return self._outputs_of_stage(top, self._document.text(top.get("wdir")))

    def _outputs_of_lock(
        self, top: dict[str, yaml.Node], pipeline_path: str
    ) -> Iterator[Output | Unresolved]:
        stages = top  # as DVC 1 wrote it
        if "schema" in top:
            stages = self._document.fields(top.get("stages"))
        pipeline = None
        if self._view.find([pipeline_path]):
            pipeline = _Pipeline(self._view, pipeline_path)

        for name, stage in stages.items():
            if pipeline and not pipeline.defines(name):
                continue  # a stage that was removed stays in the lock file, and DVC ignores it
            try:
                wdir = pipeline.working_folder(name) if pipeline else ""
            except Unreadable as error:
                yield Unresolved(str(error))
            else:
                yield from self._outputs_of_stage(self._document.fields(stage), wdir)

    def _outputs_of_stage(
        self, stage: dict[str, yaml.Node], wdir: str
    ) -> Iterator[Output | Unresolved]:
        document = self._document
        for node in document.items(stage.get("outs")):
            out = document.fields(node)
            path = document.text(out.get("path"))
            if not path:
                raise document.unlike_dvc("an output has no path")
            is_md5_exact = "hash" in out
            # With cloud versioning, a folder's files are listed in the pointer itself.
            files = [document.fields(each) for each in document.items(out.get("files"))]
            if not files:
                yield self._output(out, wdir, path, is_md5_exact=is_md5_exact)
            for file in files:
                file_path = f"{path}/{document.text(file.get('relpath'))}"
                yield self._output(file, wdir, file_path, is_md5_exact=is_md5_exact)

    def _output(
        self, fields: dict[str, yaml.Node], wdir: str, written_path: str, *, is_md5_exact: bool
    ) -> Output | Unresolved:
        if re.match(_CLOUD_URL, written_path):
            return Unresolved("one of its outputs is in cloud storage", may_be_inside=False)
        if self._pipeline_path:
            # A pipeline keeps paths as they were typed, which on Windows is with backslashes.
            wdir = wdir.replace("\\", "/")
            written_path = written_path.replace("\\", "/")
        path = _inner_path(posixpath.dirname(self._pointer), wdir, written_path)
        if path is None:
            return Unresolved(f"its output {written_path} is not a path inside the repository")

        md5 = self._document.text(fields.get("md5"))
        if md5 and not re.fullmatch(_MD5, md5):
            raise self._document.unlike_dvc("an output's `md5` is malformed")
        size = self._document.number(fields.get("size"))
        file_count = self._document.number(fields.get("nfiles"))
        return Output(self._pointer, path, md5 or None, is_md5_exact, size, file_count)
