"""Take each file from its source, through the readers, to the judge."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.errors import ContentMissing, NotAFile, Unreadable
from picklegate.core.exemption import PATH_DEMANDS, Treatment, stance, treat
from picklegate.core.formats import sniff
from picklegate.core.formats.contents import read_contents
from picklegate.core.judge import combine, judge, judge_by_base
from picklegate.core.policy.match import Policies
from picklegate.core.policy.model import Trust, cite, days_left
from picklegate.core.records import Contents, Finding
from picklegate.gate import warnings
from picklegate.gate.project import Project
from picklegate.results import Access, FileResult, Notice
from picklegate.sources import pointers
from picklegate.sources.pointers import Pointer
from picklegate.sources.view import View

_NO_PICKLE = "holds no pickle"
_IN_FULL = Treatment("nothing", "names")


class Opened(NamedTuple):
    """A file that has been judged, while it is still open."""

    result: FileResult
    blob: Blob
    contents: Contents
    sha256: str | None  # where a pointer says it


class Job(NamedTuple):
    path: str  # by which it is judged and reported
    view: View
    stored_at: str
    treatment: Treatment
    trust: Trust | None = None
    pointer: Pointer | None = None


class Gate:
    def __init__(
        self,
        project: Project,
        policies: Policies,
        access: Access,
        on_read: Callable[[Opened], object] | None = None,
    ) -> None:
        self._project, self.policies, self._access = project, policies, access
        self._on_read = on_read
        own, base = policies.own, policies.base
        self._is_plain = not (own.exclude or own.no_pickle or own.weights_only or base.text)
        self.notices: list[Notice] = []

    def treatment(self, path: str, trust: Trust | None = None) -> Treatment:
        if self._is_plain and not trust:
            return _IN_FULL
        base, own = self.policies.base, self.policies.own
        by_base = trust is not None and trust in base.trust
        return treat(
            stance(base, path, is_base=True, trusts=by_base),
            stance(own, path, is_base=False, trusts=trust is not None and not by_base),
        )

    def jobs(self, view: View, paths: Iterable[str]) -> list[Job]:
        return [Job(path, view, path, self.treatment(path)) for path in paths]

    def judge_all(self, jobs: Sequence[Job]) -> list[FileResult]:
        outcomes = list(map(self._start, jobs))
        waiting = [outcome for outcome in outcomes if type(outcome) is Job]
        fetched = self._fetch(waiting) if waiting else {}
        return [each if isinstance(each, FileResult) else fetched[each.path] for each in outcomes]

    def _start(self, job: Job) -> FileResult | Job:
        """Judge a file, or return the job of fetching it."""
        if not job.treatment.is_read:
            return self._unjudged(job, "")
        try:
            with job.view.open(job.stored_at) as stored:
                head = stored.read_at(0, sniff.HEAD_SIZE)
                if self.policies.trust and (trust := self._trust(job, stored, head)):
                    job = job._replace(treatment=self.treatment(job.path, trust), trust=trust)
                    if not job.treatment.is_read:
                        return self._unjudged(job, "")
                pointer = pointers.parse_pointer(head, stored.size())
                if pointer is None:
                    if not sniff.may_hold_pickle(head, job.path):
                        if not job.treatment.exemption:
                            self.notices += warnings.about_unknown_format(job.path, head)
                        return self._unjudged(job, _NO_PICKLE)
                    return self._read(job, stored)
            job = job._replace(pointer=pointer)
            with pointers.open_local(pointer, job.stored_at, self._project.repository) as content:
                return self._read(job, content)
        except ContentMissing as missing:
            return job if self._should_fetch(job) else self._missing(job, missing)
        except (NotAFile, Unreadable, OSError) as error:
            return self._not_opened(job, error)

    def _trust(self, job: Job, stored: Blob, head: bytes) -> Trust | None:
        entries = [each for each in self.policies.trusts_for(job.path) if days_left(each) >= 0]
        if not entries:
            return None
        hashes = {stored.sha256(), pointers.content_sha256(head, stored.size())}
        if not any(each.sha256 in hashes for each in entries):
            hashes.add(job.view.recorded_sha256(job.stored_at))
        return next((entry for entry in entries if entry.sha256 in hashes), None)

    def _unjudged(self, job: Job, reason: str, format_name: str | None = None) -> FileResult:
        """The result for a file that is exempt, or in which there is nothing to judge."""
        if job.treatment.exemption == "excluded":
            policy = self.policies.base if job.treatment.exempted_by_base else self.policies.own
            return FileResult(job.path, "excluded", f"excluded by {policy.source}")
        if job.trust:
            needs = frozenset([job.trust])
            return FileResult(job.path, "trusted", f"trusted by {cite(job.trust)}", needs=needs)
        return FileResult(job.path, "skipped", reason, format_name)

    def _read(self, job: Job, blob: Blob) -> FileResult:
        limits = self.policies.limits
        head = blob.read_at(0, sniff.HEAD_SIZE)
        contents = for_base = read_contents(blob, limits, path=job.path)
        # Lowering a limit must not hide a file from the base policy.
        if contents.problems and job.treatment.base != "nothing":
            highest = self.policies.floor.limits
            if highest != limits:
                limits = highest
                for_base = read_contents(blob, limits, path=job.path)
        refused_by_torch = []
        if job.treatment.needs_weights_only:
            from picklegate.core.weights_only import rule

            refused_by_torch = rule.findings(blob, for_base, job.path, job.treatment, limits)
        if contents.has_pickle:
            blob.verify()
        result = self._judge(job, contents, for_base, refused_by_torch)
        if not job.treatment.exemption:
            self.notices += warnings.about_contents(job.path, blob, contents)
            if result.outcome == "skipped" and not contents.format:
                self.notices += warnings.about_unknown_format(job.path, head)
        if self._on_read:
            self._on_read(Opened(result, blob, contents, job.pointer and job.pointer.sha256))
        return result

    def _judge(
        self,
        job: Job,
        contents: Contents,
        for_base: Contents,
        refused_by_torch: Sequence[Finding] = (),
    ) -> FileResult:
        path, policies = job.path, self.policies
        own, entries = judge(contents, path, policies, job.treatment.own)
        findings = combine(list(judge_by_base(for_base, path, policies, job.treatment.base)), own)
        if not any(finding.rule == "pickle-forbidden" for finding in findings):
            findings += refused_by_torch
        if contents.unopened and not (findings or job.treatment.exemption or contents.has_pickle):
            reason = f"not read: {contents.unopened} files are not opened"
            return FileResult(path, "not_read", reason, contents.format)
        if not findings and (job.treatment.exemption or not contents.has_pickle):
            return self._unjudged(job, _NO_PICKLE, contents.format)
        names = tuple(sorted({s.dotted for s in contents.sightings if s.resolved and not s.owner}))
        return FileResult(
            path,
            "failed" if findings else "passed",
            None,
            contents.format,
            names,
            tuple(findings),
            frozenset(entries),
            overridden_trust=job.trust,
            called=frozenset(s.dotted for s in contents.sightings if "called" in s.uses),
        )

    def _not_opened(self, job: Job, error: Exception) -> FileResult:
        if isinstance(error, NotAFile):
            return self._unjudged(job, str(error))
        cause = (
            f"it cannot be opened: {error.strerror}" if isinstance(error, OSError) else str(error)
        )
        contents = Contents(problems=(Finding("unreadable", cause),))
        return self._judge(job, contents, contents)

    def may_go_unread(self, job: Job) -> bool:
        """Whether a file's suffix excuses it, when its content is not here."""
        is_forbidden = job.treatment.base in PATH_DEMANDS or job.treatment.own in PATH_DEMANDS
        return pointers.is_plainly_other(job.path) and not (
            is_forbidden and self.policies.base.strict
        )

    def _should_fetch(self, job: Job) -> bool:
        if not self._project.repository or not job.pointer or job.pointer.annex_key:
            return False
        fetch = self._access.fetch
        return fetch == "all" or (fetch == "missing" and not self.may_go_unread(job))

    def _fetch(self, jobs: list[Job]) -> dict[str, FileResult]:
        from picklegate.sources.lfs.fetch import fetch_each

        def finish(job: Job, open_content: Callable[[], Blob]) -> FileResult:
            try:
                with open_content() as content:
                    return self._read(job, content)
            except ContentMissing as missing:
                return self._missing(job, missing, was_asked_for=True)
            except (Unreadable, OSError) as error:
                return self._not_opened(job, error)

        by_path = {job.path: job for job in jobs}
        return fetch_each(
            self._project.git_view().repository,
            self._access,
            {job.path: job.pointer for job in jobs if job.pointer},
            lambda path, open_content: finish(by_path[path], open_content),
        )

    def _missing(
        self, job: Job, missing: ContentMissing, was_asked_for: bool = False
    ) -> FileResult:
        path, cause, demand = job.path, str(missing), job.treatment.base
        is_excused = self.may_go_unread(job) and not was_asked_for
        by_base = demand in PATH_DEMANDS or (
            demand == "names" and (was_asked_for or self.policies.base.strict)
        )
        is_needed = by_base or not job.treatment.exemption
        if job.view.may_lack_content and not self.policies.base.strict:
            is_needed = False
        if is_needed and not is_excused and not self._access.allow_missing:
            finding = Finding("content-missing", cause, from_base=by_base)
            return FileResult(
                path, "failed", findings=(finding,), fetch=missing.fetch, overridden_trust=job.trust
            )
        if not is_excused:
            self.notices.append(Notice("content-missing", f"not read: {cause}", path))
        return FileResult(path, "not_read", f"not read: {cause}", fetch=missing.fetch)
