"""Path patterns, in gitignore's syntax: matching them, and writing one for a file."""

import contextlib
import re
import unicodedata
import warnings
from collections.abc import Callable
from functools import cache

_PLAIN = re.compile(r"[\w./=@+, -]*")


def matches(patterns: tuple[str, ...], path: str) -> bool:
    # A line end in a name would get past the `.` that `**` is compiled to.
    return bool(patterns) and _compile(patterns)(_composed(path).replace("\n", "\ufffd"))


@cache
def _compile(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    from pathspec import GitIgnoreSpec

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # `re` is wary of `[[]`
        return GitIgnoreSpec.from_lines(map(_composed, patterns), backend="simple").match_file


def _composed(text: str) -> str:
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


def literal_pattern(path: str) -> str:
    """A pattern for just this path, as nearly as a policy can spell it."""
    if path.startswith("../") or re.match(r"/|[A-Za-z]:/", path):
        return "**/" + literal_pattern(re.sub(r"^([A-Za-z]:)?(/|\.\./)+", "", path))
    path = _composed(path)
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
