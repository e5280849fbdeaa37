"""The machine's commonest opcodes in one loop, with no function call for most of them.

Contract: the loop works on the machine's own stack and memo, and leaves them just as the machine
would. At an opcode that it cannot deal with, it stops before it has changed anything.

It holds no rule of its own. A call or a BUILD goes to the machine. But a checkpoint makes the same
call thirty thousand times, so the loop remembers what came of it:

    _rebuild_tensor_v2(Node, int, tuple, tuple, bool, Node)    the machine records the use
    _rebuild_tensor_v2(Node, int, tuple, tuple, bool, Node)    the same types: the same stand-in

calls.py and mutations.py say when that is safe, which is when a repeat would record nothing new.

The loop is one long function, and compares bytes with literal numbers, because a call or a global
look-up for each opcode would double its time. The branches are in order of frequency.
"""

import struct
from typing import Any

from picklegate.core.opcodes.calls import is_decided_by_types
from picklegate.core.opcodes.machine import LONG_BATCH, Machine
from picklegate.core.opcodes.mutations import is_decided_by_target, wants_next_dict
from picklegate.core.opcodes.table import BARE, OPCODES
from picklegate.core.opcodes.values import DROPPED, PERSISTENT, Global, Node, Span

_LONGEST_FIXED_OPCODE = 9  # BINFLOAT, in bytes
_MOST_ARGUMENTS = 16
_MOST_KNOWN_CALLS = 4000

_read_uint32 = struct.Struct("<I").unpack_from
_read_int32 = struct.Struct("<i").unpack_from
_read_float = struct.Struct(">d").unpack_from

# STOP ends the pickle, and a MARK that gets this far starts a run for long_pickles.py to skip.
_FOR_THE_MACHINE = {
    code
    for code, opcode in OPCODES.items()
    if opcode.layout == BARE and opcode.name not in ("STOP", "MARK")
}


class QuickLoop:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        # By opcode, callee and the types of the arguments: the stand-in for the result.
        self._known_calls: dict[tuple[Any, ...], Node] = {}
        # By the stand-in that was given state: the stand-in that it became.
        self._known_builds: dict[Node, Node] = {}

    def run(self, limit: int) -> int:
        """Carry out up to `limit` opcodes, and return how many that was."""
        machine = self._machine
        if machine.memo.sparse:
            return 0
        if len(self._known_calls) > _MOST_KNOWN_CALLS:
            self._known_calls.clear()

        cursor = machine.cursor
        data, at, end, base = cursor.window()
        end -= _LONGEST_FIXED_OPCODE
        stack = machine.stack
        marked = machine.marked
        memo = machine.memo.dense
        calls = machine.calls
        tally = machine.record.tally
        known_calls = self._known_calls
        known_builds = self._known_builds
        drops_data = not machine.keep_values
        drops_storages = drops_data and machine.on_persistent_id is None

        value: Any
        done = 0
        try:
            for done in range(limit):  # noqa: B007
                if at >= end:
                    break
                code = data[at]

                # A branch either does all of its opcode's work and goes on to the next, or sets
                # `value`, which is pushed and memoized at the bottom.
                if code == 0x68:  # BINGET
                    value = memo[data[at + 1]]
                    at += 2
                    if type(value) is str:
                        stack.append(value)
                    elif type(value) is Global:
                        tally.count_push(value)
                        stack.append(value)
                    else:
                        machine.push_again(value)
                    continue

                if code == 0x4B:  # BININT1
                    stack.append(data[at + 1])
                    at += 2
                    continue

                if code == 0x28 and not machine.had_long_batch:  # MARK
                    marked.append(stack)
                    stack = machine.stack = []
                    at += 1
                    continue

                if code == 0x8C:  # SHORT_BINUNICODE
                    after = at + 2 + data[at + 1]
                    if after >= end:
                        break
                    value = data[at + 2 : after].decode()
                    at = after

                elif code == 0x29:  # EMPTY_TUPLE
                    stack.append(())
                    at += 1
                    continue

                elif code == 0x58:  # BINUNICODE
                    size = _read_uint32(data, at + 1)[0]
                    if size > cursor.longest_inline or at + size >= end:
                        break
                    value = data[at + 5 : at + 5 + size].decode()
                    at += 5 + size

                elif code == 0x74:  # TUPLE
                    value = tuple(stack)
                    stack = machine.stack = marked.pop()
                    at += 1

                elif code == 0x86:  # TUPLE2
                    # The deepest first, so that a short stack fails before it is changed.
                    value = (stack.pop(-2), stack.pop())
                    at += 1

                elif code == 0x52 or code == 0x81:  # REDUCE, NEWOBJ
                    callee = stack[-2]
                    args = stack[-1]
                    form = None
                    if type(callee) is Global and type(args) is tuple:  # noqa: SIM102
                        if len(args) < _MOST_ARGUMENTS:
                            form = (code, callee, *map(type, args))
                    if form in known_calls and not calls.has_default_partial:
                        tally.count_callee(callee)
                        value = known_calls[form]
                        if not drops_data:
                            value = calls.repeat(callee, args, base + at)
                        del stack[-2:]
                    else:
                        machine.act(code, base + at)
                        value = stack.pop()
                        if form and is_decided_by_types(callee, args):
                            known_calls[form] = callee.stand_ins["fresh"]
                    at += 1

                elif code == 0x51 and drops_storages:  # BINPERSID
                    identity = stack[-1]
                    if type(identity) is tuple and len(identity) > 1 and identity[0] == "storage":
                        stack[-1] = PERSISTENT
                    else:
                        machine.act(code, base + at)
                    at += 1
                    continue

                elif code == 0x7D and drops_data:  # EMPTY_DICT
                    value = DROPPED
                    if wants_next_dict(stack, marked):
                        value = Node("dict")
                    at += 1

                elif code == 0x5D and drops_data:  # EMPTY_LIST
                    value = DROPPED
                    at += 1

                elif (code == 0x75 or code == 0x65) and marked[-1][-1] is DROPPED:
                    # SETITEMS or APPENDS, to a container whose contents are not kept.
                    if code == 0x75 and len(stack) % 2:
                        break
                    machine.had_long_batch = len(stack) > LONG_BATCH
                    stack = machine.stack = marked.pop()
                    at += 1
                    continue

                elif code == 0x62:  # BUILD
                    target = stack[-2]
                    if type(target) is not Node or target.stage is None:
                        break  # it may be a joblib wrapper, which raw bytes follow
                    if target in known_builds:
                        stack[-2:] = [known_builds[target]]
                    else:
                        machine.act(code, base + at)
                        if is_decided_by_target(target):
                            known_builds[target] = stack[-1]
                    at += 1
                    continue

                elif code == 0x47:  # BINFLOAT
                    value = _read_float(data, at + 1)[0]
                    at += 9

                elif code == 0x4D:  # BININT2
                    value = data[at + 1] | data[at + 2] << 8
                    at += 3

                elif code == 0x4A:  # BININT
                    value = _read_int32(data, at + 1)[0]
                    at += 5

                elif code == 0x85:  # TUPLE1
                    value = (stack.pop(),)
                    at += 1

                elif code == 0x87:  # TUPLE3
                    value = (stack.pop(-3), stack.pop(-2), stack.pop())
                    at += 1

                elif code == 0x43:  # SHORT_BINBYTES
                    after = at + 2 + data[at + 1]
                    if after >= end:
                        break
                    value = data[at + 2 : after]
                    at = after

                elif code == 0x42:  # BINBYTES
                    size = _read_uint32(data, at + 1)[0]
                    if size <= cursor.longest_inline or at + size >= end:
                        break
                    value = Span(cursor.blob, base + at + 5, size)
                    at += 5 + size

                elif code == 0x89:  # NEWFALSE
                    value = False
                    at += 1

                elif code == 0x4E:  # NONE
                    value = None
                    at += 1

                elif code == 0x6A:  # LONG_BINGET
                    machine.push_again(memo[_read_uint32(data, at + 1)[0]])
                    at += 5
                    continue

                elif code == 0x72 and _read_uint32(data, at + 1)[0] == len(memo):  # LONG_BINPUT
                    memo.append(stack[-1])
                    at += 5
                    continue

                elif code in _FOR_THE_MACHINE:
                    machine.act(code, base + at)
                    stack = machine.stack
                    at += 1
                    continue

                else:
                    break

                stack.append(value)
                # Most values are memoized at once, which is cheaper to do here than in a new round.
                if at < end:
                    code = data[at]
                    if code == 0x94:  # MEMOIZE
                        memo.append(value)
                        at += 1
                    elif code == 0x72 and _read_uint32(data, at + 1)[0] == len(memo):
                        memo.append(value)  # LONG_BINPUT
                        at += 5
        except (IndexError, UnicodeError):
            pass  # nothing was changed, and the machine deals with this opcode
        cursor.seek(base + at)
        return done
