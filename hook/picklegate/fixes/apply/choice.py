"""Which conversions `fix --convert` makes. The report offers the command by the same rule."""

import posixpath
from collections.abc import Sequence

from picklegate.convert.advice.offers import Offer
from picklegate.core.records import Finding

# No entry or preset clears these rules, so the file itself has to change.
_RULES_THAT_FORCE = ("pickle-forbidden", "denied", "weights-only")


def is_forced(findings: Sequence[Finding]) -> bool:
    """Whether the policy leaves a file no way to pass but to be converted."""
    return any(finding.rule in _RULES_THAT_FORCE for finding in findings)


def is_swap(offer: Offer, findings: Sequence[Finding]) -> bool:
    """Whether a conversion may take the place of its pickle."""
    if offer.is_lossy:
        return False
    return offer.is_drop_in or is_forced(findings)


def describe_swap(offer: Offer) -> str:
    """For example, `training_args.bin -> training_args.json`."""
    source = posixpath.basename(offer.path)
    outputs = [posixpath.basename(path) for path in offer.outputs]
    if outputs == [source]:
        return f"{source}, rewritten to load with `weights_only=True`"
    if len(outputs) > 2:
        return f"{source} -> {outputs[-1]} and its shards"
    return f"{source} -> {', '.join(outputs)}"
