"""How each rule is put to the reader, and how grave it is."""

from typing import NamedTuple

from picklegate.core.records import Finding, Rule


class Wording(NamedTuple):
    heading: str  # completes "A checkpoint fails: ..."
    about_name: str | None  # completes "`name` ...", for a rule whose findings have a name
    help: str  # for code scanning, which shows no fixes
    severity: str  # on code scanning's scale of 0 to 10


WORDING: dict[Rule, Wording] = {
    "not-allowed": Wording(
        heading="loading it imports names that the policy does not allow",
        about_name="is not allowed by the policy",
        help="If you expected the name, `picklegate fix` allows it. Or convert the file.",
        severity="5.0",
    ),
    "dangerous": Wording(
        heading="loading it can run code",
        about_name="is dangerous",
        help="Do not load a stranger's copy. If the file is yours, `picklegate check` says how to"
        " save it without this name, or accept it.",
        severity="9.5",
    ),
    "denied": Wording(
        heading="loading it imports names that the policy denies",
        about_name="is denied",
        help="Save the file again without this name.",
        severity="7.0",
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
        about_name=None,
        help="Keep the code as source and the weights in safetensors, or review it and trust it.",
        severity="8.0",
    ),
    "pickle-forbidden": Wording(
        heading="it holds a pickle where the policy forbids any",
        about_name=None,
        help="Convert the file, or move it out of the paths under `no-pickle`.",
        severity="5.0",
    ),
    "weights-only": Wording(
        heading="`torch.load(weights_only=True)` refuses it",
        about_name=None,
        help="Rewrite the file with `picklegate fix --convert`, or save only tensors and plain"
        " values.",
        severity="6.0",
    ),
    "unreadable": Wording(
        heading="it could not be read to its end",
        about_name=None,
        help="Replace the file with a sound copy. If a limit is named, the policy can raise it.",
        severity="5.0",
    ),
    "content-missing": Wording(
        heading="its content is not here to be checked",
        about_name=None,
        help="Fetch the content, or run with `--fetch`.",
        severity="4.0",
    ),
    "secret": Wording(
        heading="it holds an access token",
        about_name=None,
        help="Convert the file, which masks the token. Revoke the token if the file was shared.",
        severity="7.5",
    ),
    "stale-conversion": Wording(
        heading="it differs from the conversion that lies beside it",
        about_name=None,
        help="Convert this pickle, which replaces the committed weights, or move it aside.",
        severity="4.0",
    ),
}

# These `unreadable` files are not damaged, so the rule's own heading would mislead.
_HEADINGS_BY_CAUSE = {
    "torch-tar": "it cannot be checked",
    "outside-link": "where it leads cannot be checked",
    "dvc-pointer": "its DVC outputs cannot be found",
}


def heading(finding: Finding) -> str:
    """What is wrong with the file, leaving aside the finding's name and detail."""
    return _HEADINGS_BY_CAUSE.get(finding.cause or "", WORDING[finding.rule].heading)
