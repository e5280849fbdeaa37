"""Which presets to offer for some names, and which names to be wary of."""

import sys
from collections.abc import Sequence

from picklegate.core.names import canonical
from picklegate.core.policy import catalog
from picklegate.core.policy.match import Policies


def choose_presets(unknown: Sequence[str], all_names: Sequence[str]) -> dict[str, str]:
    """A preset for each name that has one, using few presets."""
    options = {name: _presets_for(name) for name in unknown}
    # One standard class, such as `argparse.Namespace`, is no reason for a library's whole preset.
    related = {
        preset
        for name in all_names
        if _package(name) not in sys.stdlib_module_names
        for preset in _presets_for(name)
        if not catalog.presets_with(canonical(name, python2=True), catalog.DEFAULTS)
    }
    chosen: dict[str, str] = {}
    while True:
        covers = {
            preset: [name for name in options if preset in options[name] and name not in chosen]
            for preset in sorted(related.union(catalog.DEFAULTS))
        }
        best = max(
            covers, key=lambda preset: (len(covers[preset]), _is_home(preset, covers[preset]))
        )
        if not covers[best]:
            return chosen
        chosen |= dict.fromkeys(covers[best], best)


def _presets_for(name: str) -> list[str]:
    owner, _, last = canonical(name, python2=True).rpartition(".")
    return catalog.presets_with(canonical(name, python2=True)) or (
        catalog.presets_with(owner) if last.isupper() and "." in owner else []
    )


def _is_home(preset: str, names: list[str]) -> int:
    """Among presets that cover the same names, prefer the one that holds most of their package."""
    packages = tuple({_package(name) + "." for name in names})
    return sum(each.startswith(packages) for each in catalog.preset(preset).globals)


def near_miss(name: str, rules: Policies) -> str | None:
    """The allowed package that this name's package is one slip away from."""
    package, _, rest = canonical(name, python2=True).partition(".")
    from_presets = {_package(each) for p in catalog.names() for each in catalog.preset(p).globals}
    entries = [canonical(entry.name).partition(".") for entry in rules.allow.all]
    if package in {*from_presets, *sys.stdlib_module_names, *(entry[0] for entry in entries)}:
        return None
    # Short names are near one another by chance, and so are a project's own packages.
    known = {each for each in from_presets if len(each) >= 5}
    known |= {first for first, _, tail in entries if tail == rest or tail.endswith("*")}
    return next((each for each in sorted(known) if _one_slip_apart(package, each)), None)


def _package(name: str) -> str:
    return canonical(name, python2=True).partition(".")[0]


def _one_slip_apart(one: str, other: str) -> bool:
    """They differ by case, or by one letter added, dropped, changed or swapped with the next."""
    one, other = one.lower(), other.lower()
    while one and other and one[0] == other[0]:
        one, other = one[1:], other[1:]
    while one and other and one[-1] == other[-1]:
        one, other = one[:-1], other[:-1]
    return (len(one) <= 1 and len(other) <= 1) or (len(one) == 2 and one == other[::-1])
