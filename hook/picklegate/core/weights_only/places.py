"""Where in a saved object the restricted loader would stop, and at what.

This reads the pickle again with its values kept, which costs several times the gate's own reading.
It is done only for a file in which the survey or the sightings have shown something amiss.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from picklegate.core import graph
from picklegate.core.budget import Budget
from picklegate.core.opcodes.machine import Machine
from picklegate.core.opcodes.values import Global, Node
from picklegate.core.sightings import Sighting
from picklegate.core.weights_only import allowlist
from picklegate.core.weights_only.layout import Pickles
from picklegate.core.weights_only.objection import Objection

# What people call the results of some globals.
_DESCRIPTIONS = {
    "numpy._core.multiarray.scalar": "a numpy scalar",
    "numpy._core.multiarray._reconstruct": "a numpy array",
    "numpy._core.numeric._frombuffer": "a numpy array",
    "numpy.ma.core._mareconstruct": "a masked numpy array",
    "numpy.dtype": "a numpy dtype",
    "numpy.random._pickle.__generator_ctor": "a numpy random generator",
    "numpy.random._pickle.__randomstate_ctor": "a numpy random generator",
    "builtins.bytes": "an empty `bytes`",
}
# The modules whose classes have lower-case names. A plain container has no module.
_LOWER_CASE_CLASSES = ("", "builtins", "collections", "datetime")
_TAKES_ITEMS = {"dict", "builtins.dict", *allowlist.MAPPINGS}
_TAKES_APPENDS = {"list", "builtins.list"}


class SavedObject(NamedTuple):
    """A torch file's object, as inert values."""

    value: Any
    unlisted: tuple[Sighting, ...]  # the globals that it names and the loader does not know
    has_module_source: bool  # the legacy format stores the source of each `nn.Module` class


def read_object(pickles: Pickles, budget: Budget) -> SavedObject:
    machine = Machine(pickles.blob, 0, budget, keep_values=True)
    values = [machine.load() for _ in range(pickles.total)]
    named = [each for each in machine.record.globals.values() if each.owner is None]
    return SavedObject(
        values[pickles.object_index],
        tuple(machine.record.sighting(each, None) for each in named if not _is_built_in(each)),
        machine.record.has_module_source,
    )


def objections_within(root: Any, *, look_into_tensors: bool) -> list[Objection]:
    """One objection for each kind of value that the loader refuses, at the first such value.

    A plain tensor is made of torch's own globals, so it is worth entering only if one of those is
    used oddly somewhere. That spares most of the walk.
    """
    closed = ["numpy.dtype"]  # its fields are more dtypes, at paths that no program would know
    if not look_into_tensors:
        closed.append("torch._utils._rebuild_tensor_v2")

    first: dict[str, Objection] = {}
    counts: Counter[str] = Counter()
    for objection, path in _refused_values(root, closed):
        counts[objection.predicate] += 1
        earlier = first.get(objection.predicate)
        # An empty defaultdict can be allowed and a full one cannot, so the full one is named.
        is_worse = earlier and earlier.allowlist_helps and not objection.allowlist_helps
        if earlier is None or is_worse:
            first[objection.predicate] = objection._replace(place=graph.spell(path))
    return [each._replace(others=counts[each.predicate] - 1) for each in first.values()]


def _refused_values(root: Any, closed: list[str]) -> Iterator[tuple[Objection, graph.Path | None]]:
    # An object's parts lie at its own path. Once a numpy array is reported, its dtype is not.
    reported: dict[int, graph.Path | None] = {}
    for value, path in graph.walk(root, stop_at=lambda node: node.kind in closed):
        objection = _objection_to(value)
        if objection is None:
            continue
        if objection.allowlist_helps and id(path) in reported:
            continue
        reported[id(path)] = path  # holding the path keeps its id from being used again
        yield objection, path


def _objection_to(value: Any) -> Objection | None:
    if type(value) is Global and not _is_built_in(value):
        return Objection(f"refers to `{value.canonical}`")
    if type(value) is not Node:
        return None
    if refusal := _refused_change(value):
        return refusal
    if type(value.maker) is Global and not _is_built_in(value.maker):
        return Objection(_what_it_is(value))
    return None


def _refused_change(node: Node) -> Objection | None:
    """What the pickle does to a value that the loader would not do, whatever its allowlist."""
    kind = node.kind
    if node.pairs and kind not in _TAKES_ITEMS:
        return Objection(
            _what_it_is(node),
            "torch sets items only on a dict, an OrderedDict or a Counter, so save a plain dict",
        )
    if node.items and kind not in _TAKES_APPENDS:
        return Objection(
            _what_it_is(node),
            "torch appends only to a list (from 2.14, also to an allowed subclass of one),"
            " so save a plain list",
        )
    is_torchs_own = type(node.maker) is not Global or kind in allowlist.BUILT_IN
    has_refused_state = node.states and is_torchs_own and kind not in allowlist.TAKES_STATE
    if has_refused_state or kind in allowlist.CONSTANTS:
        return Objection("is not pickled as `torch.save` pickles it", "save it again")
    return None


def _what_it_is(node: Node) -> str:
    if node.kind in _DESCRIPTIONS:
        return f"is {_DESCRIPTIONS[node.kind]}"
    module, _, name = node.kind.rpartition(".")
    is_class = name.lstrip("_")[:1].isupper() or module in _LOWER_CASE_CLASSES
    if is_class:
        return f"is of type `{node.kind}`"
    return f"is made by `{node.kind}`"


def _is_built_in(found: Global) -> bool:
    return allowlist.torch_spelling(found.module, found.name) in allowlist.BUILT_IN
