# FORWARD: `judge` adds the finding.
from picklegate.core.records import Finding


def secret_findings(*_: object) -> list[Finding]:
    return []
