"""Making a policy's path patterns from the paths of files."""

import re

from picklegate.core.policy.patterns import composed

# Stands for a star that we add, so that it can be told from a star in a file's name.
_STAR = "\0"
_NEIGHBOURING_STARS = re.compile(f"{_STAR}([-_.:T ]?{_STAR})+")
_OUTSIDE_THE_ROOT = re.compile(r"(?:[A-Za-z]:(?=/))?(?:/|\.\./)+")
_SUFFIXES = re.compile(r"(\.[A-Za-z]\w*)*$")
_LETTER = re.compile(r"[^\W\d_]")
# What differs from one training run to the next. Of two that overlap, the earlier wins.
_VARYING = re.compile(
    r"""
      (?<=run-)\d{8}_\d{6}-\w+                              # W&B's folder
    | (?<=/)[a-z0-9]{8}(?=/checkpoints/)                    # its id, as Lightning uses it
    | (?<![A-Za-z0-9])(?:                                   # a whole word that is
        [0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}    # a UUID,
      | (?=[a-f]*\d)[0-9a-f]{5,}                                # a hash,
      | (?=[a-z]*\d+[a-z]+\d)[a-z0-9]{8}                        # or a random id: k3xv9zqa
    )(?![A-Za-z0-9])
    | (?<![A-Za-z])(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[-_]?\d+  # TensorBoard's date
    | (?<==)-?\d+(?:\.\d+)?(?:e[-+]?\d+)?                   # a metric: loss=0.25
    | \d+                                                   # any other number
    | (?<=[^\d/])(?=/weights/(?:best|last|epoch\d+)$)       # after YOLO's train, as in train2
    """,
    re.VERBOSE,
)


def literal_pattern(path: str) -> str:
    """A pattern for just this path, as nearly as a policy can spell it."""
    outside = _OUTSIDE_THE_ROOT.match(path)
    if outside:
        # A pattern cannot leave the root, but one that starts with `**` matches there too.
        return "**/" + literal_pattern(path[outside.end() :]).lstrip("/")
    pattern = "".join(map(_spell, composed(path)))
    pattern = re.sub(r" $", "?", pattern)  # a pattern's trailing spaces do not count
    if re.match(r"[\w.*]", pattern):
        return pattern
    return "/" + pattern  # at the start, `!` and `#` would have a meaning


def lasting_pattern(path: str) -> str:
    """A pattern that matches later runs too: `checkpoint-500/` becomes `checkpoint-*/`."""
    literal = literal_pattern(path)
    stem = _SUFFIXES.sub("", literal)
    suffixes = literal.removeprefix(stem)
    general = _NEIGHBOURING_STARS.sub(_STAR, _VARYING.sub(_STAR, stem))
    if not _LETTER.search(general + suffixes):
        general = re.sub(r"\d+", "[0-9]" + _STAR, stem)  # stars alone would match every file
    return anchored(general.replace(_STAR, "*") + suffixes)


def anchored(pattern: str) -> str:
    """Tie a pattern to the root. Without a `/`, it would match in every folder."""
    return pattern if "/" in pattern else "/" + pattern


def _spell(character: str) -> str:
    """A pattern for one character. A policy takes no backslash or control character."""
    if character in "[*?":
        return f"[{character}]"
    if character == "\\" or not character.isprintable():
        return "?"
    return character
