"""Open a checkpoint as inert values, and say where its tensor data lies."""

from __future__ import annotations

from collections.abc import Callable, Set
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

from picklegate.core.blobs import Blob, Window
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged, Refused
from picklegate.core.formats import sniff
from picklegate.core.formats.containers import compression, npy, zipdir
from picklegate.core.formats.containers.zips import recognise, torch_root
from picklegate.core.formats.streams import legacy
from picklegate.core.opcodes.machine import Machine
from picklegate.core.opcodes.values import Node, Span
from picklegate.core.records import Limits

_OTHER_LAYOUTS = {
    "torchscript": "a TorchScript archive; load it and save its `state_dict()`, or export to ONNX",
    "torch-package": "a torch.package archive; load it and save the model's `state_dict()`",
    "pt2": "an exported program; load it and save its `state_dict`",
    "sb3-zip": "a Stable-Baselines3 archive; unzip it and convert `policy.pth`",
}


class Bytes(NamedTuple):
    """Raw bytes, opened only when they are copied."""

    size: int
    open: Callable[[], AbstractContextManager[Blob]]


class Checkpoint(NamedTuple):
    value: Any
    storages: dict[str, Data]  # torch's, by key
    budget: Budget
    is_torch: bool = False  # `torch.load` opens it as it is
    big_endian: bool = False
    opcodes: Set[str] = frozenset()
    pickle_size: int = 0


class _Member:
    """A zip member's data, kept small: a file can have 300,000."""

    __slots__ = ("_archive", "_flags", "_method", "_offset", "_stored_size", "size")

    def __init__(self, archive: Blob, entry: zipdir.Member) -> None:
        self._archive, self._flags, self._method = archive, entry.flags, entry.method
        self._offset, self._stored_size = entry.header_offset, entry.stored_size
        self.size = entry.size

    def open(self) -> Blob:
        entry = zipdir.Member(
            "", self._flags, self._method, self._stored_size, self.size, self._offset
        )
        return zipdir.open_entry(self._archive, entry, Budget(Limits(), self._archive.size()))


Data = Bytes | _Member


def open_checkpoint(blob: Blob, budget: Budget, resources: ExitStack) -> Checkpoint:
    head = blob.read_at(0, sniff.HEAD_SIZE)
    if (match := compression.MAGIC.match(head)) and match.lastgroup:
        inflated = resources.enter_context(compression.inflate(blob, match.lastgroup, budget))
        head = inflated.read_at(0, sniff.HEAD_SIZE)
        checkpoint = _open_uncompressed(inflated, head, budget, resources)
        if inflated.size() and inflated.damage:
            raise Damaged(inflated.damage)
        return checkpoint._replace(is_torch=False)
    return _open_uncompressed(blob, head, budget, resources)


def _open_uncompressed(blob: Blob, head: bytes, budget: Budget, resources: ExitStack) -> Checkpoint:
    if head.startswith(zipdir.MAGIC):
        return _open_zip(blob, budget, resources)
    if head.startswith(sniff.NPY_MAGIC):
        return _open_npy(blob, budget)
    if sniff.has_tar_magic(head):
        raise Refused("it is a tar archive; extract it and convert the checkpoint inside")
    if sniff.is_safetensors(head, blob.known_size):
        raise Refused("it is already a safetensors file")
    return open_pickle(blob, 0, budget)


def open_pickle(blob: Blob, start: int, budget: Budget) -> Checkpoint:
    machine = Machine(blob, start, budget, keep_values=True)
    try:
        value = machine.load()
    except Damaged as damage:
        if machine.offset > start + 1:
            raise
        raise Refused("it is not a torch, pickle, joblib or numpy file") from damage
    storages: dict[str, Data] = {}
    end = None
    if is_torch := legacy.is_magic(value):
        value, places, end = legacy.read_after_magic(machine)
        storages = {key: _stretch(blob, *place) for key, place in places.items()}
    if machine.cursor.broken_frame:
        raise Damaged("a frame ends in the wrong place")
    _require_end(blob, end or machine.cursor.position)
    size = machine.cursor.position - start
    return Checkpoint(value, storages, budget, is_torch, False, machine.opcodes_seen, size)


def _stretch(blob: Blob, offset: int, size: int) -> Data:
    return Bytes(size, lambda: nullcontext(Window(blob, offset, size)))


def _require_end(blob: Blob, end: int) -> None:
    if blob.read_at(end, 4096).strip() or blob.reaches(end + 4097):
        raise Refused("more data follows the first object, and would be lost; save each on its own")


def _open_npy(blob: Blob, budget: Budget) -> Checkpoint:
    header = npy.read_header(blob, 0, budget)
    if header.data_size is None:
        return open_pickle(blob, header.data_offset, budget)
    if not blob.reaches(header.data_offset + header.data_size):
        raise Damaged("the array breaks off before its end")
    _require_end(blob, header.data_offset + header.data_size)
    data = Span(blob, header.data_offset, header.data_size)
    return Checkpoint(Node("npy", (header.fields, data)), {}, budget)


def _open_zip(blob: Blob, budget: Budget, resources: ExitStack) -> Checkpoint:
    archive = zipdir.find_archive(blob, blob.size())
    if archive is None:
        raise Damaged("the zip archive has no directory: it was probably cut off")
    if archive.start:
        raise Refused(
            "it is several archives in one, as in a distributed checkpoint;"
            " gather that with torch's `dcp_to_torch_save` first"
        )
    zipdir.require_one_reading(blob, [archive], budget)
    entries = zipdir.read_entries(blob, archive.directory, 0, budget)
    by_name = {entry.name.lower(): entry for entry in entries}
    if len(by_name) < len(entries):
        raise Damaged("a name occurs twice in the archive, so loaders could disagree")
    layout = recognise(list(by_name)).name

    def member(entry: zipdir.Member) -> Blob:
        return resources.enter_context(zipdir.open_entry(blob, entry, budget))

    if layout == "npz":
        arrays, size = Node("dict"), 0
        pairs: list[Any] = []
        for entry in entries:
            array = _open_npy(member(entry), budget)
            pairs += [entry.name[:-4], array.value]
            size += array.pickle_size
        arrays.pairs = pairs
        return Checkpoint(arrays, {}, budget, pickle_size=size)
    if layout != "torch-zip":
        other = "a zip archive; extract it and convert the checkpoint inside"
        raise Refused(f"it is {_OTHER_LAYOUTS.get(layout, other)}")

    root = torch_root(list(by_name))
    prefix = f"{root}data/"
    byte_order = by_name.get(f"{root}byteorder")
    is_big = byte_order is not None and member(byte_order).read_at(0, 8) == b"big"
    pickle = member(by_name[f"{root}data.pkl"])
    storages: dict[str, Data] = {
        name[len(prefix) :]: _Member(blob, entry)
        for name, entry in by_name.items()
        if name.startswith(prefix)
    }
    del entries, by_name  # their memory then serves the pickle's values
    checkpoint = open_pickle(pickle, 0, budget)
    return checkpoint._replace(storages=storages, is_torch=True, big_endian=is_big)
