"""Making a policy's path patterns from the paths of files.

An entry should match the next run's files too, and as few others as it can. So a number becomes
`[0-9]*`. An id becomes `*` only below a literal folder, and is spelled out by its kind elsewhere:

    run/checkpoint-500/args.bin      run/checkpoint-[0-9]*/args.bin
    mlruns/0/3bf0a1c2d4/model.pkl    mlruns/[0-9]*/*/model.pkl
    3bf0a/model.pkl                  [0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f]*/model.pkl
"""

import posixpath
import re
from collections.abc import Iterable
from functools import cache

from picklegate.core.policy.paths import Shortlist, as_text, permits

_OUTSIDE_THE_ROOT = r"(?:[A-Za-z]:(?=/))?(?:/|\.\./)+"
_SUFFIXES = r"(\.[A-Za-z]\w*)*$"
# What differs from one training run to the next. Of two that overlap, the earlier wins.
_VARYING = r"""(?x)
      (?P<run>(?<=run-)\d{8}_\d{6}-\w+)                       # W&B's folder
    | (?P<wandb>(?<=/)[a-z0-9]{8}(?=/checkpoints/))           # its id, as Lightning uses it
    | (?<![A-Za-z0-9])(?:                                     # a whole word that is
        (?P<uuid>[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12})  # a UUID,
      | (?P<hash>(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{5,})                  # a hash,
      | (?P<random>(?=[a-z]*\d+[a-z]+\d)[a-z0-9]{8})                    # or the like of k3xv9zqa
    )(?![A-Za-z0-9])
    | (?P<day>(?<![A-Za-z])(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[-_]?[0-9]+)
    | (?P<metric>(?<==)-?[0-9]+(?:\.[0-9]+(?:e[-+]?[0-9]+)?|e[-+]?[0-9]+))   # loss=0.25
    | (?P<yolo>(?<=[^\d/])[0-9]*(?=/weights/(?:best|last|epoch\d+)$))      # after `train`
    | (?P<number>[0-9]+(?:[-_.:T ][0-9]+(?![A-Za-z0-9]*[a-z]))*)  # a whole date or version is one
"""
_NUMBER = "[0-9]*"
_HEX = "[0-9a-f]"
# By kind, the narrowest pattern that the next run is sure to match.
_SPELLED_OUT = {
    "run": _NUMBER,
    "wandb": "[a-z0-9]" * 8,
    "uuid": "????????-????-????-????-????????????",
    "hash": _HEX * 5 + "*",
    "random": "[a-z0-9]" * 8,
    "day": "[A-Z][a-z][a-z]*[0-9]",
    "metric": "[-0-9]*",
    "yolo": _NUMBER,
    "number": _NUMBER,
}
_IDS = ("wandb", "uuid", "hash", "random", "yolo")
_FEW = 3  # patterns that are worth listing one by one


def literal_pattern(path: str) -> str:
    """A pattern for just this path, as nearly as a policy can spell it."""
    outside = re.match(_OUTSIDE_THE_ROOT, path)
    if outside:
        # A pattern cannot leave the root, but one that starts with `**` matches there too.
        return "**/" + literal_pattern(path[outside.end() :]).lstrip("/")
    pattern = "".join(map(_spell, as_text(path)))
    pattern = re.sub(r" $", "?", pattern)  # a pattern's trailing spaces do not count
    if re.match(r"[\w.*]", pattern):
        return pattern
    return "/" + pattern  # at the start, `!` and `#` would have a meaning


def _spell(character: str) -> str:
    """A pattern for one character. A policy takes no backslash or control character."""
    if character in "[*?":
        return f"[{character}]"
    if character == "\\" or not character.isprintable():
        return "?"
    return character


@cache
def lasting_pattern(path: str) -> str:
    """A pattern that matches this file in later runs too."""
    literal = literal_pattern(path)
    stem = re.sub(_SUFFIXES, "", literal)

    def generalise(varying: re.Match[str]) -> str:
        kind = varying.lastgroup or "number"
        folders = stem[: varying.start()].split("/")[:-1]
        if kind in _IDS and any(map(_is_literal, folders)):
            return "*"
        return _SPELLED_OUT[kind] if varying[0] else ""  # YOLO's first run has no number

    return anchored(re.sub(_VARYING, generalise, stem) + literal.removeprefix(stem))


def _is_literal(folder: str) -> bool:
    return folder not in ("", "**") and not re.search(_VARYING, folder)


def lasting_patterns(paths: Iterable[str]) -> tuple[str, ...]:
    """The lasting patterns of some files, less those that the others cover."""
    return _without_needless({path: lasting_pattern(path) for path in paths})


def folder_patterns(paths: Iterable[str]) -> tuple[str, ...]:
    """Fewer and wider patterns: one for all the files of a kind in a folder that has many.

    None leaves the top folder of its files, so `models/a.pkl` never admits `downloads/a.pkl`.
    """
    patterns = {path: lasting_pattern(path) for path in paths}
    families: dict[tuple[str, str], list[str]] = {}
    for path, pattern in patterns.items():
        top_folder = pattern.partition("/")[0]  # "" for a file at the root
        suffix = posixpath.splitext(pattern)[1]
        if suffix and top_folder != "**":
            families.setdefault((top_folder, suffix), []).append(path)

    for (_, suffix), family in families.items():
        distinct = {patterns[path] for path in family}
        if len(distinct) <= _FEW:
            continue
        folders = {pattern.rpartition("/")[0] for pattern in distinct}
        names = {pattern.rpartition("/")[2] for pattern in distinct}
        common = posixpath.commonpath(list(folders))
        name = names.pop() if len(names) == 1 else f"*{suffix}"
        if len(folders) == 1:
            patterns.update(dict.fromkeys(family, f"{common}/{name}"))
        elif common.strip("/"):
            patterns.update(dict.fromkeys(family, f"{common}/**/{name}"))
    return _without_needless(patterns)


def _without_needless(pattern_by_path: dict[str, str]) -> tuple[str, ...]:
    """Drop each pattern whose files all match others."""
    paths_by_pattern: dict[str, list[str]] = {}
    for path, pattern in pattern_by_path.items():
        paths_by_pattern.setdefault(pattern, []).append(path)
    patterns = sorted(paths_by_pattern)
    shortlist = Shortlist([(pattern,) for pattern in patterns])
    kept = set(patterns)

    def is_covered(path: str) -> bool:
        candidates = (patterns[position] for position in shortlist.at(path))
        return any(pattern in kept and permits((pattern,), path) for pattern in candidates)

    # Of two that cover each other, the longer goes.
    for pattern in sorted(patterns, key=len, reverse=True):
        kept.remove(pattern)
        if not all(map(is_covered, paths_by_pattern[pattern])):
            kept.add(pattern)
    return tuple(sorted(kept))


def anchored(pattern: str) -> str:
    """Tie a pattern to the root. Without a `/`, it would match in every folder."""
    return pattern if "/" in pattern else "/" + pattern
