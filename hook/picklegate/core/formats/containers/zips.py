"""Zip archives, and the layouts built on them: torch's four, npz and Stable-Baselines3."""

import re
from collections.abc import Callable
from typing import NamedTuple

from picklegate.core.blobs import Blob, Sequential, Window
from picklegate.core.budget import MEMBER
from picklegate.core.errors import Damaged
from picklegate.core.formats.containers import torchscript, zipdir
from picklegate.core.formats.scan import Expect, Place, Scan

_NATIVE_CODE = r"\.(so(\.\d+)*|dll|dylib|pyd|cubin)$"


class Layout(NamedTuple):
    name: str
    expect: Callable[[str], Expect | None] = lambda member: "anything"  # None: raw tensor data
    is_code: Callable[[str], object] = lambda member: False


def read_zip(scan: Scan, blob: Blob, place: Place) -> None:
    """Read each of the archives that lie end to end in a blob, and what lies between them."""
    end = None
    try:
        for archive in zipdir.open_zip(blob, scan.budget):
            if end is not None:
                _read_gap(scan, blob, end, archive.start, place)
            _read_members(scan, blob, archive, place)
            end = archive.end
    except Damaged as damage:
        scan.found_container("zip")
        scan.damaged(damage, place)
    else:
        _read_gap(scan, blob, end or 0, blob.size(), place)


def _read_gap(scan: Scan, blob: Blob, start: int, end: int, place: Place) -> None:
    if start < end:
        scan.read(Window(blob, start, end - start), place.inside("zip", f"bytes@{start}"))


def _read_members(scan: Scan, blob: Blob, archive: zipdir.Archive, place: Place) -> None:
    entries = archive.members
    # Torch matches names without case.
    names = [entry.name.lower() for entry in entries]
    layout = recognise(names)
    layer = "distcp" if archive.is_joined and layout.name == "torch-zip" else layout.name
    scan.found_container(layer)
    wanted = []
    pickles = _torch_pickles(names)
    root = torch_root(names)
    head = blob.read_at(archive.start, 8)
    is_torchscript = bool(pickles) and torchscript.is_archive(head, root, names)
    scan.is_torchscript |= is_torchscript
    # To other loaders, a member that is named like a storage is a file like any other.
    is_torchs = (
        pickles
        and blob.read_at(0, 4) == zipdir.MAGIC[0]
        and not place.file_name.lower().endswith((".npz", ".zip"))
    )
    for entry, name in zip(entries, names, strict=True):
        expect = "pickle" if name in pickles else layout.expect(name)
        if expect or not is_torchs:
            wanted.append((entry, expect or "raw"))
    read_up_to = 0
    # In the file's order, so that a compressed archive is decompressed once.
    for entry, expect in sorted(wanted, key=lambda pair: pair[0].header_offset):
        if entry.header_offset < read_up_to:  # members that overlap multiply the file
            scan.budget.spend_bytes(entry.stored_size)
        read_up_to = max(read_up_to, entry.header_offset + entry.stored_size)
        inside = place.inside(layer, entry.name)
        if layout.is_code(entry.name.lower()):
            scan.problem("embedded-code", "its loader runs this member", inside)
        if is_torchscript and torchscript.is_stray_code(root, entry.name.lower()):
            scan.problem("embedded-code", torchscript.STRAY_CODE, inside)
        if entry.size or expect == "pickle":
            _read_member(scan, blob, entry, inside, expect)


def _read_member(
    scan: Scan, blob: Blob, entry: zipdir.Member, place: Place, expect: Expect
) -> None:
    scan.budget.spend_work(MEMBER)
    try:
        with zipdir.open_member(blob, entry, scan.budget) as stream:
            # Loaders stop at the size that the directory declares.
            member = Window(stream, 0, entry.size) if isinstance(stream, Sequential) else stream
            scan.read(member, place, expect)
            if entry.name == "data":
                from picklegate.core.formats.containers.sb3 import read_serialized_values

                read_serialized_values(scan, member, place)
            if isinstance(stream, Sequential) and stream.damage:
                raise Damaged(stream.damage)
            if stream.known_size is not None and stream.known_size < entry.size:
                raise Damaged("the member is shorter than the zip directory says")
    except Damaged as damage:
        scan.damaged(damage, place)


def torch_root(names: list[str]) -> str:
    """Torch takes the first member's folder as the root of every name."""
    return names[0].partition("/")[0] + "/" if names else ""


def _torch_pickles(names: list[str]) -> tuple[str, ...]:
    """Without a version record torch refuses a zip, which may just have files of these names."""
    root = torch_root(names)
    has_version = root + "version" in names or root + ".data/version" in names
    return (root + "data.pkl", root + "constants.pkl") if has_version else ()


def recognise(names: list[str]) -> Layout:
    root = torch_root(names)
    present = set(names)

    if root + ".data/extern_modules" in present:
        storage = re.compile(re.escape(root) + r"\.data/(ts_code/)?\d+\.storage")
        return Layout(
            "torch-package",
            lambda name: None if storage.fullmatch(name) else "anything",
            lambda name: name.endswith(".py"),
        )
    if root + "archive_format" in present:
        weights = (root + "data/weights/", root + "data/constants/")
        return Layout(
            "pt2",
            lambda name: "raw" if name.startswith(weights) else "anything",
            lambda name: re.search(_NATIVE_CODE, name),
        )
    if root + "data.pkl" in present:
        raw = re.compile(re.escape(root) + r"(data|constants|traced_inputs|bytecode)/\d+")
        return Layout(
            "torchscript" if root + "constants.pkl" in present else "torch-zip",
            lambda name: None if raw.fullmatch(name) else "anything",
        )
    if {"data", "_stable_baselines3_version"} <= present:
        return Layout("sb3-zip")
    return Layout("npz" if names and all(name.endswith(".npy") for name in names) else "zip")
