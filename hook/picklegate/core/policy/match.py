"""A repository's policy over an optional base policy, and which of their entries match."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from picklegate.core.danger import is_module_alias
from picklegate.core.names import canonical, is_dunder, public_spelling
from picklegate.core.policy import catalog
from picklegate.core.policy.model import Entry, Policy, Trust, days_left
from picklegate.core.policy.patterns import Shortlist, matches
from picklegate.core.records import Limits
from picklegate.core.sightings import Sighting

_OPEN = {"builtins.open", "io.open"}  # one function


class Entries:
    """The items of `allow` or `deny`, filed so that a look-up costs the same however many."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.all = entries
        self._by_name: dict[str, list[Entry]] = {}
        self._shortlists: dict[str, Shortlist] = {}
        for entry in entries:
            for key in {canonical(entry.name), canonical(entry.name, python2=True)}:
                self._by_name.setdefault(key, []).append(entry)

    def named(self, keys: Iterable[str]) -> Iterator[Entry]:
        return (entry for key in keys for entry in self._by_name.get(key, ()))

    def in_force(self, keys: Iterable[str], path: str) -> Iterator[Entry]:
        """The entries of these names that have not expired and apply at a path."""
        for key in filter(self._by_name.__contains__, keys):
            entries = self._by_name[key]
            if key not in self._shortlists:
                self._shortlists[key] = Shortlist([entry.paths for entry in entries])
            chosen = (entries[position] for position in self._shortlists[key].at(path))
            yield from (entry for entry in chosen if applies(entry, path))


class Policies:
    """The two policies in force. Their entries add up."""

    def __init__(self, own: Policy, base: Policy | None = None) -> None:
        self.own, self.base = own, base or Policy()
        defaults = own.defaults if own.defaults is not None else self.base.defaults
        chosen = catalog.with_companions((*self.base.presets, *own.presets))
        self.presets = chosen if defaults is False else (*catalog.DEFAULTS, *chosen)
        self.allow = Entries((*own.allow, *self.base.allow))
        denied = (*self.base.deny, *own.deny)
        self.deny = Entries([each._replace(name=public_spelling(each.name)) for each in denied])
        self.trust = (*self.base.trust, *own.trust)
        self.limits = Limits(**{**self.base.limits, **own.limits})
        self._trusted_paths = Shortlist([(entry.path,) for entry in self.trust])

    @cached_property
    def floor(self) -> "Policies":
        """What the base policy demands, whatever the repository's says."""
        limits = map(max, self.limits, Limits(**self.base.limits))
        highest = dict(zip(Limits._fields, limits, strict=True))
        return Policies(Policy(presets=tuple(catalog.names()), limits=highest), self.base)

    def trusts_for(self, path: str) -> list[Trust]:
        """The base policy's come first."""
        listed = (self.trust[position] for position in self._trusted_paths.at(path))
        return [each for each in listed if each.path == path or matches((each.path,), path)]


def applies(entry: Entry, path: str) -> bool:
    return days_left(entry) >= 0 and (not entry.paths or matches(entry.paths, path))


def wildcards_over(name: str) -> list[str]:
    """`a.b.*` and `a.*`, for `a.b.c`."""
    return [name[: index + 1] + "*" for index in range(len(name) - 1, 0, -1) if name[index] == "."]


def wildcard_allows(entry: Entry, sighting: Sighting) -> bool:
    """Only plain names: the rest can reach whatever the package has imported."""
    below = sighting.dotted.split(".")[entry.name.count(".") :]
    return (
        sighting.name.isidentifier()
        and not any(map(is_dunder, below))
        and not is_module_alias(sighting.name)
    )


def denying_names(sighting: Sighting, *, is_dangerous: bool) -> Iterator[str]:
    """Every name under which a `deny` entry means this global."""
    attributes = sighting.name.split(".")
    # An attribute path can walk through a module that another one imported.
    inner = [".".join(attributes[start:]) for start in range(len(attributes) - 1)]
    names = set(map(public_spelling, (sighting.canonical, sighting.dotted, *inner)))
    for name in sorted(names | _OPEN if names & _OPEN else names):
        parts = name.split(".")
        for length in range(len(parts), 1, -1):
            yield ".".join(parts[:length])
            if is_dangerous:  # `torch.load` is pickled as `torch.serialization.load`
                yield f"{parts[0]}.{parts[length - 1]}"
        yield from wildcards_over(name)
