"""The Hugging Face Hub's download cache, where each file is a link to a blob named by its hash.

    CACHE/models--ORG--NAME/snapshots/COMMIT/pytorch_model.bin  ->  ../../blobs/HASH
    CACHE/models--ORG--NAME/blobs/HASH    the content, or a further link to the next line
    CACHE/blobs/HA/HASH                   content that the cache's repositories share

Promise: a link counts as the cache's own only if it really ends in one of those two places, and a
blob is left out of a listing only if a link in that same listing stands for it.
"""

import os
import re
from collections.abc import Sequence

from picklegate.sources import disk

_REPOSITORY_KINDS = ("models--", "datasets--", "spaces--", "kernels--")
_SHARED_BLOB = r"blobs[/\\][0-9a-f]{2}[/\\][0-9a-f]{64}"


def repository_folder(location: str) -> str | None:
    """The real path of the `models--ORG--NAME` folder that a folder lies in, if there is one."""
    for folder in disk.with_parents(os.path.realpath(location)):
        has_name = os.path.basename(folder).startswith(_REPOSITORY_KINDS)
        if has_name and os.path.isdir(os.path.join(folder, "snapshots")):
            return folder
    return None


def leads_into_own_blobs(location: str) -> bool:
    """Whether this is a link in a snapshot that leads to a file in the same cache's `blobs/`."""
    if not os.path.islink(location) or not os.path.isfile(location):
        return False
    folder = os.path.realpath(os.path.dirname(location))
    repository = repository_folder(folder)
    if repository is None or not folder.startswith(os.path.join(repository, "snapshots", "")):
        return False

    target = os.path.realpath(location)
    if os.path.dirname(target) == os.path.join(repository, "blobs"):
        return True
    cache = os.path.join(os.path.dirname(repository), "")
    return bool(re.fullmatch(_SHARED_BLOB, target.removeprefix(cache)))


def without_linked_blobs(locations: Sequence[str]) -> list[str]:
    """A folder's files, less each blob that one of its snapshots gives a better name.

    A blob that no snapshot uses stays, since nothing else would have it read.
    """
    # The text is tested first, so that an ordinary folder costs no further system calls.
    links = {each for each in locations if "snapshots" in each and leads_into_own_blobs(each)}
    linked_blobs = {os.path.realpath(link) for link in links}
    blobs = [each for each in locations if links and "blobs" in each and each not in links]
    left_out = {each for each in blobs if os.path.realpath(each) in linked_blobs}
    return [each for each in locations if each not in left_out]
