"""The `weights-only` rule: the findings for a file on a path under that key."""

from picklegate.core.blobs import Blob
from picklegate.core.exemption import Treatment
from picklegate.core.records import Contents, Finding, Limits
from picklegate.core.weights_only.allowlist import BUILT_IN, torch_spelling


def findings(
    blob: Blob, contents: Contents, path: str, treatment: Treatment, limits: Limits
) -> list[Finding]:
    """What keeps an open file from loading with `weights_only=True`, if it is a torch file."""
    if not treatment.needs_weights_only or contents.format not in ("torch-zip", "torch-legacy"):
        return []
    names = {torch_spelling(each.module, each.name) for each in contents.sightings}
    return [
        Finding("weights-only", f"it names `{name}`", from_base=treatment.base == "weights-only")
        for name in sorted(names - BUILT_IN)
    ]
