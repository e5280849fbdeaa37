"""The fixes for files on the Hub: download them, convert them, and upload the results.

The upload deletes the pickles in the commit that adds their conversions. A pickle is deleted only
if its conversion has been tried, and keeps everything. picklegate itself never writes to the Hub.
"""

import glob
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from picklegate.convert.conversion import Settings
from picklegate.convert.inputs import Files
from picklegate.convert.offers import Adviser, Offer
from picklegate.core.blobs import Blob
from picklegate.core.errors import NotAFile
from picklegate.escape import option_words, shell_line
from picklegate.gate.project import Project
from picklegate.prose import counted
from picklegate.report.fixes import Failure, Fix, Fixes
from picklegate.report.wording import rank
from picklegate.results import Report, Verdict
from picklegate.shell import Shell
from picklegate.sources.hub import HubView
from picklegate.suggest import sentences
from picklegate.suggest.entries import permissions_by_path
from picklegate.suggest.homes import Home, outside_the_cache

_COMMIT = "[0-9a-f]{7,40}"
_REPLACE_ALL = "To replace the pickles on the Hub:"
_IF_NOT_YOURS = "If the repository is not yours, add `--create-pr` to the upload."


def suggest_for_hub(project: Project, view: HubView, report: Report) -> Fixes:
    files = _HubFiles(view)
    adviser = Adviser(files, is_thorough=True)
    commands = _Commands(project, view, files)
    permissions = permissions_by_path(project, report)
    failures = {}
    offers: dict[str, Offer] = {}  # The shards of a model share one.
    for file in report.failed:
        findings = sorted(file.findings, key=rank)
        hints, offer = _advise(adviser, file)
        if offer:
            offers[offer.path] = offer
            lines = commands.for_one(offer)
            fix = Fix("convert", f"Convert it: {offer.why}.", lines, is_covered=offer.is_drop_in)
        elif findings[0].rule == "content-missing":
            fix = Fix("fetch", "Run the check again, or download the file and check that.")
        else:
            fix = Fix("remove", sentences.removing(findings[0], Home("stranger"), is_in_git=False))
        fixes = dict.fromkeys(file.findings, (fix,))
        ordinary = frozenset(key for key, each in permissions[file.path].items() if each.preset)
        all_hints = (*sentences.hints(file, report.policies, None), *hints)
        failures[file.path] = Failure(file.path, findings, fixes, ordinary, all_hints)

    shared = []
    if drop_ins := [offer for offer in offers.values() if offer.is_drop_in]:
        kinds = Counter((offer.summary, offer.why) for offer in drop_ins)
        preview = [
            f"{summary} ({counted(count, 'file')}; {why})"
            for (summary, why), count in kinds.items()
        ]
        lines = commands.for_drop_ins(drop_ins)
        shared.append(Fix("convert", _REPLACE_ALL, lines, preview=tuple(preview)))
    return Fixes(failures, tuple(shared), notes=(_IF_NOT_YOURS,) if offers else ())


def _advise(adviser: Adviser, file: Verdict) -> tuple[list[str], Offer | None]:
    """The hints on a file, and the conversion that can take its place."""
    hints, offer = adviser.advise(file, is_own=False)
    if offer and offer.settings.key:
        offer = adviser.attempt(file, offer.settings._replace(key=None))
    elif offer and offer.is_in_place and not offer.is_drop_in:
        offer = adviser.attempt(file, Settings("torch"))  # `convert` writes that one as a copy
    if offer and offer.covers == "everything" and not offer.in_the_way:
        return hints, offer
    return hints, None


class _HubFiles(Files):
    """Notes the JSON files that choosing a conversion looks at, since `convert` will too."""

    def __init__(self, view: HubView) -> None:
        super().__init__(None)
        self._hub = view
        self.configs: set[str] = set()

    def exists(self, path: str) -> bool:
        is_there = bool(self._hub.find([path]))
        if is_there and path.endswith(".json"):
            self.configs.add(path)
        return is_there

    def open(self, path: str) -> Blob:
        if not self.exists(path):
            raise NotAFile("not in the repository")
        return self._hub.open(path)


class _Commands:
    """The three lines that replace some pickles, in a folder that does not exist yet."""

    def __init__(self, project: Project, view: HubView, files: _HubFiles) -> None:
        self._project = project
        self._shell = Shell(project)
        self._uri = view.uri
        self._files = files

    def for_drop_ins(self, offers: Sequence[Offer]) -> tuple[str, ...]:
        """`convert FOLDER` makes every drop-in, however many there are."""
        download = self._new_folder("pickles")
        upload = self._new_folder("converted")
        return (
            self._download(offers, download),
            self._shell.picklegate("convert", download, "-o", upload, "--no-policy"),
            self._upload(offers, upload),
        )

    def for_one(self, offer: Offer) -> tuple[str, ...]:
        folder = self._new_folder("files")
        words = offer.words(lambda path: f"{folder}/{path}")
        return (
            self._download([offer], folder),
            self._shell.picklegate(*words, "--no-policy"),
            self._upload([offer], folder, *_patterns("--include", offer.outputs)),
        )

    def _new_folder(self, purpose: str) -> str:
        name = self._uri.id.partition("/")[2]
        return self._shell.argument(outside_the_cache(self._project, f"{name}-{purpose}"))

    def _download(self, offers: Sequence[Offer], folder: str) -> str:
        inputs = {path for offer in offers for path in (offer.path, *offer.inputs)}
        configs = [
            config
            for config in self._files.configs
            if any(path.startswith(config[: config.rfind("/") + 1]) for path in inputs)
        ]
        words = [*self._repository(), "--local-dir", folder]
        if self._uri.revision:
            words += option_words("--revision", self._uri.revision)
        return shell_line(["hf", "download", *words, *_patterns("--include", [*inputs, *configs])])

    def _upload(self, offers: Sequence[Offer], folder: str, *options: str) -> str:
        name, *kind = self._repository()
        words = [name, folder, ".", *kind, *options]
        if re.fullmatch(_COMMIT, self._uri.revision or ""):
            words.append("--create-pr")  # A commit cannot be added to.
        elif self._uri.revision:
            words += option_words("--revision", self._uri.revision)
        pickles = [path for offer in offers if not offer.is_in_place for path in offer.inputs]
        return shell_line(["hf", "upload", *words, *_patterns("--delete", pickles)])

    def _repository(self) -> list[str]:
        if self._uri.type == "model":
            return [self._uri.id]
        return [self._uri.id, "--repo-type", self._uri.type]


def _patterns(option: str, paths: Iterable[str]) -> list[str]:
    """Options that match just these paths, even one that looks like a pattern."""
    return [word for path in sorted(set(paths)) for word in option_words(option, glob.escape(path))]
