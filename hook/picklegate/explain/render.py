"""What `inspect` prints, as text or JSON."""

import textwrap
from collections.abc import Iterator, Mapping

from picklegate.explain.explainer import Explanation, PickleInfo
from picklegate.report import failures, json, text
from picklegate.report.style import COMPLETE
from picklegate.results import FileResult, Report


def document(report: Report, explained: Mapping[str, Explanation]) -> dict[str, object]:
    records = [_record(file, explained.get(file.path, Explanation())) for file in report.files]
    return json.document(report, records)


def _record(file: FileResult, explained: Explanation) -> dict[str, object]:
    record = json.file_record(file)
    record["pickles"] = [
        {
            "member": each.member,
            "offset": each.offset,
            "size": each.size,
            "protocol": each.protocol,
            "decompiled": each.decompiled.source if each.decompiled else None,
            "decompile_error": each.decompiled.failure if each.decompiled else None,
        }
        for each in explained.pickles
    ]
    record["verdicts"] = [
        {
            "global": sighting.dotted,
            "member": sighting.member,
            "offset": sighting.offset,
            "uses": sorted(sighting.uses & {"called", "instantiated", "held", "irregular"}),
            "verdict": verdict.rule or "allowed",
            "why": verdict.detail or None,
        }
        for sighting, verdict in explained.verdicts
    ]
    answer = explained.weights_only
    record["weights_only"] = answer and {
        "verdict": answer.verdict,
        "snippet": answer.snippet,
        "reason": answer.reason,
        "command": explained.copy and explained.copy.command,
    }
    return record


def lines(report: Report, explained: Explanation) -> Iterator[str]:
    file = report.files[0]
    yield f"file:   {file.path}"
    otherwise = (
        "not read" if file.findings or file.outcome == "not_read" else "none that holds pickles"
    )
    yield f"layout: {explained.format or otherwise}"
    yield f"status: {file.status}" + (f" ({file.reason})" if file.reason else "")
    if explained.pickles:
        yield from ("", "Pickles")
    for each in explained.pickles:
        yield from _pickle(each)
    if explained.verdicts:
        yield from ("", "Globals")
    for sighting, verdict in explained.verdicts:
        why = verdict.detail or "no entry or preset allows it"
        yield f"  {verdict.rule or 'allowed':12} {sighting.dotted}  ({why})"
    if answer := explained.weights_only:
        yield from ("", f"torch.load(weights_only=True): {answer.verdict}")
        yield from textwrap.wrap(answer.reason, 96, initial_indent="  ", subsequent_indent="  ")
        if answer.snippet:
            yield from ("", *answer.snippet.splitlines())
    if copy := explained.copy:
        yield from ("", f"  Or convert it: {copy.why}.", f"      {copy.command}")
    if file.findings:
        yield ""
        yield from failures.lines([file], COMPLETE, 0)
        yield from text.ways_out(report, COMPLETE)


def _pickle(info: PickleInfo) -> Iterator[str]:
    protocol = "0 or 1" if info.protocol is None else info.protocol
    member = f"member {info.member}, " if info.member else ""
    yield f"  {member}byte {info.offset}: {info.size:,} bytes, protocol {protocol}"
    if info.decompiled and info.decompiled.source is None:
        yield f"    fickling cannot decompile this pickle: {info.decompiled.failure}"
    elif info.decompiled and info.decompiled.source:
        yield from (f"    | {line}" for line in info.decompiled.source.split("\n"))
