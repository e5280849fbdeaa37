"""Each judged file in detail: its pickles, the decision on each name, and how torch would take it.

Files are opened only through their verdicts, so whatever the gate can read can be explained.
"""

from typing import NamedTuple

from picklegate.convert.inputs import Files
from picklegate.convert.offers import Adviser
from picklegate.core.blobs import Blob
from picklegate.core.formats.contents import read_contents
from picklegate.core.formats.scan import Place
from picklegate.core.policy.judge import Decision, decisions
from picklegate.core.policy.model import Policies, Policy
from picklegate.core.records import Sighting
from picklegate.gate.project import Project
from picklegate.gate.run import check_by
from picklegate.gate.scope import Scope
from picklegate.inspect.allowlist import Loading, loading_of
from picklegate.inspect.decompile import Decompiled, python_source
from picklegate.results import Report, Verdict
from picklegate.shell import Shell
from picklegate.sources import pointers
from picklegate.sources.view import NOT_OPENED
from picklegate.suggest import homes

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
    """What `inspect` knows of a file. For one that was not read, that is only its verdict."""

    verdict: Verdict
    format: str | None = None
    pickles: tuple[PickleInfo, ...] = ()
    decisions: tuple[tuple[Sighting, Decision], ...] = ()
    loading: Loading | None = None
    plain_copy: PlainCopy | None = None


def explain(
    project: Project, scope: Scope, report: Report, *, with_excluded: bool, decompile: bool
) -> list[Explanation]:
    """An explanation for each of the report's files, in order."""
    # The gate does not read a file that is exempt, so it is asked again with no exemptions.
    outcomes = ("trusted", "excluded") if with_excluded else ("trusted",)
    exempt = [verdict.path for verdict in report.files if verdict.outcome in outcomes]
    limits_alone = Policies(Policy(limits=report.policies.limits._asdict()))
    second_report = check_by(project, scope._replace(paths=exempt), limits_alone)
    read_again = {verdict.path: verdict for verdict in second_report.files}

    explainer = _Explainer(project, scope, report.policies, decompile=decompile)
    return [
        explainer.explain(read_again.get(verdict.path, verdict))._replace(verdict=verdict)
        for verdict in report.files
    ]


class _Explainer:
    def __init__(
        self, project: Project, scope: Scope, policies: Policies, *, decompile: bool
    ) -> None:
        self._project = project
        self._policies = policies
        self._decompile = decompile
        self._is_on_disk = not scope.view.is_remote
        self._shell = Shell(project)
        files = Files(project.repository, project.root, scope.view)
        self._adviser = Adviser(files, is_thorough=True)

    def explain(self, verdict: Verdict) -> Explanation:
        if verdict.reopen is None:
            return Explanation(verdict)
        contents = verdict.contents
        try:
            with verdict.reopen() as blob:
                pickles = self._pickles_in(blob, verdict.path)
                loading = loading_of(blob, contents, verdict.path, self._policies.limits)
        except NOT_OPENED:
            return Explanation(verdict)

        plain_copy = None
        if loading and self._is_on_disk:
            if loading.verdict != "loads" and not loading.members:
                plain_copy = self._plain_copy(verdict)
            if contents.format == "pickle" and self._adviser.why_kept(verdict):
                # Its library knows better what it is, such as one part of an unzipped checkpoint.
                hints, _ = self._adviser.advise(verdict, is_own=False)
                loading = loading._replace(reason=" ".join(hints) or loading.reason)
            loading = self._loading_of_pointer(verdict.path, loading) or loading
        decided = decisions(contents, verdict.path, self._policies)
        by_name = tuple(sorted(decided, key=lambda pair: pair[0].dotted))
        return Explanation(verdict, contents.format, pickles, by_name, loading, plain_copy)

    def _pickles_in(self, blob: Blob, path: str) -> tuple[PickleInfo, ...]:
        pickles: list[PickleInfo] = []

        def note(place: Place, inner: Blob, start: int, end: int) -> None:
            if len(pickles) >= _MOST_PICKLES:
                return
            first_opcode, argument = inner.read_at(start, 2)
            protocol = argument if first_opcode == _PROTO else None
            decompiled = None
            if self._decompile:
                decompiled = python_source(inner, start, end, pickles_before=len(pickles))
            pickles.append(PickleInfo(place.member, start, end - start, protocol, decompiled))

        read_contents(blob, self._policies.limits, path=path, observer=note)
        return tuple(pickles)

    def _plain_copy(self, verdict: Verdict) -> PlainCopy | None:
        offer = self._adviser.plain_copy(verdict)
        if offer is None or offer.in_the_way:
            return None
        place = homes.home_of(self._project, verdict)
        command = homes.convert_command(self._project, self._shell, offer, place)
        return PlainCopy(command, offer.why, offer.is_drop_in)

    def _loading_of_pointer(self, path: str, of_content: Loading) -> Loading | None:
        """The gate reads the content behind a pointer, but torch would be handed the pointer."""
        try:
            with self._project.disk_view().open(path) as blob:
                pointer = pointers.parse_pointer(blob.read_at(0, pointers.HEAD_SIZE), blob.size())
        except NOT_OPENED:
            return None
        if pointer is None:
            return None
        command = "git annex get" if pointer.annex_key else "git lfs checkout"
        reason = (
            "The file on disk is still a pointer, which torch cannot read."
            f" `{command}` puts the content in its place; then inspect it again."
        )
        return Loading("blocked", reason, of_content.objections)
