"""A global that a file names, and what the file does with it."""

from typing import Literal, NamedTuple

# How a pickle uses a global. "instantiated" is bare creation, which skips the constructor.
# "held" is passed as an argument or stored. "irregular" is a call that could not be followed.
# "filled" is an instance given state or appended to, and "hooked" the same after it was given
# items that could pass for its methods. "bound" is fetched from an instance, where the file may
# have stored anything under that name.
Use = Literal["called", "instantiated", "filled", "hooked", "held", "bound", "irregular"]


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
