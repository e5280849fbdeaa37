"""Findings in, fixes out: for each a policy fragment or a command that works, best first."""

from collections import defaultdict
from collections.abc import Iterator

from picklegate.convert.files import Files
from picklegate.convert.offers import Adviser, Offer
from picklegate.core.policy.match import Policies
from picklegate.core.policy.model import Entry, Trust, cite, days_left
from picklegate.core.records import Finding
from picklegate.editing import edit, render
from picklegate.editing.patterns import lasting_pattern, literal_pattern
from picklegate.escape import join_lines, shell_line
from picklegate.fixes import advice
from picklegate.fixes.evidence import Evidence, needs_trust
from picklegate.fixes.origins import Origins
from picklegate.fixes.shell import Shell
from picklegate.fixes.suggest import choose_presets, near_miss
from picklegate.gate.project import Project
from picklegate.results import FileResult, Fix, Remedy
from picklegate.sources import View
from picklegate.sources.disk_view import DiskView

TRUST_REASON = "Reviewed and accepted."


class Fixer:
    """Fixes files one by one, and gathers the policy additions that would admit them."""

    def __init__(
        self, project: Project, rules: Policies, view: View, evidence: dict[str, Evidence]
    ) -> None:
        self._rules, self._project, self._view = rules, project, view
        self._evidence = defaultdict(Evidence, evidence)
        self._shell, self._origins = Shell(project), Origins(project)
        self._files = Files(project.repository, project.root, view)
        self._adviser = Adviser(self._files)
        self.presets: dict[str, None] = {}
        self._patterns: dict[str, dict[str, None]] = {}  # by global

    @property
    def entries(self) -> list[Entry]:
        return [Entry(name, tuple(paths)) for name, paths in sorted(self._patterns.items())]

    def fix(self, file: FileResult) -> FileResult:
        unknown = [each.name for each in file.findings if each.rule == "not-allowed" and each.name]
        presets = choose_presets(unknown, file.globals)
        contents = self._evidence[file.path].contents
        sentences, offer = advice.advise(self._adviser, self._files, file, contents)
        convert = list(self._convert(offer))
        findings = dict(self._fix_finding(file, each, presets, convert) for each in file.findings)
        # A file with anything worse in it gets no part in what users paste without looking.
        if all(any(fix.kind in ("preset", "allow") for fix in each) for each in findings.values()):
            for name in unknown:
                if name in presets:
                    self.presets[presets[name]] = None
                else:
                    self._patterns.setdefault(name, {})[lasting_pattern(file.path)] = None
        tips = (*self._stale_trust(file), *sentences)
        return file._replace(findings=tuple(findings), fixes=findings, advice=tips)

    def remedy(self) -> Remedy | None:
        additions = {"presets": list(self.presets), "allow": self.entries}
        wanted = {key: items for key, items in additions.items() if items}
        if not wanted:
            return None
        by_paths: dict[tuple[str, ...], list[str]] = {}
        for entry in self.entries:
            by_paths.setdefault(entry.paths, []).append(entry.name)
        calls = [_allow_words(names, paths) for paths, names in by_paths.items()] or [[]]
        calls[0] += [word for preset in self.presets for word in ("--preset", preset)]
        policy = self._rules.own
        return Remedy(
            policy.source,
            join_lines(self._shell.edit_policy("allow", *words) for words in calls),
            self._shell.git("add", path=policy.source),
            tuple(edit.pastes(policy.text or "", policy.source, wanted)),  # type: ignore[arg-type]
        )

    def _fix_finding(
        self, file: FileResult, finding: Finding, presets: dict[str, str], convert: list[Fix]
    ) -> tuple[Finding, tuple[Fix, ...]]:
        if finding.rule == "content-missing":
            fetch = Fix(
                "fetch",
                "Fetch its content.",
                None,
                shell_line(file.fetch or self._lfs_fetch(file.path)),
            )
            return finding, (fetch,)
        name = finding.name
        if finding.rule != "not-allowed" or name is None or needs_trust(finding):
            trust = self._trust(file) if needs_trust(finding) else ()
            return finding, (*convert, self._remove(file, finding), *trust)

        if name in presets:
            return finding, (self._preset(presets[name]), *convert, self._allow(file, name))
        origin = self._origins.of(name)
        if not origin and (meant := near_miss(name, self._rules)):
            warning = (
                f"this looks like `{meant}` but is another package, so no entry is offered;"
                " if you know that package, write one yourself"
            )
            return finding._replace(detail=warning), (self._remove(file, finding),)
        detail = "; ".join(filter(None, (finding.detail, origin and f"defined in {origin}")))
        return finding._replace(detail=detail), (*convert, self._allow(file, name))

    def _lfs_fetch(self, path: str) -> tuple[str, ...]:
        pattern = "/" + literal_pattern(path).lstrip("/").replace(",", "?")
        command = ("git", "lfs", "fetch", "--include", pattern, "--exclude=")
        if self._view.commit:
            return (*command, self._project.git_view().repository.remote, self._view.commit)
        return command

    def _preset(self, preset: str) -> Fix:
        command = self._shell.edit_policy("allow", "--preset", preset)
        return Fix("preset", f"Turn on the `{preset}` preset.", {"presets": [preset]}, command)

    def _allow(self, file: FileResult, name: str) -> Fix:
        entry = Entry(name, (lasting_pattern(file.path),))
        return Fix(
            "allow",
            "If you know this name and what it does, allow it for these paths.",
            {"allow": [render.as_data(entry)]},
            self._shell.edit_policy("allow", *_allow_words([name], entry.paths)),
        )

    def _trust(self, file: FileResult) -> Iterator[Fix]:
        if sha256 := self._evidence[file.path].sha256:
            words = [self._shell.argument(file.path), "--reason", TRUST_REASON]
            if self._view.is_recorded and DiskView(self._project.root).sha256(file.path) != sha256:
                words += ["--sha256", sha256]
            yield Fix(
                "trust",
                "Only if you have reviewed this exact file, accept it as it is.",
                {
                    "trust": [
                        render.as_data(Trust(literal_pattern(file.path), sha256, TRUST_REASON))
                    ]
                },
                self._shell.edit_policy("trust", *words),
            )

    def _convert(self, offer: Offer | None) -> Iterator[Fix]:
        if offer and not offer.in_the_way:
            command = self._shell.picklegate(*offer.words(self._shell.argument))
            keep = " Keep the original, which holds more." * offer.is_lossy
            yield Fix("convert", f"Convert it: {offer.why}.{keep}", None, command)

    def _remove(self, file: FileResult, finding: Finding) -> Fix:
        description = {
            "unreadable": "Replace it with a sound copy, or take it out of git.",
            "embedded-code": "Save the weights without the code, or take the file out of git.",
            "pickle-forbidden": "Save it in a format that is no pickle, or take it out of git.",
        }.get(finding.rule, "Save the file again without these names, or take it out of git.")
        return Fix(
            "remove", description, None, self._shell.git("rm", "--cached", "-f", path=file.path)
        )

    def _stale_trust(self, file: FileResult) -> Iterator[str]:
        for entry in self._rules.trusts_for(file.path):
            if days_left(entry) < 0:
                yield f"The trust entry at {cite(entry)} expired on {entry.expires}."
            elif self._evidence[file.path].sha256 not in (None, entry.sha256):
                yield f"The trust entry at {cite(entry)} is for other content: the file changed."


def _allow_words(names: list[str], paths: tuple[str, ...]) -> list[str]:
    return [*names, *(word for path in paths for word in ("--path", path))]
