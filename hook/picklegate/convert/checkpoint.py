"""Open a checkpoint as inert values, and say where its tensor data lies.

Only the pickle is read here. A tensor's data stays in the file until a writer copies it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NamedTuple

from picklegate.core.blobs import Blob, Window
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged, Refused
from picklegate.core.formats import compression, legacy, npy, sniff, zipdir, zips
from picklegate.core.opcodes.machine import Machine
from picklegate.core.opcodes.values import Node, Span, is_kind
from picklegate.core.records import Limits

_OTHER_ZIPS = {
    "torchscript": "a TorchScript archive; load it and save its `state_dict()`, or export to ONNX",
    "torch-package": "a torch.package archive; load it and save the model's `state_dict()`",
    "pt2": "an exported program; load it and save its `state_dict`",
    "sb3-zip": "a Stable-Baselines3 archive; unzip it and convert `policy.pth`",
}
_ANY_ARCHIVE = "an archive; extract it and convert the checkpoint inside"
_DISTRIBUTED = (
    "it is one part of a distributed checkpoint; make one torch file of its folder first:"
    " `python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt`"
)
_MOST_PADDING = 4096  # bytes of white space that may follow the object


class Bytes(NamedTuple):
    """Raw bytes, opened only when they are copied."""

    size: int
    open: Callable[[], AbstractContextManager[Blob]]


class _MemberBytes(NamedTuple):
    """The same for a zip member. It takes less memory, and a file can have 300,000."""

    archive: Blob
    member: zipdir.Member

    @property
    def size(self) -> int:
        return self.member.size

    def open(self) -> Blob:
        return zipdir.open_member(self.archive, self.member, Budget(Limits(), self.archive.size()))


Data = Bytes | _MemberBytes


class Checkpoint(NamedTuple):
    value: Any  # what a loader would return, as inert values
    storages: dict[str, Data]  # torch's, by key
    budget: Budget
    pickle_size: int  # the bytes that its values were read from
    is_torch: bool = False  # `torch.load` opens it as it is
    is_paddle: bool = False  # Paddle saved it, and takes each array of uint16 for bfloat16
    big_endian: bool = False


def open_checkpoint(blob: Blob, budget: Budget, resources: ExitStack) -> Checkpoint:
    """Read a torch, pickle, joblib or numpy file. Its data can be read until `resources` closes."""
    codec = sniff.codec_of(blob.read_at(0, sniff.HEAD_SIZE))
    if codec is None:
        return _open_uncompressed(blob, budget, resources)
    inflated = resources.enter_context(compression.inflate(blob, codec, budget))
    checkpoint = _open_uncompressed(inflated, budget, resources)
    # Asking for the size decompresses to the end, and only then is damage there known.
    if inflated.size() and inflated.damage:
        raise Damaged(inflated.damage)
    return checkpoint._replace(is_torch=False)


def _open_uncompressed(blob: Blob, budget: Budget, resources: ExitStack) -> Checkpoint:
    head = blob.read_at(0, sniff.HEAD_SIZE)
    if head.startswith(sniff.ZIP_MAGIC):
        return _open_zip(blob, budget, resources)
    if head.startswith(sniff.NPY_MAGIC):
        return _open_npy(blob, budget)
    if sniff.has_tar_magic(head):
        raise Refused(
            "it is a tar archive; extract the checkpoint or, if this is torch's oldest format and"
            " you trust the file, load it with `weights_only=False` and save it again"
        )
    if sniff.is_safetensors(head, blob.known_size):
        raise Refused("it is already a safetensors file")
    return _open_pickle(blob, 0, budget)


def _open_pickle(blob: Blob, start: int, budget: Budget) -> Checkpoint:
    """Read one pickle, or the five of a legacy torch file, which must reach to the blob's end."""
    machine = Machine(blob, start, budget, keep_values=True)
    try:
        value = machine.load()
    except Damaged as damage:
        began_as_pickle = machine.offset > start + 1
        if began_as_pickle:
            raise
        raise Refused("it is not a torch, pickle, joblib or numpy file") from damage

    storages: dict[str, Data] = {}
    is_torch = legacy.is_magic(value)
    end_of_storages = None
    if is_torch:
        found = legacy.read_after_magic(machine)
        value = found.value
        end_of_storages = found.end
        for key, (offset, size) in found.storages.items():
            storages[key] = Bytes(size, partial(Window, blob, offset, size))
    if machine.cursor.broken_frame:
        raise Damaged("a frame ends in the wrong place")
    _require_end(blob, end_of_storages or machine.cursor.position)
    if is_kind(value, "torch.distributed.checkpoint.metadata.Metadata"):
        raise Refused(_DISTRIBUTED)
    keys = value.pairs[::2] if isinstance(value, Node) else ()
    if "UnpackBigParamInfor@@" in keys:
        raise Refused("Paddle cut its large tensors into pieces; save it again with `protocol=4`")
    is_paddle = "StructuredToParameterName@@" in keys
    pickle_size = machine.cursor.position - start
    return Checkpoint(value, storages, budget, pickle_size, is_torch, is_paddle)


def _require_end(blob: Blob, end: int) -> None:
    if blob.read_at(end, _MOST_PADDING).strip() or blob.reaches(end + _MOST_PADDING + 1):
        raise Refused("more data follows the first object, and would be lost; save each on its own")


def _open_npy(blob: Blob, budget: Budget) -> Checkpoint:
    header = npy.read_header(blob, 0, budget)
    if header.data_size is None:  # It is an array of objects, so a pickle follows.
        return _open_pickle(blob, header.data_offset, budget)
    end = header.data_offset + header.data_size
    if not blob.reaches(end):
        raise Damaged("the array breaks off before its end")
    _require_end(blob, end)
    data = Span(blob, header.data_offset, header.data_size)
    return Checkpoint(Node("npy", (header.fields, data)), {}, budget, pickle_size=end)


def _open_zip(blob: Blob, budget: Budget, resources: ExitStack) -> Checkpoint:
    *_, archive = zipdir.open_zip(blob, budget)
    if archive.start:
        raise Refused(_DISTRIBUTED)

    def open_member(member: zipdir.Member) -> Blob:
        return resources.enter_context(zipdir.open_member(blob, member, budget))

    layout = zips.layout_of([member.name.lower() for member in archive.members]).name
    if layout not in ("npz", "torch-zip"):
        raise Refused(f"it is {_OTHER_ZIPS.get(layout, _ANY_ARCHIVE)}")
    spelled = str if layout == "npz" else str.lower  # torch ignores case, and numpy does not
    members = {spelled(member.name): member for member in archive.members}
    if len(members) < len(archive.members):
        raise Damaged("a name occurs twice in the archive, so loaders could disagree")
    if layout == "npz":
        files = {name: _open_npy(open_member(member), budget) for name, member in members.items()}
        return _as_one_dict(files, budget)

    root = zips.torch_root(list(members))
    byte_order = members.get(f"{root}byteorder")
    big_endian = byte_order is not None and open_member(byte_order).read_at(0, 8) == b"big"
    pickle = open_member(members[f"{root}data.pkl"])
    storages: dict[str, Data] = {
        name.removeprefix(f"{root}data/"): _MemberBytes(blob, member._replace(name=""))
        for name, member in members.items()
        if name.startswith(f"{root}data/")
    }
    del archive, members  # Their memory then serves the pickle's values.
    checkpoint = _open_pickle(pickle, 0, budget)
    return checkpoint._replace(storages=storages, is_torch=True, big_endian=big_endian)


def _as_one_dict(files: dict[str, Checkpoint], budget: Budget) -> Checkpoint:
    """The arrays of an npz file, whose keys are the members' names without `.npy`."""
    arrays = Node("dict")
    arrays.pairs = []
    for name, array in files.items():
        arrays.pairs += [name[: -len(".npy")], array.value]
    return Checkpoint(arrays, {}, budget, sum(array.pickle_size for array in files.values()))
