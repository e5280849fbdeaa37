"""The frozen records that pass from stage to stage."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

# How a pickle uses a global. "instantiated" is bare creation, which skips the constructor.
# "held" is passed as an argument or stored. "irregular" is a call that could not be followed.
Use = Literal["called", "instantiated", "held", "irregular"]

Rule = Literal[
    "not-allowed",
    "dangerous",
    "denied",
    "unresolved",
    "embedded-code",
    "pickle-forbidden",
    "unreadable",
    "content-missing",
]
FixKind = Literal["preset", "allow", "trust", "convert", "remove", "fetch"]


class Limits(NamedTuple):
    depth: int = 8
    members: int = 1_000_000
    bytes: int = 1 << 30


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


class Sighting(NamedTuple):
    """A global, where it first occurs and how it is used."""

    module: str
    name: str
    member: str | None
    offset: int
    uses: frozenset[Use]
    owner: str | None = None  # the global that `getattr` took it from
    resolved: bool = True

    @property
    def dotted(self) -> str:
        return f"{self.module}.{self.name}"


class Fix(NamedTuple):
    kind: FixKind
    description: str
    policy: Mapping[str, list[object]] | None = None
    command: str | None = None


class Finding(NamedTuple):
    rule: Rule
    detail: str = ""  # what there is to say beyond the rule's own wording
    name: str | None = None
    member: str | None = None
    offset: int | None = None
    fixes: tuple[Fix, ...] = ()
    from_base: bool = False  # by the base policy, so nothing in the repository's can clear it


class Contents(NamedTuple):
    """What reading a file found. `problems` are the findings that need no policy."""

    format: str | None = None
    has_pickle: bool = False
    sightings: tuple[Sighting, ...] = ()
    problems: tuple[Finding, ...] = ()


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
