"""Path patterns, in gitignore's syntax, as the policy's keys and entries use them.

Contract: `permits` and `restricts` say whether a list of patterns covers a path, which has `/`
between its parts and counts from the repository's root. A pattern covers a file by naming it or one
of its folders, and a leading `!` takes that back. One that names the file beats one that names a
folder, and among equals the last wins:

    patterns: "runs/", "!*.json", "runs/best/*.json"

    runs/a/model.pt        covered      only the first fits, by naming a folder
    runs/a/config.json     not covered  the second names the file
    runs/best/config.json  covered      so does the third, which comes later

On Windows and macOS `Release/` and `release/` are one folder, and on Linux they are two. So that a
verdict is the same everywhere, whatever holds a file to more ignores case and Unicode form, and
whatever lets a file off must spell it exactly. A negated pattern is the opposite of its list:

    no-pickle: "release/", "!release/old.pt"    forbids Release/new.pt and Release/old.pt
    exclude: "tests/", "!tests/real.pt"         excludes neither Tests/a.pt nor tests/Real.pt

Patterns and paths can both come from the change under review, so their cost is bounded. A pattern
is matched one segment at a time, since a regular expression for the whole of it can take
exponential time. A `Shortlist` keeps a policy of thousands of patterns from being tried one by one.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import cache, lru_cache

# How closely a pattern fits a path, from least to most.
_NO_MATCH = 0
_FOLDER_MATCH = 1
_FILE_MATCH = 2

_ANY_FOLDERS = "**"
_WILDCARDS = frozenset("*?[]")
_RANGE = r"\[!?(\]?[^\]/]+)\]"  # such as [a-z]
_FEW = 8  # so many lists of patterns are quicker to try than to index

# `permits` or `restricts`, for code that serves lists of either kind.
Covers = Callable[[tuple[str, ...], str], bool]


def permits(patterns: tuple[str, ...], path: str) -> bool:
    """Whether the patterns of `allow`, `exclude` or `trust` cover a path."""
    return _covers(patterns, path, is_restriction=False)


def restricts(patterns: tuple[str, ...], path: str) -> bool:
    """Whether the patterns of `deny`, `no-pickle` or `weights-only` cover a path."""
    return _covers(patterns, path, is_restriction=True)


def _covers(patterns: tuple[str, ...], path: str, *, is_restriction: bool) -> bool:
    if not patterns:
        return False
    closest = _NO_MATCH
    is_covered = False
    for position in _shortlist_of(patterns).at(path):
        pattern = patterns[position]
        is_negated = pattern.startswith("!")
        fit = _fit(pattern, path)
        holds_to_more = not is_negated if is_restriction else is_negated
        if holds_to_more:
            # The exact spelling still counts, since `[!a-z]` fits `M` and not `m`.
            fit = max(fit, _fit(folded(pattern), folded(path)))
        if fit != _NO_MATCH and fit >= closest:
            closest = fit
            is_covered = not is_negated
    return is_covered


def leads_through(patterns: tuple[str, ...], folder: str) -> bool:
    """Whether a restriction's patterns name this folder on their way to files below it.

    `release/*.pkl` leads through `release`. `*.pkl` names no folder, so it leads through none.
    """
    return any(
        _passes_by(pattern, folder) or _passes_by(folded(pattern), folded(folder))
        for pattern in patterns
        if not pattern.startswith("!")
    )


def _passes_by(pattern: str, folder: str) -> bool:
    parts = _parts(folder)
    segments = _segments(pattern)
    for count in range(1, len(segments)):
        start = segments[:count]
        names_a_folder = any(segment != _ANY_FOLDERS for segment in start)
        if names_a_folder and len(parts) in _parts_taken(start, parts):
            return True
    return False


def _fit(pattern: str, path: str) -> int:
    """Whether a pattern names a file, one of its folders, or neither."""
    parts = _parts(path)
    taken = _parts_taken(_segments(pattern), parts)
    is_for_folders_only = pattern.endswith("/")
    if len(parts) in taken and not is_for_folders_only:
        return _FILE_MATCH
    if taken and taken[0] < len(parts):
        return _FOLDER_MATCH
    return _NO_MATCH


def _parts_taken(segments: list[str], parts: list[str]) -> Sequence[int]:
    """Each number of a path's leading parts that the segments can match, in ascending order.

    For `**`, `a` against `a/b/a/c` that is 1 and 3. Following all the ways at once, in place of
    backtracking, keeps the cost to segments times parts.
    """
    taken: Sequence[int] = [0]
    for segment in segments:
        unfinished = [count for count in taken if count < len(parts)]
        if not unfinished:
            return ()
        if segment == _ANY_FOLDERS:
            taken = range(unfinished[0], len(parts) + 1)
        elif _WILDCARDS.intersection(segment):
            taken = [count + 1 for count in unfinished if fnmatchcase(parts[count], segment)]
        else:
            taken = [count + 1 for count in unfinished if parts[count] == segment]
    return taken


@cache
def _segments(pattern: str) -> list[str]:
    """A pattern as segments that count from the root: `*.pt` becomes `**`, `*.pt`."""
    body = as_text(pattern).rstrip().removeprefix("!")
    if "[^" in body:  # fnmatch spells git's [^a] as [!a]
        body = re.sub(r"\[\^(\]?[^\]]*\])", r"[!\1", body)
    body = body.removesuffix("/")
    segments = body.removeprefix("/").split("/")
    if segments == [_ANY_FOLDERS]:
        return [_ANY_FOLDERS, "*"]
    is_tied_to_the_root = "/" in body
    if is_tied_to_the_root:
        return segments
    return [_ANY_FOLDERS, *segments]


@lru_cache(maxsize=16)
def _parts(path: str) -> list[str]:
    return as_text(path).removeprefix("/").split("/")


def as_text(path: str) -> str:
    """A path as a policy spells it. An ASCII locale hands over a UTF-8 name as escaped bytes."""
    try:
        return path.encode("utf-8", "surrogateescape").decode()
    except UnicodeError:
        return path


def folded(text: str) -> str:
    """One spelling for all the names that some file system takes for the same."""
    if text.isascii():
        return text.lower()
    import unicodedata

    decomposed = unicodedata.normalize("NFD", as_text(text))
    return unicodedata.normalize("NFC", decomposed.casefold())


class Shortlist:
    """Which of many lists of patterns could match a path, without trying them all.

    It may name a list that does not match, and never leaves out one that does. An empty list stands
    for every path, as it does in an entry without `paths`.

    Each pattern is filed under one clue: text with which some part of a matching path must start
    (written `/text`) or end (`text/`). Among its clues it takes the one that fewest patterns share,
    so in a thousand like `runs/exp417_*/model.pt`, that one is filed under `/exp417_`. A look-up
    then tries each start and end of the path's parts. Both are done for the folded spelling too.
    """

    def __init__(self, lists: Sequence[Sequence[str]]) -> None:
        self._count = len(lists)
        self._positions_by_clue: dict[str, list[int]] = {}
        if self._count <= _FEW:
            return
        clues_by_pattern = [
            (position, _clues(spelling))
            for position, patterns in enumerate(lists)
            for pattern in patterns or ["*"]
            for spelling in {pattern, folded(pattern)}
        ]
        shared_by = Counter(clue for _, clues in clues_by_pattern for clue in clues)
        for position, clues in clues_by_pattern:
            # A pattern such as `*` has no clue, and is filed under "", which every path offers.
            best = min(clues, key=lambda clue: (shared_by[clue], -len(clue)), default="")
            self._positions_by_clue.setdefault(best, []).append(position)

    def at(self, path: str) -> Sequence[int]:
        """The positions of the lists that could match, in ascending order."""
        if self._count <= _FEW:
            return range(self._count)
        offered = {""}
        for part in {*_parts(path), *_parts(folded(path))}:
            offered.update("/" + part[: index + 1] for index in range(len(part)))
            offered.update(part[index:] + "/" for index in range(len(part)))
        clues = offered & self._positions_by_clue.keys()
        return sorted({position for clue in clues for position in self._positions_by_clue[clue]})


@cache
def _shortlist_of(patterns: tuple[str, ...]) -> Shortlist:
    return Shortlist([(pattern,) for pattern in patterns])


def _clues(pattern: str) -> list[str]:
    """The literal start and end of each segment: `/exp_` and `.pt/` for `exp_*.pt`."""
    clues = []
    for segment in _segments(pattern):
        literals = re.split(r"[*?\[\]]", segment)
        if literals[0]:
            clues.append("/" + literals[0])
        if literals[-1]:
            clues.append(literals[-1] + "/")
    return clues


def parse_pattern(text: str) -> str:
    """A pattern as someone wrote it. Raises ValueError if it would not do what it seems to."""
    fault = _fault(text)
    if fault:
        raise ValueError(f"the path `{text}` {fault}")
    if not text.startswith(("./", "!./")):
        return text
    # People write `./x`, which in gitignore's syntax is `/x`.
    return re.sub(r"^(!?)(\./)+", r"\1/", text)


def _fault(pattern: str) -> str | None:
    if "\n" in pattern:
        return "has a line break: give each path its own `- ` line, and write `/` for a backslash"
    if "\\" in pattern or not pattern.isprintable():
        return "has a backslash or a control character: separate folders with `/`, also on Windows"
    if not pattern.strip("!/. ") or pattern.startswith("#"):
        return "matches nothing: write `**` for every file, or `/#name` for a leading `#`"
    body = pattern.removeprefix("!")
    starts_at_a_drive = body[0].isalpha() and body[1:3] == ":/"
    if starts_at_a_drive or pattern.startswith("~/") or ".." in pattern.split("/"):
        return "is outside the repository: patterns are relative to its root"
    if pattern.startswith(("\u2018", "\u201c")):
        return 'has typographic quotes: use plain `"`'
    if "[" not in pattern:
        return None
    outside_ranges = re.sub(_RANGE, "", pattern)
    if re.search(r"\[[^\]]*$|\[[^\]]*/|\[!?\]", outside_ranges):  # as in `a[`, `[a/b]` and `[]`
        return "has a `[` that is not closed: write `[[]` for the character itself"
    for listed in re.findall(_RANGE, pattern):
        spans = re.findall("(.)-(.)", listed.removeprefix("^"))
        if any(first > last for first, last in spans):  # as in `[z-a]`
            return "has a malformed `[...]` range"
    return None
