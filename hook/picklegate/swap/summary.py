"""What `fix` says about the changes that it has made, or would make."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from picklegate.convert.advice.offers import Offer
from picklegate.report.style import COMPLETE
from picklegate.report.wording import counted, listed
from picklegate.swap.plan import Plan
from picklegate.swap.undo import Undoing

_MOST_NAMED = 3


def conversions(plan: Plan, remarks: Sequence[str], *, is_dry_run: bool) -> Iterator[str]:
    if not plan.swaps:
        return
    yield "Would convert and stage:" if is_dry_run else "Converted and staged:"
    for what, count in Counter(_describe(swap.offer) for swap in plan.swaps).items():
        yield f"    {what} ({counted(count, 'file')})"
    yield from _indented(dict.fromkeys(remarks))
    outdated = [path for swap in plan.swaps for path in swap.outdated]
    if outdated:
        yield f"    in place of the earlier {listed(outdated, _MOST_NAMED)}"


def policy_additions(
    source: str, lines: Sequence[str], *, is_staged: bool, is_dry_run: bool
) -> Iterator[str]:
    if lines and is_dry_run:
        yield f"Would add to {source}, and stage it:" if is_staged else f"Would add to {source}:"
    elif lines:
        yield f"Added to {source}, and staged it:" if is_staged else f"Added to {source}:"
    elif is_staged:
        yield f"Would stage {source}." if is_dry_run else f"Staged {source}."
    yield from _indented(lines)


def about_retraining(plan: Plan, patterns: Mapping[str, Sequence[str]]) -> list[str]:
    """The hook cannot be relied on as a reminder, since a replaced pickle's path is untracked."""
    if not plan.swaps and not patterns:
        return []
    advice = (
        "Run `fix --convert` again after every retraining."
        " The policy refuses a new pickle only once it is staged."
    )
    if any(not swap.offer.is_in_place for swap in plan.swaps):
        advice += " Until then the old conversion stays in use, and nothing fails."
    return COMPLETE.prose(advice)


def way_back(folder: str, size: int, command: str) -> list[str]:
    kept = (
        f"The originals are kept in {folder}, which now holds {_in_units(size)}."
        " Delete that folder to free the space, once you no longer need them."
        " To put the files, the index and the policy back as they were:"
    )
    return [*COMPLETE.prose(kept), f"    {command}"]


def warnings(plan: Plan, dangling: Mapping[str, str]) -> Iterator[str]:
    if plan.ignored:
        paths = listed([offer.path for offer in plan.ignored], _MOST_NAMED)
        yield f"warning: not converted, being outside the repository or ignored by git: {paths}"
    for link, target in dangling.items():
        yield f"warning: the link {link} leads to {target}, which is replaced; update the link"


def failures(plan: Plan) -> Iterator[str]:
    for failure in plan.failures:
        yield f"error: {failure.path} was not converted: {failure.cause}"


def code_changes(plan: Plan) -> Iterator[str]:
    """Files that need the same changes are listed together."""
    paths_by_changes: dict[tuple[str, ...], list[str]] = {}
    for swap in plan.swaps:
        if swap.offer.code_changes:
            paths_by_changes.setdefault(swap.offer.code_changes, []).append(swap.offer.path)
    if paths_by_changes:
        yield "Change the code that loads these files:"
    for changes, paths in paths_by_changes.items():
        yield from _indented(paths)
        yield from (f"        {change}" for change in changes)


def undone(undoing: Undoing, *, is_dry_run: bool) -> Iterator[str]:
    if undoing.changes_nothing:
        yield "Nothing had to change: the files are already as that run found them."
        return
    if undoing.files:
        yield "Would put back as they were:" if is_dry_run else "Put back as they were:"
    for changed in sorted(undoing.files, key=lambda changed: changed.path):
        action = "deleted" if changed.sha256_before is None else "restored"
        yield f"    {action:<9}{changed.path}"
    policy = undoing.edited_policy
    if policy:
        yield f"{policy.policy.source} has been edited since, so only that run's patterns go."
        yield from _indented(policy.changes)
    if undoing.old_weights:
        yield from COMPLETE.prose(
            f"warning: this leaves the earlier {listed(undoing.old_weights, _MOST_NAMED)} beside"
            " the newer pickle, and loaders then take the old weights. To use the new ones, run"
            " `fix --convert` again, or delete the earlier conversion."
        )


def _describe(offer: Offer) -> str:
    source = posixpath.basename(offer.path)
    outputs = [posixpath.basename(path) for path in offer.outputs]
    if offer.is_in_place:
        return f"{source}, rewritten to load with `weights_only=True`"
    if len(outputs) > 2:
        return f"{source} -> {outputs[-1]} and its shards"
    return f"{source} -> {', '.join(outputs)}"


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


def _in_units(size: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size / 1000:.1f} kB"
