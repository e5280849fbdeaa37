"""Whether `torch.load(weights_only=True)` takes a file, and the allowlist with which it would.

`core.weights_only` finds what torch objects to. This adds whether an allowlist helps, and writes
the Python that sets one up.
"""

import keyword
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from picklegate.core import graph
from picklegate.core.blobs import Blob
from picklegate.core.errors import Irregular
from picklegate.core.names import GETATTR, LOAD_FROM_BYTES, LOAD_TYPE, PARTIALS, is_identifier_path
from picklegate.core.opcodes.dtypes import pickled_dtype
from picklegate.core.opcodes.values import Global, Node
from picklegate.core.policy.danger import danger_of
from picklegate.core.records import Contents, Limits, Sighting
from picklegate.core.weights_only.objections import ExaminedFile, torch_files
from picklegate.core.weights_only.torch_rules import BLOCKED_MODULES, torch_spelling

# These pass the gate because it follows what they fetch, load or call. Torch would not.
_UNBOUNDED = (GETATTR, LOAD_TYPE, LOAD_FROM_BYTES, *PARTIALS)

# These functions return an object that is then given state, so its class must be allowed too.
_RESULT_CLASSES = {
    "numpy.random._pickle.__generator_ctor": "numpy.random.Generator",
    "numpy.random._pickle.__randomstate_ctor": "numpy.random.RandomState",
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": "numpy.random.SeedSequence",
}

# The stems of the classes in `numpy.dtypes`, by numpy's kind letter.
_SIZED_DTYPES = {"i": "Int", "u": "UInt", "f": "Float", "c": "Complex"}
_OTHER_DTYPES = {
    "b": "Bool",
    "O": "Object",
    "S": "Bytes",
    "U": "Str",
    "V": "Void",
    "M": "DateTime64",
    "m": "TimeDelta64",
}

_FROM_BEST_TO_WORST = ("loads", "needs-allowlist", "blocked")


class Loading(NamedTuple):
    """How loading a file with `weights_only=True` would go."""

    verdict: Literal["loads", "needs-allowlist", "blocked"]
    reason: str
    objections: tuple[str, ...] = ()  # as the `weights-only` rule words them
    # With "needs-allowlist": by the name that torch looks up, the name to import and allow.
    allowlist: Mapping[str, str] = {}
    members: Mapping[str, str] = {}  # for an archive, the verdict of each torch file in it


def loading_of(blob: Blob, contents: Contents, path: str, limits: Limits) -> Loading | None:
    """None stands for a file that nobody would hand to `torch.load`, whole or in part."""
    if not (contents.has_pickle or contents.has_torch_file):
        return None
    names_torch = any(each.module.startswith("torch.") for each in contents.sightings)
    if contents.format == "pickle" and names_torch:
        return _blocked("`pickle.dump` wrote it, and `torch.load` is for `torch.save`")
    found = torch_files(blob, contents, path, limits)
    if not found:
        return None
    if len(found) == 1 and found[0].member is None:
        return _loading_of_one(found[0])
    return _loading_of_archive(found, path)


def _loading_of_archive(found: Sequence[ExaminedFile], path: str) -> Loading:
    """An archive fares as its worst member does, and one allowlist serves them all."""
    by_member = [(each.member or path, _loading_of_one(each)) for each in found]
    name, worst = max(by_member, key=lambda pair: _FROM_BEST_TO_WORST.index(pair[1].verdict))
    members = {member: loading.verdict for member, loading in by_member}
    if worst.verdict == "loads":
        reason = "The torch files in it name only what torch allows by default."
        return Loading("loads", reason, members=members)

    objections = tuple(
        f"{member}: {clause}" for member, loading in by_member for clause in loading.objections
    )
    allowlist: dict[str, str] = {}
    if worst.allowlist:
        for _, loading in by_member:
            allowlist.update(loading.allowlist)
    return Loading(worst.verdict, f"{name}: {worst.reason}", objections, allowlist, members)


def _loading_of_one(file: ExaminedFile) -> Loading:
    if not file.objections:
        return Loading("loads", "It names only what torch allows by default.")
    objections = tuple(each.clause for each in file.objections)
    for sighting in file.unlisted:
        if not _is_fit_to_allow(sighting):
            cause = f"it needs {sighting.dotted}, and allowing that could run any code"
            return _blocked(f"{cause}; save it again as tensors and plain values", objections)
    for objection in file.objections:
        if not objection.allowlist_helps:
            return _blocked(f"{objection.clause}; {objection.remedy}", objections)

    names = {each.canonical for each in file.unlisted}
    if "pathlib.WindowsPath" in names:
        reason = (
            "No allowlist helps on systems other than Windows: it holds a `WindowsPath`, which"
            " only Windows can create. Convert it, or save each path as `str(path)`."
        )
        return Loading("blocked", reason, objections)
    try:
        allowlist = _allowlist_for(file)
    except Irregular as oddity:
        return _blocked(f"{oddity}; save it again", objections)
    reason = "It loads once these are allowed. Running the snippet imports them, so read it first."
    if "pathlib.PosixPath" in names:
        reason += " Its `PosixPath` does not load on Windows, whatever the allowlist."
    return Loading("needs-allowlist", reason, objections, allowlist)


def _blocked(cause: str, objections: tuple[str, ...] = ()) -> Loading:
    return Loading("blocked", f"No allowlist helps: {cause}.", objections)


def _is_fit_to_allow(sighting: Sighting) -> bool:
    if sighting.canonical in _UNBOUNDED or sighting.module in BLOCKED_MODULES:
        return False
    # The name is written into Python. It comes from the file, and could be anything.
    if not sighting.resolved or not is_identifier_path(sighting.dotted):
        return False
    if any(keyword.iskeyword(part) for part in sighting.dotted.split(".")):
        return False
    return not danger_of(sighting)


# The allowlist


def _allowlist_for(file: ExaminedFile) -> dict[str, str]:
    """Raises Irregular on a dtype that numpy would not write."""
    allowlist = {torch_spelling(each.module, each.name): each.canonical for each in file.unlisted}
    # The file gives state to objects of some of numpy's classes, and never names those.
    for node, _ in graph.walk(file.value):
        if type(node) is not Node or not node.states:
            continue
        unnamed = _RESULT_CLASSES.get(node.kind)
        if node.kind == "numpy.dtype":
            unnamed = f"numpy.dtypes.{_dtype_stem(node)}DType"
        if unnamed:
            allowlist[unnamed] = unnamed
    return allowlist


def _dtype_stem(node: Node) -> str:
    """`Float32` for a dtype of the class `numpy.dtypes.Float32DType`."""
    has_class_for_code = bool(node.args) and type(node.args[0]) is Global  # as a recarray's has
    if has_class_for_code:
        return "Void"
    dtype = pickled_dtype(node)
    if dtype.code == "f" and dtype.size > 8:
        return "LongDouble"
    if dtype.code == "c" and dtype.size > 16:
        return "CLongDouble"
    if dtype.code in _SIZED_DTYPES:
        return f"{_SIZED_DTYPES[dtype.code]}{dtype.size * 8}"
    return _OTHER_DTYPES[dtype.code]


def snippet(allowlist: Mapping[str, str]) -> str:
    """The imports and the call of `add_safe_globals`."""
    imports = ["import torch"]
    items = []
    taken = {"torch"}
    for looked_up, dotted in sorted(allowlist.items()):
        module, _, name = dotted.rpartition(".")
        alias = name
        while alias in taken:
            alias += "_"
        taken.add(alias)
        if alias == name:
            imports.append(f"from {module} import {name}")
        else:
            imports.append(f"from {module} import {name} as {alias}")
        # In a pair, an object is allowed under the file's spelling, wherever it lives today.
        items.append(f'    ({alias}, "{looked_up}"),')
    return "\n".join([*imports, "", "torch.serialization.add_safe_globals([", *items, "])", ""])
