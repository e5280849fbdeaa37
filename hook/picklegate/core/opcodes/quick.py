"""The machine's commonest opcodes, in one loop with no call for most of them.

It works on the machine's own stack and memo, and does just what the machine would. Whatever
uses a global goes to the machine's handlers, so each rule is written only there. Once they have
seen a call or a BUILD of some form, `checked` holds its result for the next of that form.
"""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING, Any

from picklegate.core.opcodes.table import BARE, OPCODES
from picklegate.core.opcodes.values import LONG_BATCH, OPAQUE, PERSISTENT, Global, Node

if TYPE_CHECKING:
    from picklegate.core.opcodes.machine import Machine

_MARGIN = 9  # the longest opcode of a fixed length
_uint32, _int32, _float = (struct.Struct(code).unpack_from for code in ("<I", "<i", ">d"))
_WITHOUT_ARGUMENT = {code for code, op in OPCODES.items() if op.layout == BARE} - set(b".(")


def run(machine: Machine, limit: int) -> int:
    """Carry out up to `limit` opcodes, stopping before one that needs more. Returns the count."""
    data, at, end, base = machine.cursor.window()
    end -= _MARGIN
    stack, marked, memo, checked = machine.stack, machine.marked, machine.memo, machine.checked
    drops_data = not machine.keep_values and not machine.open_wrappers
    if len(checked) > limit:
        checked.clear()
    value: Any
    done = 0
    try:
        for done in range(limit):  # noqa: B007
            if at >= end:
                break
            code = data[at]
            if code == 0x68:  # BINGET
                value = memo[data[at + 1]]
                at += 2
                if type(value) is str:
                    stack.append(value)
                elif type(value) is Global:
                    value.loose += 1
                    stack.append(value)
                else:
                    machine.push_again(value)
                continue
            if code == 0x4B:  # BININT1
                stack.append(data[at + 1])
                at += 2
                continue
            if code == 0x28 and not machine.expects_a_run:  # MARK
                marked.append(stack)
                stack = machine.stack = []
                at += 1
                continue
            if code == 0x8C and (after := at + 2 + data[at + 1]) < end:  # SHORT_BINUNICODE
                value, at = data[at + 2 : after].decode(), after
            elif code == 0x29:  # EMPTY_TUPLE
                stack.append(())
                at += 1
                continue
            elif code == 0x58 and (size := _uint32(data, at + 1)[0]) < min(end - at, 256):
                value = data[at + 5 : at + 5 + size].decode()  # BINUNICODE
                at += 5 + size
            elif code == 0x74:  # TUPLE
                value, stack = tuple(stack), marked.pop()
                machine.stack = stack
                at += 1
            elif code == 0x86:  # TUPLE2
                value = stack.pop(-2), stack.pop()
                at += 1
            elif code == 0x52 or code == 0x81:  # REDUCE, NEWOBJ
                callee, args = stack[-2], stack[-1]
                is_usual = type(callee) is Global and type(args) is tuple and len(args) < 16
                key = (code, callee, *map(type, args)) if is_usual else None
                if key in checked:
                    callee.loose -= 1
                    value = checked[key]
                    del stack[-2:]
                else:
                    machine.act(code, base + at)
                    drops_data = drops_data and not machine.open_wrappers
                    value = stack.pop()
                    if key and drops_data and not callee.is_special and Global not in key:
                        checked[key] = value
                at += 1
            elif code == 0x51 and drops_data and not machine.on_persistent_id:  # BINPERSID
                if type(value := stack[-1]) is tuple and len(value) > 1 and value[0] == "storage":
                    stack[-1] = PERSISTENT
                else:
                    machine.act(code, base + at)
                at += 1
                continue
            elif (code == 0x7D or code == 0x5D) and drops_data:  # EMPTY_DICT, EMPTY_LIST
                value = OPAQUE
                at += 1
            elif (code == 0x75 or code == 0x65) and marked[-1][-1] is OPAQUE:  # SETITEMS, APPENDS
                if code == 0x75 and len(stack) % 2:
                    break
                machine.expects_a_run = len(stack) > LONG_BATCH
                stack = machine.stack = marked.pop()
                at += 1
                continue
            elif code == 0x62:  # BUILD
                if not drops_data or type(target := stack[-2]) is not Node:
                    break  # raw bytes may follow
                if target in checked:
                    stack[-2:] = [checked[target]]
                else:
                    machine.act(code, base + at)
                    if stack[-1] is not target:
                        checked[target] = stack[-1]
                at += 1
                continue
            elif code == 0x47:  # BINFLOAT
                value = _float(data, at + 1)[0]
                at += 9
            elif code == 0x4D:  # BININT2
                value = data[at + 1] | data[at + 2] << 8
                at += 3
            elif code == 0x4A:  # BININT
                value = _int32(data, at + 1)[0]
                at += 5
            elif code == 0x85:  # TUPLE1
                value = (stack.pop(),)
                at += 1
            elif code == 0x89 or code == 0x4E:  # NEWFALSE, NONE
                value = False if code == 0x89 else None
                at += 1
            elif code == 0x6A:  # LONG_BINGET
                machine.push_again(memo[_uint32(data, at + 1)[0]])
                at += 5
                continue
            elif code == 0x72 and _uint32(data, at + 1)[0] == len(memo):  # LONG_BINPUT
                memo.append(stack[-1])
                at += 5
                continue
            elif code in _WITHOUT_ARGUMENT:
                machine.act(code, base + at)
                stack, drops_data = machine.stack, drops_data and not machine.open_wrappers
                at += 1
                continue
            else:
                break
            stack.append(value)
            if at < end:  # most values are memoized at once
                if (code := data[at]) == 0x94:  # MEMOIZE
                    memo.append(value)
                    at += 1
                elif code == 0x72 and _uint32(data, at + 1)[0] == len(memo):  # LONG_BINPUT
                    memo.append(value)
                    at += 5
    except (IndexError, UnicodeError):
        pass  # nothing was changed, and the machine deals with this opcode
    machine.cursor.seek(base + at)
    return done
