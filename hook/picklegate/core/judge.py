"""What was read and a policy in, findings out. Whatever nothing allows is denied."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from picklegate.core.exemption import Demand
from picklegate.core.names import GETATTR
from picklegate.core.policy import catalog
from picklegate.core.policy.match import Policies, denying_names, wildcard_allows, wildcards_over
from picklegate.core.policy.model import Entry, Policy, cite, days_left
from picklegate.core.records import Contents, Finding, Rule
from picklegate.core.sightings import Sighting
from picklegate.core.uses import danger_of, misuse_of

# What `strict` keeps a repository's policy from letting through.
_GRAVE = ("dangerous", "irregular", "unresolved", "unreadable", "embedded-code")


class Verdict(NamedTuple):
    rule: Rule | None  # None: it passes
    detail: str
    entry: Entry | None = None  # the one that decided


class Judgement(NamedTuple):
    findings: list[Finding]
    entries: set[Entry]  # those that allowed something


def judge(contents: Contents, path: str, policies: Policies, demand: Demand) -> Judgement:
    """Hold a file to the repository's policy, with the base policy's entries added."""
    if demand == "nothing":
        return Judgement([], set())
    if demand == "no-pickle" and contents.has_pickle:
        return Judgement(
            [
                _forbidden(policies.own),
                *(each for each in contents.problems if each.cause != "use"),
            ],
            set(),
        )
    findings: dict[tuple[Rule, str], Finding] = {}
    entries = set()
    for sighting in contents.sightings:
        rule, detail, entry = decide(sighting, path, policies)
        if rule:
            finding = Finding(rule, detail, sighting.dotted, sighting.member, sighting.offset)
            finding = finding._replace(cause="use" if rule == "irregular" else None)
            findings.setdefault((rule, sighting.dotted), finding)
        elif entry:
            entries.add(entry)
    found = [*(findings[key] for key in sorted(findings)), *contents.problems]
    # A file with a dangerous name stands or falls by that, since it can do anything anyway.
    if any(each.cause == "use" for each in found) and any(map(danger_of, contents.sightings)):
        found = [each for each in found if each.cause != "use"]
    return Judgement(found, entries)


def judge_by_base(
    contents: Contents, path: str, policies: Policies, demand: Demand
) -> Iterator[Finding]:
    """The findings that nothing in the repository's policy can clear."""
    base, rules = policies.base, ["denied", *(_GRAVE if policies.base.strict else ())]
    if demand == "no-pickle":
        rules += ["unreadable", "irregular"]  # either could hide a pickle
        if contents.has_pickle:
            yield _forbidden(base)._replace(from_base=True)
            contents = contents._replace(sightings=())
    if demand != "nothing":
        findings = judge(contents, path, policies.floor, "names").findings
        yield from (each._replace(from_base=True) for each in findings if each.rule in rules)


def combine(by_base: list[Finding], own: Iterable[Finding]) -> list[Finding]:
    """Say each thing once, and nothing of names where no pickle may be."""
    said = {each.name or (each.rule, each.member) for each in by_base}
    is_forbidden = ("pickle-forbidden", None) in said
    new = (each for each in own if (each.name or (each.rule, each.member)) not in said)
    return [*by_base, *(each for each in new if not (is_forbidden and each.name))]


def _forbidden(policy: Policy) -> Finding:
    return Finding("pickle-forbidden", f"`no-pickle` in {policy.source} covers this path")


def decide(sighting: Sighting, path: str, policies: Policies) -> Verdict:
    if not sighting.resolved:
        return Verdict("unresolved", "")
    name, danger = sighting.canonical, danger_of(sighting, policies.presets)
    denying = denying_names(sighting, is_dangerous=bool(danger)) if policies.deny.all else ()
    for entry in policies.deny.in_force(denying, path):
        reason = f": {entry.reason}" if entry.reason else ""
        return Verdict("denied", f"by {cite(entry)}{reason}", entry)

    if danger:
        for entry in policies.allow.in_force([name], path):
            if entry.paths and entry.reason:
                return Verdict(None, f"allowed by {cite(entry)}", entry)
        listed = next(policies.allow.named([name]), None)
        note = f"; {cite(listed)} is not enough without `paths` and a `reason`" if listed else ""
        return Verdict("dangerous", f"it {danger}{note}")
    if name == GETATTR:
        return Verdict(None, "each attribute that it fetches is judged by its own name")
    if misuse := misuse_of(sighting, policies.presets):
        return Verdict("irregular", misuse)
    if presets := catalog.presets_with(name, policies.presets):
        return Verdict(None, f"preset {presets[0]}")
    keys = [name, *wildcards_over(name), *wildcards_over(sighting.dotted)]
    for entry in policies.allow.in_force(keys, path):
        if entry.name[-1] != "*" or wildcard_allows(entry, sighting):
            return Verdict(None, f"allowed by {cite(entry)}", entry)
    return _decide_member(sighting, path, policies) or Verdict(
        "not-allowed", _why_not(keys, path, policies)
    )


def _decide_member(sighting: Sighting, path: str, policies: Policies) -> Verdict | None:
    """An enum's member, fetched with `getattr`, passes with its class."""
    is_member = sighting.name.rpartition(".")[2].isupper() and "bound" not in sighting.uses
    if sighting.owner is None or not is_member:
        return None
    presets = catalog.presets_with(sighting.owner, policies.presets)
    if presets and sighting.uses <= {"held"}:
        return Verdict(None, f"a member of a class in preset {presets[0]}")
    for entry in policies.allow.in_force([sighting.owner], path):
        return Verdict(None, f"a member of a class allowed by {cite(entry)}", entry)
    return None


def _why_not(keys: list[str], path: str, policies: Policies) -> str:
    for entry in policies.allow.in_force(keys, path):
        return f"the wildcard at {cite(entry)} covers plain names only"
    for entry in policies.allow.named(keys):
        if days_left(entry) < 0:
            return f"the entry at {cite(entry)} expired on {entry.expires}"
        return f"the entry at {cite(entry)} is for other paths"
    return ""
