"""What has to be learnt from a failing file while it is still open."""

from collections.abc import Sequence

from picklegate.convert.plan import would_convert_to
from picklegate.core.blobs import Blob
from picklegate.core.names import is_listable
from picklegate.core.records import Contents, Finding
from picklegate.results import Evidence


def needs_trust(finding: Finding) -> bool:
    """Whether accepting the exact file is the only way that a policy can clear a finding."""
    if finding.rule == "not-allowed":
        return not is_listable(finding.name or "")
    return finding.rule not in ("pickle-forbidden", "content-missing") and not finding.from_base


def gather(
    blob: Blob, contents: Contents, findings: Sequence[Finding], known_sha256: str | None
) -> Evidence:
    # Hashing reads all the weights, so it is done only where `trust` will be offered.
    sha256 = (known_sha256 or blob.sha256()) if any(map(needs_trust, findings)) else None
    return Evidence(sha256, converts_to=would_convert_to(blob, contents))
