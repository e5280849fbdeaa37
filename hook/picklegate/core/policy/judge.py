"""From what was read and a policy to findings. Whatever nothing allows is denied.

A file passes if its reading met no problem and no secret, and each of its globals passes. For one
global, the first of these that applies decides:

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

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from picklegate.core.names import GETATTR, PARTIALS, canonical, is_dunder, public_spelling
from picklegate.core.policy import catalog
from picklegate.core.policy.catalog import Marks
from picklegate.core.policy.danger import UNREVIEWED, danger_of, is_imported_danger, runs_code
from picklegate.core.policy.model import (
    Demand,
    Demands,
    Entry,
    Policies,
    Policy,
    cite,
    days_left,
    wildcards_over,
)
from picklegate.core.records import Cause, Contents, Finding, Rule, Sighting, Use

# What `strict` keeps a repository's policy from letting through.
_GRAVE: set[Rule] = {"dangerous", "irregular", "unresolved", "unreadable", "embedded-code"}
_COULD_HIDE_A_PICKLE: set[Rule] = {"unreadable", "irregular"}
_TORCHSCRIPT = Finding("embedded-code", "it is TorchScript, whose code `torch.jit.load` runs")
_NAMES_OF_OPEN = {"builtins.open", "io.open"}


class Decision(NamedTuple):
    """What becomes of one global."""

    rule: Rule | None  # None: it passes
    detail: str
    entry: Entry | None = None  # the one that decided
    cause: Cause | None = None


# A whole file


def judge(
    contents: Contents,
    path: str,
    policies: Policies,
    demands: Demands,
    for_base: Contents | None = None,
) -> tuple[list[Finding], set[Entry]]:
    """A file's findings under both policies, and the `allow` entries that let something pass.

    `for_base` is a second reading, if the repository's lower limits cut the first one short.
    """
    by_base = _judge_by_base(for_base or contents, path, policies, demands.base)
    by_own: list[Finding] = []
    entries: set[Entry] = set()
    if "no-pickle" in demands.own and contents.has_pickle:
        by_own = [_forbidden(policies.own), *_problems_of_layout(contents)]
    elif demands.own:
        by_own, entries = _judge_names(contents, path, policies)
    if demands.own and contents.secret:
        by_own.append(contents.secret)

    # Say each thing once, and nothing of names where no pickle may be.
    said = {_subject(finding) for finding in by_base}
    is_forbidden = any(finding.rule == "pickle-forbidden" for finding in by_base)
    findings = list(by_base)
    for finding in by_own:
        is_moot = is_forbidden and finding.name is not None
        if not is_moot and _subject(finding) not in said:
            findings.append(finding)
    return findings, entries


def _judge_by_base(
    contents: Contents, path: str, policies: Policies, demands: frozenset[Demand]
) -> list[Finding]:
    """The findings that nothing in the repository's policy can clear."""
    if not demands:
        return []
    binding_rules: set[Rule] = {"denied"}
    if policies.base.strict:
        binding_rules |= _GRAVE
    if "no-pickle" in demands:
        binding_rules |= _COULD_HIDE_A_PICKLE

    findings = []
    if "no-pickle" in demands and contents.has_pickle:
        findings.append(_forbidden(policies.base))
        contents = contents._replace(sightings=())  # its names no longer matter
    by_base_alone, _ = _judge_names(contents, path, policies.floor)
    findings += [finding for finding in by_base_alone if finding.rule in binding_rules]
    if policies.base.strict and contents.is_torchscript:
        findings.append(_TORCHSCRIPT)
    return [finding._replace(from_base=True) for finding in findings]


def _judge_names(
    contents: Contents, path: str, policies: Policies
) -> tuple[list[Finding], set[Entry]]:
    # A global that occurs in several members gets one finding for each rule.
    findings: dict[tuple[Rule, str], Finding] = {}
    entries = set()
    for sighting, decision in decisions(contents, path, policies):
        if decision.rule:
            finding = Finding(
                decision.rule,
                decision.detail,
                sighting.dotted,
                sighting.member,
                sighting.offset,
                cause=decision.cause,
            )
            findings.setdefault((decision.rule, sighting.dotted), finding)
        elif decision.entry:
            entries.add(decision.entry)

    about_names = sorted(findings.values(), key=_gravest_first)
    if _lifts_rules_on_uses(contents, path, policies):
        return [*about_names, *_problems_of_layout(contents)], entries
    return [*about_names, *contents.problems], entries


def _gravest_first(finding: Finding) -> tuple[Rule, bool, str]:
    """A short report shows only the first few findings of each rule."""
    name = finding.name or ""
    return finding.rule, not runs_code(canonical(name, python2=True)), name


def _lifts_rules_on_uses(contents: Contents, path: str, policies: Policies) -> bool:
    for sighting in contents.sightings:
        if danger_of(sighting, policies.presets):
            return True
        # An entry that admits `partial` as dangerous holds, however the file uses it.
        if sighting.canonical in PARTIALS and _admission(sighting, path, policies):
            return True
    return False


def _forbidden(policy: Policy) -> Finding:
    return Finding("pickle-forbidden", f"`no-pickle` in {policy.source} covers this path")


def _problems_of_layout(contents: Contents) -> list[Finding]:
    """The reader's findings that are not about what a pickle does with its globals."""
    return [problem for problem in contents.problems if problem.cause != "use"]


def _subject(finding: Finding) -> object:
    """What a finding is about: its global, or else a kind of problem in one member."""
    return finding.name or (finding.rule, finding.member)


# One name


def decisions(contents: Contents, path: str, policies: Policies) -> list[tuple[Sighting, Decision]]:
    """What becomes of each of a file's globals, including those that pass."""
    uses_are_lifted = _lifts_rules_on_uses(contents, path, policies)
    return [
        (sighting, decide(sighting, path, policies, uses_are_lifted=uses_are_lifted))
        for sighting in contents.sightings
    ]


def decide(
    sighting: Sighting, path: str, policies: Policies, *, uses_are_lifted: bool = False
) -> Decision:
    """What becomes of one global, by the steps at the top of this module."""
    if not sighting.resolved:
        return Decision("unresolved", "")

    danger = danger_of(sighting, policies.presets)
    denial = _denial(sighting, path, policies, is_dangerous=danger is not None)
    if denial:
        return denial

    admission = _admission(sighting, path, policies)
    if danger:
        return admission or _dangerous(sighting, danger, policies)
    if sighting.canonical == GETATTR:
        return Decision(None, "each attribute that it fetches is judged by its own name")
    if sighting.canonical in PARTIALS:
        return admission or Decision(None, "what it wraps is judged by its own name")

    if not uses_are_lifted:
        misuse = _misuse_of(sighting, policies.presets)
        if misuse:
            return Decision("irregular", misuse, cause="use")

    return (
        _allowance(sighting, path, policies)
        or _allowance_as_member(sighting, path, policies)
        or Decision("not-allowed", _why_no_entry_applies(sighting, path, policies))
    )


def _denial(
    sighting: Sighting, path: str, policies: Policies, *, is_dangerous: bool
) -> Decision | None:
    if not policies.deny.all:
        return None
    names = denying_names(sighting, is_dangerous=is_dangerous)
    entry = next(policies.deny.in_force(names, path), None)
    if entry is None:
        return None
    why = f": {entry.reason}" if entry.reason else ""
    return Decision("denied", f"by {cite(entry)}{why}", entry)


def denying_names(sighting: Sighting, *, is_dangerous: bool) -> Iterator[str]:
    """Every name under which a `deny` entry means this global."""
    names = [sighting.canonical, sighting.dotted]
    # An attribute path can walk through a module that another imported: `pkg` and `os.system`.
    attributes = sighting.name.split(".")
    for start in range(len(attributes) - 1):
        names.append(".".join(attributes[start:]))
    spellings = {public_spelling(name) for name in names}
    if spellings & _NAMES_OF_OPEN:
        spellings |= _NAMES_OF_OPEN

    for name in sorted(spellings):
        parts = name.split(".")
        for length in range(len(parts), 1, -1):
            yield ".".join(parts[:length])
            if is_dangerous:
                # People deny `torch.load`, which is pickled as `torch.serialization.load`.
                yield f"{parts[0]}.{parts[length - 1]}"
        yield from wildcards_over(name)


def _admission(sighting: Sighting, path: str, policies: Policies) -> Decision | None:
    """A pass by the only kind of entry that admits a dangerous name."""
    for entry in policies.allow.in_force([sighting.canonical], path):
        if entry.paths and entry.reason:
            return Decision(None, f"allowed by {cite(entry)}", entry)
    return None


def _dangerous(sighting: Sighting, danger: str, policies: Policies) -> Decision:
    detail = f"it {danger}"
    entry = next(policies.allow.named([sighting.canonical]), None)
    if entry and entry.paths and entry.reason:
        detail += f"; {_why_not_in_force(entry)}"
    elif entry:
        detail += f"; {cite(entry)} is not enough without `paths` and a `reason`"
    cause: Cause | None = "unreviewed" if danger.startswith(UNREVIEWED) else None
    return Decision("dangerous", detail, cause=cause)


def _allowance(sighting: Sighting, path: str, policies: Policies) -> Decision | None:
    presets = catalog.presets_with(sighting.canonical, policies.presets)
    if presets:
        return Decision(None, f"preset {presets[0]}")
    for entry in policies.allow.in_force(_allowing_names(sighting), path):
        is_exact = not entry.name.endswith("*")
        if is_exact or wildcard_allows(entry, sighting):
            return Decision(None, f"allowed by {cite(entry)}", entry)
    return None


def wildcard_allows(entry: Entry, sighting: Sighting) -> bool:
    """Whether a name under a wildcard is a plain one, which the package itself likely defines.

    An attribute path, a dunder or a name such as `os` can reach whatever the package imported.
    """
    if not sighting.name.isidentifier() or is_imported_danger(sighting.name):
        return False
    parts_under_star = sighting.dotted.split(".")[entry.name.count(".") :]
    return not any(map(is_dunder, parts_under_star))


def _allowance_as_member(sighting: Sighting, path: str, policies: Policies) -> Decision | None:
    """An enum's member, such as `getattr(Color, "RED")`, passes with its class."""
    looks_like_member = sighting.name.rpartition(".")[2].isupper()
    if sighting.owner is None or not looks_like_member or "bound" in sighting.uses:
        return None
    presets = catalog.presets_with(sighting.owner, policies.presets)
    if presets and sighting.uses <= {"held", "stored"}:
        return Decision(None, f"a member of a class in preset {presets[0]}")
    entry = next(policies.allow.in_force([sighting.owner], path), None)
    if entry:
        return Decision(None, f"a member of a class allowed by {cite(entry)}", entry)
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


# How a name is used


def _misuse_of(sighting: Sighting, presets: Sequence[str]) -> str | None:
    """How a global is used as its library never uses it, going by its marks."""
    uses = sighting.uses
    if "bound" in uses and uses & {"called", "instantiated"}:
        return "it is fetched from an object and called, where ordinary pickles call only globals"

    marks = catalog.marks(sighting.canonical, presets)
    if marks is None:
        return None
    if "called" in uses and not marks.called:
        return "it is called, where its library only stores it or restores its state"
    if "stored" in uses and marks.function:
        return "it is stored as a value, where its library only calls it"
    if uses & _forbidden_mutations(marks):
        return "what it makes is changed afterwards in a way that its library never does"

    for position, argument in sorted(sighting.handed, key=str):
        if not _fits(sighting.canonical, marks, position, argument, presets):
            return f"it is handed {argument or 'an object'}, where its library never puts that"
    return None


def _forbidden_mutations(marks: Marks) -> set[Use]:
    forbidden: set[Use] = set()
    if marks.is_default:
        if not (marks.state or marks.attributes):
            forbidden.add("given-state")
        if not marks.items:
            forbidden.update(["given-items", "appended"])
    elif marks.sealed and marks.called:
        forbidden.update(["given-state", "appended"])
    elif marks.sealed:
        # A dict whose items are also its attributes. It is created bare and filled.
        forbidden.add("hooked")
    return forbidden


def _fits(
    helper: str, marks: Marks, position: int, argument: str | None, presets: Sequence[str]
) -> bool:
    """Whether a helper may be handed this global, or an object, in this position."""
    is_called = position in marks.calls
    if argument is None:
        return not is_called
    if not is_called and position not in marks.takes:
        return False

    argument_marks = catalog.marks(argument, presets)
    if argument_marks is None:
        return True  # it needs an entry, which vouches for it

    kind = marks.calls.get(position) or marks.takes.get(position)
    if kind and argument_marks.is_default:
        return argument_marks.kind == kind
    if not is_called:
        return not argument_marks.function
    # A helper calls only what belongs to its own library. It would hand back the shared result of
    # a sealed name without that seal.
    is_same_library = argument.partition(".")[0] == helper.partition(".")[0]
    return is_same_library and argument_marks.called and not argument_marks.sealed
