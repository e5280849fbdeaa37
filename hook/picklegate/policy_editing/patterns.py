"""Patterns made from paths."""

import re

from picklegate.core.policy.patterns import composed

_PLAIN = re.compile(r"[\w./=@+, -]*")
_ANY = "\0"  # a star of ours, as against one in a name
# What differs from run to run. The earlier of two that overlap wins.
_VARYING = re.compile(
    r"""
      (?<=run-)\d{8}_\d{6}-\w+                              # W&B's folder
    | (?<=/)[a-z0-9]{8}(?=/checkpoints/)                    # its id, as Lightning uses it
    | (?<![A-Za-z0-9])(?:
        [0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}
      | (?=[a-f]*\d)[0-9a-f]{5,}
      | (?=[a-z]*\d+[a-z]+\d)[a-z0-9]{8}
    )(?![A-Za-z0-9])
    | (?<![A-Za-z])(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[-_]?\d+
    | (?<==)-?\d+(?:\.\d+)?(?:e[-+]?\d+)?
    | \d+
    | (?<=[^\d/])(?=/weights/(?:best|last|epoch\d+)$)       # YOLO's train, train2
    """,
    re.VERBOSE,
)


def literal_pattern(path: str) -> str:
    """A pattern for just this path, as nearly as a policy can spell it."""
    if path.startswith("../") or re.match(r"/|[A-Za-z]:/", path):
        return "**/" + literal_pattern(re.sub(r"^([A-Za-z]:)?(/|\.\./)+", "", path)).lstrip("/")
    path = composed(path)
    if not _PLAIN.fullmatch(path):
        path = re.sub(r"[\[*?]", r"[\g<0>]", path)
        path = "".join(each if each.isprintable() and each != "\\" else "?" for each in path)
    path = re.sub(r" $", "?", path)
    return path if re.match(r"[\w.*]", path) else "/" + path


def lasting_pattern(path: str) -> str:
    """A pattern that matches later runs too: `checkpoint-500/` becomes `checkpoint-*/`."""
    literal = literal_pattern(path)
    split = re.search(r"(\.[A-Za-z]\w*)*$", literal)
    stem, suffixes = literal[: split.start()], split[0]  # type: ignore[index, union-attr]
    general = re.sub(f"{_ANY}([-_.:T ]?{_ANY})+", _ANY, _VARYING.sub(_ANY, stem))
    if not re.search(r"[^\W\d_]", general + suffixes):
        general = re.sub(r"\d+", "[0-9]" + _ANY, stem)  # stars alone would match every file
    pattern = general.replace(_ANY, "*") + suffixes
    return pattern if "/" in pattern else "/" + pattern
