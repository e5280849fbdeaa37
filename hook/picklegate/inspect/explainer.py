"""One file in detail: its pickles, the verdict on each global, and how torch would take it."""

from collections.abc import Callable
from typing import NamedTuple

from picklegate.convert.advice.offers import Adviser, Offer
from picklegate.convert.read.files import Files
from picklegate.core.blobs import Blob
from picklegate.core.formats.contents import read_contents
from picklegate.core.formats.scan import Place
from picklegate.core.judge import Verdict, verdicts
from picklegate.core.policy.match import Policies
from picklegate.core.records import Contents
from picklegate.core.sightings import Sighting
from picklegate.gate.project import Project
from picklegate.inspect.decompile import Decompiled, python_source
from picklegate.inspect.weights_only import Answer, ask
from picklegate.sources.pointers import open_content
from picklegate.sources.view import NOT_OPENED, View

_MOST_PICKLES = 200
_PROTO = 0x80


class PickleInfo(NamedTuple):
    """Where one of a file's pickles lies."""

    member: str | None
    offset: int
    size: int
    protocol: int | None  # None for 0 and 1, which do not declare themselves
    decompiled: Decompiled | None  # None unless it was asked for


class PlainCopy(NamedTuple):
    """How to write a copy of a file that torch loads with no allowlist."""

    command: str
    why: str
    is_drop_in: bool  # the code that loads the file needs no change


class Explanation(NamedTuple):
    """What `inspect` knows of a file beyond the gate's result. It is empty for one not read."""

    format: str | None = None
    pickles: tuple[PickleInfo, ...] = ()
    verdicts: tuple[tuple[Sighting, Verdict], ...] = ()
    weights_only: Answer | None = None
    plain_copy: PlainCopy | None = None


class Explainer:
    """Reads files again after the gate has judged them, this time keeping the details."""

    def __init__(
        self, project: Project, view: View, policies: Policies, command_for: Callable[[Offer], str]
    ) -> None:
        self._repository = project.repository
        self._view = view
        self._policies = policies
        self._adviser = Adviser(Files(project.repository, project.root, view), is_thorough=True)
        self._command_for = command_for

    def explain(self, path: str, *, decompile: bool) -> Explanation:
        try:
            with open_content(self._view.open(path), path, self._repository) as blob:
                return self._explain(path, blob, decompile=decompile)
        except NOT_OPENED:
            return Explanation()  # the gate's result already says why

    def _explain(self, path: str, blob: Blob, *, decompile: bool) -> Explanation:
        limits = self._policies.limits
        listing = _PickleListing(decompile=decompile)
        contents = read_contents(blob, limits, path=path, observer=listing.add)

        judged = verdicts(contents, path, self._policies)
        by_name = tuple(sorted(judged, key=lambda pair: pair[0].dotted))

        answer = ask(blob, contents, path, limits)
        plain_copy = None
        if answer and answer.verdict != "loads":
            plain_copy = self._plain_copy(path, blob, contents)
        return Explanation(contents.format, tuple(listing.pickles), by_name, answer, plain_copy)

    def _plain_copy(self, path: str, blob: Blob, contents: Contents) -> PlainCopy | None:
        offer = self._adviser.plain_copy(path, blob, contents)
        if offer is None or offer.in_the_way:
            return None
        return PlainCopy(self._command_for(offer), offer.why, offer.is_drop_in)


class _PickleListing:
    """Collects a file's pickles as the reader passes them, while their container is open."""

    def __init__(self, *, decompile: bool) -> None:
        self.pickles: list[PickleInfo] = []
        self._decompile = decompile

    def add(self, place: Place, blob: Blob, start: int, end: int) -> None:
        if len(self.pickles) >= _MOST_PICKLES:
            return
        first_opcode, argument = blob.read_at(start, 2)
        protocol = argument if first_opcode == _PROTO else None
        decompiled = None
        if self._decompile:
            decompiled = python_source(blob, start, end, pickles_before=len(self.pickles))
        self.pickles.append(PickleInfo(place.member, start, end - start, protocol, decompiled))
