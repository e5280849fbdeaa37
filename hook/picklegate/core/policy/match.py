"""A repository's policy over an optional base policy, and which of their entries match."""

from collections.abc import Iterable

from picklegate.core.danger import is_module_alias
from picklegate.core.names import canonical, is_dunder
from picklegate.core.policy import catalog
from picklegate.core.policy.model import Entry, Policy, Trust, days_left
from picklegate.core.policy.patterns import matches
from picklegate.core.records import Limits, Sighting


class Rules:
    def __init__(self, policy: Policy, base: Policy | None = None) -> None:
        self.policy, self.base = policy, base or Policy()
        defaults = policy.defaults if policy.defaults is not None else self.base.defaults
        chosen = (*self.base.presets, *policy.presets)
        self.presets = chosen if defaults is False else (*catalog.DEFAULTS, *chosen)
        self.allow = (*policy.allow, *self.base.allow)
        self.trust = (*policy.trust, *self.base.trust)
        limits = {**self.base.limits, **policy.limits}
        # Lowering a limit must not hide a file from the base policy.
        if self.base.deny or self.base.no_pickle:
            floor = Limits(**self.base.limits)._asdict()
            limits = {key: max(value, floor[key]) for key, value in limits.items()}
        self.limits = Limits(**limits)

    def floor_reaches(self, path: str) -> bool:
        """Whether the base policy has a say, even if the repository excludes or trusts a path."""
        return matches(self.base.no_pickle, path) or bool(applicable(self.base.deny, path))

    def trusts_for(self, path: str) -> list[Trust]:
        return [each for each in self.trust if each.path == path or matches((each.path,), path)]


def applicable(entries: Iterable[Entry], path: str) -> list[Entry]:
    """The entries that have not expired and are in force at a path."""
    return [entry for entry in entries if days_left(entry) >= 0 and in_scope(entry, path)]


def in_scope(entry: Entry, path: str) -> bool:
    return not entry.paths or matches(entry.paths, path)


def names_exactly(entry: Entry, dotted: str) -> bool:
    return entry.name[-1] != "*" and canonical(entry.name) == canonical(dotted)


def mentions(entry: Entry, dotted: str) -> bool:
    return names_exactly(entry, dotted) or _is_under_wildcard(entry, dotted)


def _is_under_wildcard(entry: Entry, dotted: str) -> bool:
    return entry.name[-1] == "*" and (
        dotted.startswith(entry.name[:-1])
        or canonical(dotted).startswith(canonical(entry.name)[:-1])
    )


def wildcard_allows(entry: Entry, sighting: Sighting) -> bool:
    """Only plain names: the rest can reach whatever the package has imported."""
    if not _is_under_wildcard(entry, sighting.dotted) or not sighting.name.isidentifier():
        return False
    below = sighting.dotted.split(".")[entry.name.count(".") :]
    return not any(map(is_dunder, below)) and not is_module_alias(sighting.name)
