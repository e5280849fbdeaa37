"""The formats that are built on zip, told apart by their members' names.

Torch matches names without case, so every name here is in lower case.
"""

import re
from typing import NamedTuple

_NATIVE_CODE = r"\.(so(\.\d+)*|dll|dylib|pyd|cubin)$"


class Layout(NamedTuple):
    name: str
    storages: re.Pattern[str] | None = None  # matches members that torch never unpickles
    weight_folders: tuple[str, ...] = ()  # whose members are raw, unless a config says otherwise
    code: re.Pattern[str] | None = None  # is found in the names of members that the loader runs


def recognise(names: list[str]) -> Layout:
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


def has_torch_version(names: list[str]) -> bool:
    """Torch refuses a zip without this record, which may just happen to hold a `data.pkl`."""
    root = torch_root(names)
    return root + "version" in names or root + ".data/version" in names
