"""The records in which a report says how to clear its findings."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

FixKind = Literal["preset", "allow", "trust", "convert", "remove", "fetch"]


class Fix(NamedTuple):
    """One way to clear one finding."""

    kind: FixKind
    description: str
    policy: Mapping[str, list[object]] | None = None  # what it adds to the policy, as parsed YAML
    command: str | None = None
    is_automatic: bool = False  # `picklegate fix` applies it, with `--convert` for a conversion
    shared_command: str | None = None  # the same step for all the report's files that need it


class Paste(NamedTuple):
    """Lines of policy YAML, and where they go."""

    where: str
    lines: tuple[str, ...]


class Remedy(NamedTuple):
    """What `picklegate fix` would add to the policy, for the report as a whole."""

    policy_path: str
    command: str
    effect: str  # completes "the command ...", for when the YAML is too long to show
    yaml: tuple[str, ...]
    pastes: tuple[Paste, ...]  # how to make the same change by hand
    adds_presets: bool


class Swaps(NamedTuple):
    """What `picklegate fix --convert` would put in the place of failing files."""

    command: str
    kinds: tuple[str, ...]  # a line for each kind of conversion, the commonest first
