"""FORWARD"""

from collections.abc import Callable
from typing import NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.records import Contents
from picklegate.results import Verdict


class Opened(NamedTuple):  # FORWARD
    result: Verdict
    blob: Blob
    contents: Contents
    sha256: str | None
    allows_pickle: Callable[[str], bool]


OnRead = Callable[[Opened], object]
