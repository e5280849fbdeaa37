"""The `weights-only` rule."""

from picklegate.core.blobs import Blob
from picklegate.core.exemption import Treatment
from picklegate.core.policy.model import Demands
from picklegate.core.records import Contents, Finding, Limits
from picklegate.core.weights_only import rule
from picklegate.core.weights_only.layout import is_torch_file


def weights_only_findings(
    blob: Blob, contents: Contents, path: str, demands: Demands, limits: Limits
) -> list[Finding]:
    """What keeps the torch files in an open file from loading with `weights_only=True`."""
    treatment = Treatment(
        "weights-only" if "weights-only" in demands.base else "nothing",
        "weights-only" if "weights-only" in demands.own else "nothing",
    )
    return rule.findings(blob, contents, path, treatment, limits)


def holds_torch_file(contents: Contents) -> bool:
    return is_torch_file(contents)
