"""Globals and a policy in, findings out. Whatever nothing allows is denied."""

from typing import NamedTuple

from picklegate.core.names import GETATTR, canonical
from picklegate.core.policy import catalog
from picklegate.core.policy.match import (
    Rules,
    applicable,
    in_scope,
    mentions,
    names_exactly,
    wildcard_allows,
)
from picklegate.core.policy.model import Entry, cite, days_left
from picklegate.core.policy.patterns import matches
from picklegate.core.records import Contents, Finding, Rule, Sighting
from picklegate.core.uses import danger_of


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
