"""The frozen records that pass from stage to stage."""

from typing import Literal, NamedTuple

from picklegate.core.sightings import Sighting

Rule = Literal[
    "not-allowed",
    "dangerous",
    "denied",
    "unresolved",
    "irregular",
    "embedded-code",
    "pickle-forbidden",
    "weights-only",
    "unreadable",
    "content-missing",
    "secret",
    "stale-conversion",
]

# Tells apart findings of one rule that need different advice, or that something can excuse.
Cause = Literal[
    "use",  # irregular: what a pickle does with its globals, not how the file is laid out
    "line-ends",  # unreadable: a text pickle that was converted to CRLF
    "torch-tar",  # unreadable: torch's oldest format, which is sound
    "outside-link",  # unreadable: a tracked link that leaves the repository
    "dvc-pointer",  # unreadable: a DVC pointer whose outputs cannot be placed
    "fetch-failed",  # content-missing: the server was asked, in vain
]

MAX_DEPTH = 64  # the most that a policy may set `limits.depth` to


class Limits(NamedTuple):
    """The policy's `limits`, with their defaults."""

    depth: int = 8
    members: int = 1_000_000
    bytes: int = 1 << 30


class Finding(NamedTuple):
    """One reason why a file fails."""

    rule: Rule
    detail: str = ""  # what there is to say beyond the rule's own wording
    name: str | None = None  # the global that it is about
    member: str | None = None
    offset: int | None = None
    from_base: bool = False  # by the base policy, so nothing in the repository's can clear it
    cause: Cause | None = None


class Contents(NamedTuple):
    """What reading a file found, before any policy is applied."""

    format: str | None = None  # its layers, such as "gzip>tar>torch-zip"
    has_pickle: bool = False
    sightings: tuple[Sighting, ...] = ()
    problems: tuple[Finding, ...] = ()  # the findings that need no policy
    top: str | None = None  # what made the top-level object: a global, "dict", "list" or "tuple"
    unopened: str | None = None  # a container in it that could hold pickles, and is not opened
    has_converted_line_ends: bool = False
    is_torchscript: bool = False  # a TorchScript archive is somewhere in it
