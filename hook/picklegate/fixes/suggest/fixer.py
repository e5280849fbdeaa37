"""Findings in, fixes out: for each a policy fragment or a command that works, best first."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from picklegate.convert.advice.offers import Offer
from picklegate.core.policy.model import Entry, Trust
from picklegate.core.records import Finding
from picklegate.escape import shell_line
from picklegate.fixes.shell import Shell
from picklegate.fixes.suggest import advice
from picklegate.fixes.suggest.evidence import Evidence, is_swap
from picklegate.fixes.suggest.origins import Origins
from picklegate.fixes.suggest.presets import LookAlikes, choose_presets, without_companions
from picklegate.gate.project import Project
from picklegate.policy_editing import render
from picklegate.policy_editing.patterns import lasting_pattern, literal_pattern
from picklegate.remedies import Fix, Paste, Remedy, Swaps
from picklegate.report.wording import ABOUT_PRESETS, counted, listed
from picklegate.results import FileResult, Report
from picklegate.sources.disk_view import DiskView
from picklegate.sources.view import View


class Fixer:
    """The fixes for a report's files, and the policy additions that admit those fit for it."""

    def __init__(
        self,
        project: Project,
        report: Report,
        view: View,
        evidence: Mapping[str, Evidence],
        may_edit_policy: bool,
    ) -> None:
        self._project, self._report, self._view = project, report, view
        self._evidence = defaultdict(Evidence, evidence)
        self._may_edit_policy = may_edit_policy
        self._shell, self._origins = Shell(project), Origins(project)
        self._look_alikes = LookAlikes(report.policies)
        self._presets: dict[str, None] = {}
        self._patterns: dict[str, dict[str, None]] = {}  # by global
        self._swaps: dict[str, Offer] = {}
        self.called: set[str] = set()  # of the names that get an entry
        self.admitted: list[str] = []
        self.files = tuple(self._fix(file) if file.findings else file for file in report.files)

    @property
    def presets(self) -> list[str]:
        return without_companions(list(self._presets))

    @property
    def entries(self) -> list[Entry]:
        return [Entry(name, tuple(paths)) for name, paths in sorted(self._patterns.items())]

    @property
    def cautions(self) -> list[str]:
        """What to tell whoever adds `presets` and `entries` to the policy, as paragraphs."""
        cautions = []
        if self.presets:
            cautions.append(ABOUT_PRESETS)
        if self.called:
            names = listed(sorted(self.called), len(self.called))
            cautions.append(f"Loading calls {names} with arguments from the file.")
        return cautions

    def report(self, operands: Sequence[str]) -> Report:
        return self._report._replace(
            files=self.files, remedy=self._remedy(operands), swaps=self._swapping(operands)
        )

    def _remedy(self, operands: Sequence[str]) -> Remedy | None:
        presets, entries, policy = self.presets, self.entries, self._report.policies.own
        additions = {
            key: items for key, items in (("presets", presets), ("allow", entries)) if items
        }
        if not additions:
            return None
        parts = [f"the presets {', '.join(presets)}"] * bool(presets)
        parts += [f"entries for {counted(len(entries), 'name')}"] * bool(entries)
        if policy.text:
            from picklegate.policy_editing import edit  # and with it PyYAML

            pastes = list(edit.pastes(policy.text, policy.source, additions))
        else:
            lines = (
                each for key in additions for each in (f"{key}:", *render.block(additions[key]))
            )
            pastes = [Paste(f"at the end of {policy.source}", tuple(lines))]
        return Remedy(
            policy.source,
            self._shell.edit_policy("fix", *operands),
            f"adds {', and '.join(parts)} to {policy.source}",
            tuple(render.additions(presets, entries)),
            tuple(pastes),
        )

    def _swapping(self, operands: Sequence[str]) -> Swaps | None:
        kinds = Counter((describe_swap(offer), offer.why) for offer in self._swaps.values())
        lines = [f"{what} ({counted(n, 'file')}; {why})" for (what, why), n in kinds.most_common()]
        command = self._shell.edit_policy("fix", "--convert", *operands)
        return Swaps(command, tuple(lines)) if lines else None

    def _fix(self, file: FileResult) -> FileResult:
        evidence = self._evidence[file.path]
        unknown = [each for each in file.findings if each.rule == "not-allowed"]
        names = {each.name or "": seen.canonical for each in unknown for seen in evidence.of(each)}
        presets = choose_presets(names, [each.canonical for each in evidence.sightings])
        convert = list(self._convert(file))
        fixes = dict(self._fix_finding(file, each, presets, convert) for each in file.findings)
        if file.awaits_policy or not self._may_edit_policy:
            fixes = {
                key: tuple(fix for fix in each if not fix.policy) for key, each in fixes.items()
            }
        # A file with anything worse in it gets no part in what is added without a second look.
        if all(any(fix.kind in ("preset", "allow") for fix in each) for each in fixes.values()):
            self.admitted.append(file.path)
            for finding in unknown:
                self._admit(file.path, finding, presets)
        hints = (
            *advice.about_policy(file, self._report.policies, evidence),
            *evidence.advice.sentences,
        )
        return file._replace(findings=tuple(fixes), fixes=fixes, advice=hints)

    def _admit(self, path: str, finding: Finding, presets: dict[str, str]) -> None:
        name = finding.name or ""
        if name in presets:
            self._presets[presets[name]] = None
            return
        self._patterns.setdefault(name, {})[lasting_pattern(path)] = None
        if self._is_called(path, finding):
            self.called.add(name)

    def _is_called(self, path: str, finding: Finding) -> bool:
        return any("called" in each.uses for each in self._evidence[path].of(finding))

    def _fix_finding(
        self, file: FileResult, finding: Finding, presets: dict[str, str], convert: list[Fix]
    ) -> tuple[Finding, tuple[Fix, ...]]:
        evidence, name = self._evidence[file.path], finding.name or ""
        if finding.rule == "content-missing":
            return finding, (self._fetch(file),)
        if evidence.needs_trust(finding):
            misuse = finding.rule == "not-allowed" and evidence.misuse(finding)
            finding = finding._replace(detail=misuse or finding.detail)
            return finding, (*convert, self._remove(file, finding), *self._trust(file))
        if finding.rule != "not-allowed":
            return finding, (*convert, self._remove(file, finding))
        if name in presets:
            return finding, (self._preset(presets[name]), *convert, self._allow(file, name))
        origin = self._origins.of(name)
        if not origin and (meant := self._look_alikes.meant_by(name)):
            warning = advice.LOOKS_LIKE.format(meant)
            return finding._replace(detail=warning), (self._remove(file, finding),)
        notes = [finding.detail, origin and f"yours, defined in {origin}"]
        notes += ["loading calls it"] * self._is_called(file.path, finding)
        finding = finding._replace(detail="; ".join(filter(None, notes)))
        return finding, (*convert, self._allow(file, name))

    def _fetch(self, file: FileResult) -> Fix:
        repository, commit = self._project.repository, self._view.commit
        if repository is None or not (file.fetch or commit or self._shell.is_tracked(file.path)):
            return Fix("fetch", advice.DOWNLOAD_AGAIN)
        pattern = "/" + literal_pattern(file.path).lstrip("/").replace(",", "?")
        from_lfs = ["git", "lfs", "fetch", "--include", pattern, "--exclude="]
        from_lfs += [repository.remote, commit] if commit else []
        return Fix("fetch", "Fetch its content.", None, shell_line(file.fetch or from_lfs))

    def _preset(self, preset: str) -> Fix:
        command = self._shell.edit_policy("allow", "--preset", preset)
        return Fix(
            "preset", f"Turn on the `{preset}` preset.", {"presets": [preset]}, command, True
        )

    def _allow(self, file: FileResult, name: str) -> Fix:
        pattern = lasting_pattern(file.path)
        return Fix(
            "allow",
            "If you know this name and what it does, allow it for these paths.",
            {"allow": [render.as_data(Entry(name, (pattern,)))]},
            self._shell.edit_policy("allow", name, "--path", pattern),
            is_automatic=True,
        )

    def _trust(self, file: FileResult) -> Iterator[Fix]:
        if sha256 := self._evidence[file.path].sha256:
            words = [self._shell.argument(file.path), "--reason", advice.TRUST_REASON]
            if self._view.is_recorded and DiskView(self._project.root).sha256(file.path) != sha256:
                words += ["--sha256", sha256]
            entry = Trust(literal_pattern(file.path), sha256, advice.TRUST_REASON)
            yield Fix(
                "trust",
                "Only if you have reviewed this exact file, accept it as it is.",
                {"trust": [render.as_data(entry)]},
                self._shell.edit_policy("trust", *words),
            )

    def _convert(self, file: FileResult) -> Iterator[Fix]:
        offer = self._evidence[file.path].advice.offer
        if offer is None:
            return
        is_automatic = (
            self._may_edit_policy
            and is_swap(offer, file.findings)
            and (self._view.is_recorded or self._shell.is_addable(file.path))
        )
        if is_automatic and not offer.in_the_way:
            self._swaps[offer.path] = offer
        if not offer.in_the_way:
            command = self._shell.picklegate(*offer.words(self._shell.argument))
            yield Fix("convert", advice.converting(offer), None, command, is_automatic)

    def _remove(self, file: FileResult, finding: Finding) -> Fix:
        command = self._shell.untrack(file.path)
        return Fix("remove", advice.removing(finding, is_in_git=bool(command)), None, command)


def describe_swap(offer: Offer) -> str:
    source, outputs = posixpath.basename(offer.path), list(map(posixpath.basename, offer.outputs))
    if outputs == [source]:
        return f"{source}, rewritten with fewer names"
    return f"{source} -> {', '.join(outputs if len(outputs) < 3 else [outputs[-1], 'its shards'])}"
