"""The exact reader: an unpickler's stack, marks and memo, over inert values.

It imports and calls nothing. Time is linear in the opcodes, and the budget bounds memory.
Unless `keep_values` is set, it keeps only the values that a name or a layout can depend on.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from picklegate.core.blobs import Blob
from picklegate.core.budget import EXACT_OPCODE, PICKLE, Budget
from picklegate.core.errors import Damaged
from picklegate.core.opcodes import joblib
from picklegate.core.opcodes.calls import Calls
from picklegate.core.opcodes.cursor import Cursor
from picklegate.core.opcodes.literals import DECODERS, integer_line
from picklegate.core.opcodes.table import LINES, OPCODES, Opcode
from picklegate.core.opcodes.values import COMPUTED, OPAQUE, Global, Node

# A pickle shorter than this is always read exactly; it is not worth compiling the fast path.
BATCH = 4000
MODULE_SOURCE = "BINPERSID of a module's source"
_LONGEST_KEPT_TUPLE = 64  # an array's shape, at most
_CONTAINERS = {"EMPTY_LIST": "list", "LIST": "list", "EMPTY_DICT": "dict", "DICT": "dict"}


class Machine:
    def __init__(
        self,
        blob: Blob,
        start: int,
        budget: Budget,
        calls: Calls,
        *,
        keep_values: bool = False,
        inline_arrays: bool = True,
    ) -> None:
        self.cursor = Cursor(blob, start, 4096 if keep_values else 128)
        self.budget, self.calls = budget, calls
        self.keep_values = keep_values
        self.exact = keep_values  # no skimming
        self.arrays = joblib.InlineArrays(self._load_inner) if inline_arrays else None
        self.persistent_ids: list[Any] | None = None  # collected only when a list is put here
        self.opcodes_seen: set[str] = set()
        self.offset = start  # of the current opcode
        self.memo_matters = False  # another memo could have changed a name or its use
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: list[Any] = []
        self._sparse_memo: dict[int, Any] = {}
        self._fetched = False

    def load(self, *, fresh_memo: bool = True) -> Any:
        """Read one pickle and return its value, or OPAQUE where that was not kept."""
        self.budget.spend_work(PICKLE)
        self._stack, self._marked = [], []
        self._fetched = self.memo_matters = False
        if fresh_memo:
            self._memo, self._sparse_memo = [], {}
        stopped = self._run_batch()
        if not stopped and not self.exact:
            stopped = self._skim_ahead()
        while not stopped:
            stopped = self._run_batch()
        self.cursor.leave_frame()
        if self.arrays:
            self.arrays.check_all_read()
        return self._stack[-1]

    def abandon(self) -> None:
        """The reading broke off. A global that still waited on the stack was never used."""
        for stack in (*self._marked, self._stack):
            for value in stack:
                if type(value) is Global:
                    value.loose -= 1

    def _run_batch(self) -> bool:
        cursor, seen = self.cursor, self.opcodes_seen
        done = 0
        try:
            while done < BATCH:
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
        slots = len(self._memo) + len(self._stack) + sum(map(len, self._marked[-64:]))
        self.budget.check_values(slots)
        return False

    def _skim_ahead(self) -> bool:
        from picklegate.core.opcodes.skim import skim

        ahead = copy.copy(self.cursor)
        skimmed = skim(ahead, self.budget, lambda *name: self.calls.is_watched(self._name(*name)))
        while self.cursor.position <= skimmed.exact_until:
            if self._run_batch():
                return True
        if self.exact:
            return False
        self.calls.assume_called()
        self.cursor, self.offset, self._stack = ahead, ahead.position, [OPAQUE]
        if skimmed.damage:
            raise skimmed.damage
        return True

    def _load_inner(self) -> Any:
        inner = Machine(
            self.cursor.blob,
            self.cursor.position,
            self.budget,
            self.calls,
            keep_values=self.keep_values,
            inline_arrays=False,
        )
        value = inner.load()
        self.cursor.broken_frame |= inner.cursor.broken_frame
        self.cursor.seek(inner.cursor.position)
        return value

    def _name(self, module: object, name: object, offset: int) -> Global:
        found = self.calls.name(module, name, offset)
        self.exact |= self.calls.is_watched(found)
        return found

    def _push_again(self, value: Any) -> None:
        if type(value) is Global or type(value) is Node:
            value.loose += 1
        elif type(value) is tuple and len(value) <= 3:
            # Calls account for the globals in such argument tuples, so a second use must count.
            for item in value:
                if type(item) is Global:
                    item.loose += 1
        self._stack.append(value)

    def _take_marked(self) -> list[Any]:
        items, self._stack = self._stack, self._marked.pop()
        return items

    def _kept_target(self) -> Node | None:
        target = self._stack[-1]
        if type(target) is Global:
            target.uses.add("irregular")
        if type(target) is not Node or target is COMPUTED:
            return None
        shared = type(target.maker) is Global and target is target.maker.any_instance
        return None if shared else target

    def _on_mark(self, opcode: Opcode, argument: None) -> None:
        self._marked.append(self._stack)
        self._stack = []

    def _on_stop(self, opcode: Opcode, argument: None) -> bool:
        self._stack[:] = [self._stack[-1]]
        return True

    def _on_pop(self, opcode: Opcode, argument: None) -> None:
        if self._stack:
            self._stack.pop()
        else:
            self._take_marked()

    def _on_pop_mark(self, opcode: Opcode, argument: None) -> None:
        self._take_marked()

    def _on_duplicate(self, opcode: Opcode, argument: None) -> None:
        self._push_again(self._stack[-1])

    def _on_protocol(self, opcode: Opcode, argument: bytes) -> None:
        if argument[0] > 5:
            raise Damaged(f"pickle protocol {argument[0]} is unknown")

    def _on_frame(self, opcode: Opcode, argument: bytes) -> None:
        self.cursor.enter_frame(argument)

    def _on_literal(self, opcode: Opcode, argument: Any) -> None:
        self._stack.append(DECODERS[opcode.name](argument))

    def _on_readonly(self, opcode: Opcode, argument: None) -> None:
        self._stack.append(self._stack.pop())

    def _on_short_tuple(self, opcode: Opcode, argument: None) -> None:
        size = opcode.code - 0x84
        if len(self._stack) < size:
            raise IndexError
        self._stack[-size:] = [tuple(self._stack[-size:])]

    def _on_tuple(self, opcode: Opcode, argument: None) -> None:
        items = self._take_marked()
        kept = self.keep_values or len(items) <= _LONGEST_KEPT_TUPLE
        self._stack.append(tuple(items) if kept else OPAQUE)

    def _on_empty(self, opcode: Opcode, argument: None) -> None:
        kept = self.keep_values or (self._stack and joblib.is_wrapper(self._stack[-1]))
        self._stack.append(Node(_CONTAINERS.get(opcode.name, "set")) if kept else OPAQUE)

    def _on_collect(self, opcode: Opcode, argument: None) -> None:
        items = self._take_marked()
        self._on_empty(opcode, None)
        (self._add_pairs if opcode.name == "DICT" else self._add_items)(items)

    def _on_append(self, opcode: Opcode, argument: None) -> None:
        self._add_items([self._stack.pop()])

    def _on_extend(self, opcode: Opcode, argument: None) -> None:
        self._add_items(self._take_marked())

    def _on_set_item(self, opcode: Opcode, argument: None) -> None:
        self._add_pairs([self._stack.pop(-2), self._stack.pop()])

    def _on_set_items(self, opcode: Opcode, argument: None) -> None:
        self._add_pairs(self._take_marked())

    def _add_items(self, items: list[Any]) -> None:
        if target := self._kept_target():
            target.items += items

    def _add_pairs(self, pairs: list[Any]) -> None:
        if len(pairs) % 2:
            raise Damaged("a dict has a key without a value")
        if target := self._kept_target():
            target.pairs += pairs

    def _on_get(self, opcode: Opcode, argument: Any) -> None:
        index = _memo_index(opcode, argument)
        self._fetched = True
        if index < len(self._memo):
            self._push_again(self._memo[index])
        elif index in self._sparse_memo:
            self._push_again(self._sparse_memo[index])
        else:
            self.memo_matters = True
            raise Damaged(f"memo entry {index} is used before it is set")
        self.memo_matters |= self.exact

    def _on_put(self, opcode: Opcode, argument: Any) -> None:
        self._remember(_memo_index(opcode, argument))

    def _on_memoize(self, opcode: Opcode, argument: None) -> None:
        self._remember(len(self._memo) + len(self._sparse_memo))

    def _remember(self, index: int) -> None:
        if index == len(self._memo) and not self._sparse_memo:
            self._memo.append(self._stack[-1])
        elif index < len(self._memo):
            self._memo[index] = self._stack[-1]
        else:
            self._sparse_memo[index] = self._stack[-1]

    def _on_global(self, opcode: Opcode, argument: tuple[Any, Any]) -> None:
        self._push_again(self._name(*argument, self.offset))

    def _on_stack_global(self, opcode: Opcode, argument: None) -> None:
        self.memo_matters |= self._fetched
        self._push_again(self._name(self._stack.pop(-2), self._stack.pop(), self.offset))

    def _on_extension(self, opcode: Opcode, argument: bytes) -> None:
        self._push_again(self.calls.extension(int.from_bytes(argument, "little"), self.offset))

    def _call(self, callee: Any, args: Any, *, bare: bool = False) -> None:
        result = self.calls.call(callee, args, self.offset, bare, self.keep_values)
        if self.arrays and joblib.is_wrapper(result):
            self.arrays.expect(result)
        self._stack.append(result)

    def _on_reduce(self, opcode: Opcode, argument: None) -> None:
        self._call(self._stack.pop(-2), self._stack.pop())

    def _on_new(self, opcode: Opcode, argument: None) -> None:
        args = self._stack.pop()
        self._call(self._stack.pop(), args, bare=args == ())

    def _on_new_with_keywords(self, opcode: Opcode, argument: None) -> None:
        keywords, args = self._stack.pop(), self._stack.pop()
        self._call(self._stack.pop(), Node("keywords", (args, keywords)))

    def _on_inst(self, opcode: Opcode, argument: tuple[Any, Any]) -> None:
        callee = self._name(*argument, self.offset)
        callee.loose += 1
        self._call(callee, tuple(self._take_marked()))

    def _on_obj(self, opcode: Opcode, argument: None) -> None:
        items = self._take_marked()
        self._call(items[0], tuple(items[1:]))

    def _on_build(self, opcode: Opcode, argument: None) -> None:
        state = self._stack.pop()
        if target := self._kept_target():
            target.states.append(state)
            if self.arrays and joblib.is_wrapper(target):
                self.arrays.read(target, self.cursor)

    def _on_persistent_line(self, opcode: Opcode, argument: Any) -> None:
        self._stack.append(COMPUTED)

    def _on_persistent(self, opcode: Opcode, argument: None) -> None:
        identity = self._stack.pop()
        if self.persistent_ids is not None:
            self.persistent_ids.append(identity)
        if type(identity) is tuple and len(identity) > 1 and identity[0] == "module":
            self.opcodes_seen.add(MODULE_SOURCE)
            self._push_again(identity[1])  # legacy torch hands back the module's class
        else:
            self._stack.append(Node("persistent", identity) if self.keep_values else COMPUTED)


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
