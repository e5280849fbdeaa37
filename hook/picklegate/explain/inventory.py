"""Many files at once: each global with the files that use it, and one answer for torch."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from picklegate.explain.explainer import Explanation
from picklegate.explain.weights_only import Needs, snippet
from picklegate.report import wording
from picklegate.results import Report

_MOST_FILES = 8


class Row(NamedTuple):
    verdict: str
    name: str
    why: str
    files: list[str]


class Summary(NamedTuple):
    loads: list[str]
    needs_allowlist: list[str]
    snippet: str | None
    blocked: dict[str, str]  # with the reason
    commands: dict[str, str]  # for those files where converting is the better way


def rows(report: Report, explained: Mapping[str, Explanation]) -> list[Row]:
    """Refused names come first. A name has a row for each verdict, as entries can have paths."""
    found: dict[tuple[str, str, str], dict[str, None]] = {}
    for file in report.files:
        for sighting, verdict in explained.get(file.path, Explanation()).verdicts:
            rule, why = str(verdict.rule or "allowed"), verdict.detail
            if verdict.rule and file.outcome == "trusted":
                rule, why = "trusted", f"otherwise {rule}"
            found.setdefault((rule, sighting.dotted, why), {})[file.path] = None
    order = ("dangerous", "", "not-allowed", "trusted", "allowed")
    return sorted(
        (Row(*key, list(files)) for key, files in found.items()),
        key=lambda row: (order.index(row.verdict if row.verdict in order else ""), row.files, row),
    )


def summarise(explained: Mapping[str, Explanation]) -> Summary:
    answers = {path: each.weights_only for path, each in explained.items() if each.weights_only}
    listed = {path: each.needs for path, each in answers.items() if each.needs}
    merged = Needs(
        {key: name for each in listed.values() for key, name in each.named.items()},
        {name for each in listed.values() for name in each.unnamed},
    )
    blocked = {path: each.reason for path, each in answers.items() if each.verdict == "blocked"}
    return Summary(
        [path for path, each in answers.items() if each.verdict == "loads"],
        list(listed),
        snippet(merged) if listed else None,
        blocked,
        {
            path: each.copy.command
            for path, each in explained.items()
            if each.copy and (path in blocked or each.copy.is_equivalent)
        },
    )


def fields(report: Report, explained: Mapping[str, Explanation]) -> dict[str, object]:
    inventory = [
        {"global": row.name, "verdict": row.verdict, "why": row.why or None, "files": row.files}
        for row in rows(report, explained)
    ]
    return {"inventory": inventory, "weights_only": summarise(explained)._asdict()}


def lines(report: Report, explained: Mapping[str, Explanation]) -> Iterator[str]:
    found = rows(report, explained)
    if found:
        yield "Globals"
    for files, alike in groupby(found, key=lambda row: row.files):
        for row in alike:
            yield f"  {row.verdict:12} {row.name}  ({row.why or 'no entry or preset allows it'})"
        yield from (*_listed(files, "      in "), "")
    others = [
        f"  {file.path}: {each.rule}: {each.detail}"
        for file in report.files
        for each in file.findings
        if not each.name
    ] + [f"  {file.path}: {file.reason}" for file in report.files if file.outcome == "not_read"]
    if others:
        yield from ("Other findings", *others, "")
    yield from _weights_only(summarise(explained))
    yield wording.summary(report)


def _weights_only(summary: Summary) -> Iterator[str]:
    if summary.loads or summary.needs_allowlist or summary.blocked:
        yield "torch.load(weights_only=True)"
    if summary.loads:
        yield from ("  These load as they are:", *_listed(summary.loads), "")
    if summary.snippet:
        yield "  These load after the snippet. Running it imports the names, so read it first:"
        yield from (*_listed(summary.needs_allowlist), "", *summary.snippet.splitlines(), "")
    for reason in dict.fromkeys(summary.blocked.values()):
        paths = [path for path, each in summary.blocked.items() if each == reason]
        yield from (f"  {reason}", *_listed(paths), "")
    if summary.commands:
        yield "  These are better converted, and then load with no allowlist:"
        yield from (*(f"      {command}" for command in summary.commands.values()), "")


def _listed(files: list[str], start: str = "      ") -> Iterator[str]:
    yield from (start + path for path in files[:_MOST_FILES])
    if len(files) > _MOST_FILES:
        yield f"      and {len(files) - _MOST_FILES:,} more, which `--format json` lists"
