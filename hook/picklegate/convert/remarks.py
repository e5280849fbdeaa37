"""How well a conversion suits the library that reads the file, and what to tell the user of it."""

import os
from collections.abc import Iterator, Sequence

from picklegate.convert import naming
from picklegate.convert.conversion import Conversion, Settings
from picklegate.convert.libraries import Library, Reads
from picklegate.convert.to_torch import Change
from picklegate.convert.walk import Path
from picklegate.prose import shortened

_MOST_NAMED = 8
_HOW_TO_INSTALL = (
    "install it where that code runs, with `pip install safetensors git+URL`, where URL is"
    " picklegate's repository, as the hook's `repo` in .pre-commit-config.yaml gives it"
)


def replaces_inputs(conversion: Conversion, library: Library) -> bool:
    """Whether the inputs can go, once the `code_changes` are made."""
    # Only `fix --convert` rewrites such a file in place, and that keeps the original.
    loses_only_record = conversion.forgets_classes and not conversion.is_in_place
    return conversion.keeps_all_data and not loses_only_record and _is_usable(conversion, library)


def code_changes(conversion: Conversion, library: Library) -> list[str]:
    """What the user must change, in clauses such as "load `best.plain.pt` in its place"."""
    name = os.path.basename(conversion.first_output)
    changes = []
    if conversion.settings.to == "torch":
        if not _keeps_its_name(conversion):
            changes.append(f"load `{name}` in its place")
        for change, paths in conversion.changes.items():
            if change.edit:
                changes.append(f"{_describe(change, paths)}, so {change.edit}")
    else:
        is_only_a_record = library.reads is Reads.NOTHING and not conversion.tensors
        if not is_only_a_record and not _is_found_by(conversion, library):
            changes.append(_how_to_read(conversion, name))

    changes.append(_asked_by(library, conversion))
    if not _is_usable(conversion, library):
        changes.append(library.needs_original)
    return [change for change in changes if change]


def _how_to_read(conversion: Conversion, name: str) -> str:
    if conversion.is_only_settings:
        return f"read `{name}` with `json.load` in its place, which gives a dict"
    if conversion.is_only_tensors and conversion.source.index:
        return "read each new shard with safetensors' `load_file` in its place"
    if conversion.is_only_tensors:
        return f"read `{name}` with safetensors' `load_file` in its place"
    return f"read `{name}` with `picklegate.load` in its place; {_HOW_TO_INSTALL}"


def _asked_by(library: Library, conversion: Conversion) -> str:
    """The step that a library needs before it takes outputs that are of its kind, if any."""
    is_its_torch_file = library.reads is Reads.TORCH and conversion.settings.to == "torch"
    if is_its_torch_file or _is_found_by(conversion, library):
        return library.code_change(conversion) or ""
    return ""


def _is_usable(conversion: Conversion, library: Library) -> bool:
    """Whether the library can be brought to read the outputs at all."""
    if library.reads is Reads.TORCH_OF_SAME_NAME:
        return conversion.is_equivalent and _keeps_its_name(conversion)
    if library.needs_original:
        return conversion.is_equivalent
    if library.reads is Reads.TORCH:
        return conversion.settings.to == "torch"
    return True


def _is_found_by(conversion: Conversion, library: Library) -> bool:
    """Whether the outputs are safetensors of the name and shape that the library looks for."""
    if library.reads is not Reads.SAFETENSORS or not conversion.is_flat:
        return False
    wanted = naming.tensors_file(conversion.source.paths[0])
    return os.path.basename(conversion.first_output) == os.path.basename(wanted)


def _keeps_its_name(conversion: Conversion) -> bool:
    return os.path.basename(conversion.first_output) == os.path.basename(conversion.source.path)


def _describe(change: Change, places: Sequence[Path]) -> str:
    """Such as "runs.*.loss, meta.best: a numpy scalar became a number"."""
    if len(places) > 1:
        places = [tuple("*" if key.isdigit() else key for key in place) for place in places]
    names = [".".join(place) or "the whole file" for place in dict.fromkeys(places)]
    return f"{', '.join(shortened(names, _MOST_NAMED))}: {change.was} became {change.became}"


# What `convert` prints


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
            yield f"changed: {_describe(change, paths)}"
            yield f"    your code needs no change, unless {change.unless}"
        elif change.edit is None:
            yield f"changed: {_describe(change, paths)} (your code needs no change)"
        elif with_edits:
            yield f"changed: {_describe(change, paths)}"
            yield f"    in your code: {change.edit}"


def how_to_load(conversion: Conversion, library: Library) -> Iterator[str]:
    yield from _cautions(conversion, library)
    yield "Load it with:"
    if not library.loading or not _is_found_by(conversion, library):
        yield from (f"    {line}" for line in _python_for_own_code(conversion))
        return
    folder = os.path.dirname(conversion.first_output) or "."
    package = library.loading.partition(".")[0]
    yield f"    import {package}"
    yield f"    model = {library.loading.format(repr(folder))}"
    if os.path.realpath(folder) != os.path.realpath(os.path.dirname(conversion.source.path)):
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
    if not _is_usable(conversion, library):
        warning = library.needs_original or f"{library.why_kept}, so keep the original"
        yield f"warning: {warning}."
    elif change := _asked_by(library, conversion):
        yield f"One more step: {change}."

    if library.weights_key and not is_torch and not conversion.settings.key:
        option = " ".join(Settings(key=library.weights_key).arguments())
        yield (
            f"Keys start with `{library.weights_key}.`; for `load_state_dict`, convert with"
            f" `{option}`."
        )
    if not (is_torch or conversion.is_only_settings or conversion.is_only_tensors):
        yield f"Loading needs picklegate: {_HOW_TO_INSTALL}."


def _python_for_own_code(conversion: Conversion) -> list[str]:
    first = conversion.first_output
    if conversion.settings.to == "torch":
        return ["import torch", f"checkpoint = torch.load({first!r}, weights_only=True)"]
    if conversion.is_only_settings:
        return ["import json", f"settings = json.load(open({first!r}))"]

    tensors = conversion.tensors.values()
    is_numpy = bool(tensors) and not any(tensor.needs_torch for tensor in tensors)
    if conversion.is_only_tensors:
        paths = [path for path in conversion.outputs if path.endswith(".safetensors")]
        merged = " | ".join(f"load_file({path!r})" for path in paths)
        module = "safetensors.numpy" if is_numpy else "safetensors.torch"
        return [f"from {module} import load_file", f"tensors = {merged}"]
    if is_numpy:
        return ["import picklegate", f'checkpoint = picklegate.load({first!r}, framework="np")']
    return ["import picklegate", f"checkpoint = picklegate.load({first!r})"]
