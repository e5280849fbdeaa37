"""One reading of the pickles that lie end to end in a blob, in one way of unpickling them.

Contract: after `read`, the reading's `record` holds every global that this way of unpickling would
look up in a pickle, even one that breaks off. It costs one pass, or two if the first drops a value
that turns out to matter.

We cannot know where the pickles stop, since anything may follow the last one. So after each STOP we
try for another, and each attempt ends in one of three ways:

1. It loads. `end` moves past it, and we try again.
2. It fails, and it was a pickle. That is `damage`, and its globals count.
3. It fails, and it was only chance that it started like one. It leaves no trace.

A failed attempt was a pickle if one was due there (`_is_pickle_due`), or if it did what chance does
not (`_has_shown_a_pickle`). For example, after the sound pickle `\\x80\\x04N.`:

    \\x80\\x04N             due, since it declares a protocol: damage
    cos\\nsystem\\n         not due, but it would import `os`: damage, and `os.system` counts
    (checksum 1234)\\n     neither, so it is ignored

Invariant: `_is_certain` only ever turns true. It says that the run holds a pickle, whatever comes
next. A run without it, in which every attempt loaded or was chance, is left to `is_pickle`.
"""

from typing import Any, Literal, NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.budget import Budget
from picklegate.core.errors import Damaged, Irregular, LimitExceeded
from picklegate.core.formats.scan import Expect
from picklegate.core.formats.streams import legacy, text
from picklegate.core.opcodes.machine import Machine
from picklegate.core.opcodes.record import Bookmark
from picklegate.core.opcodes.table import FIRST_BYTES
from picklegate.core.opcodes.values import Node, NotKept

# A way of unpickling. pickles.py says why there are three.
Way = Literal["fresh-memo", "kept-memo", "arrays-as-opcodes"]

_PROTOCOL_MARKS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_MEMO_GETS = b"ghj"
_INST = b"i"
_MAX_EXTENTS = 100


class Run(NamedTuple):
    """Bytes that may be pickles, from `start` on, with what is known of them beforehand."""

    blob: Blob
    start: int
    expect: Expect
    is_meant_for_loading: bool  # by its name, so even text that only imports is a pickle


def read(run: Run, way: Way, budget: Budget) -> "Reading":
    try:
        return Reading(run, way, budget, keep_values=False).to_the_end()
    except NotKept:
        pass  # leaving the handler frees the first attempt's memory
    return Reading(run, way, budget, keep_values=True).to_the_end()


class Reading:
    def __init__(self, run: Run, way: Way, budget: Budget, *, keep_values: bool) -> None:
        self.way = way
        self.machine = Machine(
            run.blob,
            run.start,
            budget,
            keep_values=keep_values,
            inline_arrays=way != "arrays-as-opcodes",
        )
        self.record = self.machine.record

        self.end = run.start  # of the last sound pickle
        self.extents: list[tuple[int, int]] = []  # where the first sound pickles start and end
        self.storage_starts: list[int] = []  # where each legacy torch file's tensor data starts
        self.top: str | None = None  # what made the first pickle's value
        self.memo_matters = False  # a later pickle could mean something else with a kept memo
        self.damage: Damaged | None = None
        self.limit: LimitExceeded | None = None

        self._run = run
        self._is_certain = False
        self._is_legacy = False

    def to_the_end(self) -> "Reading":
        while self._read_next():
            pass
        self.machine.settle()
        if self.machine.cursor.broken_frame:
            self._is_certain = True
            self.damage = Damaged(
                "a frame ends in the wrong place, and loaders read on in different ways"
            )
        return self

    def is_pickle(self) -> bool:
        if self._is_certain:
            return True
        if not self._has_loaded_any():
            return False
        named = self.record.globals.values()
        if self._run.is_meant_for_loading and any(map(text.would_import, named)):
            return True
        if not text.is_at_end(self._run.blob, self.end):
            return text.is_pickle_before_other_bytes(self._run.blob, self.end, named)
        # A few bytes of tensor data can spell a whole pickle, but not one with a name in it.
        return self._run.expect != "raw" or bool(named)

    def kind(self) -> str:
        """The last part of the format's name."""
        if self._is_legacy:
            return "torch-legacy"
        if self.machine.first_array:
            return "joblib"
        return "pickle"

    def may_have_missed_names(self) -> bool:
        """Whether this reading stopped where some loader would have gone on."""
        if self.machine.cursor.broken_frame:
            return True
        # With the wrong memo, an ordinary file is irregular by chance.
        return isinstance(self.damage, Irregular) and self.way != "kept-memo"

    def _has_loaded_any(self) -> bool:
        return self.end > self._run.start

    def _read_next(self) -> bool:
        """Try for one more pickle, and say whether yet another could follow."""
        head = self.machine.cursor.peek(2)
        is_due = self._is_pickle_due(head)
        if not is_due and not self._could_start_pickle(head):
            return False

        follows_a_pickle = self._has_loaded_any()
        bookmark = self.record.bookmark()
        try:
            value = self.machine.load(fresh_memo=self.way != "kept-memo")
            if legacy.is_magic(value):
                is_due = True  # torch's magic number promises four more pickles
                goes_on = self._read_legacy_file()
            else:
                self._note_sound_pickle(value)
                goes_on = True
        except (Damaged, LimitExceeded) as error:
            self._note_failure(error, bookmark, is_due=is_due)
            goes_on = False

        if is_due:
            self._is_certain = True
        if follows_a_pickle and self.machine.memo_matters:
            self.memo_matters = True
        return goes_on

    def _is_pickle_due(self, head: bytes) -> bool:
        """Whether the container or the bytes themselves say that a pickle starts here."""
        if self._run.expect == "pickle" and not self._has_loaded_any():
            return True
        may_be_tensor_data = self._run.expect == "raw" and not self._is_certain
        return head in _PROTOCOL_MARKS and not may_be_tensor_data

    def _could_start_pickle(self, head: bytes) -> bool:
        if not head:
            return False
        if head[0] in _MEMO_GETS:
            return self._has_loaded_any()
        if head.startswith(_INST):
            # Without a mark it fails, but Python's own unpickler imports its module first.
            return self._run.is_meant_for_loading
        return head[0] in FIRST_BYTES

    def _read_legacy_file(self) -> bool:
        """Read on after torch's magic number. Says whether it is known where the file ends."""
        self._is_legacy = True
        file = legacy.read_after_magic(self.machine)
        self._note_sound_pickle(file.value)
        if file.end != self.end:
            self.storage_starts.append(self.end)
        if file.end is None:
            return False
        self.machine.cursor.seek(file.end)
        self.end = file.end
        return True

    def _note_sound_pickle(self, value: Any) -> None:
        if not self._has_loaded_any():
            self.top = self._maker_of(value)
        end = self.machine.cursor.position
        if len(self.extents) < _MAX_EXTENTS:
            self.extents.append((self.end, end))
        self.end = end

    def _maker_of(self, value: Any) -> str | None:
        if type(value) is tuple:
            return "tuple"
        if type(value) is Node:
            return value.kind
        return self.machine.top_container

    def _note_failure(
        self, error: Damaged | LimitExceeded, bookmark: Bookmark, *, is_due: bool
    ) -> None:
        """Keep what a failed attempt recorded if it was a pickle, and forget it otherwise."""
        self.machine.abandon()
        if isinstance(error, LimitExceeded):
            self.limit = error  # this counts even in text, since more could have followed

        if is_due or self._has_shown_a_pickle():
            self._is_certain = True
            if isinstance(error, Damaged):
                self.damage = error
            return

        self.record.roll_back(bookmark)
        package = self._package_imported_at_the_cut()
        if package:
            self._is_certain = True
            self.damage = Damaged(f"it ends in text that makes a loader import `{package}`")

    def _has_shown_a_pickle(self) -> bool:
        """Whether the failed attempt did something with a global that chance does not."""
        named = self.record.recently_named
        if any(map(text.is_call, named)):
            return True
        # An import alone is enough wherever there is no ordinary text to be mistaken for one.
        is_no_place_for_text = (
            self._is_certain or self._run.is_meant_for_loading or self._run.expect == "raw"
        )
        return is_no_place_for_text and any(map(text.would_import, named))

    def _package_imported_at_the_cut(self) -> str | None:
        if not self._run.is_meant_for_loading:
            return None
        stopped_before_the_end = self._run.blob.reaches(self.machine.cursor.position + 1)
        if stopped_before_the_end:
            return None
        return text.package_in_last_line(self._run.blob, self.machine.offset)
