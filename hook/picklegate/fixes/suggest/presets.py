"""Which presets to offer for some names, and which names to be wary of."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, cached_property

from picklegate.core.names import canonical
from picklegate.core.policy import catalog
from picklegate.core.policy.match import Policies

_A_FAMILY = 5  # names of one package
_WELL_KNOWN = (
    *catalog.DEFAULTS,
    "huggingface",
    "lightning",
    "sklearn",
    "pandas",
    "xgboost",
    "lightgbm",
)


def choose_presets(unknown: Mapping[str, str], all_names: Sequence[str]) -> dict[str, str]:
    """A preset for each name that has one, using few presets. All values are canonical names."""
    options = {name: _presets_for(meant) for name, meant in unknown.items()}
    # One borrowed class, such as `argparse.Namespace`, is no reason for a library's whole preset.
    related = {
        preset
        for name in all_names
        if not catalog.presets_with(name, catalog.DEFAULTS)
        for preset in _presets_for(name)
        if _is_about(preset, _package(name))
    }
    chosen: dict[str, str] = {}
    while True:
        covers = {
            preset: [name for name in options if preset in options[name] and name not in chosen]
            for preset in sorted(related.union(catalog.DEFAULTS))
        }
        best = max(covers, key=lambda each: (len(covers[each]), _share(each, covers[each])))
        if not covers[best]:
            return chosen
        chosen |= dict.fromkeys(covers[best], best)


def without_companions(presets: Sequence[str]) -> list[str]:
    brought = {other for each in presets for other in catalog.with_companions([each])[1:]}
    return [each for each in presets if each not in brought]


@cache
def _presets_for(name: str) -> list[str]:
    owner, _, last = name.rpartition(".")
    return catalog.presets_with(name) or (
        catalog.presets_with(owner) if last.isupper() and "." in owner else []
    )


def _is_about(preset: str, package: str) -> bool:
    counts = _packages(preset)
    is_large = counts[package] >= min(_A_FAMILY, max(counts.values()))
    return package not in sys.stdlib_module_names and (
        is_large or package.replace("_", "-") == preset
    )


def _share(preset: str, names: list[str]) -> int:
    """Among presets that cover the same names, prefer the one that holds most of their package."""
    return sum(_packages(preset).get(package, 0) for package in set(map(_package, names)))


@cache
def _packages(preset: str) -> Counter[str]:
    return Counter(name.partition(".")[0] for name in catalog.preset(preset).globals)


class LookAlikes:
    def __init__(self, policies: Policies) -> None:
        self._policies = policies

    def meant_by(self, name: str) -> str | None:
        """The known package that this name's package is one slip away from."""
        package, _, rest = canonical(name).partition(".")
        in_presets = {each for preset in catalog.names() for each in _packages(preset)}
        if package in in_presets or package in sys.stdlib_module_names or package in self._allowed:
            return None
        # Short names are near one another by chance, and so are a project's own packages.
        known = [each for each in in_presets if len(each) >= 5]
        known += [each for each, tails in self._allowed.items() if rest in tails or "*" in tails]
        # `fastapi` is no slip for `fastai`, unless the rest of the name is fastai's too.
        on = {
            each for preset in (*_WELL_KNOWN, *self._policies.presets) for each in _packages(preset)
        }
        return next(
            (
                each
                for each in sorted(known)
                if _one_slip_apart(package, each)
                and (each in on or each in self._allowed or _presets_for(f"{each}.{rest}"))
            ),
            None,
        )

    @cached_property
    def _allowed(self) -> dict[str, set[str]]:
        tails: dict[str, set[str]] = {}
        for entry in self._policies.allow.all:
            package, _, tail = canonical(entry.name).partition(".")
            tails.setdefault(package, set()).add("*" if tail.endswith("*") else tail)
        return tails


def _package(name: str) -> str:
    return name.partition(".")[0]


def _one_slip_apart(one: str, other: str) -> bool:
    """They differ by case, or by one letter added, dropped, changed or swapped with the next."""
    one, other = one.lower(), other.lower()
    while one and other and one[0] == other[0]:
        one, other = one[1:], other[1:]
    while one and other and one[-1] == other[-1]:
        one, other = one[:-1], other[:-1]
    return (len(one) <= 1 and len(other) <= 1) or (len(one) == 2 and one == other[::-1])
