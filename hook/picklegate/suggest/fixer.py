"""The fixes for a whole report, and what `fix` and `fix --convert` would do about it."""

import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence

from picklegate.convert.advice.offers import Offer
from picklegate.core.policy.model import Entry
from picklegate.core.records import Finding
from picklegate.gate.project import Project
from picklegate.policy_editing import render
from picklegate.remedies import Paste, Remedy, Swaps
from picklegate.report.wording import ABOUT_PRESETS, counted, listed
from picklegate.results import FileResult, Report
from picklegate.shell import Shell
from picklegate.sources.view import View
from picklegate.suggest import advice
from picklegate.suggest.admission import TORCHSCRIPT_CLASSES, Admission, Admitter
from picklegate.suggest.evidence import Evidence
from picklegate.suggest.fetching import Fetches
from picklegate.suggest.file_fixes import Context, FileFixes
from picklegate.suggest.presets import without_companions


class Fixer:
    """Works out every failing file's fixes when it is made.

    `presets` and `entries` are then what `fix` adds to the policy, and `admitted` lists the files
    that they clear. A file with anything doubtful in it contributes nothing to them.
    """

    def __init__(
        self,
        project: Project,
        report: Report,
        view: View,
        evidence: Mapping[str, Evidence],
        *,
        may_edit_policy: bool,
    ) -> None:
        self._report = report
        self._shell = Shell(project)
        self._admitter = Admitter(project, report.policies)
        fetches = Fetches(project, view, self._shell, report.files)
        self._context = Context(project, view, self._shell, fetches, may_edit_policy)

        # These dicts with no values are sets that keep their order.
        self._presets: dict[str, None] = {}
        self._paths_by_name: dict[str, dict[str, None]] = {}
        self._swaps: dict[str, Offer] = {}  # by path; the shards of a model share one
        self._called: set[str] = set()  # those names in `entries` that loading calls
        self.admitted: list[str] = []

        self._files = []
        for file in report.files:
            if file.findings:
                file = self._with_fixes(file, evidence.get(file.path, Evidence()))
            self._files.append(file)

    @property
    def presets(self) -> list[str]:
        return without_companions(list(self._presets))

    @property
    def entries(self) -> list[Entry]:
        return [Entry(name, tuple(paths)) for name, paths in sorted(self._paths_by_name.items())]

    @property
    def cautions(self) -> list[str]:
        """What to tell whoever adds `presets` and `entries` to the policy, as paragraphs."""
        cautions = []
        if self._presets:
            cautions.append(ABOUT_PRESETS)
        if TORCHSCRIPT_CLASSES in self._paths_by_name:
            cautions.append(advice.TORCHSCRIPT_ENTRY)
        if self._called:
            cautions.append(advice.about_called_names(sorted(self._called)))
        return cautions

    def report(self, operands: Sequence[str]) -> Report:
        """The report with its fixes. `operands` make `picklegate fix` look at the same files."""
        return self._report._replace(
            files=tuple(self._files),
            remedy=self._remedy(operands),
            swaps=self._swaps_offered(operands),
        )

    def _with_fixes(self, file: FileResult, evidence: Evidence) -> FileResult:
        admissions = self._admitter.admissions(file, evidence)
        file_fixes = FileFixes(self._context, file, evidence, admissions)
        if file_fixes.is_admitted:
            self._admit(file.path, admissions, evidence)
        if file_fixes.swap:
            self._swaps[file_fixes.swap.path] = file_fixes.swap

        fixes = {}
        ordinary = set()
        for finding, admission in admissions.items():
            annotated = _with_remarks(finding, admission.remarks)
            fixes[annotated] = file_fixes.for_finding(finding)
            if admission.preset:
                ordinary.add(annotated)
        return file._replace(
            findings=tuple(fixes),
            fixes=fixes,
            ordinary=frozenset(ordinary),
            advice=tuple(advice.hints(file, evidence, self._report.policies)),
        )

    def _admit(
        self, path: str, admissions: Mapping[Finding, Admission], evidence: Evidence
    ) -> None:
        self.admitted.append(path)
        for finding, admission in admissions.items():
            if admission.preset:
                self._presets[admission.preset] = None
            elif admission.entry:
                paths = self._paths_by_name.setdefault(admission.entry.name, {})
                paths.update(dict.fromkeys(admission.entry.paths))
                if evidence.is_called(finding):
                    self._called.add(admission.entry.name)

    def _remedy(self, operands: Sequence[str]) -> Remedy | None:
        if not self.admitted:
            return None
        presets = self.presets
        entries = self.entries
        source = self._report.policies.own.source
        return Remedy(
            policy_path=source,
            command=self._shell.edit_policy("fix", *operands),
            effect=f"adds {_describe_additions(presets, entries)} to {source}",
            yaml=tuple(render.additions(presets, entries)),
            pastes=self._pastes(presets, entries),
            adds_presets=bool(presets),
        )

    def _pastes(self, presets: Sequence[str], entries: Sequence[Entry]) -> tuple[Paste, ...]:
        additions: dict[str, Sequence[render.Item]] = {}
        if presets:
            additions["presets"] = presets
        if entries:
            additions["allow"] = entries

        policy = self._report.policies.own
        if policy.text:
            from picklegate.policy_editing import edit  # which imports PyYAML

            return tuple(edit.pastes(policy.text, policy.source, additions))
        lines = []
        for key, items in additions.items():
            lines += [f"{key}:", *render.block(items)]
        return (Paste(f"at the end of {policy.source}", tuple(lines)),)

    def _swaps_offered(self, operands: Sequence[str]) -> Swaps | None:
        if not self._swaps:
            return None
        kinds = Counter((_describe_swap(offer), offer.why) for offer in self._swaps.values())
        lines = []
        for (what, why), count in kinds.most_common():
            lines.append(f"{what} ({counted(count, 'file')}; {why})")
        return Swaps(self._shell.edit_policy("fix", "--convert", *operands), tuple(lines))


def _with_remarks(finding: Finding, remarks: Sequence[str]) -> Finding:
    parts = [part for part in (finding.detail, *remarks) if part]
    return finding._replace(detail="; ".join(parts))


def _describe_additions(presets: Sequence[str], entries: Sequence[Entry]) -> str:
    parts = []
    if len(presets) == 1:
        parts.append(f"the preset {presets[0]}")
    elif presets:
        parts.append(f"the presets {listed(presets, len(presets))}")
    if entries:
        parts.append(f"entries for {counted(len(entries), 'name')}")
    return ", and ".join(parts)


def _describe_swap(offer: Offer) -> str:
    """Name a conversion without its folder, as in `training_args.bin -> training_args.json`."""
    source = posixpath.basename(offer.path)
    outputs = [posixpath.basename(path) for path in offer.outputs]
    if outputs == [source]:
        return f"{source}, rewritten with plain values"
    if len(outputs) > 2:
        index = outputs[-1]
        return f"{source} -> {index}, its shards"
    return f"{source} -> {', '.join(outputs)}"
