"""Regular expressions that step over plain data faster than any loop could."""

import re
import sys
from functools import cache

from picklegate.core.budget import EXACT_OPCODE, Budget
from picklegate.core.opcodes.cursor import Cursor
from picklegate.core.opcodes.table import BARE, COUNTED, FIXED, LINES, OPCODES

_RUN_LENGTH = 1000
_SHORT = 72  # longer arguments end a run; more branches would slow compiling a pattern
_PLAIN = {
    *("mark", "pop", "pop_mark", "duplicate", "literal", "readonly", "short_tuple", "tuple"),
    *("empty", "collect", "append", "extend", "set_item", "set_items", "get", "put", "memoize"),
}
_UNITS = 25
_POSSESSIVE = b"+" if sys.version_info >= (3, 11, 5) else b""


def skim(cursor: Cursor, budget: Budget) -> bool:
    """Move `cursor` past the pickle's STOP, if it names, calls and builds nothing before that."""
    run = _plain_run()
    while True:
        budget.spend_work(min(cursor.skip(run), _RUN_LENGTH) + 4 * EXACT_OPCODE)
        opcode, argument = cursor.next()
        if opcode.action == "frame":
            cursor.enter_frame(argument)
        elif opcode.action not in _PLAIN:
            return opcode.action == "stop"


def skip_literals(cursor: Cursor) -> tuple[int, int]:
    """Step over like strings and numbers. Returns how many were pushed, and how many memoized."""
    is_likely = cursor.peek(1) in b"\x8cKMJG"  # otherwise the patterns are not worth compiling
    for pattern, pushes, slots in _literal_runs() if is_likely else ():
        if count := _UNITS * cursor.skip_repeats(pattern):
            return count * pushes, count * slots
    return 0, 0


@cache
def _literal_runs() -> list[tuple[re.Pattern[bytes], int, int]]:
    string, number = b"\x8c" + _counted(b"") + b"\x94", b"(?:K.|M..|J....|G.{8})"
    units = [(string, 1, 1), (string + number, 2, 1), (number + string, 2, 1), (number, 1, 0)]
    return [
        (re.compile(b"(?:%s){%d}%s" % (unit, _UNITS, _POSSESSIVE), re.DOTALL), pushes, slots)
        for unit, pushes, slots in units
    ]


@cache
def _plain_run() -> re.Pattern[bytes]:
    def codes(layout: int, width: int) -> bytes:
        plain = (op for op in OPCODES.values() if op.action in _PLAIN)
        return b"[%s]" % re.escape(bytes(op.code for op in plain if op[2:4] == (layout, width)))

    opcode = b"|".join(
        [
            codes(BARE, 0),
            codes(FIXED, 1) + b".",
            codes(FIXED, 2) + b"..",
            codes(FIXED, 4) + b"....",
            codes(COUNTED, 1) + _counted(b""),
            codes(COUNTED, 4) + _counted(b"\0\0\0"),
            codes(FIXED, 8) + b".{8}",
            codes(LINES, 1) + b"[^\n]{0,128}\n",
        ]
    )
    return re.compile(b"(?:%s){0,%d}%s" % (opcode, _RUN_LENGTH, _POSSESSIVE), re.DOTALL)


def _counted(padding: bytes) -> bytes:
    # A pattern cannot read a length, so each short one is a branch of its own.
    lengths = (b"%s%s.{%d}" % (re.escape(bytes([n])), padding, n) for n in range(_SHORT))
    return b"(?:%s)" % b"|".join(lengths)
