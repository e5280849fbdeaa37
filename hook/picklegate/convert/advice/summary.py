"""What to tell the user about a finished conversion."""

import os
from collections.abc import Iterator, Sequence

from picklegate.convert.advice.libraries import Loader, is_read_by, stands_in
from picklegate.convert.conversion import Conversion, Settings
from picklegate.convert.safetensors.split import Plan
from picklegate.convert.torch.simplify import Rewrite
from picklegate.convert.walk import Path

_MOST_NAMED = 8


def remarks(conversion: Conversion) -> Iterator[str]:
    """Each way in which the outputs differ from the inputs."""
    is_shared = conversion.settings.share_tied
    stored = (
        "stored once" if is_shared else "each has a copy; `convert FILE --share-tied` stores one"
    )
    for key, first in conversion.tied.items():
        yield f"tied: {key} is the same tensor as {first} ({stored})"
    for path, walk in conversion.walks.items():
        yield from (f"left out: {name}" for name in walk.dropped)
        yield from (f"masked, as it may be a secret: {name}" for name in walk.masked)
        if walk.masked:
            yield f"warning: {path} still holds it; if that was shared, revoke the secret"
        yield from (f"note: {note}" for note in walk.notes)
        if isinstance(walk, Rewrite):
            for (was, became), places in walk.changes.items():
                yield f"changed: {_folded(places)}: {was} -> {became}"
                if edit := walk.edits.get((was, became)):
                    yield f"    in your code: {edit}"


def _folded(places: Sequence[Path]) -> str:
    """Numbered places become one, with `*`, and neighbours share their parent's name."""
    alike: dict[Path, set[Path]] = {}
    for place in places:
        alike.setdefault(tuple("*" if key.isdigit() else key for key in place), set()).add(place)
    leaves: dict[Path, list[str]] = {}
    for pattern, found in alike.items():
        place = pattern if len(found) > 1 else found.pop()
        leaves.setdefault(place[:-1], []).append(place[-1] if place else "the whole file")
    return _few(
        [
            ".".join((*parent, f"{{{_few(names)}}}" if parent and names[1:] else _few(names)))
            for parent, names in leaves.items()
        ]
    )


def _few(names: list[str]) -> str:
    rest = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + rest


def how_to_load(conversion: Conversion, loader: Loader) -> Iterator[str]:
    first, walk = next(iter(conversion.outputs)), next(iter(conversion.walks.values()))
    is_drop_in = is_read_by(loader, conversion)
    if isinstance(walk, Rewrite) and walk.needs_edits:
        yield "Code that reads it must change, as noted above."
    elif isinstance(walk, Rewrite) and not conversion.is_lossy:
        yield "Code that reads it needs no change."
    if conversion.rival:
        yield f"warning: loaders take {conversion.rival} in place of the shards; move it away."
    if loader.caveat and not stands_in(loader, conversion):
        yield f"warning: {loader.caveat}."
    if isinstance(walk, Plan) and loader.key and not conversion.settings.key:
        option = " ".join(Settings(key=loader.key).arguments())
        yield f"Keys start with `{loader.key}.`; for `load_state_dict`, convert with `{option}`."
    yield "Load it with:"
    yield from (f"    {line}" for line in _python(conversion, loader if is_drop_in else None))
    if is_drop_in and loader.loading:
        folders = (os.path.dirname(path) for path in (first, conversion.source.paths[0]))
        if len(set(map(os.path.realpath, folders))) > 1:
            yield "That needs the model's config in the same folder."


def _python(conversion: Conversion, loader: Loader | None) -> list[str]:
    first, walk = next(iter(conversion.outputs)), next(iter(conversion.walks.values()))
    if loader and loader.loading:
        call = loader.loading.format(repr(os.path.dirname(first) or "."))
        return [f"import {call.partition('.')[0]}", f"model = {call}"]
    if not isinstance(walk, Plan):
        return ["import torch", f"checkpoint = torch.load({first!r}, weights_only=True)"]
    if walk.is_settings:
        path = list(conversion.outputs)[-1]
        return ["import json", f"settings = json.load(open({path!r}))"]
    is_torch = not walk.tensors or any(each.is_torch for each in walk.tensors.values())
    if walk.is_flat and walk.tensors and not conversion.settings.share_tied:
        parts = (f"load_file({p!r})" for p in conversion.outputs if p.endswith(".safetensors"))
        library = "torch" if is_torch else "numpy"
        return [f"from safetensors.{library} import load_file", f"tensors = {' | '.join(parts)}"]
    framework = "" if is_torch else ', framework="np"'
    return ["import picklegate", f"checkpoint = picklegate.load({first!r}{framework})"]
