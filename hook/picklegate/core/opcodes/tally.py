"""Whether a pickle stores a global somewhere, found out by counting.

The reader does not keep the contents of lists and dicts, so it cannot look inside them for a
global. It counts instead. Each time a global reaches the stack, its tally goes up. Each time it
leaves the stack in a way that the reader understands, its tally goes down. Whatever remains went
somewhere else: into a container, into an object's state, or out as the pickle's result.

    GLOBAL collections defaultdict    defaultdict: 1
    GLOBAL builtins list              list: 1
    TUPLE1
    REDUCE                            defaultdict: 0, called. list: 0, passed.
    GLOBAL builtins int               int: 1
    TUPLE2
    STOP                              int: 1, so it is stored.

Only this module changes a tally. The machine and its quick loop report every push and every call.

Invariant: `is_held` is never wrongly false, and neither is `is_stored` for a default function. For
other names `is_stored` can be, late in a long pickle: memory.py may forget a tuple that was a
call's arguments, and fetching that again is not counted. No rule may rest on it there.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from picklegate.core.opcodes.values import Global

# Only so many of a call's arguments are taken off a tally, which bounds the cost of fetching a
# long tuple again and again. A global further back counts as stored.
_COUNTED_ARGUMENTS = 8


class Tally:
    def __init__(self) -> None:
        self._unexplained: dict[Global, int] = defaultdict(int)
        self._passed: set[Global] = set()

    def count_push(self, pushed: Global) -> None:
        self._unexplained[pushed] += 1

    def count_tuple_fetched(self, items: tuple[Any, ...]) -> None:
        """A tuple that comes from the memo can be a call's arguments for a second time."""
        for item in items[:_COUNTED_ARGUMENTS]:
            if type(item) is Global:
                self.count_push(item)

    def count_callee(self, callee: Global) -> None:
        self._unexplained[callee] -= 1

    def count_arguments(self, callee: Global, args: tuple[Any, ...]) -> None:
        for position, argument in enumerate(args[:_COUNTED_ARGUMENTS]):
            if type(argument) is not Global:
                continue
            self._unexplained[argument] -= 1
            # The class that copyreg is told to create is the real callee, and nothing keeps it.
            is_created = position == 0 and callee.is_creator
            if not is_created:
                self._passed.add(argument)

    def count_abandoned(self, stack: Iterable[Any]) -> None:
        """A global that still waits on the stack when a pickle breaks off was never used."""
        for value in stack:
            if type(value) is Global:
                self._unexplained[value] -= 1

    def is_stored(self, found: Global) -> bool:
        return self._unexplained[found] > 0

    def is_held(self, found: Global) -> bool:
        """Whether anything got hold of it: it is stored, or was passed to a call."""
        return found in self._passed or self.is_stored(found)
