"""Read the members of a zip, all but those that can only be tensor data."""

from typing import NamedTuple

from picklegate.core.blobs import Blob, Sequential, Window
from picklegate.core.budget import MEMBER
from picklegate.core.errors import Damaged
from picklegate.core.formats.containers import layouts, torchscript, zipdir
from picklegate.core.formats.scan import Expect, Place, Scan


class _Wanted(NamedTuple):
    member: zipdir.Member
    expect: Expect


def read_zip(scan: Scan, blob: Blob, place: Place) -> None:
    """Read each of the archives that lie end to end in a blob, and what lies between them."""
    try:
        for archive in zipdir.open_zip(blob, scan.budget):
            _read_archive(scan, blob, archive, place)
            if archive.gap:
                gap = Window(blob, archive.end, archive.gap)
                scan.read(gap, place.at_offset(archive.end, layer="zip"))
    except Damaged:
        scan.found_container("zip")  # in case the damage came before any layout was known
        raise


def _read_archive(scan: Scan, blob: Blob, archive: zipdir.Archive, place: Place) -> None:
    names = [member.name.lower() for member in archive.members]
    layout = layouts.recognise(names)
    layer = layout.name
    if archive.is_joined and layer == "torch-zip":
        layer = "distcp"
    scan.found_container(layer)

    if torchscript.is_archive(blob.read_at(archive.start, 8), names):
        scan.is_torchscript = True
        for member in torchscript.stray_code(archive.members):
            scan.problem("embedded-code", torchscript.STRAY_CODE, place.inside(layer, member.name))

    wanted = _members_to_read(archive.members, names, layout, _is_torch_file(blob, place))
    # In the file's order, so that an archive inside a compressed stream is decompressed once.
    wanted.sort(key=lambda each: each.member.header_offset)
    read_up_to = 0
    for member, expect in wanted:
        overlaps_another = member.header_offset < read_up_to
        if overlaps_another:
            scan.budget.spend_bytes(member.stored_size)  # such members multiply the file
        read_up_to = max(read_up_to, member.header_offset + member.stored_size)

        inside = place.inside(layer, member.name)
        if layout.code and layout.code.search(member.name.lower()):
            scan.problem("embedded-code", "its loader runs this member", inside)
        if member.size or expect == "pickle":
            with scan.noting_damage(inside):
                _read_member(scan, blob, member, inside, expect)


def _is_torch_file(blob: Blob, place: Place) -> bool:
    """Whether a zip that is laid out for torch will be given to torch, and to no other loader."""
    starts_with_member = blob.read_at(0, 4) == zipdir.LOCAL_MAGIC  # as `torch.load` demands
    return starts_with_member and not place.file_name.lower().endswith((".npz", ".zip"))


def _members_to_read(
    members: list[zipdir.Member], names: list[str], layout: layouts.Layout, is_torch_file: bool
) -> list[_Wanted]:
    """The members that a loader could unpickle, each with what the layout says of it."""
    torch_opens_it = layouts.has_torch_version(names)
    root = layouts.torch_root(names)
    torch_pickles = (root + "data.pkl", root + "constants.pkl")

    wanted = []
    for member, name in zip(members, names, strict=True):
        if layout.storages and layout.storages.fullmatch(name):
            # To other loaders, a member that is named like a storage is a file like any other.
            if not (torch_opens_it and is_torch_file):
                wanted.append(_Wanted(member, "raw"))
        elif torch_opens_it and name in torch_pickles:
            wanted.append(_Wanted(member, "pickle"))
        elif name.startswith(layout.weight_folders):
            wanted.append(_Wanted(member, "raw"))
        else:
            wanted.append(_Wanted(member, "anything"))
    return wanted


def _read_member(
    scan: Scan, blob: Blob, member: zipdir.Member, place: Place, expect: Expect
) -> None:
    scan.budget.spend_work(MEMBER)
    with zipdir.open_member(blob, member, scan.budget) as stream:
        content = Window(stream, 0, member.size)  # loaders stop at the size in the directory
        scan.read(content, place, expect)
        if member.name == "data":
            from picklegate.core.formats.containers.sb3 import read_serialized_values

            read_serialized_values(scan, content, place)
        if isinstance(stream, Sequential) and stream.damage:
            raise Damaged(stream.damage)
        if stream.known_size is not None and stream.known_size < member.size:
            raise Damaged("the member is shorter than the zip directory says")
