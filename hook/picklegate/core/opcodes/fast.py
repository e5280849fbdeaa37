"""Finishing a pickle of more than a thousand opcodes, quickly and in little memory.

Contract: a file gets the verdict that it would if the machine took one opcode at a time. The one
exception is that a pickle which names nothing is only skimmed, so it may be damaged in ways that
go unnoticed. Tests compare the two ways on generated pickles.

Four things make it cheap, and each works without the others:

- `skim` steps over a whole pickle that names nothing, without a stack;
- `_skip_literals` steps over a long run of strings or numbers, such as a vocabulary;
- `QuickLoop` carries out the commonest opcodes in one loop;
- memory.py forgets old plain data, and holds what remains to the budget.

Whatever none of them can deal with, the machine carries out itself.
"""

import re
import struct
import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Protocol

from picklegate.core.budget import EXACT_OPCODE, QUICK_OPCODE, Budget
from picklegate.core.errors import Damaged
from picklegate.core.opcodes.calls import is_decided_by_types, result_of
from picklegate.core.opcodes.cursor import DECODERS, Cursor
from picklegate.core.opcodes.memory import MemoryWatch
from picklegate.core.opcodes.record import Record
from picklegate.core.opcodes.state import is_decided_by_target, wants_next_dict, wants_next_list
from picklegate.core.opcodes.table import BARE, COUNTED, FIXED, LINES, OPCODES, Opcode
from picklegate.core.opcodes.values import (
    DROPPED,
    FORGOTTEN,
    CountedList,
    Global,
    Memo,
    Node,
    Span,
    could_be_a_pickle,
)

_QUICK_BATCH = 4000  # opcodes
_MOST_MACHINE_STEPS = 64  # between two tries of the quick loop
_LONG_BATCH = 200  # after a batch of so many items, more of the same are likely
_LITERALS_PER_OPCODE = 8  # so many placeholders take about the memory of one other value


class MachineParts(Protocol):
    """All that this file touches of the machine that hands a pickle over. See machine.py."""

    cursor: Cursor
    record: Record
    stack: list[Any]
    marked: list[list[Any]]
    memo: Memo
    memo_matters: bool
    last_batch: int
    on_persistent_id: Callable[[Any], object] | None

    def step(self, count: int) -> bool: ...
    def act(self, code: int, offset: int) -> None: ...
    def push_again(self, value: Any) -> None: ...


def finish(machine: MachineParts, *, may_skim: bool) -> None:
    """Read on until STOP."""
    if may_skim and _skim_to_the_end(machine):
        return

    machine.memo_matters = True  # the quick loop does not say whether it fetched anything
    memory = MemoryWatch(machine.memo, machine.record, machine.cursor)
    quick_loop = QuickLoop(machine)
    steps = 1
    while not machine.step(steps):
        skipped = _skip_literals(machine, memory)
        quick_steps = quick_loop.run(_QUICK_BATCH)
        machine.record.budget.spend_work(quick_steps * QUICK_OPCODE)
        opcodes = steps + quick_steps + skipped // _LITERALS_PER_OPCODE
        memory.after(opcodes, machine.stack, machine.marked)

        # The quick loop can do nothing near a frame's end, and little in protocol 0. So each time
        # that it is tried in vain, the machine goes on for twice as long.
        steps = min(2 * steps, _MOST_MACHINE_STEPS)
        if quick_steps:
            steps = 1


# Regular expressions step over plain data faster than any loop could. They match whole opcodes
# only, and never past a frame's end.

_OPCODES_PER_MATCH = 1000
_PILE_OF_MARKS = b"(" * _OPCODES_PER_MATCH  # no pickler nests so deep
_REPEATS_PER_MATCH = 25
_SHORT_LENGTHS = range(72)  # more branches would slow down compiling a pattern

# The actions in table.py that involve no code unless a global is on the stack.
_PLAIN_ACTIONS = {
    *("mark", "pop", "pop_mark", "duplicate", "literal", "readonly", "tuple"),
    *("container", "append", "set_items", "get", "put", "memoize"),
}
_PLAIN_OPCODES = frozenset(each.name for each in OPCODES.values() if each.action in _PLAIN_ACTIONS)
# SHORT_BINUNICODE, BININT1, BININT2, BININT and BINFLOAT.
_STARTS_OF_A_RUN = b"\x8cKMJG"

# A possessive repeat keeps no way back, which saves time. Before 3.11.5 it is missing or faulty.
_POSSESSIVE = b"+" if sys.version_info >= (3, 11, 5) else b""


def skim(cursor: Cursor, budget: Budget, over: frozenset[str]) -> Iterator[tuple[Opcode, Any]]:
    """Yield each opcode of one pickle, with its argument, unless its name is among `over`."""
    pattern = _run_of(over)
    while True:
        data, start, end, base = cursor.window()
        if data.startswith(_PILE_OF_MARKS, start):
            yield cursor.next()  # only a reader with a stack can hold these to the limit
            continue
        run = pattern.match(data, start, end)
        assert run
        cursor.seek(base + run.end())
        budget.spend_work(min(run.end() - start, _OPCODES_PER_MATCH) + 4 * EXACT_OPCODE)

        opcode, argument = cursor.next()
        if opcode.name == "FRAME":
            cursor.enter_frame(argument)
        if opcode.name not in over:
            yield opcode, argument
        if opcode.name == "STOP":
            return


def _skim_to_the_end(machine: MachineParts) -> bool:
    """A pickle that names nothing can do nothing, so its stack need not be followed."""
    if machine.record.recently_named or machine.record.keeps_values:
        return False
    cursor = machine.cursor
    bookmark = cursor.bookmark()
    try:
        for opcode, _ in skim(cursor, machine.record.budget, over=_PLAIN_OPCODES):
            if opcode.name not in ("FRAME", "STOP"):
                cursor.roll_back(bookmark)
                return False
    except Damaged:
        machine.record.offset = cursor.opcode_start
        raise
    machine.stack = [DROPPED]
    return True


def _skip_literals(machine: MachineParts, memory: MemoryWatch) -> int:
    """Push a placeholder for each of the strings and numbers that come next. Returns how many."""
    is_likely = machine.last_batch > _LONG_BATCH
    machine.last_batch = 0
    if not is_likely or machine.record.keeps_values or machine.memo.sparse:
        return 0
    if machine.cursor.peek(1) not in _STARTS_OF_A_RUN:
        return 0  # the patterns are not even worth compiling

    for pattern, pushes, memoizes in _literal_runs():
        units = _REPEATS_PER_MATCH * _skip_repeats(machine.cursor, pattern)
        if units:
            machine.record.budget.spend_work(2 * units * pushes)
            machine.stack += [FORGOTTEN] * (units * pushes)
            memory.memoize_forgotten(units * memoizes)
            return units * pushes
    return 0


def _skip_repeats(cursor: Cursor, pattern: re.Pattern[bytes]) -> int:
    """Step over the matches that come in a row here, and return how many.

    The last match is left to be read, since the opcode after it may use its values.
    """
    data, start, end, base = cursor.window()
    count = 0
    match = pattern.match(data, start, end)
    while match and (following := pattern.match(data, match.end(), end)):
        start = match.end()
        count += 1
        match = following
    cursor.seek(base + start)
    return count


@cache
def _literal_runs() -> list[tuple[re.Pattern[bytes], int, int]]:
    """A pattern for each kind of run, with how many values one unit pushes and memoizes."""
    string = b"\x8c" + _counted(length_width=1) + b"\x94"
    number = b"(?:K.|M..|J....|G.{8})"
    units = [(string, 1, 1), (string + number, 2, 1), (number + string, 2, 1), (number, 1, 0)]
    runs = []
    for unit, pushes, memoizes in units:
        pattern = b"(?:%s){%d}%s" % (unit, _REPEATS_PER_MATCH, _POSSESSIVE)
        runs.append((re.compile(pattern, re.DOTALL), pushes, memoizes))
    return runs


@cache
def _run_of(names: frozenset[str]) -> re.Pattern[bytes]:
    """A pattern for any of these opcodes in a row. The cursor reads one with a long argument."""
    arguments = {  # by layout and width, the commonest first
        (BARE, 0): b"",
        (FIXED, 1): b".",
        (FIXED, 2): b"..",
        (FIXED, 4): b"....",
        (COUNTED, 1): _counted(length_width=1),
        (COUNTED, 4): _counted(length_width=4),
        (FIXED, 8): b".{8}",
        (LINES, 1): b"[^\n]{0,128}\n",
    }
    opcodes = [each for each in OPCODES.values() if each.name in names - {"FRAME", "STOP"}]
    branches = []
    for form, argument in arguments.items():
        codes = bytes(each.code for each in opcodes if (each.layout, each.width) == form)
        if codes:
            branches.append(b"[%s]%s" % (re.escape(codes), argument))
    pattern = b"(?:%s){0,%d}%s" % (b"|".join(branches), _OPCODES_PER_MATCH, _POSSESSIVE)
    return re.compile(pattern, re.DOTALL)


def _counted(*, length_width: int) -> bytes:
    r"""A pattern for a short length, followed by that many bytes.

    A pattern cannot read a length, so each is a branch of its own: `\x00|\x01.{1}|\x02.{2}|...`.
    """
    branches = []
    for length in _SHORT_LENGTHS:
        spelled = re.escape(length.to_bytes(length_width, "little"))
        branches.append(b"%s.{%d}" % (spelled, length))
    return b"(?:%s)" % b"|".join(branches)


_LONGEST_FIXED_OPCODE = 9  # BINFLOAT, in bytes
_MOST_ARGUMENTS = 16
_MOST_KNOWN_CALLS = 4000
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False}  # NONE, NEWTRUE and NEWFALSE

_read_uint32 = struct.Struct("<I").unpack_from
_read_int32 = struct.Struct("<i").unpack_from
_read_float = struct.Struct(">d").unpack_from

# The loop has the machine carry these out, and goes on. It returns at STOP, and at the MARK of
# a long batch, so that `finish` can skip the literals in it.
_FOR_THE_MACHINE = {
    code
    for code, opcode in OPCODES.items()
    if opcode.layout == BARE and opcode.name not in ("STOP", "MARK")
}


class QuickLoop:
    """The machine's commonest opcodes in one loop, with no function call for most of them.

    Contract: the loop works on the machine's own stack and memo, and leaves them just as the
    machine would, but for plain data that it forgets. At an opcode that it cannot deal with, it
    stops before it has changed anything.

    It holds no rule of its own. A call or a BUILD goes to the machine. But a checkpoint makes the
    same call thirty thousand times, so the loop remembers what came of it:

        _rebuild_tensor_v2(Node, int, tuple, tuple, bool, Node)    the machine records the use
        _rebuild_tensor_v2(Node, int, tuple, tuple, bool, Node)    the same types: the same stand-in

    calls.py and state.py say when that is safe, which is when a repeat would record nothing new.
    A state dict is little else than that call, so the loop takes its 24 opcodes in one step.

    The loop is one long function, and compares bytes with literal numbers, because a call or a
    global look-up for each opcode would double its time. The branches are in order of frequency.
    """

    def __init__(self, machine: MachineParts) -> None:
        self._machine = machine
        # By opcode, callee and the types of the arguments: the stand-in for the result.
        self._known_calls: dict[tuple[Any, ...] | None, Node] = {}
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
        record = machine.record
        known_calls = self._known_calls
        known_builds = self._known_builds
        drops_data = not record.keeps_values

        value: Any
        form: tuple[Any, ...] | None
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
                        value.tally += 1
                        stack.append(value)
                    else:
                        machine.push_again(value)
                    continue

                if code == 0x4B:  # BININT1
                    stack.append(data[at + 1])
                    at += 2
                    continue

                if code == 0x28 and machine.last_batch <= _LONG_BATCH:  # MARK
                    if data[at + 1] == 0x28 and data[at + 2] == 0x68:
                        match = _tensor_pattern().match(data, at, end)
                        if match and self._repeat_tensor(match, base):
                            at = match.end()
                            continue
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

                elif 0x85 <= code <= 0x87:  # TUPLE1, TUPLE2, TUPLE3
                    size = code - 0x84
                    if len(stack) < size:
                        break
                    value = tuple(stack[-size:])
                    del stack[-size:]
                    at += 1

                elif code == 0x52 or code == 0x81:  # REDUCE, NEWOBJ
                    callee = stack[-2]
                    args = stack[-1]
                    form = None
                    if type(callee) is Global and type(args) is tuple:
                        if not args:
                            form = (code, callee)
                        elif len(args) < _MOST_ARGUMENTS:  # noqa: SIM102
                            if callee.default_marks or not any(map(could_be_a_pickle, args)):
                                form = (code, callee, *map(type, args))
                    value = known_calls.get(form)
                    if value and not record.has_default_partial:
                        callee.tally -= 1
                        if not drops_data:
                            value = result_of(record, callee, args)
                        del stack[-2:]
                    else:
                        machine.act(code, base + at)
                        value = stack.pop()
                        if form and is_decided_by_types(callee, args):
                            known_calls[form] = callee.stand_ins["fresh"]
                    at += 1

                elif code == 0x7D and drops_data:  # EMPTY_DICT
                    value = DROPPED
                    if wants_next_dict(stack, marked):
                        value = Node("dict")
                    at += 1

                elif code == 0x5D and drops_data:  # EMPTY_LIST
                    value = DROPPED
                    if wants_next_list(stack, marked):
                        value = CountedList()
                    at += 1

                elif (code == 0x75 or code == 0x65) and marked[-1][-1] is DROPPED:
                    # SETITEMS or APPENDS, to a container whose contents are not kept.
                    if code == 0x75 and len(stack) % 2:
                        break
                    machine.last_batch = len(stack)
                    stack = machine.stack = marked.pop()
                    at += 1
                    continue

                elif code == 0x62:  # BUILD
                    target = stack[-2]
                    if type(target) is not Node or target.stage is None:
                        break  # it may be a joblib wrapper, which raw bytes follow
                    is_decided = is_decided_by_target(target, stack[-1])
                    if is_decided and target in known_builds:
                        stack[-2:] = [known_builds[target]]
                    else:
                        machine.act(code, base + at)
                        if is_decided:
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

                elif code in _CONSTANTS:
                    value = _CONSTANTS[code]
                    at += 1

                elif code == 0x6A:  # LONG_BINGET
                    machine.push_again(memo[_read_uint32(data, at + 1)[0]])
                    at += 5
                    continue

                elif code == 0x72 and _read_uint32(data, at + 1)[0] == len(memo):  # LONG_BINPUT
                    memo.append(stack[-1])
                    at += 5
                    continue

                elif code == 0x94:  # MEMOIZE
                    memo.append(stack[-1])
                    at += 1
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

    def _repeat_tensor(self, match: re.Match[bytes], base: int) -> bool:
        """Carry out a tensor's opcodes at once, if both its calls are known, and say if so."""
        machine = self._machine
        memo = machine.memo.dense
        if machine.record.keeps_values or machine.record.has_default_partial:
            return False
        indexes = _read_seven_indexes(b"".join(match.group(*_TENSOR_PUTS)))
        if indexes != tuple(range(len(memo), len(memo) + len(indexes))):
            return False

        callee = machine.stack[-1]
        fetches = b"".join(match.group("tag", "kind", "device", "hooks"))
        tag, kind, device, hooks_class = map(memo.__getitem__, fetches)
        if tag != "storage" or type(device) is not str:
            return False
        if not (type(callee) is type(kind) is type(hooks_class) is Global):
            return False
        hooks = self._known_calls.get((_REDUCE, hooks_class))
        tensor = self._known_calls.get((_REDUCE, callee, Node, int, tuple, tuple, bool, Node))
        if not hooks or not tensor:
            return False

        key = match["key"][_TEXT_HEADER:].decode()
        kind.tally += 1
        if machine.on_persistent_id:
            machine.record.offset = base + match.end("put_id")
            count = DECODERS[OPCODES[match["count"][0]].name](match["count"][1:])
            machine.on_persistent_id((tag, kind, key, device, count))
        callee.tally -= 1
        memo += (key, FORGOTTEN, FORGOTTEN, FORGOTTEN, hooks, FORGOTTEN, tensor)
        machine.stack[-1] = tensor
        return True


_REDUCE = 0x52
_TEXT_HEADER = 5  # BINUNICODE and its length
_TENSOR_PUTS = ("put_key", "put_id", "put_shape", "put_strides", "put_hooks", "put_args", "put")
_read_seven_indexes = struct.Struct("<7I").unpack


@cache
def _tensor_pattern() -> re.Pattern[bytes]:
    """A tensor's arguments and its call, as `torch.save` writes all but the first few.

        (("storage", FloatStorage, "7", "cpu", 64), 0, (8, 8), (8, 1), False, OrderedDict())

    `h` fetches a value from the memo, and `r` puts one there.
    """
    number = rb"(?:K.|M..|J....)"
    numbers = rb"(?:%s\x85|%s{2}\x86|%s{3}\x87|\(%s{4,8}t)" % ((number,) * 4)
    key = b"|".join(rb"X\x%02x\0\0\0\d{%d}" % (length, length) for length in range(1, 8))
    parts = [
        rb"\(\(h(?P<tag>.)h(?P<kind>.)(?P<key>%s)r(?P<put_key>....)" % key,
        rb"h(?P<device>.)(?P<count>%s)tr(?P<put_id>....)Q" % number,
        number,  # the offset in the storage
        numbers + rb"r(?P<put_shape>....)",
        numbers + rb"r(?P<put_strides>....)",
        rb"[\x88\x89]",  # whether it requires a gradient
        rb"h(?P<hooks>.)\)Rr(?P<put_hooks>....)",
        rb"tr(?P<put_args>....)Rr(?P<put>....)",
    ]
    return re.compile(b"".join(parts), re.DOTALL)
