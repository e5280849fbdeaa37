"""Keeping a long pickle's stack and memo small, by counts that are the same on every machine."""

from collections.abc import Collection, Container, Iterable
from typing import Any

from picklegate.core.opcodes.values import FORGOTTEN, Global, Node

_NEVER_FORGOTTEN = 50_000  # memo slots; writers refer back mostly to the first
_FORMAT_WORDS = {
    *("storage", "module", "latin1", "subclass", "shape", "order", "dtype", "allow_mmap"),
    "numpy_array_alignment_bytes",
}


def forget(memo: list[Any], start: int, words: Container[str]) -> int:
    """Drop the strings and tuples that nothing is likely to need again. Returns where to go on."""
    start = max(start, _NEVER_FORGOTTEN)
    memo[start:] = [
        FORGOTTEN
        if (kind is str and len(value) > 3 and value not in words and value not in _FORMAT_WORDS)
        or (kind is tuple and value and type(value[0]) is not Global)
        or (kind is Node and (value.items or value.pairs or value.args) and not _is_dtype(value))
        or kind is bytes
        else value
        for value in memo[start:]
        for kind in [type(value)]
    ]
    return len(memo)


def _is_dtype(node: Node) -> bool:
    return node.kind == "numpy.dtype"


def count_values(holders: Iterable[Collection[Any]], limit: int) -> int:
    """About how many 64-byte values the stacks and the memo keep alive, counted up to a limit."""
    slots = 0
    seen: set[int] = set()
    pending = list(holders)
    while pending and slots <= 8 * limit:
        holder = pending.pop()
        slots += 8 + len(holder)
        if len(holder) > 1000:  # mostly the same few stand-ins
            holder = dict(zip(map(id, holder), holder, strict=True)).values()
        for value in holder:
            if id(value) in seen:
                continue
            kind = type(value)
            if kind is tuple:
                pending.append(value)
            elif kind is Node:
                pending += filter(None, [(value.args,), value.items, value.pairs, value.states])
            elif isinstance(value, str | bytes):
                slots += len(value) // 8
            seen.add(id(value))
            slots += 8
    return slots // 8
