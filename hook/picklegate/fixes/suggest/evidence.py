"""What has to be learnt from a failing file while it is still open."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from picklegate.convert.advice.offers import Advice, Adviser, Offer
from picklegate.core.names import is_listable
from picklegate.core.policy import catalog
from picklegate.core.records import Finding
from picklegate.core.sightings import Sighting
from picklegate.core.uses import misuse_of
from picklegate.gate.runner import Opened

_ONE_AT_A_TIME = threading.Lock()  # fetched files are read in threads, and git's pipes are shared


class Evidence(NamedTuple):
    sha256: str | None = None
    sightings: tuple[Sighting, ...] = ()
    advice: Advice = Advice()

    def of(self, finding: Finding) -> list[Sighting]:
        return [each for each in self.sightings if each.dotted == finding.name]

    def misuse(self, finding: Finding) -> str | None:
        """How a name that is not allowed would be irregular, were its preset on."""
        misuses = (misuse_of(each, catalog.names()) for each in self.of(finding))
        return next(filter(None, misuses), None)

    def needs_trust(self, finding: Finding) -> bool:
        """Whether accepting the exact file is the only way that a policy can clear a finding."""
        if finding.rule == "not-allowed":
            return not is_listable(finding.name or "") or bool(self.misuse(finding))
        is_beyond_trust = finding.rule in ("pickle-forbidden", "content-missing")
        return not (is_beyond_trust or finding.from_base or finding.cause == "line-ends")


def gather(opened: Opened, adviser: Adviser) -> Evidence:
    result, blob, contents, sha256 = opened
    evidence = Evidence(None, contents.sightings)
    # Hashing reads all the weights, so it is done only where `trust` will be offered.
    if any(map(evidence.needs_trust, result.findings)):
        evidence = evidence._replace(sha256=sha256 or blob.sha256())
    with _ONE_AT_A_TIME:
        advice = adviser.consult(result.path, blob, contents, result.findings)
    return evidence._replace(advice=advice)


def is_swap(offer: Offer, findings: Sequence[Finding]) -> bool:
    """Whether `fix --convert` makes this conversion: it needs no thought, or there is no choice."""
    is_forced = any(each.rule in ("pickle-forbidden", "denied") for each in findings)
    return not offer.is_lossy and (offer.is_drop_in or is_forced)
