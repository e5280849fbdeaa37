"""From a report's findings to its fixes. Each fix works if it is followed to the letter.

A finding's own fixes come best first: a preset, a conversion, an entry, doing without the file, and
last of all `trust`. Where one command can do the like for many files, the report also gets that
shared fix, with a preview. It acts on just the files that its preview stands for.
"""

import glob
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from picklegate.convert.inputs import Files
from picklegate.convert.offers import Adviser, Offer
from picklegate.core.policy.model import Entry, Trust
from picklegate.core.records import Finding
from picklegate.escape import option_words
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.policy_editing import edit
from picklegate.policy_editing.patterns import anchored, lasting_pattern, literal_pattern
from picklegate.prose import counted
from picklegate.report.fixes import Failure, Fix, Fixes
from picklegate.report.totals import abbreviated
from picklegate.report.wording import ABOUT_PRESETS, rank
from picklegate.results import OFFLINE, Access, Report, Verdict
from picklegate.shell import Shell
from picklegate.sources import disk
from picklegate.suggest import entries, homes, sentences
from picklegate.suggest.entries import REVIEWED, Additions, Permission
from picklegate.suggest.fetching import fetches
from picklegate.swap.plan import Swap, plan_swaps

_FEW_PATHS = 8
_LONGEST_LIST_OF_PATHS = 7000  # cmd.exe takes a line of 8,191 characters
# Under these rules the file has to change, so a conversion is the way if there is one.
_ASKING_FOR_CONVERSION = ("pickle-forbidden", "weights-only", "secret")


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
        self._may_edit_policy = homes.may_edit_policy(project)
        self._failed = {file.path: file for file in report.failed}
        self._homes = {file.path: homes.home_of(project, file) for file in report.failed}
        self._permissions = entries.permissions_by_path(project, report)

        # Whoever reads the report of a CI job may not have its base policy.
        base = report.policies.base
        is_in_ci = os.environ.get("CI") or os.environ.get("GITHUB_ACTIONS")
        self._names_base = is_in_ci and base.text and not self._shell.is_tracked(base.source)

        with_functions = [
            file
            for file in report.failed
            if entries.held_back(self._permissions[file.path]) == {"function"}
        ]
        self._functions = entries.combined(with_functions, self._permissions, for_allow=True)

        self._hints: dict[str, list[str]] = {path: [] for path in self._failed}
        self._offers: dict[str, Offer | None] = {}  # each file's best conversion
        self._swaps: dict[str, Swap] = {}  # what `fix --convert` would do, by each pickle's path
        stale = [file for file in report.failed if "stale-conversion" in _rules(file)]
        self._ways_out = self._out_of_stale_conversions(stale) if stale else {}
        self._try_conversions()

        missing = [file for file in report.failed if "content-missing" in _rules(file)]
        self._fetches, self._shared_fetches = fetches(project, scope.view, missing)

    def _out_of_stale_conversions(self, files: Sequence[Verdict]) -> dict[str, list[Fix]]:
        """Each pickle's two ways out. No shared fix takes either, since a person must choose."""
        on_disk = Files(self._project.repository, self._project.root)
        swaps = self._plan(files, Adviser(on_disk, is_thorough=True))
        ways_out = {}
        for file in files:
            if disk.is_link(on_disk.location(file.path)):  # `fix` moves no link.
                ways_out[file.path] = [Fix("remove", sentences.MOVE_LINK)]
                continue
            # Each command takes all the shards of a model.
            model = self._shell.argument(on_disk.find_index(file.path) or file.path)
            moving = self._fix_command("--set-aside", model)
            ways = [Fix("remove", sentences.SET_ASIDE, (moving,))]
            if file.path in swaps:
                converting = self._fix_command("--convert", model)
                ways.insert(0, Fix("convert", sentences.REPLACE_CONVERSION, (converting,)))
            ways_out[file.path] = ways
        return ways_out

    def _try_conversions(self) -> None:
        project = self._project
        adviser = Adviser(Files(project.repository, project.root, self._scope.view))
        convertible = []
        for path, file in self._failed.items():
            if path in self._ways_out:
                continue
            hints, self._offers[path] = adviser.advise(file, is_own=self._homes[path].is_own)
            self._hints[path] += hints
            if self._offers[path] and self._homes[path].kind == "own":
                convertible.append(file)
        if convertible and project.repository:
            self._swaps = self._plan(convertible, adviser)

    def _plan(self, files: Sequence[Verdict], adviser: Adviser) -> dict[str, Swap]:
        """What `fix --convert` would do. A file that it would refuse gets a hint, and no offer."""
        plan = plan_swaps(self._project, files, adviser)
        for obstacle in plan.obstacles:
            for path in self._failed.keys() & obstacle.inputs:
                self._hints[path].append(f"It cannot be replaced here: {obstacle.cause}.")
                # A link can still make way for a copy that `convert` writes beside it.
                if not disk.is_link(self._project.location(path)):
                    self._offers[path] = None
        return {path: swap for swap in plan.swaps for path in swap.offer.inputs}

    def fixes(self) -> Fixes:
        failures = {path: self._failure(file) for path, file in self._failed.items()}
        own_fixes = [fix for failure in failures.values() for fix in failure.all_fixes]
        shared = list(self._shared_fixes(own_fixes))
        shown = [*shared, *(fix for fix in own_fixes if not fix.is_covered)]
        edits = [fix.policy for fix in shown if fix.policy]

        notes = []
        if any("presets" in each for each in edits):
            notes.append(ABOUT_PRESETS)
        if edits and self._report.policy_ref:
            notes.append(sentences.ABOUT_POLICY_REF.format(abbreviated(self._report.policy_ref)))
        if not self._may_edit_policy and any(each.ordinary for each in failures.values()):
            notes.append(sentences.ABOUT_ORDINARY_NAMES)
        if shared and self._names_base:
            notes.append(sentences.ABOUT_BASE_POLICY.format(self._report.policies.base.source))
        return Fixes(failures, (*self._shared_fetches, *shared), tuple(notes))

    # The fixes for one file

    def _failure(self, file: Verdict) -> Failure:
        policies = self._report.policies
        sha256 = entries.hash_to_trust(file)
        may_edit_policy = self._may_edit_policy and not file.awaits_policy
        fixes = {}
        ordinary = set()
        for finding, found in self._fixes_by_finding(file, sha256):
            permission = self._permissions[file.path].get(finding)
            remarks = permission.remarks if permission else entries.why_no_entry(finding, policies)
            remarked = finding._replace(detail="; ".join(filter(None, [finding.detail, *remarks])))
            fixes[remarked] = tuple(
                fix for fix in found if fix and (may_edit_policy or not fix.policy)
            )
            if permission and permission.preset:
                ordinary.add(remarked)

        called = {each.dotted for each in file.contents.sightings if "called" in each.uses}
        worst_first = sorted(fixes, key=lambda each: (rank(each), each.name not in called))
        hints = (*sentences.hints(file, policies, sha256), *self._hints[file.path])
        return Failure(file.path, worst_first, fixes, frozenset(ordinary), hints)

    def _fixes_by_finding(
        self, file: Verdict, sha256: str | None
    ) -> Iterator[tuple[Finding, Sequence[Fix | None]]]:
        # These are the same for each of the file's findings.
        conversion = self._conversion(file)
        whole_file = self._allow_whole_file(file)
        removal = self._removal(file)
        trust = self._trust(file, sha256) if sha256 else None

        for finding in file.findings:
            if finding.rule == "content-missing":
                yield finding, [self._fetches[file.path]]
            elif file.path in self._ways_out:
                yield finding, self._ways_out[file.path]
            elif self._homes[file.path].kind == "venv" and not finding.from_base:
                policy = _as_data(exclude=[_folder_pattern(self._homes[file.path])])
                yield finding, [Fix("exclude", sentences.EXCLUDE, (), policy, is_covered=True)]
            else:
                permission = self._permissions[file.path].get(finding)
                preset, allow = self._preset_and_entry(finding, permission, whole_file)
                found = [preset, conversion, allow]
                if allow is None or finding.rule == "dangerous":
                    found.append(removal)
                if entries.calls_for_trust(finding):
                    found.append(trust)
                yield finding, found

    def _preset_and_entry(
        self, finding: Finding, permission: Permission | None, whole_file: Fix | None
    ) -> tuple[Fix | None, Fix | None]:
        if permission is None:
            return None, None
        entry = permission.entry
        if permission.held_back == "expired":
            is_dangerous = finding.rule == "dangerous"
            return None, self._allow(sentences.RENEW, [], [entry], is_dangerous=is_dangerous)
        if permission.held_back:
            return None, whole_file

        preset = None
        if permission.preset:
            preset = self._allow(f"Turn on the `{permission.preset}` preset.", [permission.preset])
            preset = preset._replace(kind="preset", is_covered=True)
        return preset, self._allow(sentences.ALLOW, [], [entry])._replace(is_covered=True)

    def _allow_whole_file(self, file: Verdict) -> Fix | None:
        """One `allow` command for all of a file's names, since `fix` will add none of them."""
        if not entries.held_back(self._permissions[file.path]):
            return None
        presets, needed, paths = entries.combined([file], self._permissions, for_allow=True)
        if not paths:
            return None
        if "dangerous" in _rules(file):
            needed = [entry._replace(reason=REVIEWED) for entry in needed]
            return self._allow(sentences.ALLOW_DANGEROUS, presets, needed, is_dangerous=True)
        fix = self._allow(sentences.ALLOW_FUNCTIONS, presets, needed)
        return fix._replace(is_covered=file.path in self._functions.paths)

    def _allow(
        self,
        description: str,
        presets: Sequence[str],
        alike: Sequence[Entry] = (),
        *,
        is_dangerous: bool = False,
    ) -> Fix:
        """The `allow` command for some presets, and for entries that differ only in name."""
        words = [entry.name for entry in alike]
        if is_dangerous:
            words.append("--dangerous")
        if alike:
            words += _entry_options(alike[0])
        for preset in presets:
            words += ["--preset", preset]
        command = self._shell.edit_policy("allow", *words)
        return Fix("allow", description, (command,), _as_data(presets=presets, allow=alike))

    def _trust(self, file: Verdict, sha256: str) -> Fix:
        words = [self._shell.argument(file.path), "--reason", REVIEWED]
        # `trust` hashes the file on disk, which may not be the version that was checked.
        may_differ = self._scope.view.is_recorded or file.dvc_pointer
        if may_differ and self._project.disk_view().sha256(file.path) != sha256:
            words += ["--sha256", sha256]
        entry = Trust(literal_pattern(file.path), sha256, REVIEWED)
        command = self._shell.edit_policy("trust", *words)
        return Fix("trust", sentences.TRUST, (command,), _as_data(trust=[entry]))

    def _conversion(self, file: Verdict) -> Fix | None:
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
        command = homes.convert_command(self._project, self._shell, offer, self._homes[file.path])
        return Fix("convert", description, (command,), is_covered=is_swapped)

    def _removal(self, file: Verdict) -> Fix:
        finding = min(file.findings, key=rank)
        command = None
        if finding.cause != "dvc-pointer":  # which has to stay, or its outputs would be lost
            command = self._shell.untrack(file.path)
        description = sentences.removing(finding, self._homes[file.path], is_in_git=bool(command))
        is_covered = finding.rule in _ASKING_FOR_CONVERSION and file.path in self._swaps
        return Fix("remove", description, (command,) if command else (), is_covered=is_covered)

    # The fixes that files share

    def _shared_fixes(self, own_fixes: Sequence[Fix]) -> Iterator[Fix]:
        if any(fix.kind == "exclude" for fix in own_fixes):
            installed = [home for home in self._homes.values() if home.kind == "venv"]
            patterns = sorted(set(map(_folder_pattern, installed)))
            yield Fix("exclude", sentences.EXCLUDE_ALL, paste=self._paste(exclude=patterns))

        additions = entries.for_fix(self._report, self._permissions)
        keeping, replacing = "If you expected these names:", "To replace the pickles:"
        if self._swaps.keys() & additions.paths:
            keeping, replacing = "Either keep the pickles:", "Or replace them:"

        if self._functions.paths and self._may_edit_policy:
            presets, needed, _ = self._functions
            yield self._allow(sentences.ALLOW_FUNCTIONS, presets, needed)
        if additions.paths and self._may_edit_policy:
            yield self._fix(keeping, additions)
        if self._swaps:
            yield self._fix_convert(replacing)

    def _fix(self, description: str, additions: Additions) -> Fix:
        """The `picklegate fix` that makes these additions."""
        presets, needed, paths = additions
        options = []
        if self._access.fetch != "none" and any(file.sha256 for file in self._report.files):
            options.append("--fetch")
        if self._scope.arguments is None:
            commands = self._fix_naming(paths, options)
        else:
            if self._access.allow_missing:
                options.append("--allow-missing")
            commands = (self._fix_command(*self._scope.arguments, *options),)
        return Fix(
            "allow",
            description,
            commands,
            _as_data(presets=presets, allow=needed),
            preview=tuple(edit.additions(presets, needed)),
            paste=self._paste(presets=presets, allow=needed),
        )

    def _fix_convert(self, description: str) -> Fix:
        # The shards of a model share a swap, and any of them stands for all.
        swaps = {swap.offer.inputs[0]: swap for swap in self._swaps.values()}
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
        return Fix("convert", description, commands, preview=tuple(preview))

    def _fix_naming(self, paths: Sequence[str], options: Sequence[str]) -> tuple[str, ...]:
        """`picklegate fix` for just these files, in as many commands as their paths take."""
        batches: list[list[str]] = []
        room = 0
        for argument in map(self._shell.argument, self._abridged(paths)):
            if len(argument) >= room:
                batches.append([])
                room = _LONGEST_LIST_OF_PATHS
            batches[-1].append(argument)
            room -= len(f' "{argument}"')
        return tuple(self._fix_command(*options, *batch) for batch in batches)

    def _abridged(self, paths: Sequence[str]) -> Iterator[str]:
        """Put a pattern in the place of a run's many like files, if it matches no other on disk."""
        alike: dict[str, set[str]] = {}
        for path in paths:
            file = self._failed.get(path)
            if file and file.dvc_pointer and disk.is_absent(self._project.location(path)):
                path = file.dvc_pointer  # An output that is only in DVC's cache is reached by that.
            alike.setdefault(lasting_pattern(path).lstrip("/"), set()).add(path)
        for pattern, group in alike.items():
            matches = glob.iglob(pattern, root_dir=self._project.root)
            if len(group) > _FEW_PATHS and group == {each.replace(os.sep, "/") for each in matches}:
                yield pattern
            else:
                yield from sorted(group)

    def _fix_command(self, *words: str) -> str:
        if self._names_base:
            # Without it `fix` would find nothing to do. With it, `fix` says what it lacks.
            words += ("--base-policy", self._shell.argument(self._report.policies.base.source))
        return self._shell.edit_policy("fix", *words)

    def _paste(self, **items: Sequence[edit.Item]) -> tuple[str, ...]:
        policy = self._report.policies.own
        wanted = {key: each for key, each in items.items() if each}
        return tuple(edit.lines_to_paste(policy.text or "", policy.source, wanted))


def _rules(file: Verdict) -> set[str]:
    return {finding.rule for finding in file.findings}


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


def _folder_pattern(home: homes.Home) -> str:
    return anchored(literal_pattern(home.folder)) + "/"


def _as_data(**items: Sequence[edit.Item]) -> Mapping[str, list[object]]:
    """What to add to the policy under each key, as parsed YAML."""
    return {key: list(map(edit.as_data, each)) for key, each in items.items() if each}
