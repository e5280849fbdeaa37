"""The sentences and counts that the formats of a report share.

In a message, code and any name that came from a file stand between backquotes.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from picklegate.core.policy.model import Policy
from picklegate.core.records import Finding
from picklegate.remedies import Fix
from picklegate.report.rules import WORDING, heading
from picklegate.results import Changes, Notice, Outcome, Report

# Said wherever a preset is offered or added, once in a report.
ABOUT_PRESETS = (
    "A preset allows one library's names, and trusts that library with whatever state a file"
    " holds. It keeps out unknown code and accidents, but a crafted file can still run code. For"
    " strangers' files, rely on the defaults (`--no-policy`) and `weights_only=True`."
)
_ABOUT_ORDINARY_NAMES = (
    "Ordinary names are those that a library writes in its own files. A hostile file can use them"
    " too, so unless you trust the source, load it only with `weights_only=True`, or convert it."
)

# In the order of the summary line.
_OUTCOME_LABELS: dict[Outcome, str] = {
    "failed": "failed",
    "passed": "passed",
    "trusted": "trusted",
    "skipped": "without a pickle",
    "excluded": "excluded",
    "not_read": "not read",
}


def counted(count: int, noun: str) -> str:
    """`1 file`, `2 files`."""
    if count == 1:
        return f"1 {noun}"
    return f"{count} {noun}s"


def listed(words: Sequence[str], most: int) -> str:
    """`a, b and c`, or `a, b and 7 more`. It never says `1 more`, which saves no room."""
    if len(words) > most + 1:
        words = [*words[:most], f"{len(words) - most} more"]
    if len(words) == 1:
        return words[0]
    return f"{', '.join(words[:-1])} and {words[-1]}"


def message(finding: Finding) -> str:
    """A finding as a clause that stands alone."""
    claim = heading(finding)
    if finding.name:
        claim = f"`{finding.name}` {WORDING[finding.rule].about_name}"
    if finding.detail:
        return f"{claim}: {finding.detail}"
    return claim


def place(finding: Finding) -> str:
    """Where in its file a finding lies, as in `member model/data.pkl, byte 412`."""
    parts = []
    if finding.member:
        parts.append(f"member {finding.member}")
    if finding.offset is not None:
        parts.append(f"byte {finding.offset}")
    return ", ".join(parts)


def severity(finding: Finding) -> float:
    return float(WORDING[finding.rule].severity)


def notice_text(notice: Notice) -> str:
    if notice.path and notice.line:
        return f"{notice.path}:{notice.line}: {notice.message}"
    if notice.path:
        return f"{notice.path}: {notice.message}"
    return notice.message


def level(notice: Notice) -> str:
    if notice.kind in ("scope", "changes"):
        return "note"
    return "warning"


def change_notices(report: Report, *, most_names: int, most_files: int) -> Iterator[Notice]:
    """The names that files gained and lost. Files with the same changes share a notice."""
    paths_by_changes: dict[Changes, list[str]] = {}
    for file in report.files:
        if file.changes and (file.changes.added or file.changes.removed):
            paths_by_changes.setdefault(file.changes, []).append(file.path)

    for changes, paths in paths_by_changes.items():
        parts = []
        if changes.added:
            parts.append(f"gains {listed(changes.added, most_names)}")
        if changes.removed:
            parts.append(f"loses {listed(changes.removed, most_names)}")
        yield Notice("changes", "; ".join(parts), listed(paths, most_files))


def notes(report: Report) -> list[str]:
    """What to know before following any of a report's fixes, as paragraphs."""
    remedy = report.remedy
    additions = [fix.policy for fix in _manual_fixes(report) if fix.policy]

    found = []
    if (remedy and remedy.adds_presets) or any("presets" in each for each in additions):
        found.append(ABOUT_PRESETS)
    if report.policy_ref and (remedy or additions):
        found.append(
            f"This check uses the policy as of {_short(report.policy_ref)}, not the one in the"
            " change. Merge the policy change first, on its own, and then these files."
        )
    if report.ignores_policy and any(file.ordinary for file in report.failed):
        found.append(_ABOUT_ORDINARY_NAMES)
    return found


def _manual_fixes(report: Report) -> Iterator[Fix]:
    for file in report.failed:
        for fixes in file.fixes.values():
            yield from (fix for fix in fixes if not fix.is_automatic)


def counts(report: Report) -> dict[str, int]:
    """The totals for programs. A trusted file counts as passed too."""
    outcomes = Counter(file.outcome for file in report.files)
    return {
        "failed": outcomes["failed"],
        "passed": outcomes["passed"] + outcomes["trusted"],
        "skipped": outcomes["skipped"],
        "excluded": outcomes["excluded"],
        "not_read": outcomes["not_read"],
        "trusted": outcomes["trusted"],
        "findings": sum(len(file.findings) for file in report.files),
    }


def summary(report: Report) -> str:
    """A report's last line: what became of the files, and under which policy."""
    return f"picklegate: {_tally(report)}; {policy_in_force(report)}"


def _tally(report: Report) -> str:
    outcomes = Counter(file.outcome for file in report.files)
    files = counted(len(report.files), "file")
    if not outcomes:
        return f"{files} to check"
    if outcomes.keys() == {"skipped"}:
        return f"{files}: no pickles"
    parts = [
        f"{outcomes[each]} {label}" for each, label in _OUTCOME_LABELS.items() if outcomes[each]
    ]
    return f"{files}: {', '.join(parts)}"


def policy_in_force(report: Report) -> str:
    """Which policies the files were held to, as in `no policy file, so the defaults applied`."""
    own = report.policies.own
    base = report.policies.base
    has_base = base.text is not None
    as_of = ""
    if report.policy_ref:
        as_of = f" as of {_short(report.policy_ref)}"

    if own.text is not None:
        if has_base:
            return f"policy {own.source}{as_of} over {base.source}"
        return f"policy {own.source}{as_of}"

    cause = f"no policy file{as_of}"
    if report.ignores_policy:
        cause = "--no-policy"
    if not has_base:
        return f"{cause}, so the defaults applied"
    if _only_restricts(base):
        return f"{cause}, so the defaults applied, with the restrictions of {base.source}"
    return f"{cause}, so {base.source} applied"


def _only_restricts(base: Policy) -> bool:
    """Whether a base policy keeps the defaults and lets nothing more pass.

    `--no-policy` cuts the one in git's configuration down to that.
    """
    lets_more_pass = base.presets or base.allow or base.trust or base.exclude or base.limits
    return not lets_more_pass and base.defaults is not False


def _short(ref: str) -> str:
    """Abbreviate a commit's id. A branch's name stays whole."""
    if re.fullmatch("[0-9a-f]{40,}", ref):
        return ref[:12]
    return ref
