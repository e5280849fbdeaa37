"""What has to be learnt from a failing file while it is still open."""

from typing import NamedTuple

from picklegate.core.names import is_listable
from picklegate.core.records import Contents, Finding
from picklegate.gate.files import Opened


class Evidence(NamedTuple):
    sha256: str | None = None
    contents: Contents = Contents()


def needs_trust(finding: Finding) -> bool:
    """Whether accepting the exact file is the only way that a policy can clear a finding."""
    if finding.rule == "not-allowed":
        return not is_listable(finding.name or "")
    return finding.rule not in ("pickle-forbidden", "content-missing") and not finding.from_base


def gather(opened: Opened) -> Evidence:
    result, blob, contents, sha256 = opened
    # Hashing reads all the weights, so it is done only where `trust` will be offered.
    sha256 = (sha256 or blob.sha256()) if any(map(needs_trust, result.findings)) else None
    return Evidence(sha256, contents)
