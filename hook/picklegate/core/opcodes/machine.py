"""An unpickler's stack, marks and memo, over inert values. It imports and calls nothing.

Contract: after `load`, `record` holds every name that a loader would look up, and each use of it.
That is so at any length, and also if `load` raises Damaged part way. Time is linear in the number
of opcodes, and the budget bounds memory.

`pickle.dumps(OrderedDict(a=1), 2)` is read like this:

    opcode                            stack afterwards            recorded
    GLOBAL collections OrderedDict    Global                      the name
    EMPTY_TUPLE                       Global, ()
    REDUCE                            Node                        OrderedDict is "called"
    BINUNICODE "a"; BININT1 1         Node, "a", 1
    SETITEM                           Node                        OrderedDict is "given-items"
    STOP

Invariants:
- The stack and the memo hold as many values as a real unpickler's would, in the same places.
- The machine stops only where every loader stops. Where some loader could go on, it notes an
  oddity and goes on too.
- Unless `keep_values` is set, the contents of lists, dicts and objects are dropped. If one of them
  turns out to matter, `load` raises NotKept, and the caller starts again with `keep_values`.

The machine only moves values about. calls.py says what a call amounts to, state.py what a change
does, and joblib.py where an inline array ends. fast.py takes over in a long pickle.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from picklegate.core.blobs import Blob
from picklegate.core.budget import EXACT_OPCODE, PICKLE, Budget
from picklegate.core.errors import Damaged, LimitExceeded
from picklegate.core.names import PARTIALS
from picklegate.core.opcodes import calls, state
from picklegate.core.opcodes.cursor import DECODERS, Cursor, memo_index
from picklegate.core.opcodes.record import FirstArray, Record
from picklegate.core.opcodes.table import OPCODES, TO_MARK, Opcode
from picklegate.core.opcodes.values import (
    COMPUTED,
    DROPPED,
    PERSISTENT,
    CountedList,
    Global,
    Memo,
    Node,
    is_kind,
    is_object,
    is_wrapper,
    require_kept,
)

# A pickle with fewer opcodes is read one opcode at a time. It is not worth loading the fast paths.
BATCH = 1000

_HIGHEST_PROTOCOL = 5
# Longer strings and bytes stay in the file, as a Span.
_LONGEST_INLINE = 255
_LONGEST_INLINE_KEPT = 4096
# Only so many of a call's arguments are taken off their tallies, which bounds the cost of fetching
# a long tuple again and again. A global further back counts as stored.
_COUNTED_ARGUMENTS = 8
_CONTAINERS = {
    "EMPTY_LIST": "list",
    "LIST": "list",
    "EMPTY_DICT": "dict",
    "DICT": "dict",
    "EMPTY_SET": "set",
    "FROZENSET": "set",
}


class Machine:
    """Reads the pickles that lie one after another in a blob, from `start` on.

    With `inline_arrays` it reads as joblib does, and otherwise as plain `pickle.load` does.
    A machine that reads a joblib array of objects shares the `outer_record` of the one around it.
    """

    def __init__(
        self,
        blob: Blob,
        start: int,
        budget: Budget,
        *,
        keep_values: bool = False,
        inline_arrays: bool = True,
        outer_record: Record | None = None,
    ) -> None:
        self.cursor = Cursor(blob, start, _LONGEST_INLINE_KEPT if keep_values else _LONGEST_INLINE)
        self.record = outer_record or Record(start, budget, keeps_values=keep_values)
        self._is_inner = outer_record is not None
        self._has_inline_arrays = inline_arrays
        self._wrappers_without_state = 0

        self.stack: list[Any] = []  # the values above the last MARK
        self.marked: list[list[Any]] = []  # those below each MARK
        self.memo = Memo()
        self.protocol = 0
        self.on_persistent_id: Callable[[Any], object] | None = None

        # These describe the pickle that was read last.
        self.memo_matters = False  # with another memo, a name or its use could have been different
        self.top_container: str | None = None  # "dict", "list" or "set", if it starts with one
        self.last_batch = 0  # about how many items a container was last given at once

    @property
    def offset(self) -> int:
        return self.record.offset

    @property
    def first_array(self) -> FirstArray | None:
        return self.record.first_array

    def load(
        self,
        *,
        fresh_memo: bool = True,
        keep_values: bool = False,
        on_persistent_id: Callable[[Any], object] | None = None,
    ) -> Any:
        """Read one pickle and return its value, or DROPPED where that was not kept.

        `keep_values` and `on_persistent_id` hold for this pickle alone.
        """
        self.record.budget.spend_work(PICKLE)
        self.stack = []
        self.marked = []
        self.protocol = 0
        self.memo_matters = False
        self.top_container = None
        self.on_persistent_id = on_persistent_id
        if fresh_memo:
            self.memo = Memo()

        keeps_values_anyway = self.record.keeps_values
        self.record.keeps_values = keeps_values_anyway or keep_values
        try:
            if not self.step(BATCH):
                from picklegate.core.opcodes import fast

                fast.finish(self, may_skim=fresh_memo)
        except Damaged:
            state.check_decoys(self.record)  # a loader has acted on all that came before
            raise
        except MemoryError as error:
            error.__traceback__ = None  # its frames hold the values too
            self.stack = []
            self.marked = []
            self.memo = Memo()
            self.record.forget_values()
            raise LimitExceeded("its stack and memo need more memory than there is") from None
        finally:
            self.record.keeps_values = keeps_values_anyway

        if fresh_memo and not self._is_inner:
            self.settle()
        self.cursor.leave_frame()
        if self._has_inline_arrays and self.record.has_wrapper:
            from picklegate.core.opcodes import joblib

            joblib.check_wrappers(self.record, self._wrappers_without_state)
        return self.stack[-1]

    def settle(self) -> None:
        """Make the checks that need all the values. With a kept memo, call this at the very end."""
        state.check_decoys(self.record)
        self.record.forget_values()

    def abandon(self) -> None:
        """Call this after `load` has failed."""
        self.cursor.break_off()
        self._clear_stack()

    def _clear_stack(self) -> None:
        """A global that still waits on the stack when the loader stops was never used."""
        for stack in [*self.marked, self.stack]:
            _count_as_unused(stack)
        self.stack = []
        self.marked = []

    def step(self, count: int) -> bool:
        """Carry out up to `count` opcodes, and say whether the last of them was STOP."""
        cursor = self.cursor
        done = 0
        try:
            while done < count:
                done += 1
                self.record.offset = cursor.position
                opcode, argument = cursor.next()
                if _ACTIONS[opcode.code](self, opcode, argument):
                    return True
        except IndexError:
            raise Damaged(f"{opcode.name} finds too little on the stack") from None
        except (ValueError, TypeError):
            raise Damaged(f"{opcode.name} has a malformed argument") from None
        finally:
            self.record.budget.spend_work(done * EXACT_OPCODE)
        return False

    def act(self, code: int, offset: int) -> None:
        """Carry out one opcode that has no argument, for the quick loop."""
        self.record.offset = offset
        self.record.budget.spend_work(EXACT_OPCODE)
        opcode = OPCODES[code]
        try:
            _ACTIONS[code](self, opcode, None)
        except IndexError:
            raise Damaged(f"{opcode.name} finds too little on the stack") from None

    def push_again(self, value: Any) -> None:
        """Push a value that the pickle has pushed before."""
        if type(value) is Global:
            value.tally += 1
        elif type(value) is tuple:
            # It can be a call's arguments for a second time.
            for item in value[:_COUNTED_ARGUMENTS]:
                if type(item) is Global:
                    item.tally += 1
        elif type(value) is Node:
            value = state.finished(value)
            value.is_shared = True
        self.stack.append(value)

    def _load_inner_pickle(self) -> Any:
        """joblib writes an array of objects as a pickle of its own, with its own memo."""
        inner = Machine(
            self.cursor.blob,
            self.cursor.position,
            self.record.budget,
            keep_values=self.record.keeps_values,
            inline_arrays=False,
            outer_record=self.record,
        )
        try:
            value = inner.load()
        finally:
            inner.cursor.break_off()
            self.cursor.broken_frame |= inner.cursor.broken_frame
        self.cursor.seek(inner.cursor.position)
        return value

    # Each method below carries out the opcodes that name it in table.py. An IndexError means that
    # the stack holds too little.

    # The stack and the stream.

    def _pop(self, count: int) -> list[Any]:
        """Take an opcode's operands off the stack, the deepest first."""
        if count == TO_MARK:
            operands = self.stack
            self.last_batch = len(operands)
            self.stack = self.marked.pop()
            return operands
        start = len(self.stack) - count
        if start < 0:
            raise IndexError
        operands = self.stack[start:]
        del self.stack[start:]
        return operands

    def _on_mark(self, opcode: Opcode, argument: None) -> None:
        self.marked.append(self.stack)
        self.stack = []

    def _on_stop(self, opcode: Opcode, argument: None) -> bool:
        result = self.stack.pop()
        self._clear_stack()
        self.stack.append(result)
        return True

    def _on_pop(self, opcode: Opcode, argument: None) -> None:
        self._pop(1 if self.stack else TO_MARK)

    def _on_pop_mark(self, opcode: Opcode, argument: None) -> None:
        self._pop(TO_MARK)

    def _on_duplicate(self, opcode: Opcode, argument: None) -> None:
        self.stack[-1] = state.finished(self.stack[-1])
        self.push_again(self.stack[-1])

    def _on_protocol(self, opcode: Opcode, argument: bytes) -> None:
        if argument[0] > _HIGHEST_PROTOCOL:
            raise Damaged(f"pickle protocol {argument[0]} is unknown")
        self.protocol = argument[0]

    def _on_frame(self, opcode: Opcode, argument: bytes) -> None:
        self.cursor.enter_frame(argument)
        # A frame can end in the middle of a long batch, which fast.py should then go on skipping.
        self.last_batch = 4 * len(self.stack)

    # Plain data.

    def _on_literal(self, opcode: Opcode, argument: Any) -> None:
        self.stack.append(DECODERS[opcode.name](argument))

    def _on_readonly(self, opcode: Opcode, argument: None) -> None:
        self.stack.append(self.stack.pop())

    def _on_tuple(self, opcode: Opcode, argument: None) -> None:
        items = self._pop(opcode.items)
        self.stack.append(tuple(items))

    def _on_container(self, opcode: Opcode, argument: None) -> None:
        items = self._pop(opcode.items)
        kind = _CONTAINERS[opcode.name]
        if not self.stack and not self.marked:
            self.top_container = kind
        is_wanted = kind == "dict" and state.wants_next_dict(self.stack, self.marked)
        container: Any = DROPPED
        if is_wanted or self.record.keeps_values:
            container = Node(kind)
        elif kind == "list" and state.wants_next_list(self.stack, self.marked):
            container = CountedList()
        if items:
            fill = state.set_items if kind == "dict" else state.append
            fill(self.record, container, items)
        self.stack.append(container)

    # The memo.

    def _on_get(self, opcode: Opcode, argument: Any) -> None:
        index = memo_index(opcode, argument)
        self.memo_matters = True
        self.push_again(self.memo.get(index))

    def _on_put(self, opcode: Opcode, argument: Any) -> None:
        self.memo.put(memo_index(opcode, argument), self.stack[-1])

    def _on_memoize(self, opcode: Opcode, argument: None) -> None:
        self.memo.put_next(self.stack[-1])

    # Names.

    def _named(self, module: object, name: object) -> Global:
        # A loader renames Python 2's modules only below protocol 3.
        return self.record.named(module, name, python2=self.protocol < 3)

    def _on_global(self, opcode: Opcode, argument: tuple[Any, Any]) -> None:
        self.stack.append(self._named(*argument))

    def _on_stack_global(self, opcode: Opcode, argument: None) -> None:
        module, name = self._pop(2)
        _count_as_unused([module, name])
        self.stack.append(self._named(module, name))

    def _on_extension(self, opcode: Opcode, argument: bytes) -> None:
        # Only the loader knows which module the number stands for.
        number = int.from_bytes(argument, "little")
        self.stack.append(self._named(COMPUTED, f"extension {number}"))

    # Calls.

    def _call(self, callee: Any, args: Any, *, is_bare: bool = False) -> None:
        function = _as_plain_data(callee)
        if calls.fails_in_every_loader(function, _as_plain_data(args)):
            raise Damaged("it makes a call that is no function with arguments")
        if not self._has_inline_arrays and not calls.may_be_callable(function):
            # Nothing is called, and the bytes of a joblib array can spell this by chance.
            self.stack.append(COMPUTED)
            return

        if type(callee) is Global:
            _count_call(callee, args)
        result = calls.call(self.record, callee, args, is_bare=is_bare)
        if self._has_inline_arrays and is_wrapper(result):
            self._wrappers_without_state += 1
        self.stack.append(result)

    def _on_reduce(self, opcode: Opcode, argument: None) -> None:
        callee, args = self._pop(2)
        self._call(callee, args)

    def _on_new(self, opcode: Opcode, argument: None) -> None:
        cls, args = self._pop(2)
        self._call(cls, args, is_bare=args == ())

    def _on_new_with_keywords(self, opcode: Opcode, argument: None) -> None:
        cls, args, keywords = self._pop(3)
        self._call(cls, calls.with_keywords(args, keywords))

    def _on_inst(self, opcode: Opcode, argument: tuple[Any, Any]) -> None:
        callee = self._named(*argument)  # Python's own unpickler imports before it pops
        self._instantiate(callee, self._pop(TO_MARK))

    def _on_obj(self, opcode: Opcode, argument: None) -> None:
        items = self._pop(TO_MARK)
        self._instantiate(items[0], items[1:])

    def _instantiate(self, callee: Any, args: list[Any]) -> None:
        """Without arguments the loader creates a class bare, but it calls anything else."""
        looks_like_class = type(callee) is Global and callee.name.lstrip("_")[:1].isupper()
        self._call(callee, tuple(args), is_bare=looks_like_class and not args)

    # Changes to the value on top of the stack.

    def _on_append(self, opcode: Opcode, argument: None) -> None:
        items = self._pop(opcode.items)
        state.append(self.record, self.stack[-1], items)

    def _on_set_items(self, opcode: Opcode, argument: None) -> None:
        pairs = self._pop(opcode.items)
        self.stack[-1] = state.set_items(self.record, self.stack[-1], pairs)

    def _on_build(self, opcode: Opcode, argument: None) -> None:
        given = self.stack.pop()
        target = state.give_state(self.record, self.stack[-1], given)
        self.stack[-1] = target
        if is_kind(target, *PARTIALS):
            calls.check_partial(self.record, target)
        if self._has_inline_arrays and is_wrapper(target):
            from picklegate.core.opcodes import joblib

            self._wrappers_without_state -= 1
            joblib.read_array(self.record, target, self.cursor, self._load_inner_pickle)

    # Persistent ids, by which torch refers to what it keeps outside the pickle.

    def _on_persistent_line(self, opcode: Opcode, argument: Any) -> None:
        self.stack.append(PERSISTENT)

    def _on_persistent(self, opcode: Opcode, argument: None) -> None:
        identity = _as_plain_data(self.stack.pop())
        if self.on_persistent_id:
            self.on_persistent_id(identity)
        is_tuple = type(identity) is tuple and len(identity) > 1
        kind = identity[0] if is_tuple else identity
        require_kept(kind)

        if is_tuple and kind == "module" and _is_module_class(identity[1]):
            # Legacy torch compares the class's source with the file's, and hands back the class.
            self.record.has_module_source = True
            self.push_again(identity[1])
            return
        if is_tuple and kind == "reduce_package" and len(identity) == 4:
            _, _, callee, args = identity
            calls.relayed_call(self.record, callee, args)  # as torch.package does
        elif kind in ("module", b"module", b"reduce_package") or is_object(kind):
            self.record.note_oddity("a persistent id is not as torch writes it")

        if self.record.keeps_values:
            self.record.note_looked_into(identity)
            self.stack.append(Node("persistent", identity))
        else:
            self.stack.append(PERSISTENT)


def _count_as_unused(values: list[Any]) -> None:
    """Take the globals among some values off their tallies, since the loader keeps none of them."""
    for value in values:
        if type(value) is Global:
            value.tally -= 1


def _count_call(callee: Global, args: Any) -> None:
    """Take a callee and its arguments off their tallies."""
    callee.tally -= 1
    if type(args) is not tuple:
        return
    for position, argument in enumerate(args[:_COUNTED_ARGUMENTS]):
        if type(argument) is Global:
            argument.tally -= 1
            # The class that copyreg is told to create is the real callee, and nothing keeps it.
            is_created = position == 0 and callee.is_creator
            if not is_created:
                argument.is_passed = True


def _as_plain_data(value: Any) -> Any:
    """None in place of a wrapper in joblib's own form, and any other value as it is.

    Plain `pickle.load` takes an array's bytes for opcodes, and those may call the wrapper by
    chance. That fails as surely as it would with None.
    """
    if state.is_joblibs_own(value):
        return None
    return value


def _is_module_class(value: Any) -> bool:
    """The defaults hold no `nn.Module`, and torch would open the source of whatever it is given."""
    return type(value) is Global and value.default_marks is None


_ACTIONS: dict[int, Callable[[Machine, Opcode, Any], bool | None]] = {
    code: getattr(Machine, "_on_" + opcode.action) for code, opcode in OPCODES.items()
}
