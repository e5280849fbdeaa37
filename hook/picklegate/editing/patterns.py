"""Patterns made from paths."""

import re

from picklegate.core.policy.patterns import composed

_PLAIN = re.compile(r"[\w./=@+, -]*")


def literal_pattern(path: str) -> str:
    """A pattern for just this path, as nearly as a policy can spell it."""
    if path.startswith("../") or re.match(r"/|[A-Za-z]:/", path):
        return "**/" + literal_pattern(re.sub(r"^([A-Za-z]:)?(/|\.\./)+", "", path))
    path = composed(path)
    if not _PLAIN.fullmatch(path):
        path = re.sub(r"[\[*?]", r"[\g<0>]", path)
        path = "".join(each if each.isprintable() and each != "\\" else "?" for each in path)
    path = re.sub(r" $", "?", path)
    return path if re.match(r"[\w.*]", path) else "/" + path


def lasting_pattern(path: str) -> str:
    """A pattern that matches later runs too: `checkpoint-500/` becomes `checkpoint-*/`."""
    pattern = literal_pattern(path)
    stem, suffixes = re.fullmatch(r"(.*?)((?:\.[A-Za-z]\w*)*)", pattern).groups()  # type: ignore[union-attr]
    pattern = re.sub(r"\d+(\.\d+)?", "*", stem) + suffixes
    return pattern if "/" in pattern else "/" + pattern
