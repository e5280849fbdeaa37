"""The report for a person: worst first, like files folded, and the way out at the end."""

from collections.abc import Iterator, Sequence

from picklegate.remedies import Remedy, Swaps
from picklegate.report import wording
from picklegate.report.style import COMPLETE, Style
from picklegate.results import Notice, Report

_SCREEN = 40
_MOST_NOTICE_LINES = 7
_SHORT_YAML = 7
_MOST_SWAPS = 3
_COMMAND_COLUMN = 28


def render(report: Report, style: Style = COMPLETE) -> str:
    return "".join(line + "\n" for line in lines(report, style))


def lines(report: Report, style: Style = COMPLETE) -> list[str]:
    last = style.paint(wording.summary(report))
    notes = _notices(
        [*report.notices, *wording.change_notices(report, 10_000 if style.is_complete else 6)],
        style,
        bool(report.failed),
    )
    if not report.failed:
        return [*notes, last]
    from picklegate.report import failures

    opening = [*notes, *[""] * bool(notes), *style.prose(wording.opening(report)), ""]
    closing = [*ways_out(report, style), last]
    room = _SCREEN - len(opening) - len(closing)
    return [*opening, *failures.lines(report.failed, style, room), *closing]


def _notices(notices: Sequence[Notice], style: Style, shares_the_screen: bool) -> list[str]:
    room = _MOST_NOTICE_LINES if shares_the_screen else _SCREEN - 2
    shown: list[str] = []
    ranked = sorted(
        notices, key=lambda each: (each.kind != "secret", wording.level(each) == "note")
    )
    for count, notice in enumerate(ranked):
        text = wording.notice_text(notice)
        block = style.labelled(wording.level(notice), notice.kind, text)
        if not style.is_complete and len(shown) + len(block) > room:
            left = wording.counted(len(notices) - count, "more warning")
            return [*shown, *style.prose(f"and {left}; `--verbose` shows everything")]
        shown += block
    return shown


def ways_out(report: Report, style: Style) -> Iterator[str]:
    remedy, swaps = report.remedy, report.swaps
    if remedy:
        lead = "Either keep the pickles:" if swaps else "If you expected these names:"
        yield _command(lead, remedy.command, style)
        yield from _additions(remedy, style)
        yield ""
    if swaps:
        yield _command("Or replace them:" if remedy else "To replace them:", swaps.command, style)
        yield from _swaps(swaps, style)
        yield ""
    if remedy and style.is_complete:
        yield from style.prose(f"Or paste this into {remedy.policy_path} by hand:")
        # At the margin, so that it is right as pasted.
        yield from ("", *map(style.paint, paste_lines(remedy)), "")


def _command(lead: str, command: str, style: Style) -> str:
    return f"{lead} ".ljust(_COMMAND_COLUMN) + style.paint(command, "command")


def _additions(remedy: Remedy, style: Style) -> list[str]:
    if len(remedy.yaml) <= _SHORT_YAML and not style.is_complete:
        return [style.paint(f"    {line}") for line in remedy.yaml]
    return style.prose(f"{remedy.effect}; `--dry-run` shows that first", indent=4)


def _swaps(swaps: Swaps, style: Style) -> Iterator[str]:
    shown = swaps.kinds if style.is_complete else swaps.kinds[:_MOST_SWAPS]
    for each in shown:
        yield from style.prose(each, indent=4, hang=4)
    if left := len(swaps.kinds) - len(shown):
        yield f"    and {wording.counted(left, 'more kind')} of file"


def paste_lines(remedy: Remedy) -> Iterator[str]:
    for paste in remedy.pastes:
        yield f"# {paste.where}"
        yield from paste.lines
