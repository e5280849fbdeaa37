"""What a run is asked to do, and what comes of it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple

from picklegate.core.policy.match import Policies
from picklegate.core.policy.model import Entry, Policy, Trust
from picklegate.core.records import Finding
from picklegate.remedies import Fix, Remedy, Swaps

Outcome = Literal["failed", "passed", "trusted", "skipped", "excluded", "not_read"]
Fetch = Literal["none", "missing", "all"]
# Takes a label, and yields the function to call with each count of bytes done.
Progress = Callable[[str], AbstractContextManager[Callable[[int], object]]]

_STATUSES = {"failed": "fail", "passed": "pass", "trusted": "pass"}


class Access(NamedTuple):
    """What to do about content that is not on this machine."""

    fetch: Fetch = "none"
    allow_missing: bool = False
    token: str | None = None
    lfsconfig_from: str | None = None  # a commit to take it from where the change has no base
    progress: Progress = lambda label: nullcontext(lambda count: None)
    fetch_blobs: bool = False  # get what a partial clone lacks, even if `fetch` is "none"


class Options(NamedTuple):
    policy_ref: str | None = None
    base_policy: str | None = None
    access: Access = Access()
    no_policy: bool = False
    with_changes: bool = False
    base: Policy | None = None


class Changes(NamedTuple):
    """A file's globals, against those of the version that the change starts from."""

    added: tuple[str, ...]
    removed: tuple[str, ...]


class FileResult(NamedTuple):
    path: str
    outcome: Outcome
    reason: str | None = None
    format: str | None = None
    globals: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    needs: frozenset[Entry | Trust] = frozenset()  # the entries that allowed something
    fetch: tuple[str, ...] = ()  # the words of a command that gets content which is not in LFS
    changes: Changes | None = None
    awaits_policy: bool = False  # the change's own policy, which is not in force, would pass it
    # The repository's `trust` entry for this very file, where the base policy fails it anyway.
    overridden_trust: Trust | None = None
    called: frozenset[str] = frozenset()  # those of its globals that loading calls
    # The gate leaves the rest empty.
    ordinary: frozenset[Finding] = frozenset()  # refused names that a library's preset covers
    fixes: Mapping[Finding, tuple[Fix, ...]] = {}
    advice: tuple[str, ...] = ()

    @property
    def status(self) -> str:
        return _STATUSES.get(self.outcome, "skipped")


class Notice(NamedTuple):
    """Worth knowing, but no failure."""

    kind: Literal[
        "policy-widened",
        "expiring",
        "policy",
        "content-missing",
        "scope",
        "secret",
        "line-ends",
        "changes",
        "unknown-format",
        "remote-code",
    ]
    message: str
    path: str | None = None
    line: int | None = None
    exempts: str | None = None  # the pattern of a new `trust` or `exclude` entry
    allows: Entry | None = None  # a new `allow` entry


class Report(NamedTuple):
    files: tuple[FileResult, ...]
    policies: Policies
    notices: tuple[Notice, ...] = ()
    remedy: Remedy | None = None
    swaps: Swaps | None = None
    policy_ref: str | None = None
    ignores_policy: bool = False

    @property
    def failed(self) -> list[FileResult]:
        return [file for file in self.files if file.findings]
