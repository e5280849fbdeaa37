"""How each rule is put to the reader, and the sentences that every format shares."""

from typing import NamedTuple

from picklegate.core.records import Finding, Rule
from picklegate.results import Notice, Report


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
    tally = dict.fromkeys(("failed", "passed", "skipped", "excluded", "not_read", "findings"), 0)
    for file in report.files:
        tally["passed" if file.outcome == "trusted" else file.outcome] += 1
        tally["findings"] += len(file.findings)
    return tally


def summary(report: Report) -> str:
    tally = counts(report)
    labels = {"skipped": "without a pickle", "excluded": "excluded", "not_read": "not read"}
    parts = [f"{tally['failed']} failed"] if tally["failed"] else []
    parts.append(f"{tally['passed']} passed")
    parts += [f"{tally[key]} {label}" for key, label in labels.items() if tally[key]]
    noun = "file" if len(report.files) == 1 else "files"
    return f"picklegate: {len(report.files)} {noun}: {', '.join(parts)}"
