"""One file in detail: its pickles, the verdict on each global, and how torch would take it."""

from collections.abc import Callable
from typing import NamedTuple

from picklegate.convert.advice.offers import Adviser, Offer
from picklegate.convert.read.files import Files
from picklegate.core.blobs import Blob
from picklegate.core.formats.contents import read_contents
from picklegate.core.formats.scan import Place
from picklegate.core.judge import Verdict, decide
from picklegate.core.policy.match import Policies
from picklegate.core.sightings import Sighting
from picklegate.explain.decompile import Decompiled, python_source
from picklegate.explain.weights_only import Answer, ask
from picklegate.gate.project import Project
from picklegate.sources.pointers import open_content
from picklegate.sources.view import NOT_OPENED, View

_MOST_PICKLES = 200


class PickleInfo(NamedTuple):
    member: str | None
    offset: int
    size: int
    protocol: int | None  # None for 0 and 1, which do not declare themselves
    decompiled: Decompiled | None


class Copy(NamedTuple):
    """How to write a file that torch loads with no allowlist."""

    command: str
    why: str
    is_equivalent: bool


class Explanation(NamedTuple):
    format: str | None = None
    pickles: tuple[PickleInfo, ...] = ()
    verdicts: tuple[tuple[Sighting, Verdict], ...] = ()
    weights_only: Answer | None = None
    copy: Copy | None = None


class Explainer:
    def __init__(
        self, project: Project, view: View, policies: Policies, command: Callable[[Offer], str]
    ) -> None:
        self._repository, self._view, self._policies = project.repository, view, policies
        self._adviser = Adviser(Files(project.repository, project.root, view), is_thorough=True)
        self._command = command

    def explain(self, path: str, with_source: bool) -> Explanation:
        pickles: list[PickleInfo] = []

        def observe(place: Place, blob: Blob, start: int, end: int) -> None:
            if len(pickles) < _MOST_PICKLES:
                mark, protocol = blob.read_at(start, 2)
                source = python_source(blob, start, end, len(pickles)) if with_source else None
                declared = protocol if mark == 0x80 else None
                pickles.append(PickleInfo(place.member, start, end - start, declared, source))

        try:
            with open_content(self._view.open(path), path, self._repository) as blob:
                contents = read_contents(blob, self._policies.limits, path=path, observer=observe)
                answer = ask(blob, contents)
                is_refused = answer and answer.verdict != "loads"
                offer = self._adviser.plain_copy(path, blob, contents) if is_refused else None
        except NOT_OPENED:
            return Explanation()  # the report already says why
        sightings = sorted(contents.sightings, key=lambda each: each.dotted)
        verdicts = tuple((each, decide(each, path, self._policies)) for each in sightings)
        copy = None
        if offer and not offer.in_the_way:
            copy = Copy(self._command(offer), offer.why, offer.is_equivalent)
        return Explanation(contents.format, tuple(pickles), verdicts, answer, copy)
