"""Pickles laid end to end, as one kind of loader goes through them, and whether they are any.

Contract: `read` returns every global that such a loader would look up, even where the bytes break
off later. It costs one pass, or two if the first drops a value that turns out to matter.
"""

import re
from typing import Literal

from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.danger import known_danger
from picklegate.core.errors import Damaged, Irregular, LimitExceeded
from picklegate.core.formats.scan import Expect
from picklegate.core.formats.streams import legacy
from picklegate.core.names import is_identifier_path, is_listable
from picklegate.core.opcodes.machine import Machine
from picklegate.core.opcodes.table import FIRST_BYTES
from picklegate.core.opcodes.values import Global, Node, NotKept

# "usual": `pickle.load` again and again, or joblib once there is an array.
# "kept-memo": one Unpickler, asked again. "no-arrays": `pickle.load` on joblib's file.
Loader = Literal["usual", "kept-memo", "no-arrays"]

_PROTOCOL_MARKS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_MEMO_GETS = b"ghj"
_MAX_EXTENTS = 100


def is_well_formed(found: Global) -> bool:
    return found.resolved and is_identifier_path(found.dotted)


def read(blob: Blob, start: int, budget: Budget, expect: Expect, loader: Loader) -> "Reading":
    def attempt(keep_values: bool) -> Reading:
        inline_arrays = loader != "no-arrays"
        machine = Machine(blob, start, budget, keep_values=keep_values, inline_arrays=inline_arrays)
        return Reading(machine, expect, loader).to_the_end()

    try:
        return attempt(False)
    except NotKept:
        pass  # leaving the handler frees the first attempt
    return attempt(True)


class Reading:
    def __init__(self, machine: Machine, expect: Expect, loader: Loader) -> None:
        self.machine, self.record, self.loader = machine, machine.record, loader
        self.blob, self._expect = machine.cursor.blob, expect
        self._start = self.end = machine.cursor.position  # `end` is that of the last sound pickle
        self.extents: list[tuple[int, int]] = []
        self.storage_starts: list[int] = []
        self.top: str | None = None
        self.memo_matters = False  # a later pickle could mean something else with a kept memo
        self.damage: Damaged | None = None
        self.limit: LimitExceeded | None = None
        self._certain = False  # these bytes are pickles, whatever follows
        self._is_legacy = False
        self._must_load = False  # the current one is a pickle, so breaking off is damage

    def to_the_end(self) -> "Reading":
        while self._read_next():
            pass
        if self.machine.cursor.broken_frame:
            self._certain = True
            self.damage = Damaged(
                "a frame ends in the wrong place, and loaders read on in different ways"
            )
        return self

    def kind(self) -> str:
        if self._is_legacy:
            return "torch-legacy"
        return "joblib" if self.machine.first_array else "pickle"

    def may_have_gone_on(self) -> bool:
        """Whether it broke off where some loader would not, so that names may have gone unseen."""
        is_odd = isinstance(self.damage, Irregular) and self.loader != "kept-memo"
        return is_odd or self.machine.cursor.broken_frame

    def is_pickle(self) -> bool:
        """Protocols 0 and 1 have no magic number, so text can read as one for a while."""
        if self._certain or self.end == self._start:
            return self._certain
        named = self.record.globals.values()
        rest = self.blob.read_at(self.end, 64)
        if not rest.strip() and len(rest) < 64:
            return self._expect != "raw" or bool(self.record.globals)
        if any(found.uses or known_danger(found.canonical) for found in named):
            return True
        # A .gitignore of `coverage`, `dist` and `.env` spells GLOBAL, STOP.
        stops_at_dotfile = re.match(rb"\n\.[\w./*]", self.blob.read_at(self.end - 2, 3))
        return not stops_at_dotfile and any(map(is_well_formed, named))

    def _read_next(self) -> bool:
        """Read one more pickle, and say whether another could follow."""
        head = self.machine.cursor.peek(2)
        self._must_load = self._expect == "pickle" and self.end == self._start
        starts = FIRST_BYTES if self.end == self._start else FIRST_BYTES + _MEMO_GETS
        if not self._must_load and (not head or head[0] not in starts):
            return False
        self._must_load |= head in _PROTOCOL_MARKS and (self._certain or self._expect != "raw")
        checkpoint = self.record.checkpoint()
        begin = self.end
        try:
            goes_on = self._load()
        except (Damaged, LimitExceeded) as error:
            self.machine.abandon()
            if isinstance(error, LimitExceeded):
                self.limit = error
            if self._must_load or any(map(self._shows_a_pickle, self.record.recently_named)):
                self._certain, self.damage = True, error if isinstance(error, Damaged) else None
            else:
                self.record.roll_back(checkpoint)
            goes_on = False
        self.memo_matters |= self.machine.memo_matters and begin > self._start
        self._certain |= self._must_load
        return goes_on

    def _load(self) -> bool:
        layout = None
        value = self.machine.load(fresh_memo=self.loader != "kept-memo")
        if legacy.is_magic(value):
            self._is_legacy = self._must_load = True
            layout = legacy.read_after_magic(self.machine)
            value = layout.value
        if self.end == self._start:
            top = value.kind if type(value) is Node else self.machine.top_container
            self.top = "tuple" if type(value) is tuple else top
        cursor = self.machine.cursor
        if len(self.extents) < _MAX_EXTENTS:
            self.extents.append((self.end, cursor.position))
        if layout and layout.end != cursor.position:
            self.storage_starts.append(cursor.position)
            cursor.seek(layout.end or cursor.position)
        self.end = cursor.position
        return layout is None or layout.end is not None

    def _shows_a_pickle(self, found: Global) -> bool:
        """Whether this global makes a pickle of bytes that declare no protocol and break off."""
        if found.uses:
            return not found.resolved or is_listable(f"{found.module}.name")
        follows_a_pickle = self._certain or self._expect == "raw"
        return follows_a_pickle and is_well_formed(found)
