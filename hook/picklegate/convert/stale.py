"""Find conversions that no longer match the pickle beside them, and tell which of the two is stale.

Libraries load `model.safetensors` before `pytorch_model.bin`. So when a model is converted and
then retrained, the old weights win, and an export would ship them without a word.

It can be the other way round, too. Someone leaves a pickle lying, and then pulls a colleague's
newer conversion. Converting that pickle would put the old weights back.
"""

import filecmp
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from picklegate.convert import stored
from picklegate.convert.advice import earlier, hub
from picklegate.convert.advice.offers import Offer, perform
from picklegate.convert.conversion import Conversion, Settings
from picklegate.convert.read import naming
from picklegate.convert.read.files import Files
from picklegate.convert.source import Source
from picklegate.core.errors import Refused, UserError
from picklegate.sources.view import NOT_OPENED


class Twin(NamedTuple):
    """The files that hold the same model as a pickle, or once did."""

    paths: list[str]
    is_ours: bool  # we converted them from a pickle of that name


class Twins:
    """The twins among a folder's files. A model is named by its pickle, or by its shard index."""

    def __init__(self, paths: Sequence[str], files: Files) -> None:
        self._files = files
        self._listed = set(paths)
        self._signed = earlier.signed_outputs_among(paths, files)
        self._indexes = {naming.unsharded(path): path for path in paths if naming.is_index(path)}

    def of(self, model: str) -> Twin | None:
        single = naming.unsharded(model)
        usual = naming.single(single, None)
        signed = self._signed.get(single)
        if signed:
            return Twin(self._with_json(signed), is_ours=True)
        has_usual_name = usual.tensors_file in self._listed
        if has_usual_name and self._is_our_json(usual.json_file):
            return Twin([usual.tensors_file, usual.json_file], is_ours=True)

        if not hub.is_weights_name(single):
            return None
        if has_usual_name:
            return Twin([usual.tensors_file], is_ours=False)
        index = self._indexes.get(usual.tensors_file)
        if index:
            shards = earlier.shards_of(index, self._files)
            return Twin([*filter(self._listed.__contains__, shards), index], is_ours=False)
        return None

    def differs(self, model: str, twin: Twin) -> bool:
        """Whether a twin holds other weights than the pickle does now."""
        likeness = _compare_weights(model, Settings(), twin.paths, self._files)
        # A signature says that the keys were once the same, so none in common is a change too.
        is_signed = naming.unsharded(model) in self._signed
        return likeness == "different" or (likeness == "unrelated" and is_signed)

    def _with_json(self, paths: list[str]) -> list[str]:
        json_files = [naming.single(path, path).json_file for path in paths]
        return paths + [path for path in json_files if self._is_our_json(path)]

    def _is_our_json(self, path: str) -> bool:
        return path in self._listed and earlier.is_our_json(path, self._files)


def later_conversion(offer: Offer, existing: Sequence[str], files: Files) -> str | None:
    """One of the `existing` files that is newer than the offer's pickle, if they differ from it."""
    newer = files.written_since(offer.inputs, existing)
    if not newer or _is_converted_already(offer, existing, files):
        return None
    return newer[0]


def _is_converted_already(offer: Offer, existing: Sequence[str], files: Files) -> bool:
    output = offer.outputs[0]
    if output.endswith(".safetensors"):
        return _compare_weights(offer.path, offer.settings, existing, files) == "same"
    # It is a single JSON or torch file, and those come out the same each time.
    with tempfile.TemporaryDirectory() as folder:
        try:
            perform(offer, files, folder)
            fresh = os.path.join(folder, os.path.basename(output))
            if output.endswith(".json"):  # git may have changed its line ends
                return files.read(output).splitlines() == Files(None).read(fresh).splitlines()
            return filecmp.cmp(fresh, files.location(output), shallow=False)
        except (Refused, UserError, *NOT_OPENED):
            return False


def _compare_weights(
    model: str, settings: Settings, paths: Sequence[str], files: Files
) -> stored.Likeness:
    tensor_files = [path for path in paths if path.endswith(".safetensors")]
    try:
        with ExitStack() as resources:
            conversion = Conversion(Source(model, files, resources), settings)
            return stored.compare(conversion.tensors, tensor_files, files)
    except (Refused, UserError, *NOT_OPENED):
        return "unrelated"
