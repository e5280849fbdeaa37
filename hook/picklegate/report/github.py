"""What the Action shows: annotations in its log, and a step summary in Markdown.

The summary is for the person who reviews a change. It leads with the verdict and with what the
change newly permits, since those are what a reviewer decides on. The findings and fixes follow.
"""

from collections.abc import Iterable, Iterator, Sequence

from picklegate.core.names import GETATTR, canonical
from picklegate.core.policy import catalog
from picklegate.escape import (
    markdown_block,
    markdown_cell,
    markdown_code,
    markdown_prose,
    workflow_data,
    workflow_property,
)
from picklegate.prose import counted, shortened
from picklegate.report import text, totals, wording
from picklegate.report.fixes import Error, Fixes, fold
from picklegate.results import Report

_LONGEST_MESSAGE = 3000  # The runner cuts a message at 4,096 characters.
_NEWLINE = "%0A"

# GitHub drops a summary of over 1 MiB whole, so no list or table may take more than this.
_SECTION_BYTES = 120_000
_CUT_SHORT = "The rest is in the step's log."
_MOST_PATHS = 50  # in one cell
_MOST_NAMES = 20  # in one cell


def log(report: Report, fixes: Fixes) -> str:
    """The annotations, and then the text report, since GitHub shows only ten of them."""
    lines = []
    for failure in fixes.failures.values():
        rules = ", ".join(dict.fromkeys(finding.rule for finding in failure.findings))
        messages = map(wording.message, failure.findings)
        lines.append(annotation("error", messages, title=rules, path=failure.path))
    for each in report.notices:
        level = "notice" if wording.level(each) == "note" else "warning"
        lines.append(
            annotation(level, [each.message], title=each.kind, path=each.path, line=each.line)
        )
    return "".join(f"{line}\n" for line in lines) + text.render(report, fixes)


def annotation(
    level: str,
    messages: Iterable[str],
    *,
    title: str,
    path: str | None = None,
    line: int | None = None,
) -> str:
    """Make a workflow command, such as `::error file=m.pt,line=1,title=T::MESSAGE`."""
    properties = []
    if path:
        properties += [f"file={workflow_property(path)}", f"line={line or 1}"]
    properties.append("title=" + workflow_property(f"picklegate: {title}"))
    body = _NEWLINE.join(map(workflow_data, messages))
    return f"::{level} {','.join(properties)}::{body[:_LONGEST_MESSAGE]}"


def step_summary(report: Report, fixes: Fixes) -> str:
    widenings = [notice for notice in report.notices if notice.kind == "policy-widened"]
    permissions = _bullets(map(wording.notice_text, widenings))
    if any(notice.preset for notice in widenings) and wording.ABOUT_PRESETS not in fixes.notes:
        permissions.append(markdown_prose(wording.ABOUT_PRESETS))
    warnings = [
        wording.notice_text(notice) for notice in report.notices if notice.kind != "policy-widened"
    ]
    errors = fold(fixes.failures.values())
    sections = {
        "What this change newly permits": permissions,
        "What fails": _findings(errors),
        "How to fix it": [*_within_share(_steps(errors)), *_shared_fixes(fixes)],
        "Warnings": _bullets([*warnings, *totals.about_not_read(report, _MOST_PATHS)]),
        "Changed globals, besides the default ones and any that fail": _changed_globals(report),
    }

    verdict = "passed"
    if report.failed:
        verdict = f"{counted(len(report.failed), 'file')} failed"
    elif not_read := totals.counts(report)["not_read"]:
        verdict = f"passed, with {counted(not_read, 'file')} not read"
    if widenings:
        verdict += ", and this change widens the policy"
    summary = totals.summary_line(report).removeprefix("picklegate: ")
    blocks = [f"## picklegate: {verdict}", markdown_prose(summary)]
    for heading, section in sections.items():
        if section:
            blocks += [f"### {heading}", *section]
    return "\n\n".join(blocks) + "\n"


def error_summary(messages: Sequence[str]) -> str:
    """The summary of a run that ended in an error."""
    blocks = ["## picklegate: error", *map(markdown_prose, messages)]
    return "\n\n".join(blocks) + "\n"


def _bullets(sentences: Iterable[str]) -> list[str]:
    lines = _within_share(f"- {markdown_prose(sentence)}" for sentence in sentences)
    return ["\n".join(lines)] if lines else []


def _findings(errors: Sequence[Error]) -> list[str]:
    rows = []
    for error in errors:
        names_by_reason: dict[tuple[str, str], list[str]] = {}
        for finding in (*error.unusual, *error.scripted, *error.ordinary):
            why = finding.detail or wording.heading(finding)
            names = names_by_reason.setdefault((finding.rule, why), [])
            if finding.name:
                names.append(finding.name)

        paths = _stacked(error.paths, _MOST_PATHS)
        for (rule, why), names in names_by_reason.items():
            rows.append([paths, rule, _stacked(names, _MOST_NAMES), markdown_prose(why)])
            paths = ""  # They stand in the error's first row only.
    return _table(["File", "Rule", "Globals", "Why"], rows)


def _steps(errors: Sequence[Error]) -> Iterator[str]:
    """Give each hint and step once, under all the files that it is about."""
    paths_by_step: dict[tuple[str, ...], list[str]] = {}
    for error in errors:
        for hint in error.hints:
            paths_by_step.setdefault((hint,), []).extend(error.paths)
        for description, commands in error.steps.items():
            paths_by_step.setdefault((description, *commands), []).extend(error.paths)

    previous_paths = None
    for (sentence, *commands), paths in paths_by_step.items():
        if paths != previous_paths:
            others = f" and {len(paths) - 1} more like it" if paths[1:] else ""
            yield f"For {markdown_code(paths[0])}{others}:"
        previous_paths = paths
        yield markdown_prose(sentence)
        if commands:
            yield markdown_block("sh", commands)


def _shared_fixes(fixes: Fixes) -> Iterator[str]:
    comment = f"# {_CUT_SHORT}"
    # What is to be pasted can be long, so it comes last.
    for fix in sorted(fixes.shared, key=lambda fix: bool(fix.paste)):
        yield markdown_prose(fix.description)
        if fix.commands:
            yield markdown_block("sh", _within_share(fix.commands, comment))
        if fix.commands and fix.paste:
            yield "Or paste this into the policy:"
        if fix.paste:
            yield markdown_block("yaml", _within_share(fix.paste, comment))
        elif fix.preview:
            yield markdown_block("text", _within_share(fix.preview, comment))
    yield from map(markdown_prose, fixes.notes)


def _changed_globals(report: Report) -> list[str]:
    rows = []
    for file in report.files:
        if file.changes is None:
            continue
        already_shown = {finding.name for finding in file.findings}
        gained = [name for name in _telling(file.changes.added) if name not in already_shown]
        lost = _telling(file.changes.removed)
        if gained or lost:
            path = markdown_code(file.path)
            rows.append([path, _stacked(gained, _MOST_NAMES), _stacked(lost, _MOST_NAMES)])
    return _table(["File", "Gained", "Lost"], rows)


def _telling(names: Iterable[str]) -> list[str]:
    """Leave out the likes of `numpy.dtype`, which come and go with a file's data."""
    telling = []
    for name in names:
        spelling = canonical(name, python2=True)
        if spelling != GETATTR and not catalog.presets_with(spelling, catalog.DEFAULTS):
            telling.append(name)
    return telling


def _stacked(items: Sequence[str], most: int) -> str:
    """Put paths or names in one cell, each on a line of its own."""
    return "<br>".join(shortened([markdown_code(item) for item in items], most))


def _table(headings: list[str], rows: list[list[str]]) -> list[str]:
    """Lay out rows of Markdown as a table, without the columns that are empty throughout."""
    if not rows:
        return []
    columns = [column for column in range(len(headings)) if any(row[column] for row in rows)]
    rule = ["---"] * len(headings)
    lines = []
    for row in (headings, rule, *rows):
        cells = [markdown_cell(row[column]) for column in columns]
        lines.append(f"| {' | '.join(cells)} |")
    return ["\n".join(_within_share(lines))]


def _within_share(parts: Iterable[str], ending: str = f"\n{_CUT_SHORT}") -> list[str]:
    """Keep as many parts as fit into one section's share of the summary."""
    kept: list[str] = []
    size = 0
    for part in parts:
        # This counts what is not ASCII at its longest, which is escaped.
        size += len(ascii(part))
        if size > _SECTION_BYTES:
            return [*kept, ending]
        kept.append(part)
    return kept
