"""The words of fixes and hints. Those about a kind of file are in `convert.hints`."""

import re
from collections.abc import Iterator

from picklegate.core.formats import sniff
from picklegate.core.policy.model import Policies, Policy, Trust, cite, days_left
from picklegate.core.records import Finding
from picklegate.results import Verdict
from picklegate.sources.view import NOT_OPENED
from picklegate.suggest.entries import RENEWAL_DAYS
from picklegate.suggest.homes import Home

ALLOW = "If you know this name and what it does, allow it."
ALLOW_FUNCTIONS = (
    "A function that this repository does not define is never allowed unasked. If you know what"
    " these names do, allow them yourself:"
)
ALLOW_DANGEROUS = (
    "If you saved these objects yourself, allow these names for this path. That survives"
    " retraining, but any file put there can then run code of its choice through them."
)
RENEW = (
    "`picklegate fix` does not replace an expired entry. If you still accept the name, renew it"
    f" for {RENEWAL_DAYS} days."
)
TRUST = "Only if you have reviewed this exact file, accept it as it is."
EXCLUDE = "It came with an installed package, so leave that folder unchecked."
EXCLUDE_ALL = "To leave installed packages unchecked, paste this into the policy by hand:"
REPLACE_CONVERSION = "If you want this pickle, convert it. That replaces the committed weights."
MOVE_LINK = "If you want the committed weights, move the link out of this folder."
SET_ASIDE = "If you want the committed weights, move the pickle aside. It is kept, not deleted."

# Notes on a whole report.
ABOUT_POLICY_REF = (
    "This check uses the policy as of {}, not the one in the change. Merge the policy change"
    " first, on its own, and then these files."
)
ABOUT_BASE_POLICY = (
    "This job's base policy is {}. `fix` needs it to reach the same verdicts, so give"
    " `--base-policy` the path of your own copy."
)
ABOUT_ORDINARY_NAMES = (
    "Ordinary names are those that a library writes in its own files. A hostile file can use them"
    " too, so unless you trust the source, load it only with `weights_only=True`, or convert it."
)

_DO_NOT_LOAD = "Do not load it unless you trust its source"
_STORE_PLAIN_DATA = "Change the code that saves it to store plain data instead"
_GET_ANOTHER_COPY = "Do not load it. Get a copy from a source that you trust"
# How to get a file that passes, by a finding's cause or else its rule. Anyone can do these.
_REPLACING = {
    "line-ends": "Give it `-text` in .gitattributes, and add it again as it was saved",
    "torch-tar": "Save it again in today's format",
    "outside-link": "Make the link relative and keep it inside the repository",
    "unreadable": "Replace it with a sound copy",
    "irregular": _GET_ANOTHER_COPY,
    "unresolved": _GET_ANOTHER_COPY,
}
# Only whoever saves the file can do these.
_SAVING = {
    "dangerous": f"{_DO_NOT_LOAD}. {_STORE_PLAIN_DATA}",
    "embedded-code": "Save the weights without the code",
    "pickle-forbidden": "Save it in a format that is no pickle",
    "weights-only": "Save only tensors and plain values in it",
    "secret": "Save it again without the token, which `HF_TOKEN` can supply instead",
}

# Text that starts with the letter of GLOBAL or INST, the two opcodes that import by lines.
_TEXT_THAT_IMPORTS = rb"[ci][^\0-\x08\x0e-\x1f]*"
# A base policy gives findings under these rules whether or not it is `strict`.
_BINDING_WITHOUT_STRICT = ("denied", "pickle-forbidden", "weights-only")


def removing(finding: Finding, home: Home, *, is_in_git: bool) -> str:
    """The last resort: get the file in another form, or do without it."""
    if finding.cause == "dvc-pointer":
        return "Write each `wdir` and output path out in full, inside the repository."
    instead = _REPLACING.get(finding.cause or "") or _REPLACING.get(finding.rule)
    if instead is None and home.is_own:
        instead = _SAVING.get(finding.rule, _STORE_PLAIN_DATA)
    elif instead is None:
        instead = f"{_DO_NOT_LOAD}. Ask for a copy that holds only data"
    if is_in_git:
        return f"{instead}, or take it out of git."
    if home.kind == "dvc":
        return f"{instead}, or take it out of DVC."
    return f"{instead}, or leave it out."


def hints(file: Verdict, policies: Policies, sha256: str | None) -> Iterator[str]:
    """What is worth knowing about a failing file, beyond its findings and their fixes."""
    rules = {finding.rule for finding in file.findings}
    causes = {finding.cause for finding in file.findings}
    if "secret" in rules:
        yield "If this file was ever pushed or shared, revoke the token in your Hub settings."
    if file.awaits_policy:
        yield (
            f"The change's own {policies.own.source} would pass this, but the base's is in force."
            " Merge the policy change first, on its own."
        )
    if "content-missing" in rules and not file.fetch and "fetch-failed" not in causes:
        yield "In a clone, `--fetch` checks an LFS file without downloading its weights."
    if file.overridden_trust:
        yield about_overridden_trust(file.overridden_trust, policies.base)
    else:
        yield from _about_what_does_not_count(file, policies, sha256)
    if "unreadable" in rules and "line-ends" not in causes and _may_be_mere_text(file):
        yield (
            "This file is text, but its name invites a loader, which would take its first lines for"
            " an import. If it is not meant as a pickle, rename it to `.txt`, or list it under"
            " `exclude`."
        )
    if file.contents.is_torchscript:
        yield (
            "This is a TorchScript archive. It ships code, which `torch.jit.load` runs and"
            " picklegate does not check. `__torch__.*` allows any such archive on its paths."
        )
    if "weights-only" in rules:
        yield "`weights-only` in the policy covers this path, so no entry or preset helps."


def about_overridden_trust(entry: Trust, base: Policy) -> str:
    why = "is `strict`" if base.strict else "comes first"
    return (
        f"The trust entry at {cite(entry)} does not count, because the base policy {base.source}"
        f" {why}. Only a trust entry there can accept this file."
    )


def _about_what_does_not_count(
    file: Verdict, policies: Policies, sha256: str | None
) -> Iterator[str]:
    """Say why a file fails although the repository's policy may seem to let it pass."""
    rules_of_base = {finding.rule for finding in file.findings if finding.from_base}
    if policies.base.strict and rules_of_base.difference(_BINDING_WITHOUT_STRICT):
        yield (
            f"The base policy {policies.base.source} is `strict`, so no entry in this repository's"
            " policy can pass such a file."
        )
    for entry in policies.trusts_for(file.path):
        if days_left(entry) < 0:
            yield f"The trust entry at {cite(entry)} expired on {entry.expires}."
        elif sha256 not in (None, entry.sha256):
            yield f"The trust entry at {cite(entry)} is for other content: the file changed."


def _may_be_mere_text(file: Verdict) -> bool:
    """Whether a file could be the like of a list of labels called `labels.bin`."""
    calls_something = any("called" in each.uses for each in file.contents.sightings)
    if calls_something or file.reopen is None or not sniff.has_checkpoint_suffix(file.path):
        return False
    try:
        with file.reopen() as blob:
            return bool(re.fullmatch(_TEXT_THAT_IMPORTS, blob.read_at(0, sniff.HEAD_SIZE)))
    except NOT_OPENED:
        return False
