"""A repository's policy over an optional base policy, and which of their entries match."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from picklegate.core.danger import is_imported_danger
from picklegate.core.names import canonical, is_dunder, public_spelling
from picklegate.core.policy import catalog
from picklegate.core.policy.model import Entry, Policy, Trust, days_left
from picklegate.core.policy.patterns import Shortlist, matches
from picklegate.core.records import Limits
from picklegate.core.sightings import Sighting

_NAMES_OF_OPEN = {"builtins.open", "io.open"}


class Entries:
    """The items of `allow` or `deny`, indexed so that a look-up stays quick among thousands."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.all = entries
        self._by_name: dict[str, list[Entry]] = {}
        self._shortlists: dict[str, Shortlist] = {}
        for entry in entries:
            spellings = {canonical(entry.name), canonical(entry.name, python2=True)}
            for spelling in spellings:
                self._by_name.setdefault(spelling, []).append(entry)

    def named(self, names: Iterable[str]) -> Iterator[Entry]:
        """The entries for these names, wherever and whenever they apply."""
        for name in names:
            yield from self._by_name.get(name, ())

    def in_force(self, names: Iterable[str], path: str) -> Iterator[Entry]:
        """The entries for these names that have not expired and that apply at a path."""
        for name in names:
            entries = self._by_name.get(name)
            if entries is None:
                continue
            if name not in self._shortlists:
                self._shortlists[name] = Shortlist([entry.paths for entry in entries])
            for position in self._shortlists[name].at(path):
                if applies(entries[position], path):
                    yield entries[position]


class Policies:
    """The two policies in force. Their presets and entries add up."""

    def __init__(self, own: Policy, base: Policy | None = None) -> None:
        self.own = own
        self.base = base or Policy()
        self.presets = _presets_in_force(own, self.base)
        self.allow = Entries((*own.allow, *self.base.allow))
        denied = (*self.base.deny, *own.deny)
        self.deny = Entries([entry._replace(name=public_spelling(entry.name)) for entry in denied])
        self.trust = (*self.base.trust, *own.trust)
        self.limits = Limits(**{**self.base.limits, **own.limits})
        self._trusted_paths = Shortlist([(entry.path,) for entry in self.trust])

    @cached_property
    def floor(self) -> "Policies":
        """The base policy alone, for what it demands whatever the repository's says.

        Its limits are the higher of the two, so that lowering one hides nothing from it.
        """
        highest = {}
        for key, base_limit in Limits(**self.base.limits)._asdict().items():
            highest[key] = max(base_limit, getattr(self.limits, key))
        return Policies(Policy(limits=highest), self.base)

    def trusts_for(self, path: str) -> list[Trust]:
        """The `trust` entries for a path, whatever their hash. The base policy's come first."""
        found = []
        for position in self._trusted_paths.at(path):
            entry = self.trust[position]
            if entry.path == path or matches((entry.path,), path):
                found.append(entry)
        return found


def _presets_in_force(own: Policy, base: Policy) -> tuple[str, ...]:
    chosen = catalog.with_companions((*base.presets, *own.presets))
    has_defaults = own.defaults
    if has_defaults is None:
        has_defaults = base.defaults is not False
    if has_defaults:
        return (*catalog.DEFAULTS, *chosen)
    return chosen


def applies(entry: Entry, path: str) -> bool:
    """Whether an entry has not expired, and holds at this path."""
    if days_left(entry) < 0:
        return False
    return not entry.paths or matches(entry.paths, path)


def wildcards_over(name: str) -> list[str]:
    """The wildcards that span a name, narrowest first: `a.b.*` and `a.*` for `a.b.c`."""
    wildcards = []
    package = name.rpartition(".")[0]
    while package:
        wildcards.append(package + ".*")
        package = package.rpartition(".")[0]
    return wildcards


def wildcard_allows(entry: Entry, sighting: Sighting) -> bool:
    """Whether a name under a wildcard is a plain one, which the package itself likely defines.

    An attribute path, a dunder or a name such as `os` can reach whatever the package imported.
    """
    if not sighting.name.isidentifier() or is_imported_danger(sighting.name):
        return False
    parts_under_star = sighting.dotted.split(".")[entry.name.count(".") :]
    return not any(map(is_dunder, parts_under_star))


def denying_names(sighting: Sighting, *, is_dangerous: bool) -> Iterator[str]:
    """Every name under which a `deny` entry means this global."""
    for name in sorted(_spellings(sighting)):
        parts = name.split(".")
        for length in range(len(parts), 1, -1):
            yield ".".join(parts[:length])
            if is_dangerous:
                # People deny `torch.load`, which is pickled as `torch.serialization.load`.
                yield f"{parts[0]}.{parts[length - 1]}"
        yield from wildcards_over(name)


def _spellings(sighting: Sighting) -> set[str]:
    names = [sighting.canonical, sighting.dotted]
    # An attribute path can walk through a module that another imported: `pkg` and `os.system`.
    attributes = sighting.name.split(".")
    for start in range(len(attributes) - 1):
        names.append(".".join(attributes[start:]))
    spellings = {public_spelling(name) for name in names}
    if spellings & _NAMES_OF_OPEN:
        spellings |= _NAMES_OF_OPEN
    return spellings
