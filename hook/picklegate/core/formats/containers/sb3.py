"""Stable-Baselines3's zip, whose member `data` is JSON with pickles in base64.

Each attribute of the model that JSON cannot hold looks like this:

    "observation_space": {":type:": "<class 'Box'>", ":serialized:": "gAWV..."}
"""

import base64
import json

from picklegate.core.blobs import Blob, BytesBlob
from picklegate.core.budget import MEMBER
from picklegate.core.errors import Damaged, LimitExceeded
from picklegate.core.formats.scan import Place, Scan

_KEY = ":serialized:"
# The key as it is, and how an escape of any of its characters starts.
_SIGNS_OF_KEY = (_KEY.encode(), b"\\u003", b"\\u006", b"\\u007")
_MALFORMED = "its Stable-Baselines3 JSON is malformed"
_SIZE_LIMIT = 64 << 20
_VALUE_LIMIT = 1_000_000


def read_serialized_values(scan: Scan, blob: Blob, place: Place) -> None:
    """Read the pickles in a member called `data`, of any zip: the loader asks for nothing more."""
    if not _may_be_json_object(blob) or not _may_hold_key(blob):
        return
    text = blob.read_at(0, _SIZE_LIMIT + 1)
    most_values = text.count(b",") + text.count(b"[") + text.count(b"{")
    if len(text) > _SIZE_LIMIT or most_values > _VALUE_LIMIT:
        raise LimitExceeded("its Stable-Baselines3 JSON is past the limit of 64 MiB or 1M values")
    try:
        document = json.loads(text)
    except ValueError:
        if place.layers[-1] == "sb3-zip":
            raise Damaged(_MALFORMED) from None
        return  # some other file called `data`, which no loader gets a pickle from
    if not isinstance(document, dict):
        raise Damaged(_MALFORMED)

    for name, attribute in document.items():
        if isinstance(attribute, dict) and _KEY in attribute:
            scan.budget.spend_work(MEMBER)
            inside = place._replace(member=f"{place.member}!{name}")
            scan.read(_decode(attribute[_KEY]), inside, "pickle")


def _may_be_json_object(blob: Blob) -> bool:
    start = blob.read_at(0, 512).lstrip()
    return not start or start.startswith(b"{")


def _may_hold_key(blob: Blob) -> bool:
    """Search in chunks, so that a large file that merely has this name is not held in memory."""
    overlap = b""
    for chunk in blob.chunks():
        text = overlap + chunk
        if any(sign in text for sign in _SIGNS_OF_KEY):
            return True
        overlap = text[-len(_KEY) :]
    return False


def _decode(serialized: object) -> Blob:
    if not isinstance(serialized, str):
        raise Damaged(_MALFORMED)
    try:
        return BytesBlob(base64.b64decode(serialized.encode()))
    except ValueError:
        raise Damaged(_MALFORMED) from None
