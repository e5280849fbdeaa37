"""Take each file from its source, through the readers and the judge, to its verdict.

A file goes through these steps, and stops at the first that settles it:

1. A path that both policies exempt is not opened.
2. A `trust` entry with the file's hash lifts the demands of the policy that holds it.
3. A pointer is replaced by its content, from this machine or else from the LFS server.
4. A file whose name and first bytes rule out a pickle is skipped.
5. The content is read, and judged by the base policy and by the repository's own.

What was not read, in whole or in part, never passes: it fails, or is counted as not read.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.errors import ContentMissing, FetchFailed, NotAFile, Unreadable
from picklegate.core.formats import sniff
from picklegate.core.policy.model import (
    PATH_DEMANDS,
    Demands,
    Entry,
    Policies,
    Trust,
    cite,
    days_left,
)
from picklegate.core.records import Contents, Finding
from picklegate.gate.project import Project
from picklegate.results import Access, Notice, Verdict
from picklegate.sources import pointers
from picklegate.sources.pointers import Pointer
from picklegate.sources.view import View

Verdicts = dict[str, Verdict]  # by path

_NO_PICKLE = "holds no pickle"
_LINE_ENDS = (
    "it is a text pickle (protocol 0) whose line ends were converted to CRLF, so it does not load"
    " as it was saved; give it `-text` in .gitattributes, and add it again as it was saved"
)


class Job(NamedTuple):
    """A file to judge."""

    path: str  # by which it is judged and reported
    view: View
    stored_at: str  # where the view has its bytes: another path, if a link leads there
    demands: Demands
    trust: Trust | None = None  # the entry that has its hash
    pointer: Pointer | None = None


class Gate:
    """Judges files by one pair of policies, and collects the warnings in `notices`."""

    def __init__(self, project: Project, policies: Policies, access: Access) -> None:
        self.project = project
        self.policies = policies
        self.access = access
        self.notices: list[Notice] = []

    def jobs(self, view: View, paths: Iterable[str]) -> list[Job]:
        return [Job(path, view, path, self.policies.demands(path)) for path in paths]

    def prefetch(self, view: View, jobs: Sequence[Job], *, is_a_change: bool) -> None:
        """Have a partial clone get the blobs that it lacks, in one request.

        The Action reads all of a change. Otherwise images and the like come only if asked for.
        """
        takes_any_suffix = self.access.fetch == "all" or (self.access.fetch_blobs and is_a_change)
        wanted = (
            job.stored_at
            for job in jobs
            if job.demands.all and (takes_any_suffix or not self._may_go_unread(job))
        )
        view.prefetch(wanted, self.access)

    def judge_all(self, jobs: Sequence[Job]) -> Verdicts:
        """Judge files of one view, in order. Downloads wait to the end, to go in batches."""
        if not jobs:
            return {}
        started = jobs[0].view.read_each(self._judge_locally, jobs, self.access)
        fetched = self._judge_remotely([each for each in started if isinstance(each, Job)])
        return {
            each.path: fetched[each.path] if isinstance(each, Job) else each for each in started
        }

    # Getting a file's content

    def _judge_locally(self, job: Job) -> Verdict | Job:
        """Judge a file without the LFS server, or return its job if that has to be asked."""
        if not job.demands.all:
            return self._exempt(job)
        try:
            with job.view.open(job.stored_at) as stored:
                head = stored.read_at(0, sniff.HEAD_SIZE)
                if self.policies.trust:
                    job = self._with_trust(job, stored, head)
                    if not job.demands.all:
                        return self._exempt(job)
                pointer = pointers.parse_pointer(head, stored.size())
                if pointer is None:
                    if sniff.may_hold_pickle(head, job.path):
                        return self._read(job, stored, partial(job.view.open, job.stored_at))
                    return self._skipped(job, _NO_PICKLE)
            job = job._replace(pointer=pointer)
            reopen = partial(pointers.open_local, pointer, job.stored_at, self.project.repository)
            with reopen() as content:
                return self._read(job, content, reopen)
        except ContentMissing as missing:
            if self._should_fetch(job):
                return job
            return self._missing(job, missing, fetch_failed=isinstance(missing, FetchFailed))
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
            filters = self.access.runs_filters and not self.project.no_policy
            hashes.add(job.view.recorded_sha256(job.stored_at, filters=filters))
        for entry in entries:
            if entry.sha256 in hashes:
                return job._replace(demands=self.policies.demands(job.path, entry), trust=entry)
        return job

    def _should_fetch(self, job: Job) -> bool:
        is_in_lfs = job.pointer is not None and not job.pointer.annex_key
        if not is_in_lfs or not self.project.repository:
            return False
        if self.access.fetch == "missing":
            return not self._may_go_unread(job)
        return self.access.fetch == "all"

    def _may_go_unread(self, job: Job) -> bool:
        """Whether a suffix such as .png excuses a file whose content is not here."""
        if self.policies.base.strict and job.demands.all & PATH_DEMANDS:
            return False
        return pointers.is_plainly_other(job.path)

    def _judge_remotely(self, jobs: list[Job]) -> Verdicts:
        if not jobs:
            return {}
        from picklegate.sources.lfs import fetch_each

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
        return fetch_each(self.project.git_view().repository, self.access, wanted, judge_one)

    # Reading and judging it. Most commits have nothing to read, so the imports wait until here.

    def _read(self, job: Job, blob: Blob, reopen: Callable[[], Blob]) -> Verdict:
        from picklegate.core.formats.contents import read_contents

        contents = read_contents(blob, self.policies.limits, path=job.path)
        findings, entries = self._findings(job, blob, contents)
        if not job.demands.exemption:
            self._warn(job.path, contents)

        if findings:
            verdict = self._failed(job, findings)._replace(contents=contents, needs=entries)
        elif job.demands.exemption:
            verdict = self._exempt(job)
        elif contents.not_read:
            reason = f"not read: {contents.not_read}"
            verdict = Verdict(job.path, "not_read", reason, contents, needs=entries)
        elif contents.has_pickle:
            verdict = Verdict(job.path, "passed", contents=contents, needs=entries)
        else:
            verdict = Verdict(job.path, "skipped", _NO_PICKLE, contents)
        sha256 = job.pointer.sha256 if job.pointer else None
        return verdict._replace(reopen=reopen, sha256=sha256)

    def _findings(
        self, job: Job, blob: Blob, contents: Contents
    ) -> tuple[list[Finding], frozenset[Entry]]:
        """What both policies object to, and the `allow` entries that were needed."""
        from picklegate.core.formats.contents import read_contents
        from picklegate.core.policy.judge import judge

        # The repository's lower limits must hide nothing from the base policy.
        fullest = contents
        limits = self.policies.limits
        if contents.problems and job.demands.base and self.policies.floor.limits != limits:
            limits = self.policies.floor.limits
            fullest = read_contents(blob, limits, path=job.path)

        findings, entries = judge(contents, job.path, self.policies, job.demands, fullest)
        # Where there may be no pickle at all, it does not matter what torch makes of this one.
        is_forbidden = any(finding.rule == "pickle-forbidden" for finding in findings)
        if "weights-only" in job.demands.all and not is_forbidden:
            from picklegate.core.weights_only.objections import weights_only_findings

            findings += weights_only_findings(blob, fullest, job.path, job.demands, limits)
        return findings, frozenset(entries)

    def _warn(self, path: str, contents: Contents) -> None:
        if contents.has_converted_line_ends and not contents.problems:
            self.notices.append(Notice("line-ends", _LINE_ENDS, path))
        if contents.not_read and contents.is_misnamed:
            self.notices.append(Notice("unknown-format", contents.not_read, path))
        elif contents.not_read and contents.has_pickle:
            self.notices.append(Notice("content-missing", f"not read: {contents.not_read}", path))

    # Verdicts

    def _failed(self, job: Job, findings: list[Finding]) -> Verdict:
        return Verdict(job.path, "failed", findings=tuple(findings), overridden_trust=job.trust)

    def _exempt(self, job: Job) -> Verdict:
        if job.trust and job.demands.exemption == "trusted":
            reason = f"trusted by {cite(job.trust)}"
            return Verdict(job.path, "trusted", reason, needs=frozenset([job.trust]))
        policy = self.policies.own
        if job.demands.exempted_by_base:
            policy = self.policies.base
        return Verdict(job.path, "excluded", f"excluded by {policy.source}")

    def _skipped(self, job: Job, reason: str) -> Verdict:
        if job.demands.exemption:
            return self._exempt(job)
        return Verdict(job.path, "skipped", reason)

    def _unreadable(self, job: Job, error: Unreadable | OSError) -> Verdict:
        from_base = self._base_needs_content(job)
        if job.demands.exemption and not from_base:
            return self._exempt(job)
        cause = str(error)
        if isinstance(error, OSError):
            cause = f"it cannot be opened: {error.strerror}"
        return self._failed(job, [Finding("unreadable", cause, from_base=from_base)])

    def _missing(self, job: Job, missing: ContentMissing, *, fetch_failed: bool) -> Verdict:
        """Decide whether a file without its content fails, draws a warning, or is just counted."""
        reason = f"not read: {missing}"
        not_read = Verdict(job.path, "not_read", reason, fetch=missing.fetch)
        if self._may_go_unread(job) and not fetch_failed:
            return not_read

        # Otherwise a change could hide a denied name behind a pointer that the server refuses.
        eludes_deny = fetch_failed and "names" in job.demands.base
        from_base = self._base_needs_content(job) or eludes_deny
        is_needed = from_base or not job.demands.exemption
        is_usually_absent = job.view.may_lack_content and not self.policies.base.strict
        if self.access.allow_missing or is_usually_absent or not is_needed:
            self.notices.append(Notice("content-missing", reason, job.path))
            return not_read
        finding = Finding("content-missing", str(missing), from_base=from_base)
        if fetch_failed:
            finding = finding._replace(cause="fetch-failed")
        return self._failed(job, [finding])._replace(fetch=missing.fetch)

    def _base_needs_content(self, job: Job) -> bool:
        """Whether the base policy fails this file if it cannot be read."""
        return self.policies.base.strict or bool(job.demands.base & PATH_DEMANDS)
