"""Take each file from its source, through the readers, to the judge."""

from collections.abc import Callable
from typing import NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.errors import ContentMissing, NotAFile, Unreadable
from picklegate.core.formats import read_contents, sniff
from picklegate.core.judge import decide, judge
from picklegate.core.policy import catalog
from picklegate.core.policy.match import Rules
from picklegate.core.policy.model import Entry, Trust, cite, days_left
from picklegate.core.policy.patterns import matches
from picklegate.core.records import Contents, Finding
from picklegate.editing.patterns import literal_pattern
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.results import Access, Evidence, FileResult, Notice
from picklegate.sources import pointers
from picklegate.sources.git.recorded import recorded_sha256, stored_sha256
from picklegate.sources.pointers import Pointer
from picklegate.sources.views import DiskView, GitView

NO_PICKLE = "holds no pickle"


class _Job(NamedTuple):
    path: str
    exempt: FileResult | None = None  # its result, unless the base policy objects
    pointer: Pointer | None = None


class Gate:
    def __init__(self, project: Project, scope: Scope, rules: Rules, access: Access) -> None:
        self._project, self._scope, self._rules, self._access = project, scope, rules, access
        self._has_exclusions = bool(rules.policy.exclude or rules.base.exclude)
        self.notices: list[Notice] = []
        self.needed: set[Entry | Trust] = set()

    def run(self) -> list[FileResult]:
        outcomes = [self._start(path) for path in self._scope.paths]
        waiting = [outcome for outcome in outcomes if type(outcome) is _Job]
        fetched = self._fetch(waiting) if waiting else {}
        return [each if isinstance(each, FileResult) else fetched[each.path] for each in outcomes]

    def _start(self, path: str) -> FileResult | _Job:
        """Judge a file, or return the job of fetching it."""
        base = self._rules.base
        exempt = self._excluded(path) if self._has_exclusions else None
        if exempt and self._is_final(path, by_base=matches(base.exclude, path)):
            return exempt
        pointer = None
        try:
            with self._scope.view.open(path) as stored:
                head = stored.read_at(0, sniff.HEAD_SIZE)
                if self._rules.trust and not exempt and (trust := self._trust(path, stored, head)):
                    self.needed.add(trust)
                    exempt = FileResult(path, "pass", f"trusted by {cite(trust)}")
                    if self._is_final(path, by_base=trust in base.trust):
                        return exempt
                pointer = pointers.parse_pointer(head, stored.size())
                if pointer is None:
                    if not sniff.may_hold_pickle(head) and not sniff.is_named_zip(path):
                        return exempt or FileResult(path, "skipped", NO_PICKLE)
                    return self._judge(_Job(path, exempt), stored)
            with pointers.open_local(pointer, path, self._project.repository) as content:
                return self._judge(_Job(path, exempt, pointer), content)
        except ContentMissing as missing:
            job = _Job(path, exempt, pointer)
            return job if self._should_fetch(job) else self._missing(job, missing)
        except (NotAFile, Unreadable, OSError) as error:
            return self._not_read(_Job(path, exempt), error)

    def _excluded(self, path: str) -> FileResult | None:
        for policy in (self._rules.base, self._rules.policy):
            if matches(policy.exclude, path):
                return FileResult(path, "skipped", f"excluded by {policy.source}")
        return None

    def _trust(self, path: str, stored: Blob, head: bytes) -> Trust | None:
        entries = [each for each in self._rules.trusts_for(path) if days_left(each) >= 0]
        if not entries:
            return None
        hashes = {stored.sha256(), pointers.content_sha256(head, stored.size())}
        view = self._scope.view
        if isinstance(view, DiskView) and not any(each.sha256 in hashes for each in entries):
            hashes.add(recorded_sha256(view, path))
        # The base policy's first.
        return next((entry for entry in reversed(entries) if entry.sha256 in hashes), None)

    def _is_final(self, path: str, *, by_base: bool) -> bool:
        """Only its own `exclude` and `trust` come before a base policy's `deny` and `no-pickle`."""
        return by_base or not self._rules.floor_reaches(path)

    def _judge(self, job: _Job, blob: Blob) -> FileResult:
        path, rules = job.path, self._rules
        contents = read_contents(blob, rules.limits, catalog.state_only(), path=path)
        if contents.has_pickle:
            blob.verify()
        findings = judge(contents, path, rules, exempt=job.exempt is not None)
        if job.exempt and not findings:
            return job.exempt
        if rules.allow:
            verdicts = (decide(sighting, path, rules) for sighting in contents.sightings)
            self.needed.update(verdict.entry for verdict in verdicts if verdict.entry)
        names = tuple(sorted({s.dotted for s in contents.sightings if s.resolved and not s.owner}))
        if findings:
            evidence = self._evidence(job, blob, contents, findings)
            return FileResult(
                path, "fail", None, contents.format, names, tuple(findings), False, evidence
            )
        if contents.has_pickle:
            return FileResult(path, "pass", None, contents.format, names)
        return FileResult(path, "skipped", NO_PICKLE, contents.format)

    def _evidence(
        self, job: _Job, blob: Blob, contents: Contents, findings: list[Finding]
    ) -> Evidence:
        from picklegate.fixes.evidence import gather

        evidence = gather(blob, contents, findings, job.pointer.sha256 if job.pointer else None)
        if evidence.sha256 and isinstance(self._scope.view, GitView):
            on_disk = stored_sha256(DiskView(self._project.root, None), job.path)
            return evidence._replace(differs_from_disk=on_disk != evidence.sha256)
        return evidence

    def _should_fetch(self, job: _Job) -> bool:
        if not self._project.repository or not job.pointer or job.pointer.annex_key:
            return False
        fetch = self._access.fetch
        return fetch == "all" or (fetch == "missing" and not pointers.is_plainly_other(job.path))

    def _fetch(self, jobs: list[_Job]) -> dict[str, FileResult]:
        from picklegate.sources.lfs import fetch_each

        def finish(job: _Job, open_content: Callable[[], Blob]) -> FileResult:
            try:
                with open_content() as content:
                    return self._judge(job, content)
            except ContentMissing as missing:
                return self._missing(job, missing, was_asked_for=True)
            except (Unreadable, OSError) as error:
                return self._not_read(job, error)

        by_path = {job.path: job for job in jobs}
        return fetch_each(
            self._project.git_view().repository,
            self._scope.base or self._access.lfsconfig_from,
            self._access.token,
            {job.path: job.pointer for job in jobs if job.pointer},
            lambda path, open_content: finish(by_path[path], open_content),
        )

    def _missing(
        self, job: _Job, missing: ContentMissing, was_asked_for: bool = False
    ) -> FileResult:
        path, cause = job.path, str(missing)
        is_other = pointers.is_plainly_other(path) and not was_asked_for
        may_go_unread = job.exempt and not (
            was_asked_for or matches(self._rules.base.no_pickle, path)
        )
        if is_other or may_go_unread or self._access.allow_missing:
            if not is_other:
                self.notices.append(Notice("content-missing", f"not read: {cause}", path))
            return FileResult(path, "skipped", f"not read: {cause}", unread=True)
        evidence = Evidence(fetch=missing.fetch or self._lfs_fetch_command(path))
        finding = Finding("content-missing", cause)
        return FileResult(path, "fail", findings=(finding,), evidence=evidence)

    def _lfs_fetch_command(self, path: str) -> tuple[str, ...]:
        view = self._scope.view
        pattern = "/" + literal_pattern(path).lstrip("/").replace(",", "?")
        command = ("git", "lfs", "fetch", "--include", pattern, "--exclude=")
        if isinstance(view, GitView) and view.commit:
            return (*command, view.repository.remote, view.commit)
        return command

    def _not_read(self, job: _Job, error: Exception) -> FileResult:
        if isinstance(error, NotAFile):
            return job.exempt or FileResult(job.path, "skipped", str(error))
        cause = (
            f"it cannot be opened: {error.strerror}" if isinstance(error, OSError) else str(error)
        )
        contents = Contents(problems=(Finding("unreadable", cause),))
        findings = judge(contents, job.path, self._rules, exempt=job.exempt is not None)
        if job.exempt and not findings:
            return job.exempt
        return FileResult(job.path, "fail", findings=tuple(findings))
