"""Notice a package whose name imitates a known one, as `torchh` does.

`fix` would otherwise write an entry for it, which a reviewer could read without seeing the slip.
"""

import sys
from collections.abc import Iterable
from functools import cached_property

from picklegate.core.names import canonical
from picklegate.core.policy import catalog
from picklegate.core.policy.match import Policies
from picklegate.suggest.presets import package_of, package_sizes, presets_for

# Shorter names are one slip from one another by chance.
_SHORTEST_IMITATED = 5
# The packages of these presets are worth imitating whether or not the policy has them on.
_WELL_KNOWN = (
    *catalog.DEFAULTS,
    "huggingface",
    "lightning",
    "sklearn",
    "pandas",
    "xgboost",
    "lightgbm",
)


class LookAlikes:
    """A package is known if a preset or one of the policy's entries has a name from it."""

    def __init__(self, policies: Policies) -> None:
        self._policies = policies

    def imitated_package(self, name: str) -> str | None:
        """The known package that this name's package is one slip away from, if any."""
        package, _, rest = canonical(name).partition(".")
        if package in self._known or package in sys.stdlib_module_names:
            return None
        for known in sorted(self._known):
            if _is_one_slip_apart(package, known) and self._could_pass_for(known, rest):
                return known
        return None

    def _could_pass_for(self, package: str, rest: str) -> bool:
        """Whether a reader would take `package.rest` for a name that they know."""
        allowed = self._allowed.get(package)
        if allowed and (rest in allowed or "*" in allowed):
            return True
        if package not in self._in_presets or len(package) < _SHORTEST_IMITATED:
            return False
        if allowed or package in self._familiar:
            return True
        # `fastapi` is no slip for `fastai`, unless the rest of the name is fastai's too.
        return bool(presets_for(f"{package}.{rest}"))

    @cached_property
    def _known(self) -> set[str]:
        return self._in_presets | self._allowed.keys()

    @cached_property
    def _in_presets(self) -> set[str]:
        return _packages_of(catalog.names())

    @cached_property
    def _familiar(self) -> set[str]:
        return _packages_of([*_WELL_KNOWN, *self._policies.presets])

    @cached_property
    def _allowed(self) -> dict[str, set[str]]:
        """The names that entries allow in each package, with `*` for any wildcard."""
        allowed: dict[str, set[str]] = {}
        for entry in self._policies.allow.all:
            name = canonical(entry.name)
            rest = name.partition(".")[2]
            if rest.endswith("*"):
                rest = "*"
            allowed.setdefault(package_of(name), set()).add(rest)
        return allowed


def _packages_of(presets: Iterable[str]) -> set[str]:
    return {package for preset in presets for package in package_sizes(preset)}


def _is_one_slip_apart(one: str, other: str) -> bool:
    """Whether two words differ only in case, or by a letter added, dropped, changed or swapped."""
    one = one.lower()
    other = other.lower()
    # Cut off what they share at each end: `nunpy` and `numpy` leave `n` and `m`.
    while one and other and one[0] == other[0]:
        one = one[1:]
        other = other[1:]
    while one and other and one[-1] == other[-1]:
        one = one[:-1]
        other = other[:-1]
    is_one_letter = len(one) <= 1 and len(other) <= 1
    is_swapped_pair = len(one) == 2 and one == other[::-1]
    return is_one_letter or is_swapped_pair
