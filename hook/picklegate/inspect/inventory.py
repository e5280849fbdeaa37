"""Many files at once: each global with the files that use it, and one answer for torch."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from picklegate.inspect import snippet
from picklegate.inspect.explainer import Explanation
from picklegate.results import Report

# The most alarming verdicts come first. Any other refusal ranks just after "dangerous".
_RANKS = {"dangerous": 0, "not-allowed": 2, "trusted": 3, "allowed": 4}
_OTHER_REFUSAL = 1


class Row(NamedTuple):
    """A global, and the files in which it gets one verdict for one reason."""

    verdict: str
    name: str
    why: str
    files: list[str]


class TorchSummary(NamedTuple):
    """The files by whether `weights_only=True` takes them. The fields are those of the JSON."""

    loads: list[str]
    needs_allowlist: list[str]
    snippet: str | None  # one for all the files that need an allowlist
    blocked: dict[str, str]  # by path, the reason
    commands: dict[str, str]  # by path, where converting is the better way


def rows(report: Report, explained: Mapping[str, Explanation]) -> list[Row]:
    """A global can have several rows, since an entry may allow it on some paths only."""
    files_by_row: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for file in report.files:
        for sighting, verdict in explained[file.path].verdicts:
            if verdict.rule and file.outcome == "trusted":
                key = ("trusted", sighting.dotted, f"otherwise {verdict.rule}")
            else:
                key = (verdict.rule or "allowed", sighting.dotted, verdict.detail)
            files = files_by_row[key]
            if file.path not in files[-1:]:  # a global can be sighted twice in one file
                files.append(file.path)
    return sorted((Row(*key, files) for key, files in files_by_row.items()), key=_order)


def _order(row: Row) -> tuple[int, list[str], Row]:
    """Rows with the same files stay together, so that the text can list those files once."""
    return _RANKS.get(row.verdict, _OTHER_REFUSAL), row.files, row


def torch_summary(explained: Mapping[str, Explanation]) -> TorchSummary:
    loads = []
    needs = {}
    blocked = {}
    commands = {}
    for path, explanation in explained.items():
        answer = explanation.weights_only
        if answer is None:
            continue
        if answer.verdict == "loads":
            loads.append(path)
        elif answer.needs:
            needs[path] = answer.needs
        else:
            blocked[path] = answer.reason
        copy = explanation.plain_copy
        if copy and (copy.is_drop_in or path in blocked):
            commands[path] = copy.command

    shared_snippet = None
    if needs:
        shared_snippet = snippet.render(snippet.merged(needs.values()))
    return TorchSummary(loads, list(needs), shared_snippet, blocked, commands)
