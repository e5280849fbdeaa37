"""How rules, findings and warnings are put to the reader, in every format.

In a message, code and any name that came from a file stand between backquotes.
"""

from typing import NamedTuple

from picklegate.core.records import Finding, Rule
from picklegate.results import Notice

ABOUT_PRESETS = (
    "A preset allows a library's names and trusts that library: a crafted file can still run code."
)


class Wording(NamedTuple):
    heading: str  # completes "A checkpoint fails: ..."
    help: str  # for code scanning, which shows no fixes
    severity: str  # on code scanning's scale of 0 to 10
    about_name: str = ""  # completes "`name` ...", for a rule whose findings have a name


# The gravest comes first. A name that is not allowed comes after all that no entry would clear.
RULES: dict[Rule, Wording] = {
    "dangerous": Wording(
        heading="loading it can run code",
        about_name="is dangerous",
        help="Do not load a stranger's copy. If the file is yours, `picklegate check` says how to"
        " save it without this name, or accept it.",
        severity="9.5",
    ),
    "unresolved": Wording(
        heading="it imports a name that is known only when it loads",
        about_name="stands for a name that is known only when the file loads",
        help="Ordinary files never do this. Do not load the file; get a copy from a source you"
        " trust.",
        severity="9.0",
    ),
    "irregular": Wording(
        heading="it does something that no ordinary writer does",
        about_name="is used as its library never uses it",
        help="Do not load the file. Get a copy from a source you trust, or review it and trust it.",
        severity="8.0",
    ),
    "embedded-code": Wording(
        heading="it ships source code or a library",
        help="Keep the code as source and the weights in safetensors, or review it and trust it.",
        severity="8.0",
    ),
    "secret": Wording(
        heading="it holds an access token",
        help="Convert the file, which masks the token. Revoke the token if the file was shared.",
        severity="7.5",
    ),
    "denied": Wording(
        heading="loading it imports names that the policy denies",
        about_name="is denied",
        help="Save the file again without this name.",
        severity="7.0",
    ),
    "unreadable": Wording(
        heading="it could not be read to its end",
        help="Replace the file with a sound copy. If a limit is named, the policy can raise it.",
        severity="5.0",
    ),
    "stale-conversion": Wording(
        heading="it differs from the conversion that lies beside it",
        help="Convert this pickle, which replaces the committed weights, or set it aside.",
        severity="4.0",
    ),
    "pickle-forbidden": Wording(
        heading="it holds a pickle where the policy forbids any",
        help="Convert the file, or move it out of the paths under `no-pickle`.",
        severity="5.0",
    ),
    "weights-only": Wording(
        heading="`torch.load(weights_only=True)` refuses it",
        help="Rewrite the file with `picklegate fix --convert`, or save only tensors and plain"
        " values.",
        severity="6.0",
    ),
    "not-allowed": Wording(
        heading="loading it imports names that the policy does not allow",
        about_name="is not allowed by the policy",
        help="If you expected the name, `picklegate check` says how to allow it. Or convert the"
        " file.",
        severity="5.0",
    ),
    "content-missing": Wording(
        heading="its content is not here to be checked",
        help="Fetch the content, or run with `--fetch`.",
        severity="4.0",
    ),
}
_RANKS = {rule: rank for rank, rule in enumerate(RULES)}

# These `unreadable` files are not damaged, so the rule's own heading would mislead.
_HEADINGS_BY_CAUSE = {
    "torch-tar": "it cannot be checked",
    "outside-link": "where it leads cannot be checked",
    "dvc-pointer": "its DVC outputs cannot be found",
}


def rank(finding: Finding) -> tuple[int, bool]:
    """Sorts the worst first. A name that is known to run code is worse than an unreviewed one."""
    return _RANKS[finding.rule], finding.cause == "unreviewed"


def heading(finding: Finding) -> str:
    """What is wrong with the file, leaving aside the finding's name and detail."""
    return _HEADINGS_BY_CAUSE.get(finding.cause or "", RULES[finding.rule].heading)


def message(finding: Finding) -> str:
    """A finding as a clause that stands alone."""
    claim = heading(finding)
    if finding.name:
        claim = f"`{finding.name}` {RULES[finding.rule].about_name}"
    if finding.detail:
        return f"{claim}: {finding.detail}"
    return claim


def notice_text(notice: Notice) -> str:
    if notice.path and notice.line:
        return f"{notice.path}:{notice.line}: {notice.message}"
    if notice.path:
        return f"{notice.path}: {notice.message}"
    return notice.message


def level(notice: Notice) -> str:
    if notice.kind in ("scope", "changes", "commit"):
        return "note"
    return "warning"
