"""The report for a person at a terminal."""

from collections.abc import Iterator
from itertools import groupby

from picklegate.escape import printable
from picklegate.report import wording
from picklegate.results import FileResult, Remedy, Report

_WIDTH = 96
_MOST_LISTED = 40


def render(report: Report) -> str:
    return "".join(printable(line) + "\n" for line in _lines(report))


def _lines(report: Report) -> Iterator[str]:
    for notice in report.notices:
        level = "note" if notice.kind == "scope" else "warning"
        yield f"{level}[{notice.kind}]: {wording.notice_text(notice)}"
    if report.failed:
        if report.notices:
            yield ""
        for alike in fold(report.failed):
            yield from failure(alike)
        yield from ways_out(report)
    yield wording.summary(report)


def fold(files: list[FileResult]) -> list[list[FileResult]]:
    """Group the files that fail in the same way, as the checkpoints of one run do."""
    groups: dict[object, list[FileResult]] = {}
    for file in files:
        key = tuple((each.rule, each.name, each.detail) for each in file.findings)
        groups.setdefault(key, []).append(file)
    return list(groups.values())


def failure(files: list[FileResult]) -> Iterator[str]:
    for rule, group in groupby(files[0].findings, key=lambda finding: finding.rule):
        findings = list(group)
        yield f"error[{rule}]: {wording.WORDING[rule].heading}"
        for file in files:
            first = next(each for each in file.findings if each.rule == rule)
            yield "  --> " + ", ".join(filter(None, (file.path, wording.place(first))))
        for finding in findings[:_MOST_LISTED]:
            elsewhere = wording.place(finding) if finding.member != findings[0].member else ""
            if finding.name:
                notes = "; ".join(filter(None, (finding.detail, elsewhere)))
                yield f"    * {finding.name}" + (f"  ({notes})" if notes else "")
            else:
                yield f"    * {finding.detail}" + (f"  ({elsewhere})" if elsewhere else "")
        if len(findings) > _MOST_LISTED:
            yield f"    and {len(findings) - _MOST_LISTED} more, which `--format json` lists"
        yield ""


def ways_out(report: Report) -> Iterator[str]:
    import textwrap

    yield from ("How to fix it", "")
    for paragraph, commands in steps(report).items():
        yield from textwrap.wrap(paragraph, _WIDTH, initial_indent="  ", subsequent_indent="  ")
        yield from (f"      {command}" for command in commands[:_MOST_LISTED])
        yield ""
    if report.remedy:
        yield from _remedy(report.remedy)


def steps(report: Report) -> dict[str, list[str]]:
    """Advice and the fixes that are no policy addition, each said once, with their commands."""
    found: dict[str, dict[str, None]] = {tip: {} for file in report.failed for tip in file.advice}
    for file in report.failed:
        for fix in (fix for fixes in file.fixes.values() for fix in fixes):
            if fix.kind not in ("preset", "allow"):
                commands = found.setdefault(fix.description, {})
                commands |= {fix.command: None} if fix.command else {}
    return {paragraph: list(commands) for paragraph, commands in found.items()}


def _remedy(remedy: Remedy) -> Iterator[str]:
    then = ", then stage the policy" if remedy.stage_command else ""
    yield f"  To keep the pickles, and if you expected these names, allow them{then}:"
    yield from (f"      {line}" for line in (remedy.command, remedy.stage_command) if line)
    yield ""
    yield f"  Or paste this into {remedy.policy_path} by hand:"
    yield ""
    # At the margin, so that it is right as pasted.
    yield from paste_lines(remedy)
    yield ""


def paste_lines(remedy: Remedy) -> Iterator[str]:
    for paste in remedy.pastes:
        yield f"# {paste.where}"
        yield from paste.lines
