"""The members of a zip, all but those that can only be tensor data.

Several formats are built on zip, and are told apart by their members' names. Torch matches names
without case, so `names` are in lower case throughout.
"""

import re
from typing import NamedTuple

from picklegate.core.blobs import Blob, BytesBlob, Window
from picklegate.core.budget import MEMBER
from picklegate.core.errors import Damaged, LimitExceeded
from picklegate.core.formats import sniff, zipdir
from picklegate.core.formats.scan import TORCHSCRIPT_NAMESPACE, Expect, Part, Parts, Place, Scan
from picklegate.core.records import Finding

_NATIVE_CODE = r"\.(so(\.\d+)*|dll|dylib|pyd|cubin)$"
_RUNS_MEMBER = "its loader runs this member"
_TORCH_LAYOUTS = ("torch-zip", "torchscript", "torch-package", "pt2")
# Under these names a zip is opened by numpy or `zipfile`, to which a storage is like any member.
_SUFFIXES_OF_OTHER_LOADERS = ("npy", "npz", "zip")


class Layout(NamedTuple):
    name: str
    storages: re.Pattern[str] | None = None  # matches members that torch never unpickles
    weight_folders: tuple[str, ...] = ()  # whose members are raw, unless a config says otherwise
    code: re.Pattern[str] | None = None  # is found in the names of members that the loader runs


def layout_of(names: list[str]) -> Layout:
    root = torch_root(names)
    present = set(names)

    if root + ".data/extern_modules" in present:
        storages = re.compile(re.escape(root) + r"\.data/(ts_code/)?\d+\.storage")
        return Layout("torch-package", storages, code=re.compile(r"\.py\Z"))
    if root + "archive_format" in present:
        weight_folders = (root + "data/weights/", root + "data/constants/")
        return Layout("pt2", weight_folders=weight_folders, code=re.compile(_NATIVE_CODE))
    if root + "data.pkl" in present:
        storages = re.compile(re.escape(root) + r"(data|constants|traced_inputs|bytecode)/\d+")
        if root + "constants.pkl" in present:
            return Layout("torchscript", storages)
        return Layout("torch-zip", storages)
    if "data" in present and "_stable_baselines3_version" in present:
        return Layout("sb3-zip")
    if names and all(name.endswith(".npy") for name in names):
        return Layout("npz")
    return Layout("zip")


def torch_root(names: list[str]) -> str:
    """The folder in which torch looks for every name: that of the first member."""
    if not names:
        return ""
    return names[0].partition("/")[0] + "/"


def read_zip(scan: Scan, part: Part) -> Parts:
    """Yield the members of each archive that lies in a blob, and whatever lies between those."""
    try:
        for archive in zipdir.open_zip(part.blob, scan.budget):
            yield from _read_archive(scan, part, archive)
            if archive.gap:
                gap = Window(part.blob, archive.end, archive.gap)
                yield Part(gap, part.place.at_offset(archive.end, layer="zip"))
    except Damaged:
        scan.found_container("zip")  # in case the damage came before any layout was known
        raise


def _read_archive(scan: Scan, part: Part, archive: zipdir.Archive) -> Parts:
    names = [member.name.lower() for member in archive.members]
    layout = layout_of(names)
    layer = layout.name
    if archive.is_joined and layer == "torch-zip":
        layer = "distcp"
    scan.found_container(layer)

    # Torch refuses a zip without a version, which may just happen to hold a `data.pkl`.
    root = torch_root(names)
    has_version = root + "version" in names or root + ".data/version" in names
    torch_pickles = (root + "data.pkl", root + "constants.pkl") if has_version else ()
    # `torch.load` also demands a member at the first byte.
    torch_opens_it = has_version and part.blob.read_at(0, 4) == sniff.ZIP_MEMBER_MAGIC
    others_open_it = sniff.suffix_of(part.place.file_name) in _SUFFIXES_OF_OTHER_LOADERS
    is_torchscript = _is_torchscript(part.blob.read_at(archive.start, 8), names, has_version)
    scan.is_torchscript |= is_torchscript

    wanted: list[tuple[zipdir.Member, Expect]] = []
    for member, name in zip(archive.members, names, strict=True):
        if layout.storages and layout.storages.fullmatch(name):
            if others_open_it or not torch_opens_it:
                wanted.append((member, "raw"))
        elif name in torch_pickles:
            wanted.append((member, "pickle"))
        elif name.startswith(layout.weight_folders):
            wanted.append((member, "raw"))
        else:
            wanted.append((member, "anything"))
    # In the file's order, so that an archive inside a compressed stream is decompressed once.
    wanted.sort(key=lambda pair: pair[0].header_offset)

    read_up_to = 0
    for member, expect in wanted:
        overlaps_another = member.header_offset < read_up_to
        if overlaps_another:
            scan.budget.spend_bytes(member.stored_size)  # such members multiply the file
        read_up_to = max(read_up_to, member.header_offset + member.stored_size)

        place = part.place.inside(layer, member.name)
        if layout.code and layout.code.search(member.name.lower()):
            scan.problem(Finding("embedded-code", _RUNS_MEMBER, member=place.member))
        if is_torchscript and _is_stray_code(member.name.lower(), root):
            scan.problem(Finding("embedded-code", _STRAY_CODE, member=place.member))
        if member.size or expect == "pickle":
            with scan.noting_damage(place):
                yield from _read_member(scan, part.blob, member, place, expect)

    if torch_opens_it and archive.start == 0 and layout.name in _TORCH_LAYOUTS:
        scan.found_torch_file(part)


def _read_member(
    scan: Scan, blob: Blob, member: zipdir.Member, place: Place, expect: Expect
) -> Parts:
    scan.budget.spend_work(MEMBER)
    if member.method == zipdir.DEFLATE64:
        scan.not_read("zip members in Deflate64 are not opened", place)
        return
    with zipdir.open_member(blob, member, scan.budget) as stream:
        content = Window(stream, 0, member.size)  # loaders stop at the size in the directory
        yield Part(content, place, expect, is_file=True)
        if member.name == "data":
            yield from _read_sb3_data(scan, content, place)
        if stream.damage:
            raise Damaged(stream.damage)
        if stream.known_size is not None and stream.known_size < member.size:
            raise Damaged("the member is shorter than the zip directory says")


# TorchScript
#
# `torch.load` hands such a zip to `torch.jit.load`. There a global is not imported. The class
# `a.b.C` is compiled from the archive's own `code/a/b.py`, and its `__setstate__` is run, which can
# write files. So an archive could define `collections.OrderedDict` for itself.
#
# We do not read that code. All of it must lie under `__torch__`, where torch's own exporter puts
# it, and where no preset has a name. And `Scan.finish` requires that the pickles name such a class,
# so that the file needs an entry in the policy.

_FLATBUFFER_MARK = b"PTMF"
_STRAY_CODE = "its TorchScript code defines names outside `__torch__`, and loading runs that code"


def _is_torchscript(head: bytes, names: list[str], has_version: bool) -> bool:
    # The mark of the flatbuffer format is looked for first, and it fits in a zip's first header.
    if head[4:8] == _FLATBUFFER_MARK:
        return True
    if not has_version:
        return False
    root = torch_root(names)
    if root + "constants.pkl" in names:
        return True
    # Torch's first releases described the module in JSON.
    return root + "model.json" in names and any(name.startswith(root + "code/") for name in names)


def _is_stray_code(name: str, root: str) -> bool:
    if not name.startswith(root + "code/") or not name.endswith(".py"):
        return False
    module_path = name.removeprefix(root + "code/").removesuffix(".py")
    return module_path.partition("/")[0] != TORCHSCRIPT_NAMESPACE


# Stable-Baselines3

_SB3_KEY = ":serialized:"
# The key as it is, and how an escape of any of its characters starts.
_SIGNS_OF_SB3_KEY = (_SB3_KEY.encode(), b"\\u003", b"\\u006", b"\\u007")
_SB3_MALFORMED = "its Stable-Baselines3 JSON is malformed"
_SB3_SIZE_LIMIT = 64 << 20
_SB3_VALUE_LIMIT = 1_000_000


def _read_sb3_data(scan: Scan, blob: Blob, place: Place) -> Parts:
    """Yield the pickles in a member called `data`, of any zip: the loader asks for nothing more.

    It is JSON, in which each attribute of the model that JSON cannot hold is in base64:

        "observation_space": {":type:": "<class 'Box'>", ":serialized:": "gAWV..."}
    """
    if not _may_be_sb3_data(blob):
        return

    import base64
    import json

    text = blob.read_at(0, _SB3_SIZE_LIMIT + 1)
    most_values = text.count(b",") + text.count(b"[") + text.count(b"{")
    if len(text) > _SB3_SIZE_LIMIT or most_values > _SB3_VALUE_LIMIT:
        raise LimitExceeded("its Stable-Baselines3 JSON is past the limit of 64 MiB or 1M values")
    try:
        document = json.loads(text)
    except ValueError:
        if place.layers[-1] == "sb3-zip":
            raise Damaged(_SB3_MALFORMED) from None
        return  # some other file called `data`, which no loader gets a pickle from
    if not isinstance(document, dict):
        raise Damaged(_SB3_MALFORMED)

    for name, attribute in document.items():
        if not isinstance(attribute, dict) or _SB3_KEY not in attribute:
            continue
        scan.budget.spend_work(MEMBER)
        try:
            pickled = base64.b64decode(attribute[_SB3_KEY].encode())
        except (AttributeError, ValueError):  # no string, or no base64
            raise Damaged(_SB3_MALFORMED) from None
        yield Part(BytesBlob(pickled), place._replace(member=f"{place.member}!{name}"), "pickle")


def _may_be_sb3_data(blob: Blob) -> bool:
    start = blob.read_at(0, 512).lstrip()
    if start and not start.startswith(b"{"):
        return False
    # Search in chunks, so that a large file that merely has this name is not held in memory.
    overlap = b""
    for chunk in blob.chunks():
        text = overlap + chunk
        if any(sign in text for sign in _SIGNS_OF_SB3_KEY):
            return True
        overlap = text[-len(_SB3_KEY) :]
    return False
