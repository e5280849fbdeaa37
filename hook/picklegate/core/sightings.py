"""A global that a file names, and what the file does with it."""

from typing import Literal, NamedTuple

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
