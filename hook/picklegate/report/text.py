"""The report for a person: warnings, the failing files, the ways out, and a summary line.

In a terminal it is cut to about a screen, so that the ways out at its end are seen together with
the worst failure at its start.
"""

import sys
from collections.abc import Iterator

from picklegate.remedies import Remedy, Swaps
from picklegate.report import wording
from picklegate.report.style import COMPLETE, Style
from picklegate.results import Notice, Report

_SCREEN_LINES = 40
_NOTICE_LINES_ALONE = 38
_NOTICE_LINES_BESIDE_FAILURES = 7
_MOST_YAML_LINES = 7
_MOST_KINDS_OF_SWAP = 3
_MOST_CHANGED_NAMES = 6
_COMMAND_COLUMN = 28


def render(report: Report, style: Style = COMPLETE) -> str:
    lines = _notices(report, style)
    if style.is_verbose:
        lines += _unjudged_files(report, style)
    if report.failed:
        if lines:
            lines.append("")
        lines += [*style.prose(_opening(report)), ""]
        room = _SCREEN_LINES - len(lines) - 1  # the summary takes the last line
        lines += findings_and_fixes(report, style, room)
    lines.append(style.paint(wording.summary(report)))
    return "".join(line + "\n" for line in lines)


def findings_and_fixes(report: Report, style: Style, room: int = _SCREEN_LINES) -> list[str]:
    """The failing files and the ways out. Unless the style is complete, in about `room` lines."""
    from picklegate.report import failures  # a passing run does without

    closing = list(_ways_out(report, style))
    return [*failures.lines(report.failed, style, room - len(closing)), *closing]


def _opening(report: Report) -> str:
    findings = [finding for file in report.failed for finding in file.findings]
    if not any(finding.name for finding in findings):
        return "These files fail:"
    why_it_matters = "Loading a pickle imports and calls the names inside it."
    if report.ignores_policy or any(finding.rule != "not-allowed" for finding in findings):
        return f"{why_it_matters} These files fail:"
    return f"{why_it_matters} These are not allowed yet:"


def _notices(report: Report, style: Style) -> list[str]:
    if style.is_complete:
        room = sys.maxsize
        changes = wording.change_notices(report, most_names=sys.maxsize, most_files=sys.maxsize)
    else:
        room = _NOTICE_LINES_ALONE
        if report.failed:
            room = _NOTICE_LINES_BESIDE_FAILURES
        changes = wording.change_notices(report, most_names=_MOST_CHANGED_NAMES, most_files=1)
    notices = sorted([*report.notices, *changes], key=_urgency, reverse=True)

    lines: list[str] = []
    for shown, notice in enumerate(notices):
        block = style.labelled(wording.level(notice), notice.kind, wording.notice_text(notice))
        if len(lines) + len(block) > room:
            rest = wording.counted(len(notices) - shown, "more warning")
            return [*lines, *style.prose(f"and {rest}; `--verbose` shows everything")]
        lines += block
    return lines


def _urgency(notice: Notice) -> int:
    """A leaked token must not be cut off, and a note may well be."""
    if notice.kind == "secret":
        return 2
    if wording.level(notice) == "warning":
        return 1
    return 0


def _unjudged_files(report: Report, style: Style) -> Iterator[str]:
    """Name each file whose names were not judged, and say why."""
    for file in report.files:
        if file.outcome not in ("failed", "passed"):
            yield style.paint(f"skipped: {file.path} ({file.reason})", "quiet")


def _ways_out(report: Report, style: Style) -> Iterator[str]:
    """The commands that deal with many files at once, and what to know before running them."""
    remedy = report.remedy
    swaps = report.swaps
    keep_lead = "If you expected these names:"
    replace_lead = "To replace them:"
    if remedy and swaps:
        keep_lead = "Either keep the pickles:"
        replace_lead = "Or replace them:"

    # The notes explain the word "preset", so they go right under a remedy that uses it.
    notes = wording.notes(report)
    notes_follow_remedy = remedy is not None and remedy.adds_presets
    if not notes_follow_remedy:
        for note in notes:
            yield from style.prose(note, role="quiet")
            yield ""

    if remedy:
        yield _command(keep_lead, remedy.command, style)
        yield from _additions(remedy, style)
        if notes_follow_remedy:
            for note in notes:
                yield from style.prose(note, indent=4, role="quiet")
        yield ""

    if swaps:
        yield _command(replace_lead, swaps.command, style)
        yield from _kinds_of_swap(swaps, style)
        yield ""

    if remedy and style.is_complete:
        yield from _for_pasting(remedy, style)


def _for_pasting(remedy: Remedy, style: Style) -> Iterator[str]:
    yield from style.prose(f"Or paste this into {remedy.policy_path} by hand:")
    yield ""
    for line in paste_lines(remedy):
        yield style.paint(line)  # with no indent of ours, so that it is right as pasted
    yield ""


def _command(lead: str, command: str, style: Style) -> str:
    return f"{lead} ".ljust(_COMMAND_COLUMN) + style.paint(command, "command")


def _additions(remedy: Remedy, style: Style) -> list[str]:
    """Show what `fix` adds, unless that is long or is about to be shown for pasting."""
    if style.is_complete or len(remedy.yaml) > _MOST_YAML_LINES:
        return style.prose(f"{remedy.effect}; `--dry-run` shows that first", indent=4)
    return [style.paint(f"    {line}") for line in remedy.yaml]


def _kinds_of_swap(swaps: Swaps, style: Style) -> Iterator[str]:
    shown = swaps.kinds
    if not style.is_complete:
        shown = shown[:_MOST_KINDS_OF_SWAP]
    for kind in shown:
        yield from style.prose(kind, indent=4, hang=4)
    left_out = len(swaps.kinds) - len(shown)
    if left_out:
        yield f"    and {wording.counted(left_out, 'more kind')} of file"


def paste_lines(remedy: Remedy) -> Iterator[str]:
    """The additions as YAML, each part under a comment that says where it goes."""
    for paste in remedy.pastes:
        yield f"# {paste.where}"
        yield from paste.lines
