"""Choose the conversion to offer for a file, by planning each candidate without writing anything.

The candidates come in order of how little they ask of the user:

1. a drop-in, which the file's library reads with no change of code;
2. a plain torch file under the same name, for resume state or a `weights-only` finding;
3. only if the policy refuses the file: a conversion that needs a change of code.

Whatever is chosen clears the file's findings, and leaves out no weights.
"""

from collections.abc import Sequence
from typing import NamedTuple

from picklegate.convert.advice.earlier import is_our_json
from picklegate.convert.advice.fit import fit_of
from picklegate.convert.advice.kinds import TORCH_FORMATS, Library, Reads
from picklegate.convert.conversion import Conversion, Settings, leaving_out
from picklegate.convert.read import naming, values
from picklegate.convert.source import Source
from picklegate.convert.walk import Blocked
from picklegate.convert.weights import holds_weights
from picklegate.core.errors import Refused, UserError
from picklegate.core.names import canonical
from picklegate.core.opcodes.values import Node
from picklegate.core.records import Contents, Finding


class Ruling(NamedTuple):
    """How the policy has ruled on a file, as far as that bears on converting it."""

    rules: frozenset[str]
    refused_names: frozenset[str]
    has_plain_copy: bool = False  # it may be no pickle, but its earlier `NAME.plain.pt` may

    @property
    def is_refused(self) -> bool:
        return bool(self.rules)

    @property
    def forbids_pickles(self) -> bool:
        return "pickle-forbidden" in self.rules

    @property
    def needs_weights_only(self) -> bool:
        return "weights-only" in self.rules

    @property
    def leaves_no_choice(self) -> bool:
        """Whether no entry or preset could clear the findings, so the file has to change."""
        return self.forbids_pickles or self.needs_weights_only or "denied" in self.rules


def ruling_of(findings: Sequence[Finding]) -> Ruling:
    # torch objects to some uses of names that a plain torch file has too, such as OrderedDict.
    names = [each.name for each in findings if each.name and each.rule != "weights-only"]
    return Ruling(
        rules=frozenset(each.rule for each in findings),
        refused_names=frozenset(canonical(name, python2=True) for name in names),
    )


def may_have_drop_in(library: Library, contents: Contents) -> bool:
    """Whether a file that the policy passes is worth a trial. This costs no reading."""
    if library.reads is Reads.TORCH_OF_SAME_NAME:
        # Only numpy's names can be taken out with no change of code.
        return any(each.module.startswith("numpy") for each in contents.sightings)
    return bool(library.why_drop_in)


class Trials:
    """The candidates for the file at `path`, which is one of the source's checkpoints."""

    def __init__(
        self, source: Source, path: str, library: Library, contents: Contents, ruling: Ruling
    ) -> None:
        self._source = source
        self._path = path
        self._value = source.checkpoints[path].value
        self._library = library
        self._contents = contents
        self._ruling = ruling

    def best(self, *, may_unwrap: bool) -> Conversion | None:
        """With `may_unwrap`, it may take the weights alone out of a checkpoint, by `--key`."""
        if self._ruling.has_plain_copy:
            # The user's code reads that copy by now, and any other conversion would leave it stale.
            return self._torch(Settings("torch"))
        for_library = self._for_its_library()
        if for_library and fit_of(for_library, self._library).is_drop_in:
            return for_library
        in_place = self._in_place_if_called_for()
        if in_place or not self._ruling.is_refused:
            return in_place
        return for_library or self._plain_copy_if_called_for() or self._for_own_code(may_unwrap)

    def plain_torch_file(self) -> Conversion | None:
        """A file for `weights_only=True`, in place if the library finds the file by its name."""
        if self._library.reads in (Reads.TORCH_OF_SAME_NAME, Reads.SAFETENSORS):
            in_place = self._in_place()
            if in_place and in_place.is_equivalent:
                return in_place
        return self._torch(Settings("torch"))

    def _for_its_library(self) -> Conversion | None:
        if self._library.reads not in (Reads.SAFETENSORS, Reads.NOTHING):
            return None
        output = None
        if self._library.output_name:
            output = naming.beside(self._path, self._library.output_name)
        return self._safetensors(Settings(output=output))

    def _in_place_if_called_for(self) -> Conversion | None:
        is_found_by_name = self._library.reads is Reads.TORCH_OF_SAME_NAME
        if not is_found_by_name and not self._ruling.needs_weights_only:
            return None
        conversion = self._in_place()
        if conversion and fit_of(conversion, self._library).replaces_inputs:
            return conversion
        return None

    def _in_place(self) -> Conversion | None:
        if self._contents.format not in TORCH_FORMATS:
            return None
        return self._torch(Settings("torch", self._path, force=True))

    def _plain_copy_if_called_for(self) -> Conversion | None:
        is_checkpoint = self._contents.format in TORCH_FORMATS and bool(self._fields())
        takes_any_name = self._library.reads in (Reads.ANYTHING, Reads.TORCH)
        if is_checkpoint and takes_any_name and not self._source.index:
            return self._torch(Settings("torch"))
        return None

    def _for_own_code(self, may_unwrap: bool) -> Conversion | None:
        if self._library.reads is not Reads.ANYTHING:
            return None
        # JSON is a poor home for anything but settings, so it is offered as a last resort.
        suits_the_format = holds_weights(self._value) or values.is_training_arguments(self._value)
        if not suits_the_format and not self._ruling.forbids_pickles:
            return None
        key = self._key_to_unwrap() if may_unwrap else None
        conversion = self._safetensors(Settings(key=key))
        if conversion is None:
            return None
        if conversion.tensors or conversion.is_settings:
            return conversion
        if self._ruling.forbids_pickles and conversion.keeps_all_data:
            return conversion
        return None

    def _key_to_unwrap(self) -> str | None:
        """Programs that load safetensors expect `weight`, and not `state_dict.weight`."""
        key = self._library.weights_key
        if key is None or self._source.index:
            return None
        others = {name: item for name, item in self._fields().items() if name != key}
        resumes = any("optim" in name and item is not None for name, item in others.items())
        if resumes or holds_weights(tuple(others.values())):
            return None
        return key

    def _fields(self) -> dict[str, object]:
        if isinstance(self._value, Node):
            return self._value.fields()
        return {}

    def _torch(self, settings: Settings) -> Conversion | None:
        is_forbidden = self._ruling.forbids_pickles and not self._ruling.has_plain_copy
        if is_forbidden or not self._library.takes_plain:
            return None
        conversion = _plan(self._source.only(self._path), settings)
        if conversion and self._ruling.refused_names.isdisjoint(conversion.names):
            return conversion
        return None

    def _safetensors(self, settings: Settings) -> Conversion | None:
        conversion = _plan(self._source, settings)
        if conversion and not self._source.index and _takes_someones_json(conversion):
            other_name = naming.stem(self._path) + ".converted.safetensors"
            settings = settings._replace(output=naming.beside(self._path, other_name))
            return _plan(self._source, settings)
        return conversion


def _plan(source: Source, settings: Settings) -> Conversion | None:
    try:
        return Conversion(source, settings)
    except Blocked as blocked:
        return leaving_out(source, settings, blocked)
    except (Refused, UserError):
        return None


def _takes_someones_json(conversion: Conversion) -> bool:
    """`model.json` beside `model.pt` is often the model's own config."""
    files = conversion.source.files
    path = conversion.last_output
    return path.endswith(".json") and files.exists(path) and not is_our_json(path, files)
