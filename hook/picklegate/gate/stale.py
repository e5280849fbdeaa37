"""The rule `stale-conversion`: a pickle beside a tracked conversion of other content of that name.

Libraries load `model.safetensors` before `pytorch_model.bin`. So a model that is converted and then
retrained would go on serving its old weights, whether or not git ever hears of the new pickle.

Every commit comes through here. Names say which files are worth a look, which costs one listing of
each folder. Only content decides: the pickle's hash against the one that its conversion records.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from picklegate import provenance
from picklegate.core.blobs import Blob
from picklegate.core.errors import NotAFile
from picklegate.core.formats import sniff
from picklegate.core.records import Finding
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.gate.verdicts import Gate, Verdicts
from picklegate.provenance import SUFFIXES, model_of
from picklegate.results import Verdict
from picklegate.sources import pointers
from picklegate.sources.disk import open_regular
from picklegate.sources.view import NOT_OPENED, DiskView, GitView, View


class _Model(NamedTuple):
    """The files of one folder whose names say that they may hold the same model."""

    view: View  # has the pickles; the conversions are read as the run's scope has them
    pickles: list[str]
    conversions: list[str]


def beside_conversions(gate: Gate, scope: Scope, verdicts: Verdicts) -> Verdicts:
    """Fail each pickle whose conversion was made from other content, be it in scope or not."""
    models = []
    for view, pickles, conversions in _by_name(gate.project, scope):
        pickles = [path for path in pickles if not gate.policies.demands(path).exemption]
        conversions = [path for path in conversions if not gate.policies.demands(path).exemption]
        if pickles and conversions:
            models.append(_Model(view, pickles, conversions))
    if not models:
        return {}

    access = gate.access
    if access.fetch == "missing":
        access = access._replace(fetch="all")  # A conversion's suffix would have it passed over.
    gate = Gate(gate.project, gate.policies, access)  # whose warnings are not for the report
    paths = [path for model in models for path in (*model.pickles, *model.conversions)]
    scope.view.prefetch(paths, access)

    added: Verdicts = {}
    cache = _Cache(gate.project, scope.view)
    for model in models:
        key, stamp = cache.key_and_stamp(model)
        if stamp and cache.in_order.get(key) == stamp:
            continue
        troubles = list(_compare(gate, scope.view, model))
        for trouble in troubles:
            earlier = added.get(trouble.path) or verdicts.get(trouble.path)
            added[trouble.path] = _combined(earlier, trouble)
        if stamp and not troubles:
            cache.in_order[key] = stamp
    cache.save()
    return added


def _combined(earlier: Verdict | None, trouble: Verdict) -> Verdict:
    """A file's verdict so far, with what the comparison found."""
    if earlier is None or earlier.outcome == "skipped":
        return trouble
    if not trouble.findings:
        return earlier
    # It may differ both in the index and on disk, which is one finding.
    findings = tuple(dict.fromkeys([*trouble.findings, *earlier.findings]))
    return earlier._replace(outcome="failed", reason=None, findings=findings)


# Which files to look at


def _by_name(project: Project, scope: Scope) -> Iterator[_Model]:
    view = scope.view
    if scope.is_named:
        # The disk is asked first, which spares most runs a listing of the index.
        neighbours = _on_disk(project, set(map(_folder, scope.paths)))
        for model in _group(view, scope.paths, neighbours):
            yield model._replace(conversions=view.find_tracked(model.conversions))
        return

    conversions = view.tracked_with(SUFFIXES)
    folders = set(map(_folder, conversions))
    if view.is_recorded and (touched := folders.intersection(map(_folder, scope.paths))):
        # Of the pairs that git records, a change answers only for those that it touches.
        in_scope = set(scope.paths)
        neighbours = [path for path in view.tracked() if _folder(path) in touched]
        for model in _group(view, neighbours, conversions):
            if in_scope.intersection([*model.pickles, *model.conversions]):
                yield model
    if folders and not view.commit:
        disk = DiskView(project.root) if view.is_recorded else view
        yield from _group(disk, _on_disk(project, folders), conversions)


def _group(view: View, files: Iterable[str], neighbours: Iterable[str]) -> list[_Model]:
    """The files that may be pickles, with the neighbours that are named like their conversions."""
    models: dict[tuple[str, str], _Model] = {}
    for path in files:
        if not path.endswith(SUFFIXES) and not pointers.is_plainly_other(path):
            name = (_folder(path), model_of(path))
            models.setdefault(name, _Model(view, [], [])).pickles.append(path)
    folders = {folder for folder, _ in models}
    for path in neighbours:
        if path.endswith(SUFFIXES) and _folder(path) in folders:
            name = (_folder(path), model_of(path))
            if name in models:
                models[name].conversions.append(path)
    return [model for model in models.values() if model.conversions]


def _on_disk(project: Project, folders: Iterable[str]) -> list[str]:
    paths = []
    for folder in sorted(folders):
        with suppress(OSError):  # A sparse checkout leaves folders out.
            paths += [folder + name for name in sorted(os.listdir(project.location(folder)))]
    return paths


def _folder(path: str) -> str:
    """With its closing `/`, and empty at the root."""
    return path[: path.rfind("/") + 1]


# Comparing their content


def _compare(gate: Gate, view: View, model: _Model) -> Iterator[Verdict]:
    """A verdict for each pickle that differs, and for each file that could not be read."""
    pickles = [path for path in model.pickles if _may_be_pickle(model.view, path)]
    if not pickles:
        return
    openers = _openers(gate, view, model.conversions)
    sources = {}
    for path, open_conversion in openers.items():
        try:
            with open_conversion() as blob:
                source = provenance.read_provenance(path, blob)
        except NOT_OPENED as error:
            yield Verdict(path, "not_read", f"not read: {error}")
            continue
        if source:
            sources[path] = source

    def sha256(pickle: str) -> str:
        with model.view.open(pickle) as blob:
            pointer = pointers.parse_pointer(blob.read_at(0, pointers.HEAD_SIZE), blob.size())
        if pointer and pointer.sha256:
            return pointer.sha256
        with _open_here(gate.project, model.view, pickle) as blob:
            return blob.sha256()

    def has_same_tensors(pickle: str, paths: list[str]) -> bool:
        from picklegate.convert import conversion

        open_pickle = _openers(gate, model.view, [pickle])[pickle]
        with open_pickle() as blob:
            return conversion.has_same_tensors(blob, [openers[path] for path in paths])

    for pickle in pickles:
        name = os.path.basename(pickle)
        its_own = {path: source for path, source in sources.items() if source.is_about(name)}
        try:
            differing = provenance.made_from_other_content(
                its_own, partial(sha256, pickle), partial(has_same_tensors, pickle)
            )
        except NOT_OPENED as error:
            yield Verdict(pickle, "not_read", f"not read: {error}")
            continue
        if differing:
            finding = Finding("stale-conversion", _describe(gate.project, view, differing[0]))
            yield Verdict(pickle, "failed", findings=(finding,))


def _may_be_pickle(view: View, path: str) -> bool:
    try:
        with view.open(path) as blob:
            head = blob.read_at(0, sniff.HEAD_SIZE)
            is_pointer = pointers.parse_pointer(head, blob.size()) is not None
    except NOT_OPENED as error:
        return not isinstance(error, NotAFile)
    return is_pointer or sniff.may_hold_pickle(head, path)


def _openers(gate: Gate, view: View, paths: list[str]) -> dict[str, Callable[[], Blob]]:
    """A way to open each file's content. Judging it finds that, on the LFS server if need be."""
    verdicts = gate.judge_all(gate.jobs(view, paths))
    return {
        path: verdicts[path].reopen or partial(_open_here, gate.project, view, path)
        for path in paths
    }


def _open_here(project: Project, view: View, path: str) -> Blob:
    return pointers.open_content(view.open(path), path, project.repository)


def _describe(project: Project, view: View, conversion: str) -> str:
    """Say that the two differ, and who brought the conversion's content into the history."""
    detail = f"{os.path.basename(conversion)} was converted from other content of this name"
    index = project.git_view(view.commit)
    recorded = index.recorded(conversion)
    origin = recorded and index.repository.ask(
        *("log", "-1", "--no-show-signature", "--no-patch", "--date=short"),
        *("--decorate=short", "--format=%aN committed it on %ad%n%D"),
        # Moving the file does not count.
        *("--diff-filter=AM", "--find-renames=100%", f"--find-object={recorded.id}"),
        *(view.commit or "HEAD", "--"),
    )
    who_and_when, _, decorations = (origin or "").partition("\n")
    # Where a shallow clone's history is cut off, that commit seems to have added every file.
    if not origin or "grafted" in decorations.split(", "):
        return detail
    return f"{detail}; {who_and_when}"


# Saving work


class _Cache:
    """The models that were found in order, so that a large pickle is not hashed on every commit.

    Each is noted with a stamp of its files: git's ids, or else their `stat`. That only ever spares
    a comparison. A model that is not noted, or whose stamp has changed, is compared again.
    """

    def __init__(self, project: Project, view: View) -> None:
        import json
        import tempfile

        self._project = project
        self._view = view  # has the conversions
        git_dir = project.git_view().repository.git_dir
        self._location = os.path.join(git_dir, "picklegate-compared.json")
        self._saved: dict[str, str] = {}
        with suppress(*NOT_OPENED, ValueError, TypeError), open_regular(self._location) as file:
            self._saved = dict(json.loads(file.read_at(0, file.size())))
        self.in_order = dict(self._saved)

        # Within one tick of the disk's clock, a file can change again and keep its `stat`.
        self._now = 0
        with suppress(OSError), tempfile.TemporaryFile(dir=git_dir) as clock:
            self._now = os.fstat(clock.fileno()).st_mtime_ns

    def key_and_stamp(self, model: _Model) -> tuple[str, str | None]:
        key = repr((model.pickles[0], model.view.is_recorded, self._view.is_recorded))
        stamps = [self._stamp(model.view, path) for path in model.pickles]
        stamps += [self._stamp(self._view, path) for path in model.conversions]
        if None in stamps:
            return key, None
        return key, repr(stamps)

    def _stamp(self, view: View, path: str) -> tuple[object, ...] | None:
        if isinstance(view, GitView):
            return (path, view.recorded(path))
        try:
            status = os.stat(self._project.location(path))
        except OSError:
            return None
        if status.st_ctime_ns >= self._now:
            return None
        return (path, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)

    def save(self) -> None:
        if self.in_order == self._saved:
            return
        import json

        from picklegate import atomic

        with suppress(OSError):  # The next run then does the work again.
            atomic.write_bytes(self._location, json.dumps(self.in_order).encode())
