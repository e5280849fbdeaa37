"""Globals and a policy in, findings out. Whatever nothing allows is denied."""

from typing import NamedTuple

from picklegate.danger import known_danger, suspected_danger
from picklegate.names import GETATTR, LOAD_FROM_BYTES, canonical
from picklegate.policy import catalog
from picklegate.policy.model import Entry, cite, days_left
from picklegate.policy.patterns import matches
from picklegate.policy.rules import (
    Rules,
    applicable,
    in_scope,
    mentions,
    names_exactly,
    wildcard_allows,
)
from picklegate.records import Contents, Finding, Rule, Sighting

_FOLLOWED_CALLS = {
    GETATTR: "is used for more than a constant attribute of a global, so it can fetch anything",
    LOAD_FROM_BYTES: "loads bytes that this check could not read as a nested file",
}


class Verdict(NamedTuple):
    rule: Rule | None  # None: it passes
    detail: str
    entry: Entry | None = None  # the one that decided


def judge(contents: Contents, path: str, rules: Rules, *, exempt: bool = False) -> list[Finding]:
    """Judge one file. An `exempt` one is excluded or trusted, so only the base policy applies."""
    for policy in (rules.base,) if exempt else (rules.base, rules.policy):
        if matches(policy.no_pickle, path) and (contents.has_pickle or contents.problems):
            is_base = policy is rules.base
            unread = [each for each in contents.problems if each.rule == "unreadable"]
            forbidden = Finding(
                "pickle-forbidden", f"`no-pickle` in {policy.source} covers this path"
            )
            found = [forbidden, *unread] if contents.has_pickle else unread
            return [each._replace(from_base=is_base) for each in found]

    findings: dict[tuple[Rule, str], Finding] = {}
    for sighting in contents.sightings:
        rule, detail, entry = decide(sighting, path, rules)
        from_base = rule == "denied" and entry in rules.base.deny
        if rule and (from_base or not exempt):
            name = sighting.dotted
            finding = Finding(rule, detail, name, sighting.member, sighting.offset, (), from_base)
            findings.setdefault((rule, name), finding)
    return [*(findings[key] for key in sorted(findings)), *(() if exempt else contents.problems)]


def decide(sighting: Sighting, path: str, rules: Rules) -> Verdict:
    if not sighting.resolved:
        return Verdict("unresolved", "")
    dotted, name = sighting.dotted, canonical(sighting.dotted)
    for entry in applicable((*rules.base.deny, *rules.policy.deny), path):
        if mentions(entry, dotted):
            reason = f": {entry.reason}" if entry.reason else ""
            return Verdict("denied", f"by {cite(entry)}{reason}", entry)

    danger = danger_of(sighting)
    if not danger and name == GETATTR:
        return Verdict(None, "each attribute that it fetches is judged by its own name")
    if not danger and (presets := catalog.presets_with(name, rules.presets)):
        return Verdict(None, f"preset {presets[0]}")
    for entry in applicable(rules.allow, path):
        if names_exactly(entry, dotted):
            allowed = not danger or bool(entry.paths and entry.reason)
        else:
            allowed = not danger and wildcard_allows(entry, sighting)
        if allowed:
            return Verdict(None, f"allowed by {cite(entry)}", entry)
    if danger:
        listed = [entry for entry in rules.allow if names_exactly(entry, dotted)]
        note = f"; {cite(listed[0])} is not enough without `paths` and a `reason`" if listed else ""
        return Verdict("dangerous", f"it {danger}{note}")
    return _decide_member(sighting, path, rules) or Verdict(
        "not-allowed", _why_not(dotted, path, rules)
    )


def danger_of(sighting: Sighting) -> str | None:
    name = canonical(sighting.dotted)
    if name in _FOLLOWED_CALLS:
        return None if sighting.uses <= {"called"} else _FOLLOWED_CALLS[name]
    if name in catalog.state_only() and not sighting.uses <= {"instantiated"}:
        return "is used for more than restoring its state, and its constructor has effects"
    if known := known_danger(name):
        return known
    if catalog.presets_with(name):
        return None
    # Split where the file does: what follows the module is an attribute path.
    is_same_name = name.endswith("." + sighting.name)
    module = name[: -len(sighting.name) - 1] if is_same_name else name.rpartition(".")[0]
    return suspected_danger(module, sighting.name)


def _decide_member(sighting: Sighting, path: str, rules: Rules) -> Verdict | None:
    """An enum's member, fetched with `getattr`, passes with its class."""
    if sighting.owner is None or not sighting.name.rpartition(".")[2].isupper():
        return None
    if presets := catalog.presets_with(canonical(sighting.owner), rules.presets):
        return Verdict(None, f"a member of a class in preset {presets[0]}")
    for entry in applicable(rules.allow, path):
        if names_exactly(entry, sighting.owner):
            return Verdict(None, f"a member of a class allowed by {cite(entry)}", entry)
    return None


def _why_not(dotted: str, path: str, rules: Rules) -> str:
    for entry in rules.allow:
        if mentions(entry, dotted):
            if not in_scope(entry, path):
                return f"the entry at {cite(entry)} is for other paths"
            if days_left(entry) < 0:
                return f"the entry at {cite(entry)} expired on {entry.expires}"
            return f"the wildcard at {cite(entry)} covers plain names only"
    return ""
