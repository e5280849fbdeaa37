"""One conversion, of a file or a set of shards: plan everything, and only then write anything."""

import os
from collections.abc import Mapping
from functools import partial
from typing import IO, Literal, NamedTuple

from picklegate import atomic
from picklegate.convert.inputs import Source
from picklegate.convert.read import naming
from picklegate.convert.restore import HEADER_KEY, SIGNATURE_KEY, fingerprint
from picklegate.convert.tensors import Tensor
from picklegate.convert.to_safetensors import (
    OnBytes,
    Split,
    Writer,
    json_writer,
    safetensors_writer,
)
from picklegate.convert.to_torch import Change, Rewrite
from picklegate.convert.torch_file import TorchFile
from picklegate.convert.walk import Blocked, Path, Walk, drops, holds_weights
from picklegate.core.errors import Refused, Unreadable, UserError
from picklegate.escape import option_words

# A refusal names the keys of one shard. The next shard may have others.
_MOST_ROUNDS_OF_DROPS = 4


class Settings(NamedTuple):
    """The options of `picklegate convert`."""

    to: Literal["safetensors", "torch"] = "safetensors"
    output: str | None = None
    key: str | None = None
    drop: tuple[str, ...] = ()
    share_tied: bool = False
    force: bool = False

    def arguments(self) -> list[str]:
        """The words after `picklegate convert PATH`."""
        words = []
        if self.to != "safetensors":
            words += option_words("--to", self.to)
        if self.key is not None:
            words += option_words("--key", self.key)
        for key in self.drop:
            words += option_words("--drop", key)
        if self.output is not None:
            words += option_words("-o", self.output)
        if self.share_tied:
            words.append("--share-tied")
        if self.force:
            words.append("--force")
        return words


class Conversion:
    """The plan for turning a source into outputs. Creating it raises `Refused` or writes nothing.

    `signature` goes into the safetensors metadata, where a later run looks for it.
    """

    def __init__(self, source: Source, settings: Settings, signature: str | None = None) -> None:
        self.source = source
        self.settings = settings
        self._signature = signature
        self.walks: dict[str, Walk] = {}  # by input
        self.outputs: dict[str, Writer] = {}  # by path; a JSON file or an index comes last
        self.tensors: dict[str, Tensor] = {}  # by key, for safetensors
        self.tied: dict[str, str] = {}  # each key that repeats a tensor, with the first key
        self.names: set[str] = set()  # the globals in a torch output
        self.changes: dict[Change, list[Path]] = {}  # in a torch output, each with its places
        self.byte_count = 0  # of tensor data
        if settings.to == "torch":
            self._plan_torch()
        else:
            self._plan_safetensors()
        self._require_drops_to_match()

    @property
    def first_output(self) -> str:
        return next(iter(self.outputs))

    @property
    def last_output(self) -> str:
        return next(reversed(self.outputs))

    @property
    def is_in_place(self) -> bool:
        return tuple(self.outputs) == self.source.paths

    @property
    def is_flat(self) -> bool:
        """Whether it writes safetensors that need no JSON file to be understood."""
        return all(isinstance(walk, Split) and walk.is_flat for walk in self.walks.values())

    @property
    def is_settings(self) -> bool:
        """Whether the input is a Trainer's arguments, or is shaped like them."""
        return any(walk.is_settings for walk in self.walks.values())

    @property
    def is_only_settings(self) -> bool:
        """Whether plain `json.load` reads all that it writes."""
        return all(isinstance(walk, Split) and walk.is_plain_json for walk in self.walks.values())

    @property
    def is_only_tensors(self) -> bool:
        """Whether safetensors' own `load_file` reads all that matters of what it writes."""
        return self.is_flat and bool(self.tensors) and not self.settings.share_tied

    @property
    def keeps_all_data(self) -> bool:
        for walk in self.walks.values():
            # In training arguments a masked value is a secret. Elsewhere it may be data.
            masks_data = bool(walk.masked) and not walk.is_settings
            if walk.dropped or walk.loses_data or masks_data:
                return False
        return True

    @property
    def keeps_weights(self) -> bool:
        """Whether every tensor is sure to be in the outputs, whatever else is left out."""
        return not self.drops_weights and not any(walk.loses_data for walk in self.walks.values())

    @property
    def drops_weights(self) -> bool:
        """Whether there are weights in what `--drop` and `--key` leave out."""
        return any(holds_weights(tuple(walk.dropped_values)) for walk in self.walks.values())

    @property
    def forgets_classes(self) -> bool:
        """Whether an object becomes plain values, with no record of what class it had."""
        return any(walk.forgets_classes for walk in self.walks.values())

    @property
    def needs_edits(self) -> bool:
        """Whether a torch output holds a value that code must read in another way."""
        loses_data = any(walk.loses_data for walk in self.walks.values())
        return loses_data or self.forgets_classes or any(change.edit for change in self.changes)

    @property
    def is_equivalent(self) -> bool:
        """Whether it makes a torch file that any code reads as it does the original."""
        if self.settings.to != "torch" or self.needs_edits:
            return False
        return not any(walk.dropped or walk.masked for walk in self.walks.values())

    @property
    def rival(self) -> str | None:
        """An existing single file that a library would load in place of the new shards."""
        single = naming.unsharded(self.last_output)
        if self.source.index and self.source.files.exists(single):
            return single
        return None

    def write(self, locations: Mapping[str, str], on_bytes: OnBytes) -> None:
        """Write each output to its location, with the inputs' permissions, and close the inputs."""
        writers = {
            locations[path]: partial(_write_one, writer, on_bytes)
            for path, writer in self.outputs.items()
        }
        mode = self.source.files.shared_permissions(self.source.paths)
        self.source.checkpoints.clear()  # their memory then serves the writing
        try:
            for location in writers:
                os.makedirs(os.path.dirname(location) or ".", exist_ok=True)
            atomic.write_files(writers, mode=mode, before_renaming=self._finish_reading)
        except Unreadable as error:
            self._finish_reading()
            raise Refused(f"the tensor data cannot be read: {error}; nothing was written") from None
        except OSError as error:
            raise cannot_write(error) from None

    def _finish_reading(self) -> None:
        self.source.files.require_unchanged(*self.source.paths)
        self.source.resources.close()  # Windows cannot replace an open file

    def _plan_torch(self) -> None:
        path = self.source.path
        with self.source.reading(path):
            walk = Rewrite(self.source.checkpoints[path], self.settings.key, self.settings.drop)
        self.walks[path] = walk
        file = TorchFile(walk.tree, walk.repeated)
        walk.tree = None  # it is pickled now, and its memory serves the writing
        self.changes = walk.changes
        self.names = file.names
        self.byte_count = file.byte_count
        self._add(naming.plain_file(path, self.settings.output), file.write)

    def _plan_safetensors(self) -> None:
        index = self.source.index
        if index is None:
            self._plan_parts([naming.single(self.source.path, self.settings.output)])
            return
        new_index, parts = naming.sharded(index, self.settings.output)
        splits = self._plan_parts(parts)
        self._add(new_index, json_writer(self._index_document(index, splits)))

    def _plan_parts(self, parts: list[naming.Part]) -> dict[naming.Part, Split]:
        splits = {}
        for part in parts:
            checkpoint = self.source.checkpoints[part.source]
            with self.source.reading(part.source):
                split = Split(checkpoint, self.settings.key, self.settings.drop)
            splits[part] = split
            self.walks[part.source] = split
            self.tensors |= split.tensors
            self.tied |= _ties(split)
        for part, split in splits.items():
            self._add_tensors_file(part, split)
            self._add_json_file(part, split)
        return splits

    def _add_tensors_file(self, part: naming.Part, split: Split) -> None:
        tensors = self._stored_tensors(split)
        if not tensors:
            return
        is_torch = any(tensor.is_torch for tensor in tensors.values())
        # Ties go in the metadata as safetensors' own `save_model` records them.
        metadata = self._ties_in(split)
        metadata["format"] = "pt" if is_torch else "np"
        if self._signature:
            metadata[SIGNATURE_KEY] = self._signature
        if not split.is_flat:
            metadata[HEADER_KEY] = fingerprint(split.document(self._aliases(split)))
        self.byte_count += sum(tensor.byte_count for tensor in tensors.values())
        self._add(part.tensors_file, safetensors_writer(tensors, metadata))

    def _add_json_file(self, part: naming.Part, split: Split) -> None:
        aliases = self._aliases(split)
        is_only_tensors = split.is_flat and bool(self._stored_tensors(split))
        if is_only_tensors and naming.is_transformers_weights(part.source):
            if split.types:
                split.notes.append("_metadata: left out, as transformers does not read it")
        elif split.types or aliases or not is_only_tensors:
            self._add(part.json_file, json_writer(split.document(aliases)))

    def _ties_in(self, split: Split) -> dict[str, str]:
        return {key: self.tied[key] for key in split.tensors if key in self.tied}

    def _aliases(self, split: Split) -> dict[str, str]:
        """The keys that get no data of their own, each with the key that has it."""
        if self.settings.share_tied:
            return self._ties_in(split)
        return {}

    def _stored_tensors(self, split: Split) -> dict[str, Tensor]:
        aliases = self._aliases(split)
        if not aliases:
            return split.tensors
        return {key: tensor for key, tensor in split.tensors.items() if key not in aliases}

    def _index_document(self, index: naming.ShardIndex, splits: dict[naming.Part, Split]) -> object:
        weight_map: dict[str, str] = {}
        for part, split in splits.items():
            problem = _mismatch(index, part, split, weight_map)
            if problem:
                raise Refused(f"{part.source} {problem}, so it does not match {index.source}")
            shard_name = os.path.basename(part.tensors_file)
            weight_map |= dict.fromkeys(self._stored_tensors(split), shard_name)
        metadata = {**index.metadata, "total_size": self.byte_count}
        return {"metadata": metadata, "weight_map": weight_map}

    def _add(self, path: str, writer: Writer) -> None:
        if path in self.outputs:
            raise UserError(f"two outputs would be called {path}; rename one of the shards")
        self.outputs[path] = writer

    def _require_drops_to_match(self) -> None:
        dropped = [name for walk in self.walks.values() for name in walk.dropped]
        for option in self.settings.drop:
            if not any(drops(option, name, self.settings.key) for name in dropped):
                raise UserError(
                    f"--drop {option}: there is no such key; nested keys join with dots"
                )


def leaving_out(source: Source, settings: Settings, blocked: Blocked) -> Conversion | None:
    """The same conversion without the keys in its way, if that is fit to suggest.

    It is not if those keys hold weights, or if no tensor data would be left.
    """
    for _ in range(_MOST_ROUNDS_OF_DROPS):
        can_be_typed = all(key.isprintable() for key in blocked.drops)
        if not blocked.drops or not can_be_typed:
            return None
        settings = settings._replace(drop=(*settings.drop, *blocked.drops))
        try:
            conversion = Conversion(source, settings)
        except Blocked as again:
            blocked = again
        except (Refused, UserError):
            return None
        else:
            if conversion.drops_weights or not conversion.byte_count:
                return None
            return conversion
    return None


def cannot_write(error: OSError) -> UserError:
    return UserError(f"cannot write the output: {error.strerror}; nothing was written")


def _write_one(writer: Writer, on_bytes: OnBytes, file: IO[bytes]) -> None:
    writer(file, on_bytes)


def _mismatch(
    index: naming.ShardIndex, part: naming.Part, split: Split, earlier_keys: Mapping[str, str]
) -> str | None:
    """How a shard's keys differ from what the index says of it."""
    for key, shard in index.keys.items():
        if shard != part.source or key in split.tensors:
            continue
        if not any(drops(dropped, key, None) for dropped in split.dropped):
            return f"lacks `{key}`"
    for key in split.tensors:
        if key in earlier_keys:
            return f"repeats `{key}`"
    return None


def _ties(split: Split) -> dict[str, str]:
    """Each key that is the very same view of the same data as an earlier key, with that key."""
    first_keys: dict[Tensor, str] = {}
    ties = {}
    for key, tensor in split.tensors.items():
        if not tensor.byte_count:
            continue
        view = tensor
        if tensor.requires_grad:  # a parameter is tied to a plain tensor of the same data, too
            view = tensor._replace(requires_grad=False)
        first_key = first_keys.setdefault(view, key)
        if first_key != key:
            ties[key] = first_key
    return ties
