"""The frozen records that pass from stage to stage."""

from typing import Literal, NamedTuple

# How a pickle uses a global. "instantiated" is bare creation, which skips the constructor.
# "held" is passed as an argument or stored. "irregular" is a call that could not be followed.
# "filled" is an instance given state or appended to, and "hooked" the same after it was given
# items that could pass for its methods. "bound" is fetched from an instance, where the file may
# have stored anything under that name.
Use = Literal["called", "instantiated", "filled", "hooked", "held", "bound", "irregular"]
# What some findings need to be told apart by. "use": what a pickle does with its globals.
Cause = Literal["use", "line-ends"]

Rule = Literal[
    "not-allowed",
    "dangerous",
    "denied",
    "unresolved",
    "irregular",
    "embedded-code",
    "pickle-forbidden",
    "unreadable",
    "content-missing",
]


MAX_DEPTH = 64


class Limits(NamedTuple):
    depth: int = 8
    members: int = 1_000_000
    bytes: int = 1 << 30


class Sighting(NamedTuple):
    """A global, where it first occurs and how it is used."""

    module: str
    name: str
    canonical: str
    member: str | None
    offset: int
    uses: frozenset[Use]
    owner: str | None = None  # the global that `getattr` took it from
    resolved: bool = True
    # Its arguments that are globals, by position. None stands for an object.
    handed: frozenset[tuple[int, str | None]] = frozenset()

    @property
    def dotted(self) -> str:
        return f"{self.module}.{self.name}"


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
