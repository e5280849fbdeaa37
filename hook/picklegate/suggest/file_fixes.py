"""The fixes for one file's findings, best first. Each works if it is followed to the letter."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import PurePosixPath
from typing import NamedTuple

from picklegate.convert.advice.offers import Offer
from picklegate.core.policy.model import Entry, Trust
from picklegate.core.records import Finding
from picklegate.escape import option_words
from picklegate.gate.project import Project
from picklegate.policy_editing import render
from picklegate.policy_editing.patterns import lasting_pattern, literal_pattern
from picklegate.remedies import Fix
from picklegate.results import FileResult
from picklegate.shell import Shell
from picklegate.sources.disk_view import DiskView
from picklegate.sources.view import View
from picklegate.suggest import advice
from picklegate.suggest.admission import TORCHSCRIPT_CLASSES, Admission
from picklegate.suggest.evidence import Evidence
from picklegate.suggest.fetching import Fetches
from picklegate.suggest.presets import without_companions

# Each doubtful name's fix repeats the command for all the names, so their number needs a bound.
_MOST_NAMES_IN_A_COMMAND = 100


class Context(NamedTuple):
    """What the fixes for all the files of a report depend on."""

    project: Project
    view: View
    shell: Shell
    fetches: Fetches
    may_edit_policy: bool


class FileFixes:
    """The order is: a preset, a conversion, an entry, saving it anew, and last of all `trust`."""

    def __init__(
        self,
        context: Context,
        file: FileResult,
        evidence: Evidence,
        admissions: Mapping[Finding, Admission],
    ) -> None:
        self._context = context
        self._shell = context.shell
        self._file = file
        self._evidence = evidence
        self._admissions = admissions
        # A change that already has the right policy only waits for that to be merged.
        self._may_edit_policy = context.may_edit_policy and not file.awaits_policy

    @property
    def is_admitted(self) -> bool:
        """Whether `fix` adds what the file needs. It adds all of that or none."""
        is_all_automatic = all(each.is_automatic for each in self._admissions.values())
        return self._may_edit_policy and is_all_automatic

    @cached_property
    def swap(self) -> Offer | None:
        """The conversion that `fix --convert` would put in the file's place."""
        if not self._evidence.can_swap or not self._context.may_edit_policy:
            return None
        if not self._belongs_in_git() or self._is_behind_a_link():
            return None
        return self._evidence.advice.offer

    def _is_behind_a_link(self) -> bool:
        """`fix --convert` replaces no link, since the file that it leads to would stay."""
        links = self._context.view.links()
        path = PurePosixPath(self._file.path)
        return any(str(each) in links for each in (path, *path.parents))

    def _belongs_in_git(self) -> bool:
        """`fix --convert` leaves alone what git ignores, such as an output of DVC."""
        path = self._file.path
        if self._shell.is_addable(path):
            return True
        view = self._context.view
        return view.is_recorded and bool(view.find([path]))  # in a commit that is not checked out

    def for_finding(self, finding: Finding) -> tuple[Fix, ...]:
        if finding.rule == "content-missing":
            return (self._context.fetches.fix(self._file),)

        admission = self._admissions[finding]
        allow = self._allow(finding, admission)
        fixes = []
        if admission.preset:
            fixes.append(self._preset(admission.preset))
        if self._convert:
            fixes.append(self._convert)
        if allow:
            fixes.append(allow)
        if allow is None or finding.rule == "dangerous":
            fixes.append(self._remove(finding))
        if self._trust and self._evidence.calls_for_trust(finding):
            fixes.append(self._trust)

        if self._may_edit_policy:
            return tuple(fixes)
        return tuple(fix for fix in fixes if not fix.policy)

    def _preset(self, preset: str) -> Fix:
        fix = self._addition(advice.turning_on(preset), presets=[preset])
        return fix._replace(kind="preset", is_automatic=True)

    def _allow(self, finding: Finding, admission: Admission) -> Fix | None:
        entry = admission.entry
        if entry is None:
            return None
        if admission.doubt == "expired":
            is_dangerous = finding.rule == "dangerous"
            return self._addition(advice.RENEW, entries=[entry], is_dangerous=is_dangerous)
        if admission.doubt:
            return self._allow_whole_file
        description = advice.ALLOW
        if entry.name == TORCHSCRIPT_CLASSES:
            description = advice.ALLOW_TORCHSCRIPT
        return self._addition(description, entries=[entry])._replace(is_automatic=True)

    @cached_property
    def _allow_whole_file(self) -> Fix | None:
        """One `allow` command for all of a file's names, since `fix` will add none of them."""
        # These dicts with no values are sets that keep their order.
        presets: dict[str, None] = {}
        names: dict[str, None] = {}
        for admission in self._admissions.values():
            if admission.entry is None:
                return None  # the file would go on failing
            if admission.doubt == "expired":
                continue  # it has a command of its own
            if admission.preset:
                presets[admission.preset] = None
            else:
                names[admission.entry.name] = None
        if len(names) > _MOST_NAMES_IN_A_COMMAND:
            return None

        is_dangerous = any(each.doubt == "dangerous" for each in self._admissions.values())
        description = advice.ALLOW_CALLED_FUNCTION
        reason = None
        if is_dangerous:
            description = advice.ALLOW_DANGEROUS
            reason = advice.REVIEWED
        # One command gives all its entries the same paths and reason.
        paths = (lasting_pattern(self._file.path),)
        return self._addition(
            description,
            presets=without_companions(list(presets)),
            entries=[Entry(name, paths, reason) for name in names],
            is_dangerous=is_dangerous,
        )

    def _addition(
        self,
        description: str,
        *,
        presets: Sequence[str] = (),
        entries: Sequence[Entry] = (),
        is_dangerous: bool = False,
    ) -> Fix:
        """An addition to the policy and its `allow` command. The entries differ only in name."""
        policy: dict[str, list[object]] = {}
        words = [entry.name for entry in entries]
        if is_dangerous:
            words.append("--dangerous")
        if entries:
            words += _entry_options(entries[0])
            policy["allow"] = [_as_json(entry) for entry in entries]
        if presets:
            words += _repeated("--preset", presets)
            policy["presets"] = list(presets)
        return Fix("allow", description, policy, self._shell.edit_policy("allow", *words))

    @cached_property
    def _trust(self) -> Fix | None:
        path = self._file.path
        sha256 = self._evidence.sha256
        if sha256 is None:
            return None
        words = [self._shell.argument(path), "--reason", advice.REVIEWED]
        # `trust` hashes the file on disk, which may not be the version that was checked.
        if self._context.view.is_recorded:
            on_disk = DiskView(self._context.project.root).sha256(path)
            if on_disk != sha256:
                words += ["--sha256", sha256]
        entry = Trust(literal_pattern(path), sha256, advice.REVIEWED)
        command = self._shell.edit_policy("trust", *words)
        return Fix("trust", advice.TRUST, {"trust": [render.as_data(entry)]}, command)

    @cached_property
    def _convert(self) -> Fix | None:
        offer = self._evidence.advice.offer
        if offer is None:
            return None
        # Only `fix --convert` keeps what it replaces, so only it may write over a file.
        would_replace = offer.in_the_way or (offer.is_in_place and not offer.is_drop_in)
        if self.swap and would_replace:
            command = self._shell.edit_policy("fix", "--convert", self._shell.argument(offer.path))
        elif offer.in_the_way:
            return None
        else:
            command = self._shell.picklegate(*offer.words(self._shell.argument))
        description = advice.converting(offer)
        return Fix("convert", description, command=command, is_automatic=self.swap is not None)

    def _remove(self, finding: Finding) -> Fix:
        if finding.cause == "dvc-pointer":
            return Fix("remove", advice.SPELL_OUT_DVC_PATHS)  # the pointer itself has to stay
        command = self._shell.untrack(self._file.path)
        description = advice.removing(finding, is_in_git=command is not None)
        return Fix("remove", description, command=command)


def _entry_options(entry: Entry) -> list[str]:
    """The options that make `allow` write an entry's paths, reason and last day."""
    words = _repeated("--path", entry.paths)
    if entry.reason:
        words += option_words("--reason", entry.reason)
    if entry.expires:
        words += ["--expires", entry.expires.isoformat()]
    return words


def _repeated(option: str, values: Iterable[str]) -> list[str]:
    words = []
    for value in values:
        words += option_words(option, value)
    return words


def _as_json(entry: Entry) -> object:
    """An entry as parsed YAML, but with its date as text, since JSON has no dates."""
    data = render.as_data(entry)
    if isinstance(data, dict) and entry.expires:
        data["expires"] = entry.expires.isoformat()
    return data
