"""What to do about one file: some sentences of advice, and perhaps an offer to convert it.

`check`, `inspect`, `fix --convert` and `convert FOLDER` all ask an `Adviser`, so they agree. It
takes three steps, each with a module of its own:

    libraries   What reads this kind of file?
    trials      Which conversion can be planned without a refusal, and clears the findings?
    fit         Can the inputs then go, and what code must change?

Take `best.pt`, holding `{"model": state_dict, "args": Namespace(lr=0.1)}`, with a finding for
`argparse.Namespace`. No library claims it, so the user's own code reads it. A plain torch file can
be planned, and does not name `Namespace`. So the offer is `convert best.pt --to torch`, with two
changes of code: load `best.plain.pt`, and write `args["lr"]`. It is not automatic, since an entry
in the policy would clear the finding too. Under `weights-only` no entry would, so there the offer
is automatic, and keeps the name `best.pt`.

What always holds:
- An offer has been planned in full, so only damaged tensor data can make it fail.
- An automatic offer leaves out no data. Another may: `--key state_dict` takes the weights alone,
  and `--drop` leaves out a value that has no form in the output. Neither ever leaves out weights.
- Advice costs about what the check does. A file that the policy passes is read again only if its
  name promises a drop-in, and an adviser that is not thorough gives up on a long pickle.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from picklegate.convert.advice import bytecode, hints, libraries, summary
from picklegate.convert.advice.earlier import is_our_json, signed_outputs
from picklegate.convert.advice.fit import Fit, fit_of
from picklegate.convert.advice.kinds import Library, Reads, Subject
from picklegate.convert.advice.trials import Ruling, Trials, may_have_drop_in, ruling_of
from picklegate.convert.conversion import Conversion, Settings
from picklegate.convert.read import naming
from picklegate.convert.read.files import Files
from picklegate.convert.safetensors.write import OnBytes
from picklegate.convert.source import Source, TooLong
from picklegate.core.blobs import Blob
from picklegate.core.errors import Refused, UserError
from picklegate.core.records import Contents, Finding


class Offer(NamedTuple):
    """A conversion that has been planned without a refusal. Paths are as `Files` takes them."""

    path: str  # what to name in the command: the file, or its shard index
    settings: Settings
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]  # beside the inputs
    in_the_way: tuple[str, ...]  # files that exist and may be someone's own: `convert` refuses
    keeps_weights: bool  # every tensor is in the outputs, whatever else is not
    replaces_inputs: bool  # the inputs can go, once the `code_changes` are made
    code_changes: tuple[str, ...]  # clauses, such as "load `best.plain.pt` in its place"
    is_automatic: bool  # `fix --convert` makes it: it needs no thought, or there is no choice
    can_swap: bool  # it is automatic, and `fix --convert` may replace whatever is in its way
    why: str  # a few words on what it achieves

    @property
    def is_drop_in(self) -> bool:
        """Whether the outputs take the inputs' place with no change to any code."""
        return self.replaces_inputs and not self.code_changes

    @property
    def is_in_place(self) -> bool:
        return self.outputs == self.inputs

    @property
    def is_pickle_free(self) -> bool:
        return self.settings.to != "torch"

    def words(self, spell: Callable[[str], str]) -> list[str]:
        """The command's words after `picklegate`. `spell` turns a path into an argument."""
        settings = self.settings
        if self.is_in_place and not self.is_drop_in:
            settings = Settings("torch")  # `convert` keeps no original, so it writes a copy
        if settings.output:
            settings = settings._replace(output=spell(settings.output))
        return ["convert", spell(self.path), *settings.arguments()]


class Advice(NamedTuple):
    sentences: tuple[str, ...] = ()
    offer: Offer | None = None
    why_kept: str = ""  # why such a file stays a pickle, if it is not converted


class _Examined(NamedTuple):
    """A file's library, and its values if they were worth reading and could be read."""

    library: Library
    source: Source | None = None
    is_too_long: bool = False


class Adviser:
    """Gives the advice on each file.

    Unless `is_thorough`, it gives up on a long pickle, and then offers no conversion. Unless it
    `may_unwrap`, it offers all of a checkpoint where `--key` would take the weights alone.
    """

    def __init__(self, files: Files, *, is_thorough: bool = False, may_unwrap: bool = True) -> None:
        self._files = files
        self._is_thorough = is_thorough
        self._may_unwrap = may_unwrap
        # By index and ruling. All the shards of a model share one trial.
        self._sets: dict[tuple[str, Ruling], Advice] = {}

    def consult(
        self,
        path: str,
        blob: Blob,
        contents: Contents,
        findings: Sequence[Finding] = (),
        allows_pickle: Callable[[str], bool] = lambda path: False,
    ) -> Advice:
        """What to do about a file. Without findings, only a drop-in is offered.

        `allows_pickle` tells whether the policy lets a pickle lie at another path.
        """
        if not contents.has_pickle and not contents.problems:
            return Advice()
        ruling = ruling_of(findings)
        plain_copy = naming.plain_file(path, None)
        if ruling.forbids_pickles and self._files.exists(plain_copy):
            ruling = ruling._replace(has_plain_copy=allows_pickle(plain_copy))
        index = naming.find_index(path, self._files)
        if index is None:
            return self._advise(path, blob, contents, ruling)
        advice = self._sets.get((index, ruling))
        if advice is None or not _holds_for_shard(advice, path, ruling):
            advice = self._advise(path, blob, contents, ruling)
            self._sets[index, ruling] = advice
        return advice

    def plain_copy(self, path: str, blob: Blob, contents: Contents) -> Offer | None:
        """The `--to torch` conversion of one file, where its library has any use for that."""
        library = self._identify_unread(path, contents)
        if contents.problems or not library.takes_plain:
            return None
        ruling = ruling_of(())
        with ExitStack() as resources:
            library, source, _ = self._examine(path, blob, contents, resources, alone=True)
            if source is None:
                return None
            conversion = Trials(source, path, library, contents, ruling).plain_torch_file()
            if conversion is None:
                return None
            return _offer(conversion, library, ruling)

    def _advise(self, path: str, blob: Blob, contents: Contents, ruling: Ruling) -> Advice:
        examined = _Examined(self._identify_unread(path, contents))
        value = None
        offer = None
        with ExitStack() as resources:
            if _is_worth_reading(examined.library, contents, ruling):
                examined = self._examine(path, blob, contents, resources)
            library, source, is_too_long = examined
            if source:
                value = source.checkpoints[path].value
            if source and not is_too_long:
                trials = Trials(source, path, library, contents, ruling)
                conversion = trials.best(may_unwrap=self._may_unwrap)
                if conversion:
                    offer = _offer(conversion, library, ruling)
            sentences = [
                *hints.about_the_file(library, contents, ruling),
                *hints.about_bytecode(library, value, blob, contents),
            ]
        if is_too_long:
            sentences += hints.about_giving_up(library, ruling)
        if offer and offer.in_the_way and not offer.can_swap:
            sentences.append(hints.about_file_in_the_way(offer.in_the_way[0], offer.outputs))
        return Advice(tuple(sentences), offer, library.why_kept)

    def _identify_unread(self, path: str, contents: Contents) -> Library:
        subject = Subject(path, self._files, contents.top or "", None, contents.format)
        return libraries.identify(subject)

    def _examine(
        self,
        path: str,
        blob: Blob,
        contents: Contents,
        resources: ExitStack,
        *,
        alone: bool = False,
    ) -> _Examined:
        is_brief = not self._is_thorough
        try:
            source = Source(
                path, self._files, resources, alone=alone, is_brief=is_brief, already_open=blob
            )
        except TooLong:
            return _Examined(self._identify_unread(path, contents), is_too_long=is_brief)
        except (Refused, UserError, OSError):
            return _Examined(self._identify_unread(path, contents))
        if path not in source.checkpoints:  # it is named like a shard, but the index omits it
            return _Examined(self._identify_unread(path, contents))
        library = libraries.identify_in(source, path, contents.format)
        return _Examined(library, source, is_too_long=is_brief and source.has_many_values())


def perform(
    offer: Offer,
    files: Files,
    folder: str,
    on_bytes: OnBytes = lambda count: None,
    signature: str | None = None,
) -> list[str]:
    """Write the outputs into a folder, under their base names.

    Returns how they differ from the inputs, apart from what the offer's `code_changes` say.
    """
    with ExitStack() as resources:
        source = Source(offer.path, files, resources, alone=not offer.is_pickle_free)
        conversion = Conversion(source, offer.settings, signature)
        if tuple(conversion.outputs) != offer.outputs:
            raise UserError(f"{offer.path} changed while it was being read; run this again")
        locations = {path: os.path.join(folder, os.path.basename(path)) for path in offer.outputs}
        conversion.write(locations, on_bytes)
    return list(summary.remarks(conversion, with_edits=False))


def _is_worth_reading(library: Library, contents: Contents, ruling: Ruling) -> bool:
    if contents.problems:
        return False
    if not ruling.is_refused:
        return may_have_drop_in(library, contents)
    # Nothing is offered for a library's own pickle, but its value shows where the bytecode is.
    return library.reads is not Reads.OWN_PICKLE or bytecode.is_in(contents)


def _holds_for_shard(advice: Advice, path: str, ruling: Ruling) -> bool:
    """Whether the advice on one shard holds for another. A rewrite in place is of one alone."""
    if advice.offer:
        return path in advice.offer.inputs
    return not ruling.needs_weights_only


def _offer(conversion: Conversion, library: Library, ruling: Ruling) -> Offer:
    source = conversion.source
    settings = conversion.settings
    existing = [path for path in conversion.outputs if source.files.exists(path)]
    # An earlier conversion's JSON vouches for the safetensors file beside it.
    if not source.index and any(is_our_json(path, source.files) for path in existing):
        settings = settings._replace(force=True)
    in_the_way = []
    if not settings.force:
        in_the_way += existing
    if conversion.rival:
        in_the_way.append(conversion.rival)

    fit = fit_of(conversion, library)
    is_automatic = fit.is_drop_in or (fit.replaces_inputs and ruling.leaves_no_choice)
    return Offer(
        path=source.path,
        settings=settings,
        inputs=source.paths,
        outputs=tuple(conversion.outputs),
        in_the_way=tuple(in_the_way),
        keeps_weights=conversion.keeps_weights,
        replaces_inputs=fit.replaces_inputs,
        code_changes=fit.code_changes,
        is_automatic=is_automatic,
        can_swap=is_automatic and _fix_may_replace(in_the_way, source, ruling),
        why=_why(conversion, library, fit),
    )


def _fix_may_replace(in_the_way: Sequence[str], source: Source, ruling: Ruling) -> bool:
    """`fix --convert` writes over a file only if it wrote that, or the policy leaves no choice."""
    if source.files.repository is None:
        return False  # it works only in git
    if ruling.leaves_no_choice or not in_the_way:
        return True
    return set(in_the_way).issubset(signed_outputs(source.path, source.files))


def _why(conversion: Conversion, library: Library, fit: Fit) -> str:
    if conversion.settings.to == "torch":
        if fit.is_drop_in and library.reads is Reads.TORCH_OF_SAME_NAME and library.why_drop_in:
            return library.why_drop_in
        if conversion.is_equivalent:
            return "it loads with `weights_only=True`"
        return "it loads with `weights_only=True`, but code that reads it must change"
    if fit.is_drop_in:
        return library.why_drop_in
    if not conversion.tensors:
        return "JSON runs no code, but code that reads the file must change"
    return "safetensors runs no code, but code that loads the file must change"
