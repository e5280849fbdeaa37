"""What the fixes need to know of a failing file, gathered while it is still open."""

import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from picklegate.convert.advice.offers import Advice, Adviser
from picklegate.core.formats import sniff
from picklegate.core.names import is_listable
from picklegate.core.policy import catalog
from picklegate.core.records import Finding
from picklegate.core.sightings import Sighting
from picklegate.gate.runner import Opened

# Fetched files are read in threads, and the adviser reads their neighbours through one git pipe.
_ONE_AT_A_TIME = threading.Lock()

# A `trust` entry is not offered against a choice that the policy made, or for absent content.
_NEVER_OFFERED_TRUST = ("pickle-forbidden", "weights-only", "content-missing")

# Text that starts with the letter of GLOBAL or INST, the two opcodes that import by lines.
_TEXT_THAT_IMPORTS = re.compile(rb"[ci][^\0-\x08\x0e-\x1f]*")


class Evidence(NamedTuple):
    sightings: Mapping[str, list[Sighting]] = {}  # by the name that a finding gives
    called: frozenset[str] = frozenset()  # the canonical names that loading calls
    is_torchscript: bool = False
    may_be_mere_text: bool = False  # such as a list of labels called `labels.bin`
    advice: Advice = Advice()
    sha256: str | None = None  # known only where `trust` is to be offered

    @property
    def can_swap(self) -> bool:
        """Whether `fix --convert` would make the conversion that the advice offers."""
        offer = self.advice.offer
        return offer is not None and offer.can_swap

    def sightings_of(self, finding: Finding) -> list[Sighting]:
        return self.sightings.get(finding.name or "", [])

    def is_called(self, finding: Finding) -> bool:
        return any(sighting.canonical in self.called for sighting in self.sightings_of(finding))

    def calls_for_trust(self, finding: Finding) -> bool:
        """Whether to offer `trust`: it would clear the finding, and an ordinary entry would not."""
        if finding.rule == "not-allowed":
            return not is_listable(finding.name or "")
        if finding.rule in _NEVER_OFFERED_TRUST or finding.from_base:
            return False
        return finding.cause != "line-ends"  # trusted or not, such a file does not load


def gather(opened: Opened, adviser: Adviser) -> Evidence:
    path = opened.result.path
    findings = opened.result.findings

    sightings: dict[str, list[Sighting]] = {}
    for sighting in opened.contents.sightings:
        sightings.setdefault(sighting.dotted, []).append(sighting)
    called = frozenset(_called_names(opened.contents.sightings))
    evidence = Evidence(sightings, called, opened.contents.is_torchscript)
    if not called and sniff.has_checkpoint_suffix(path):
        head = opened.blob.read_at(0, sniff.HEAD_SIZE)
        evidence = evidence._replace(may_be_mere_text=bool(_TEXT_THAT_IMPORTS.fullmatch(head)))

    # Hashing reads all the weights, so it is done only where the hash will be shown.
    if any(evidence.calls_for_trust(finding) for finding in findings):
        evidence = evidence._replace(sha256=opened.sha256 or opened.blob.sha256())
    with _ONE_AT_A_TIME:
        advice = adviser.consult(path, opened.blob, opened.contents, findings, opened.allows_pickle)
    return evidence._replace(advice=advice)


def _called_names(sightings: Sequence[Sighting]) -> Iterator[str]:
    """What the pickle calls, and what a library calls for it, as in `_new_Index(cls, fields)`."""
    for sighting in sightings:
        if "called" in sighting.uses:
            yield sighting.canonical
        if not sighting.handed:
            continue
        marks = catalog.marks(sighting.canonical)
        for position, argument in sighting.handed:
            if marks and argument and position in marks.calls:
                yield argument
