"""The recipes' little language: braces, globs and traits."""

import fnmatch
import re

from releases import Definitions


def expand(patterns: str) -> list[str]:
    """Split on white space and expand braces as a shell does. Braces can span lines."""
    patterns = re.sub(r"(?<=[,{])\s+|#.*", "", patterns)
    expanded = []
    for word in patterns.split():
        if braces := re.fullmatch(r"(.*?)\{([^{}]*)\}(.*)", word):
            before, choices, after = braces.groups()
            expanded += expand(" ".join(before + each + after for each in choices.split(",")))
        else:
            expanded.append(word)
    return list(dict.fromkeys(expanded))


def select(patterns: str, definitions: Definitions, problems: list[str]) -> set[str]:
    selected = set()
    for pattern in expand(patterns):
        glob, _, trait = pattern.partition(":")
        matches = fnmatch.filter(definitions, glob)
        names = {name for name in matches if not trait or trait in definitions[name]}
        if not names:
            problems.append(f"{pattern} matches nothing")
        selected |= names
    return selected
