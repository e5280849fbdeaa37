"""What `convert FOLDER` says of the files. Those that the user must act on come last."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence

from picklegate.convert.advice.offers import Offer
from picklegate.convert.folder import Export

# Takes the name of a command, such as "fix", and some of the folder's paths. Returns a shell line.
Command = Callable[[str, Sequence[str]], str]


def lines(export: Export, out: str, command: Command) -> Iterator[str]:
    count = sum(len(offer.inputs) for offer in export.converted)
    yield f"Wrote {out}: {count:,} converted, {len(export.copied):,} copied"
    for offer in export.converted:
        if offer.is_drop_in:
            yield from _conversion(offer, export)

    yield from _section("Not followed, and so missing from the copy:", export.links)
    yield from _section("Left out:", export.left_out)
    yield from _how_to_keep(list(export.left_out), export, command)
    yield from _section("Not opened, though such files can hold pickles:", export.unopened)
    yield from _section("Pickles that remain:", export.pickles)
    if not export.pickles:
        yield ""
        if export.unopened:
            yield "No other file holds a pickle."
        else:
            yield "No pickle remains."

    needing_changes = [offer for offer in export.converted if not offer.is_drop_in]
    if needing_changes:
        yield ""
        yield "The policy refuses these, so they were converted. Code that loads them must change:"
    for offer in needing_changes:
        yield from _conversion(offer, export)
    inputs = [path for offer in needing_changes for path in offer.inputs]
    yield from _how_to_keep(inputs, export, command)


def _conversion(offer: Offer, export: Export) -> Iterator[str]:
    names = ", ".join(os.path.basename(path) for path in offer.outputs)
    yield f"  {offer.path} -> {names}"
    reads_the_same = offer.is_in_place and offer.is_drop_in
    if not reads_the_same:
        for line in (*export.converted[offer], *offer.code_changes):
            yield f"      {line}"


def _section(heading: str, reasons: Mapping[str, str]) -> Iterator[str]:
    if reasons:
        yield ""
        yield heading
    for path in sorted(reasons):
        yield f"  {path}: {reasons[path]}"


def _how_to_keep(paths: Sequence[str], export: Export, command: Command) -> Iterator[str]:
    """How to get the policy to pass those of the files that it refuses."""
    allowable = []
    others = []
    for path in sorted(paths):
        rules = {finding.rule for finding in export.findings.get(path, ())}
        if rules == {"not-allowed"}:
            allowable.append(path)
        elif rules:
            others.append(path)
    if allowable:
        yield "  Only for files that you trust: to keep them, allow their names and convert again:"
        yield f"      {command('fix', allowable)}"
    if others:
        yield "  A file is copied as it is only if the policy passes it. For the details, run:"
        yield f"      {command('check', others)}"
