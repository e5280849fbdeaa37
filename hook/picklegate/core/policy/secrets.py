"""The rule `secret`: training arguments that hold a Hugging Face token.

`Trainer` pickles its arguments whole, `hub_token` among them, and secret scanners skip binary
files. The finding is about no name, so no preset or `allow` entry clears it. It never quotes the
token.
"""

import re

from picklegate.core.blobs import Blob
from picklegate.core.formats.contents import read_contents
from picklegate.core.formats.scan import Place
from picklegate.core.hub_tokens import TOKEN_IN_BYTES
from picklegate.core.records import Contents, Finding, Limits

_LARGEST_PICKLE = 1 << 24  # training arguments take a few kilobytes
_DETAIL = "it holds a Hugging Face token; revoke that if the file was ever shared"


def secret_findings(blob: Blob, contents: Contents, path: str, limits: Limits) -> list[Finding]:
    """The findings for an open file, given what `read_contents` found in it."""
    if not _has_training_arguments(contents, path):
        return []
    findings = []

    def search(place: Place, inner: Blob, start: int, end: int) -> None:
        pickle = inner.read_at(start, min(end - start, _LARGEST_PICKLE))
        if re.search(TOKEN_IN_BYTES, pickle):
            findings.append(Finding("secret", _DETAIL, member=place.member))

    # The pickles may be compressed, and are open only while the reader is at them.
    read_contents(blob, limits, path=path, observer=search)
    return findings[:1]


def _has_training_arguments(contents: Contents, path: str) -> bool:
    if not contents.has_pickle:
        return False
    if "training_args" in path or (contents.top or "").endswith("Config"):
        return True
    # A subclass can have any name, such as trl's `SFTConfig`, but it keeps this enum.
    return any(each.name.endswith(("Arguments", "HubStrategy")) for each in contents.sightings)
