"""`convert FOLDER`: a copy of a folder that is ready to upload, with its pickles converted.

A file is converted if that needs no change of code, or if the policy refuses it as it is. The rest
is copied, except what the policy refuses, what is damaged, and weights that may be stale.

The promise is `Export.loads_as_source`: if that holds, whatever loaded the folder loads the copy
the same. The source is never written to, and the copy appears whole or not at all.
"""

import os
import shutil
import stat
from collections.abc import Mapping, Sequence
from typing import IO

from picklegate import atomic
from picklegate.convert.advice.offers import Advice, Adviser, Offer, perform
from picklegate.convert.advice.trials import ruling_of
from picklegate.convert.conversion import cannot_write
from picklegate.convert.folder_listing import list_folder, require_free
from picklegate.convert.read import naming
from picklegate.convert.read.files import Files
from picklegate.convert.safetensors.write import OnBytes
from picklegate.convert.stale import Twins, later_conversion
from picklegate.core.errors import Refused
from picklegate.core.formats.contents import read_contents
from picklegate.core.records import Finding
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
