"""What to tell the user about a finished conversion."""

import os
from collections.abc import Iterator

from picklegate.convert.advice import places
from picklegate.convert.advice.fit import HOW_TO_INSTALL, is_found_by, is_usable
from picklegate.convert.advice.kinds import Library, Reads
from picklegate.convert.conversion import Conversion, Settings


def remarks(conversion: Conversion, *, with_edits: bool) -> Iterator[str]:
    """Each way in which the outputs differ from the inputs.

    Without `with_edits`, the changes that code must follow are left for the caller to list.
    """
    stored = "each has a copy; `convert FILE --share-tied` stores one"
    if conversion.settings.share_tied:
        stored = "stored once"
    for key, first_key in conversion.tied.items():
        yield f"tied: {key} is the same tensor as {first_key} ({stored})"

    for path, walk in conversion.walks.items():
        for name in walk.dropped:
            yield f"left out: {name}"
        for name in walk.masked:
            yield f"masked, as it may be a secret: {name}"
        if walk.masked:
            yield f"warning: {path} still holds it; if that was shared, revoke the secret"
        for note in walk.notes:
            yield f"note: {note}"

    for change, paths in conversion.changes.items():
        if change.unless:
            yield f"changed: {places.describe(change, paths)}"
            yield f"    your code needs no change, unless {change.unless}"
        elif change.edit is None:
            yield f"changed: {places.describe(change, paths)} (your code needs no change)"
        elif with_edits:
            yield f"changed: {places.describe(change, paths)}"
            yield f"    in your code: {change.edit}"


def how_to_load(conversion: Conversion, library: Library) -> Iterator[str]:
    yield from _cautions(conversion, library)
    yield "Load it with:"
    is_loaded_by_library = bool(library.loading) and is_found_by(conversion, library)
    if is_loaded_by_library:
        python = _python_for_library(conversion, library)
    else:
        python = _python_for_own_code(conversion)
    for line in python:
        yield f"    {line}"

    if is_loaded_by_library and not _is_beside_its_input(conversion):
        yield "That needs the model's config in the same folder."


def _cautions(conversion: Conversion, library: Library) -> Iterator[str]:
    is_torch = conversion.settings.to == "torch"
    has_exceptions = any(change.unless for change in conversion.changes)
    if conversion.is_equivalent and not has_exceptions:
        yield "Code that reads it needs no change."
    elif is_torch and conversion.needs_edits:
        yield "Code that reads it must change, as noted above."

    if conversion.rival:
        yield f"warning: libraries load {conversion.rival} in place of the shards; move it away."
    if not is_usable(conversion, library):
        warning = library.needs_original or f"{library.why_kept}, so keep the original"
        yield f"warning: {warning}."
    elif is_found_by(conversion, library) or library.reads is Reads.TORCH:
        change = library.code_change(conversion)
        if change:
            yield f"One more step: {change}."

    if library.weights_key and not is_torch and not conversion.settings.key:
        option = " ".join(Settings(key=library.weights_key).arguments())
        yield (
            f"Keys start with `{library.weights_key}.`; for `load_state_dict`, convert with"
            f" `{option}`."
        )
    if _needs_picklegate(conversion):
        yield f"Loading needs picklegate: {HOW_TO_INSTALL}."


def _needs_picklegate(conversion: Conversion) -> bool:
    is_torch = conversion.settings.to == "torch"
    return not (is_torch or conversion.is_only_settings or conversion.is_only_tensors)


def _python_for_library(conversion: Conversion, library: Library) -> list[str]:
    folder = os.path.dirname(conversion.first_output) or "."
    call = library.loading.format(repr(folder))
    package = call.partition(".")[0]
    return [f"import {package}", f"model = {call}"]


def _python_for_own_code(conversion: Conversion) -> list[str]:
    first = conversion.first_output
    if conversion.settings.to == "torch":
        return ["import torch", f"checkpoint = torch.load({first!r}, weights_only=True)"]
    if conversion.is_only_settings:
        return ["import json", f"settings = json.load(open({first!r}))"]

    tensors = conversion.tensors.values()
    is_numpy = bool(tensors) and not any(tensor.is_torch for tensor in tensors)
    if conversion.is_only_tensors:
        paths = [path for path in conversion.outputs if path.endswith(".safetensors")]
        merged = " | ".join(f"load_file({path!r})" for path in paths)
        module = "safetensors.numpy" if is_numpy else "safetensors.torch"
        return [f"from {module} import load_file", f"tensors = {merged}"]
    if is_numpy:
        return ["import picklegate", f'checkpoint = picklegate.load({first!r}, framework="np")']
    return ["import picklegate", f"checkpoint = picklegate.load({first!r})"]


def _is_beside_its_input(conversion: Conversion) -> bool:
    output_folder = os.path.dirname(conversion.first_output)
    input_folder = os.path.dirname(conversion.source.path)
    return os.path.realpath(output_folder) == os.path.realpath(input_folder)
