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
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Literal, NamedTuple

from picklegate import provenance
from picklegate.convert import hints, libraries, meaning, naming, remarks
from picklegate.convert.conversion import Conversion, Settings, leaving_out
from picklegate.convert.inputs import Files, Source, TooLong
from picklegate.convert.libraries import TORCH_FORMATS, Library, Reads, Subject
from picklegate.convert.restore import HEADER_KEY
from picklegate.convert.strided import OnBytes
from picklegate.convert.walk import Blocked, holds_weights
from picklegate.core.errors import ContentMissing, NotAFile, Refused, Unreadable, UserError
from picklegate.core.opcodes.values import Node
from picklegate.provenance import folded
from picklegate.results import Verdict

# No entry or preset clears a finding under these rules, so the file has to change.
_RULES_WITHOUT_CHOICE = ("pickle-forbidden", "weights-only", "denied", "secret")
_RULES_AGAINST_ANY_PICKLE = ("pickle-forbidden", "secret")

_TOO_LONG = (
    "No conversion was tried, since that would hold up the check. `picklegate fix --convert`"
    " takes the time to try."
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


class _Tried(NamedTuple):
    """What became of the candidates for one model."""

    library: Library
    hints: list[str]
    offer: Offer | None
    error: UserError | None  # why it could not be read, if the user can mend that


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
        self._is_thorough = is_thorough
        # By a pickle's path and what it fails for. All the shards of a model share one trial.
        self._tried: dict[object, _Tried] = {}

    def advise(self, verdict: Verdict, *, is_own: bool = True) -> tuple[list[str], Offer | None]:
        """The hints on a file, and its best conversion. Without findings, that is only a drop-in.

        For a stranger's file, which is not `is_own`, nothing is said of the code that saves it.
        """
        if not verdict.contents.has_pickle and not verdict.contents.problems:
            return [], None
        tried = self._try(verdict)
        if not is_own:
            return tried.hints, tried.offer
        is_in_git = self.files.repository is not None
        about_saving = hints.about_saving(verdict, tried.library, is_in_git=is_in_git)
        return [*tried.hints, *about_saving], tried.offer

    def why_kept(self, verdict: Verdict) -> str:
        """Why a file of this kind stays a pickle, if its library gives a reason."""
        return self._try(verdict).library.why_kept

    def replacement(self, verdict: Verdict) -> Offer | None:
        """The conversion that can take a file's place unasked, since it loses nothing.

        That is a drop-in or, if the policy leaves no choice, one that needs a change of code.
        Raises UserError if a shard is missing, say, since that is no reason to think there is none.
        """
        is_forced = leaves_no_choice(verdict)
        if not verdict.contents.has_pickle or not (is_forced or self._may_have_drop_in(verdict)):
            return None
        tried = self._try(verdict)
        if tried.error:
            raise tried.error
        offer = tried.offer
        if offer and offer.settings.key:
            offer = self.attempt(verdict, offer.settings._replace(key=None))
        if offer and offer.covers == "everything" and (is_forced or offer.is_drop_in):
            return offer
        return None

    def attempt(self, verdict: Verdict, settings: Settings) -> Offer | None:
        """The conversion of a file with just these settings, if it can be planned."""
        with ExitStack() as resources:
            trial = _Trial(verdict, self.files, is_thorough=self._is_thorough)
            trial.read(resources, alone=settings.to == "torch")
            return trial.planned(settings)

    def plain_copy(self, verdict: Verdict) -> Offer | None:
        """The `--to torch` conversion of one file, where its library has any use for that."""
        trial = _Trial(verdict._replace(findings=()), self.files, is_thorough=self._is_thorough)
        if verdict.contents.problems or not trial.library.takes_plain:
            return None
        with ExitStack() as resources:
            trial.read(resources, alone=True)
            return trial.plain_torch_file()

    def _try(self, verdict: Verdict) -> _Tried:
        rules = frozenset(finding.rule for finding in verdict.findings)
        model = verdict.path
        if "weights-only" not in rules:  # which has each shard rewritten on its own
            model = self.files.find_index(verdict.path) or verdict.path
        key = (model, rules, hints.refused_names(verdict))
        if key in self._tried:
            offer = self._tried[key].offer
            if offer is None or verdict.path in offer.inputs:
                return self._tried[key]

        trial = _Trial(verdict, self.files, is_thorough=self._is_thorough)
        with ExitStack() as resources:
            if self._is_worth_reading(verdict, trial.library):
                trial.read(resources)
            offer = trial.best()
            sentences = list(hints.about_the_file(verdict, trial.library, trial.value))
        if trial.is_too_long and trial.could_be_forced:
            sentences.append(_TOO_LONG)
        # In git, `fix --convert` replaces such a file, or its plan says why it cannot.
        if offer and offer.in_the_way and self.files.repository is None:
            sentences.append(_about_file_in_the_way(offer))
        self._tried[key] = _Tried(trial.library, sentences, offer, trial.error)
        return self._tried[key]

    def _is_worth_reading(self, verdict: Verdict, library: Library) -> bool:
        if verdict.contents.problems:
            return False
        if not verdict.findings:
            return self._may_have_drop_in(verdict)
        # Nothing is offered for a library's own pickle, but its value shows where the bytecode is.
        return library.reads is not Reads.OWN_PICKLE or hints.holds_bytecode(verdict.contents)

    def _may_have_drop_in(self, verdict: Verdict) -> bool:
        """Judge this from what the check has read, and from the file's name and neighbours."""
        library = _identify_unread(verdict, self.files)
        if library.reads is Reads.TORCH_OF_SAME_NAME:
            # Only numpy's names can be taken out with no change of code.
            return any(each.module.startswith("numpy") for each in verdict.contents.sightings)
        return bool(library.why_drop_in)


class _Trial:
    """The candidates for one file. There are none until it has been `read`."""

    def __init__(self, verdict: Verdict, files: Files, *, is_thorough: bool) -> None:
        self._verdict = verdict
        self._path = verdict.path
        self._files = files
        self._is_brief = not is_thorough
        self._forbids_pickles = fails_under(verdict, _RULES_AGAINST_ANY_PICKLE)
        self._is_torch_file = verdict.contents.format in TORCH_FORMATS
        self._source: Source | None = None
        self.library = _identify_unread(verdict, files)
        self.value: object = None
        self.is_too_long = False
        self.error: UserError | None = None

    def read(self, resources: ExitStack, *, alone: bool = False) -> None:
        """Read the file's values, which may show more of what library it belongs to."""
        reopen = self._verdict.reopen
        try:
            blob = resources.enter_context(reopen()) if reopen else None
            source = Source(
                self._path,
                self._files,
                resources,
                alone=alone,
                is_brief=self._is_brief,
                already_open=blob,
            )
        except TooLong:
            self.is_too_long = self._is_brief
            return
        except (Refused, Unreadable, NotAFile, ContentMissing):
            return
        except UserError as error:
            self.error = error
            return
        except OSError as error:
            if self._is_brief:
                return  # A report does without the offer.
            raise UserError(f"cannot read {self._path}: {error.strerror}") from None
        if self._path not in source.checkpoints:
            return  # It is named like a shard, but the index omits it.
        self.library = libraries.identify_in(source, self._path, self._verdict.contents.format)
        self.value = source.checkpoints[self._path].value
        self.is_too_long = self._is_brief and source.has_many_values()
        if not self.is_too_long:
            self._source = source

    @property
    def could_be_forced(self) -> bool:
        """Whether the policy demands a conversion, and the library may be able to read one."""
        reads = self.library.reads
        needs_a_pickle = reads in (Reads.TORCH, Reads.TORCH_OF_SAME_NAME)
        is_hopeless = reads is Reads.OWN_PICKLE or (needs_a_pickle and self._forbids_pickles)
        return leaves_no_choice(self._verdict) and not is_hopeless

    def best(self) -> Offer | None:
        reads = self.library.reads
        for_library = None
        if reads in (Reads.SAFETENSORS, Reads.NOTHING):
            name = self.library.output_name
            for_library = self._safetensors(Settings(output=name and self._beside(name)))
            if for_library and for_library.is_drop_in:
                return for_library
        if reads is Reads.TORCH_OF_SAME_NAME or fails_under(self._verdict, ["weights-only"]):
            in_place = self._in_place()
            if in_place and in_place.covers == "everything":
                return in_place
        if not self._verdict.findings:
            return None
        return for_library or self._plain_checkpoint() or self._for_own_code()

    def plain_torch_file(self) -> Offer | None:
        """A file for `weights_only=True`, in place if the library finds the file by its name."""
        if self.library.reads in (Reads.TORCH_OF_SAME_NAME, Reads.SAFETENSORS):
            in_place = self._in_place()
            if in_place and in_place.is_drop_in:
                return in_place
        return self._torch(Settings("torch"))

    def planned(self, settings: Settings) -> Offer | None:
        conversion = self._plan(settings)
        return self._offer(conversion) if conversion else None

    def _in_place(self) -> Offer | None:
        if not self._is_torch_file:
            return None
        return self._torch(Settings("torch", self._path, force=True))

    def _plain_checkpoint(self) -> Offer | None:
        is_checkpoint = self._is_torch_file and bool(self._fields())
        takes_any_name = self.library.reads in (Reads.ANYTHING, Reads.TORCH)
        if is_checkpoint and takes_any_name and not self._is_shard():
            return self._torch(Settings("torch"))
        return None

    def _torch(self, settings: Settings) -> Offer | None:
        if self._forbids_pickles or not self.library.takes_plain:
            return None
        conversion = self._plan(settings)
        if conversion and conversion.names.isdisjoint(hints.refused_names(self._verdict)):
            return self._offer(conversion)
        return None

    def _for_own_code(self) -> Offer | None:
        if self.library.reads is not Reads.ANYTHING:
            return None
        if holds_weights(self.value) or meaning.is_training_arguments(self.value):
            return self._safetensors(Settings(key=self._key_to_unwrap()))
        if not self._forbids_pickles:
            return None
        # JSON is a poor home for anything but settings, so it is a last resort.
        offer = self._safetensors(Settings())
        if offer and offer.covers == "everything":
            return offer
        return None

    def _key_to_unwrap(self) -> str | None:
        """Programs that load safetensors expect `weight`, and not `state_dict.weight`."""
        key = self.library.weights_key
        if key is None or self._is_shard():
            return None
        others = {name: item for name, item in self._fields().items() if name != key}
        resumes = any("optim" in name and item is not None for name, item in others.items())
        if resumes or holds_weights(tuple(others.values())):
            return None
        return key

    def _safetensors(self, settings: Settings) -> Offer | None:
        conversion = self._plan(settings)
        if conversion and not self._is_shard() and self._is_name_taken(conversion):
            other_name = provenance.stem(self._path) + ".converted.safetensors"
            conversion = self._plan(settings._replace(output=self._beside(other_name)))
        return self._offer(conversion) if conversion else None

    def _is_name_taken(self, conversion: Conversion) -> bool:
        """Whether an output would overwrite a file that has nothing to do with this pickle."""
        made_from = self._files.provenance_of(conversion.first_output)
        if made_from and not made_from.is_about(os.path.basename(self._path)):
            return True
        # `model.json` beside `model.pt` is often the model's own config.
        path = conversion.last_output
        if conversion.is_settings or not path.endswith(".json"):
            return False
        return self._files.exists(path) and not is_our_json(path, self._files)

    def _plan(self, settings: Settings) -> Conversion | None:
        source = self._source
        if source is None:
            return None
        if settings.to == "torch":
            source = source.only(self._path)
        try:
            return Conversion(source, settings)
        except Blocked as blocked:
            return leaving_out(source, settings, blocked)
        except (Refused, UserError):
            return None

    def _offer(self, conversion: Conversion) -> Offer:
        in_the_way: list[str] = []
        if not conversion.is_in_place:
            in_the_way += filter(self._files.exists, conversion.outputs)
        if conversion.rival:
            in_the_way.append(conversion.rival)
        offer = Offer(
            path=conversion.source.path,
            settings=conversion.settings,
            inputs=conversion.source.paths,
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

    def _is_shard(self) -> bool:
        return self._source is not None and self._source.index is not None

    def _fields(self) -> dict[str, object]:
        if isinstance(self.value, Node):
            return self.value.fields()
        return {}

    def _beside(self, name: str) -> str:
        return naming.beside(self._path, name)


def _identify_unread(verdict: Verdict, files: Files) -> Library:
    contents = verdict.contents
    subject = Subject(verdict.path, files, contents.top or "", None, contents.format)
    return libraries.identify(subject)


def _about_file_in_the_way(offer: Offer) -> str:
    path = offer.in_the_way[0]
    name = os.path.basename(path)
    if path not in offer.outputs:
        return f"Libraries would load {name} in place of these shards."
    return (
        f"Its conversion would be called {name}, which exists. If that is an earlier one,"
        " `picklegate convert` replaces it when given `--force`."
    )
