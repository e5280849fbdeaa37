"""One file in detail: its pickles, the verdict on each global, and how torch would take it."""

from typing import NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.errors import ContentMissing, NotAFile, Unreadable
from picklegate.core.formats import read_contents
from picklegate.core.formats.scan import Place
from picklegate.core.judge import Verdict, decide
from picklegate.core.policy.match import Policies
from picklegate.core.records import Sighting
from picklegate.explain.decompile import Decompiled, python_source
from picklegate.explain.weights_only import Answer, ask
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.sources.pointers import open_content

_MOST_PICKLES = 200
_EXACT_UP_TO = 4 << 20


class PickleInfo(NamedTuple):
    member: str | None
    offset: int
    size: int
    protocol: int | None  # None for 0 and 1, which do not declare themselves
    decompiled: Decompiled | None


class Explanation(NamedTuple):
    format: str | None = None
    pickles: tuple[PickleInfo, ...] = ()
    verdicts: tuple[tuple[Sighting, Verdict], ...] = ()
    weights_only: Answer | None = None


def explain(project: Project, scope: Scope, with_source: bool) -> Explanation:
    (path,) = scope.paths
    rules = Policies(project.policy(scope.view))
    pickles: list[PickleInfo] = []

    def observe(place: Place, blob: Blob, start: int, end: int) -> None:
        if len(pickles) < _MOST_PICKLES:
            mark, protocol = blob.read_at(start, 2)
            source = python_source(blob, start, end, len(pickles)) if with_source else None
            declared = protocol if mark == 0x80 else None
            pickles.append(PickleInfo(place.member, start, end - start, declared, source))

    try:
        with open_content(scope.view.open(path), path, project.repository) as blob:
            # Otherwise a long pickle's other globals are all listed as called.
            is_small = blob.size() < _EXACT_UP_TO
            contents = read_contents(
                blob,
                rules.limits,
                path=path,
                observer=observe,
                exact=is_small,
            )
            answer = ask(blob, contents)
    except (OSError, Unreadable, NotAFile, ContentMissing):
        return Explanation()  # the report already says why
    sightings = sorted(contents.sightings, key=lambda each: each.dotted)
    verdicts = tuple((each, decide(each, path, rules)) for each in sightings)
    return Explanation(contents.format, tuple(pickles), verdicts, answer)
