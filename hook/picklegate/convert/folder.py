"""`convert FOLDER`: a copy of a folder that is ready to upload, with its pickles converted.

A file is converted if that needs no change of code, or if the policy refuses it as it is. The rest
is copied, except what the policy refuses, what is damaged, and weights that may be stale.

The promise is `Export.loads_as_source`: if that holds, whatever loaded the folder loads the copy
the same. The source is never written to, and the copy appears whole or not at all.
"""

import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, NamedTuple

from picklegate import atomic
from picklegate.convert.advice.offers import Advice, Adviser, Offer, perform
from picklegate.convert.advice.trials import ruling_of
from picklegate.convert.conversion import cannot_write
from picklegate.convert.inputs import Files
from picklegate.convert.read import naming
from picklegate.convert.stale import Twins, later_conversion
from picklegate.convert.to_safetensors import OnBytes
from picklegate.core.errors import Refused, UserError
from picklegate.core.formats.contents import read_contents
from picklegate.core.records import Finding
from picklegate.sources import disk, hub_cache
from picklegate.sources.git.repository import Repository
from picklegate.sources.view import NOT_OPENED

Findings = Mapping[str, Sequence[Finding]]  # the policy's, by path


class Export:
    """Lists the folder on creation, and says after `write` what became of each file.

    All paths start from the folder.
    """

    def __init__(self, folder: str, out: str, repository: Repository | None) -> None:
        require_free(out, folder)
        listing = list_folder(folder)
        self._out = os.path.realpath(out)
        self._files = Files(repository, os.path.realpath(folder))
        self._superseded: set[str] = set()  # earlier conversions of what is converted anew
        self.paths = listing.paths
        self.findings: Findings = {}
        self.converted: dict[Offer, list[str]] = {}  # each with its remarks
        self.copied: list[str] = []
        # These give the reason for each path.
        self.links = listing.links  # not followed
        self.left_out: dict[str, str] = {}
        self.pickles: dict[str, str] = {}  # in the copy
        self.unopened: dict[str, str] = {}  # in the copy, and of a format that can hold pickles

        for path in self.paths:
            self._files.watch(path)

    @property
    def loads_as_source(self) -> bool:
        # A link to nothing was of no use in the source either.
        lost_links = [path for path in self.links if os.path.exists(self._files.location(path))]
        needs_changes = any(not offer.is_drop_in for offer in self.converted)
        return not (self.left_out or lost_links or needs_changes)

    def write(self, findings: Findings, on_bytes: OnBytes) -> None:
        """Fill a draft folder beside the output, and then rename it."""
        self.findings = findings
        offers = self._choose(self._consult())
        draft = f"{self._out}.{os.urandom(4).hex()}.tmp"
        try:
            self._make_folder(draft, "")
            for offer in offers:
                self._convert(offer, draft, on_bytes)
            self._copy_the_rest(draft, on_bytes)
            self._files.require_unchanged(*self.paths)
            if os.path.isdir(self._out):
                os.rmdir(self._out)
            os.rename(draft, self._out)
        except OSError as error:
            raise cannot_write(error) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _consult(self) -> dict[str, Advice]:
        """Read every file, and get the advice on those that hold a pickle or are damaged."""
        adviser = Adviser(self._files, is_thorough=True)
        advice_by_path = {}
        for path in self.paths:
            try:
                with self._files.open(path) as blob:
                    contents = read_contents(blob, path=path)
                    if contents.has_pickle or contents.problems:
                        findings = self.findings.get(path, ())
                        advice_by_path[path] = adviser.consult(
                            path, blob, contents, findings, self._allows_pickle
                        )
                    elif contents.unopened:
                        self.unopened[path] = contents.unopened
            except NOT_OPENED as error:
                self.left_out[path] = getattr(error, "strerror", None) or str(error)
        return advice_by_path

    def _allows_pickle(self, path: str) -> bool:
        return not ruling_of(self.findings.get(path, ())).forbids_pickles

    def _choose(self, advice_by_path: Mapping[str, Advice]) -> list[Offer]:
        """Pick the offers to perform. Each pickle gets the reason to give if it stays one."""
        twins = Twins(self.paths, self._files)
        chosen: dict[str, Offer] = {}  # by input and by output
        for path, advice in advice_by_path.items():
            self.pickles[path] = advice.why_kept or self._usual_reason(path)
            offer = advice.offer
            if offer is None or chosen.get(path) == offer:
                continue
            replaced = _earlier_conversions(offer, twins)
            obstacle = self._obstacle(offer, replaced, chosen)
            if obstacle:
                self.pickles[path] = obstacle
                continue
            existing = list(filter(self._files.exists, (*replaced, *offer.outputs)))
            later = later_conversion(offer, existing, self._files)
            if later:
                self._leave_out_both(offer.path, later, [*offer.inputs, *existing])
                continue
            chosen |= dict.fromkeys((*offer.inputs, *offer.outputs), offer)
            self._superseded.update(replaced)

        self._leave_out_stale_weights(twins)
        return [
            offer
            for offer in dict.fromkeys(chosen.values())
            if self.left_out.keys().isdisjoint(offer.inputs)
        ]

    def _usual_reason(self, path: str) -> str:
        if self.findings.get(path):
            return "no conversion can take its place"
        return "converting it would change how your code loads it"

    def _obstacle(
        self, offer: Offer, replaced: Sequence[str], chosen: Mapping[str, Offer]
    ) -> str | None:
        """Why an offer is not performed. The files in `replaced` are not in its way."""
        if not offer.keeps_weights:
            return "its conversion may leave out tensors, so it is not made unasked"
        for path in offer.in_the_way:
            if path not in replaced:
                return f"{os.path.basename(path)} is already there"
        for path in offer.inputs:
            if path in self.links:
                return f"{os.path.basename(path)} is a link that is not followed"
        for path in offer.outputs:
            if path in chosen:
                return f"another file converts to {path}; rename one"
        return None

    def _leave_out_stale_weights(self, twins: Twins) -> None:
        pickles_by_model: dict[str, list[str]] = {}
        for path in self.pickles:
            model = naming.find_index(path, self._files) or path
            pickles_by_model.setdefault(model, []).append(path)

        for model, pickles in pickles_by_model.items():
            twin = twins.of(model)
            if twin is None or self._superseded.issuperset(twin.paths):
                continue
            if not twins.differs(model, twin):
                continue
            if twin.is_ours and not self._files.written_since(pickles, twin.paths):
                name = os.path.basename(model)
                reason = f"it is stale: {name} was saved again after this was converted from it"
                self.left_out |= dict.fromkeys(twin.paths, reason)
            else:
                self._leave_out_both(model, twin.paths[-1], [*twin.paths, *pickles, model])

    def _leave_out_both(self, model: str, other: str, paths: Sequence[str]) -> None:
        """Where either of two files may be the stale one, only the user can choose."""
        names = f"{os.path.basename(model)} and {os.path.basename(other)}"
        reason = f"{names} hold different weights or settings; remove the stale one"
        self.left_out |= dict.fromkeys(paths, reason)

    def _convert(self, offer: Offer, draft: str, on_bytes: OnBytes) -> None:
        folder = self._make_folder(draft, os.path.dirname(offer.path))
        try:
            self.converted[offer] = perform(offer, self._files, folder, on_bytes)
        except Refused as refusal:
            reason = refusal.args[0].removesuffix("; nothing was written")
            self.left_out |= dict.fromkeys(offer.inputs, reason)
            return
        why_kept = self.pickles.get(offer.path)
        for path in offer.inputs:
            self.pickles.pop(path, None)
        if not offer.is_pickle_free:
            reason = "rewritten to load with weights_only=True"
            if offer.is_drop_in and not self.findings.get(offer.path):
                reason = f"{why_kept}; {reason}"
            self.pickles[offer.outputs[0]] = reason

    def _copy_the_rest(self, draft: str, on_bytes: OnBytes) -> None:
        done = set(self._superseded)
        for offer in self.converted:
            done.update(offer.inputs, offer.outputs)
        for path in self.paths:
            if path in done:
                continue
            if self.findings.get(path):
                self.left_out.setdefault(path, self._why_refused(path))
            if path not in self.left_out:
                self._copy(path, draft, on_bytes)
        for path in self.left_out:
            self.pickles.pop(path, None)
            self.unopened.pop(path, None)

    def _why_refused(self, path: str) -> str:
        finding = self.findings[path][0]
        if finding.rule == "unreadable":
            return f"it cannot be read: {finding.detail}"
        reason = f"the policy refuses it ({finding.rule}"
        if finding.name or finding.detail:
            reason += f": {finding.name or finding.detail}"
        reason += ")"
        if path in self.pickles:
            reason += f", and {self.pickles[path]}"
        return reason

    def _copy(self, path: str, draft: str, on_bytes: OnBytes) -> None:
        def write(file: IO[bytes]) -> None:
            with self._files.open(path) as blob:
                for chunk in blob.chunks():
                    on_bytes(file.write(chunk))

        self._make_folder(draft, os.path.dirname(path))
        mode = self._files.shared_permissions([path])
        atomic.write_files({os.path.join(draft, path): write}, mode=mode)
        self.copied.append(path)

    def _make_folder(self, draft: str, path: str) -> str:
        """Make a folder of the copy, no more open to other users than the source's is."""
        location = os.path.join(draft, path)
        if not os.path.isdir(location):
            if path:
                self._make_folder(draft, os.path.dirname(path))
            mode = atomic.permissions_of(self._files.location(path))
            os.makedirs(location, mode | stat.S_IRWXU)
        return location


def _earlier_conversions(offer: Offer, twins: Twins) -> Sequence[str]:
    """The files in the source that an offer's outputs take the place of."""
    if not offer.is_pickle_free:
        return offer.in_the_way  # only we call a file `NAME.plain.pt`
    twin = twins.of(offer.path)
    if twin and twin.is_ours:
        return twin.paths
    return ()


class Listing(NamedTuple):
    """A folder's files, by their paths from that folder."""

    paths: list[str]
    links: dict[str, str]  # those that are not followed, each with the reason


def list_folder(folder: str) -> Listing:
    real_folder = os.path.realpath(folder)
    listing = Listing([], {})
    for location in sorted(disk.walk(real_folder)):
        path = os.path.relpath(location, real_folder).replace(os.sep, "/")
        reason = _why_not_followed(location, real_folder)
        if reason:
            listing.links[path] = reason
        else:
            listing.paths.append(path)
    if listing.links and not listing.paths:
        raise UserError(
            f"{folder} holds only links, which are not followed; copy it with `cp -RL`, and"
            " convert the copy"
        )
    return listing


def require_free(out: str, folder: str) -> None:
    """Refuse an output folder that holds anything, or that would be a part of the source."""
    if _is_within(os.path.realpath(out), os.path.realpath(folder)):
        raise UserError(f"{out} is inside {folder}, which stays untouched; choose another `-o`")
    if _is_in_the_cache_of(folder, out):
        raise UserError(f"{out} is in the Hub's cache, which stays untouched; choose another `-o`")
    is_empty_folder = os.path.isdir(out) and not os.listdir(out)
    if os.path.lexists(out) and not is_empty_folder:
        raise UserError(f"{out} exists; remove it, or choose a new folder with `-o`")


def _why_not_followed(location: str, real_folder: str) -> str | None:
    """The copy is made to be published, so a link must not bring a private file into it."""
    target = os.path.realpath(location)
    if target == location or hub_cache.leads_into_own_blobs(location):
        return None
    is_in_git_directory = ".git" in os.path.relpath(target, real_folder).split(os.sep)
    if not _is_within(target, real_folder) or is_in_git_directory:
        return "a link that leaves the folder"
    if not os.path.isfile(target):
        return "a link to a folder, or to nothing"
    return None


def _is_in_the_cache_of(folder: str, out: str) -> bool:
    cached_repository = hub_cache.repository_folder(folder)
    if cached_repository is None:
        return False
    shared_blobs = os.path.join(os.path.dirname(cached_repository), "blobs")
    return bool(hub_cache.repository_folder(out)) or _is_within(os.path.realpath(out), shared_blobs)


def _is_within(location: str, folder: str) -> bool:
    return os.path.join(location, "").startswith(os.path.join(folder, ""))


# Takes the name of a command, such as "fix", and some of the folder's paths. Returns a shell line.
Command = Callable[[str, Sequence[str]], str]


def lines(export: Export, out: str, command: Command) -> Iterator[str]:
    count = sum(len(offer.inputs) for offer in export.converted)
    yield f"Wrote {out}: {count:,} converted, {len(export.copied):,} copied"
    for offer in export.converted:
        if offer.is_drop_in:
            yield from _conversion(offer, export)

    yield from _section("Not followed, and so missing from the copy:", export.links)
    yield from _section("Left out:", export.left_out)
    yield from _how_to_keep(list(export.left_out), export, command)
    yield from _section("Not opened, though such files can hold pickles:", export.unopened)
    yield from _section("Pickles that remain:", export.pickles)
    if not export.pickles:
        yield ""
        if export.unopened:
            yield "No other file holds a pickle."
        else:
            yield "No pickle remains."

    needing_changes = [offer for offer in export.converted if not offer.is_drop_in]
    if needing_changes:
        yield ""
        yield "The policy refuses these, so they were converted. Code that loads them must change:"
    for offer in needing_changes:
        yield from _conversion(offer, export)
    inputs = [path for offer in needing_changes for path in offer.inputs]
    yield from _how_to_keep(inputs, export, command)


def _conversion(offer: Offer, export: Export) -> Iterator[str]:
    names = ", ".join(os.path.basename(path) for path in offer.outputs)
    yield f"  {offer.path} -> {names}"
    reads_the_same = offer.is_in_place and offer.is_drop_in
    if not reads_the_same:
        for line in (*export.converted[offer], *offer.code_changes):
            yield f"      {line}"


def _section(heading: str, reasons: Mapping[str, str]) -> Iterator[str]:
    if reasons:
        yield ""
        yield heading
    for path in sorted(reasons):
        yield f"  {path}: {reasons[path]}"


def _how_to_keep(paths: Sequence[str], export: Export, command: Command) -> Iterator[str]:
    """How to get the policy to pass those of the files that it refuses."""
    allowable = []
    others = []
    for path in sorted(paths):
        rules = {finding.rule for finding in export.findings.get(path, ())}
        if rules == {"not-allowed"}:
            allowable.append(path)
        elif rules:
            others.append(path)
    if allowable:
        yield "  Only for files that you trust: to keep them, allow their names and convert again:"
        yield f"      {command('fix', allowable)}"
    if others:
        yield "  A file is copied as it is only if the policy passes it. For the details, run:"
        yield f"      {command('check', others)}"
