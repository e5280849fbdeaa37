"""The ways out that a report offers for its findings."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

FixKind = Literal["preset", "allow", "trust", "convert", "remove", "fetch"]


class Fix(NamedTuple):
    kind: FixKind
    description: str
    policy: Mapping[str, list[object]] | None = None
    command: str | None = None
    is_automatic: bool = False  # `picklegate fix` applies it


class Paste(NamedTuple):
    """Lines of policy YAML, and where they go."""

    where: str
    lines: tuple[str, ...]


class Remedy(NamedTuple):
    """One change to the policy that admits every file that is fit to be admitted."""

    policy_path: str
    command: str
    effect: str
    yaml: tuple[str, ...]
    pastes: tuple[Paste, ...]


class Swaps(NamedTuple):
    """The conversions that one command would put in the place of failing files."""

    command: str
    kinds: tuple[str, ...]
