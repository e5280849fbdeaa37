"""Path patterns, in gitignore's syntax.

They are matched a folder at a time, since one regular expression for a whole pattern can take
exponential time.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache, lru_cache

_WILD = re.compile(r"[*?\[\]]")
_FEW = 8
_NO_MATCH, _FOLDER_MATCH, _FILE_MATCH = range(3)


def matches(patterns: tuple[str, ...], path: str) -> bool:
    """The last pattern that names the file decides, or else the last that names a folder of it."""
    if not patterns:
        return False
    parts = _parts(path)
    strength, position = max(
        ((_match(patterns[n], parts), n) for n in _shortlist(patterns).at(path)), default=(0, 0)
    )
    return strength != _NO_MATCH and patterns[position][0] != "!"


def leads_through(patterns: tuple[str, ...], folder: str) -> bool:
    """Whether a pattern names this folder on its way to files below it.

    `release/*.pkl` leads through `release`. `*.pkl` names no folder, so it leads through none.
    """
    parts = _parts(folder)
    for pattern in patterns:
        if pattern.startswith("!"):
            continue
        segments = _segments(pattern)
        for count in range(1, len(segments)):
            start = segments[:count]
            if set(start) != {"**"} and _match("/" + "/".join(start), parts) == _FILE_MATCH:
                return True
    return False


class Shortlist:
    """Which of many lists of patterns could match a path, without trying them all."""

    def __init__(self, lists: Sequence[Sequence[str]]) -> None:
        self._count = len(lists)
        self._filed: dict[str, list[int]] = {}
        if self._count > _FEW:
            rows = [(n, _keys(each)) for n, item in enumerate(lists) for each in item or ["*"]]
            uses = Counter(key for _, keys in rows for key in keys)
            for position, keys in rows:
                rarest = min(keys, key=lambda key: (uses[key], -len(key)), default="")
                self._filed.setdefault(rarest, []).append(position)

    def at(self, path: str) -> Sequence[int]:
        if not self._filed:
            return range(self._count)
        keys = {""}
        for part in _parts(path):
            keys.update("/" + part[: n + 1] for n in range(len(part)))
            keys.update(part[n:] + "/" for n in range(len(part)))
        return sorted({position for key in keys for position in self._filed.get(key, ())})


@cache
def _shortlist(patterns: tuple[str, ...]) -> Shortlist:
    return Shortlist([(pattern,) for pattern in patterns])


def _keys(pattern: str) -> list[str]:
    """How some part of a matching path must start (`/a`) or end (`z/`)."""
    pieces = [_WILD.split(segment) for segment in _segments(pattern)]
    ends = [key for each in pieces for key in ("/" + each[0], each[-1] + "/")]
    return [key for key in ends if key != "/"]


@lru_cache(maxsize=16)
def _parts(path: str) -> list[str]:
    return composed(path).removeprefix("/").split("/")


@cache
def _segments(pattern: str) -> list[str]:
    body = re.sub(r"\[\^(\]?[^\]]*\])", r"[!\1", composed(pattern).rstrip().removeprefix("!"))
    segments = body.removeprefix("/").removesuffix("/").split("/")
    if segments == ["**"]:
        return ["**", "*"]
    return segments if "/" in body.removesuffix("/") else ["**", *segments]


def _match(pattern: str, parts: list[str]) -> int:
    segments = _segments(pattern)
    reached: Sequence[int] = [0]
    for segment in segments:
        ahead = [index for index in reached if index < len(parts)]
        if not ahead:
            return _NO_MATCH
        if segment == "**":
            reached = range(ahead[0], len(parts) + 1)
        elif _WILD.search(segment):
            reached = [index + 1 for index in ahead if fnmatchcase(parts[index], segment)]
        else:
            reached = [index + 1 for index in ahead if parts[index] == segment]
    if len(parts) in reached and not pattern.endswith("/"):
        return _FILE_MATCH
    return _FOLDER_MATCH if reached and reached[0] < len(parts) else _NO_MATCH


def composed(text: str) -> str:
    """One spelling of an accented letter, whatever the system or the locale made of it."""
    if text.isascii():
        return text
    import unicodedata

    with contextlib.suppress(UnicodeError):
        text = text.encode("utf-8", "surrogateescape").decode()
    return unicodedata.normalize("NFC", text)


def normalise(pattern: str) -> str:
    """`./x` means the root's `x`."""
    return re.sub(r"^(!?)(\./)+", r"\1/", pattern)


def fault(pattern: str) -> str | None:
    """Why a pattern would not do what it seems to."""
    if "\n" in pattern:
        return "has a line break: list each path on its own line, after `- `, with no backslash"
    if "\\" in pattern or not pattern.isprintable():
        return "has a backslash or a control character: separate folders with `/`, also on Windows"
    if not pattern.strip("!/. ") or pattern.startswith("#"):
        return "matches nothing: write `**` for every file, or `/#name` for a leading `#`"
    if re.match(r"!?[A-Za-z]:/|~/", pattern) or ".." in pattern.split("/"):
        return "is outside the repository: patterns are relative to its root"
    if pattern[0] in "\u2018\u201c":
        return 'has typographic quotes: use plain `"`'
    ranges = r"\[!?(\]?[^\]/]+)\]"
    if re.search(r"\[[^\]]*$|\[[^\]]*/|\[!?\]", re.sub(ranges, "", pattern)):
        return "has a `[` that is not closed: write `[[]` for the character itself"
    for listed in re.findall(ranges, pattern):
        if any(first > last for first, last in re.findall("(.)-(.)", listed.removeprefix("^"))):
            return "has a malformed `[...]` range"
    return None
