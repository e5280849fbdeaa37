"""One conversion, of a file or a set of shards: plan everything, and only then write anything."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from typing import IO, Literal, NamedTuple

from picklegate import atomic
from picklegate.convert import meaning, naming
from picklegate.convert.checkpoint import open_checkpoint
from picklegate.convert.inputs import ShardIndex, Source
from picklegate.convert.restore import HEADER_KEY, fingerprint
from picklegate.convert.strided import OnBytes
from picklegate.convert.tensors import Tensor
from picklegate.convert.to_safetensors import Split, is_stored, write_json, write_tensors
from picklegate.convert.to_torch import Change, Rewrite
from picklegate.convert.torch_file import TorchFile
from picklegate.convert.walk import Blocked, Path, Walk, branches, drops, holds_weights
from picklegate.core import graph
from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import Refused, Unreadable, UserError
from picklegate.core.formats.safetensors import read_header
from picklegate.core.policy.paths import folded
from picklegate.core.records import Limits
from picklegate.escape import option_words
from picklegate.provenance import Provenance

# A refusal names the keys of one shard. The next shard may have others.
_MOST_ROUNDS_OF_DROPS = 4
_MOST_KEYS_TRIED = 20

_LONGEST_NAME = 255  # bytes, on the usual file systems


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
    """The plan for turning a source into outputs. Planning writes nothing, and may be `Refused`."""

    def __init__(self, source: Source, settings: Settings) -> None:
        self.source = source
        self.settings = settings
        self.walks: dict[str, Walk] = {}  # by input
        self.outputs: dict[str, atomic.Writer] = {}  # by path; a JSON file or an index comes last
        self.tensors: dict[str, Tensor] = {}  # by key, for safetensors
        self.tied: dict[str, str] = {}  # each key that repeats a tensor, with the first key
        self.names: set[str] = set()  # the globals in a torch output
        self.changes: dict[Change, list[Path]] = {}  # in a torch output, each with its places
        self.byte_count = 0  # of tensor data
        self._on_bytes: OnBytes = lambda count: None
        if settings.to == "torch":
            self._plan_torch()
        else:
            self._plan_safetensors()
        if any(len(os.fsencode(os.path.basename(path))) > _LONGEST_NAME for path in self.outputs):
            raise UserError("cannot write the output: name too long; choose another with `-o`")
        walks = self.walks.values()
        dropped = [name for walk in walks for name in walk.dropped]
        for option in settings.drop:
            if not any(drops(option, name, settings.key) for name in dropped):
                raise UserError(f"--drop {option}: no such key; nested keys join with dots")

        # What the outputs are
        splits = [walk for walk in walks if isinstance(walk, Split)]
        self.first_output = next(iter(self.outputs))
        self.last_output = next(reversed(self.outputs))
        self.is_in_place = tuple(self.outputs) == source.paths
        # They stand in for whole pickles under the default names, and say so.
        self.has_provenance = not settings.drop and settings.key is None and not settings.output
        # Safetensors that need no JSON file to be understood.
        self.is_flat = bool(splits) and all(split.is_flat for split in splits)
        # Safetensors' own `load_file` reads all that matters.
        self.is_only_tensors = self.is_flat and bool(self.tensors) and not settings.share_tied
        # Made of a Trainer's arguments, or of something shaped like them.
        self.is_settings = any(walk.is_settings for walk in walks)
        # Plain `json.load` reads all of it.
        self.is_only_settings = bool(splits) and all(split.is_plain_json for split in splits)

        # How they differ from the inputs
        self._loses_data = any(walk.loses_data for walk in walks)
        # In training arguments a masked value is a secret. Elsewhere it may be data.
        masks_data = any(walk.masked and not walk.is_settings for walk in walks)
        self.keeps_all_data = not (dropped or self._loses_data or masks_data)
        # An object becomes plain values, with no record of what class it had.
        self.forgets_classes = any(walk.forgets_classes for walk in walks)
        # A torch output holds a value that code must read in another way.
        has_edits = any(change.edit for change in self.changes)
        self.needs_edits = has_edits or self._loses_data or self.forgets_classes
        # It is a torch file that any code reads as it does the original.
        is_whole = not dropped and not any(walk.masked for walk in walks)
        self.is_equivalent = settings.to == "torch" and is_whole and not self.needs_edits

    @property
    def keeps_weights(self) -> bool:
        """Whether every tensor is sure to be in the outputs, whatever else is left out."""
        return not self._loses_data and not self.drops_weights

    @property
    def drops_weights(self) -> bool:
        """Whether there are weights in what `--drop` and `--key` leave out."""
        return any(holds_weights(tuple(walk.dropped_values)) for walk in self.walks.values())

    @property
    def rival(self) -> str | None:
        """An existing single file that a library would load in place of the new shards."""
        single = naming.as_one_file(self.last_output)
        return single if self.source.index and self.source.files.exists(single) else None

    def write(self, locations: Mapping[str, str], on_bytes: OnBytes) -> None:
        """Write each output to its location, with the inputs' permissions, and close the inputs."""
        self._on_bytes = on_bytes
        writers = {locations[path]: writer for path, writer in self.outputs.items()}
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
            self._finish_reading()
            raise cannot_write(error) from None

    def _finish_reading(self) -> None:
        self.source.files.require_unchanged(*self.source.paths)
        self.source.resources.close()  # Windows cannot replace an open file

    def _provenance(self, path: str) -> dict[str, str]:
        """What an output records of its input. That reads all of the input, so no plan asks."""
        if not self.has_provenance:
            return {}
        return Provenance(os.path.basename(path), self.source.content(path).sha256()).as_metadata()

    def _plan_torch(self) -> None:
        path = self.source.path
        with self.source.reading(path):
            walk = Rewrite(self.source.checkpoints[path], self.settings.key, self.settings.drop)
        self.walks[path] = walk
        torch_file = TorchFile(walk.tree)
        walk.tree = None  # it is pickled now, and its memory serves the writing
        self.changes = walk.changes
        self.names = torch_file.names
        self.byte_count = torch_file.byte_count

        def write(file: IO[bytes]) -> None:
            provenance = self._provenance(path)
            comment = json.dumps(provenance) if provenance else ""
            torch_file.write(file, comment.encode(), self._on_bytes)

        self._add(naming.plain_file(path, self.settings.output), write)

    def _plan_safetensors(self) -> None:
        index = self.source.index
        output = self.settings.output
        if index and output:
            if output.endswith((".safetensors", ".json")) and not os.path.isdir(output):
                raise UserError("shards convert to several files, so `-o` must name a folder")
            output = os.path.join(output, "")

        weight_map: dict[str, str] = {}
        for path, checkpoint in self.source.checkpoints.items():
            with self.source.reading(path):
                split = Split(checkpoint, self.settings.key, self.settings.drop)
            if index:
                self._require_to_match(index, path, split)
            tensors_file = naming.tensors_file(path, output)
            stored = self._plan_pair(path, split, tensors_file)
            if index:
                weight_map |= dict.fromkeys(stored, os.path.basename(tensors_file))
        if index:
            metadata = {**index.metadata, "total_size": self.byte_count}
            document = {"metadata": metadata, "weight_map": weight_map}
            self._add(naming.index_file(index.path, output), partial(write_json, document=document))

    def _plan_pair(self, path: str, split: Split, tensors_file: str) -> dict[str, Tensor]:
        """Plan the one or two files that an input becomes. Returns the tensors that get data."""
        ties = _ties(split)
        aliases = ties if self.settings.share_tied else {}  # these keys get no data of their own
        stored = split.tensors
        if aliases:
            stored = {key: tensor for key, tensor in stored.items() if key not in aliases}
        self.walks[path] = split
        self.tensors |= split.tensors
        self.tied |= ties
        self.byte_count += sum(tensor.byte_count for tensor in stored.values())

        def write_tensors_file(file: IO[bytes]) -> None:
            needs_torch = any(tensor.needs_torch for tensor in stored.values())
            # Ties go in the metadata as safetensors' own `save_model` records them.
            metadata = {**ties, "format": "pt" if needs_torch else "np", **self._provenance(path)}
            if not split.is_flat:
                metadata[HEADER_KEY] = fingerprint(split.document(aliases))
            write_tensors(file, stored, metadata, self._on_bytes)

        def write_json_file(file: IO[bytes]) -> None:
            provenance = {} if stored else self._provenance(path)
            write_json(file, split.document(aliases) | provenance)

        if stored:
            self._add(tensors_file, write_tensors_file)
        is_only_tensors = split.is_flat and bool(stored)
        is_for_transformers = re.match(r"pytorch_model[.-]", os.path.basename(path))
        if is_only_tensors and is_for_transformers:
            if split.types:
                split.notes.append("_metadata: left out, as transformers does not read it")
        elif split.types or aliases or not is_only_tensors:
            self._add(naming.json_file(tensors_file), write_json_file)
        return stored

    def _require_to_match(self, index: ShardIndex, path: str, split: Split) -> None:
        """Refuse a shard that lacks a key which the index gives it, or has an earlier shard's."""
        for key, shard in index.keys.items():
            if shard != path or key in split.tensors:
                continue
            if not any(drops(dropped, key, None) for dropped in split.dropped):
                raise Refused(f"{path} lacks `{key}`, so it does not match {index.path}")
        for key in split.tensors:
            if key in self.tensors:
                raise Refused(f"{path} repeats `{key}`, so it does not match {index.path}")

    def _add(self, path: str, writer: atomic.Writer) -> None:
        if folded(path) in map(folded, self.outputs):
            raise UserError(f"two outputs would be called {path}; rename one of the shards")
        self.outputs[path] = writer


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


def way_round(source: Source, settings: Settings, blocked: Blocked) -> Settings | None:
    """Other options with which a blocked conversion has been planned without a refusal."""
    trimmed = leaving_out(source, settings, blocked)
    if trimmed:
        return trimmed.settings
    if source.index:
        return None

    candidates = []
    if settings.to != "torch":
        folder = settings.output if settings.output and naming.is_folder(settings.output) else None
        candidates.append(Settings("torch", folder, settings.key, settings.drop))
    if settings.key is None and not settings.drop:
        keys = _main_keys(source.checkpoints[source.path].value)
        candidates += [settings._replace(key=key) for key in keys]
    for candidate in candidates:
        with suppress(Refused, UserError):
            return Conversion(source, candidate).settings
    return None


def _main_keys(root: object) -> list[str]:
    """The branches that are worth converting alone: those with weights, and the largest first."""
    if meaning.is_module(root):
        return []  # Its branches are torch's bookkeeping.
    ranks = {
        key: (holds_weights(branch), sum(1 for _ in graph.walk(branch)))
        for key, branch in islice(branches(root).items(), _MOST_KEYS_TRIED)
        if key.isprintable() and branches(branch)
    }
    return sorted(ranks, key=ranks.__getitem__, reverse=True)


def has_same_tensors(pickle: Blob, conversions: Iterable[Callable[[], Blob]]) -> bool:
    """Whether some safetensors files hold just a pickle's tensors, bit for bit.

    This stands in for the hash, which release 0.3.0 did not record. Each function opens one file.
    One that shares no key with the pickle is passed over, since it is made of another shard.
    """
    with ExitStack() as resources, suppress(Refused, Unreadable):
        checkpoint = open_checkpoint(pickle, Budget(Limits(), pickle.size()), resources)
        tensors = Split(checkpoint, key=None, drop=()).tensors
        found: set[str] = set()
        for open_conversion in conversions:
            with open_conversion() as blob:
                header = read_header(blob)
                if header.tensors.keys().isdisjoint(tensors):
                    continue
                for key in header.tensors:
                    if key not in tensors or not is_stored(tensors[key], key, header, blob):
                        return False
            found.update(header.tensors)
        return bool(found) and found == tensors.keys()
    return False


def cannot_write(error: OSError) -> UserError:
    return UserError(f"cannot write the output: {error.strerror}; nothing was written")


def _ties(split: Split) -> dict[str, str]:
    """Each key that is the very same view of the same data as an earlier key, with that key."""
    first_keys: dict[Tensor, str] = {}
    ties = {}
    for key, tensor in split.tensors.items():
        view = tensor
        if tensor.requires_grad:  # a parameter is tied to a plain tensor of the same data, too
            view = tensor._replace(requires_grad=False)
        first_key = first_keys.setdefault(view, key)
        if first_key != key and tensor.byte_count:
            ties[key] = first_key
    return ties
