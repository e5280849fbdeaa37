"""Read DVC's pointers: `NAME.dvc` files, and a pipeline's `dvc.lock` with its `dvc.yaml`.

Promise: each output of a pointer is either listed under the path where DVC would put it, or
reported as `Unresolved`. A path is never guessed. DVC accepts more than it writes, such as YAML
merge keys and `${...}` in `wdir`, and only the form that it writes is understood here:

    wdir: work                                  # optional; for a stage it is in dvc.yaml
    outs:
    - md5: 5d41402abc4b2a76b9719d911017c592
      hash: md5                                 # since DVC 3
      path: model.pkl

In `runs/a.dvc`, that is the output `runs/work/model.pkl`.

The YAML is read as nodes, not as Python values, since only nodes still show merge keys, tags and
keys that occur twice. Parts that say nothing of the outputs, such as `params`, may hold anything.
"""

import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

import yaml

from picklegate.core.errors import Unreadable
from picklegate.sources.view import NOT_OPENED, View

_LOCK = "dvc.lock"
_PIPELINE = "dvc.yaml"
_LARGEST_POINTER = 256 << 20
_YAML_TAG = "tag:yaml.org,2002:"

_MD5 = re.compile(r"[0-9a-f]{32}(\.dir)?")
_CLOUD_URL = re.compile(r"(s3|gs|azure|oss|ssh|hdfs|webhdfs|https?)://")
# The root itself, above it, or with a character that systems disagree on.
_NOT_INSIDE = re.compile(r"^\.\.?(/|$)|[\\\0\ud800-\udfff]")
_ABSOLUTE = re.compile(r"^/|^[A-Za-z]:/|://")


class Output(NamedTuple):
    """A file or folder that DVC keeps."""

    path: str  # from the repository's root
    md5: str | None  # a folder's ends in `.dir`
    is_md5_exact: bool = False  # DVC 2 hashed text with its line ends changed
    file_count: int = 0  # of a folder, where the pointer says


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


def read_pointer(view: View, pointer: str) -> list[Output | Unresolved]:
    """The outputs of a pointer that `view` has found."""
    try:
        return list(_PointerReader(view, pointer).outputs())
    except OSError as error:
        return [Unresolved(f"it cannot be opened: {error.strerror}")]
    except NOT_OPENED as error:
        return [Unresolved(str(error))]


def inner_path(*parts: str) -> str | None:
    """Join the parts of an output's path. None unless it lies in the repository on any system."""
    if any(_ABSOLUTE.search(part) for part in parts):
        return None
    path = posixpath.normpath(posixpath.join(*parts))
    if _NOT_INSIDE.search(path):
        return None
    return path


class _Document:
    """A YAML file. Each accessor raises Unreadable for a node that DVC would not have written."""

    def __init__(self, view: View, path: str, subject: str) -> None:
        self._subject = subject  # what to call the file in a message
        self._seen_lists: set[yaml.Node] = set()
        with view.open(path) as blob:
            if blob.size() > _LARGEST_POINTER:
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
        self._folder = posixpath.dirname(pointer)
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
        if _CLOUD_URL.match(written_path):
            return Unresolved("one of its outputs is in cloud storage", may_be_inside=False)
        path = inner_path(self._folder, wdir, written_path)
        if path is None:
            return Unresolved(f"its output {written_path} is not a path inside the repository")

        md5 = self._document.text(fields.get("md5"))
        if md5 and not _MD5.fullmatch(md5):
            raise self._document.unlike_dvc("an output's `md5` is malformed")
        file_count = self._document.text(fields.get("nfiles")) or "0"
        if not re.fullmatch(r"[0-9]{1,18}", file_count):
            raise self._document.unlike_dvc("an output's `nfiles` is not a number")
        return Output(path, md5 or None, is_md5_exact, int(file_count))
