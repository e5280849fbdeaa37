"""Regular expressions that step over plain data faster than any loop could.

Contract: both functions move the cursor over whole opcodes only, never past a frame's end, and
never over one that names, calls or builds anything.

A pattern cannot read a length and then skip that many bytes. So each short length is a branch of
its own: `\\x00|\\x01.{1}|\\x02.{2}|...`. A longer argument ends the match, and the cursor reads it.
"""

import re
import sys
from functools import cache
from typing import NamedTuple

from picklegate.core.budget import EXACT_OPCODE, Budget
from picklegate.core.opcodes.cursor import Cursor
from picklegate.core.opcodes.table import BARE, COUNTED, FIXED, LINES, OPCODES

_OPCODES_PER_MATCH = 1000
_REPEATS_PER_MATCH = 25
_SHORT_LENGTHS = range(72)  # more branches would slow down compiling a pattern

# The actions in table.py that involve no code unless a global is on the stack.
_PLAIN_ACTIONS = {
    *("mark", "pop", "pop_mark", "duplicate", "literal", "readonly", "short_tuple", "tuple"),
    *("empty", "collect", "append", "extend", "set_item", "set_items", "get", "put", "memoize"),
}
# SHORT_BINUNICODE, BININT1, BININT2, BININT and BINFLOAT.
_STARTS_OF_A_RUN = b"\x8cKMJG"

# A possessive repeat keeps no way back, which saves time. Before 3.11.5 it is missing or faulty.
_POSSESSIVE = b"+" if sys.version_info >= (3, 11, 5) else b""


class Skipped(NamedTuple):
    """What some literals would have added to the stack and to the memo."""

    pushed: int
    memoized: int


def skim(cursor: Cursor, budget: Budget) -> bool:
    """Move `cursor` past the pickle's STOP. Returns False if it meets more than plain data."""
    plain_opcodes = _plain_opcodes()
    while True:
        skipped_bytes = cursor.skip(plain_opcodes)
        budget.spend_work(min(skipped_bytes, _OPCODES_PER_MATCH) + 4 * EXACT_OPCODE)
        opcode, argument = cursor.next()
        if opcode.action == "frame":
            cursor.enter_frame(argument)
        elif opcode.action not in _PLAIN_ACTIONS:
            return opcode.action == "stop"


def skip_literals(cursor: Cursor) -> Skipped:
    """Step over a run of strings, of numbers, or of the two in turn, as in a vocabulary."""
    if cursor.peek(1) not in _STARTS_OF_A_RUN:
        return Skipped(0, 0)  # the patterns are not even worth compiling
    for pattern, unit in _literal_runs():
        units = _REPEATS_PER_MATCH * cursor.skip_repeats(pattern)
        if units:
            return Skipped(units * unit.pushed, units * unit.memoized)
    return Skipped(0, 0)


@cache
def _literal_runs() -> list[tuple[re.Pattern[bytes], Skipped]]:
    memoized_string = b"\x8c" + _counted(length_width=1) + b"\x94"
    number = b"(?:K.|M..|J....|G.{8})"
    units = {
        memoized_string: Skipped(pushed=1, memoized=1),
        memoized_string + number: Skipped(pushed=2, memoized=1),
        number + memoized_string: Skipped(pushed=2, memoized=1),
        number: Skipped(pushed=1, memoized=0),
    }
    runs = []
    for unit, effect in units.items():
        pattern = b"(?:%s){%d}%s" % (unit, _REPEATS_PER_MATCH, _POSSESSIVE)
        runs.append((re.compile(pattern, re.DOTALL), effect))
    return runs


@cache
def _plain_opcodes() -> re.Pattern[bytes]:
    branches = [
        _plain_codes(BARE, 0),
        _plain_codes(FIXED, 1) + b".",
        _plain_codes(FIXED, 2) + b"..",
        _plain_codes(FIXED, 4) + b"....",
        _plain_codes(COUNTED, 1) + _counted(length_width=1),
        _plain_codes(COUNTED, 4) + _counted(length_width=4),
        _plain_codes(FIXED, 8) + b".{8}",
        _plain_codes(LINES, 1) + b"[^\n]{0,128}\n",
    ]
    pattern = b"(?:%s){0,%d}%s" % (b"|".join(branches), _OPCODES_PER_MATCH, _POSSESSIVE)
    return re.compile(pattern, re.DOTALL)


def _plain_codes(layout: int, width: int) -> bytes:
    """A character class of the plain opcodes whose argument is laid out so."""
    codes = bytearray()
    for opcode in OPCODES.values():
        if opcode.action in _PLAIN_ACTIONS and opcode.layout == layout and opcode.width == width:
            codes.append(opcode.code)
    return b"[%s]" % re.escape(bytes(codes))


def _counted(*, length_width: int) -> bytes:
    """A pattern for a short length, followed by that many bytes."""
    branches = []
    for length in _SHORT_LENGTHS:
        spelled = re.escape(length.to_bytes(length_width, "little"))
        branches.append(b"%s.{%d}" % (spelled, length))
    return b"(?:%s)" % b"|".join(branches)
