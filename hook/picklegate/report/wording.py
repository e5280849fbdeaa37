"""How each rule is put to the reader, and the sentences that every format shares."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from picklegate.core.records import Finding, Rule
from picklegate.results import Changes, Notice, Outcome, Report


class Wording(NamedTuple):
    heading: str
    about_name: str | None  # completes "`name` ..."
    help: str
    severity: str  # on code scanning's scale of 0 to 10


WORDING: dict[Rule, Wording] = {
    "not-allowed": Wording(
        "loading it imports names that the policy does not allow",
        "is not allowed by the policy",
        "Turn on a preset, allow the name once you know what it does, or convert the file.",
        "5.0",
    ),
    "dangerous": Wording(
        "loading it can run code",
        "is dangerous",
        "Do not load the file. Save it again without this name, or review it and trust it.",
        "9.5",
    ),
    "denied": Wording(
        "loading it imports names that the policy denies",
        "is denied",
        "Save the file again without this name.",
        "7.0",
    ),
    "unresolved": Wording(
        "it imports a name that is known only when it loads",
        "stands for a name that is known only when the file loads",
        "Ordinary files never do this. Do not load the file; get a copy from a source you trust.",
        "9.0",
    ),
    "irregular": Wording(
        "it does something that no ordinary writer does",
        "is used as its library never uses it",
        "Do not load the file. Get a copy from a source you trust, or review it and trust it.",
        "8.0",
    ),
    "embedded-code": Wording(
        "it ships source code or a library",
        None,
        "Keep the code as source and the weights in safetensors, or review it and trust it.",
        "8.0",
    ),
    "pickle-forbidden": Wording(
        "it holds a pickle where the policy forbids any",
        None,
        "Convert the file, or move it out of the paths under `no-pickle`.",
        "5.0",
    ),
    "weights-only": Wording(
        "`torch.load(weights_only=True)` refuses it",
        None,
        "Save tensors and plain values only, or run `picklegate fix --convert`.",
        "4.0",
    ),
    "unreadable": Wording(
        "it could not be read to its end",
        None,
        "Replace the file with a sound copy. If a limit is named, the policy can raise it.",
        "5.0",
    ),
    "content-missing": Wording(
        "its content is not here to be checked",
        None,
        "Fetch the content, or run with `--fetch`.",
        "4.0",
    ),
}

# Said wherever a preset is offered or added, once in a report.
ABOUT_PRESETS = (
    "A preset allows one library's names, and trusts that library with whatever state a file"
    " holds: it keeps out unknown code and accidents, not a file built against it, so check"
    " strangers' files with `--no-policy` and load them with `weights_only=True`."
)

_LABELS: dict[Outcome, str] = {
    "failed": "failed",
    "passed": "passed",
    "trusted": "trusted",
    "skipped": "without a pickle",
    "excluded": "excluded",
    "not_read": "not read",
}


def message(finding: Finding) -> str:
    wording = WORDING[finding.rule]
    opening = f"`{finding.name}` {wording.about_name}" if finding.name else wording.heading
    return f"{opening}: {finding.detail}" if finding.detail else opening


def place(finding: Finding) -> str:
    parts = [f"member {finding.member}"] if finding.member else []
    return ", ".join(parts + ([f"byte {finding.offset}"] if finding.offset is not None else []))


def notice_text(notice: Notice) -> str:
    where = ":".join(str(part) for part in (notice.path, notice.line) if part)
    return f"{where}: {notice.message}" if where else notice.message


def counts(report: Report) -> dict[str, int]:
    tally = dict.fromkeys(
        ("failed", "passed", "skipped", "excluded", "not_read", "trusted", "findings"), 0
    )
    for file in report.files:
        tally["passed" if file.outcome == "trusted" else file.outcome] += 1
        tally["trusted"] += file.outcome == "trusted"
        tally["findings"] += len(file.findings)
    return tally


def severity(finding: Finding) -> float:
    return float(WORDING[finding.rule].severity)


def level(notice: Notice) -> str:
    return "note" if notice.kind in ("scope", "changes") else "warning"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def listed(words: Sequence[str], most: int) -> str:
    shown = [*words[:most], f"{len(words) - most} more"] if len(words) > most + 1 else words
    return " and ".join(filter(None, (", ".join(shown[:-1]), shown[-1])))


def opening(report: Report) -> str:
    rules = {finding.rule for file in report.failed for finding in file.findings}
    ending = "These are not allowed yet:" if rules == {"not-allowed"} else "These files fail:"
    return f"Loading a pickle imports and calls the names inside it. {ending}"


def ordinary_names(names: Sequence[str]) -> str:
    packages = Counter(name.partition(".")[0] for name in names)
    origins = listed([package for package, _ in packages.most_common()], 3)
    return f"{counted(len(names), 'ordinary name')} from {origins}"


def change_notices(report: Report, most: int) -> Iterator[Notice]:
    """The globals that files gained and lost, with like files said once."""
    paths: dict[Changes, list[str]] = {}
    for file in report.files:
        if file.changes and any(file.changes):
            paths.setdefault(file.changes, []).append(file.path)
    for changes, alike in paths.items():
        verbs = zip(("gains", "loses"), changes, strict=True)
        message = "; ".join(f"{verb} {listed(names, most)}" for verb, names in verbs if names)
        yield Notice("changes", message, listed(alike, max(most // 4, 1)))


def summary(report: Report) -> str:
    tally = Counter(file.outcome for file in report.files)
    parts = [
        f"{tally[key]} {label}" for key, label in _LABELS.items() if tally[key] or key == "passed"
    ]
    files = counted(len(report.files), "file")
    return f"picklegate: {files}: {', '.join(parts)}; {_in_force(report)}"


def _in_force(report: Report) -> str:
    own, base = report.policies.own, report.policies.base
    as_of = f" as of {report.policy_ref[:12]}" if report.policy_ref else ""
    if own.text is not None:
        return f"policy {own.source}{as_of}" + f" over {base.source}" * (base.text is not None)
    cause = "--no-policy" if report.ignores_policy else f"no policy file{as_of}"
    return f"{cause}, so {'the defaults' if base.text is None else base.source} applied"
