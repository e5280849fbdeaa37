"""Take each file from its source, through the readers and the judge, to a result.

A file goes through these steps, and stops at the first that settles it:

1. A path that both policies exempt is not opened.
2. A `trust` entry with the file's hash lifts the demands of the policy that holds it.
3. A file whose first bytes rule out a pickle is skipped.
4. A pointer is replaced by its content, from this machine or else from the LFS server.
5. The content is read, and judged by the base policy and by the repository's own.

Content that cannot be had never passes: it fails, or is counted as not read.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.errors import ContentMissing, NotAFile, Unreadable
from picklegate.core.exemption import PATH_DEMANDS, Treatment, stance, treat
from picklegate.core.formats import sniff
from picklegate.core.formats.contents import read_contents
from picklegate.core.judge import combine, judge, judge_by_base
from picklegate.core.policy.match import Policies
from picklegate.core.policy.model import Entry, Trust, cite, days_left
from picklegate.core.records import Contents, Finding, Limits
from picklegate.gate import warnings
from picklegate.gate.project import Project
from picklegate.results import Access, Notice, Verdict
from picklegate.sources import pointers
from picklegate.sources.pointers import Pointer
from picklegate.sources.view import View

_NO_PICKLE = "holds no pickle"
_USUAL_TREATMENT = Treatment(base="nothing", own="names")


class Job(NamedTuple):
    """A file to judge."""

    path: str  # by which it is judged and reported
    view: View
    stored_at: str  # where the view has its bytes: another path, if a link leads there
    treatment: Treatment
    trust: Trust | None = None  # the entry that has its hash
    pointer: Pointer | None = None


class Gate:
    """Judges files by one pair of policies, and collects the warnings in `notices`."""

    def __init__(self, project: Project, policies: Policies, access: Access) -> None:
        self.policies = policies
        self.notices: list[Notice] = []
        self.project = project
        self._access = access
        own = policies.own
        self._treats_all_paths_alike = not (
            own.exclude or own.no_pickle or own.weights_only or policies.base.text
        )

    def treatment(self, path: str, trust: Trust | None = None) -> Treatment:
        """Work out what each policy demands at a path, given the `trust` entry that matches."""
        if self._treats_all_paths_alike and not trust:
            return _USUAL_TREATMENT  # This saves much of the time in a large repository.
        base_trusts = trust in self.policies.base.trust
        own_trusts = trust is not None and not base_trusts
        return treat(
            stance(self.policies.base, path, is_base=True, trusts=base_trusts),
            stance(self.policies.own, path, is_base=False, trusts=own_trusts),
        )

    def allows_pickle(self, path: str) -> bool:
        treatment = self.treatment(path)
        return "no-pickle" not in (treatment.base, treatment.own)

    def jobs(self, view: View, paths: Iterable[str]) -> list[Job]:
        return [Job(path, view, path, self.treatment(path)) for path in paths]

    def judge_all(self, jobs: Sequence[Job]) -> list[Verdict]:
        """Return a result for each job, in order. Downloads wait to the end, to go in batches."""
        started = [self._judge_locally(job) for job in jobs]
        fetched = self._judge_remotely([each for each in started if isinstance(each, Job)])
        return [fetched[each.path] if isinstance(each, Job) else each for each in started]

    def may_go_unread(self, job: Job) -> bool:
        """Tell whether a suffix such as .png excuses a file whose content is not here."""
        treatment = job.treatment
        is_guarded_path = treatment.base in PATH_DEMANDS or treatment.own in PATH_DEMANDS
        if is_guarded_path and self.policies.base.strict:
            return False
        return pointers.is_plainly_other(job.path)

    # Getting a file's content

    def _judge_locally(self, job: Job) -> Verdict | Job:
        """Judge a file without the network, or return its job if the content is to be fetched."""
        if not job.treatment.is_read:
            return self._exempt(job)
        try:
            with job.view.open(job.stored_at) as stored:
                head = stored.read_at(0, sniff.HEAD_SIZE)
                if self.policies.trust:
                    job = self._with_trust(job, stored, head)
                    if not job.treatment.is_read:
                        return self._exempt(job)
                pointer = pointers.parse_pointer(head, stored.size())
                if pointer is None:
                    return self._judge_content(job, stored, head)
            job = job._replace(pointer=pointer)
            reopen = partial(pointers.open_local, pointer, job.stored_at, self.project.repository)
            with reopen() as content:
                return self._read(job, content, reopen)
        except ContentMissing as missing:
            if self._should_fetch(job):
                return job
            return self._missing(job, missing, fetch_failed=False)
        except NotAFile as error:
            return self._skipped(job, str(error))
        except (Unreadable, OSError) as error:
            return self._unreadable(job, error)

    def _with_trust(self, job: Job, stored: Blob, head: bytes) -> Job:
        """Apply the first unexpired `trust` entry that has this file's path and hash."""
        entries = [entry for entry in self.policies.trusts_for(job.path) if days_left(entry) >= 0]
        if not entries:
            return job
        hashes = {stored.sha256(), pointers.content_sha256(head, stored.size())}
        if not any(entry.sha256 in hashes for entry in entries):
            # A checkout can differ from what git records. Asking git costs a process.
            hashes.add(job.view.recorded_sha256(job.stored_at))
        for entry in entries:
            if entry.sha256 in hashes:
                return job._replace(treatment=self.treatment(job.path, entry), trust=entry)
        return job

    def _should_fetch(self, job: Job) -> bool:
        is_in_lfs = job.pointer is not None and not job.pointer.annex_key
        if not is_in_lfs or not self.project.repository:
            return False
        if self._access.fetch == "missing":
            return not self.may_go_unread(job)
        return self._access.fetch == "all"

    def _judge_remotely(self, jobs: list[Job]) -> dict[str, Verdict]:
        """Judge files on the LFS server, and return the results by path."""
        if not jobs:
            return {}
        from picklegate.sources.lfs.fetch import fetch_each

        by_path = {job.path: job for job in jobs}

        def judge_one(path: str, open_content: Callable[[], Blob]) -> Verdict:
            job = by_path[path]
            try:
                with open_content() as content:
                    return self._read(job, content, open_content)
            except ContentMissing as missing:
                return self._missing(job, missing, fetch_failed=True)
            except (Unreadable, OSError) as error:
                return self._unreadable(job, error)

        wanted = {job.path: job.pointer for job in jobs if job.pointer}
        return fetch_each(self.project.git_view().repository, self._access, wanted, judge_one)

    # Reading and judging it

    def _judge_content(self, job: Job, blob: Blob, head: bytes) -> Verdict:
        if sniff.may_hold_pickle(head, job.path):
            return self._read(job, blob, partial(job.view.open, job.stored_at))
        if not job.treatment.exemption:
            self.notices += warnings.about_unknown_format(job.path, head)
        return self._skipped(job, _NO_PICKLE)

    def _read(self, job: Job, blob: Blob, reopen: Callable[[], Blob]) -> Verdict:
        contents = read_contents(blob, self.policies.limits, path=job.path)
        findings, entries = self._findings(job, blob, contents)
        if contents.has_pickle:
            blob.verify()  # against its pointer's hash, if it has one
        result = self._result(job, contents, findings, entries)

        if not job.treatment.exemption:
            self.notices += warnings.about_contents(job.path, blob, contents)
            if result.outcome == "skipped" and not contents.format:
                head = blob.read_at(0, sniff.HEAD_SIZE)
                self.notices += warnings.about_unknown_format(job.path, head)
        sha256 = job.pointer.sha256 if job.pointer else None
        return result._replace(reopen=reopen, sha256=sha256)

    def _findings(
        self, job: Job, blob: Blob, contents: Contents
    ) -> tuple[list[Finding], set[Entry]]:
        """Return what both policies object to, and the `allow` entries that were needed."""
        treatment = job.treatment
        fullest, limits = self._read_for_base(job, blob, contents)
        by_base = list(judge_by_base(fullest, job.path, self.policies, treatment.base))
        by_own, entries = judge(contents, job.path, self.policies, treatment.own)
        findings = combine(by_base, by_own)

        # Where there may be no pickle at all, it does not matter what torch makes of this one.
        is_forbidden = any(finding.rule == "pickle-forbidden" for finding in findings)
        if treatment.needs_weights_only and not is_forbidden:
            from picklegate.core.weights_only import rule

            findings += rule.findings(blob, fullest, job.path, treatment, limits)
        return findings, entries

    def _read_for_base(self, job: Job, blob: Blob, contents: Contents) -> tuple[Contents, Limits]:
        """Read again if the repository's lower limits may have hidden something from the base."""
        limits = self.policies.limits
        if not contents.problems or job.treatment.base == "nothing":
            return contents, limits
        highest = self.policies.floor.limits
        if highest == limits:
            return contents, limits
        return read_contents(blob, highest, path=job.path), highest

    # Results

    def _result(
        self, job: Job, contents: Contents, findings: list[Finding], entries: set[Entry]
    ) -> Verdict:
        if not findings:
            if job.treatment.exemption:
                return self._exempt(job)
            if not contents.has_pickle and contents.unopened:
                reason = f"not read: {contents.unopened} files are not opened"
                return Verdict(job.path, "not_read", reason, contents)
            if not contents.has_pickle:
                return Verdict(job.path, "skipped", _NO_PICKLE, contents)
        return Verdict(
            job.path,
            "failed" if findings else "passed",
            contents=contents,
            findings=tuple(findings),
            needs=frozenset(entries),
            overridden_trust=job.trust,
        )

    def _exempt(self, job: Job) -> Verdict:
        if job.trust and job.treatment.exemption == "trusted":
            reason = f"trusted by {cite(job.trust)}"
            return Verdict(job.path, "trusted", reason, needs=frozenset([job.trust]))
        policy = self.policies.own
        if job.treatment.exempted_by_base:
            policy = self.policies.base
        return Verdict(job.path, "excluded", f"excluded by {policy.source}")

    def _skipped(self, job: Job, reason: str) -> Verdict:
        if job.treatment.exemption:
            return self._exempt(job)
        return Verdict(job.path, "skipped", reason)

    def _unreadable(self, job: Job, error: Unreadable | OSError) -> Verdict:
        from_base = self._base_needs_content(job)
        if job.treatment.exemption and not from_base:
            return self._exempt(job)
        cause = str(error)
        if isinstance(error, OSError):
            cause = f"it cannot be opened: {error.strerror}"
        finding = Finding("unreadable", cause, from_base=from_base)
        return Verdict(job.path, "failed", findings=(finding,), overridden_trust=job.trust)

    def _missing(self, job: Job, missing: ContentMissing, *, fetch_failed: bool) -> Verdict:
        """Decide whether a file without its content fails, draws a warning, or is just counted."""
        reason = f"not read: {missing}"
        not_read = Verdict(job.path, "not_read", reason, fetch=missing.fetch)
        if self.may_go_unread(job) and not fetch_failed:
            return not_read

        # Otherwise a change could hide a denied name behind a pointer that the server refuses.
        eludes_deny = fetch_failed and job.treatment.base == "names"
        from_base = self._base_needs_content(job) or eludes_deny
        is_needed = from_base or not job.treatment.exemption
        is_usually_absent = job.view.may_lack_content and not self.policies.base.strict
        if self._access.allow_missing or is_usually_absent or not is_needed:
            self.notices.append(Notice("content-missing", reason, job.path))
            return not_read
        finding = Finding("content-missing", str(missing), from_base=from_base)
        if fetch_failed:
            finding = finding._replace(cause="fetch-failed")
        return Verdict(
            job.path, "failed", findings=(finding,), fetch=missing.fetch, overridden_trust=job.trust
        )

    def _base_needs_content(self, job: Job) -> bool:
        """Tell whether the base policy fails this file if it cannot be read."""
        return job.treatment.base in PATH_DEMANDS or self.policies.base.strict
