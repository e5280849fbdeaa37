"""Writing a plan's conversions as the drafts of a transaction."""

import os
import posixpath
from collections.abc import Callable

from picklegate.convert.advice.earlier import signature_for
from picklegate.convert.advice.offers import perform
from picklegate.convert.read.files import Files
from picklegate.core.errors import Refused, UserError
from picklegate.swap import attributes
from picklegate.swap.plan import Plan, Swap
from picklegate.swap.transaction import Transaction


def draft_swaps(
    plan: Plan, files: Files, pending: Transaction, on_bytes: Callable[[int], object]
) -> list[str]:
    """Convert each pickle. Returns what the conversions have to say about their results.

    A pickle that turns out to be damaged moves to the plan's failures, and the rest go on.
    """
    remarks = []
    for swap in list(plan.swaps):
        name = posixpath.basename(swap.offer.path)
        try:
            remarks += [f"{name}: {remark}" for remark in _draft(swap, files, pending, on_bytes)]
        except Refused as refusal:
            cause = refusal.args[0].removeprefix(f"{swap.offer.path}: ")
            plan.fail(swap.offer, cause.removesuffix("; nothing was written"))
    needing_lfs = [path for swap in plan.swaps for path in swap.needs_lfs]
    if needing_lfs:
        _track_in_lfs(needing_lfs, pending)
    return remarks


def dangling_links(plan: Plan, pending: Transaction) -> dict[str, str]:
    """The tracked links whose targets the swaps delete, each with its target."""
    deleted = {pending.location(path): path for swap in plan.swaps for path in _deleted_by(swap)}
    deleted = {os.path.realpath(location): path for location, path in deleted.items()}
    targets = {link: os.path.realpath(pending.location(link)) for link in pending.index.links()}
    return {link: deleted[target] for link, target in targets.items() if target in deleted}


def _draft(
    swap: Swap, files: Files, pending: Transaction, on_bytes: Callable[[int], object]
) -> list[str]:
    offer = swap.offer
    for path in swap.paths:
        pending.watch(path)
    folder = pending.name_beside(offer.path)
    remarks = perform(offer, files, folder, on_bytes, signature_for(offer.path))
    for path in offer.outputs:
        # The line that puts such an output in Git LFS is not in force yet, but its pickle's is.
        lender = offer.inputs[0] if path in swap.needs_lfs else path
        written = os.path.join(folder, posixpath.basename(path))
        pending.replace(path, written, attributes_from=lender)
    for path in _deleted_by(swap):
        pending.delete(path)
    return remarks


def _deleted_by(swap: Swap) -> list[str]:
    return [path for path in swap.paths if path not in swap.offer.outputs]


def _track_in_lfs(paths: list[str], pending: Transaction) -> None:
    location = pending.location(attributes.FILE_NAME)
    if os.path.islink(location):
        raise UserError(f"{attributes.FILE_NAME} is a link, which git ignores; make it a file")
    pending.watch(attributes.FILE_NAME)
    try:
        with open(location, "rb") as file:
            content = file.read()
    except FileNotFoundError:
        content = pending.index.content_of(attributes.FILE_NAME)  # a sparse checkout may lack it
    pending.write(attributes.FILE_NAME, attributes.with_lfs_lines(content, paths))
