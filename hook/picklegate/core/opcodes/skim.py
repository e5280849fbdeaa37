"""The fast path: one regular expression steps over whole runs of opcodes that name no global.

It keeps no stack and no memo. Where a name depends on them it only notes the place, and the exact
machine runs that far.
"""

import re
import sys
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from picklegate.core.budget import EXACT_OPCODE, Budget
from picklegate.core.errors import Damaged
from picklegate.core.opcodes.cursor import Cursor
from picklegate.core.opcodes.table import BARE, COUNTED, FIXED, LINES, OPCODES
from picklegate.core.opcodes.values import Span

_RUN_LENGTH = 1000
_SHORT = 72  # longer arguments end a run; more branches would slow compiling the pattern
_SIGNIFICANT = ("global", "inst", "stack_global", "extension", "stop", "frame", "protocol")


class Skimmed(NamedTuple):
    exact_until: int  # the last offset whose name needs the stack, or -1
    damage: Damaged | None


def skim(
    cursor: Cursor, budget: Budget, on_name: Callable[[bytes | Span, bytes | Span, int], bool]
) -> Skimmed:
    """Move `cursor` past the pickle's STOP, reporting each name that is spelled out in place.

    It stops early if `on_name` returns True: after a joblib wrapper, not all bytes are opcodes.
    """
    runs = _run_pattern()
    exact_until = -1
    must_stop = False
    try:
        while not must_stop:
            run = cursor.skip_run(runs)
            budget.spend_work(min(len(run), _RUN_LENGTH) + 4 * EXACT_OPCODE)
            offset = cursor.position
            opcode, argument = cursor.next()
            if opcode.action == "stop":
                break
            if opcode.action == "frame":
                cursor.enter_frame(argument)
            elif opcode.action in ("global", "inst"):
                must_stop = on_name(argument[0], argument[1], offset)
            elif opcode.action == "stack_global" and (operands := _last_two_strings(run, budget)):
                must_stop = on_name(*operands, offset)
            elif opcode.action in ("stack_global", "extension"):
                exact_until = offset
    except Damaged as damage:
        return Skimmed(exact_until, damage)
    return Skimmed(exact_until, None)


def _last_two_strings(run: bytes, budget: Budget) -> tuple[bytes, bytes] | None:
    """The operands of a STACK_GLOBAL, if the run before it ends by pushing both."""
    # Matching backwards could start inside an argument, so the run is split from its start.
    opcodes = re.findall(_opcode_pattern(), run, re.DOTALL)
    budget.spend_work(4 * len(opcodes))
    if [opcode[0] for opcode in opcodes[-4:]] != [0x8C, 0x94, 0x8C, 0x94]:
        return None
    return opcodes[-4][2:], opcodes[-2][2:]


@cache
def _run_pattern() -> re.Pattern[bytes]:
    possessive = b"+" if sys.version_info >= (3, 11, 5) else b""
    return re.compile(b"(?:%s){0,%d}%s" % (_opcode_pattern(), _RUN_LENGTH, possessive), re.DOTALL)


@cache
def _opcode_pattern() -> bytes:
    def codes(layout: int, width: int) -> bytes:
        chosen = bytes(
            op.code
            for op in OPCODES.values()
            if (op.layout, op.width) == (layout, width) and op.action not in _SIGNIFICANT
        )
        return b"[%s]" % re.escape(chosen)

    def counted(padding: bytes) -> bytes:
        # A pattern cannot read a length, so each short one is a branch of its own.
        lengths = (b"%s%s.{%d}" % (re.escape(bytes([n])), padding, n) for n in range(_SHORT))
        return b"(?:%s)" % b"|".join(lengths)

    return b"|".join(
        [
            codes(BARE, 0),
            codes(FIXED, 1) + b".",
            codes(FIXED, 2) + b"..",
            codes(FIXED, 4) + b"....",
            codes(COUNTED, 1) + counted(b""),
            codes(COUNTED, 4) + counted(b"\0\0\0"),
            codes(FIXED, 8) + b".{8}",
            codes(LINES, 1) + b"[^\n]{0,128}\n",
        ]
    )
