"""Which files are torch's, and where `torch.load` finds their pickles.

`torch.load` reads two layouts with `weights_only=True`. A zip has one pickle, `ROOT/data.pkl`, and
a member `ROOT/data/KEY` for each storage. A legacy file is five pickles in a row, of which the
fourth is the saved object.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged
from picklegate.core.formats.containers import zipdir
from picklegate.core.formats.streams import legacy
from picklegate.core.opcodes.machine import Machine
from picklegate.core.records import Contents
from picklegate.core.weights_only.objection import Objection

# The layouts that the restricted loader never reads.
OTHER_LAYOUTS = {
    "torchscript": Objection(
        "is a TorchScript archive, which holds code",
        "use `torch.jit.load` if you trust it",
    ),
    "torch-package": Objection(
        "is a torch.package archive, which holds code",
        "use `torch.package` if you trust it",
    ),
    "pt2": Objection(
        "is an exported program, which `torch.load` does not read",
        "use `torch.export.load` if you trust it",
    ),
    "distcp": Objection(
        "is part of a distributed checkpoint, which `torch.load` does not read",
        "gather the parts with torch's `dcp_to_torch_save`",
    ),
    "torch-tar": Objection(
        "is in torch's oldest format, a tar archive",
        "if you trust it, load it with `weights_only=False` and save it again",
    ),
}

_LEGACY_VERSION = 1001
_LEGACY_PICKLES = 5
_LEGACY_OBJECT = 3
_STORED_OR_DEFLATED = (0, 8)

# What torch requires of a zip's small records, where they are present.
_RECORDS = {
    "version": rb"([1-9]|10)\s*",
    ".data/version": rb"([1-9]|10)\s*",
    "byteorder": rb"little|big",
    ".storage_alignment": rb"\d+\s*",
}


class Pickles(NamedTuple):
    """The pickles that `torch.load` reads. They lie end to end from the start of `blob`."""

    blob: Blob
    total: int
    object_index: int  # which of them is the saved object
    storage_sizes: Mapping[str, int] | None  # a zip's, in bytes, by key


def is_torch_file(contents: Contents) -> bool:
    """Whether torch wrote the file itself. An archive that holds such a file is not one."""
    return contents.format in ("torch-zip", "torch-legacy", *OTHER_LAYOUTS)


@contextmanager
def open_pickles(blob: Blob, contents: Contents, budget: Budget) -> Iterator[Pickles]:
    """Find the pickles of a zip or legacy file. Raises Damaged where torch would not."""
    if contents.format == "torch-legacy":
        _check_legacy_header(blob, budget)
        yield Pickles(blob, _LEGACY_PICKLES, _LEGACY_OBJECT, None)
        return
    records = _zip_records(blob, budget)
    _check_small_records(blob, records, budget)
    sizes = {
        name.removeprefix("data/"): member.size
        for name, member in records.items()
        if name.startswith("data/")
    }
    with zipdir.open_member(blob, records["data.pkl"], budget) as pickle:
        yield Pickles(pickle, 1, 0, sizes)


def _check_legacy_header(blob: Blob, budget: Budget) -> None:
    machine = Machine(blob, 0, budget, keep_values=True)
    if not legacy.is_magic(machine.load()) or machine.load() != _LEGACY_VERSION:
        raise Damaged("it does not start with torch's magic number and version")


def _zip_records(blob: Blob, budget: Budget) -> dict[str, zipdir.Member]:
    """A zip's members by their names below the root folder, which torch matches without case."""
    archives = list(zipdir.open_zip(blob, budget))
    if len(archives) > 1 or archives[0].start > 0 or not archives[0].members:
        raise Damaged("it is not one zip archive from its first byte on")
    members = archives[0].members
    root = members[0].name.partition("/")[0] + "/"
    records = {}
    for member in members:
        if not member.name.startswith(root):
            raise Damaged(f"its member `{member.name}` lies outside the folder `{root}`")
        if member.method not in _STORED_OR_DEFLATED:
            raise Damaged(f"its member `{member.name}` is packed in a way that torch cannot read")
        records[member.name[len(root) :].lower()] = member
    if len(records) < len(members):
        raise Damaged("a name occurs twice in the archive")
    return records


def _check_small_records(blob: Blob, records: dict[str, zipdir.Member], budget: Budget) -> None:
    if "data.pkl" not in records:
        raise Damaged("it has no `data.pkl`")
    if "version" not in records and ".data/version" not in records:
        raise Damaged("it has no `version` record")
    for name, form in _RECORDS.items():
        if name not in records:
            continue
        with zipdir.open_member(blob, records[name], budget) as record:
            if not re.fullmatch(form, record.read_at(0, 64)):
                raise Damaged(f"its `{name}` record is not one that torch knows")
