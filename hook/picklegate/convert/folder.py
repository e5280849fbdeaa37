"""A copy of a folder that is ready to upload, with each pickle converted that can be."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence

from picklegate.convert.advice.libraries import Loader
from picklegate.convert.advice.offers import Adviser, Offer, perform
from picklegate.convert.read.files import Files
from picklegate.convert.safetensors.write import OnBytes
from picklegate.core.errors import Refused, UserError
from picklegate.core.formats.contents import read_contents
from picklegate.core.records import Finding
from picklegate.sources import disk
from picklegate.sources.git.repository import Repository
from picklegate.sources.view import NOT_OPENED


class Export:
    """Lists the folder on creation. All paths start from the folder."""

    def __init__(self, folder: str, out: str, repository: Repository | None) -> None:
        self._folder, self._out = os.path.realpath(folder), os.path.realpath(out)
        if _is_within(self._out, self._folder):
            raise UserError(f"{out} is inside {folder}, which stays untouched; choose another `-o`")
        if os.path.lexists(out) and (not os.path.isdir(out) or os.listdir(out)):
            raise UserError(f"{out} exists; remove it, or choose a new folder with `-o`")
        self._files = Files(repository, self._folder)
        self.paths: list[str] = []
        self.converted: dict[Offer, list[str]] = {}  # each with its remarks
        self.copied: list[str] = []
        # These three give the reason for each path.
        self.links: dict[str, str] = {}
        self.left_out: dict[str, str] = {}
        self.pickles: dict[str, str] = {}
        for location in sorted(disk.walk(self._folder)):
            path = os.path.relpath(location, self._folder).replace(os.sep, "/")
            if reason := self._why_not_followed(location):
                self.links[path] = reason
            else:
                self.paths.append(path)
                self._files.watch(path)
        if self.links and not self.paths:
            raise UserError(
                f"{folder} holds only links, which are not followed; copy it with `cp -RL`, and"
                " convert the copy"
            )

    def write(self, findings: Mapping[str, Sequence[Finding]], on_bytes: OnBytes) -> None:
        """Fill a draft beside the output, then rename it. `findings` are the policy's."""
        offers = self._choose(findings)
        draft = f"{self._out}.{os.urandom(4).hex()}.tmp"
        try:
            os.makedirs(draft)
            for offer in offers:
                self._convert(offer, draft, on_bytes)
            self._copy_the_rest(findings, draft, on_bytes)
            self._files.require_unchanged(*self.paths)
            if os.path.isdir(self._out):
                os.rmdir(self._out)
            os.rename(draft, self._out)
        except OSError as error:
            raise UserError(
                f"cannot write the output: {error.strerror}; nothing was written"
            ) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def report(self, out: str) -> Iterator[str]:
        count = sum(len(offer.inputs) for offer in self.converted)
        yield f"Wrote {out}: {count:,} converted, {len(self.copied):,} copied"
        for offer, remarks in self.converted.items():
            names = ", ".join(map(os.path.basename, offer.outputs))
            yield f"  {offer.path} -> {names}" + f"  ({offer.why})" * (not offer.is_drop_in)
            yield from (f"      {line}" for line in remarks if not offer.is_equivalent)
        for heading, reasons in (
            ("Not followed:", self.links),
            ("Left out:", self.left_out),
            ("Pickles that remain:", self.pickles),
        ):
            if reasons:
                yield from ("", heading)
                yield from (f"  {path}: {reasons[path]}" for path in sorted(reasons))
        if not self.pickles:
            yield from ("", "No pickle remains.")

    def _why_not_followed(self, location: str) -> str | None:
        target = os.path.realpath(location)
        if target == location:
            return None
        inside = os.path.relpath(target, self._folder).split(os.sep)
        if not _is_within(target, self._folder) or ".git" in inside:
            return "a link that leaves the folder"
        return None if os.path.isfile(target) else "a link to a folder, or to nothing"

    def _choose(self, findings: Mapping[str, Sequence[Finding]]) -> list[Offer]:
        adviser, listed = Adviser(self._files, is_thorough=True), set(self.paths)
        offers: list[Offer] = []
        taken: set[str] = set()
        for path in self.paths:
            try:
                with self._files.open(path) as blob:
                    contents = read_contents(blob, path=path)
                    offer = adviser.consult(path, blob, contents, findings.get(path, ())).offer
            except NOT_OPENED as error:
                self.left_out[path] = getattr(error, "strerror", None) or str(error)
                continue
            if contents.has_pickle or contents.problems:
                self.pickles[path] = _why_kept(adviser.loaders.get(path), offer)
            if offer and (offer.is_drop_in or findings.get(path)) and not offer.in_the_way:
                touched = {*offer.inputs, *offer.outputs}
                if listed.issuperset(offer.inputs) and taken.isdisjoint(touched):
                    offers.append(offer)
                    taken |= touched
                elif offer not in offers and (twice := taken.intersection(offer.outputs)):
                    self.pickles[path] = f"another file converts to {min(twice)}; rename one"
        return offers

    def _convert(self, offer: Offer, draft: str, on_bytes: OnBytes) -> None:
        folder = os.path.join(draft, os.path.dirname(offer.path))
        try:
            self.converted[offer] = perform(offer, self._files, folder, on_bytes)
        except Refused as refusal:
            self.left_out |= dict.fromkeys(offer.inputs, refusal.args[0])
            return
        reasons = [self.pickles.pop(path, "") for path in offer.inputs]
        if not offer.is_pickle_free:
            reason = reasons[0] if offer.is_drop_in else "a torch file"
            self.pickles[offer.outputs[0]] = f"{reason}; rewritten to load with weights_only=True"

    def _copy_the_rest(
        self, findings: Mapping[str, Sequence[Finding]], draft: str, on_bytes: OnBytes
    ) -> None:
        done = {path for offer in self.converted for path in (*offer.inputs, *offer.outputs)}
        for path in self.paths:
            if path in done:
                continue
            if refusals := findings.get(path):
                rule, name = refusals[0].rule, refusals[0].name
                cause = f"the policy refuses it ({rule}: {name or refusals[0].detail})"
                self.left_out.setdefault(
                    path, ", and ".join(filter(None, (cause, self.pickles.get(path))))
                )
            if path in self.left_out:
                self.pickles.pop(path, None)
            else:
                self._copy(path, os.path.join(draft, path), on_bytes)

    def _copy(self, path: str, target: str, on_bytes: OnBytes) -> None:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with self._files.open(path) as blob, open(target, "xb") as file:
            for chunk in blob.chunks():
                on_bytes(file.write(chunk))
            file.flush()
            os.fsync(file.fileno())
        shutil.copymode(self._files.location(path), target)
        self.copied.append(path)


def _why_kept(loader: Loader | None, offer: Offer | None) -> str:
    if offer and offer.in_the_way:
        return f"{os.path.basename(offer.in_the_way[0])} is already there"
    if offer and not offer.is_drop_in:
        return "converting it would change how your code loads it"
    return (loader and loader.why_kept) or "no conversion stands in for it"


def _is_within(location: str, folder: str) -> bool:
    return os.path.join(location, "").startswith(os.path.join(folder, ""))
