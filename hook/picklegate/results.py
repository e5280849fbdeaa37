"""The records that say what a run of the gate is asked to do, and what comes of it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.policy.model import Entry, Policies, Trust
from picklegate.core.records import Contents, Finding

# Which LFS content to read from the server. "missing" leaves out images and the like.
Fetch = Literal["none", "missing", "all"]

# A progress bar. It takes a label, and yields the function to call with each count of bytes done.
Progress = Callable[[str], AbstractContextManager[Callable[[int], object]]]

Outcome = Literal["failed", "passed", "trusted", "skipped", "excluded", "not_read"]

NoticeKind = Literal[
    "changes",  # the globals that a file gained and lost
    "commit",  # the one that an address on the Hub stood for
    "content-missing",
    "expiring",  # a policy entry
    "line-ends",  # a text pickle has CRLF
    "policy",  # it may not be the one that the user expects
    "policy-widened",
    "remote-code",  # a config names Python files to import
    "scope",  # other files were checked than the changed ones
    "unknown-format",  # a file is only named like a checkpoint
]


def _no_progress(label: str) -> AbstractContextManager[Callable[[int], object]]:
    return nullcontext(lambda count: None)


class Access(NamedTuple):
    """How far a run may go to get at content, and what to do where that is not enough."""

    fetch: Fetch = "none"
    allow_missing: bool = False
    token: str | None = None
    lfsconfig_from: str | None = None  # the commit whose .lfsconfig may name the LFS server
    progress: Progress = _no_progress
    fetch_blobs: bool = False  # get what a partial clone lacks, even if `fetch` is "none"
    runs_filters: bool = False  # git may run the repository's filters, to compare a file with it

    def starting_from(self, commit: str | None) -> "Access":
        """Take the LFS server from the commit that a change starts from, which it cannot edit."""
        return self._replace(lfsconfig_from=commit or self.lfsconfig_from)


OFFLINE = Access()


class Changes(NamedTuple):
    """A file's globals, against those of the version that the change starts from."""

    added: tuple[str, ...]
    removed: tuple[str, ...]


class Verdict(NamedTuple):
    """What became of one file."""

    path: str
    outcome: Outcome
    reason: str | None = None  # why it was not judged
    contents: Contents = Contents()  # what reading it found
    findings: tuple[Finding, ...] = ()
    needs: frozenset[Entry | Trust] = frozenset()  # the policy's entries that let something pass
    # For a file that was read, this opens the same bytes again while the project is open, be they
    # behind a pointer, a link or a server. It raises what `View.open` does.
    reopen: Callable[[], Blob] | None = None
    sha256: str | None = None  # known without hashing if a pointer stands for the file
    fetch: tuple[str, ...] = ()  # the words of a command that gets content which is not in LFS
    dvc_pointer: str | None = None  # the path of the DVC file whose output it is
    changes: Changes | None = None
    awaits_policy: bool = False  # the change's own policy, which is not in force, would pass it
    # The repository's `trust` entry for this very file, where the base policy fails it anyway.
    overridden_trust: Trust | None = None

    @property
    def globals(self) -> tuple[str, ...]:
        """The names that loading imports. What `getattr` fetches has an owner, and is not one."""
        sightings = self.contents.sightings
        return tuple(
            sorted({each.dotted for each in sightings if each.resolved and not each.owner})
        )

    @property
    def status(self) -> str:
        """The outcome in the JSON report's three words."""
        if self.outcome == "failed":
            return "fail"
        if self.outcome in ("passed", "trusted"):
            return "pass"
        return "skipped"


class Notice(NamedTuple):
    """A warning or a note: worth knowing, but no failure."""

    kind: NoticeKind
    message: str
    path: str | None = None
    line: int | None = None
    # A "policy-widened" notice may say what was added, so that its effect can be explained.
    exempts: str | None = None  # the pattern of a `trust` or `exclude` entry
    allows: Entry | None = None
    preset: str | None = None


class Report(NamedTuple):
    """All that a run found. Every output format is rendered from this."""

    files: tuple[Verdict, ...]
    policies: Policies
    notices: tuple[Notice, ...] = ()
    policy_ref: str | None = None  # the commit that the policy was taken from
    why_no_policy: str | None = None  # such as "--no-policy", if none was looked for
    set_aside: int = 0  # the changed files that pre-commit's own `files` and `exclude` left out

    @property
    def failed(self) -> list[Verdict]:
        return [file for file in self.files if file.findings]
