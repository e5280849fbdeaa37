"""Which files `convert FOLDER` may read, and where it may write."""

import os
from typing import NamedTuple

from picklegate.core.errors import UserError
from picklegate.sources import disk, hub_cache


class Listing(NamedTuple):
    """A folder's files, by their paths from that folder."""

    paths: list[str]
    links: dict[str, str]  # those that are not followed, each with the reason


def list_folder(folder: str) -> Listing:
    real_folder = os.path.realpath(folder)
    listing = Listing([], {})
    for location in sorted(disk.walk(real_folder)):
        path = os.path.relpath(location, real_folder).replace(os.sep, "/")
        reason = _why_not_followed(location, real_folder)
        if reason:
            listing.links[path] = reason
        else:
            listing.paths.append(path)
    if listing.links and not listing.paths:
        raise UserError(
            f"{folder} holds only links, which are not followed; copy it with `cp -RL`, and"
            " convert the copy"
        )
    return listing


def require_free(out: str, folder: str) -> None:
    """Refuse an output folder that holds anything, or that would be a part of the source."""
    if _is_within(os.path.realpath(out), os.path.realpath(folder)):
        raise UserError(f"{out} is inside {folder}, which stays untouched; choose another `-o`")
    if _is_in_the_cache_of(folder, out):
        raise UserError(f"{out} is in the Hub's cache, which stays untouched; choose another `-o`")
    is_empty_folder = os.path.isdir(out) and not os.listdir(out)
    if os.path.lexists(out) and not is_empty_folder:
        raise UserError(f"{out} exists; remove it, or choose a new folder with `-o`")


def _why_not_followed(location: str, real_folder: str) -> str | None:
    """The copy is made to be published, so a link must not bring a private file into it."""
    target = os.path.realpath(location)
    if target == location or hub_cache.leads_into_own_blobs(location):
        return None
    is_in_git_directory = ".git" in os.path.relpath(target, real_folder).split(os.sep)
    if not _is_within(target, real_folder) or is_in_git_directory:
        return "a link that leaves the folder"
    if not os.path.isfile(target):
        return "a link to a folder, or to nothing"
    return None


def _is_in_the_cache_of(folder: str, out: str) -> bool:
    cached_repository = hub_cache.repository_folder(folder)
    if cached_repository is None:
        return False
    shared_blobs = os.path.join(os.path.dirname(cached_repository), "blobs")
    return bool(hub_cache.repository_folder(out)) or _is_within(os.path.realpath(out), shared_blobs)


def _is_within(location: str, folder: str) -> bool:
    return os.path.join(location, "").startswith(os.path.join(folder, ""))
