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
_SAME_PLACE = object()  # in place of a step, for a value that lies where its holder does


class Path(NamedTuple):
    """The last step to a value, linked to the steps before it. The root's path is None."""

    parent: Path | None
    step: Any  # a dict's key, an attribute's name, or an index


Visit = tuple[Any, Path | None]
_Contents = Iterator[tuple[Any, Any]]  # the step to each value that something holds, and the value


def walk(root: Any, stop_at: Callable[[Node], bool] | None = None) -> Iterator[Visit]:
    """Yield each Node, Global and tuple with its path, parents first and in the file's order.

    Strings and numbers are not yielded. A node for which `stop_at` is true is yielded, but what it
    holds is not.
    """
    seen: set[int] = set()
    pending: list[tuple[Path | None, _Contents]] = [(None, iter([(_SAME_PLACE, root)]))]
    while pending:
        parent, contents = pending[-1]
        for step, value in contents:
            if type(value) not in _WALKED or id(value) in seen:
                continue
            seen.add(id(value))
            path = parent if step is _SAME_PLACE else Path(parent, step)
            yield value, path
            if type(value) is tuple:
                pending.append((path, enumerate(value)))
                break
            if type(value) is Node and not (stop_at and stop_at(value)):
                pending.append((path, _inside(value)))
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


def _inside(node: Node) -> _Contents:
    """What a node holds. Its maker is left out, since `node.kind` names that."""
    for part in (node.args, *node.states):
        # Arguments come as a tuple, and state often does. No program sees that tuple.
        for value in part if type(part) is tuple else [part]:
            yield _SAME_PLACE, value
    yield from enumerate(node.items)
    for key, value in node.entries():
        yield key, key
        yield key, value
