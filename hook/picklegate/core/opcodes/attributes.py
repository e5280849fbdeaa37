"""The rule that keeps a file from choosing what the default presets' code calls.

Library code calls methods on the values that it is handed, as in `data.to(device)`. Python looks a
method up on the object before it looks at the class. So a file that sets the attribute `to` on
`data` decides what runs there. Likewise, numpy reads any address that it finds in an attribute
called `__array_interface__`.

An object is a *decoy* if the file gives it such an attribute: a default global that can be called,
or anything under a double-underscore name. Ordinary files hold decoys too, as in
`SimpleNamespace(dtype=np.float32)`, but they only store them. numpy's records show their fields as
attributes, so an array whose fields hold such values is a decoy too.

Invariant: no decoy can be reached from a value that default code looks into. Those values are the
arguments of its calls, the state that it reads, persistent ids, and the keys that it compares.

    GLOBAL types SimpleNamespace; EMPTY_TUPLE; REDUCE
    EMPTY_DICT; "to"; GLOBAL numpy object_; SETITEM; BUILD      a decoy; alone, it passes
    ... TUPLE; REDUCE of _rebuild_device_tensor_from_cpu_tensor  handed to torch: irregular

Reachability needs every container's contents. Most files hold no decoy and never pay for that. The
first decoy raises NotKept, and the second reading keeps everything.
"""

from collections.abc import Callable, Iterator
from typing import Any

from picklegate.core.budget import EXACT_OPCODE, Budget
from picklegate.core.names import PARTIALS, is_dunder
from picklegate.core.opcodes.dtypes import DTYPE
from picklegate.core.opcodes.record import Record
from picklegate.core.opcodes.values import (
    DROPPED,
    FORGOTTEN,
    Global,
    Node,
    NotKept,
    Span,
    is_kind,
    is_object,
    require_kept,
)

# Setting one of these makes an object share another's attributes, or changes what it is.
_IDENTITY_ATTRIBUTES = ("__dict__", "__class__")
# Setting one of these on a tensor writes into its memory, which it may share with other values.
TENSOR_WRITERS = ("real", "imag")
_CONSTANT_KINDS = ("dtype", "constant")

_NOT_SPELLED_OUT = "it gives an object attributes whose names are not spelled out"
_REPLACES_MACHINERY = "it replaces an object's class or one of its special methods"
_WRITES_MEMORY = "it writes into a tensor that has already been built"
_DECOY_IS_USED = "it gives an object a method of its own choosing, and hands that to a library"


class Attributes:
    """Checks the attributes that objects of default classes are given, for one reading."""

    def __init__(self, record: Record, budget: Budget) -> None:
        self._record = record
        self._budget = budget
        self._decoys: dict[int, tuple[Node, int]] = {}  # by id: the object, and its state's offset
        self._object_fields: set[str] = set()  # the names in any dtype whose fields hold objects
        self.looked_into: list[Any] = []  # complete only if the reading keeps all values

    def check_state(
        self, target: Node, state: Any, offset: int, *, keeps_values: bool, is_tensor: bool = False
    ) -> None:
        """Check the state that becomes an object's attributes: a dict, or a pair of dicts.

        The loader copies the first dict into the object's `__dict__`, and calls `setattr` for the
        second, which holds the values of `__slots__`. torch calls `setattr` for both.
        """
        parts = [state]
        if type(state) is tuple and len(state) == 2:
            parts = list(state)

        is_decoy = False
        for position, part in enumerate(parts):
            if part is DROPPED or part is FORGOTTEN:
                raise NotKept
            if is_kind(part, "dict"):
                self._budget.spend_work(len(part.pairs))
                if is_tensor or position == 1:
                    self._check_setters(part, offset, is_tensor=is_tensor)
                is_decoy |= self._makes_a_decoy(part, offset)
            elif is_object(part):
                self._record.note_oddity(_NOT_SPELLED_OUT, offset)

        if is_decoy and not keeps_values:
            raise NotKept
        if is_decoy:
            self._decoys[id(target)] = (target, offset)

    def _check_setters(self, attributes: Node, offset: int, *, is_tensor: bool) -> None:
        """For some names, `setattr` does more than store a value."""
        for name in attributes.pairs[::2]:
            require_kept(name)
            if not isinstance(name, str | Span):
                self._record.note_oddity(_NOT_SPELLED_OUT, offset)
            elif name in _IDENTITY_ATTRIBUTES:
                self._record.note_oddity(_REPLACES_MACHINERY, offset)
            elif is_tensor and name in TENSOR_WRITERS:
                self._record.note_oddity(_WRITES_MEMORY, offset)

    def _makes_a_decoy(self, attributes: Node, offset: int) -> bool:
        is_decoy = False
        for name, value in attributes.entries():
            if type(name) is str and name[:2] != "__" and type(value) not in (Global, Node):
                continue  # as nearly all are
            require_kept(name)
            # A name that is computed, as numpy's strings are, could turn out to be any.
            is_special = not isinstance(name, str) or is_dunder(name)
            is_callable = is_default_callable(value)
            if is_special and is_callable:
                self._record.note_oddity(_REPLACES_MACHINERY, offset)
            is_decoy |= is_special or is_callable
        return is_decoy

    def note_object_fields(self, names: list[str], *, keeps_values: bool) -> None:
        """Call this for a dtype whose fields hold objects, before any array can have it."""
        if not keeps_values:
            raise NotKept
        self._object_fields.update(names)

    def check_elements(self, array: Node, state: Any, offset: int) -> None:
        """Check the state of an array that could have any of the object fields met so far."""
        if not self._object_fields:
            return
        self._budget.spend_work(len(self._object_fields))
        has_special_field = any(map(is_dunder, self._object_fields))
        contents = self._reachable(state, stop_at=lambda node: node.kind == DTYPE)
        if has_special_field or any(map(self._could_be_a_method, contents)):
            self._decoys[id(array)] = (array, offset)

    def _could_be_a_method(self, value: Any) -> bool:
        # Each array inside this one passes its class to a call, which makes that no element.
        if type(value) is Global and not self._record.tally.is_stored(value):
            return False
        return is_default_callable(value)

    def check_decoys(self) -> None:
        """Call this when a pickle breaks off, or when nothing more can be done with its values.

        Nodes only ever gain contents, so a decoy that could be reached at any moment can still be.
        """
        if not self._decoys:
            return
        for value in self._reachable(tuple(self.looked_into), stop_at=_is_from_a_library):
            if id(value) in self._decoys:
                _, offset = self._decoys[id(value)]
                self._record.note_oddity(_DECOY_IS_USED, offset)
                return

    def forget(self) -> None:
        """Call this once the values have been checked, and no later pickle can fetch them."""
        self._decoys.clear()
        self._object_fields.clear()
        self.looked_into.clear()

    def _reachable(self, root: Any, stop_at: Callable[[Node], bool]) -> Iterator[Any]:
        from picklegate.core.graph import walk

        for value, _ in walk(root, stop_at):
            size = 1
            if type(value) is tuple:
                size = len(value)
            elif type(value) is Node:
                size = len(value.items) + len(value.pairs)
            self._budget.spend_work(EXACT_OPCODE + size)
            yield value


def is_default_callable(value: Any) -> bool:
    """Whether a value can be called, and passes with no preset but the defaults."""
    if type(value) is Node:
        return value.kind in PARTIALS and is_default_callable(value.args[0])
    if type(value) is not Global:
        return False
    if value.default_marks:
        return value.default_marks.kind not in _CONSTANT_KINDS
    return value.owner is not None and value.owner.default_marks is not None


def _is_from_a_library(node: Node) -> bool:
    """Whether an object needs another preset or an entry, which then vouches for what it holds."""
    if type(node.maker) is not Global or node.kind in PARTIALS:
        return False
    return node.maker.default_marks is None
