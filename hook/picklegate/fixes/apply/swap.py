"""`fix --convert`: put conversions in the place of their pickles, and keep the originals."""

import os
import posixpath
import re
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from picklegate.convert.advice.offers import Adviser, Offer, perform
from picklegate.convert.read import naming
from picklegate.convert.read.files import Files
from picklegate.convert.safetensors import pair
from picklegate.convert.safetensors.write import OnBytes
from picklegate.core.errors import UserError
from picklegate.core.policy.match import Policies
from picklegate.fixes.apply.earlier import Earlier
from picklegate.fixes.apply.transaction import Transaction
from picklegate.fixes.shell import Shell
from picklegate.fixes.suggest.evidence import is_swap
from picklegate.gate.check import check_by
from picklegate.gate.project import Project
from picklegate.gate.runner import Opened
from picklegate.gate.scope import Scope
from picklegate.results import Access
from picklegate.sources.disk_view import DiskView

ATTRIBUTES = ".gitattributes"
_LFS = "filter=lfs diff=lfs merge=lfs -text"


class Swap(NamedTuple):
    offer: Offer
    earlier: tuple[str, ...]  # what this command wrote for the same model before
    unchanged: tuple[str, ...]  # those of them that could be written again, and need not be kept


class Swapper:
    def __init__(self, project: Project) -> None:
        self._project, self._git = project, project.git_view().repository
        self._home = os.path.join(self._git.common_dir, "picklegate")
        self._files, self._disk = Files(self._git, project.root), DiskView(project.root)
        self.earlier = Earlier(self._git.git_dir, self._files, self._disk)
        self.swaps: list[Swap] = []
        self.passed_over: list[str] = []
        self.originals: str | None = None

    def plan(self, paths: Sequence[str], policies: Policies) -> None:
        offers, shell, ignored = self._offers(paths, policies), Shell(self._project), []
        for offer in offers.values():
            written = self.earlier.outputs(offer.path)
            unchanged = self.earlier.unchanged(offer.path)
            ours = tuple(dict.fromkeys([*unchanged, *self.earlier.signed(offer.path)]))
            taken = [
                *offer.in_the_way,
                *self._disk.find([path for path in offer.outputs if path in written]),
                *offers.keys() & {naming.unsharded(offer.path)},
            ]
            if not written and not all(map(shell.is_addable, offer.inputs)):
                ignored.append(offer.path)
            elif theirs := [path for path in taken if path not in (*ours, *offer.inputs)]:
                stale = ", and is what loaders read" * theirs[0].endswith(".safetensors")
                self._pass_over(offer, f"{theirs[0]} is in the way{stale}; move or delete it first")
            elif any(os.path.islink(self._project.location(path)) for path in offer.inputs):
                self._pass_over(offer, "it is a link")
            else:
                self.swaps.append(Swap(offer, ours, tuple(unchanged)))
        if ignored:
            more = f" and {len(ignored) - 1:,} more" if ignored[1:] else ""
            self.passed_over.append(f"not converted, being ignored by git: {ignored[0]}{more}")

    def _offers(self, paths: Sequence[str], policies: Policies) -> dict[str, Offer]:
        adviser = Adviser(self._files, is_thorough=True)
        offers: dict[str, Offer] = {}

        def consider(opened: Opened) -> None:
            path, findings = opened.result.path, opened.result.findings
            offer = adviser.consult(path, opened.blob, opened.contents, findings).offer
            if offer and is_swap(offer, findings):
                offers[offer.path] = offer

        indexes = (path for path in paths if naming.is_index(path) and self.earlier.outputs(path))
        shards = [shard for index in indexes for shard in self.earlier.shards(index)]
        on_disk = Scope(self._disk, self._disk.find(list(dict.fromkeys([*paths, *shards]))))
        check_by(self._project, on_disk, policies, Access(allow_missing=True), consider)
        return offers

    def _pass_over(self, offer: Offer, cause: str) -> None:
        self.passed_over.append(f"{offer.path} was not converted: {cause}")

    def paths(self) -> list[str]:
        """Everything in the work tree that would change."""
        changed = [
            path for offer, old, _ in self.swaps for path in (*offer.inputs, *offer.outputs, *old)
        ]
        return list(dict.fromkeys(changed)) + [ATTRIBUTES] * bool(self.needing_lfs())

    def needing_lfs(self) -> list[str]:
        """The outputs that are not in Git LFS although their input is. JSON is better as text."""
        offers = [swap.offer for swap in self.swaps]
        asked = [path for offer in offers for path in (offer.inputs[0], *offer.outputs)]
        stdin = b"".join(os.fsencode(path) + b"\0" for path in asked)
        answer = self._git.attempt("check-attr", "--stdin", "-z", "filter", stdin=stdin).stdout
        filters = dict(zip(asked, answer.split(b"\0")[2::3], strict=True))
        return [
            path
            for offer in offers
            for path in offer.outputs
            if filters[offer.inputs[0]] == b"lfs" != filters[path] and not path.endswith(".json")
        ]

    def apply(self, change: Transaction, on_bytes: OnBytes) -> Iterator[str]:
        """Yields what the conversions have to say."""
        locate = self._project.location
        folders = [change.new_folder() for _ in self.swaps]
        for (offer, *_), folder in zip(self.swaps, folders, strict=True):
            signature = pair.signature(naming.unsharded(offer.path))
            remarks = perform(offer, self._files, folder, on_bytes, signature)
            yield from (f"{posixpath.basename(offer.path)}: {remark}" for remark in remarks)
        self._track_in_lfs(change)
        unique = time.strftime("%Y%m%d-%H%M%S-") + os.urandom(3).hex()
        self.originals = os.path.join(self._home, "originals", unique)
        for (offer, earlier, unchanged), folder in zip(self.swaps, folders, strict=True):
            self._files.require_unchanged(*offer.inputs)
            for path in self._disk.find(
                list(dict.fromkeys((*offer.inputs, *offer.outputs, *earlier)))
            ):
                is_ours = path in unchanged and path not in offer.inputs
                keep_in = change.new_folder() if is_ours else self.originals
                change.move(locate(path), os.path.join(keep_in, path))
            for path in offer.outputs:
                change.move(os.path.join(folder, posixpath.basename(path)), locate(path))
            self.earlier.add(offer.path, (p for p in offer.outputs if p not in offer.inputs))
        self.earlier.save(change)

    def _track_in_lfs(self, change: Transaction) -> None:
        if not (paths := self.needing_lfs()):
            return
        location = self._project.location(ATTRIBUTES)
        if os.path.islink(location):
            raise UserError(f"{ATTRIBUTES} is a link, which git ignores; make it a file")
        change.will_edit(location)
        with open(location, "a+b") as file:
            file.seek(0)
            is_open_line = file.read()[-1:] not in (b"", b"\n")
            lines = (f"{_attributes_pattern(path)} {_LFS}\n" for path in paths)
            file.write(os.fsencode("\n" * is_open_line + "".join(lines)))
        if overridden := self.needing_lfs():
            raise UserError(
                f"another attributes file keeps {overridden[0]} out of Git LFS; edit it"
            )


def _attributes_pattern(path: str) -> str:
    """One path exactly, since a wider pattern could move other tracked files into LFS."""
    escaped = re.sub(r"[*?[\\]", r"\\\g<0>", path)
    return "/" + re.sub(r"[\x00-\x20]", lambda m: "[[:space:]]" if m[0] == " " else "?", escaped)
