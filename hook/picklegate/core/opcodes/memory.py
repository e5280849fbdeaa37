"""Keeping a long pickle's stack and memo small, by counts that are the same on every machine.

A pickler memoizes nearly every string and tuple, and fetches few of them again. So old plain data
in the memo is replaced by a placeholder. If a placeholder is later needed for a name or a check,
the reading starts again and keeps everything. Forgetting thus costs time at worst, and never
changes a verdict.
"""

from collections.abc import Collection, Iterable
from typing import Any

from picklegate.core.names import PARTIALS
from picklegate.core.opcodes.cursor import Cursor
from picklegate.core.opcodes.record import Record
from picklegate.core.opcodes.values import (
    DTYPE,
    FORGOTTEN,
    WRAPPER_FIELDS,
    Global,
    Memo,
    Node,
    Py2String,
    Span,
    could_be_a_pickle,
)

NEVER_FORGOTTEN = 50_000  # memo entries; writers refer back mostly to the first
TIDY_EVERY = 16_000  # opcodes

# The reader compares strings with these, and writers fetch them from the memo.
_FORMAT_WORDS = {"storage", "module", "latin1", *WRAPPER_FIELDS}
_LONGEST_TYPE_CODE = 3  # such as "f8" or "<U4"
_GLOBALS_AND_BYTES = frozenset([Global, bytes, Py2String, Span, Node])

# Memory is counted in values of 64 bytes, each of which is eight pointers.
_VALUE_BYTES = 64
_POINTER_BYTES = 8
_POINTERS_PER_VALUE = _VALUE_BYTES // _POINTER_BYTES

# Picklers append a thousand items at a time, so only a huge tuple makes the stack this high.
_USUAL_HEIGHT = 2_000_000


class MemoryWatch:
    def __init__(self, memo: Memo, record: Record, cursor: Cursor) -> None:
        self._memo = memo
        self._record = record
        self._cursor = cursor
        self._forgotten_up_to = 0  # an index into the memo
        self._opcodes_since_tidying = 0
        self._opcodes_since_counting = 0
        self._position_at_counting = cursor.position

    def after(self, opcodes: int, stack: list[Any], marked: list[list[Any]]) -> None:
        """Call this as the reading goes on, with the number of opcodes since the last call."""
        self._opcodes_since_tidying += opcodes
        if self._opcodes_since_tidying < TIDY_EVERY:
            return
        self._opcodes_since_counting += self._opcodes_since_tidying
        self._opcodes_since_tidying = 0
        if not self._record.keeps_values:
            self._forget()
        stacks = [*marked, stack]
        self._refuse_a_flood(stacks)
        self._count_if_due(stacks)

    def memoize_forgotten(self, count: int) -> None:
        """Add placeholders to the memo, for values that were stepped over."""
        self._forget()
        self._memo.dense += [FORGOTTEN] * count
        self._forgotten_up_to += count

    def _forget(self) -> None:
        memo = self._memo.dense
        start = max(self._forgotten_up_to, NEVER_FORGOTTEN)
        memo[start:] = _what_remains(memo[start:], self._record.name_parts)
        self._forgotten_up_to = len(memo)

    def _refuse_a_flood(self, stacks: list[list[Any]]) -> None:
        """Refuse a stack far higher than any pickler makes, without waiting for the slow count."""
        # A pickler needs two bytes or more for each memo entry, so further entries are a flood too.
        surplus_entries = max(0, len(self._memo.dense) - self._cursor.position // 2)
        height = sum(map(len, stacks)) + len(self._memo.sparse)
        height += _POINTERS_PER_VALUE * (len(stacks) + surplus_entries)
        if height > _USUAL_HEIGHT:
            self._record.budget.check_values(2 * height)

    def _count_if_due(self, stacks: list[list[Any]]) -> None:
        """Counting is slow, so it waits until half the allowance could have been used up."""
        limit = self._record.budget.value_limit
        bytes_read = self._cursor.position - self._position_at_counting
        if self._opcodes_since_counting + bytes_read // _VALUE_BYTES <= limit // 2:
            return
        holders = [
            self._memo.dense,
            self._memo.sparse.values(),
            self._record.looked_into,
            self._record.handed_bytes.values(),
            *stacks,
        ]
        self._record.budget.check_values(_count_values(holders, limit))
        self._opcodes_since_counting = 0
        self._position_at_counting = self._cursor.position


def _what_remains(values: list[Any], name_parts: set[str]) -> list[Any]:
    """Each value itself if it may well be needed again, and otherwise its placeholder."""
    remaining = []
    for value in values:
        kind = type(value)
        if kind is tuple:
            if value and not _matters_if_fetched(value):
                value = FORGOTTEN
        elif kind is str:
            is_short = len(value) <= _LONGEST_TYPE_CODE
            if not (is_short or value in name_parts or value in _FORMAT_WORDS):
                value = FORGOTTEN
        elif kind is Node:
            if value.items or value.pairs or value.args:
                value = _what_remains_of_node(value)
        elif kind is bytes and not could_be_a_pickle(value):
            value = FORGOTTEN
        remaining.append(value)
    return remaining


def _what_remains_of_node(node: Node) -> Any:
    if node.kind == DTYPE or node.kind in PARTIALS or could_be_a_pickle(node):
        return node
    if type(node.maker) is Global:
        return node.maker.stand_ins["finished"]
    return FORGOTTEN


def _matters_if_fetched(items: tuple[Any, ...]) -> bool:
    """Whether a tuple holds a pickle, or a global that may only be called or created."""
    for item in items:
        if type(item) not in _GLOBALS_AND_BYTES:
            continue
        if type(item) is Global:
            if item is items[0] or (item.default_marks and item.default_marks.function):
                return True
        elif (type(item) is not Node or item.args) and could_be_a_pickle(item):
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
