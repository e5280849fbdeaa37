"""What a run is asked to do, and what comes of it."""

from typing import Literal, NamedTuple

from picklegate.core.records import Finding


class Access(NamedTuple):
    """What to do about content that is not on this machine."""

    fetch: Literal["none", "missing", "all"] = "none"
    allow_missing: bool = False
    token: str | None = None
    lfsconfig_from: str | None = None  # a commit to take it from where the change has no base


class Options(NamedTuple):
    policy_ref: str | None = None
    base_policy: str | None = None
    access: Access = Access()


class Evidence(NamedTuple):
    """What the fixes for a failing file depend on."""

    sha256: str | None = None
    differs_from_disk: bool = False
    converts_to: str | None = None  # "safetensors", "json" or "lightning", where conversion works
    fetch: tuple[str, ...] = ()


class FileResult(NamedTuple):
    path: str
    status: Literal["pass", "fail", "skipped"]
    reason: str | None = None
    format: str | None = None
    globals: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    unread: bool = False  # skipped although it might hold a pickle
    evidence: Evidence = Evidence()
    advice: tuple[str, ...] = ()


class Notice(NamedTuple):
    """Worth knowing, but no failure."""

    kind: Literal["policy-widened", "expiring", "policy", "content-missing", "scope"]
    message: str
    path: str | None = None
    line: int | None = None


class Paste(NamedTuple):
    """Lines of policy YAML, and where they go."""

    where: str
    lines: tuple[str, ...]


class Remedy(NamedTuple):
    """One change to the policy that admits every file that is fit to be admitted."""

    policy_path: str
    command: str
    stage_command: str | None
    pastes: tuple[Paste, ...]


class Report(NamedTuple):
    files: tuple[FileResult, ...]
    notices: tuple[Notice, ...] = ()
    remedy: Remedy | None = None

    @property
    def failed(self) -> list[FileResult]:
        return [file for file in self.files if file.status == "fail"]
