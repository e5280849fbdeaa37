"""Counts and lists in sentences."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    """`1 file`, `2 files`."""
    if count == 1:
        return f"1 {noun}"
    return f"{count} {noun}s"


def shortened(items: Sequence[str], most: int | None, ending: str = "and {} more") -> list[str]:
    """The first few items, and then `ending` with the number of the others.

    It never says `1 more`, which would save no room.
    """
    if most is None or len(items) <= most + 1:
        return list(items)
    return [*items[:most], ending.format(len(items) - most)]


def listed(words: Sequence[str], most: int | None = None) -> str:
    """`a, b and c`, or `a, b and 7 more`."""
    *others, last = shortened(words, most, "{} more")
    if not others:
        return last
    return f"{', '.join(others)} and {last}"
