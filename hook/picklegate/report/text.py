"""The report for a person: warnings, the failing files, the shared fixes, and a summary line.

Files that fail alike are folded into one error, and the worst error comes first. An error has a
heading, its findings, its hints and its steps:

    error[dangerous]: runs/1/agent.pkl, and 2 more like it
        os.system (it runs programs or reaches the operating system)
        4 ordinary names from sklearn, which a preset would allow
        hint: A scikit-learn model needs no pickle: use skops (`skops.io.dump`) or ONNX.
        Do not load it unless you trust its source. Change the code that saves it to store plain
        data instead, or take it out of git.
          git rm --cached -f runs/1/agent.pkl

A name is ordinary if a preset has it. A step is a fix that no shared fix covers.

In a terminal the report is cut to about a screen, so that the fixes at its end are seen together
with the worst failure at its start.
"""

import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from picklegate.core.records import Finding
from picklegate.escape import printable
from picklegate.prose import counted, listed, shortened
from picklegate.report import totals, wording
from picklegate.report.fixes import Failure, Fix, Fixes
from picklegate.results import Changes, Notice, Report

# The terminal's escape codes, by the role that a piece of text plays.
_COLOURS = {"error": "1;31", "warning": "1;33", "note": "1;36", "command": "1", "quiet": "2"}
# Spaces between backquotes do not end a word, so that code is never split over two lines.
_WORD = r"(?:`[^`]*`|\S)+"
_NARROWEST = 40  # columns
_COMMAND_COLUMN = 28

# These limit a report that is cut to a screen.
_SCREEN_LINES = 40
_NOTICE_LINES_ALONE = 38
_NOTICE_LINES_BESIDE_FAILURES = 7
_LINES_KEPT_FOR_HEADINGS = 5  # so that one long error does not hide that there are others
_LINES_KEPT_FOR_THE_CUT = 2  # to say what was left out
_MOST_FINDINGS = 5
_MOST_COMMANDS = 3
_MOST_PACKAGES = 3
_MOST_CHANGED_NAMES = 6
_MOST_PREVIEW_LINES = 7
_MOST_UNREAD = 3
_THE_REST = "and {} more, which `--verbose` lists"

Group = list[Failure]  # files that fail alike


class Style(NamedTuple):
    """How text is laid out for one reader: how much of it, how wide, and whether in colour."""

    is_complete: bool = True  # every finding is shown, as in CI; otherwise it is cut to a screen
    width: int = 100
    has_colour: bool = False
    is_verbose: bool = False  # byte offsets and skipped files are shown too

    def most(self, count: int) -> int | None:
        """A limit on a list, which a complete report does not have."""
        return None if self.is_complete else count

    def paint(self, text: str, role: str | None = None) -> str:
        """Make untrusted text safe to print, and colour it. All of a report comes by here."""
        safe = printable(text)
        if role and self.has_colour:
            return f"\x1b[{_COLOURS[role]}m{safe}\x1b[0m"
        return safe

    def prose(
        self, text: str, *, indent: int = 0, hang: int = 0, role: str | None = None
    ) -> list[str]:
        """Wrap a paragraph. Its lines after the first are indented by `hang` more."""
        words = re.findall(_WORD, printable(text))
        if not words:
            return []
        lines = [" " * indent + words[0]]
        for word in words[1:]:
            if len(lines[-1]) + len(word) < self.width:
                lines[-1] += " " + word
            else:
                lines.append(" " * (indent + hang) + word)
        return [self.paint(line, role) for line in lines]


COMPLETE = Style()


def style_for_stdout(*, verbose: bool) -> Style:
    # Nobody can rerun a CI job with `--verbose`, so its log is always complete.
    is_in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    style = Style(is_complete=verbose or is_in_ci, is_verbose=verbose)
    if not sys.stdout.isatty():
        return style

    import shutil

    columns = shutil.get_terminal_size((style.width, _SCREEN_LINES)).columns
    refuses_colour = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    # The old Windows console prints colour codes as text. Windows Terminal sets this variable.
    knows_colour = os.name != "nt" or "WT_SESSION" in os.environ
    return style._replace(
        width=min(max(columns, _NARROWEST), style.width),
        has_colour=knows_colour and not refuses_colour,
    )


def render(report: Report, fixes: Fixes, style: Style = COMPLETE) -> str:
    lines = _notices(report, style)
    if style.is_verbose:
        for file in report.files:
            if file.outcome not in ("failed", "passed"):
                lines.append(style.paint(f"skipped: {file.path} ({file.reason})", "quiet"))
    else:
        lines += _not_read(report, style)
    if report.failed:
        if lines:
            lines.append("")
        lines += [*style.prose(_opening(report)), ""]
        room = _SCREEN_LINES - len(lines) - 1  # the summary takes the last line
        lines += failures_and_fixes(fixes, style, room)
    lines.append(style.paint(totals.summary_line(report)))
    return "".join(line + "\n" for line in lines)


def _opening(report: Report) -> str:
    findings = [finding for file in report.failed for finding in file.findings]
    if not any(finding.name for finding in findings):
        return "These files fail:"
    why_it_matters = "Loading a pickle imports and calls the names inside it."
    if report.why_no_policy or any(finding.rule != "not-allowed" for finding in findings):
        return f"{why_it_matters} These files fail:"
    return f"{why_it_matters} These are not allowed yet:"


def failures_and_fixes(
    fixes: Fixes, style: Style = COMPLETE, room: int = _SCREEN_LINES
) -> list[str]:
    """The errors and the shared fixes. Unless the style is complete, in about `room` lines."""
    failures = list(fixes.failures.values())
    closing = list(_shared_fixes(fixes, style))
    if style.is_complete:
        return [*_in_full(fold(failures), style), *closing]
    groups = _fold_by(_same_fix, failures)
    return [*_cut_to_fit(groups, style, room - len(closing)), *closing]


# Warnings


def _notices(report: Report, style: Style) -> list[str]:
    room = _NOTICE_LINES_ALONE
    if report.failed:
        room = _NOTICE_LINES_BESIDE_FAILURES
    notices = [*report.notices, *_changes(report, style)]
    # What is cut comes last, and which commit was checked is never cut.
    notices.sort(key=lambda notice: (notice.kind != "commit", wording.level(notice) == "note"))

    lines: list[str] = []
    for shown, notice in enumerate(notices):
        block = notice_lines(notice, style)
        if not style.is_complete and len(lines) + len(block) > room:
            rest = counted(len(notices) - shown, "more warning")
            return [*lines, *style.prose(f"and {rest}; `--verbose` shows everything")]
        lines += block
    return lines


def notice_lines(notice: Notice, style: Style = COMPLETE) -> list[str]:
    """A paragraph that opens with a coloured label, such as `warning[expiring]:`."""
    level = wording.level(notice)
    label = f"{level}[{notice.kind}]:"
    first, *rest = style.prose(f"{label} {wording.notice_text(notice)}", hang=4)
    return [style.paint(label, level) + first.removeprefix(label), *rest]


def _not_read(report: Report, style: Style) -> Iterator[str]:
    """Name the files by cause. They can be thousands of images, so only `--verbose` lists all."""
    lines = [
        f"not read: {listed(paths, _MOST_UNREAD)} ({cause})"
        for cause, paths in totals.not_read(report).items()
    ]
    for line in shortened(lines, style.most(_MOST_UNREAD), "not read: " + _THE_REST):
        yield from style.prose(line, hang=4, role="quiet")


def _changes(report: Report, style: Style) -> Iterator[Notice]:
    """The names that files gained and lost. Files with the same changes share a notice."""
    paths_by_changes: dict[Changes, list[str]] = {}
    for file in report.files:
        if file.changes and (file.changes.added or file.changes.removed):
            paths_by_changes.setdefault(file.changes, []).append(file.path)

    most_names = style.most(_MOST_CHANGED_NAMES)
    for changes, paths in paths_by_changes.items():
        parts = []
        if changes.added:
            parts.append(f"gains {listed(changes.added, most_names)}")
        if changes.removed:
            parts.append(f"loses {listed(changes.removed, most_names)}")
        yield Notice("changes", "; ".join(parts), listed(paths, style.most(1)))


# Folding files that fail alike


def fold(failures: Iterable[Failure]) -> list[Group]:
    """Group the files that have the very same findings, as the checkpoints of one run do."""
    return _fold_by(lambda failure: _without_places(failure.findings), failures)


def _same_fix(failure: Failure) -> Hashable:
    """Files may differ in their ordinary names, if the same presets have those."""
    presets = {fix.commands for fix in failure.all_fixes if fix.kind == "preset"}
    return _without_places(_unusual(failure)), frozenset(presets)


def _without_places(findings: Iterable[Finding]) -> Hashable:
    return tuple((finding.rule, finding.name, finding.detail) for finding in findings)


def _fold_by(key: Callable[[Failure], Hashable], failures: Iterable[Failure]) -> list[Group]:
    groups: dict[Hashable, Group] = {}
    for failure in failures:
        groups.setdefault((key(failure), failure.hints), []).append(failure)

    def rank(group: Group) -> tuple[tuple[int, bool], bool]:
        """Of errors that are equally grave, those with names for a person to look at go first."""
        return wording.rank(group[0].findings[0]), not _unusual(group[0])

    return sorted(groups.values(), key=rank)


def _unusual(failure: Failure) -> list[Finding]:
    """The findings that are listed one by one even in a short report, the worst first."""
    return [
        finding
        for finding in failure.findings
        if finding not in failure.ordinary and not _is_torchscript_class(finding)
    ]


def _is_torchscript_class(finding: Finding) -> bool:
    is_plain = finding.rule == "not-allowed" and not finding.detail
    return is_plain and (finding.name or "").startswith("__torch__.")


# Errors


def _in_full(groups: Sequence[Group], style: Style) -> Iterator[str]:
    hints_given: set[str] = set()
    for group in groups:
        first, *others = group
        yield _heading([first], style)
        for failure in others:
            yield style.paint(f"  and {failure.path}")
        yield from _findings(first.findings, first, style)
        yield from _hints_and_steps(group, hints_given, style)
        hints_given.update(first.hints)


def _cut_to_fit(groups: Sequence[Group], style: Style, room: int) -> Iterator[str]:
    """Explain errors while they fit, then give headings alone, then count what is left."""
    room -= _LINES_KEPT_FOR_THE_CUT
    hints_given: set[str] = set()
    for position, group in enumerate(groups):
        block = _in_short(group, hints_given, style)
        later_groups = len(groups) - position - 1
        fits = len(block) <= room - min(later_groups, _LINES_KEPT_FOR_HEADINGS)
        if not fits and position > 0:  # The worst error is explained all the same.
            yield from _headings_alone(groups[position:], style, max(room, 0))
            return
        yield from block
        hints_given.update(group[0].hints)
        room -= len(block)


def _headings_alone(groups: Sequence[Group], style: Style, room: int) -> Iterator[str]:
    named = groups[:room]
    for group in named:
        heading = _heading(group, style)
        worst = next(iter(_unusual(group[0])), None)
        if worst and worst.name:
            heading += style.paint(f"  ({worst.name})")
        yield heading

    left_out = []
    unnamed_files = sum(len(group) for group in groups[room:])
    if unnamed_files:
        left_out.append(counted(unnamed_files, "more failing file"))
    if named:
        left_out.append(f"the details of {counted(len(named), 'error')}")
    cut = f"Left out: {', and '.join(left_out)}. `--verbose` shows everything."
    yield style.paint(cut, "quiet")
    yield ""


def _in_short(group: Group, hints_given: set[str], style: Style) -> list[str]:
    first = group[0]
    unusual = _unusual(first)
    # Each rule shows its worst finding, however many findings another rule has.
    worst_of_rule = {finding.rule: finding for finding in reversed(unusual)}
    shown = unusual
    if len(unusual) > _MOST_FINDINGS + 1:
        chosen = {*unusual[:_MOST_FINDINGS], *worst_of_rule.values()}
        shown = [finding for finding in unusual if finding in chosen]

    block = [_heading(group, style), *_findings(shown, first, style)]
    if len(shown) < len(unusual):
        block.append("    " + _THE_REST.format(len(unusual) - len(shown)))
    for tally in _tallies(group):
        block += style.prose(tally, indent=4, role="quiet")
    return [*block, *_hints_and_steps(group, hints_given, style)]


def _tallies(group: Group) -> Iterator[str]:
    """Count the names that a short report does not list."""
    findings = [finding for failure in group for finding in failure.findings]
    scripted = {finding.name for finding in findings if _is_torchscript_class(finding)}
    if scripted:
        yield f"{counted(len(scripted), 'name')} from TorchScript (`__torch__`)"

    ordinary = {finding.name or "" for failure in group for finding in failure.ordinary}
    if ordinary:
        sizes = Counter(name.partition(".")[0] for name in sorted(ordinary))
        packages = listed([package for package, _ in sizes.most_common()], _MOST_PACKAGES)
        names = counted(len(ordinary), "ordinary name")
        yield f"{names} from {packages}, which a preset would allow"


def _heading(group: Group, style: Style) -> str:
    first, *others = group
    paths = first.path
    if others:
        paths += f", and {len(others)} more like it"
    label = style.paint(f"error[{first.findings[0].rule}]:", "error")
    return f"{label} {style.paint(paths)}"


def _findings(findings: Iterable[Finding], failure: Failure, style: Style) -> Iterator[str]:
    """Each name with remarks in brackets, or the remarks alone for a finding that has no name."""
    worst = failure.findings[0]
    for finding in findings:
        remarks: list[str] = []
        if finding.rule != worst.rule:
            remarks.append(finding.rule)  # the heading gives only the worst
        if finding in failure.ordinary:
            remarks.append("ordinary: a preset has it")
        if finding.rule == "unresolved" or not (finding.name or finding.detail):
            remarks.append(wording.heading(finding))
        elif finding.detail:
            remarks.append(finding.detail)
        if place := _place(finding, style):
            remarks.append(place)

        text = "; ".join(remarks)
        if finding.name and remarks:
            text = f"{finding.name} ({text})"
        elif finding.name:
            text = finding.name
        yield from style.prose(text, indent=4, hang=4)


def _place(finding: Finding, style: Style) -> str:
    """Where in its file a finding lies, as in `member model/data.pkl, byte 412`."""
    parts = []
    if finding.member and (style.is_verbose or not finding.name):
        parts.append(f"member {finding.member}")
    if finding.offset is not None and style.is_verbose:
        parts.append(f"byte {finding.offset}")
    return ", ".join(parts)


def _hints_and_steps(group: Group, hints_given: set[str], style: Style) -> Iterator[str]:
    for hint in group[0].hints:
        if hint not in hints_given:
            yield from style.prose(f"hint: {hint}", indent=4, hang=2, role="quiet")
    for description, commands in steps(group).items():
        yield from style.prose(description, indent=4)
        for command in shortened(commands, style.most(_MOST_COMMANDS), _THE_REST):
            yield style.paint(f"      {command}", "command")
    yield ""


def steps(group: Group) -> dict[str, list[str]]:
    """The description of each step for some files, with its commands for all of them."""
    commands: dict[str, list[str]] = {}
    for failure in group:
        for finding in failure.findings:
            for fix in failure.fixes[finding]:
                if not fix.is_covered:
                    commands.setdefault(fix.description, []).extend(fix.commands)
    return {description: list(dict.fromkeys(each)) for description, each in commands.items()}


# The fixes that deal with many files at once


def _shared_fixes(fixes: Fixes, style: Style) -> Iterator[str]:
    for fix in fixes.shared:
        yield from _shared_fix(fix, style)
        yield ""
    for note in fixes.notes:
        yield from style.prose(note, role="quiet")
        yield ""
    for fix in fixes.shared:
        if fix.commands and fix.paste and style.is_complete:
            yield "What `fix` adds can also be pasted into the policy by hand:"
            yield from _paste(fix, style)
            yield ""


def _shared_fix(fix: Fix, style: Style) -> Iterator[str]:
    commands = shortened(fix.commands, style.most(_MOST_COMMANDS), _THE_REST)
    if len(commands) == 1 and fix.preview:
        yield f"{fix.description} ".ljust(_COMMAND_COLUMN) + style.paint(commands[0], "command")
    else:
        yield from style.prose(fix.description)
        yield from (style.paint(f"      {command}", "command") for command in commands)
    preview = shortened(
        fix.preview, style.most(_MOST_PREVIEW_LINES), "and {} more lines, which `--verbose` shows"
    )
    if fix.paste and len(preview) > _MOST_PREVIEW_LINES + 1:
        preview = ["It adds the lines at the end of this report."]
    for line in preview:
        yield style.paint(f"    {line}")
    if not commands:
        yield from _paste(fix, style)


def _paste(fix: Fix, style: Style) -> list[str]:
    """The lines have no indent of ours, so that they are right as pasted."""
    return ["", *map(style.paint, fix.paste)]
