"""TorchScript archives, which ship code that torch runs as it loads them.

`torch.load` hands a zip with a `constants.pkl` to `torch.jit.load`. There a global is not
imported. The class `a.b.C` is compiled from the archive's own `code/a/b.py`, and its
`__setstate__` is run, which can write files. So a name says nothing about what it does: an archive
could define `collections.OrderedDict` for itself.

We do not read that code. Two rules see to it that someone vouches for it all the same:

1. All of it lies under `__torch__`, where torch's own exporter puts it, and where no preset has
   a name.
2. The pickles name at least one such class, so the file needs an entry in the policy.
"""

from collections.abc import Iterable, Iterator

from picklegate.core.formats.containers.layouts import has_torch_version, torch_root
from picklegate.core.formats.containers.zipdir import Member
from picklegate.core.sightings import Sighting

STRAY_CODE = "its TorchScript code defines names outside `__torch__`, and loading runs that code"
NO_CLASS = "it ships TorchScript code, but names no `__torch__` class for an entry to vouch for"

_NAMESPACE = "__torch__"
_FLATBUFFER_MARK = b"PTMF"


def is_archive(head: bytes, names: list[str]) -> bool:
    """Whether `torch.jit.load` takes code from a zip, given its first bytes and lowered names."""
    # The mark of the flatbuffer format is looked for first, and it fits in a zip's first header.
    if head[4:8] == _FLATBUFFER_MARK:
        return True
    if not has_torch_version(names):
        return False
    root = torch_root(names)
    if root + "constants.pkl" in names:
        return True
    # Torch's first releases described the module in JSON.
    return root + "model.json" in names and any(name.startswith(root + "code/") for name in names)


def stray_code(members: list[Member]) -> Iterator[Member]:
    """The members that define names outside `__torch__`, as `code/collections.py` does."""
    names = [member.name.lower() for member in members]
    code_folder = torch_root(names) + "code/"
    for member, name in zip(members, names, strict=True):
        if not name.startswith(code_folder) or not name.endswith(".py"):
            continue
        module_path = name.removeprefix(code_folder).removesuffix(".py")
        if module_path.partition("/")[0] != _NAMESPACE:
            yield member


def names_own_class(sightings: Iterable[Sighting]) -> bool:
    return any(sighting.module.partition(".")[0] == _NAMESPACE for sighting in sightings)
