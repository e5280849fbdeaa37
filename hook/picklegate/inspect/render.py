"""What `inspect` prints. One file is shown in detail, and several as an inventory of names.

The text is made of sections, with a blank line between each two. The JSON is the report of `check`
with more keys, and none removed.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from picklegate.core.weights_only.torch_rules import VERSIONS
from picklegate.inspect.allowlist import snippet
from picklegate.inspect.explain import Explanation, PickleInfo
from picklegate.prose import shortened
from picklegate.report import data, text, totals
from picklegate.report.fixes import Fixes
from picklegate.results import Report

Lines = list[str]
Record = dict[str, object]

_MOST_LISTED = 8
_TORCH_LOAD = "torch.load(weights_only=True)"
# The most alarming verdicts come first. Any other refusal ranks just after "dangerous".
_RANKS = {"dangerous": 0, "not-allowed": 2, "trusted": 3, "allowed": 4}
_OTHER_REFUSAL = 1
# A sighting's other uses are the judge's own business, and may change.
_PUBLIC_USES = {"called", "instantiated", "held", "irregular"}


# Many files, summed up


class _Row(NamedTuple):
    """A name, and the files in which it gets one verdict for one reason."""

    verdict: str
    name: str
    why: str
    files: list[str]


class _TorchSummary(NamedTuple):
    """The files by whether `weights_only=True` takes them. The fields are those of the JSON."""

    loads: list[str]
    needs_allowlist: list[str]
    snippet: str | None  # one for all the files that need an allowlist
    blocked: dict[str, str]  # by path, the reason
    commands: dict[str, str]  # by path, where converting is the better way


def _inventory(explanations: Sequence[Explanation]) -> list[_Row]:
    """A name can have several rows, since an entry may allow it on some paths only."""
    files_by_row: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for explanation in explanations:
        file = explanation.verdict
        for sighting, decision in explanation.decisions:
            if decision.rule and file.outcome == "trusted":
                key = ("trusted", sighting.dotted, f"otherwise {decision.rule}")
            else:
                key = (decision.rule or "allowed", sighting.dotted, decision.detail)
            files = files_by_row[key]
            if file.path not in files[-1:]:  # a name can be sighted twice in one file
                files.append(file.path)
    rows = [_Row(*key, files) for key, files in files_by_row.items()]
    # Rows with the same files stay together, so that the text can list those files once.
    return sorted(rows, key=lambda row: (_RANKS.get(row.verdict, _OTHER_REFUSAL), row.files, row))


def _torch_summary(explanations: Sequence[Explanation]) -> _TorchSummary:
    loads = []
    needs_allowlist = []
    allowlist: dict[str, str] = {}
    blocked = {}
    commands = {}
    for explanation in explanations:
        path = explanation.verdict.path
        loading = explanation.loading
        if loading is None:
            continue
        if loading.verdict == "loads":
            loads.append(path)
        elif loading.allowlist:
            needs_allowlist.append(path)
            allowlist.update(loading.allowlist)
        else:
            blocked[path] = loading.reason
        copy = explanation.plain_copy
        if copy and (copy.is_drop_in or path in blocked):
            commands[path] = copy.command

    shared_snippet = snippet(allowlist) if allowlist else None
    return _TorchSummary(loads, needs_allowlist, shared_snippet, blocked, commands)


# JSON


def as_json(
    report: Report, fixes: Fixes, explanations: Sequence[Explanation], *, with_inventory: bool
) -> Record:
    document = data.document(report, [_file_record(each, fixes) for each in explanations])
    if with_inventory:
        document["inventory"] = [
            {"global": row.name, "verdict": row.verdict, "why": row.why or None, "files": row.files}
            for row in _inventory(explanations)
        ]
        document["weights_only"] = _torch_summary(explanations)._asdict()
    return document


def _file_record(explanation: Explanation, fixes: Fixes) -> Record:
    record = data.file_record(explanation.verdict, fixes)
    record["pickles"] = [
        {
            "member": pickle.member,
            "offset": pickle.offset,
            "size": pickle.size,
            "protocol": pickle.protocol,
            "decompiled": pickle.decompiled.source if pickle.decompiled else None,
            "decompile_error": pickle.decompiled.failure if pickle.decompiled else None,
        }
        for pickle in explanation.pickles
    ]
    record["verdicts"] = [
        {
            "global": sighting.dotted,
            "member": sighting.member,
            "offset": sighting.offset,
            "uses": sorted(sighting.uses & _PUBLIC_USES),
            "verdict": decision.rule or "allowed",
            "why": decision.detail or None,
        }
        for sighting, decision in explanation.decisions
    ]
    record["weights_only"] = None
    if loading := explanation.loading:
        record["weights_only"] = {
            "verdict": loading.verdict,
            "snippet": snippet(loading.allowlist) if loading.allowlist else None,
            "reason": loading.reason,
            "command": explanation.plain_copy.command if explanation.plain_copy else None,
            "objections": loading.objections,
            "members": loading.members,
        }
    return record


# Text for one file


def one_file(report: Report, fixes: Fixes, explanation: Explanation) -> Lines:
    file = explanation.verdict
    heading = [f"file:   {file.path}"]
    if explanation.format:
        heading.append(f"layout: {explanation.format}")
    why = f" ({file.reason})" if file.reason else ""
    heading.append(f"status: {file.status}{why}")

    pickles = [line for each in explanation.pickles for line in _pickle_lines(each)]
    names = [
        _name_line(decision.rule or "allowed", sighting.dotted, decision.detail)
        for sighting, decision in explanation.decisions
    ]
    sections = [
        heading,
        _titled("Pickles", pickles),
        _titled("Globals", names),
        _loading_lines(explanation),
        _warnings(report),
        text.failures_and_fixes(fixes),
    ]
    return _joined(sections)


def _pickle_lines(pickle: PickleInfo) -> Lines:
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


def _loading_lines(explanation: Explanation) -> Lines:
    loading = explanation.loading
    if loading is None:
        return []
    reason = [*_paragraph(loading.reason), f"  This holds for {VERSIONS}."]
    by_member = [f"{member}: {verdict}" for member, verdict in loading.members.items()]
    members = _titled("  The torch files in it:", _listed(by_member))
    objections = _titled("  What torch objects to:", _listed(loading.objections))
    python = snippet(loading.allowlist).splitlines() if loading.allowlist else []
    conversion = []
    if copy := explanation.plain_copy:
        lead = "Or convert it" if python else "Convert it"
        conversion = [*_paragraph(f"{lead}: {copy.why}."), f"      {copy.command}"]
    parts = [reason, members, objections, python, conversion]
    return [f"{_TORCH_LOAD}: {loading.verdict}", *_joined(parts)]


# Text for many files


def many_files(report: Report, explanations: Sequence[Explanation]) -> Lines:
    names = []
    for files, alike in groupby(_inventory(explanations), key=lambda row: row.files):
        lines = [_name_line(row.verdict, row.name, row.why) for row in alike]
        names.append(lines + _listed([f"in {path}" for path in files]))
    nameless_findings = [
        f"  {file.path}: {finding.rule}: {finding.detail}"
        for file in report.files
        for finding in file.findings
        if not finding.name
    ]
    sections = [
        _titled("Globals", _joined(names)),
        _titled("Other findings", nameless_findings),
        _titled("Skipped", _skipped(report)),
        _titled(f"{_TORCH_LOAD}, in {VERSIONS}", _summary_lines(_torch_summary(explanations))),
        _warnings(report),
        [totals.summary_line(report)],
    ]
    return _joined(sections)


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


def _summary_lines(summary: _TorchSummary) -> Lines:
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


# Pieces of both


def _name_line(verdict: str, name: str, why: str) -> str:
    return f"  {verdict:12} {name}  ({why or 'no entry or preset allows it'})"


def _warnings(report: Report) -> Lines:
    return [line for notice in report.notices for line in text.notice_lines(notice)]


def _paragraph(prose: str) -> Lines:
    return text.COMPLETE.prose(prose, indent=2)


def _listed(items: Sequence[str]) -> Lines:
    shown = shortened(items, _MOST_LISTED, "and {} more, which `--format json` lists")
    return [f"      {item}" for item in shown]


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
