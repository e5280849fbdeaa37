"""A policy's settings, and what two policies together say about a path.

`Policy` is one file, as `load` gives it. docs/policy.md says what each key means. `Policies` is the
repository's own over an organisation's base policy. Their presets and entries add up, and each
makes its own demands of a file.

`exclude` and `trust` lift demands. The base policy's lift all of them, and the repository's lift
only the repository's. So with `no-pickle: [release/]` in the base policy and `exclude: [release/]`
in the repository's, `release/model.pt` is still read. It fails if it holds a pickle, and is
reported as excluded if it does not.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from picklegate.core.names import canonical, public_spelling
from picklegate.core.policy import catalog
from picklegate.core.policy.paths import Covers, Shortlist, permits, restricts
from picklegate.core.records import Limits

FILE_NAMES = (".picklegate.yaml", ".picklegate.yml")


class Entry(NamedTuple):
    """One item of `allow` or `deny`."""

    name: str  # a global, or a wildcard such as `package.*`
    paths: tuple[str, ...] = ()  # empty for every path
    reason: str | None = None
    expires: str | None = None  # the last day, as in 2030-06-30
    source: str = ""  # the policy file, unless the entry is not written yet
    line: int = 0


class Trust(NamedTuple):
    """One item of `trust`: an exact file that passes, whatever it holds."""

    path: str  # a pattern, or the file's very path
    sha256: str
    reason: str | None = None
    expires: str | None = None  # the last day, as in 2030-06-30
    source: str = ""
    line: int = 0


class Policy(NamedTuple):
    """One policy file. `Policy()` stands for there being none."""

    source: str = FILE_NAMES[0]  # the file's name in messages
    text: str | None = None  # None if there is no such file
    presets: tuple[str, ...] = ()
    defaults: bool | None = None  # None if it does not say, which leaves it to the base policy
    allow: tuple[Entry, ...] = ()
    deny: tuple[Entry, ...] = ()
    no_pickle: tuple[str, ...] = ()
    trust: tuple[Trust, ...] = ()
    exclude: tuple[str, ...] = ()
    limits: Mapping[str, int] = {}  # only those that it sets
    strict: bool = False
    weights_only: tuple[str, ...] = ()


def days_left(item: Entry | Trust) -> float:
    """The days until an item expires. It still holds on its last day, when this is zero."""
    if item.expires is None:
        return float("inf")
    from datetime import date

    return (date.fromisoformat(str(item.expires)) - date.today()).days


def cite(item: Entry | Trust) -> str:
    """Where an item is written, such as `.picklegate.yaml:4`."""
    return f"{item.source}:{item.line}"


# What a policy can ask of a file: that its names are allowed, or what the key of that name says.
Demand = Literal["names", "weights-only", "no-pickle"]
PATH_DEMANDS: frozenset[Demand] = frozenset(["weights-only", "no-pickle"])


class Demands(NamedTuple):
    """What each policy asks of one file. `Demands()` is the usual case."""

    base: frozenset[Demand] = frozenset()
    own: frozenset[Demand] = frozenset(["names"])
    # What lifted demands, which is the file's status if those that remain find nothing.
    exemption: Literal["excluded", "trusted"] | None = None
    exempted_by_base: bool = False

    @property
    def all(self) -> frozenset[Demand]:
        """What either policy asks. A file of which nothing is asked need not be read."""
        return self.base | self.own

    def through_link(self) -> "Demands":
        """The demands on a file that a link brings to this path.

        The repository's policy judges the file's names under the file's own path, so here it asks
        only if it guards this one. If nothing is found, the link is not reported.
        """
        if self.own & PATH_DEMANDS:
            return Demands(self.base, self.own, "excluded")
        return Demands(self.base, frozenset(), "excluded")


_USUAL = Demands()


class Policies:
    """The two policies in force."""

    def __init__(self, own: Policy, base: Policy | None = None) -> None:
        self.own = own
        self.base = base or Policy()
        self.allow = Entries((*own.allow, *self.base.allow), permits)
        denied = [
            entry._replace(name=public_spelling(entry.name))
            for entry in (*self.base.deny, *own.deny)
        ]
        self.deny = Entries(denied, restricts)
        self.trust = (*self.base.trust, *own.trust)
        self.limits = Limits(**{**self.base.limits, **own.limits})
        self._trusted_by_base = frozenset(self.base.trust)
        self._trusted_paths = Shortlist([(entry.path,) for entry in self.trust])
        self._treats_all_paths_alike = not (
            own.exclude or own.no_pickle or own.weights_only or self.base != Policy()
        )

    @cached_property
    def presets(self) -> tuple[str, ...]:
        """Those that are on: the defaults, the chosen ones, and those that they bring."""
        chosen = catalog.with_companions((*self.base.presets, *self.own.presets))
        has_defaults = self.own.defaults
        if has_defaults is None:
            has_defaults = self.base.defaults is not False
        if has_defaults:
            return (*catalog.DEFAULTS, *chosen)
        return chosen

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
            if entry.path == path or permits((entry.path,), path):
                found.append(entry)
        return found

    def demands(self, path: str, trust: Trust | None = None) -> Demands:
        """What each policy asks of a path. `trust` is the entry that has the file's hash."""
        if self._treats_all_paths_alike and not trust:
            return _USUAL  # This saves much of the time in a large repository.
        if permits(self.base.exclude, path):
            return Demands(frozenset(), frozenset(), "excluded", exempted_by_base=True)
        if trust in self._trusted_by_base:
            return Demands(frozenset(), frozenset(), "trusted", exempted_by_base=True)

        of_base = _path_demands(self.base, path)
        # A base policy leaves the names to the repository, unless it rules some out.
        if self.base.strict or any(applies(entry, path, restricts) for entry in self.base.deny):
            of_base |= {"names"}
        if permits(self.own.exclude, path):
            return Demands(of_base, frozenset(), "excluded")
        if trust:
            return Demands(of_base, frozenset(), "trusted")
        return Demands(of_base, _path_demands(self.own, path) | {"names"})


def _path_demands(policy: Policy, path: str) -> frozenset[Demand]:
    demands: set[Demand] = set()
    if restricts(policy.no_pickle, path):
        demands.add("no-pickle")
    if restricts(policy.weights_only, path):
        demands.add("weights-only")
    return frozenset(demands)


class Entries:
    """The items of `allow` or `deny`, indexed so that a look-up stays quick among thousands."""

    def __init__(self, entries: Sequence[Entry], covers: Covers = permits) -> None:
        self.all = entries
        self._covers = covers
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
                if applies(entries[position], path, self._covers):
                    yield entries[position]


def applies(entry: Entry, path: str, covers: Covers = permits) -> bool:
    """Whether an entry has not expired, and holds at this path."""
    if days_left(entry) < 0:
        return False
    return not entry.paths or covers(entry.paths, path)


def wildcards_over(name: str) -> list[str]:
    """The wildcards that span a name, narrowest first: `a.b.*` and `a.*` for `a.b.c`."""
    wildcards = []
    package = name.rpartition(".")[0]
    while package:
        wildcards.append(package + ".*")
        package = package.rpartition(".")[0]
    return wildcards
