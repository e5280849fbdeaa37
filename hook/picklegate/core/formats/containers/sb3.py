"""Stable-Baselines3 keeps pickles as base64 under `:serialized:` keys of a JSON member."""

import base64
import json

from picklegate.core.blobs import Blob, BytesBlob
from picklegate.core.budget import MEMBER
from picklegate.core.errors import Damaged, LimitExceeded
from picklegate.core.formats.scan import Place, Scan

_KEY = ":serialized:"
_MALFORMED = "its Stable-Baselines3 JSON is malformed"
_SIZE_LIMIT = 64 << 20
_VALUE_LIMIT = 1_000_000


def read_serialized_values(scan: Scan, blob: Blob, place: Place) -> None:
    if blob.read_at(0, 512).lstrip()[:1] not in (b"{", b"") or not _may_hold_key(blob):
        return
    text = blob.read_at(0, _SIZE_LIMIT + 1)
    if len(text) > _SIZE_LIMIT or sum(map(text.count, (b",", b"[", b"{"))) > _VALUE_LIMIT:
        raise LimitExceeded("its Stable-Baselines3 JSON is past the limit of 64 MiB or 1M values")
    try:
        document = json.loads(text)
    except ValueError:
        if place.layers[-1] == "sb3-zip":
            raise Damaged(_MALFORMED) from None
        return  # some other file called `data`, which no loader gets a pickle from
    try:
        for name, item in document.items():
            if isinstance(item, dict) and _KEY in item:
                scan.budget.spend_work(MEMBER)
                inside = place._replace(member=f"{place.member}!{name}")
                scan.read(BytesBlob(base64.b64decode(item[_KEY].encode())), inside, "pickle")
    except (ValueError, AttributeError):
        raise Damaged(_MALFORMED) from None


def _may_hold_key(blob: Blob) -> bool:
    """The key is spelled out, or has a letter escaped."""
    overlap = b""
    for chunk in blob.chunks():
        text = overlap + chunk
        if any(mark in text for mark in (_KEY.encode(), b"\\u003", b"\\u006", b"\\u007")):
            return True
        overlap = text[-len(_KEY) :]
    return False
