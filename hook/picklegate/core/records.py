"""The frozen records that pass from stage to stage."""

from typing import Literal, NamedTuple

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
    "unreviewed",  # dangerous: only its module is in doubt
    "line-ends",  # unreadable: a text pickle that was converted to CRLF
    "torch-tar",  # unreadable: torch's oldest format, which is sound
    "outside-link",  # unreadable: a tracked link that leaves the repository
    "dvc-pointer",  # unreadable: a DVC pointer whose outputs cannot be placed
    "fetch-failed",  # content-missing: the server was asked, in vain
]

Use = Literal[
    # What the pickle does with the global itself.
    "called",
    "instantiated",  # created bare, without running its constructor
    "held",  # passed to a call as an argument, or stored
    "stored",  # put anywhere but directly among a call's arguments; always comes with "held"
    "bound",  # fetched from an instance, where the file may have put anything under that name
    "irregular",  # used in a way that the reader could not follow
    # What the pickle does with the objects that the global makes.
    "given-state",  # BUILD
    "given-items",  # SETITEM and SETITEMS
    "appended",  # APPEND, APPENDS and ADDITEMS
    "hooked",  # given state or appended to, after items that could pass for its methods
]

MAX_DEPTH = 64  # the most that a policy may set `limits.depth` to


class Limits(NamedTuple):
    """The policy's `limits`, with their defaults."""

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
    # The globals among its arguments, as pairs of position and name. None stands for an object.
    handed: frozenset[tuple[int, str | None]] = frozenset()

    @property
    def dotted(self) -> str:
        return f"{self.module}.{self.name}"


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
    secret: Finding | None = None  # apart from `problems`, since it is no bar to converting
    top: str | None = None  # what made the top-level object: a global, "dict", "list" or "tuple"
    not_read: str | None = None  # why some or all of it, which could hold pickles, was not read
    is_misnamed: bool = False  # `not_read` is worth a warning: only checkpoints have such a name
    has_torch_file: bool = False  # it is one, or has one among its members
    has_converted_line_ends: bool = False
    is_torchscript: bool = False  # a TorchScript archive is somewhere in it
