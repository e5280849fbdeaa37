"""One conversion, of a file or a set of shards: read, plan everything, then write everything."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Literal, NamedTuple

from picklegate.convert.read import naming
from picklegate.convert.read.checkpoint import Checkpoint, open_checkpoint
from picklegate.convert.read.files import Files
from picklegate.convert.read.tensors import Tensor
from picklegate.convert.safetensors import pair
from picklegate.convert.safetensors import write as writing
from picklegate.convert.safetensors.split import Plan
from picklegate.convert.torch.simplify import Rewrite
from picklegate.convert.torch.write import TorchFile
from picklegate.convert.walk import Blocked, Walk, drops
from picklegate.core.blobs import Blob
from picklegate.core.budget import EXACT_OPCODE, Budget
from picklegate.core.errors import ContentMissing, NotAFile, Refused, Unreadable, UserError
from picklegate.core.records import Limits

# What a trial may read, so that advice never holds up a commit: about 6,000 tensors.
_TRIAL_OPCODES = 200_000
_TRIAL_LIMITS = Limits(members=6000, bytes=16 << 20)


class Settings(NamedTuple):
    to: Literal["safetensors", "torch"] = "safetensors"
    output: str | None = None
    key: str | None = None
    drop: tuple[str, ...] = ()
    share_tied: bool = False
    force: bool = False

    def arguments(self) -> list[str]:
        """The words after `picklegate convert PATH`."""
        options = [
            ("--to", None if self.to == "safetensors" else self.to),
            ("--key", self.key),
            *(("--drop", key) for key in self.drop),
            ("-o", self.output),
        ]
        words = []
        for option, value in options:
            if value is not None:
                words += [f"{option}={value}"] if value.startswith("-") else [option, value]
        return words + ["--share-tied"] * self.share_tied + ["--force"] * self.force


class Source:
    """A checkpoint, or the whole set that it is a shard of. `resources` keeps them open."""

    def __init__(
        self,
        path: str,
        files: Files,
        resources: ExitStack,
        *,
        alone: bool = False,
        is_trial: bool = False,
        already_open: Blob | None = None,
    ) -> None:
        self.files, self.resources = files, resources
        index = None if alone else naming.find_index(path, files)
        self.index = naming.read_index(index, files) if index else None
        self.checkpoints: dict[str, Checkpoint] = {}
        for each in self.index.shards if self.index else [path]:
            with self.reading(each):
                blob = each == path and already_open
                blob = blob or resources.enter_context(files.open(each))
                budget = Budget(_TRIAL_LIMITS if is_trial else Limits(), blob.size())
                if is_trial:
                    budget.lower_work_limit(EXACT_OPCODE * _TRIAL_OPCODES)
                self.checkpoints[each] = open_checkpoint(blob, budget, resources)
        self.paths = (*self.checkpoints, *([index] if index else []))

    @contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """Name the file in whatever goes wrong."""
        try:
            yield
        except (Refused, Unreadable, NotAFile) as error:
            self.files.require_unchanged(path)  # a file that is being saved looks damaged
            lines = [f"{path}: {line}" for line in error.args]
            if isinstance(error, Blocked):
                raise Blocked(lines, error.drops) from None
            raise Refused(*lines) from None
        except ContentMissing as missing:
            raise UserError(f"{path}: {missing}; fetch it first, with `git lfs pull`") from None
        except (FileNotFoundError, IsADirectoryError):
            raise UserError(f"{path}: no such file; check the path") from None


class Conversion:
    """Planned on creation, with nothing written yet."""

    def __init__(self, source: Source, settings: Settings, signature: str | None = None) -> None:
        self.source, self.settings, self._signature = source, settings, signature
        self.walks: dict[str, Walk] = {}  # by input
        self.outputs: dict[str, writing.Writer] = {}
        self.tied: dict[str, str] = {}
        self.names: set[str] = set()  # the globals in the outputs
        self.byte_count = 0
        self._plan_torch() if settings.to == "torch" else self._plan_safetensors()
        dropped = [name for walk in self.walks.values() for name in walk.dropped]
        for option in settings.drop:
            if not any(drops(option, name, settings.key) for name in dropped):
                raise UserError(
                    f"--drop {option}: there is no such key; nested keys join with dots"
                )

    @property
    def is_lossy(self) -> bool:
        """In training arguments a masked value is a secret. Elsewhere it may be data."""
        return any(
            walk.dropped or walk.is_partial or (walk.masked and not walk.is_settings)
            for walk in self.walks.values()
        )

    @property
    def rival(self) -> str | None:
        """A single file that is there, and that a loader would take in place of the new shards."""
        single = naming.unsharded(list(self.outputs)[-1])
        return single if self.source.index and self.source.files.exists(single) else None

    @property
    def is_equivalent(self) -> bool:
        """Whether it makes a torch file that any code reads as it does the original."""
        return not self.is_lossy and all(
            isinstance(walk, Rewrite) and not walk.needs_edits and not walk.masked
            for walk in self.walks.values()
        )

    def write(self, targets: Mapping[str, str], on_bytes: writing.OnBytes) -> None:
        """Write each output to its target, and close the inputs."""

        def finish_reading() -> None:
            self.source.files.require_unchanged(*self.source.paths)
            self.source.resources.close()  # Windows cannot replace an open file

        self.source.checkpoints.clear()  # their memory then serves the writing
        try:
            for target in targets.values():
                os.makedirs(os.path.dirname(target) or ".", exist_ok=True)
            writers = {targets[path]: writer for path, writer in self.outputs.items()}
            writing.write_all(writers, on_bytes, finish_reading)
        except Unreadable as error:
            finish_reading()
            raise Refused(f"the tensor data cannot be read: {error}; nothing was written") from None
        except OSError as error:
            raise UserError(
                f"cannot write the output: {error.strerror}; nothing was written"
            ) from None

    def _plan_torch(self) -> None:
        ((path, checkpoint),) = self.source.checkpoints.items()
        with self.source.reading(path):
            walk = self.walks[path] = Rewrite(checkpoint, self.settings.key, self.settings.drop)
        file, walk.tree = TorchFile(walk.tree, walk.repeated), None
        self.names, self.byte_count = file.names, file.byte_count
        self._add(naming.plain_file(path, self.settings.output), file.write)

    def _plan_safetensors(self) -> None:
        index, (_, output, key, drop, *_) = self.source.index, self.settings
        target, parts = (
            naming.sharded(index, output)
            if index
            else ("", [naming.single(self.source.paths[0], output)])
        )
        plans = {}
        for part in parts:
            with self.source.reading(part.source):
                plan = Plan(self.source.checkpoints[part.source], key, drop)
            self.walks[part.source] = plans[part] = plan
            self.tied |= _ties(plan)
        for part, plan in plans.items():
            self._add_outputs(part, plan)
        if index:
            self._add(target, writing.json_writer(self._new_index(index, plans)))

    def _stored(self, plan: Plan) -> dict[str, Tensor]:
        if not self.settings.share_tied:
            return plan.tensors
        return {key: tensor for key, tensor in plan.tensors.items() if key not in self.tied}

    def _add_outputs(self, part: naming.Part, plan: Plan) -> None:
        tensors = self._stored(plan)
        ties = {key: self.tied[key] for key in plan.tensors if key in self.tied}
        aliases = ties if self.settings.share_tied else {}
        if tensors:
            is_torch = any(tensor.is_torch for tensor in tensors.values())
            # Ties go in the metadata as safetensors' own `save_model` records them.
            metadata = {**ties, "format": "pt" if is_torch else "np"}
            if self._signature:
                metadata[pair.SIGNATURE_KEY] = self._signature
            if not plan.is_flat:
                metadata[pair.HEADER_KEY] = pair.fingerprint(plan.document(aliases))
            self.byte_count += sum(tensor.byte_count for tensor in tensors.values())
            self._add(part.tensors_file, writing.safetensors_writer(tensors, metadata))
        if plan.is_flat and tensors and naming.is_transformers_weights(part.source):
            if plan.types:
                plan.notes.append("_metadata: left out, as transformers does not read it")
        elif not plan.is_flat or plan.types or aliases or not tensors:
            self._add(part.json_file, writing.json_writer(plan.document(aliases)))

    def _new_index(self, index: naming.Index, plans: dict[naming.Part, Plan]) -> object:
        weight_map: dict[str, str] = {}
        for part, plan in plans.items():
            listed = [key for key, shard in index.keys.items() if shard == part.source]
            absent = [
                key
                for key in listed
                if key not in plan.tensors and not any(drops(d, key, None) for d in plan.dropped)
            ]
            twice = [key for key in plan.tensors if key in weight_map]
            if absent or twice:
                problem = f"lacks `{absent[0]}`" if absent else f"repeats `{twice[0]}`"
                raise Refused(f"{part.source} {problem}, so it does not match {index.source}")
            weight_map |= dict.fromkeys(self._stored(plan), os.path.basename(part.tensors_file))
        metadata = index.metadata if isinstance(index.metadata, dict) else {}
        return {"metadata": {**metadata, "total_size": self.byte_count}, "weight_map": weight_map}

    def _add(self, path: str, writer: writing.Writer) -> None:
        if path in self.outputs:
            raise UserError(f"two outputs would be called {path}; rename one of the shards")
        self.outputs[path] = writer


def leaving_out(source: Source, settings: Settings, blocked: Blocked) -> Conversion | None:
    """The same conversion without the keys in its way, if that works."""
    for _ in range(4):  # each shard can have keys of its own
        if not blocked.drops or not all(key.isprintable() for key in blocked.drops):
            break
        settings = settings._replace(drop=(*settings.drop, *blocked.drops))
        try:
            return Conversion(source, settings)
        except Blocked as again:
            blocked = again
        except (Refused, UserError):
            break
    return None


def is_our_json(path: str, files: Files) -> bool:
    """Training arguments have no header, but only ours keep their private fields."""
    document = files.read_json(path) if path.endswith(".json") else {}
    return pair.HEADER_KEY in document or {"output_dir", "_n_gpu"} <= document.keys()


def _ties(plan: Plan) -> dict[str, str]:
    """Each key that is the very same view as an earlier one, with that one."""
    first: dict[Tensor, str] = {}
    views = (
        (key, tensor._replace(requires_grad=False) if tensor.requires_grad else tensor)
        for key, tensor in plan.tensors.items()
    )
    return {
        key: first[view]
        for key, view in views
        if view.byte_count and first.setdefault(view, key) != key
    }
