"""What became of the files, in numbers, and under which policy."""

import re
from collections import Counter

from picklegate.prose import counted, listed
from picklegate.results import Outcome, Report

# In the order of the summary line.
_LABELS: dict[Outcome, str] = {
    "failed": "failed",
    "passed": "passed",
    "trusted": "trusted",
    "skipped": "without a pickle",
    "excluded": "excluded",
    "not_read": "not read",
}
_ABOUT_UNREAD_FILES = ("content-missing", "unknown-format")  # kinds of warning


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


def about_not_read(report: Report, most_paths: int) -> list[str]:
    """A sentence for each cause why files were not read, unless a warning names them already."""
    warned_of = {notice.path for notice in report.notices if notice.kind in _ABOUT_UNREAD_FILES}
    paths_by_cause: dict[str, list[str]] = {}
    for file in report.files:
        if file.outcome == "not_read" and file.path not in warned_of:
            cause = (file.reason or "").removeprefix("not read: ")
            paths_by_cause.setdefault(cause, []).append(file.path)
    return [
        f"not read: {listed(paths, most_paths)} ({cause})"
        for cause, paths in paths_by_cause.items()
    ]


def about_set_aside(report: Report) -> str:
    files = counted(report.set_aside, "other file")
    return f"{files} set aside by pre-commit, and not checked by this call"


def summary_line(report: Report) -> str:
    """A report's last line."""
    outcomes = Counter(file.outcome for file in report.files)
    files = counted(len(report.files), "file")
    if not outcomes:
        parts = [f"{files} to check"]
    elif outcomes.keys() == {"skipped"}:
        parts = [f"{files}: no pickles"]
    else:
        tally = [f"{outcomes[each]} {label}" for each, label in _LABELS.items() if outcomes[each]]
        parts = [f"{files}: {', '.join(tally)}"]
    if report.set_aside:
        parts.append(about_set_aside(report))
    parts.append(policy_in_force(report))
    return "picklegate: " + "; ".join(parts)


def policy_in_force(report: Report) -> str:
    """Which policies the files were held to, as in `no policy file, so the defaults applied`."""
    own = report.policies.own
    base = report.policies.base
    has_base = base.text is not None
    as_of = f" as of {abbreviated(report.policy_ref)}" if report.policy_ref else ""

    if own.text is not None:
        if has_base:
            return f"policy {own.source}{as_of} over {base.source}"
        return f"policy {own.source}{as_of}"

    cause = report.why_no_policy or f"no policy file{as_of}"
    if not has_base:
        return f"{cause}, so the defaults applied"
    # `--no-policy` cuts the base policy in git's configuration down to its restrictions.
    lets_more_pass = base.presets or base.allow or base.trust or base.exclude or base.limits
    if not lets_more_pass and base.defaults is not False:
        return f"{cause}, so the defaults applied, with the restrictions of {base.source}"
    return f"{cause}, so {base.source} applied"


def abbreviated(ref: str) -> str:
    """The start of a commit's id. A branch's name stays whole."""
    return ref[:12] if re.fullmatch("[0-9a-f]{40,}", ref) else ref
