"""Consult the table of loaders about one file, and try the conversion before offering it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from picklegate.convert.advice import bytecode, summary
from picklegate.convert.advice import libraries as loaders
from picklegate.convert.advice.libraries import TORCH_FORMATS, Loader, Subject
from picklegate.convert.conversion import Conversion, Settings, Source, is_our_json, leaving_out
from picklegate.convert.masking import mask
from picklegate.convert.read import naming
from picklegate.convert.read.files import Files
from picklegate.convert.safetensors.write import OnBytes
from picklegate.convert.torch.simplify import Rewrite
from picklegate.convert.walk import Blocked
from picklegate.core.blobs import Blob
from picklegate.core.errors import Refused, UserError
from picklegate.core.names import canonical
from picklegate.core.records import Contents, Finding

_MOST_FIELDS = 6
_IN_MAIN = (
    "A name in `__main__` means whichever script is running, so the file loads only from the one"
    " that saved it. Move the class into a module, import it, and save again."
)


class Offer(NamedTuple):
    """A conversion that has been planned without a refusal. Paths are as `Files` takes them."""

    path: str  # what to name in the command: the file, or its shard index
    settings: Settings
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]  # beside the inputs
    in_the_way: tuple[str, ...]  # outputs that exist and may be someone's own: the command refuses
    replaces_inputs: bool  # the inputs can go, once the `code_changes` are made
    code_changes: tuple[str, ...]  # what the user must change in the code that loads the file
    is_automatic: bool  # `fix --convert` makes this conversion
    why: str

    @property
    def is_drop_in(self) -> bool:
        return self.replaces_inputs and not self.code_changes

    @property
    def is_in_place(self) -> bool:
        return self.outputs == self.inputs

    @property
    def is_lossy(self) -> bool:
        return not self.replaces_inputs

    @property
    def is_equivalent(self) -> bool:
        return not self.is_pickle_free and self.is_drop_in

    @property
    def is_pickle_free(self) -> bool:
        return self.settings.to != "torch"

    def words(self, spell: Callable[[str], str]) -> list[str]:
        """The words after `picklegate`. `spell` turns a path into an argument."""
        settings = self.settings
        if self.is_in_place and not self.is_drop_in:
            settings = Settings("torch")
        output = settings.output and spell(settings.output)
        return ["convert", spell(self.path), *settings._replace(output=output).arguments()]


class Advice(NamedTuple):
    sentences: tuple[str, ...] = ()
    offer: Offer | None = None


class Adviser:
    """Unless `is_thorough`, it gives up on a long pickle, and then offers no conversion."""

    def __init__(self, files: Files, *, is_thorough: bool = False) -> None:
        self._files, self._is_thorough = files, is_thorough
        self.loaders: dict[str, Loader] = {}  # of the files that were looked into
        self._sets: dict[object, Advice] = {}  # all the shards of a model share one trial

    def consult(
        self, path: str, blob: Blob, contents: Contents, findings: Sequence[Finding] = ()
    ) -> Advice:
        """What to do about a file. A conversion is offered only if it clears the findings."""
        if not contents.has_pickle:
            return Advice()
        index = naming.find_index(path, self._files)
        key = index, frozenset((each.rule, each.name) for each in findings)
        known = self._sets.get(key) if index else None
        if known and (known.offer is None or path in known.offer.inputs):
            return known
        with ExitStack() as resources:
            loader, source = self._open(path, blob, contents, resources, bool(findings))
            value = source.checkpoints[path].value if source else None
            offer = _best(loader, source, contents, findings) if source else None
            sentences = tuple(_sentences(loader, value, blob, contents, offer))
        advice = Advice(sentences, offer)
        self.loaders[path] = loader
        if index:
            self._sets[key] = advice
        return advice

    def plain_copy(self, path: str, blob: Blob, contents: Contents) -> Offer | None:
        """The `--to torch` conversion of one file, where its loader has any use for that."""
        with ExitStack() as resources:
            loader, source = self._open(path, blob, contents, resources, True, alone=True)
            if source is None or not loader.takes_plain:
                return None
            in_place = loader.reads == "torch" and _best(loader, source, contents, ())
            conversion = None if in_place else _attempt(source, Settings("torch"))
            return _offer(conversion, loader) if conversion else in_place or None

    def _open(
        self,
        path: str,
        blob: Blob,
        contents: Contents,
        resources: ExitStack,
        is_wanted: bool,
        alone: bool = False,
    ) -> tuple[Loader, Source | None]:
        top = contents.top or ""
        subject = Subject(path, self._files, top, None, contents.format)
        loader = loaders.identify(subject)
        if contents.problems or (loader.reads == "itself" and not _has_bytecode(contents)):
            return loader, None
        is_trial = not (self._is_thorough and (is_wanted or loader.is_drop_in))
        with suppress(Refused, UserError, OSError):
            source = Source(
                path, self._files, resources, alone=alone, is_trial=is_trial, already_open=blob
            )
            if path in source.checkpoints:
                return identify(source, path, contents.format), source
        return loader, None


def identify(source: Source, path: str, format_name: str | None = None) -> Loader:
    value = source.checkpoints[path].value
    top = getattr(value, "kind", "")
    return loaders.identify(Subject(path, source.files, top, value, format_name))


def perform(
    offer: Offer,
    files: Files,
    folder: str,
    on_bytes: OnBytes = lambda count: None,
    signature: str | None = None,
) -> list[str]:
    """Write the outputs into a folder, under their base names. Returns what to tell the user."""
    with ExitStack() as resources:
        source = Source(offer.path, files, resources, alone=not offer.is_pickle_free)
        conversion = Conversion(source, offer.settings, signature)
        if tuple(conversion.outputs) != offer.outputs:
            raise UserError(f"{offer.path} changed while it was being read; run this again")
        targets = {path: os.path.join(folder, os.path.basename(path)) for path in offer.outputs}
        conversion.write(targets, on_bytes)
    return list(summary.remarks(conversion))


def _best(
    loader: Loader, source: Source, contents: Contents, findings: Sequence[Finding]
) -> Offer | None:
    is_forbidden = any(each.rule == "pickle-forbidden" for each in findings)
    refused = {canonical(each.name, python2=True) for each in findings if each.name}
    rules = {each.rule for each in findings}
    is_forced = bool(rules & {"pickle-forbidden", "denied", "weights-only"})
    if "weights-only" in rules and not is_forbidden and not loader.is_drop_in and not source.index:
        conversion = _attempt(source, Settings("torch", source.paths[0], force=True))
        if conversion and loader.takes_plain and not conversion.is_lossy:
            return _offer(conversion, loader, is_forced)
    for settings in _candidates(loader, source, contents, bool(findings) and not is_forbidden):
        conversion = _attempt(source, settings)
        if conversion is None:
            continue
        if settings.to == "torch":
            is_wanted = not is_forbidden and refused.isdisjoint(conversion.names)
            if loader.reads == "torch":
                named = {each.canonical for each in contents.sightings}
                is_wanted &= conversion.is_equivalent and not named <= conversion.names
        else:
            is_settings = any(walk.is_settings for walk in conversion.walks.values())
            has_weights = any(path.endswith(".safetensors") for path in conversion.outputs)
            is_wanted = has_weights or is_settings or (is_forbidden and not conversion.is_lossy)
        if is_wanted:
            return _offer(conversion, loader, is_forced)
    return None


def _candidates(
    loader: Loader, source: Source, contents: Contents, may_stay_pickle: bool
) -> Iterator[Settings]:
    path, checkpoint = next(iter(source.checkpoints.items()))
    output = loader.output and naming.beside(path, loader.output)
    if loader.reads == "torch":
        if contents.format in TORCH_FORMATS and not source.index:
            yield Settings("torch", output, force=True)
    elif loader.is_drop_in or (source.index and loader.reads == "any"):
        yield Settings(output=output)
    elif loader.reads == "any":
        subject = Subject(path, source.files, value=checkpoint.value)
        if may_stay_pickle and contents.format in TORCH_FORMATS and subject.fields:
            yield Settings("torch")
        # Only transformers' own weights are renamed `model`.
        if naming.is_transformers_weights(path):
            output = naming.beside(path, naming.stem(path) + ".safetensors")
        resumes = any("optim" in key for key, item in subject.fields.items() if item is not None)
        yield Settings(output=output, key=None if resumes else loader.key)


def _attempt(source: Source, settings: Settings) -> Conversion | None:
    try:
        conversion = Conversion(source, settings)
    except Blocked as blocked:
        trimmed = leaving_out(source, settings, blocked)
        return trimmed if trimmed and trimmed.byte_count else None
    except (Refused, UserError):
        return None
    files, path = source.files, source.paths[0]
    other = naming.beside(path, naming.stem(path) + ".converted.safetensors")
    theirs = [
        each
        for each in conversion.outputs
        if each.endswith(".json") and files.exists(each) and not is_our_json(each, files)
    ]
    if theirs and not source.index and settings.output != other:
        return _attempt(source, settings._replace(output=other))
    return conversion


def _offer(conversion: Conversion, loader: Loader, is_forced: bool = False) -> Offer:
    source, settings, outputs = conversion.source, conversion.settings, tuple(conversion.outputs)
    existing = [each for each in outputs if source.files.exists(each) and not settings.force]
    # An earlier conversion's JSON vouches for the safetensors file beside it.
    if not source.index and any(is_our_json(each, source.files) for each in existing):
        settings, existing = settings._replace(force=True), []
    walks = conversion.walks.values()
    is_drop_in = loaders.is_read_by(loader, conversion)
    if is_drop_in:
        why = loader.why
    elif settings.to == "torch":
        needs_edits = any(isinstance(walk, Rewrite) and walk.needs_edits for walk in walks)
        why = "it loads with `weights_only=True`"
        why += ", but code that reads it must change" * needs_edits
    elif not conversion.byte_count:
        why = "JSON runs no code, but code that reads the file must change"
    else:
        why = "safetensors runs no code, but the line that loads the file must change"
    path = source.index.source if source.index else source.paths[0]
    changes = []
    if not is_drop_in:
        if outputs != source.paths:
            changes.append(f"load `{os.path.basename(outputs[0])}` in its place")
        for walk in walks:
            changes += walk.edits.values() if isinstance(walk, Rewrite) else ()
    replaces_inputs = loaders.stands_in(loader, conversion)
    return Offer(
        path,
        settings,
        source.paths,
        outputs,
        in_the_way=(*existing, *filter(None, [conversion.rival])),
        replaces_inputs=replaces_inputs,
        code_changes=tuple(changes),
        is_automatic=replaces_inputs and (is_drop_in or is_forced),
        why=why,
    )


def _has_bytecode(contents: Contents) -> bool:
    return any(bytecode.BY_VALUE.search(each.dotted) for each in contents.sightings)


def _sentences(
    loader: Loader, value: object, blob: Blob, contents: Contents, offer: Offer | None
) -> Iterator[str]:
    if loader.advice:
        yield loader.advice
    if _has_bytecode(contents):
        is_sb3 = contents.format == "sb3-zip"
        fields = bytecode.fields_in_sb3(blob) if is_sb3 else bytecode.fields_in_value(value)
        listed = ", ".join(f"`{mask(each)}`" for each in list(dict.fromkeys(fields))[:_MOST_FIELDS])
        if listed:
            yield f"The bytecode is in {listed}."
        if loader.bytecode:
            yield loader.bytecode
    if any(each.module == "__main__" for each in contents.sightings):
        yield _IN_MAIN
    if offer and offer.in_the_way and offer.in_the_way[0] not in offer.outputs:
        yield f"Loaders take {os.path.basename(offer.in_the_way[0])} in place of these shards."
    elif offer and offer.in_the_way:
        yield (
            f"Its conversion would be called {os.path.basename(offer.in_the_way[0])}, which exists."
            " If that is an earlier one, `picklegate convert` replaces it when given `--force`."
        )
