"""The recipes' little language: braces, globs and traits."""

import fnmatch
import re

from releases import Definitions


def expand(patterns: str) -> list[str]:
    """Split on white space and expand braces as a shell does: `a.{b,c}` is `a.b` and `a.c`.

    Braces can span lines, and `#` starts a comment.
    """
    patterns = re.sub(r"(?<=[,{])\s+|#.*", "", patterns)
    expanded = []
    for word in patterns.split():
        braces = re.fullmatch(r"(.*?)\{([^{}]*)\}(.*)", word)
        if braces:
            before, choices, after = braces.groups()
            for choice in choices.split(","):
                expanded += expand(before + choice + after)
        else:
            expanded.append(word)
    return list(dict.fromkeys(expanded))


def select(patterns: str, definitions: Definitions, problems: list[str]) -> set[str]:
    """The names that match any `GLOB` or `GLOB:TRAIT`. One that matches nothing is a problem."""
    selected = set()
    for pattern in expand(patterns):
        glob, _, trait = pattern.partition(":")
        names = fnmatch.filter(definitions, glob)
        if trait:
            names = [name for name in names if trait in definitions[name]]
        if not names:
            problems.append(f"{pattern} matches nothing")
        selected.update(names)
    return selected
