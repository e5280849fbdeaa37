"""The wording of fixes. What is particular to a kind of file is in the table of loaders."""

from collections.abc import Iterator

from picklegate.convert.advice.offers import Offer
from picklegate.core.policy.match import Policies
from picklegate.core.policy.model import cite, days_left
from picklegate.core.records import Finding
from picklegate.fixes.suggest.evidence import Evidence
from picklegate.gate.warnings import KEEP_LINE_ENDS
from picklegate.results import FileResult

TRUST_REASON = "Reviewed and accepted."
LOOKS_LIKE = (
    "this looks like `{}` but is another package, so no entry is offered;"
    " if you know that package, write one yourself"
)
DOWNLOAD_AGAIN = (
    "This is only a pointer, as in a zip download. Get the file itself, or clone its repository"
    " with git-lfs installed."
)
_INSTEAD = {
    "unreadable": "Replace it with a sound copy",
    "irregular": "Do not load it. Get a copy from a source that you trust",
    "unresolved": "Do not load it. Get a copy from a source that you trust",
    "embedded-code": "Save the weights without the code",
    "pickle-forbidden": "Save it in a format that is no pickle",
}


def removing(finding: Finding, *, is_in_git: bool) -> str:
    instead = _INSTEAD.get(finding.rule, "Save the file again without these names")
    if finding.cause == "line-ends":
        instead = KEEP_LINE_ENDS.capitalize()
    return f"{instead}, or {'take it out of git' if is_in_git else 'leave it out'}."


def converting(offer: Offer) -> str:
    keep = " Keep the original, which holds more." * offer.is_lossy
    return f"Convert it: {offer.why}.{keep}"


def about_policy(file: FileResult, policies: Policies, evidence: Evidence) -> Iterator[str]:
    if file.awaits_policy:
        yield (
            f"The change's own {policies.own.source} would pass this, but the base's is in force."
            " Merge the policy change first, on its own."
        )
    if any(finding.rule == "content-missing" for finding in file.findings) and not file.fetch:
        yield "In a clone, `--fetch` reads only the parts of an LFS object that hold pickles."
    for entry in policies.trusts_for(file.path):
        if days_left(entry) < 0:
            yield f"The trust entry at {cite(entry)} expired on {entry.expires}."
        elif evidence.sha256 not in (None, entry.sha256):
            yield f"The trust entry at {cite(entry)} is for other content: the file changed."
