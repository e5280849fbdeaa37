"""What a change to the policy does: what it newly permits, and whether it could fail a file."""

from collections.abc import Iterator

from picklegate.core.names import canonical
from picklegate.core.policy.match import Policies
from picklegate.core.policy.model import Entry, Policy, Trust, days_left
from picklegate.core.records import Limits
from picklegate.results import Notice

_WARNING_DAYS = 14


def could_fail_a_file(old: Policy, new: Policy) -> bool:
    # A change is stricter in some way exactly when undoing it would permit something.
    return any(newly_permitted(new, old))


def newly_permitted(old: Policy, new: Policy) -> Iterator[Notice]:
    def notice(what: str, line: int = 0, exempts: str | None = None) -> Notice:
        return Notice("policy-widened", f"the policy now {what}", new.source, line or None, exempts)

    before = Policies(old)
    for preset in sorted(set(Policies(new).presets).difference(before.presets)):
        yield notice(f"allows the preset {preset}")
    # Unchanged entries are set aside first, or the cost would be the square of their number.
    unchanged = {each[:4] for each in (*old.allow, *old.trust)}
    for entry in (each for each in new.allow if each[:4] not in unchanged):
        namesakes = before.allow.named([canonical(entry.name)])
        if not any(
            _covers(each, entry) and (each.reason or not entry.reason) for each in namesakes
        ):
            yield notice(f"allows {_describe(entry)}", entry.line)
    for trust in (each for each in new.trust if each[:4] not in unchanged):
        if not any(other[:2] == trust[:2] and _outlasts(other, trust) for other in old.trust):
            yield notice(
                f"trusts {trust.path} with sha256 {trust.sha256[:12]}", trust.line, trust.path
            )
    for entry in old.deny:
        if not any(_covers(other, entry) for other in new.deny):
            yield notice(f"stops denying {_describe(entry)}")
    for pattern in _matching_more(old.exclude, new.exclude):
        yield notice(f"excludes {pattern}, where nothing is checked", 0, pattern)
    for pattern in _matching_more(new.no_pickle, old.no_pickle):
        yield notice(f"stops forbidding pickles in {pattern}")
    for key, was, now in zip(
        Limits._fields, Limits(**old.limits), Limits(**new.limits), strict=True
    ):
        if now > was:
            yield notice(f"raises the limit on {key} to {now}")


def expiring(policy: Policy) -> Iterator[Notice]:
    entries: tuple[Entry | Trust, ...] = (*policy.allow, *policy.deny, *policy.trust)
    for entry in entries:
        if 0 <= days_left(entry) <= _WARNING_DAYS:
            message = f"the entry for {entry[0]} expires on {entry.expires}"
            yield Notice("expiring", message, entry.source, entry.line)


def _outlasts(wide: Entry | Trust, narrow: Entry | Trust) -> bool:
    return days_left(wide) >= days_left(narrow)


def _covers(wide: Entry, narrow: Entry) -> bool:
    if canonical(wide.name) != canonical(narrow.name) or not _outlasts(wide, narrow):
        return False
    return not wide.paths or bool(narrow.paths and not _matching_more(wide.paths, narrow.paths))


def _matching_more(old: tuple[str, ...], new: tuple[str, ...]) -> list[str]:
    """The patterns through which `new` may match a path that `old` does not."""
    more = [pattern for pattern in new if pattern not in old and pattern[0] != "!"]
    more += [pattern[1:] for pattern in old if pattern not in new and pattern[0] == "!"]
    kept = [pattern for pattern in new if pattern in old]
    # With a negation in the list, the order decides.
    if kept != [pattern for pattern in old if pattern in new]:
        more += [pattern[1:] for pattern in kept if pattern[0] == "!"]
    return more


def _describe(entry: Entry) -> str:
    return entry.name + (f" in {', '.join(entry.paths)}" if entry.paths else "")
