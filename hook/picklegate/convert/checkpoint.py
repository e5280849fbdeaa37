"""Open a checkpoint as inert values, and say where its tensor data lies.

Only the pickle is read here. A tensor's data stays in the file until a writer copies it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NamedTuple

from picklegate.core.blobs import Blob, Window
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged, Refused
from picklegate.core.formats import compression, legacy, npy, sniff, zipdir, zips
from picklegate.core.formats.contents import read_contents
from picklegate.core.opcodes.machine import Machine
from picklegate.core.opcodes.values import Node, Span, is_kind
from picklegate.core.records import Limits

_OTHER_ZIPS = {
    "torchscript": "a TorchScript archive; load it and save its `state_dict()`, or export to ONNX",
    "torch-package": "a torch.package archive; load it and save the model's `state_dict()`",
    "pt2": "an exported program; load it and save its `state_dict`",
    "sb3-zip": "a Stable-Baselines3 archive; unzip it and convert `policy.pth`",
}
_ANY_ZIP = "a zip archive; extract it and convert the checkpoint inside"
_TORCH_TAR = (
    "in torch's oldest format; if you trust it, save it again:"
    ' `torch.save(torch.load(path, map_location="cpu", weights_only=False), path)`'
)
_DISTRIBUTED = (
    "it is one part of a distributed checkpoint; make one torch file of its folder first:"
    " `python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt`"
)
_MOST_PADDING = 4096  # bytes of white space that may follow the object


class Bytes(NamedTuple):
    """Raw bytes, opened only when they are copied."""

    size: int
    open: Callable[[], AbstractContextManager[Blob]]


class _MemberBytes:
    """The same for a zip member. It is kept small, since a file can have 300,000."""

    __slots__ = ("_archive", "_flags", "_method", "_offset", "_stored_size", "size")

    def __init__(self, archive: Blob, member: zipdir.Member) -> None:
        self._archive = archive
        self._flags = member.flags
        self._method = member.method
        self._offset = member.header_offset
        self._stored_size = member.stored_size
        self.size = member.size

    def open(self) -> Blob:
        member = zipdir.Member(
            name="",
            flags=self._flags,
            method=self._method,
            stored_size=self._stored_size,
            size=self.size,
            header_offset=self._offset,
        )
        return zipdir.open_member(self._archive, member, Budget(Limits(), self._archive.size()))


Data = Bytes | _MemberBytes


class Checkpoint(NamedTuple):
    value: Any  # what a loader would return, as inert values
    storages: dict[str, Data]  # torch's, by key
    budget: Budget
    is_torch: bool = False  # `torch.load` opens it as it is
    is_paddle: bool = False  # Paddle saved it, and takes each array of uint16 for bfloat16
    big_endian: bool = False
    pickle_size: int = 0  # the bytes that its values were read from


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
        if read_contents(blob).format == "torch-tar":
            raise Refused(f"it is {_TORCH_TAR}")
        raise Refused("it is a tar archive; extract it and convert the checkpoint inside")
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
    end_of_storages = None
    is_torch = legacy.is_magic(value)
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
    return Checkpoint(
        value,
        storages,
        budget,
        is_torch=is_torch,
        is_paddle="StructuredToParameterName@@" in keys,
        pickle_size=machine.cursor.position - start,
    )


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
    members = _members_by_name(blob, budget)

    def open_member(name: str) -> Blob:
        return resources.enter_context(zipdir.open_member(blob, members[name], budget))

    layout = zips.layout_of(list(members)).name
    if layout == "npz":
        files = ((member.name, open_member(name)) for name, member in members.items())
        return _open_npz(files, budget)
    if layout != "torch-zip":
        raise Refused(f"it is {_OTHER_ZIPS.get(layout, _ANY_ZIP)}")

    root = zips.torch_root(list(members))
    byte_order = f"{root}byteorder"
    big_endian = byte_order in members and open_member(byte_order).read_at(0, 8) == b"big"
    pickle = open_member(f"{root}data.pkl")
    storages: dict[str, Data] = {
        name.removeprefix(f"{root}data/"): _MemberBytes(blob, member)
        for name, member in members.items()
        if name.startswith(f"{root}data/")
    }
    members.clear()  # Their memory then serves the pickle's values.
    checkpoint = _open_pickle(pickle, 0, budget)
    return checkpoint._replace(storages=storages, is_torch=True, big_endian=big_endian)


def _members_by_name(blob: Blob, budget: Budget) -> dict[str, zipdir.Member]:
    """A zip's members, by their names in lower case, since torch ignores case."""
    *_, archive = zipdir.open_zip(blob, budget)
    if archive.start:
        raise Refused(_DISTRIBUTED)
    members = {member.name.lower(): member for member in archive.members}
    if len(members) < len(archive.members):
        raise Damaged("a name occurs twice in the archive, so loaders could disagree")
    return members


def _open_npz(files: Iterable[tuple[str, Blob]], budget: Budget) -> Checkpoint:
    """The arrays as a dict, whose keys are the files' names without `.npy`."""
    arrays = Node("dict")
    arrays.pairs = []
    pickle_size = 0
    for name, blob in files:
        array = _open_npy(blob, budget)
        arrays.pairs += [name[: -len(".npy")], array.value]
        pickle_size += array.pickle_size
    return Checkpoint(arrays, {}, budget, pickle_size=pickle_size)
