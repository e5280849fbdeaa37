"""An unpickler's stack, marks and memo, over inert values. It imports and calls nothing.

Contract: after `load`, `calls` holds every name that a loader would look up and each use of it, at
any length. Time is linear in the opcodes, and the budget bounds memory. Unless `keep_values` is
set, plain data is dropped; if some of it turns out to matter, `load` raises NotKept.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from picklegate.core.blobs import Blob
from picklegate.core.budget import EXACT_OPCODE, PICKLE, QUICK_OPCODE, Budget
from picklegate.core.errors import Damaged, Irregular
from picklegate.core.opcodes import joblib
from picklegate.core.opcodes.calls import Calls
from picklegate.core.opcodes.cursor import Cursor
from picklegate.core.opcodes.literals import DECODERS, integer_line
from picklegate.core.opcodes.mutations import has_hook, stand_in, target_of
from picklegate.core.opcodes.table import LINES, OPCODES, Opcode
from picklegate.core.opcodes.values import (
    COMPUTED,
    FORGOTTEN,
    LONG_BATCH,
    OPAQUE,
    PERSISTENT,
    PLAIN_CONTAINERS,
    Global,
    Node,
    fails_in_every_loader,
    may_be_callable,
    require_kept,
)

# A pickle shorter than this is read opcode by opcode; it is not worth loading the fast paths.
BATCH = 1000
MODULE_SOURCE = "BINPERSID of a module's source"
_CONTAINERS = {"EMPTY_LIST": "list", "LIST": "list", "EMPTY_DICT": "dict", "DICT": "dict"}


class Machine:
    def __init__(
        self,
        blob: Blob,
        start: int,
        budget: Budget,
        calls: Calls | None = None,
        *,
        keep_values: bool = False,
        inline_arrays: bool = True,
    ) -> None:
        self.cursor = Cursor(blob, start, 4096 if keep_values else 255)
        self.budget, self.calls = budget, calls or Calls(budget)
        self.keep_values, self._inline_arrays = keep_values, inline_arrays
        self.stack: list[Any] = []
        self.marked: list[list[Any]] = []
        self.memo: list[Any] = []
        self._sparse_memo: dict[str, Any] = {}  # by text, whose hashes cannot be made to collide
        self.offset = start  # of the current opcode
        self.on_persistent_id: Callable[[Any], object] | None = None
        self.opcodes_seen: set[str] = set()  # but for those of the fast paths
        self.memo_matters = False  # another memo could have changed a name or its use
        self.open_wrappers = 0  # joblib's, made and not yet given their state
        self.first_array: tuple[int, bool] | None = None  # its offset; whether it holds objects
        self.expects_a_run = False  # the last batch of items was long
        self.checked: dict[object, Node] = {}
        self.top_container: str | None = None

    def load(self, *, fresh_memo: bool = True) -> Any:
        """Read one pickle and return its value, or OPAQUE where that was not kept."""
        self.budget.spend_work(PICKLE)
        self.stack, self.marked, self.top_container = [], [], None
        self.calls.protocol = 0
        self.memo_matters = False
        if fresh_memo:
            self.memo, self._sparse_memo = [], {}
        if not self._step(BATCH) and not (fresh_memo and self._skim_to_the_end()):
            self._run_to_the_end()
        self.cursor.leave_frame()
        if self.open_wrappers or (self._inline_arrays and joblib.has_escaped(self.calls.touched)):
            raise Irregular(joblib.ODD_WRAPPER)
        return self.stack[-1]

    def abandon(self) -> None:
        """The reading broke off. A global that still waited on the stack was never used."""
        self.cursor.break_off()
        for stack in (*self.marked, self.stack):
            for value in stack:
                if type(value) is Global:
                    value.loose -= 1

    def _step(self, count: int) -> bool:
        """Carry out some opcodes, and say whether STOP was among them."""
        cursor, seen = self.cursor, self.opcodes_seen
        done = 0
        try:
            while done < count:
                done += 1
                self.offset = cursor.position
                opcode, argument = cursor.next()
                seen.add(opcode.name)
                if _ACTIONS[opcode.code](self, opcode, argument):
                    return True
        except IndexError:
            raise Damaged(f"{opcode.name} finds too little on the stack") from None
        except (ValueError, TypeError):
            raise Damaged(f"{opcode.name} has a malformed argument") from None
        finally:
            self.budget.spend_work(done * EXACT_OPCODE)
        return False

    def act(self, code: int, offset: int) -> None:
        """Carry out an opcode that has no argument, for the quick loop."""
        self.offset = offset
        self.opcodes_seen.add(OPCODES[code].name)
        self.budget.spend_work(EXACT_OPCODE)
        try:
            _ACTIONS[code](self, OPCODES[code], None)
        except IndexError:
            raise Damaged(f"{OPCODES[code].name} finds too little on the stack") from None

    def _skim_to_the_end(self) -> bool:
        """A pickle that names nothing can do nothing, so its stack need not be followed."""
        if self.calls.touched or self.keep_values:
            return False
        import copy

        from picklegate.core.opcodes.skim import skim

        ahead = copy.copy(self.cursor)
        try:
            if not skim(ahead, self.budget):
                return False
        except Damaged:
            self.offset, self.cursor = ahead.position, ahead
            raise
        self.cursor, self.stack = ahead, [OPAQUE]
        return True

    def _run_to_the_end(self) -> None:
        from picklegate.core.opcodes import memory, quick, skim

        self.memo_matters = True
        recent, remembered, since_count, start = 0, 0, 0, self.cursor.position
        steps = 1
        while not self._step(steps):
            done, count = steps, 0
            if self.expects_a_run and not self._sparse_memo and not self.keep_values:
                pushed, memoized = skim.skip_literals(self.cursor)
                self.budget.spend_work(2 * pushed)
                remembered = memory.forget(self.memo, remembered, self.calls.words) + memoized
                self.stack += [FORGOTTEN] * pushed
                self.memo += [FORGOTTEN] * memoized
                done += pushed // 8
            self.expects_a_run = False
            if not self._sparse_memo:
                count = quick.run(self, 4 * BATCH)
                self.budget.spend_work(count * QUICK_OPCODE)
            # The quick loop has none of protocol 0's opcodes, so do not keep trying it.
            steps = 1 if count or self.calls.protocol else 64
            if (recent := recent + done + count) < 16 * BATCH:
                continue
            if not self.keep_values:
                remembered = memory.forget(self.memo, remembered, self.calls.words)
            since_count, recent = since_count + recent, 0
            limit = self.budget.value_limit
            if since_count + (self.cursor.position - start) // 64 > limit // 2:
                holders = [self.memo, self._sparse_memo.values(), self.stack, *self.marked]
                self.budget.check_values(memory.count_values(holders, limit))
                since_count, start = 0, self.cursor.position

    def _load_inner(self) -> Any:
        protocol = self.calls.protocol
        inner = Machine(
            self.cursor.blob,
            self.cursor.position,
            self.budget,
            self.calls,
            keep_values=self.keep_values,
            inline_arrays=False,
        )
        try:
            value = inner.load()
        finally:
            inner.cursor.break_off()
            self.cursor.broken_frame |= inner.cursor.broken_frame
        self.calls.protocol = protocol
        self.cursor.seek(inner.cursor.position)
        return value

    def push_again(self, value: Any) -> None:
        if type(value) is Global:
            value.loose += 1
        elif type(value) is Node:
            value = stand_in(value, "old")
            value.is_shared = True
        elif type(value) is tuple and value and type(value[0]) is Global:
            # Besides its callee, a call can take only its first argument off the tally.
            value[0].loose += 1
        self.stack.append(value)

    def _take_marked(self) -> list[Any]:
        self.expects_a_run = len(self.stack) > LONG_BATCH
        items, self.stack = self.stack, self.marked.pop()
        return items

    def _on_mark(self, opcode: Opcode, argument: None) -> None:
        self.marked.append(self.stack)
        self.stack = []

    def _on_stop(self, opcode: Opcode, argument: None) -> bool:
        self.stack[:] = [self.stack[-1]]
        return True

    def _on_pop(self, opcode: Opcode, argument: None) -> None:
        if self.stack:
            self.stack.pop()
        else:
            self._take_marked()

    def _on_pop_mark(self, opcode: Opcode, argument: None) -> None:
        self._take_marked()

    def _on_duplicate(self, opcode: Opcode, argument: None) -> None:
        self.stack[-1] = stand_in(self.stack[-1], "old")
        self.push_again(self.stack[-1])

    def _on_protocol(self, opcode: Opcode, argument: bytes) -> None:
        if argument[0] > 5:
            raise Damaged(f"pickle protocol {argument[0]} is unknown")
        self.calls.protocol = argument[0]

    def _on_frame(self, opcode: Opcode, argument: bytes) -> None:
        self.cursor.enter_frame(argument)
        self.expects_a_run = len(self.stack) > LONG_BATCH // 4

    def _on_literal(self, opcode: Opcode, argument: Any) -> None:
        self.stack.append(DECODERS[opcode.name](argument))

    def _on_readonly(self, opcode: Opcode, argument: None) -> None:
        self.stack.append(self.stack.pop())

    def _on_short_tuple(self, opcode: Opcode, argument: None) -> None:
        size = opcode.code - 0x84
        if len(self.stack) < size:
            raise IndexError
        self.stack[-size:] = [tuple(self.stack[-size:])]

    def _on_tuple(self, opcode: Opcode, argument: None) -> None:
        items = tuple(self._take_marked())
        self.stack.append(items)

    def _on_empty(self, opcode: Opcode, argument: None) -> None:
        kind = _CONTAINERS.get(opcode.name, "set")
        if not self.stack and not self.marked:
            self.top_container = kind
        kept = self.keep_values or (self.stack and joblib.is_wrapper(self.stack[-1]))
        self.stack.append(Node(kind) if kept else OPAQUE)

    def _on_collect(self, opcode: Opcode, argument: None) -> None:
        items = self._take_marked()
        self._on_empty(opcode, None)
        (self._add_pairs if opcode.name == "DICT" else self._add_items)(items)

    def _on_append(self, opcode: Opcode, argument: None) -> None:
        self._add_items([self.stack.pop()])

    def _on_extend(self, opcode: Opcode, argument: None) -> None:
        self._add_items(self._take_marked())

    def _on_set_item(self, opcode: Opcode, argument: None) -> None:
        self._add_pairs([self.stack.pop(-2), self.stack.pop()])

    def _on_set_items(self, opcode: Opcode, argument: None) -> None:
        self._add_pairs(self._take_marked())

    def _add_items(self, items: list[Any]) -> None:
        if self._inline_arrays and joblib.is_wrapper(self.stack[-1]):
            raise Irregular(joblib.ODD_WRAPPER)  # by now it stands for whatever its array was
        if target := target_of("append", self.stack[-1], self.calls, self.offset):
            target.items = _joined(target.items, items)

    def _add_pairs(self, pairs: list[Any]) -> None:
        if len(pairs) % 2:
            raise Damaged("a dict has a key without a value")
        if target := target_of("set-item", self.stack[-1], self.calls, self.offset):
            target.pairs = _joined(target.pairs, pairs)
        elif type(self.stack[-1]) is Node and has_hook(pairs):
            self.stack[-1] = stand_in(self.stack[-1], "hooked")

    def _on_get(self, opcode: Opcode, argument: Any) -> None:
        index = _memo_index(opcode, argument)
        self.memo_matters = True
        if index < len(self.memo):
            self.push_again(self.memo[index])
        elif hex(index) in self._sparse_memo:
            self.push_again(self._sparse_memo[hex(index)])
        else:
            raise Damaged(f"memo entry {index} is used before it is set")

    def _on_put(self, opcode: Opcode, argument: Any) -> None:
        self._remember(_memo_index(opcode, argument))

    def _on_memoize(self, opcode: Opcode, argument: None) -> None:
        self._remember(len(self.memo) + len(self._sparse_memo))

    def _remember(self, index: int) -> None:
        if index == len(self.memo) and not self._sparse_memo:
            self.memo.append(self.stack[-1])
        elif index < len(self.memo):
            self.memo[index] = self.stack[-1]
        else:
            self._sparse_memo[hex(index)] = self.stack[-1]

    def _on_global(self, opcode: Opcode, argument: tuple[Any, Any]) -> None:
        self.push_again(self.calls.name(*argument, self.offset))

    def _on_stack_global(self, opcode: Opcode, argument: None) -> None:
        module, name = map(joblib.as_plain_data, (self.stack.pop(-2), self.stack.pop()))
        self.push_again(self.calls.name(module, name, self.offset))

    def _on_extension(self, opcode: Opcode, argument: bytes) -> None:
        self.push_again(self.calls.extension(int.from_bytes(argument, "little"), self.offset))

    def _call(self, callee: Any, args: Any, bare: bool = False) -> None:
        function = joblib.as_plain_data(callee)
        if fails_in_every_loader(function, joblib.as_plain_data(args)):
            raise Damaged("it makes a call that is no function with arguments")
        if self._inline_arrays or may_be_callable(function):
            result = self.calls.call(callee, args, self.offset, bare, self.keep_values)
        else:
            result = COMPUTED  # nothing is called, and an array's bytes spell this by chance
        if self._inline_arrays and joblib.is_wrapper(result):
            self.open_wrappers += 1
        self.stack.append(result)

    def _on_reduce(self, opcode: Opcode, argument: None) -> None:
        self._call(self.stack.pop(-2), self.stack.pop())

    def _on_new(self, opcode: Opcode, argument: None) -> None:
        args = self.stack.pop()
        self._call(self.stack.pop(), args, args == ())

    def _on_new_with_keywords(self, opcode: Opcode, argument: None) -> None:
        keywords, args = self.stack.pop(), self.stack.pop()
        require_kept(args)
        self._call(
            self.stack.pop(), (*args, Node("keywords", keywords)) if type(args) is tuple else args
        )

    def _on_inst(self, opcode: Opcode, argument: tuple[Any, Any]) -> None:
        callee = self.calls.name(*argument, self.offset)
        callee.loose += 1
        self._instantiate(callee, *self._take_marked())

    def _on_obj(self, opcode: Opcode, argument: None) -> None:
        items = self._take_marked()
        self._instantiate(items[0], *items[1:])

    def _instantiate(self, callee: Any, *args: Any) -> None:
        """Without arguments the loader creates a class bare, but calls anything else."""
        is_class = type(callee) is Global and callee.name.lstrip("_")[:1].isupper()
        self._call(callee, args, is_class and not args)

    def _on_build(self, opcode: Opcode, argument: None) -> None:
        state = self.stack.pop()
        target = target_of("build", self.stack[-1], self.calls, self.offset)
        if target is None:
            self.stack[-1] = stand_in(self.stack[-1], "old")
            return
        target.states = _joined(target.states, [state])
        if self._inline_arrays and joblib.is_wrapper(target):
            self.open_wrappers -= 1
            self.first_array = self.first_array or (self.offset + 1, joblib.holds_objects(target))
            target.items = [joblib.read_array(target, self.cursor, self._load_inner)]

    def _on_persistent_line(self, opcode: Opcode, argument: Any) -> None:
        self.stack.append(PERSISTENT)

    def _on_persistent(self, opcode: Opcode, argument: None) -> None:
        identity = joblib.as_plain_data(self.stack.pop())
        if self.on_persistent_id:
            self.on_persistent_id(identity)
        kind = identity[0] if type(identity) is tuple and len(identity) > 1 else identity
        if kind == "storage":
            pass
        elif kind == "module" and kind is not identity and type(identity[1]) is Global:
            self.opcodes_seen.add(MODULE_SOURCE)
            return self.push_again(identity[1])  # legacy torch hands back the module's class
        elif kind == "reduce_package" and kind is not identity and len(identity) == 4:
            self.calls.call_for_helper(identity[2], identity[3], self.offset)
        elif kind in ("module", b"module", b"reduce_package") or (
            type(kind) is Node and kind.maker not in PLAIN_CONTAINERS
        ):
            self.calls.note("a persistent id is not as torch writes it", self.offset)
        require_kept(kind)
        return self.stack.append(Node("persistent", identity) if self.keep_values else PERSISTENT)


def _joined(earlier: Any, more: list[Any]) -> list[Any]:
    if earlier:
        earlier += more
    return earlier or more


def _memo_index(opcode: Opcode, argument: Any) -> int:
    if opcode.layout != LINES:
        return int.from_bytes(argument, "little")
    index = integer_line(argument)
    if index < 0:
        raise ValueError
    return int(index)


_ACTIONS: dict[int, Callable[[Machine, Opcode, Any], bool | None]] = {
    code: getattr(Machine, "_on_" + opcode.action) for code, opcode in OPCODES.items()
}
