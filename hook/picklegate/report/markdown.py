"""The step summary: what failed and what to paste, for a reviewer."""

import re
from collections.abc import Iterable, Iterator

from picklegate.escape import markdown, printable
from picklegate.report import failures, text, wording
from picklegate.results import Report

# GitHub drops a summary of over 1 MiB whole, so each section has a share.
_SECTION_BYTES = 160_000


def render(report: Report) -> str:
    lines = [f"## {wording.summary(report)}", ""]
    lines += _within_share(f"- {markdown(wording.notice_text(each))}" for each in report.notices)
    if changed := [file for file in report.files if file.changes and any(file.changes)]:
        lines += ["", "| Changed file | Globals gained | Globals lost |", "|---|---|---|"]
        lines += _within_share(_row([file.path], *file.changes) for file in changed if file.changes)
    if report.failed:
        lines += ["", "| File | Rule | Global | Why |", "|---|---|---|---|"]
        lines += _within_share(_rows(report))
        lines += ["", "### How to fix it", ""]
        lines += _within_share(_next_steps(report))
    if swaps := report.swaps:
        lines += ["To replace the pickles:", "", *_fenced("sh", [swaps.command]), ""]
    if remedy := report.remedy:
        lines += ["If you expected these names:", "", *_fenced("sh", [remedy.command]), ""]
        lines += [f"Or paste this into {markdown(remedy.policy_path)}:", ""]
        lines += _fenced("yaml", _within_share(text.paste_lines(remedy)))
    return "\n".join(lines) + "\n"


def _row(*cells: Iterable[str]) -> str:
    return "| " + " | ".join("<br>".join(map(markdown, cell)) for cell in cells) + " |"


def _next_steps(report: Report) -> Iterator[str]:
    for files in failures.fold(report.failed):
        paragraphs: dict[str, list[str]] = {hint: [] for hint in files[0].advice} | failures.steps(
            files
        )
        if paragraphs:
            yield f"**{markdown(wording.listed([file.path for file in files], 1))}**\n"
        for paragraph, commands in paragraphs.items():
            yield "\n".join([markdown(paragraph), "", *_fenced("sh", commands), ""])


def _rows(report: Report) -> Iterator[str]:
    for files in failures.fold(report.failed):
        paths = "<br>".join(markdown(file.path) for file in files[:50])
        paths += f"<br>and {len(files) - 50} more" if len(files) > 50 else ""
        for finding in files[0].findings:
            why = finding.detail or "no entry or preset allows it"
            yield f"| {paths} | {finding.rule} | {markdown(finding.name or '')} | {markdown(why)} |"
            paths = ""


def _fenced(language: str, lines: Iterable[str]) -> list[str]:
    body = [printable(line) for line in lines]
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", "\n".join(body)))])
    return [fence + language, *body, fence] if body else []


def _within_share(lines: Iterable[str]) -> Iterator[str]:
    size = 0
    for line in lines:
        size += len(printable(line).encode()) + 1
        if size > _SECTION_BYTES:
            yield "# The rest is in the step's log."
            return
        yield line
