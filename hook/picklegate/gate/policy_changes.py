"""Compare two versions of a repository's policy.

A reviewer is told what the new version permits that the old one did not. If it could fail a file
that passed, every tracked file is checked again. Patterns are compared as text, so both answers
err on the safe side: `runs/a/` in place of `runs/` counts as a change in both directions.
"""

from collections.abc import Iterator

from picklegate.core.names import canonical
from picklegate.core.policy.match import Policies
from picklegate.core.policy.model import Entry, Policy, days_left
from picklegate.results import Notice


def could_fail_a_file(old: Policies, new: Policies) -> bool:
    """Tell whether a change is stricter in some way: whether undoing it would permit something.

    This relies on the judge, in which no entry or preset can fail a file. A preset's rules on how
    its names are used hold whether or not it is on.
    """
    return any(newly_permitted(old=new, new=old))


def newly_permitted(old: Policies, new: Policies) -> Iterator[Notice]:
    """Yield a notice for each thing that `new` permits and `old` did not.

    Both lie over the same base policy, which matters for the presets and the limits in force.
    """
    for preset in sorted(set(new.presets).difference(old.presets)):
        yield _notice(new.own, f"allows the preset {preset}")._replace(preset=preset)
    yield from _new_allow_entries(old, new)
    yield from _new_trust_entries(old.own, new.own)
    yield from _dropped_deny_entries(old.own, new.own)
    yield from _looser_paths(old.own, new.own)
    for key, limit in new.limits._asdict().items():
        if limit > getattr(old.limits, key):
            yield _notice(new.own, f"raises the limit on {key} to {limit}")


def _notice(policy: Policy, what: str, line: int | None = None) -> Notice:
    return Notice("policy-widened", f"the policy now {what}", policy.source, line)


def _new_allow_entries(old: Policies, new: Policies) -> Iterator[Notice]:
    # Unchanged entries are set aside first, or the cost would be the square of their number.
    unchanged = set(map(_without_place, old.own.allow))
    for entry in new.own.allow:
        if _without_place(entry) in unchanged:
            continue
        namesakes = old.allow.named([canonical(entry.name)])
        if not any(_allows_as_much(earlier, entry) for earlier in namesakes):
            notice = _notice(new.own, f"allows {_describe(entry)}", entry.line)
            yield notice._replace(allows=entry)


def _allows_as_much(earlier: Entry, entry: Entry) -> bool:
    # A reason is more than a comment: a dangerous name is admitted only with one.
    gains_a_reason = bool(entry.reason) and not earlier.reason
    return _covers(earlier, entry) and not gains_a_reason


def _new_trust_entries(old: Policy, new: Policy) -> Iterator[Notice]:
    longest: dict[tuple[str, str], float] = {}  # the days left, by path and hash
    for trust in old.trust:
        key = (trust.path, trust.sha256)
        longest[key] = max(days_left(trust), longest.get(key, days_left(trust)))
    for trust in new.trust:
        days_before = longest.get((trust.path, trust.sha256))
        if days_before is None or days_left(trust) > days_before:
            what = f"trusts {trust.path} with sha256 {trust.sha256[:12]}"
            yield _notice(new, what, trust.line)._replace(exempts=trust.path)


def _dropped_deny_entries(old: Policy, new: Policy) -> Iterator[Notice]:
    for entry in old.deny:
        if not any(_covers(kept, entry) for kept in new.deny):
            yield _notice(new, f"stops denying {_describe(entry)}")


def _looser_paths(old: Policy, new: Policy) -> Iterator[Notice]:
    for pattern in _beyond(new.exclude, old.exclude):
        notice = _notice(new, f"excludes {pattern}, where nothing is checked")
        yield notice._replace(exempts=pattern)
    for pattern in _beyond(old.no_pickle, new.no_pickle):
        yield _notice(new, f"stops forbidding pickles in {pattern}")
    for pattern in _beyond(old.weights_only, new.weights_only):
        yield _notice(new, f"stops requiring `weights_only=True` to work in {pattern}")


def _without_place(entry: Entry) -> Entry:
    return entry._replace(source="", line=0)


def _covers(wide: Entry, narrow: Entry) -> bool:
    """Tell whether `wide` holds for the same name, as long and in as many places as `narrow`."""
    if canonical(wide.name) != canonical(narrow.name):
        return False
    if days_left(wide) < days_left(narrow):
        return False
    if not wide.paths:  # It holds everywhere.
        return True
    return bool(narrow.paths) and not _beyond(narrow.paths, wide.paths)


def _beyond(patterns: tuple[str, ...], others: tuple[str, ...]) -> list[str]:
    """Return the patterns by which the first list may match a path that the second does not.

    For `("a/", "b/")` against `("a/", "!a/x")` they are `b/`, which is new, and `a/x`, which is
    no longer taken out.
    """
    added = [each for each in patterns if each not in others and not each.startswith("!")]
    lifted = [each for each in others if each not in patterns and each.startswith("!")]
    # The last pattern that matches decides, so a change of order may lift any negation.
    shared = [each for each in patterns if each in others]
    is_reordered = shared != [each for each in others if each in patterns]
    if is_reordered:
        lifted += [each for each in shared if each.startswith("!")]
    return added + [negation.removeprefix("!") for negation in lifted]


def _describe(entry: Entry) -> str:
    if entry.paths:
        return f"{entry.name} in {', '.join(entry.paths)}"
    return entry.name
