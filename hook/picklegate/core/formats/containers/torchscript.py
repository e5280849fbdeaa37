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

from collections.abc import Iterable

from picklegate.core.sightings import Sighting

STRAY_CODE = "its TorchScript code defines names outside `__torch__`, and loading runs that code"
NO_CLASS = "it ships TorchScript code, but names no `__torch__` class for an entry to vouch for"

_NAMESPACE = "__torch__"
_FLATBUFFER_MARK = b"PTMF"


def is_archive(head: bytes, root: str, names: list[str]) -> bool:
    """Whether `torch.jit.load` takes code from this zip, given that torch opens it at all."""
    if root + "constants.pkl" in names:
        return True
    # Up to torch 1.2 the module was described in JSON.
    if root + "model.json" in names and any(name.startswith(root + "code/") for name in names):
        return True
    # The mobile format's mark is looked for first, and it fits in a zip's first header.
    return head[4:8] == _FLATBUFFER_MARK


def is_stray_code(root: str, name: str) -> bool:
    """Whether a member defines names outside `__torch__`, as `code/collections.py` does."""
    code_folder = root + "code/"
    if not name.startswith(code_folder) or not name.endswith(".py"):
        return False
    module_path = name.removeprefix(code_folder).removesuffix(".py")
    return module_path.partition("/")[0] != _NAMESPACE


def names_own_class(sightings: Iterable[Sighting]) -> bool:
    return any(sighting.module.partition(".")[0] == _NAMESPACE for sighting in sightings)
