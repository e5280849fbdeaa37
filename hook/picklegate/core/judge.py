"""From what was read and a policy to findings. Whatever nothing allows is denied.

A file passes if its reading met no problem and each of its globals passes. For one global, the
first of these that applies decides:

1. Its name is computed while loading: `unresolved`.
2. A `deny` entry matches: `denied`.
3. It is dangerous: it passes by an exact entry with paths and a reason, or else is `dangerous`.
4. It is `getattr` or `functools.partial`: it passes, since what it reaches is judged by name.
5. It is used against its marks: `irregular`.
6. A preset that is on, or an `allow` entry, covers it: it passes.
7. Otherwise it is `not-allowed`.

A file with a dangerous name can do anything anyway. It stands or falls by that name, so step 5 and
the reader's other rules on uses are lifted. Each of its other names must still be allowed.
"""

from collections.abc import Iterable
from typing import NamedTuple

from picklegate.core.exemption import Demand
from picklegate.core.names import GETATTR, PARTIALS
from picklegate.core.policy import catalog
from picklegate.core.policy.match import Policies, denying_names, wildcard_allows, wildcards_over
from picklegate.core.policy.model import Entry, Policy, cite, days_left
from picklegate.core.records import Contents, Finding, Rule
from picklegate.core.sightings import Sighting
from picklegate.core.uses import danger_of, misuse_of

# What `strict` keeps a repository's policy from letting through.
_GRAVE: set[Rule] = {"dangerous", "irregular", "unresolved", "unreadable", "embedded-code"}
_COULD_HIDE_A_PICKLE: set[Rule] = {"unreadable", "irregular"}
_TORCHSCRIPT = Finding("embedded-code", "it is TorchScript, whose code `torch.jit.load` runs")


class Verdict(NamedTuple):
    """What becomes of one global."""

    rule: Rule | None  # None: it passes
    detail: str
    entry: Entry | None = None  # the one that decided


class Judgement(NamedTuple):
    """What becomes of one file."""

    findings: list[Finding]
    entries: set[Entry]  # those that allowed something


def judge(contents: Contents, path: str, policies: Policies, demand: Demand) -> Judgement:
    """Hold a file to the repository's policy, with the base policy's entries added."""
    if demand == "nothing":
        return Judgement([], set())
    if demand == "no-pickle" and contents.has_pickle:
        return Judgement([_forbidden(policies.own), *_problems_of_layout(contents)], set())

    uses_are_lifted = _lifts_rules_on_uses(contents, path, policies)
    # A global that occurs in several members gets one finding for each rule.
    findings: dict[tuple[Rule, str], Finding] = {}
    entries = set()
    for sighting in contents.sightings:
        verdict = decide(sighting, path, policies, uses_are_lifted=uses_are_lifted)
        if verdict.rule:
            finding = _finding(verdict.rule, verdict.detail, sighting)
            findings.setdefault((verdict.rule, sighting.dotted), finding)
        elif verdict.entry:
            entries.add(verdict.entry)

    about_names = [findings[key] for key in sorted(findings)]
    if uses_are_lifted:
        return Judgement([*about_names, *_problems_of_layout(contents)], entries)
    return Judgement([*about_names, *contents.problems], entries)


def verdicts(contents: Contents, path: str, policies: Policies) -> list[tuple[Sighting, Verdict]]:
    """The verdict on each of a file's globals, including those that pass."""
    uses_are_lifted = _lifts_rules_on_uses(contents, path, policies)
    return [
        (sighting, decide(sighting, path, policies, uses_are_lifted=uses_are_lifted))
        for sighting in contents.sightings
    ]


def judge_by_base(
    contents: Contents, path: str, policies: Policies, demand: Demand
) -> list[Finding]:
    """The findings that nothing in the repository's policy can clear."""
    if demand == "nothing":
        return []
    binding_rules: set[Rule] = {"denied"}
    if policies.base.strict:
        binding_rules |= _GRAVE
    if demand == "no-pickle":
        binding_rules |= _COULD_HIDE_A_PICKLE

    findings = []
    if demand == "no-pickle" and contents.has_pickle:
        findings.append(_forbidden(policies.base))
        contents = contents._replace(sightings=())  # its names no longer matter
    for finding in judge(contents, path, policies.floor, "names").findings:
        if finding.rule in binding_rules:
            findings.append(finding)
    if policies.base.strict and contents.is_torchscript:
        findings.append(_TORCHSCRIPT)
    return [finding._replace(from_base=True) for finding in findings]


def combine(by_base: list[Finding], own: Iterable[Finding]) -> list[Finding]:
    """Say each thing once, and nothing of names where no pickle may be."""
    said = {_subject(finding) for finding in by_base}
    is_forbidden = any(finding.rule == "pickle-forbidden" for finding in by_base)
    combined = list(by_base)
    for finding in own:
        is_moot = is_forbidden and finding.name is not None
        if not is_moot and _subject(finding) not in said:
            combined.append(finding)
    return combined


def decide(
    sighting: Sighting, path: str, policies: Policies, *, uses_are_lifted: bool = False
) -> Verdict:
    """The verdict on one global, by the steps at the top of this module."""
    if not sighting.resolved:
        return Verdict("unresolved", "")

    danger = danger_of(sighting, policies.presets)
    denial = _denial(sighting, path, policies, is_dangerous=danger is not None)
    if denial:
        return denial

    admission = _admission(sighting, path, policies)
    if danger:
        return admission or _dangerous(sighting, danger, policies)
    if sighting.canonical == GETATTR:
        return Verdict(None, "each attribute that it fetches is judged by its own name")
    if sighting.canonical in PARTIALS:
        return admission or Verdict(None, "what it wraps is judged by its own name")

    if not uses_are_lifted:
        misuse = misuse_of(sighting, policies.presets)
        if misuse:
            return Verdict("irregular", misuse)

    return (
        _allowance(sighting, path, policies)
        or _allowance_as_member(sighting, path, policies)
        or Verdict("not-allowed", _why_no_entry_applies(sighting, path, policies))
    )


def _lifts_rules_on_uses(contents: Contents, path: str, policies: Policies) -> bool:
    for sighting in contents.sightings:
        if danger_of(sighting, policies.presets):
            return True
        # An entry that admits `partial` as dangerous holds, however the file uses it.
        if sighting.canonical in PARTIALS and _admission(sighting, path, policies):
            return True
    return False


def _denial(
    sighting: Sighting, path: str, policies: Policies, *, is_dangerous: bool
) -> Verdict | None:
    if not policies.deny.all:
        return None
    names = denying_names(sighting, is_dangerous=is_dangerous)
    entry = next(policies.deny.in_force(names, path), None)
    if entry is None:
        return None
    if entry.reason:
        return Verdict("denied", f"by {cite(entry)}: {entry.reason}", entry)
    return Verdict("denied", f"by {cite(entry)}", entry)


def _admission(sighting: Sighting, path: str, policies: Policies) -> Verdict | None:
    """A pass by the only kind of entry that admits a dangerous name."""
    for entry in policies.allow.in_force([sighting.canonical], path):
        if entry.paths and entry.reason:
            return Verdict(None, f"allowed by {cite(entry)}", entry)
    return None


def _dangerous(sighting: Sighting, danger: str, policies: Policies) -> Verdict:
    detail = f"it {danger}"
    entry = next(policies.allow.named([sighting.canonical]), None)
    if entry and entry.paths and entry.reason:
        detail += f"; {_why_not_in_force(entry)}"
    elif entry:
        detail += f"; {cite(entry)} is not enough without `paths` and a `reason`"
    return Verdict("dangerous", detail)


def _allowance(sighting: Sighting, path: str, policies: Policies) -> Verdict | None:
    presets = catalog.presets_with(sighting.canonical, policies.presets)
    if presets:
        return Verdict(None, f"preset {presets[0]}")
    for entry in policies.allow.in_force(_allowing_names(sighting), path):
        is_exact = not entry.name.endswith("*")
        if is_exact or wildcard_allows(entry, sighting):
            return Verdict(None, f"allowed by {cite(entry)}", entry)
    return None


def _allowance_as_member(sighting: Sighting, path: str, policies: Policies) -> Verdict | None:
    """An enum's member, such as `getattr(Color, "RED")`, passes with its class."""
    looks_like_member = sighting.name.rpartition(".")[2].isupper()
    if sighting.owner is None or not looks_like_member or "bound" in sighting.uses:
        return None
    presets = catalog.presets_with(sighting.owner, policies.presets)
    if presets and sighting.uses <= {"held", "stored"}:
        return Verdict(None, f"a member of a class in preset {presets[0]}")
    entry = next(policies.allow.in_force([sighting.owner], path), None)
    if entry:
        return Verdict(None, f"a member of a class allowed by {cite(entry)}", entry)
    return None


def _allowing_names(sighting: Sighting) -> list[str]:
    """Every name under which an `allow` entry could mean this global."""
    name = sighting.canonical
    return [name, *wildcards_over(name), *wildcards_over(sighting.dotted)]


def _why_no_entry_applies(sighting: Sighting, path: str, policies: Policies) -> str:
    names = _allowing_names(sighting)
    wildcard = next(policies.allow.in_force(names, path), None)
    if wildcard:
        return (
            f"the wildcard at {cite(wildcard)} does not cover a name that may lead out of"
            " its package"
        )
    entry = next(policies.allow.named(names), None)
    if entry:
        return _why_not_in_force(entry)
    return ""


def _why_not_in_force(entry: Entry) -> str:
    if days_left(entry) < 0:
        return f"the entry at {cite(entry)} expired on {entry.expires}"
    return f"the entry at {cite(entry)} is for other paths"


def _finding(rule: Rule, detail: str, sighting: Sighting) -> Finding:
    finding = Finding(rule, detail, sighting.dotted, sighting.member, sighting.offset)
    if rule == "irregular":
        return finding._replace(cause="use")
    return finding


def _forbidden(policy: Policy) -> Finding:
    return Finding("pickle-forbidden", f"`no-pickle` in {policy.source} covers this path")


def _problems_of_layout(contents: Contents) -> list[Finding]:
    """The reader's findings that are not about what a pickle does with its globals."""
    return [problem for problem in contents.problems if problem.cause != "use"]


def _subject(finding: Finding) -> object:
    """What a finding is about: its global, or else a kind of problem in one member."""
    return finding.name or (finding.rule, finding.member)
