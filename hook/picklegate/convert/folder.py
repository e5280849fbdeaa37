"""`convert FOLDER`: a copy of a folder that is ready to upload, with its pickles converted.

A file is converted if that needs no change of code, or if the policy refuses it as it is. The rest
is copied, except what the policy refuses and what is damaged.

A pickle may lie beside its own conversion. If they differ, nothing tells which is wanted, so
neither is copied. If they agree, the pickle is left out, unless the conversion cannot stand in for
it, as the state dict of a whole module cannot.

The promise is `Export.loads_as_source`: if that holds, whatever loaded the folder loads the copy
the same. The source is never written to, and the copy appears whole or not at all.
"""

import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import IO

from picklegate import atomic, provenance
from picklegate.convert import naming
from picklegate.convert.conversion import Settings, cannot_write, has_same_tensors
from picklegate.convert.inputs import Files
from picklegate.convert.offers import Adviser, Offer, perform
from picklegate.convert.restore import HEADER_KEY
from picklegate.convert.strided import OnBytes
from picklegate.core.errors import Refused, UserError
from picklegate.core.formats.contents import read_contents
from picklegate.core.policy.paths import folded
from picklegate.core.records import Finding
from picklegate.provenance import Provenance
from picklegate.results import Verdict
from picklegate.sources import disk, hub_cache
from picklegate.sources.git import Repository
from picklegate.sources.view import NOT_OPENED

# Takes the name of a command, such as "fix", and some of the folder's paths. Returns a shell line.
Command = Callable[[str, Sequence[str]], str]

_FORCED = "The policy refuses these, so they were converted. Code that loads them must change:"
_ALLOW_TO_KEEP = "Only for files that you trust: to keep them, allow their names and convert again:"


class Export:
    """Lists the folder on creation, and says after `write` what became of each file.

    All paths start from the folder.
    """

    def __init__(self, folder: str, out: str, repository: Repository | None) -> None:
        _require_free(out, folder)
        self._out = out
        self._files = Files(repository, os.path.realpath(folder))
        self._findings: dict[str, tuple[Finding, ...]] = {}  # of the files that the policy refuses
        self._agreeing: dict[str, str] = {}  # pickles, each with a conversion of this very content
        self._copied = 0
        self._converted: dict[Offer, list[str]] = {}  # each with its remarks
        self._replaced: set[str] = set()  # the inputs of those
        # These give the reason for each path.
        self._left_out: dict[str, str] = {}
        self._needless: dict[str, str] = {}  # left out too, and no loader misses them
        self._pickles: dict[str, str] = {}  # in the copy
        self._not_read: dict[str, str] = {}  # in the copy, and able to hold pickles

        self.paths = list(self._list(os.path.realpath(folder)))
        if self._left_out and not self.paths:
            raise UserError(
                f"{folder} holds only links, which are not followed; copy it with `cp -RL`, and"
                " convert the copy"
            )
        self._taken = {folded(path): path for path in self.paths}  # the names in the copy

    @property
    def loads_as_source(self) -> bool:
        return not self._left_out and all(offer.is_drop_in for offer in self._converted)

    def write(self, verdicts: Mapping[str, Verdict], on_bytes: OnBytes) -> None:
        """Fill a draft folder beside the output, and then rename it.

        `verdicts` are the gate's, each with its worst finding first.
        """
        self._findings = {path: each.findings for path, each in verdicts.items() if each.findings}
        pickles = list(self._pickles_among(verdicts))
        self._compare_with_conversions([verdict.path for verdict in pickles])
        adviser = Adviser(self._files, is_thorough=True)
        out = os.path.realpath(self._out)
        draft = atomic.draft_for(out)
        try:
            self._make_folder(draft, "")
            for verdict in pickles:
                if not self._is_settled(verdict.path):
                    self._convert(verdict, adviser, draft, on_bytes)
            for path in self.paths:
                if not self._is_settled(path):
                    self._copy(path, draft, on_bytes)
            self._files.require_unchanged(*self.paths)
            if os.path.isdir(out):
                os.rmdir(out)
            os.rename(draft, out)
        except OSError as error:
            raise cannot_write(error) from None
        finally:
            for location in disk.walk(draft):
                with suppress(OSError):
                    atomic.remove(location)  # On Windows, `rmtree` leaves read-only files.
            shutil.rmtree(draft, ignore_errors=True)

    def _is_settled(self, path: str) -> bool:
        return path in self._left_out or path in self._needless or path in self._replaced

    # Looking at the source

    def _list(self, folder: str) -> Iterator[str]:
        """The copy is made to be published, so a link must not bring a private file into it."""
        for location in sorted(disk.walk(folder)):
            path = os.path.relpath(location, folder).replace(os.sep, "/")
            target = os.path.realpath(location)
            is_plain = target == location or hub_cache.leads_into_own_blobs(location)
            if any(map(atomic.is_draft, path.split("/"))):
                self._needless[path] = "a run that was killed left it unfinished"
            elif not os.path.exists(location):
                self._needless[path] = "a link to nothing"
            elif not is_plain and _is_private(target, folder):
                self._left_out[path] = "a link that leaves the folder, and so is not followed"
            elif not is_plain and os.path.isdir(target):
                self._left_out[path] = "a link to a folder, which is not followed"
            else:
                self._files.watch(path)
                yield path

    def _pickles_among(self, verdicts: Mapping[str, Verdict]) -> Iterator[Verdict]:
        """The pickles and the damaged files, with the paths that they have here."""
        for path in self.paths:
            verdict = verdicts[path]
            contents = verdict.contents
            try:
                with self._files.open(path) as blob:
                    if verdict.outcome in ("excluded", "trusted"):  # so the gate did not read it
                        contents = read_contents(blob, path=path)
            except NOT_OPENED as error:
                self._left_out[path] = getattr(error, "strerror", None) or str(error)
                continue
            if contents.not_read:
                self._not_read[path] = contents.not_read
            elif contents.problems:
                self._not_read[path] = contents.problems[0].detail
            if contents.has_pickle or contents.problems:
                reopen = partial(self._files.open, path)
                yield verdict._replace(path=path, contents=contents, reopen=reopen)

    def _compare_with_conversions(self, pickles: Sequence[str]) -> None:
        """Note which pickles agree with their conversions. Where they differ, leave out both."""
        candidates: dict[str, list[str]] = {}
        for path in self.paths:
            if path.lower().endswith(provenance.SUFFIXES):
                candidates.setdefault(_family(path), []).append(path)
        shards_by_model: dict[str, list[str]] = {}
        for path in pickles:
            shards_by_model.setdefault(self._files.find_index(path) or path, []).append(path)

        for model, shards in shards_by_model.items():
            conversions = {}
            for path in candidates.get(_family(shards[0]), ()):
                made_from = self._files.provenance_of(path)
                if made_from and any(made_from.is_about(os.path.basename(each)) for each in shards):
                    conversions[path] = made_from
            if not conversions:
                continue
            name = os.path.basename(next(iter(conversions)))
            if all(self._agrees(shard, conversions) for shard in shards):
                self._agreeing |= dict.fromkeys(shards, name)
            else:
                reason = (
                    f"{os.path.basename(model)} and its conversion {name} differ;"
                    " move the one that you do not want out of the folder"
                )
                both = [*shards, model, *conversions]
                for path in conversions:
                    if HEADER_KEY in self._files.read_json(naming.json_file(path)):
                        both.append(naming.json_file(path))
                    both.append(self._files.find_index(path) or path)
                self._left_out |= dict.fromkeys(both, reason)
                for path in both:
                    self._findings.pop(path, None)  # No edit of the policy would keep them.

    def _agrees(self, pickle: str, conversions: Mapping[str, Provenance]) -> bool:
        name = os.path.basename(pickle)
        own = {path: each for path, each in conversions.items() if each.is_about(name)}
        with self._files.open(pickle) as blob:

            def has_its_tensors(paths: Sequence[str]) -> bool:
                return has_same_tensors(blob, [partial(self._files.open, path) for path in paths])

            differing = provenance.made_from_other_content(own, blob.sha256, has_its_tensors)
        return bool(own) and not differing

    # Filling the copy

    def _convert(self, verdict: Verdict, adviser: Adviser, draft: str, on_bytes: OnBytes) -> None:
        """Convert a pickle if that is called for. If one remains, note why."""
        _, offer = adviser.advise(verdict)
        obstacle = offer and self._obstacle(offer)
        has_drop_in = offer and offer.is_drop_in and not obstacle
        if not has_drop_in and self._leave_out_if_converted(verdict, adviser):
            return

        why_kept = "converting it would change how your code loads it"
        if verdict.findings:
            why_kept = "no conversion can take its place"
        why_kept = adviser.why_kept(verdict) or why_kept
        if offer is None or obstacle:
            if verdict.contents.has_pickle:
                self._pickles[verdict.path] = obstacle or why_kept
            return

        folder = self._make_folder(draft, os.path.dirname(offer.path))
        try:
            self._converted[offer] = perform(offer, self._files, folder, on_bytes)
        except Refused as refusal:
            reason = refusal.args[0].removesuffix("; nothing was written")
            self._left_out |= dict.fromkeys(offer.inputs, reason)
            return
        self._replaced.update(offer.inputs)
        self._taken |= {folded(path): path for path in offer.outputs}
        for path in offer.inputs:
            self._pickles.pop(path, None)
        if offer.settings.to == "torch":
            reason = "rewritten to load with weights_only=True"
            if offer.is_drop_in and not verdict.findings:
                reason = f"{why_kept}; {reason}"
            self._pickles[offer.outputs[0]] = reason

    def _leave_out_if_converted(self, verdict: Verdict, adviser: Adviser) -> bool:
        """Leave out a pickle if a conversion that is here can stand in for it, and say if so."""
        name = self._agreeing.get(verdict.path)
        if name is None:
            return False
        is_plain = name.endswith(provenance.PLAIN_TORCH_SUFFIX)
        offer = adviser.attempt(verdict, Settings("torch" if is_plain else "safetensors"))
        if offer is None or offer.covers != "everything":
            return False
        if not all(folded(path) in self._taken for path in offer.outputs):
            return False  # A part of it, such as the JSON, is missing.
        self._needless |= dict.fromkeys(offer.inputs, "its conversion takes its place")
        return True

    def _obstacle(self, offer: Offer) -> str | None:
        if offer.covers == "less":
            return "its conversion may leave out tensors, so it is not made unasked"
        for path in filter(self._is_settled, offer.inputs):
            return f"{os.path.basename(path)} is left out"
        for path in (*offer.outputs, *offer.in_the_way):
            other = self._taken.get(folded(path))
            if other is None or path in offer.inputs:
                continue
            if other in self.paths:
                return f"{os.path.basename(other)} is already there"
            return f"another file converts to {other}; rename one"
        return None

    def _copy(self, path: str, draft: str, on_bytes: OnBytes) -> None:
        """Copy a file as it is, unless the policy refuses it."""
        if path in self._findings:
            finding = self._findings[path][0]
            cause = ": ".join(filter(None, [finding.rule, finding.name or finding.detail]))
            reason = f"the policy refuses it ({cause})"
            if path in self._pickles:
                reason += f", and {self._pickles.pop(path)}"
            if finding.rule == "unreadable":
                reason = f"it cannot be read: {finding.detail}"
            self._left_out[path] = reason
            return

        def write(file: IO[bytes]) -> None:
            with self._files.open(path) as blob:
                for chunk in blob.chunks():
                    on_bytes(file.write(chunk))

        self._make_folder(draft, os.path.dirname(path))
        mode = self._files.shared_permissions([path])
        atomic.write_files({os.path.join(draft, path): write}, mode=mode)
        self._copied += 1

    def _make_folder(self, draft: str, path: str) -> str:
        """Make a folder of the copy, no more open to other users than the source's is."""
        location = os.path.join(draft, path)
        if not os.path.isdir(location):
            if path:
                self._make_folder(draft, os.path.dirname(path))
            mode = atomic.permissions_of(self._files.location(path))
            os.makedirs(location, mode | stat.S_IRWXU)
        return location

    # The report

    def report(self, command: Command, *, can_allow: bool) -> Iterator[str]:
        """What became of the files. Those that the user must act on come last.

        `can_allow` says whether an edit of the policy would count in the next run.
        """
        yield f"Wrote {self._out}: {len(self._replaced):,} converted, {self._copied:,} copied"
        for offer in self._converted:
            if offer.is_drop_in:
                yield from self._describe(offer)

        not_read = {path: why for path, why in self._not_read.items() if not self._is_settled(path)}
        yield from _section("Not needed in the copy:", self._needless)
        yield from _section("Left out:", self._left_out)
        yield from self._how_to_keep(list(self._left_out), command, can_allow)
        yield from _section("Not read in full, though they can hold pickles:", not_read)
        yield from _section("Pickles that remain:", self._pickles)
        if not self._pickles:
            yield ""
            yield "No other file holds a pickle." if not_read else "No pickle remains."

        changed = [offer for offer in self._converted if not offer.is_drop_in]
        if changed:
            yield from ("", _FORCED)
        for offer in changed:
            yield from self._describe(offer)
        inputs = [path for offer in changed for path in offer.inputs]
        yield from self._how_to_keep(inputs, command, can_allow)

    def _describe(self, offer: Offer) -> Iterator[str]:
        names = ", ".join(os.path.basename(path) for path in offer.outputs)
        yield f"  {offer.path} -> {names}"
        reads_the_same = offer.is_in_place and offer.is_drop_in
        if not reads_the_same:
            for line in (*self._converted[offer], *offer.code_changes):
                yield f"      {line}"

    def _how_to_keep(self, paths: list[str], command: Command, can_allow: bool) -> Iterator[str]:
        """How to get the policy to pass those of the files that it refuses."""
        allowable = []
        others = []
        for path in sorted(paths):
            rules = {finding.rule for finding in self._findings.get(path, ())}
            if can_allow and rules == {"not-allowed"}:
                allowable.append(path)
            elif rules:
                others.append(path)
        if allowable:
            yield f"  {_ALLOW_TO_KEEP}"
            yield f"      {command('fix', allowable)}"
        if others:
            yield "  A file is copied as it is only if the policy passes it. For the details, run:"
            yield f"      {command('check', others)}"


def _section(heading: str, reasons: Mapping[str, str]) -> Iterator[str]:
    if reasons:
        yield from ("", heading)
    for path in sorted(reasons):
        yield f"  {path}: {reasons[path]}"


def _family(path: str) -> str:
    """What a pickle's path has in common with those of its conversions."""
    return naming.beside(path, provenance.model_of(os.path.basename(path)))


def _require_free(out: str, folder: str) -> None:
    """Refuse an output folder that holds anything, or that would be a part of the source."""
    if _is_within(out, folder):
        raise UserError(f"{out} is inside {folder}, which stays untouched; choose another `-o`")
    cached = hub_cache.repository_folder(folder)
    is_among_blobs = cached and _is_within(out, os.path.join(os.path.dirname(cached), "blobs"))
    if is_among_blobs or hub_cache.repository_folder(out):
        raise UserError(f"{out} is in the Hub's cache, which stays untouched; choose another `-o`")
    is_empty_folder = os.path.isdir(out) and not os.listdir(out)
    if os.path.lexists(out) and not is_empty_folder:
        raise UserError(f"{out} exists; remove it, or choose a new folder with `-o`")


def _is_private(target: str, folder: str) -> bool:
    """Whether a link's target is outside what the user means to publish."""
    path = disk.relative_path(target, folder)
    return not disk.is_inside(path) or ".git" in folded(path).split("/")


def _is_within(location: str, folder: str) -> bool:
    """The file system is asked, since it may ignore case."""
    return disk.is_inside(disk.relative_path(os.path.realpath(location), os.path.realpath(folder)))
