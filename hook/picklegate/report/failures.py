"""The failing files as text: like files folded into one error, and the worst error first.

An error has a heading, its findings, its hints and its steps:

    error[dangerous]: runs/1/agent.pkl, and 2 more like it
        os.system (it runs programs or reaches the operating system)
        4 ordinary names from sklearn, which a preset would allow
        hint: A scikit-learn model needs no pickle: use skops (`skops.io.dump`) or ONNX.
        Do not load it unless you trust its source. Change the code that saves it to store plain
        data instead, or take it out of git.
          git rm --cached -f runs/1/agent.pkl

A name is ordinary if a preset has it. A step is a fix that `picklegate fix` does not apply.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from picklegate.core.records import Finding
from picklegate.remedies import Fix
from picklegate.report import rules, wording
from picklegate.report.style import Style
from picklegate.results import FileResult

# These limit a report that is cut to a screen.
_MOST_FINDINGS = 5
_MOST_COMMANDS = 3
_MOST_PACKAGES = 3
_LINES_KEPT_FOR_HEADINGS = 5  # so that one long error does not hide that there are others
_LINES_KEPT_FOR_THE_CUT = 2  # to say what was left out

_TORCHSCRIPT_PREFIX = "__torch__."

Group = list[FileResult]


def lines(files: Sequence[FileResult], style: Style, room: int) -> Iterator[str]:
    """All the errors. Unless the style is complete, as many as fit in `room` lines."""
    if style.is_complete:
        return _in_full(fold(files), style)
    return _cut_to_fit(_fold_by(_same_fix, files), style, room)


def fold(files: Sequence[FileResult]) -> list[Group]:
    """Group the files that have the very same findings, as the checkpoints of one run do."""
    return _fold_by(_same_findings, files)


def steps(files: Sequence[FileResult]) -> dict[str, list[str]]:
    """The description of each step for some files, with its commands for all of them."""
    commands: dict[str, dict[str, None]] = {}
    for file in files:
        for fix in _steps_of(file):
            known = commands.setdefault(fix.description, {})
            if command := fix.shared_command or fix.command:
                known[command] = None
    return {description: list(each) for description, each in commands.items()}


def _steps_of(file: FileResult) -> Iterator[Fix]:
    for finding, fixes in file.fixes.items():
        # Where the policy asks for a conversion and `fix --convert` makes it, that is the way.
        asks_for_conversion = finding.rule in ("pickle-forbidden", "weights-only")
        if asks_for_conversion and any(fix.is_automatic for fix in fixes):
            continue
        yield from (fix for fix in fixes if not fix.is_automatic)


def _fold_by(key: Callable[[FileResult], Hashable], files: Sequence[FileResult]) -> list[Group]:
    groups: dict[Hashable, Group] = {}
    for file in files:
        groups.setdefault(key(file), []).append(file)
    return sorted(groups.values(), key=lambda group: _rank(group[0]), reverse=True)


def _same_findings(file: FileResult) -> Hashable:
    return _without_places(file.findings), file.advice


def _same_fix(file: FileResult) -> Hashable:
    """Files may differ in their ordinary names, if the same presets have those."""
    presets = {
        fix.command for fixes in file.fixes.values() for fix in fixes if fix.kind == "preset"
    }
    return _without_places(_unusual(file)), frozenset(presets), file.advice


def _without_places(findings: Iterable[Finding]) -> Hashable:
    return tuple((finding.rule, finding.name, finding.detail) for finding in findings)


def _rank(file: FileResult) -> tuple[float, bool]:
    """The gravest come first, and of those the ones with names that a person has to look at."""
    return wording.severity(_worst(file)), bool(_unusual(file))


def _worst(file: FileResult) -> Finding:
    return max(file.findings, key=wording.severity)


def _worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=wording.severity, reverse=True)


def _unusual(file: FileResult) -> list[Finding]:
    """The findings that are listed one by one even in a short report."""
    return _worst_first(
        finding
        for finding in file.findings
        if finding not in file.ordinary and not _is_torchscript_class(finding)
    )


def _is_torchscript_class(finding: Finding) -> bool:
    is_plain = finding.rule == "not-allowed" and not finding.detail
    return is_plain and (finding.name or "").startswith(_TORCHSCRIPT_PREFIX)


def _in_full(groups: Sequence[Group], style: Style) -> Iterator[str]:
    hints_given: set[str] = set()
    for group in groups:
        first, *others = group
        yield _heading([first], style)
        for file in others:
            yield style.paint(f"  and {file.path}")
        worst = _worst(first)
        for finding in _worst_first(first.findings):
            yield from _finding(finding, worst, style, is_ordinary=finding in first.ordinary)
        yield from _hints(first, hints_given, style)
        yield from _steps(group, style)
        yield ""
        hints_given.update(first.advice)


def _cut_to_fit(groups: Sequence[Group], style: Style, room: int) -> Iterator[str]:
    """Explain errors while they fit, then give headings alone, then count what is left."""
    room -= _LINES_KEPT_FOR_THE_CUT
    hints_given: set[str] = set()
    explained = 0
    for group in groups:
        block = _in_short(group, hints_given, style, most_findings=_MOST_FINDINGS)
        later_groups = len(groups) - explained - 1
        fits = len(block) <= room - min(later_groups, _LINES_KEPT_FOR_HEADINGS)
        if not fits and explained:
            break
        if not fits:  # the worst error is explained all the same
            block = _in_short(group, hints_given, style, most_findings=1)
        yield from block
        hints_given.update(group[0].advice)
        room -= len(block)
        explained += 1

    rest = groups[explained:]
    if rest:
        yield from _headings_alone(rest, style, max(room, 0))


def _headings_alone(groups: Sequence[Group], style: Style, room: int) -> Iterator[str]:
    named = groups[:room]
    for group in named:
        names = [finding.name for finding in _unusual(group[0]) if finding.name]
        heading = _heading(group, style)
        if names:
            heading += style.paint(f"  ({names[0]})")
        yield heading

    left_out = []
    unnamed_files = sum(len(group) for group in groups[room:])
    if unnamed_files:
        left_out.append(wording.counted(unnamed_files, "more failing file"))
    if named:
        left_out.append(f"the details of {wording.counted(len(named), 'error')}")
    cut = f"Left out: {', and '.join(left_out)}. `--verbose` shows everything."
    yield style.paint(cut, "quiet")
    yield ""


def _in_short(
    group: Group, hints_given: set[str], style: Style, *, most_findings: int
) -> list[str]:
    first = group[0]
    block = [_heading(group, style)]

    unusual = _unusual(first)
    shown = unusual
    if len(unusual) > most_findings + 1:
        shown = unusual[:most_findings]
    for finding in shown:
        block += _finding(finding, _worst(first), style)
    if len(shown) < len(unusual):
        block.append(f"    and {len(unusual) - len(shown)} more, which `--verbose` lists")

    for tally in _tallies(group):
        block += style.prose(tally, indent=4, role="quiet")
    return [*block, *_hints(first, hints_given, style), *_steps(group, style), ""]


def _tallies(group: Group) -> Iterator[str]:
    """Count the names that a short report does not list."""
    scripted: dict[str | None, None] = {}
    ordinary: dict[str, None] = {}
    for file in group:
        for finding in file.findings:
            if finding in file.ordinary:
                ordinary[finding.name or ""] = None
            elif _is_torchscript_class(finding):
                scripted[finding.name] = None

    if scripted:
        yield f"{wording.counted(len(scripted), 'name')} from TorchScript (`__torch__`)"
    if ordinary:
        sizes = Counter(name.partition(".")[0] for name in ordinary)
        packages = wording.listed([package for package, _ in sizes.most_common()], _MOST_PACKAGES)
        names = wording.counted(len(ordinary), "ordinary name")
        yield f"{names} from {packages}, which a preset would allow"


def _heading(group: Group, style: Style) -> str:
    first, *others = group
    paths = first.path
    if others:
        paths += f", and {len(others)} more like it"
    label = style.paint(f"error[{_worst(first).rule}]:", "error")
    return f"{label} {style.paint(paths)}"


def _finding(
    finding: Finding, worst: Finding, style: Style, *, is_ordinary: bool = False
) -> list[str]:
    """A name with remarks in brackets, or the remarks alone for a finding that has no name."""
    remarks: list[str] = []
    if finding.rule != worst.rule:
        remarks.append(finding.rule)  # the heading gives only the worst
    if is_ordinary:
        remarks.append("ordinary: a preset has it")
    if finding.rule == "unresolved" or not (finding.name or finding.detail):
        remarks.append(rules.heading(finding))
    elif finding.detail:
        remarks.append(finding.detail)
    if place := _place(finding, style):
        remarks.append(place)

    text = "; ".join(remarks)
    if finding.name and remarks:
        text = f"{finding.name} ({text})"
    elif finding.name:
        text = finding.name
    return style.prose(text, indent=4, hang=4)


def _place(finding: Finding, style: Style) -> str:
    if style.is_verbose:
        return wording.place(finding)
    if finding.name:
        return ""
    return wording.place(finding._replace(offset=None))


def _hints(file: FileResult, hints_given: set[str], style: Style) -> Iterator[str]:
    for hint in file.advice:
        if hint not in hints_given:
            yield from style.prose(f"hint: {hint}", indent=4, hang=2, role="quiet")


def _steps(group: Group, style: Style) -> Iterator[str]:
    for description, commands in steps(group).items():
        yield from style.prose(description, indent=4)
        shown = commands
        if not style.is_complete and len(commands) > _MOST_COMMANDS + 1:
            shown = commands[:_MOST_COMMANDS]
        for command in shown:
            yield style.paint(f"      {command}", "command")
        if len(shown) < len(commands):
            yield f"      and {len(commands) - len(shown)} more, which `--verbose` lists"
