"""The sentences of fixes and hints. Those about a kind of file are in `convert.advice`."""

from collections.abc import Iterator, Sequence

from picklegate.convert.advice.offers import Offer
from picklegate.core.policy.match import Policies
from picklegate.core.policy.model import Policy, Trust, cite, days_left
from picklegate.core.records import Finding
from picklegate.gate.warnings import KEEP_LINE_ENDS
from picklegate.report.wording import ABOUT_PRESETS, listed
from picklegate.results import FileResult
from picklegate.suggest.evidence import Evidence

RENEWAL_DAYS = 90
REVIEWED = "Reviewed and accepted."  # the `reason` of a suggested entry

# Remarks on a name that loading calls.
_DO_NOT_LOAD = "do not load the file unless you know what that call does"
CALLS_KNOWN_NAME = "loading calls it"
CALLS_UNKNOWN_NAME = f"loading calls it, so {_DO_NOT_LOAD}"
CALLS_LIBRARY_FUNCTION = f"loading calls this function, which ordinary files do not; {_DO_NOT_LOAD}"

ALLOW = "If you know this name and what it does, allow it for these paths."
ALLOW_TORCHSCRIPT = "If you made this archive or trust its source, allow it for these paths."
ALLOW_CALLED_FUNCTION = (
    "`picklegate fix` does not allow such a call. If you know why the file makes it, allow it"
    " yourself."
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
FETCH = "Fetch the content."
SPELL_OUT_DVC_PATHS = "Write each `wdir` and output path out in full, inside the repository."
DOWNLOAD_AGAIN = (
    "This is only a pointer, as in a zip download. Get the file itself, or clone its repository"
    " with git-lfs installed."
)
TORCHSCRIPT_ENTRY = (
    "`__torch__.*` allows any TorchScript archive on those paths, with the code that it ships and"
    " that `torch.jit.load` runs."
)

_TORCHSCRIPT = (
    "This is a TorchScript archive. It ships code, which `torch.jit.load` runs and picklegate does"
    " not check."
)
_MERE_TEXT = (
    "This file is text, but its name invites a loader, which would take its first lines for an"
    " import. If it is not meant as a pickle, rename it to `.txt`, or list it under `exclude`."
)
_WEIGHTS_ONLY = "`weights-only` in the policy covers this path, so no entry or preset helps."
# A base policy gives findings under these rules whether or not it is `strict`.
_BINDING_WITHOUT_STRICT = ("denied", "pickle-forbidden", "weights-only")
_STORE_PLAIN_DATA = "Change the code that saves it to store plain data instead"
_GET_ANOTHER_COPY = "Do not load it. Get a copy from a source that you trust"
# How to get a file that passes, by a finding's rule, or by its cause where that says more.
_INSTEAD_BY_RULE = {
    "dangerous": f"Do not load it unless you trust its source. {_STORE_PLAIN_DATA}",
    "unreadable": "Replace it with a sound copy",
    "irregular": _GET_ANOTHER_COPY,
    "unresolved": _GET_ANOTHER_COPY,
    "embedded-code": "Save the weights without the code",
    "pickle-forbidden": "Save it in a format that is no pickle",
    "weights-only": "Save only tensors and plain values in it",
}
_INSTEAD_BY_CAUSE = {
    "line-ends": KEEP_LINE_ENDS.capitalize(),
    "torch-tar": "Save it again in today's format",
    "outside-link": "Make the link relative and keep it inside the repository",
}


def turning_on(preset: str) -> str:
    return f"Turn on the `{preset}` preset. {ABOUT_PRESETS}"


def looks_like(package: str) -> str:
    return (
        f"this looks like `{package}` but is another package, so no entry is offered;"
        " if you know that package, write one yourself"
    )


def removing(finding: Finding, *, is_in_git: bool) -> str:
    """The last resort: save the file differently, or do without it."""
    instead = _INSTEAD_BY_RULE.get(finding.rule, _STORE_PLAIN_DATA)
    instead = _INSTEAD_BY_CAUSE.get(finding.cause or "", instead)
    if is_in_git:
        return f"{instead}, or take it out of git."
    return f"{instead}, or leave it out."


def converting(offer: Offer) -> str:
    if offer.replaces_inputs:
        return f"Convert it: {offer.why}."
    return f"Convert it: {offer.why}. Keep the original too."


def about_called_names(names: Sequence[str]) -> str:
    return (
        "Loading calls these names with arguments from the file, so be sure of what they do: "
        f"{listed(names, len(names))}."
    )


def hints(file: FileResult, evidence: Evidence, policies: Policies) -> Iterator[str]:
    """What is worth knowing about a failing file, beyond its findings and their fixes."""
    rules = {finding.rule for finding in file.findings}
    if file.awaits_policy:
        yield (
            f"The change's own {policies.own.source} would pass this, but the base's is in force."
            " Merge the policy change first, on its own."
        )
    causes = {finding.cause for finding in file.findings}
    if "content-missing" in rules and not file.fetch and "fetch-failed" not in causes:
        yield "In a clone, `--fetch` checks an LFS file without downloading its weights."
    if file.overridden_trust:
        yield about_overridden_trust(file.overridden_trust, policies.base)
    else:
        yield from _about_strict(file, policies.base)
        yield from _about_stale_trust(file, evidence, policies)
    if evidence.may_be_mere_text and "unreadable" in rules and "line-ends" not in causes:
        yield _MERE_TEXT
    if evidence.is_torchscript:
        yield _TORCHSCRIPT
    if "weights-only" in rules:
        yield _WEIGHTS_ONLY
    yield from evidence.advice.sentences


def about_overridden_trust(entry: Trust, base: Policy) -> str:
    why = "comes first"
    if base.strict:
        why = "is `strict`"
    return (
        f"The trust entry at {cite(entry)} does not count, because the base policy {base.source}"
        f" {why}. Only a trust entry there can accept this file."
    )


def _about_strict(file: FileResult, base: Policy) -> Iterator[str]:
    """Say so if it is `strict` that keeps the repository's policy from passing a file."""
    rules_of_base = {finding.rule for finding in file.findings if finding.from_base}
    if base.strict and rules_of_base.difference(_BINDING_WITHOUT_STRICT):
        yield (
            f"The base policy {base.source} is `strict`, so no entry in this repository's policy"
            " can pass such a file."
        )


def _about_stale_trust(file: FileResult, evidence: Evidence, policies: Policies) -> Iterator[str]:
    """Say why a file fails although a `trust` entry names its path."""
    for entry in policies.trusts_for(file.path):
        if days_left(entry) < 0:
            yield f"The trust entry at {cite(entry)} expired on {entry.expires}."
        elif evidence.sha256 not in (None, entry.sha256):
            yield f"The trust entry at {cite(entry)} is for other content: the file changed."
