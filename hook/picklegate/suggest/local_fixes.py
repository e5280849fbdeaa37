"""From a report's findings to its fixes. Each fix works if it is followed to the letter.

A finding's own fixes come best first: a preset, a conversion, an entry, doing without the file, and
last of all `trust`. Where one command can do the like for many files, the report also gets that
shared fix, with a preview. It acts on just the files that its preview stands for.
"""

import glob
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from picklegate.convert.inputs import Files
from picklegate.convert.offers import Adviser, Offer
from picklegate.core.policy.model import Entry, Policy, Trust
from picklegate.core.records import Finding
from picklegate.escape import option_words
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.policy_editing import edit
from picklegate.policy_editing.patterns import anchored, lasting_pattern, literal_pattern
from picklegate.prose import counted
from picklegate.report.fixes import Failure, Fix, Fixes
from picklegate.report.wording import ABOUT_PRESETS, rank
from picklegate.results import OFFLINE, Access, Report, Verdict
from picklegate.shell import Shell
from picklegate.sources import disk
from picklegate.suggest import sentences
from picklegate.suggest.entries import (
    TORCHSCRIPT_CLASSES,
    Additions,
    Permission,
    calls_for_trust,
    for_fix,
    for_one_command,
    hash_to_trust,
    held_back,
    imitated_package,
    permissions_by_path,
)
from picklegate.suggest.fetching import fetches
from picklegate.suggest.places import Place, convert_command, may_edit_policy, place_of
from picklegate.swap.plan import Swap, plan_swaps

_FEW_PATHS = 8
_LONGEST_LIST_OF_PATHS = 7000  # cmd.exe takes a line of 8,191 characters
# Under these rules the file has to change, so a conversion is the way if there is one.
_ASKING_FOR_CONVERSION = ("pickle-forbidden", "weights-only", "secret")

_Items = Mapping[str, Sequence[edit.Item]]  # to add to the policy, by key


def suggest(project: Project, scope: Scope, report: Report, access: Access = OFFLINE) -> Fixes:
    """The fixes for a report. `scope` and `access` are those that its check was asked for."""
    if not report.failed:
        return Fixes()
    return _Suggester(project, scope, report, access).fixes()


class _Suggester:
    def __init__(self, project: Project, scope: Scope, report: Report, access: Access) -> None:
        self._project = project
        self._scope = scope
        self._report = report
        self._access = access
        self._shell = Shell(project)
        self._may_edit_policy = may_edit_policy(project)
        self._failed = {file.path: file for file in report.failed}
        self._places = {file.path: place_of(project, file) for file in report.failed}

        self._permissions = permissions_by_path(project, report)
        self._additions = for_fix(report.failed, self._permissions)
        with_functions = [
            file
            for file in report.failed
            if held_back(self._permissions[file.path]) == {"function"}
        ]
        self._with_functions = for_one_command(with_functions, self._permissions)

        self._hints: dict[str, list[str]] = {path: [] for path in self._failed}
        self._offers: dict[str, Offer | None] = {}  # each file's best conversion
        self._swaps: dict[str, Swap] = {}  # what `fix --convert` would do, by each pickle's path
        self._try_conversions()
        self._has_two_ways = not self._swaps.keys().isdisjoint(self._additions.paths)

        missing = [file for file in report.failed if _fails_under(file, "content-missing")]
        self._fetches, self._shared_fetches = fetches(project, scope.view, missing)

    def fixes(self) -> Fixes:
        failures = {path: self._failure(file) for path, file in self._failed.items()}
        own_fixes = [fix for failure in failures.values() for fix in failure.all_fixes]
        edits = list(self._shared_edits(own_fixes))
        conversions = list(self._shared_conversion())
        shared = (*self._shared_fetches, *edits, *conversions)
        offered = [*shared, *(fix for fix in own_fixes if not fix.is_covered)]
        notes = self._notes(offered, runs_fix=bool(edits or conversions))
        return Fixes(failures, shared, tuple(notes))

    def _try_conversions(self) -> None:
        project = self._project
        adviser = Adviser(Files(project.repository, project.root, self._scope.view))
        # A stale pickle has its own two ways out, and the choice between them is a person's.
        files = [each for each in self._report.failed if not _fails_under(each, "stale-conversion")]
        for file in files:
            hints, offer = adviser.advise(file, is_own=self._places[file.path].is_own)
            self._hints[file.path] += hints
            self._offers[file.path] = offer

        convertible = [
            file
            for file in files
            if self._offers[file.path] and self._places[file.path].kind == "own"
        ]
        if not convertible or project.repository is None:
            return
        plan = plan_swaps(project, convertible, adviser)
        self._swaps = {path: swap for swap in plan.swaps for path in swap.offer.inputs}
        for obstacle in plan.obstacles:
            for path in self._failed.keys() & obstacle.inputs:
                self._hints[path].append(f"It cannot be replaced here: {obstacle.cause}.")
                # A link can still make way for a copy that `convert` writes beside it.
                if not disk.is_link(project.location(path)):
                    self._offers[path] = None

    # The fixes for one file

    def _failure(self, file: Verdict) -> Failure:
        permitted = self._permissions[file.path]
        sha256 = hash_to_trust(file)
        may_edit_policy = self._may_edit_policy and not file.awaits_policy
        fixes = {}
        ordinary = set()
        for finding, found in self._fixes_by_finding(file, sha256):
            permission = permitted.get(finding)
            remarked = self._with_remarks(finding, permission)
            fixes[remarked] = tuple(fix for fix in found if may_edit_policy or not fix.policy)
            if permission and permission.preset:
                ordinary.add(remarked)

        called = {each.dotted for each in file.contents.sightings if "called" in each.uses}
        worst_first = sorted(fixes, key=lambda each: (rank(each), each.name not in called))
        hints = (*sentences.hints(file, self._report.policies, sha256), *self._hints[file.path])
        return Failure(file.path, worst_first, fixes, frozenset(ordinary), hints)

    def _with_remarks(self, finding: Finding, permission: Permission | None) -> Finding:
        details = [finding.detail]
        if permission:
            details += permission.remarks
        elif finding.rule == "not-allowed" and finding.name:
            imitated = imitated_package(finding.name, self._report.policies)
            if imitated:
                details.append(sentences.looks_like(imitated))
        return finding._replace(detail="; ".join(filter(None, details)))

    def _fixes_by_finding(
        self, file: Verdict, sha256: str | None
    ) -> Iterator[tuple[Finding, list[Fix]]]:
        place = self._places[file.path]
        # These are the same for each of the file's findings.
        is_stale = _fails_under(file, "stale-conversion")
        conversion = self._conversion(file, place)
        whole_file = self._allow_whole_file(file)
        removal = self._removal(file, place)
        trust = self._trust(file, sha256) if sha256 else None

        for finding in file.findings:
            permission = self._permissions[file.path].get(finding)
            found: list[Fix | None] = []
            if finding.rule == "content-missing":
                found.append(self._fetches[file.path])
            elif is_stale:
                found += self._ways_out_of_stale_conversion(file.path)
            elif place.kind == "venv" and not finding.from_base:
                policy = _as_data({"exclude": [_folder_pattern(place)]})
                found.append(Fix("exclude", sentences.EXCLUDE, policy=policy, is_covered=True))
            else:
                allow = self._allow(finding, permission, whole_file) if permission else None
                if permission and permission.preset:
                    found.append(self._preset(permission.preset))
                found += [conversion, allow]
                if allow is None or finding.rule == "dangerous":
                    found.append(removal)
                if calls_for_trust(finding):
                    found.append(trust)
            yield finding, [fix for fix in found if fix]

    def _ways_out_of_stale_conversion(self, path: str) -> Iterator[Fix]:
        pickle = self._shell.argument(path)
        converting = self._fix_command("--convert", pickle)
        yield Fix("convert", sentences.REPLACE_CONVERSION, (converting,))
        moving = self._fix_command("--set-aside", pickle)
        yield Fix("remove", sentences.SET_ASIDE, (moving,))

    def _preset(self, preset: str) -> Fix:
        fix = self._addition(f"Turn on the `{preset}` preset.", [preset])
        return fix._replace(kind="preset", is_covered=True)

    def _allow(
        self, finding: Finding, permission: Permission, whole_file: Fix | None
    ) -> Fix | None:
        entry = permission.entry
        if permission.held_back == "expired":
            is_dangerous = finding.rule == "dangerous"
            return self._addition(sentences.RENEW, entries=[entry], is_dangerous=is_dangerous)
        if permission.held_back:
            return whole_file
        description = sentences.ALLOW
        if entry.name == TORCHSCRIPT_CLASSES:
            description = sentences.ALLOW_TORCHSCRIPT
        return self._addition(description, entries=[entry])._replace(is_covered=True)

    def _allow_whole_file(self, file: Verdict) -> Fix | None:
        """One `allow` command for all of a file's names, since `fix` will add none of them."""
        if not held_back(self._permissions[file.path]):
            return None
        presets, entries, paths = for_one_command([file], self._permissions)
        if not paths:
            return None
        if _fails_under(file, "dangerous"):
            entries = [entry._replace(reason=sentences.REVIEWED) for entry in entries]
            return self._addition(sentences.ALLOW_DANGEROUS, presets, entries, is_dangerous=True)
        fix = self._addition(sentences.ALLOW_FUNCTIONS, presets, entries)
        return fix._replace(is_covered=file.path in self._with_functions.paths)

    def _addition(
        self,
        description: str,
        presets: Sequence[str] = (),
        entries: Sequence[Entry] = (),
        *,
        is_dangerous: bool = False,
    ) -> Fix:
        """An addition to the policy and its `allow` command. The entries differ only in name."""
        words = [entry.name for entry in entries]
        if is_dangerous:
            words.append("--dangerous")
        if entries:
            words += _entry_options(entries[0])
        for preset in presets:
            words += ["--preset", preset]
        command = self._shell.edit_policy("allow", *words)
        return Fix(
            "allow", description, (command,), _as_data({"presets": presets, "allow": entries})
        )

    def _trust(self, file: Verdict, sha256: str) -> Fix:
        words = [self._shell.argument(file.path), "--reason", sentences.REVIEWED]
        # `trust` hashes the file on disk, which may not be the version that was checked.
        may_differ = self._scope.view.is_recorded or file.dvc_pointer
        if may_differ and self._project.disk_view().sha256(file.path) != sha256:
            words += ["--sha256", sha256]
        entry = Trust(literal_pattern(file.path), sha256, sentences.REVIEWED)
        command = self._shell.edit_policy("trust", *words)
        return Fix("trust", sentences.TRUST, (command,), _as_data({"trust": [entry]}))

    def _conversion(self, file: Verdict, place: Place) -> Fix | None:
        offer = self._offers.get(file.path)
        if offer is None:
            return None
        description = f"Convert it: {offer.why}."
        if offer.covers != "everything":
            description += " Keep the original too."
        is_swapped = file.path in self._swaps

        # Only `fix --convert` keeps what it replaces, so only it may write over a file.
        would_replace = offer.in_the_way or (offer.is_in_place and not offer.is_drop_in)
        if is_swapped and would_replace:
            command = self._fix_command("--convert", self._shell.argument(offer.path))
            return Fix("convert", description, (command,), is_covered=True)

        is_here = self._scope.view.commit or os.path.lexists(self._project.location(offer.path))
        if offer.in_the_way or not is_here:
            return None
        command = convert_command(self._project, self._shell, offer, place)
        return Fix("convert", description, (command,), is_covered=is_swapped)

    def _removal(self, file: Verdict, place: Place) -> Fix:
        finding = min(file.findings, key=rank)
        command = None
        if finding.cause != "dvc-pointer":  # which has to stay, or its outputs would be lost
            command = self._shell.untrack(file.path)
        description = sentences.removing(finding, place, is_in_git=bool(command))
        is_covered = finding.rule in _ASKING_FOR_CONVERSION and file.path in self._swaps
        return Fix("remove", description, (command,) if command else (), is_covered=is_covered)

    # The fixes that files share

    def _shared_edits(self, own_fixes: Sequence[Fix]) -> Iterator[Fix]:
        if not self._may_edit_policy:
            return
        if any(fix.kind == "exclude" for fix in own_fixes):
            installed = [place for place in self._places.values() if place.kind == "venv"]
            patterns = sorted(set(map(_folder_pattern, installed)))
            paste = _paste(self._report.policies.own, {"exclude": patterns})
            yield Fix("exclude", sentences.EXCLUDE_ALL, paste=paste)

        presets, entries, paths = self._with_functions
        if paths:
            yield self._addition(sentences.ALLOW_FUNCTIONS, presets, entries)
        if self._additions.paths:
            yield self._fix(self._additions)

    def _fix(self, additions: Additions) -> Fix:
        """The `picklegate fix` that makes these additions."""
        options = []
        if self._access.fetch != "none" and any(file.sha256 for file in self._report.files):
            options.append("--fetch")
        if self._scope.arguments is not None:
            if self._access.allow_missing:
                options.append("--allow-missing")
            commands = [self._fix_command(*self._scope.arguments, *options)]
        else:
            commands = self._fix_naming(additions.paths, options)
        items: _Items = {"presets": additions.presets, "allow": additions.entries}
        return Fix(
            "allow",
            sentences.EITHER_KEEP if self._has_two_ways else sentences.ALLOW_ALL,
            tuple(commands),
            _as_data(items),
            preview=tuple(edit.additions(additions.presets, additions.entries)),
            paste=_paste(self._report.policies.own, items),
        )

    def _shared_conversion(self) -> Iterator[Fix]:
        # The shards of a model share a swap, and any of them stands for all.
        swaps = {swap.offer.inputs[0]: swap for swap in self._swaps.values()}
        if not swaps:
            return
        kinds = Counter(
            (swap.summary, swap.offer.why, bool(swap.outdated)) for swap in swaps.values()
        )
        preview = []
        for (summary, why, replaces_earlier), count in kinds.most_common():
            if replaces_earlier:
                summary += ", in place of an earlier one"
            preview.append(f"{summary} ({counted(count, 'file')}; {why})")
        # The files are named, since the bare command also converts those that pass.
        commands = self._fix_naming(list(swaps), ["--convert"])
        description = sentences.OR_REPLACE if self._has_two_ways else sentences.CONVERT_ALL
        yield Fix("convert", description, tuple(commands), preview=tuple(preview))

    def _fix_naming(self, paths: Sequence[str], options: Sequence[str]) -> list[str]:
        """`picklegate fix` for just these files, in as many commands as their paths take."""
        batches: list[list[str]] = []
        room = 0
        for path in _abridged(self._project, list(map(self._path_to_name, paths))):
            argument = self._shell.argument(path)
            if len(argument) >= room:
                batches.append([])
                room = _LONGEST_LIST_OF_PATHS
            batches[-1].append(argument)
            room -= len(f' "{argument}"')
        return [self._fix_command(*options, *batch) for batch in batches]

    def _path_to_name(self, path: str) -> str:
        """An output that is only in DVC's cache is reached through its pointer."""
        file = self._failed.get(path)
        if file and file.dvc_pointer and disk.is_absent(self._project.location(path)):
            return file.dvc_pointer
        return path

    def _fix_command(self, *words: str) -> str:
        if self._foreign_base:
            # Without it `fix` would find nothing to do. With it, `fix` says what it lacks.
            words += ("--base-policy", self._shell.argument(self._foreign_base.source))
        return self._shell.edit_policy("fix", *words)

    @cached_property
    def _foreign_base(self) -> Policy | None:
        """In CI, a base policy that whoever reads the report may not have."""
        base = self._report.policies.base
        is_in_ci = os.environ.get("CI") or os.environ.get("GITHUB_ACTIONS")
        if is_in_ci and base.text and not self._shell.is_tracked(base.source):
            return base
        return None

    def _notes(self, offered: Sequence[Fix], *, runs_fix: bool) -> Iterator[str]:
        """What to know before following any of the fixes that the report shows."""
        edits = [fix.policy for fix in offered if fix.policy]
        if any("presets" in each for each in edits):
            yield ABOUT_PRESETS
        if edits and self._report.policy_ref:
            yield sentences.about_policy_ref(self._report.policy_ref)

        has_ordinary_names = any(
            each.preset for permitted in self._permissions.values() for each in permitted.values()
        )
        if has_ordinary_names and not self._may_edit_policy:
            yield sentences.ABOUT_ORDINARY_NAMES
        if runs_fix and self._foreign_base:
            yield sentences.about_base_policy_elsewhere(self._foreign_base)


def _fails_under(file: Verdict, rule: str) -> bool:
    return any(finding.rule == rule for finding in file.findings)


def _abridged(project: Project, paths: Sequence[str]) -> Iterator[str]:
    """Put a pattern in the place of a run's many like files, if it matches no other on disk."""
    alike: dict[str, set[str]] = {}
    for path in paths:
        alike.setdefault(lasting_pattern(path).lstrip("/"), set()).add(path)
    for pattern, group in alike.items():
        matches = glob.iglob(pattern, root_dir=project.root)
        if len(group) > _FEW_PATHS and group == {each.replace(os.sep, "/") for each in matches}:
            yield pattern
        else:
            yield from sorted(group)


def _entry_options(entry: Entry) -> list[str]:
    """The options that make `allow` write an entry's paths, reason and last day."""
    words = []
    for pattern in entry.paths:
        # Git Bash rewrites an argument that starts with `/`, so `allow` takes `./` for that.
        if pattern.startswith("/"):
            pattern = "." + pattern
        words += option_words("--path", pattern)
    if entry.reason:
        words += option_words("--reason", entry.reason)
    if entry.expires:
        words += ["--expires", entry.expires]
    return words


def _folder_pattern(place: Place) -> str:
    return anchored(literal_pattern(place.folder)) + "/"


def _as_data(items: _Items) -> dict[str, list[object]]:
    return {key: list(map(edit.as_data, each)) for key, each in items.items() if each}


def _paste(policy: Policy, items: _Items) -> tuple[str, ...]:
    wanted = {key: each for key, each in items.items() if each}
    return tuple(edit.lines_to_paste(policy.text or "", policy.source, wanted))
