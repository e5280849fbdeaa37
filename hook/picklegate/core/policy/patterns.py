"""Path patterns, in gitignore's syntax."""

import contextlib
import re
import unicodedata
import warnings
from collections.abc import Callable
from functools import cache


def matches(patterns: tuple[str, ...], path: str) -> bool:
    # A line end in a name would get past the `.` that `**` is compiled to.
    return bool(patterns) and _compile(patterns)(composed(path).replace("\n", "\ufffd"))


@cache
def _compile(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    from pathspec import GitIgnoreSpec

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # `re` is wary of `[[]`
        return GitIgnoreSpec.from_lines(map(composed, patterns), backend="simple").match_file


def composed(text: str) -> str:
    """One spelling of an accented letter, whatever the system or the locale made of it."""
    if text.isascii():
        return text
    with contextlib.suppress(UnicodeError):
        text = text.encode("utf-8", "surrogateescape").decode()
    return unicodedata.normalize("NFC", text)


def normalise(pattern: str) -> str:
    """`./x` means the root's `x`."""
    return re.sub(r"^(!?)(\./)+", r"\1/", pattern)


def fault(pattern: str) -> str | None:
    """Why a pattern would not do what it seems to."""
    if "\\" in pattern or not pattern.isprintable():
        return "has a backslash or a control character: separate folders with `/`, also on Windows"
    if not pattern.strip("!/. ") or pattern.startswith("#"):
        return "matches nothing: write `**` for every file, or `/#name` for a leading `#`"
    if re.match(r"!?[A-Za-z]:/|~/", pattern) or ".." in pattern.split("/"):
        return "is outside the repository: patterns are relative to its root"
    if pattern[0] in "\u2018\u201c":
        return 'has typographic quotes: use plain `"`'
    if re.search(r"\[[^\]]*$|\[[^\]]*/|\[!?\]", re.sub(r"\[!?\]?[^\]/]+\]", "", pattern)):
        return "has a `[` that is not closed: write `[[]` for the character itself"
    if "[" in pattern:
        try:
            _compile((pattern,))
        except (ValueError, re.error):
            return "has a malformed `[...]` range"
    return None
