"""The Action's step summary, for the person who reviews a change.

It leads with the verdict and with what the change newly permits, since those are what a reviewer
decides on. The findings, the fixes and the rest follow.
"""

from collections.abc import Iterable, Iterator, Sequence

from picklegate.core.names import GETATTR, canonical
from picklegate.core.policy import catalog
from picklegate.escape import markdown_block, markdown_cell, markdown_code, markdown_prose
from picklegate.report import failures, rules, text, wording
from picklegate.results import FileResult, Notice, Report

# GitHub drops a summary of over 1 MiB whole, so no list or table may take more than this.
_SECTION_BYTES = 120_000
_CUT_SHORT = "The rest is in the step's log."
_MOST_PATHS = 50  # in one cell
_MOST_NAMES = 20  # in one cell


def render(report: Report) -> str:
    widenings = [notice for notice in report.notices if notice.kind == "policy-widened"]
    others = [notice for notice in report.notices if notice.kind != "policy-widened"]
    fixes = [*_within_share(_next_steps(report)), *_ways_out(report)]
    permissions = _permissions(widenings)
    # What a preset trusts is said once, even if one preset is added and another is offered.
    notes = [note for note in map(markdown_prose, wording.notes(report)) if note not in permissions]
    not_repeated = "the default ones"
    if report.failed:
        not_repeated += " and those that fail"
    blocks = [
        f"## picklegate: {_verdict(report, widens_policy=bool(widenings))}",
        markdown_prose(wording.summary(report).removeprefix("picklegate: ")),
        *_section("What this change newly permits", permissions),
        *_section("What fails", _findings(report)),
        *_section("How to fix it", [*fixes, *notes]),
        *_section("Warnings", _bullets(others)),
        *_section(f"Changed globals, besides {not_repeated}", _changed_globals(report)),
    ]
    return "\n\n".join(blocks) + "\n"


def render_error(messages: Sequence[str]) -> str:
    """Render the summary of a run that ended in an error."""
    blocks = ["## picklegate: error", *map(markdown_prose, messages)]
    return "\n\n".join(blocks) + "\n"


def _verdict(report: Report, *, widens_policy: bool) -> str:
    verdict = "passed"
    if report.failed:
        verdict = f"{wording.counted(len(report.failed), 'file')} failed"
    if widens_policy:
        verdict += ", and this change widens the policy"
    return verdict


def _section(heading: str, blocks: list[str]) -> list[str]:
    if not blocks:
        return []
    return [f"### {heading}", *blocks]


def _permissions(widenings: list[Notice]) -> list[str]:
    blocks = _bullets(widenings)
    if any(notice.preset for notice in widenings):
        blocks.append(markdown_prose(wording.ABOUT_PRESETS))
    return blocks


def _bullets(notices: list[Notice]) -> list[str]:
    if not notices:
        return []
    lines = (f"- {markdown_prose(wording.notice_text(notice))}" for notice in notices)
    return ["\n".join(_within_share(lines))]


def _findings(report: Report) -> list[str]:
    """Tabulate the findings, once for each group of files that fail alike."""
    rows = []
    for group in failures.fold(report.failed):
        paths = _stacked([file.path for file in group], _MOST_PATHS)
        for (rule, why), names in _names_by_reason(group[0]).items():
            rows.append([paths, rule, _stacked(names, _MOST_NAMES), markdown_prose(why)])
            paths = ""  # They stand in the group's first row only.
    return _table(["File", "Rule", "Globals", "Why"], rows)


def _names_by_reason(file: FileResult) -> dict[tuple[str, str], list[str]]:
    """Gather a file's refused globals under their rule and the reason for it."""
    found: dict[tuple[str, str], list[str]] = {}
    for finding in file.findings:
        why = finding.detail or rules.heading(finding)
        names = found.setdefault((finding.rule, why), [])
        if finding.name:
            names.append(finding.name)
    return found


def _next_steps(report: Report) -> Iterator[str]:
    """Say what to do about each group of files, where `picklegate fix` is not enough."""
    groups = failures.fold(report.failed)
    paths_by_hint: dict[str, list[str]] = {}
    for group in groups:
        for hint in group[0].advice:
            paths_by_hint.setdefault(hint, []).extend(file.path for file in group)

    # A hint is given once, under all the files that it is about.
    blocks_by_paths: dict[tuple[str, ...], list[str]] = {}
    for hint, paths in paths_by_hint.items():
        blocks_by_paths.setdefault(tuple(paths), []).append(markdown_prose(hint))
    for group in groups:
        for description, commands in failures.steps(group).items():
            blocks = blocks_by_paths.setdefault(tuple(file.path for file in group), [])
            blocks.append(markdown_prose(description))
            if commands:
                blocks.append(markdown_block("sh", commands))

    for about, blocks in blocks_by_paths.items():
        yield _about(about)
        yield from blocks


def _about(paths: Sequence[str]) -> str:
    first = markdown_code(paths[0])
    if len(paths) == 1:
        return f"For {first}:"
    return f"For {first} and {len(paths) - 1} more like it:"


def _ways_out(report: Report) -> Iterator[str]:
    """Give the commands that deal with many files at once."""
    if report.swaps:
        yield "To replace the pickles:"
        yield markdown_block("sh", [report.swaps.command])
    if report.remedy:
        yield "If you expected these names:"
        yield markdown_block("sh", [report.remedy.command])
        yield f"Or paste this into {markdown_code(report.remedy.policy_path)}:"
        lines = _within_share(text.paste_lines(report.remedy), ending=f"# {_CUT_SHORT}")
        yield markdown_block("yaml", lines)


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
    return [name for name in names if not _is_default(name)]


def _is_default(name: str) -> bool:
    spelling = canonical(name, python2=True)
    return spelling == GETATTR or bool(catalog.presets_with(spelling, catalog.DEFAULTS))


def _stacked(items: Sequence[str], most: int) -> str:
    """Put paths or names in one cell, each on a line of its own."""
    lines = [markdown_code(item) for item in items[:most]]
    if len(items) > most:
        lines.append(f"and {len(items) - most} more")
    return "<br>".join(lines)


def _table(headings: list[str], rows: list[list[str]]) -> list[str]:
    """Lay out rows of Markdown as a table, without the columns that are empty throughout."""
    if not rows:
        return []
    columns = [column for column in range(len(headings)) if any(row[column] for row in rows)]
    rule = ["---"] * len(headings)
    lines = (_row([row[column] for column in columns]) for row in (headings, rule, *rows))
    return ["\n".join(_within_share(lines))]


def _row(cells: list[str]) -> str:
    return "| " + " | ".join(map(markdown_cell, cells)) + " |"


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
