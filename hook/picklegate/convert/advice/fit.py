"""How well a conversion suits the library that reads the file. All commands judge it here."""

import os
from typing import NamedTuple

from picklegate.convert.advice import places
from picklegate.convert.advice.kinds import Library, Reads
from picklegate.convert.conversion import Conversion
from picklegate.convert.read import naming

HOW_TO_INSTALL = (
    "install it where that code runs, with `pip install safetensors git+URL`, where URL is"
    " picklegate's repository, as the hook's `repo` in .pre-commit-config.yaml gives it"
)


class Fit(NamedTuple):
    replaces_inputs: bool  # the inputs can go, once the `code_changes` are made
    code_changes: tuple[str, ...]  # clauses, such as "load `best.plain.pt` in its place"

    @property
    def is_drop_in(self) -> bool:
        """Whether the outputs take the inputs' place with no change to any code."""
        return self.replaces_inputs and not self.code_changes


def fit_of(conversion: Conversion, library: Library) -> Fit:
    if conversion.settings.to == "torch":
        changes = _changes_for_torch(conversion, library)
    else:
        changes = _changes_for_safetensors(conversion, library)
    if library.needs_original and not is_usable(conversion, library):
        changes.append(library.needs_original)
    return Fit(_replaces_inputs(conversion, library), tuple(changes))


def is_usable(conversion: Conversion, library: Library) -> bool:
    """Whether the library can be brought to read the outputs at all."""
    if library.reads is Reads.TORCH_OF_SAME_NAME:
        return conversion.is_equivalent and _keeps_its_name(conversion)
    if library.needs_original:
        return conversion.is_equivalent
    if library.reads is Reads.TORCH:
        return conversion.settings.to == "torch"
    return True


def is_found_by(conversion: Conversion, library: Library) -> bool:
    """Whether the outputs are safetensors of the name and shape that the library looks for."""
    if library.reads is not Reads.SAFETENSORS or not conversion.is_flat:
        return False
    usual = naming.single(conversion.source.paths[0], None).tensors_file
    wanted = library.output_name or os.path.basename(usual)
    return os.path.basename(conversion.first_output) == wanted


def _replaces_inputs(conversion: Conversion, library: Library) -> bool:
    # Only `fix --convert` rewrites such a file in place, and that keeps the original.
    loses_only_record = conversion.forgets_classes and not conversion.is_in_place
    return conversion.keeps_all_data and not loses_only_record and is_usable(conversion, library)


def _keeps_its_name(conversion: Conversion) -> bool:
    return os.path.basename(conversion.first_output) == os.path.basename(conversion.source.path)


def _changes_for_torch(conversion: Conversion, library: Library) -> list[str]:
    changes = []
    if not _keeps_its_name(conversion):
        changes.append(f"load `{os.path.basename(conversion.first_output)}` in its place")
    for change, paths in conversion.changes.items():
        if change.edit:
            changes.append(f"{places.describe(change, paths)}, so {change.edit}")
    if library.reads is Reads.TORCH:
        changes += _asked_by(library, conversion)
    return changes


def _changes_for_safetensors(conversion: Conversion, library: Library) -> list[str]:
    if is_found_by(conversion, library):
        return _asked_by(library, conversion)
    if library.reads is Reads.NOTHING and not conversion.tensors:
        return []
    name = os.path.basename(conversion.first_output)
    if conversion.is_only_settings:
        return [f"read `{name}` with `json.load` in its place, which gives a dict"]
    if conversion.is_only_tensors and conversion.source.index:
        return ["read each new shard with safetensors' `load_file` in its place"]
    if conversion.is_only_tensors:
        return [f"read `{name}` with safetensors' `load_file` in its place"]
    return [f"read `{name}` with `picklegate.load` in its place; {HOW_TO_INSTALL}"]


def _asked_by(library: Library, conversion: Conversion) -> list[str]:
    change = library.code_change(conversion)
    if change is None:
        return []
    return [change]
