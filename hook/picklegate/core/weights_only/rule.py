"""The `weights-only` rule: the findings for a file on a path under that key."""

from picklegate.core.blobs import Blob
from picklegate.core.exemption import Treatment
from picklegate.core.records import Contents, Finding, Limits
from picklegate.core.weights_only.assess import assess
from picklegate.core.weights_only.layout import is_torch_file

_MOST_FINDINGS = 10


def findings(
    blob: Blob, contents: Contents, path: str, treatment: Treatment, limits: Limits
) -> list[Finding]:
    """What keeps an open file from loading with `weights_only=True`, if it is a torch file."""
    if not treatment.needs_weights_only:
        return []
    from_base = treatment.base == "weights-only"
    # A damaged file fails the repository's policy by its own finding, unless it is exempt there.
    if _is_damaged(contents) and not from_base:
        return []
    may_be_torchs = _is_damaged(contents) and contents.format in (None, "zip")
    if not is_torch_file(contents) and not may_be_torchs:
        return []

    details = [each.clause for each in assess(blob, contents, path, limits).objections]
    if len(details) > _MOST_FINDINGS:
        left_out = len(details) - _MOST_FINDINGS + 1
        details[_MOST_FINDINGS - 1 :] = [f"torch objects to {left_out:,} more kinds of value in it"]
    return [Finding("weights-only", detail, from_base=from_base) for detail in details]


def _is_damaged(contents: Contents) -> bool:
    return any(
        problem.rule in ("unreadable", "irregular") and problem.cause != "use"
        for problem in contents.problems
    )
