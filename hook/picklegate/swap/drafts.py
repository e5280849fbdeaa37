"""Write a plan's conversions as the drafts of a transaction."""

import os
import posixpath
import re

from picklegate import atomic
from picklegate.convert.inputs import Files
from picklegate.convert.offers import perform
from picklegate.convert.strided import OnBytes
from picklegate.core.errors import Refused, UserError
from picklegate.core.policy.paths import folded
from picklegate.sources.git import encode
from picklegate.swap.index import ATTRIBUTES_FILE
from picklegate.swap.plan import Obstacle, Plan, Swap
from picklegate.swap.transaction import Transaction

_IN_LFS = "filter=lfs diff=lfs merge=lfs -text"


def draft_swaps(
    plan: Plan, files: Files, pending: Transaction, on_bytes: OnBytes
) -> tuple[Plan, list[str]]:
    """Returns the plan as it turned out, and what the conversions have to say of their results.

    A pickle whose tensor data is damaged becomes an obstacle, and the rest go on.
    """
    done = Plan([], list(plan.obstacles), plan.ignored)
    remarks = []
    for swap in plan.swaps:
        offer = swap.offer
        try:
            its_remarks = _draft(swap, files, pending, on_bytes)
        except Refused as refusal:
            cause = refusal.args[0].removeprefix(f"{offer.path}: ")
            cause = cause.removesuffix("; nothing was written")
            done.obstacles.append(Obstacle(offer.path, offer.inputs, cause))
        else:
            done.swaps.append(swap)
            remarks += [f"{os.path.basename(offer.path)}: {remark}" for remark in its_remarks]
    needing_lfs = [path for swap in done.swaps for path in swap.needs_lfs]
    if needing_lfs:
        _track_in_lfs(needing_lfs, pending)
    return done, remarks


def _draft(swap: Swap, files: Files, pending: Transaction, on_bytes: OnBytes) -> list[str]:
    offer = swap.offer
    for path in swap.paths:
        pending.watch(path)
    folder = pending.name_beside(offer.path)
    remarks = perform(offer, files, folder, on_bytes)
    for path in offer.outputs:
        # The line that puts such an output in Git LFS is not in force yet, but its pickle's is.
        stored_like = offer.inputs[0] if path in swap.needs_lfs else path
        written = os.path.join(folder, os.path.basename(path))
        if path.endswith(".json"):
            pending.index.match_line_ends(written, path)
        pending.replace(path, written, attributes_from=stored_like)
    for path in swap.deleted:
        pending.delete(path)
    if swap.keeps_pickle:
        # The index must not pair the new conversion with an earlier version of the pickle.
        for path in filter(pending.index.has_unstaged_changes, offer.inputs):
            location = pending.location(path)
            pending.copy(path, location, atomic.permissions_of(location))
    return remarks


def _track_in_lfs(paths: list[str], pending: Transaction) -> None:
    """Add lines to the root's attributes file that put these paths into Git LFS.

    A line has only the file's name, so that it still holds when the folder is moved. It has the
    whole path if the name alone would take another tracked file into Git LFS.
    """
    index = pending.index
    location = pending.location(ATTRIBUTES_FILE)
    if os.path.islink(location):
        raise UserError(f"{ATTRIBUTES_FILE} is a link, which git ignores; make it a file")
    pending.watch(ATTRIBUTES_FILE)
    content = b""
    if os.path.exists(location):
        with open(location, "rb") as file:
            content = file.read()
    elif ATTRIBUTES_FILE in index.entries:  # a sparse checkout has left it out
        content = encode(index.repository.run("cat-file", "blob", f":{ATTRIBUTES_FILE}"))

    names = set(map(_name, paths))
    namesakes = [path for path in index.entries if _name(path) in names and path not in paths]
    filters = index.attributes(namesakes, ["filter"])
    taken = {_name(path) for path in namesakes if filters[path]["filter"] != "lfs"}
    patterns = [f"/{path}" if _name(path) in taken else posixpath.basename(path) for path in paths]

    line_end = b"\r\n" if b"\r\n" in content else b"\n"
    if content and not content.endswith(b"\n"):
        content += line_end
    for pattern in dict.fromkeys(patterns):
        pattern = re.sub(r"[*?[\\]|^[#!\"]", r"\\\g<0>", pattern)
        pattern = pattern.replace(" ", "[[:space:]]")
        pattern = re.sub(r"[\x00-\x1f]", "?", pattern)
        content += encode(f"{pattern} {_IN_LFS}") + line_end
    pending.write(ATTRIBUTES_FILE, content)


def _name(path: str) -> str:
    return folded(posixpath.basename(path))
