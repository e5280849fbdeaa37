"""One conversion, of a file or a set of shards: plan everything, then write everything."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from picklegate.convert import naming, writing
from picklegate.convert.loading import open_checkpoint
from picklegate.convert.plan import Plan, drops
from picklegate.convert.tensors import Tensor
from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import ContentMissing, Refused, Unreadable, UserError
from picklegate.core.records import Limits


class Settings(NamedTuple):
    output: str | None = None
    key: str | None = None
    drop: Sequence[str] = ()
    share_tied: bool = False
    force: bool = False


class Conversion:
    """Planned on creation. `resources` keeps the inputs open until it is written."""

    def __init__(
        self,
        source: str,
        settings: Settings,
        open_input: Callable[[str], Blob],
        resources: ExitStack,
    ) -> None:
        self._settings = settings
        self.index = None
        if location := naming.find_index(source):
            self.index, parts = naming.sharded(location, settings.output)
        else:
            parts = [naming.single(source, settings.output)]
        self.inputs = [part.source for part in parts] + ([self.index.source] if self.index else [])
        self.plans = {part: self._plan(part.source, open_input, resources) for part in parts}
        self.tied = {key: to for plan in self.plans.values() for key, to in _ties(plan).items()}
        self.outputs: dict[str, writing.Writer] = {}
        self.byte_count = 0
        self.on_bytes: Callable[[int], object] = lambda count: None
        for part, plan in self.plans.items():
            self._add_outputs(part, plan)
        if self.index:
            self._add_index(self.index)
        dropped = [name for plan in self.plans.values() for name in plan.dropped]
        for option in settings.drop:
            if not any(drops(option, name, settings.key) for name in dropped):
                raise UserError(
                    f"--drop {option}: there is no such key; nested keys join with dots"
                )

    def write(self) -> None:
        for path in self.outputs:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        try:
            writing.write_all(self.outputs)
        except Unreadable as error:
            raise Refused(f"the tensor data cannot be read: {error}; nothing was written") from None
        except OSError as error:
            raise UserError(
                f"cannot write the output: {error.strerror}; nothing was written"
            ) from None

    def _plan(self, source: str, open_input: Callable[[str], Blob], resources: ExitStack) -> Plan:
        try:
            blob = resources.enter_context(open_input(source))
            budget = Budget(Limits(), blob.size())
            checkpoint = open_checkpoint(blob, budget, resources)
            return Plan(checkpoint, budget, self._settings.key, self._settings.drop)
        except Refused as refusal:
            raise Refused(*(f"{source}: {line}" for line in refusal.args)) from None
        except Unreadable as error:
            raise Refused(f"{source}: {error}; nothing was written") from None
        except ContentMissing as missing:
            raise UserError(f"{source}: {missing}; fetch it first, with `git lfs pull`") from None

    def _stored(self, plan: Plan) -> dict[str, Tensor]:
        aliases = self.tied if self._settings.share_tied else {}
        return {key: tensor for key, tensor in plan.tensors.items() if key not in aliases}

    def _add_outputs(self, part: naming.Part, plan: Plan) -> None:
        tensors = self._stored(plan)
        aliases = {key: self.tied[key] for key in plan.tensors if key not in tensors}
        if tensors:
            is_torch = any(tensor.is_torch for tensor in tensors.values())
            # Aliases go in the metadata as safetensors' own `save_model` records them.
            metadata = {**aliases, "format": "pt" if is_torch else "np"}
            self.byte_count += sum(tensor.byte_count for tensor in tensors.values())
            writer = writing.safetensors_writer(
                tensors, metadata, lambda count: self.on_bytes(count)
            )
            self._add(part.tensors_file, writer)
        if plan.is_flat and tensors and naming.is_transformers_weights(part.source):
            if plan.types:
                plan.notes.append("_metadata: left out, as transformers does not read it")
        elif not plan.is_flat or plan.types or aliases or not tensors:
            self._add(part.json_file, writing.json_writer(plan.document(aliases)))

    def _add_index(self, index: naming.Index) -> None:
        weight_map: dict[str, str] = {}
        for part, plan in self.plans.items():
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
        document = {
            "metadata": {**metadata, "total_size": self.byte_count},
            "weight_map": weight_map,
        }
        self._add(index.target, writing.json_writer(document))

    def _add(self, path: str, writer: writing.Writer) -> None:
        is_input = os.path.exists(path) and any(
            os.path.samefile(path, each) for each in self.inputs
        )
        if is_input or path in self.outputs or os.path.isdir(path):
            raise UserError(f"{path} is an input, a folder or another output; choose one with `-o`")
        if os.path.lexists(path) and not self._settings.force:
            raise UserError(f"{path} exists; choose another name with `-o`, or pass `--force`")
        self.outputs[path] = writer


def _ties(plan: Plan) -> dict[str, str]:
    """Each key that is the very same view as an earlier one, with that one."""
    first: dict[Tensor, str] = {}
    return {
        key: first[tensor]
        for key, tensor in plan.tensors.items()
        if tensor.byte_count and first.setdefault(tensor, key) != key
    }
