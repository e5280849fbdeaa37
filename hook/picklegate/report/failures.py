"""The failing files as text, each group with its own hints and next steps."""

from collections.abc import Iterator, Sequence

from picklegate.core.records import Finding
from picklegate.remedies import Fix
from picklegate.report import wording
from picklegate.report.style import Style
from picklegate.results import FileResult

_MOST_FINDINGS = 5
_BRIEF_GROUPS = 5  # lines kept free, so that one long group does not hide the others

Group = list[FileResult]


def fold(files: Sequence[FileResult]) -> list[Group]:
    """Group the files that fail in the same way, as the checkpoints of one run do."""
    groups: dict[object, Group] = {}
    for file in files:
        key = tuple((each.rule, each.name, each.detail) for each in file.findings)
        groups.setdefault((key, file.advice), []).append(file)
    return sorted(groups.values(), key=lambda group: _rank(group[0]), reverse=True)


def _rank(file: FileResult) -> tuple[float, bool]:
    """Worst first, and then those with names that a person has to look at."""
    return wording.severity(_worst(file)), bool(_unusual(file))


def _worst(file: FileResult) -> Finding:
    return max(file.findings, key=wording.severity)


def _unusual(file: FileResult) -> list[Finding]:
    listed = (each for each in file.findings if not _is_ordinary(file, each))
    return sorted(listed, key=wording.severity, reverse=True)


def _is_ordinary(file: FileResult, finding: Finding) -> bool:
    return any(fix.kind == "preset" for fix in file.fixes.get(finding, ()))


def lines(files: Sequence[FileResult], style: Style, room: int) -> Iterator[str]:
    groups = fold(files)
    if style.is_complete:
        yield from (line for group in groups for line in (*_in_full(group, style), ""))
        return
    room -= 2  # to say what was cut
    done = 0
    for group in groups:
        block = [*_in_short(group, style, _MOST_FINDINGS), ""]
        if len(block) > room - min(len(groups) - done - 1, _BRIEF_GROUPS):
            if done:
                break
            block = [*_in_short(group, style, 1), ""]  # the worst is always explained
        yield from block
        room, done = room - len(block), done + 1
    brief = groups[done : done + max(room, 0)]
    yield from (_heading(group, style, with_name=True) for group in brief)
    if done < len(groups):
        hidden = sum(map(len, groups[done + len(brief) :]))
        parts = [f"{wording.counted(hidden, 'more failing file')}"] * bool(hidden)
        parts += [f"the details of {wording.counted(len(brief), 'error')}"] * bool(brief)
        yield style.paint(
            f"Left out: {', and '.join(parts)}. `--verbose` shows everything.", "quiet"
        )
        yield ""


def _heading(group: Group, style: Style, with_name: bool = False) -> str:
    worst = _worst(group[0])
    text = group[0].path + (f", and {len(group) - 1} more like it" if group[1:] else "")
    if with_name and (name := next((each.name for each in _unusual(group[0])), None)):
        text += f"  ({name})"
    return style.paint(f"error[{worst.rule}]:", "error") + " " + style.paint(text)


def _in_short(group: Group, style: Style, most: int) -> Iterator[str]:
    file = group[0]
    unusual = _unusual(file)
    yield _heading(group, style)
    shown = unusual[:most] if len(unusual) > most + 1 else unusual
    for finding in shown:
        yield from _finding(finding, _worst(file), style)
    if left := len(unusual) - len(shown):
        yield f"    and {left} more, which `--verbose` lists"
    if ordinary := [each.name or "" for each in file.findings if _is_ordinary(file, each)]:
        yield from style.prose(wording.ordinary_names(ordinary), indent=4, role="quiet")
    yield from _next_steps(group[:1], style)


def _in_full(group: Group, style: Style) -> Iterator[str]:
    yield _heading(group[:1], style)
    yield from (style.paint(f"  and {file.path}") for file in group[1:])
    for finding in sorted(group[0].findings, key=wording.severity, reverse=True):
        yield from _finding(finding, _worst(group[0]), style)
    yield from _next_steps(group, style)


def _finding(finding: Finding, worst: Finding, style: Style) -> list[str]:
    rule = finding.rule if finding.rule != worst.rule else ""
    has_place = style.is_complete or not finding.name
    notes = [rule, finding.detail, wording.place(finding) if has_place else ""]
    if finding.rule == "unresolved":
        notes[1] = wording.WORDING[finding.rule].heading
    text = "; ".join(filter(None, notes))
    if finding.name:
        text = f"{finding.name} ({text})" if text else finding.name
    return style.prose(text, indent=4, hang=4)


def _next_steps(group: Group, style: Style) -> Iterator[str]:
    for hint in group[0].advice:
        yield from style.prose(f"hint: {hint}", indent=4, hang=2, role="quiet")
    for description, commands in steps(group).items():
        yield from style.prose(description, indent=4)
        yield from (style.paint(f"      {command}", "command") for command in commands)


def steps(files: Sequence[FileResult]) -> dict[str, list[str]]:
    """The fixes that `picklegate fix` does not apply, each said once, with their commands."""
    found: dict[str, dict[str, None]] = {}
    fixes: Iterator[Fix] = (fix for file in files for each in file.fixes.values() for fix in each)
    for fix in fixes:
        if not fix.is_automatic:
            commands = found.setdefault(fix.description, {})
            commands |= {fix.command: None} if fix.command else {}
    return {description: list(commands) for description, commands in found.items()}
