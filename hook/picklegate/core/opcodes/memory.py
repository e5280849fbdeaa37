"""Keeping a long pickle's stack and memo small, by counts that are the same on every machine.

A pickler memoizes nearly every string and tuple, and fetches few of them again. So old plain data
in the memo is replaced by a placeholder. If a placeholder is later needed for a name or a check,
the reading starts again and keeps everything. Forgetting thus costs time at worst, and never
changes a verdict.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from picklegate.core.names import PARTIALS
from picklegate.core.opcodes import joblib
from picklegate.core.opcodes.dtypes import DTYPE
from picklegate.core.opcodes.values import FORGOTTEN, Global, Node

if TYPE_CHECKING:
    from picklegate.core.opcodes.machine import Machine

NEVER_FORGOTTEN = 50_000  # memo entries; writers refer back mostly to the first
TIDY_EVERY = 16_000  # opcodes

# The reader compares strings with these, and writers fetch them from the memo.
_FORMAT_WORDS = {"storage", "module", "latin1", *joblib.FIELDS, joblib.ALIGNMENT}
_LONGEST_TYPE_CODE = 3  # such as "f8" or "<U4"

# Memory is counted in values of 64 bytes, each of which is eight pointers.
_VALUE_BYTES = 64
_POINTER_BYTES = 8
_POINTERS_PER_VALUE = _VALUE_BYTES // _POINTER_BYTES


class MemoryWatch:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._forgotten_up_to = 0  # an index into the memo
        self._opcodes_since_tidying = 0
        self._opcodes_since_counting = 0
        self._position_at_counting = machine.cursor.position

    def after(self, opcodes: int) -> None:
        """Call this as the reading goes on, with the number of opcodes since the last call."""
        self._opcodes_since_tidying += opcodes
        if self._opcodes_since_tidying < TIDY_EVERY:
            return
        self._opcodes_since_counting += self._opcodes_since_tidying
        self._opcodes_since_tidying = 0
        if not self._machine.keep_values:
            self._forget()
        self._count_if_due()

    def memoize_forgotten(self, count: int) -> None:
        """Add placeholders to the memo, for values that were stepped over."""
        self._forget()
        self._machine.memo.dense += [FORGOTTEN] * count
        self._forgotten_up_to += count

    def _forget(self) -> None:
        memo = self._machine.memo.dense
        name_parts = self._machine.record.name_parts
        start = max(self._forgotten_up_to, NEVER_FORGOTTEN)
        memo[start:] = _what_remains(memo[start:], name_parts)
        self._forgotten_up_to = len(memo)

    def _count_if_due(self) -> None:
        """Counting is slow, so it waits until half the allowance could have been used up."""
        machine = self._machine
        limit = machine.budget.value_limit
        bytes_read = machine.cursor.position - self._position_at_counting
        if self._opcodes_since_counting + bytes_read // _VALUE_BYTES <= limit // 2:
            return
        holders = [
            machine.memo.dense,
            machine.memo.sparse.values(),
            machine.attributes.looked_into,
            machine.stack,
            *machine.marked,
        ]
        machine.budget.check_values(_count_values(holders, limit))
        self._opcodes_since_counting = 0
        self._position_at_counting = machine.cursor.position


def _what_remains(values: list[Any], name_parts: Container[str]) -> Iterator[Any]:
    """Yield each value itself if it may well be needed again, and otherwise its placeholder."""
    for value in values:
        kind = type(value)
        if kind is str:
            is_short = len(value) <= _LONGEST_TYPE_CODE
            is_needed = is_short or value in name_parts or value in _FORMAT_WORDS
        elif kind is tuple:
            is_needed = not value or _matters_to_the_tally(value)
        elif kind is Node and (value.items or value.pairs or value.args):
            yield _what_remains_of_node(value)
            continue
        else:
            is_needed = kind is not bytes
        yield value if is_needed else FORGOTTEN


def _what_remains_of_node(node: Node) -> Any:
    if node.kind == DTYPE or node.kind in PARTIALS:
        return node
    if type(node.maker) is Global:
        return node.maker.stand_ins["finished"]
    return FORGOTTEN


def _matters_to_the_tally(items: tuple[Any, ...]) -> bool:
    """Whether fetching this tuple again could store a global that may only be called or created."""
    if type(items[0]) is Global:
        return True
    for item in items:
        if type(item) is Global and item.default_marks and item.default_marks.function:
            return True
    return False


def _count_values(holders: Iterable[Collection[Any]], limit: int) -> int:
    """About how many values these holders keep alive. The count stops soon after the limit."""
    pointers = 0
    seen: set[int] = set()
    pending = list(holders)
    while pending and pointers // _POINTERS_PER_VALUE <= limit:
        holder = pending.pop()
        pointers += _POINTERS_PER_VALUE + len(holder)
        if len(holder) > 1000:
            # A long list is mostly the same few placeholders, and a dict drops those quickly.
            holder = dict(zip(map(id, holder), holder, strict=True)).values()
        for value in holder:
            if id(value) in seen:
                continue
            seen.add(id(value))
            pointers += _POINTERS_PER_VALUE
            if type(value) is tuple:
                pending.append(value)
            elif type(value) is Node:
                pending += filter(None, [(value.args,), value.items, value.pairs, value.states])
            elif isinstance(value, str | bytes):
                pointers += len(value) // _POINTER_BYTES
    return pointers // _POINTERS_PER_VALUE
