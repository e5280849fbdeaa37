"""The report for a person: warnings, errors, the shared fixes, and a summary line.

Files that fail alike are folded into one error, and the worst error comes first. An error has a
heading, its findings, its hints and its steps:

    error[dangerous]: runs/1/agent.pkl, and 2 more like it
        os.system (it runs programs or reaches the operating system)
        4 ordinary names from sklearn, which a preset would allow
        hint: A scikit-learn model needs no pickle: use skops (`skops.io.dump`) or ONNX.
        Do not load it unless you trust its source. Change the code that saves it to store plain
        data instead, or take it out of git.
          git rm --cached -f runs/1/agent.pkl

Unless it is complete, the report is cut to about a screen, so that the fixes at its end are seen
together with the worst error at its start. It counts whatever it leaves out.
"""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from picklegate.core.records import Finding
from picklegate.escape import printable
from picklegate.prose import counted, listed, shortened
from picklegate.report import totals, wording
from picklegate.report.fixes import Error, Fix, Fixes, fold
from picklegate.results import Changes, Notice, Report

# The terminal's escape codes, by the role that a piece of text plays.
_COLOURS = {"error": "1;31", "warning": "1;33", "note": "1;36", "command": "1", "quiet": "2"}
# Spaces between backquotes do not end a word, so that code is never split over two lines.
_WORD = r"(?:`[^`]*`|\S)+"
_NARROWEST = 40  # columns
_COMMAND_COLUMN = 28

_SCREEN_LINES = 36  # besides the summary, and the lines that count what was cut
_WARNING_LINES_BESIDE_ERRORS = 7
_FEW = 3  # commands, paths or packages
_SEVERAL = 6  # names, or lines of a preview
_THE_REST = "and {} more, which `--verbose` lists"


class Style(NamedTuple):
    """How text is laid out for one reader: how much of it, how wide, and whether in colour."""

    is_complete: bool = True
    width: int = 100
    has_colour: bool = False
    is_verbose: bool = False  # byte offsets and skipped files are shown too

    def most(self, count: int) -> int | None:
        """A limit on a list, which a complete report does not have."""
        return None if self.is_complete else count

    def fitting(self, blocks: Iterable[list[str]], room: int) -> list[list[str]]:
        """As many blocks as fit into so many lines. The first is kept, however long it is."""
        kept: list[list[str]] = []
        for block in blocks:
            room -= len(block)
            if room < 0 and kept and not self.is_complete:
                break
            kept.append(block)
        return kept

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
    warnings = list(_warnings(report, style))
    room = _WARNING_LINES_BESIDE_ERRORS if report.failed else _SCREEN_LINES
    shown = style.fitting(warnings, room)
    lines = [line for block in shown for line in block]
    if left_out := len(warnings) - len(shown):
        lines.append(f"and {counted(left_out, 'more warning')}; `--verbose` shows everything")

    if report.failed:
        if lines:
            lines.append("")
        lines += [*style.prose(_opening(report)), ""]
        lines += failures_and_fixes(fixes, style, _SCREEN_LINES - len(lines))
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


def failures_and_fixes(fixes: Fixes, style: Style = COMPLETE, room: int = 0) -> list[str]:
    """The errors and the shared fixes. Unless the style is complete, in about `room` lines."""
    closing = [line for fix in fixes.shared for line in _shared_fix(fix, style)]
    for note in fixes.notes:
        closing += [*style.prose(note, role="quiet"), ""]

    errors = fold(fixes.failures.values())
    said: set[str] = set()
    blocks = (list(_error(error, said, style)) for error in errors)
    shown = style.fitting(blocks, room - len(closing))
    lines = [line for block in shown for line in block]
    if rules := Counter(error.worst.rule for error in errors[len(shown) :] for _ in error.paths):
        files = counted(rules.total(), "more failing file")
        by_rule = ", ".join(f"{count} {rule}" for rule, count in rules.items())
        cut = f"Left out: {files} ({by_rule}). `--verbose` shows everything."
        lines += [*style.prose(cut, role="quiet"), ""]
    return lines + closing


# Warnings


def _warnings(report: Report, style: Style) -> Iterator[list[str]]:
    notices = [*report.notices, *_changes(report, style)]
    # What is cut comes last, and which commit was checked is never cut.
    notices.sort(key=lambda notice: (notice.kind != "commit", wording.level(notice) == "note"))
    for notice in notices:
        yield notice_lines(notice, style)
    if style.is_verbose:
        for file in report.files:
            if file.outcome not in ("failed", "passed"):
                yield [style.paint(f"skipped: {file.path} ({file.reason})", "quiet")]
    else:
        # These can be thousands of images, so even a complete report names only a few.
        for sentence in totals.about_not_read(report, _FEW):
            yield style.prose(sentence, hang=4, role="quiet")


def notice_lines(notice: Notice, style: Style = COMPLETE) -> list[str]:
    """A paragraph that opens with a coloured label, such as `warning[expiring]:`."""
    level = wording.level(notice)
    label = f"{level}[{notice.kind}]:"
    first, *rest = style.prose(f"{label} {wording.notice_text(notice)}", hang=4)
    return [style.paint(label, level) + first.removeprefix(label), *rest]


def _changes(report: Report, style: Style) -> Iterator[Notice]:
    """The names that files gained and lost. Files with the same changes share a notice."""
    paths_by_changes: dict[Changes, list[str]] = {}
    for file in report.files:
        if file.changes and (file.changes.added or file.changes.removed):
            paths_by_changes.setdefault(file.changes, []).append(file.path)

    for changes, paths in paths_by_changes.items():
        parts = []
        if changes.added:
            parts.append(f"gains {listed(changes.added, style.most(_SEVERAL))}")
        if changes.removed:
            parts.append(f"loses {listed(changes.removed, style.most(_SEVERAL))}")
        yield Notice("changes", "; ".join(parts), listed(paths, style.most(1)))


# Errors and fixes


def _error(error: Error, said: set[str], style: Style) -> Iterator[str]:
    """The lines of one error. `said` gathers the hints and commands, so that each is given once."""
    first, *others = error.paths
    label = style.paint(f"error[{error.worst.rule}]:", "error")
    if others and not style.is_complete:
        first += f", and {len(others)} more like it"
    yield f"{label} {style.paint(first)}"

    findings = [_finding(finding, error, style) for finding in error.unusual]
    if style.is_complete:
        yield from (style.paint(f"  and {path}") for path in others)
        findings += [_finding(finding, error, style) for finding in error.scripted]
        findings += [
            _finding(each._replace(detail="ordinary: a preset has it"), error, style)
            for each in error.ordinary
        ]
    else:
        findings = [*shortened(findings, _SEVERAL, _THE_REST), *_tallies(error)]
    for finding in findings:
        yield from style.prose(finding, indent=4, hang=4)

    for hint in error.hints:
        if hint not in said:
            yield from style.prose(f"hint: {hint}", indent=4, hang=2, role="quiet")
    for description, commands in error.steps.items():
        if not commands or not said.issuperset(commands):
            yield from style.prose(description, indent=4)
            yield from _commands(commands, style)
    said.update(error.hints, *error.steps.values())
    yield ""


def _finding(finding: Finding, error: Error, style: Style) -> str:
    """A name with its remarks in brackets, or the remarks alone for a finding that has no name."""
    remarks: list[str] = []
    if finding.rule != error.worst.rule:
        remarks.append(finding.rule)  # the heading gives only the worst
    if finding.rule == "unresolved" or not (finding.name or finding.detail):
        remarks.append(wording.heading(finding))
    elif finding.detail:
        remarks.append(finding.detail)
    if finding.member and (style.is_verbose or not finding.name):
        remarks.append(f"member {finding.member}")
    if finding.offset is not None and style.is_verbose:
        remarks.append(f"byte {finding.offset}")

    if finding.name and remarks:
        return f"{finding.name} ({'; '.join(remarks)})"
    return finding.name or "; ".join(remarks)


def _tallies(error: Error) -> Iterator[str]:
    """Count the names that only a complete report lists."""
    if error.scripted:
        yield f"{counted(len(error.scripted), 'name')} from TorchScript (`__torch__`)"
    if error.ordinary:
        names = sorted(finding.name or "" for finding in error.ordinary)
        sizes = Counter(name.partition(".")[0] for name in names)
        packages = listed([package for package, _ in sizes.most_common()], _FEW)
        yield f"{counted(len(names), 'ordinary name')} from {packages}, which a preset would allow"


def _shared_fix(fix: Fix, style: Style) -> Iterator[str]:
    if len(fix.commands) == 1 and fix.preview:
        yield f"{fix.description} ".ljust(_COMMAND_COLUMN) + style.paint(fix.commands[0], "command")
    else:
        yield from style.prose(fix.description)
        yield from _commands(fix.commands, style)

    if fix.paste and (style.is_complete or not fix.commands):
        if fix.commands:
            yield "It adds these lines, which you can also paste into the policy by hand:"
        yield ""
        # They have no indent of ours, so that they are right as pasted.
        yield from map(style.paint, fix.paste)
    else:
        for line in shortened(fix.preview, style.most(_SEVERAL + 1), _THE_REST):
            yield style.paint(f"    {line}")
    yield ""


def _commands(commands: Sequence[str], style: Style) -> Iterator[str]:
    for command in shortened(commands, style.most(_FEW), _THE_REST):
        yield style.paint(f"      {command}", "command")
