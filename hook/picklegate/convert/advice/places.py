"""Short names for the many places in a checkpoint where one kind of value was changed."""

from collections.abc import Sequence

from picklegate.convert.torch.simplify import Change
from picklegate.convert.walk import Path

_MOST_NAMED = 8


def describe(change: Change, places: Sequence[Path]) -> str:
    """Such as "runs.*.loss: a numpy scalar became a number"."""
    return f"{_fold(places)}: {change.was} became {change.became}"


def _fold(places: Sequence[Path]) -> str:
    """Numbered places become one, with `*`, and neighbours share their parent's name.

    `runs.0.loss`, `runs.1.loss`, `meta.a` and `meta.b` give `runs.*.loss, meta.{a, b}`.
    """
    leaves_by_parent: dict[Path, list[str]] = {}
    for place in _with_wildcards(places):
        leaf = place[-1] if place else "the whole file"
        leaves_by_parent.setdefault(place[:-1], []).append(leaf)
    return _few([_family(parent, leaves) for parent, leaves in leaves_by_parent.items()])


def _with_wildcards(places: Sequence[Path]) -> list[Path]:
    alike: dict[Path, set[Path]] = {}
    for place in places:
        pattern = tuple("*" if key.isdigit() else key for key in place)
        alike.setdefault(pattern, set()).add(place)
    folded: list[Path] = []
    for pattern, found in alike.items():
        if len(found) == 1:
            folded += found
        else:
            folded.append(pattern)
    return folded


def _family(parent: Path, leaves: list[str]) -> str:
    listed = _few(leaves)
    if parent and len(leaves) > 1:
        listed = "{" + listed + "}"
    return ".".join((*parent, listed))


def _few(names: list[str]) -> str:
    listed = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        listed += f" and {len(names) - _MOST_NAMED:,} more"
    return listed
