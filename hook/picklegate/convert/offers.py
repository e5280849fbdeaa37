"""Choose the conversion to offer for a file, by planning each candidate without writing anything.

`check`, `inspect`, `fix --convert` and `convert FOLDER` all ask an `Adviser`, so they agree. It
looks up which library reads the file, and tries the candidates in order of how little they ask:

1. a drop-in, which that library reads with no change of code;
2. a plain torch file under the same name, for resume state or a `weights-only` finding;
3. only if the policy refuses the file: a conversion that needs a change of code.

Take `best.pt`, holding `{"model": state_dict, "args": Namespace(lr=0.1)}`, with a finding for
`argparse.Namespace`. No library claims it, so the user's own code reads it. A plain torch file can
be planned, and does not name `Namespace`. So the offer is `convert best.pt --to torch`, with two
changes of code: load `best.plain.pt`, and write `args["lr"]`.

What always holds:
- An offer has been planned in full, so only damaged tensor data can make it fail.
- `--key state_dict` takes the weights alone, and `--drop` leaves out a value that has no form in
  the output. Neither is offered if it would leave out weights.
- Advice costs about what the check does. A file that the policy passes is read again only if its
  name promises a drop-in, and an adviser that is not thorough gives up on a long pickle.
"""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal, NamedTuple

from picklegate import provenance
from picklegate.convert import libraries, meaning, remarks
from picklegate.convert.conversion import Conversion, Settings, leaving_out
from picklegate.convert.hints import hints_for, refused_names
from picklegate.convert.inputs import Files, Source, TooLong
from picklegate.convert.libraries import TORCH_FORMATS, Reads, Subject
from picklegate.convert.restore import HEADER_KEY
from picklegate.convert.strided import OnBytes
from picklegate.convert.walk import Blocked, holds_weights
from picklegate.core.errors import ContentMissing, NotAFile, Refused, Unreadable, UserError
from picklegate.core.policy.paths import folded
from picklegate.results import Verdict

# No entry or preset clears a finding under these rules, so the file has to change.
_RULES_WITHOUT_CHOICE = ("pickle-forbidden", "weights-only", "denied", "secret")
_RULES_AGAINST_ANY_PICKLE = ("pickle-forbidden", "secret")

_TOO_LONG = (
    "No conversion was tried, since that would hold up the check. `picklegate fix --convert`"
    " takes the time to try."
)
_IN_THE_WAY = (
    "{} is in the way of its conversion. Move that away, or give `picklegate convert` another"
    " name with `-o`."
)


class Offer(NamedTuple):
    """A conversion that has been tried. Paths are as `Files` takes them.

    Two things say how good it is: how much of the inputs it `covers`, and the `code_changes` that
    it asks for. Whether `fix --convert` can make it in a repository is for `swap.plan` to say.
    """

    path: str  # what to name in a command: the file, or its shard index
    settings: Settings
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]  # beside the inputs
    in_the_way: tuple[str, ...]  # files that it would overwrite, or that would load in its place
    covers: Literal["everything", "weights", "less"]  # with "everything", the inputs can go
    code_changes: tuple[str, ...]  # clauses, such as "load `best.plain.pt` in its place"
    why: str  # a few words on what it achieves

    @property
    def is_drop_in(self) -> bool:
        return self.covers == "everything" and not self.code_changes

    @property
    def is_in_place(self) -> bool:
        return self.outputs == self.inputs

    @property
    def summary(self) -> str:
        """What it does, in any folder: `training_args.bin -> training_args.json`."""
        source = os.path.basename(self.path)
        outputs = [os.path.basename(path) for path in self.outputs]
        if self.is_in_place:
            return f"{source}, rewritten to load with `weights_only=True`"
        if len(outputs) > 2:
            return f"{source} -> {outputs[-1]} and its shards"
        return f"{source} -> {', '.join(outputs)}"

    def words(self, spell: Callable[[str], str]) -> list[str]:
        """The command's words after `picklegate`. `spell` turns a path into an argument."""
        settings = self.settings
        if self.is_in_place and not self.is_drop_in:
            settings = Settings("torch")  # `convert` keeps no original, so it writes a copy
        if settings.output:
            settings = settings._replace(output=spell(settings.output))
        return ["convert", spell(self.path), *settings.arguments()]


def fails_under(verdict: Verdict, rules: Collection[str]) -> bool:
    return any(finding.rule in rules for finding in verdict.findings)


def leaves_no_choice(verdict: Verdict) -> bool:
    """Whether no entry or preset could clear a file's findings."""
    return fails_under(verdict, _RULES_WITHOUT_CHOICE)


def is_our_json(path: str, files: Files) -> bool:
    """Whether a JSON file says that a conversion wrote it."""
    document = files.read_json(path)
    return HEADER_KEY in document or provenance.KEY in document


def perform(
    offer: Offer, files: Files, folder: str, on_bytes: OnBytes = lambda count: None
) -> list[str]:
    """Write the outputs into a folder, under their base names.

    Returns how they differ from the inputs, apart from what the offer's `code_changes` say.
    """
    with ExitStack() as resources:
        source = Source(offer.path, files, resources, alone=offer.settings.to == "torch")
        conversion = Conversion(source, offer.settings)
        if list(map(folded, conversion.outputs)) != list(map(folded, offer.outputs)):
            raise UserError(f"{offer.path} changed while it was being read; run this again")
        locations = [os.path.join(folder, os.path.basename(path)) for path in offer.outputs]
        conversion.write(dict(zip(conversion.outputs, locations, strict=True)), on_bytes)
    return list(remarks.remarks(conversion, with_edits=False))


class Adviser:
    """Answers for each file of one run, and remembers, so that nothing is tried twice.

    Unless `is_thorough`, it gives up on a long pickle, and then offers no conversion.
    """

    def __init__(self, files: Files, *, is_thorough: bool = False) -> None:
        self.files = files
        self._is_brief = not is_thorough
        # By a pickle's path and what it fails for. All the shards of a model share one trial.
        self._trials: dict[object, _Trial] = {}

    def advise(self, verdict: Verdict, *, is_own: bool = True) -> tuple[list[str], Offer | None]:
        """The hints on a file, and its best conversion. Without findings, only a drop-in counts."""
        if not verdict.contents.has_pickle and not verdict.contents.problems:
            return [], None
        trial = self._try(verdict)
        is_in_git = self.files.repository is not None
        hints = list(hints_for(verdict, trial.library, is_own=is_own, is_in_git=is_in_git))
        if trial.is_too_long and trial.could_be_forced:
            hints.append(_TOO_LONG)
        # In git, `fix --convert` replaces such a file, or its plan says why it cannot.
        if trial.offer and trial.offer.in_the_way and not is_in_git:
            hints.append(_IN_THE_WAY.format(os.path.basename(trial.offer.in_the_way[0])))
        return hints, trial.offer

    def why_kept(self, verdict: Verdict) -> str:
        """Why a file of this kind stays a pickle, if its library gives a reason."""
        return self._try(verdict).library.why_kept

    def replacement(self, verdict: Verdict) -> Offer | None:
        """The conversion that can take a file's place unasked, since it loses nothing.

        That is a drop-in or, if the policy leaves no choice, one that needs a change of code.
        Raises UserError if a shard is missing, say, since that is no reason to think there is none.
        """
        if not verdict.contents.has_pickle:
            return None
        is_forced = leaves_no_choice(verdict)
        if not is_forced and not _Trial(verdict, self.files, self._is_brief).may_have_drop_in:
            return None
        trial = self._try(verdict)
        if trial.error:
            raise trial.error
        offer = trial.offer
        if offer and offer.settings.key:
            offer = self.attempt(verdict, offer.settings._replace(key=None))
        if offer and offer.covers == "everything" and (is_forced or offer.is_drop_in):
            return offer
        return None

    def attempt(self, verdict: Verdict, settings: Settings) -> Offer | None:
        """The conversion of a file with just these settings, if it can be planned."""
        trial = _Trial(verdict, self.files, self._is_brief)
        with trial.reading(alone=settings.to == "torch"):
            return trial.candidate(settings)

    def plain_copy(self, verdict: Verdict) -> Offer | None:
        """A file for `weights_only=True`, in place if the library finds the file by its name."""
        trial = _Trial(verdict._replace(findings=()), self.files, self._is_brief)
        if verdict.contents.problems or not trial.library.takes_plain:
            return None
        with trial.reading(alone=True):
            if trial.library.reads in (Reads.TORCH_OF_SAME_NAME, Reads.SAFETENSORS):
                in_place = trial.plain_file(in_place=True)
                if in_place and in_place.is_drop_in:
                    return in_place
            return trial.plain_file(in_place=False)

    def _try(self, verdict: Verdict) -> "_Trial":
        rules = frozenset(finding.rule for finding in verdict.findings)
        model = verdict.path
        if "weights-only" not in rules:  # which has each shard rewritten on its own
            model = self.files.find_index(verdict.path) or verdict.path
        key = (model, rules, refused_names(verdict))
        trial = self._trials.get(key)
        if trial and (trial.offer is None or verdict.path in trial.offer.inputs):
            return trial

        trial = _Trial(verdict, self.files, self._is_brief)
        is_wanted = bool(verdict.findings) or trial.may_have_drop_in
        is_hopeless = bool(verdict.contents.problems) or trial.library.reads is Reads.OWN_PICKLE
        if is_wanted and not is_hopeless:
            with trial.reading():
                trial.offer = trial.best()
        self._trials[key] = trial
        return trial


class _Trial:
    """The candidates for one file. They can be planned only while it is `reading`."""

    def __init__(self, verdict: Verdict, files: Files, is_brief: bool) -> None:
        contents = verdict.contents
        self._verdict = verdict
        self._is_brief = is_brief
        self._forbids_pickles = fails_under(verdict, _RULES_AGAINST_ANY_PICKLE)
        self._file = Subject(verdict.path, files, contents.top or "", None, contents.format)
        self._source: Source | None = None
        self.library = libraries.identify(self._file)
        self.offer: Offer | None = None
        self.is_too_long = False
        self.error: UserError | None = None  # why it could not be read, if the user can mend that

    @property
    def may_have_drop_in(self) -> bool:
        """Judge this from what the check has read, and from the file's name and neighbours."""
        if self.library.reads is Reads.TORCH_OF_SAME_NAME:
            # Only numpy's names can be taken out with no change of code.
            return any(each.module.startswith("numpy") for each in self._verdict.contents.sightings)
        return bool(self.library.why_drop_in)

    @property
    def could_be_forced(self) -> bool:
        """Whether the policy demands a conversion, and the library may be able to read one."""
        reads = self.library.reads
        needs_a_pickle = reads in (Reads.TORCH, Reads.TORCH_OF_SAME_NAME)
        is_hopeless = reads is Reads.OWN_PICKLE or (needs_a_pickle and self._forbids_pickles)
        return leaves_no_choice(self._verdict) and not is_hopeless

    @contextmanager
    def reading(self, *, alone: bool = False) -> Iterator[None]:
        """Hold the file's values, which may show more of what library it belongs to."""
        unread = self._file
        with ExitStack() as resources:
            source = self._open(resources, alone=alone)
            # A file can be named like a shard, and yet be missing from the index.
            if source and unread.path in source.checkpoints:
                self.library = libraries.identify_in(source, unread.path, unread.format)
                self.is_too_long = self._is_brief and source.has_many_values()
                if not self.is_too_long:
                    self._source = source
                    self._file = unread._replace(value=source.checkpoints[unread.path].value)
            yield
        # The adviser keeps the trial, and must not keep the values of every file too.
        self._source = None
        self._file = unread

    def _open(self, resources: ExitStack, *, alone: bool) -> Source | None:
        path = self._file.path
        reopen = self._verdict.reopen
        try:
            return Source(
                path,
                self._file.files,
                resources,
                alone=alone,
                is_brief=self._is_brief,
                already_open=resources.enter_context(reopen()) if reopen else None,
            )
        except TooLong:
            self.is_too_long = self._is_brief
        except (Refused, Unreadable, NotAFile, ContentMissing):
            pass
        except UserError as error:
            self.error = error
        except OSError as error:
            if not self._is_brief:  # A report does without the offer.
                raise UserError(f"cannot read {path}: {error.strerror}") from None
        return None

    def best(self) -> Offer | None:
        if self._source is None:
            return None
        reads = self.library.reads
        for_library = None
        if reads in (Reads.SAFETENSORS, Reads.NOTHING):
            for_library = self.candidate(Settings())
            if for_library and for_library.is_drop_in:
                return for_library
        if reads is Reads.TORCH_OF_SAME_NAME or fails_under(self._verdict, ["weights-only"]):
            in_place = self.plain_file(in_place=True)
            if in_place and in_place.covers == "everything":
                return in_place
        if not self._verdict.findings:
            return None

        is_shard = self._source.index is not None
        is_checkpoint = self._file.format in TORCH_FORMATS and bool(self._file.fields)
        if is_checkpoint and not is_shard and reads in (Reads.ANYTHING, Reads.TORCH):
            plain = self.plain_file(in_place=False)
            if plain:
                return plain
        if reads is not Reads.ANYTHING:
            return for_library
        if holds_weights(self._file.value) or meaning.is_training_arguments(self._file.value):
            return self.candidate(Settings(key=None if is_shard else self._key_to_unwrap()))
        if self._forbids_pickles:
            # JSON is a poor home for anything but settings, so it is a last resort.
            as_json = self.candidate(Settings())
            if as_json and as_json.covers == "everything":
                return as_json
        return None

    def plain_file(self, *, in_place: bool) -> Offer | None:
        if self._forbids_pickles or not self.library.takes_plain:
            return None
        settings = Settings("torch")
        if in_place:
            if self._file.format not in TORCH_FORMATS:
                return None
            settings = Settings("torch", self._file.path, force=True)
        return self.candidate(settings, unwanted=refused_names(self._verdict))

    def _key_to_unwrap(self) -> str | None:
        """Programs that load safetensors expect `weight`, and not `state_dict.weight`."""
        key = self.library.weights_key
        if key is None:
            return None
        others = {name: item for name, item in self._file.fields.items() if name != key}
        resumes = any("optim" in name and item is not None for name, item in others.items())
        if resumes or holds_weights(tuple(others.values())):
            return None
        return key

    def candidate(self, settings: Settings, unwanted: Collection[str] = ()) -> Offer | None:
        """The offer with these settings, if it can be planned and has no `unwanted` name."""
        source = self._source
        if source is None:
            return None
        if settings.to == "torch":
            source = source.only(self._file.path)
        try:
            conversion: Conversion | None = Conversion(source, settings)
        except Blocked as blocked:
            conversion = leaving_out(source, settings, blocked)
        except (Refused, UserError):
            return None
        if conversion is None or not conversion.names.isdisjoint(unwanted):
            return None

        in_the_way: list[str] = []
        if not conversion.is_in_place:
            in_the_way += filter(source.files.exists, conversion.outputs)
        if conversion.rival:
            in_the_way.append(conversion.rival)
        offer = Offer(
            path=source.path,
            settings=conversion.settings,
            inputs=source.paths,
            outputs=tuple(conversion.outputs),
            in_the_way=tuple(in_the_way),
            covers="weights" if conversion.keeps_weights else "less",
            code_changes=tuple(remarks.code_changes(conversion, self.library)),
            why="",
        )
        if remarks.replaces_inputs(conversion, self.library):
            offer = offer._replace(covers="everything")
        return offer._replace(why=self._why(conversion, is_drop_in=offer.is_drop_in))

    def _why(self, conversion: Conversion, *, is_drop_in: bool) -> str:
        library = self.library
        if conversion.settings.to == "torch":
            if is_drop_in and library.reads is Reads.TORCH_OF_SAME_NAME and library.why_drop_in:
                return library.why_drop_in
            if conversion.is_equivalent:
                return "it loads with `weights_only=True`"
            return "it loads with `weights_only=True`, but code that reads it must change"
        if is_drop_in:
            return library.why_drop_in
        if not conversion.tensors:
            return "JSON runs no code, but code that reads the file must change"
        return "safetensors runs no code, but code that loads the file must change"
