"""What `inspect` prints for a person: sections, with a blank line between each two."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from picklegate.core.weights_only.allowlist import VERSIONS
from picklegate.inspect import inventory
from picklegate.inspect.explainer import Explanation, PickleInfo, PlainCopy
from picklegate.report import text, wording
from picklegate.report.style import COMPLETE
from picklegate.results import FileResult, Report

Lines = list[str]

_WIDTH = 96
_MOST_LISTED = 8
_TORCH_LOAD = "torch.load(weights_only=True)"


def one_file(report: Report, explained: Mapping[str, Explanation]) -> Lines:
    file = report.files[0]
    explanation = explained[file.path]
    pickles = [line for each in explanation.pickles for line in _pickle(each)]
    verdicts = [
        _verdict(verdict.rule or "allowed", sighting.dotted, verdict.detail)
        for sighting, verdict in explanation.verdicts
    ]
    sections = [
        _heading(file, explanation),
        _titled("Pickles", pickles),
        _titled("Globals", verdicts),
        _torch_answer(explanation),
        _warnings(report),
    ]
    if file.findings:
        sections.append(text.findings_and_fixes(report, COMPLETE))
    return _joined(sections)


def many_files(report: Report, explained: Mapping[str, Explanation]) -> Lines:
    return _joined(
        [
            _titled("Globals", _inventory(inventory.rows(report, explained))),
            _titled("Other findings", _nameless_findings(report)),
            _titled("Skipped", _skipped(report)),
            _titled(f"{_TORCH_LOAD}, in {VERSIONS}", _torch_summary(explained)),
            _warnings(report),
            [wording.summary(report)],
        ]
    )


def _heading(file: FileResult, explanation: Explanation) -> Lines:
    if explanation.format:
        layout = explanation.format
    elif file.findings or file.outcome == "not_read":
        layout = "not read"
    else:
        layout = "none that holds pickles"
    status = file.status
    if file.reason:
        status += f" ({file.reason})"
    return [f"file:   {file.path}", f"layout: {layout}", f"status: {status}"]


def _pickle(pickle: PickleInfo) -> Lines:
    place = f"byte {pickle.offset}"
    if pickle.member:
        place = f"member {pickle.member}, {place}"
    protocol = "0 or 1" if pickle.protocol is None else pickle.protocol
    lines = [f"  {place}: {pickle.size:,} bytes, protocol {protocol}"]
    if pickle.decompiled is None:
        return lines
    if pickle.decompiled.source is None:
        return [*lines, f"    fickling cannot decompile this pickle: {pickle.decompiled.failure}"]
    return lines + [f"    | {line}" for line in pickle.decompiled.source.split("\n")]


def _verdict(verdict: str, name: str, why: str) -> str:
    return f"  {verdict:12} {name}  ({why or 'no entry or preset allows it'})"


def _torch_answer(explanation: Explanation) -> Lines:
    answer = explanation.weights_only
    if answer is None:
        return []
    reason = _paragraph(answer.reason)
    reason.append(f"  This holds for {VERSIONS}.")
    objections = []
    if answer.objections:
        objections = ["  What torch objects to:", *_listed(answer.objections)]
    if answer.snippet:
        conversion = _conversion("Or convert it", explanation.plain_copy)
        parts = [reason, objections, answer.snippet.splitlines(), conversion]
    else:
        parts = [reason, _conversion("Convert it", explanation.plain_copy), objections]
    return [f"{_TORCH_LOAD}: {answer.verdict}", *_joined(parts)]


def _conversion(lead: str, copy: PlainCopy | None) -> Lines:
    if copy is None:
        return []
    return [*_paragraph(f"{lead}: {copy.why}."), f"      {copy.command}"]


def _inventory(rows: Sequence[inventory.Row]) -> Lines:
    groups = []
    for files, alike in groupby(rows, key=lambda row: row.files):
        verdicts = [_verdict(row.verdict, row.name, row.why) for row in alike]
        groups.append(verdicts + _listed([f"in {path}" for path in files]))
    return _joined(groups)


def _nameless_findings(report: Report) -> Lines:
    """The findings that the list of globals does not show."""
    return [
        f"  {file.path}: {finding.rule}: {finding.detail}"
        for file in report.files
        for finding in file.findings
        if not finding.name
    ]


def _skipped(report: Report) -> Lines:
    """Every one of these is named, however many, since a checkpoint may be among them."""
    paths_by_reason = defaultdict(list)
    for file in report.files:
        if file.status == "skipped":
            paths_by_reason[file.reason].append(file.path)
    lines = []
    for reason, paths in paths_by_reason.items():
        lines.append(f"  {reason}")
        lines += [f"      {path}" for path in paths]
    return lines


def _torch_summary(explained: Mapping[str, Explanation]) -> Lines:
    summary = inventory.torch_summary(explained)
    parts = [_titled("  These load as they are:", _listed(summary.loads))]
    if summary.snippet:
        lead = "  These load after the snippet. Running it imports the names, so read it first:"
        parts.append([lead, *_listed(summary.needs_allowlist)])
        parts.append(summary.snippet.splitlines())
    paths_by_reason = defaultdict(list)
    for path, reason in summary.blocked.items():
        paths_by_reason[reason].append(path)
    for reason, paths in paths_by_reason.items():
        parts.append(_paragraph(reason) + _listed(paths))
    commands = [f"      {command}" for command in summary.commands.values()]
    parts.append(_titled("  These are better converted, and then need no allowlist:", commands))
    return _joined(parts)


def _warnings(report: Report) -> Lines:
    lines = []
    for notice in report.notices:
        lines += COMPLETE.labelled(wording.level(notice), notice.kind, wording.notice_text(notice))
    return lines


def _paragraph(prose: str) -> Lines:
    return textwrap.wrap(
        prose,
        _WIDTH,
        initial_indent="  ",
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _listed(items: Sequence[str]) -> Lines:
    lines = [f"      {item}" for item in items[:_MOST_LISTED]]
    if len(items) > _MOST_LISTED:
        lines.append(f"      and {len(items) - _MOST_LISTED:,} more, which `--format json` lists")
    return lines


def _titled(title: str, lines: Lines) -> Lines:
    """A section, or nothing if it would be empty."""
    if not lines:
        return []
    return [title, *lines]


def _joined(sections: Iterable[Lines]) -> Lines:
    lines: Lines = []
    for section in sections:
        if lines and section:
            lines.append("")
        lines += section
    return lines
