"""The walk of a pickled value's graph: each value once, with the path where it lies.

The graph is what `Machine(keep_values=True)` returns. It can be cyclic, deep and heavily shared,
so the walk does not recurse and never enters a value twice. Its cost is linear in the pickle.

For `{"logging": {"dice": [np.float64(0.5)]}}` the walk gives the outer dict, the inner dict at
`logging`, the list at `logging.dice`, and then the scalar and all that it is made from, each at
`logging.dice[0]`. A path names only what a programmer would write to reach the value: keys,
attributes and indexes. The arguments and the state of an object lie where the object does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from picklegate.core.opcodes.values import Global, Node

_LONGEST_KEY = 40
_MOST_STEPS = 12
_WALKED = frozenset([Node, Global, tuple])


class Path(NamedTuple):
    """The last step to a value, linked to the steps before it. The root's path is None."""

    parent: Path | None
    step: Any  # a dict's key, an attribute's name, or an index


Visit = tuple[Any, Path | None]


def walk(root: Any, stop_at: Callable[[Node], bool] | None = None) -> Iterator[Visit]:
    """Yield each Node, Global and tuple with its path, parents first and in the file's order.

    Strings and numbers are not yielded. A node for which `stop_at` is true is yielded, but what it
    holds is not.
    """
    seen: set[int] = set()
    pending = [_at([root], None)]
    while pending:
        for value, path in pending[-1]:
            if id(value) in seen:
                continue
            seen.add(id(value))
            yield value, path
            if type(value) is tuple:
                pending.append(_indexed(value, path))
                break
            if type(value) is Node and not (stop_at and stop_at(value)):
                pending.append(_inside(value, path))
                break
        else:
            pending.pop()


def spell(path: Path | None) -> str:
    """A path as messages give it, such as `logging.dice[0]`. The root's is empty."""
    parts = []
    while path is not None:
        parts.append(_spell_step(path.step))
        path = path.parent
    parts.reverse()
    if len(parts) > _MOST_STEPS:
        parts[_MOST_STEPS:] = ["..."]
    return "".join(parts).removeprefix(".")


def _spell_step(step: Any) -> str:
    if isinstance(step, str) and step:
        return "." + step[:_LONGEST_KEY]
    if type(step) is int and step.bit_length() <= 64:
        return f"[{step}]"
    return "[...]"


def _inside(node: Node, path: Path | None) -> Iterator[Visit]:
    """What a node holds. Its maker is left out, since `node.kind` names that."""
    for part in (node.args, *node.states):
        # Arguments come as a tuple, and state often does. No program sees that tuple.
        if type(part) is tuple:
            yield from _at(part, path)
        else:
            yield from _at([part], path)
    yield from _indexed(node.items, path)
    for key, value in node.entries():
        if type(key) in _WALKED:
            yield key, Path(path, key)
        if type(value) in _WALKED:
            yield value, Path(path, key)


def _at(values: Any, path: Path | None) -> Iterator[Visit]:
    for value in values:
        if type(value) in _WALKED:
            yield value, path


def _indexed(values: Any, path: Path | None) -> Iterator[Visit]:
    for index, value in enumerate(values):
        if type(value) in _WALKED:
            yield value, Path(path, index)
