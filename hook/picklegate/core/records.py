"""The frozen records that pass from stage to stage."""

from typing import Literal, NamedTuple

from picklegate.core.sightings import Sighting

# What some findings need to be told apart by. "use": what a pickle does with its globals.
Cause = Literal["use", "line-ends", "torch-tar"]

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
]


MAX_DEPTH = 64


class Limits(NamedTuple):
    depth: int = 8
    members: int = 1_000_000
    bytes: int = 1 << 30


class Finding(NamedTuple):
    rule: Rule
    detail: str = ""  # what there is to say beyond the rule's own wording
    name: str | None = None
    member: str | None = None
    offset: int | None = None
    from_base: bool = False  # by the base policy, so nothing in the repository's can clear it
    cause: Cause | None = None


class Contents(NamedTuple):
    """What reading a file found. `problems` are the findings that need no policy."""

    format: str | None = None
    has_pickle: bool = False
    sightings: tuple[Sighting, ...] = ()
    problems: tuple[Finding, ...] = ()
    top: str | None = None  # what made the top-level object: a global, "dict", "list" or "tuple"
    unopened: str | None = None  # a container in it that could hold pickles, and is not opened
    has_converted_line_ends: bool = False
    is_torchscript: bool = False  # a TorchScript archive is somewhere in it
