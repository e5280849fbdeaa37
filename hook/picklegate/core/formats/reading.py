"""One reading of the pickles that lie end to end in a blob, in one way of unpickling them.

Contract: after `read_run`, the reading's `record` holds every global that this way of unpickling
would look up in a pickle, even one that breaks off. It costs one pass, or two if the first drops a
value that turns out to matter.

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

import re
from typing import Any, Literal

from picklegate.core.budget import MAX_NAME_LENGTH, Budget
from picklegate.core.errors import Damaged, Irregular, LimitExceeded
from picklegate.core.formats import legacy
from picklegate.core.formats.scan import Part
from picklegate.core.formats.sniff import IMPORTING_OPCODES, has_checkpoint_suffix
from picklegate.core.names import is_identifier_path, is_listable
from picklegate.core.opcodes.machine import Machine
from picklegate.core.opcodes.record import Bookmark
from picklegate.core.opcodes.table import FIRST_BYTES
from picklegate.core.opcodes.values import Global, Node, NotKept
from picklegate.core.policy.danger import known_danger

# A way of unpickling. streams.py says why there are three.
Way = Literal["fresh-memo", "kept-memo", "arrays-as-opcodes"]

_PROTOCOL_MARKS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_MEMO_GETS = b"ghj"
_INST = b"i"
_MAX_EXTENTS = 100
_MOST_TRAILING_SPACE = 63
_BROKEN_FRAME = "a frame ends in the wrong place, and loaders read on in different ways"


def read_run(part: Part, start: int, way: Way, budget: Budget) -> "Reading":
    try:
        return Reading(part, start, way, budget, keep_values=False)
    except NotKept:
        pass  # leaving the handler frees the first attempt's memory
    return Reading(part, start, way, budget, keep_values=True)


class Reading:
    def __init__(self, part: Part, start: int, way: Way, budget: Budget, keep_values: bool) -> None:
        self.part = part
        self.start = start
        self.way = way
        inline_arrays = way != "arrays-as-opcodes"
        self.machine = Machine(
            part.blob, start, budget, keep_values=keep_values, inline_arrays=inline_arrays
        )
        self.record = self.machine.record

        self.end = start  # of the last sound pickle
        self.extents: list[tuple[int, int]] = []  # where the first sound pickles start and end
        self.storage_starts: list[int] = []  # where each legacy torch file's tensor data starts
        self.top: str | None = None  # what made the first pickle's value
        self.memo_matters = False  # a later pickle could mean something else with a kept memo
        self.damage: Damaged | None = None
        self.limit: LimitExceeded | None = None
        self.is_legacy = False
        self._is_certain = False
        # Then even text that only imports is a pickle.
        self._is_meant_for_loading = has_checkpoint_suffix(part.place.file_name)

        while self._read_next():
            pass
        self.machine.settle()
        if self.machine.cursor.broken_frame:
            self._is_certain = True
            self.damage = Damaged(_BROKEN_FRAME)

    def is_pickle(self) -> bool:
        if self._is_certain:
            return True
        if not self.has_loaded_any():
            return False
        named = self.record.globals.values()
        if self._is_meant_for_loading and any(map(would_import, named)):
            return True
        # An editor may have added white space.
        rest = self.part.blob.read_at(self.end, _MOST_TRAILING_SPACE + 1)
        if len(rest) <= _MOST_TRAILING_SPACE and not rest.strip():
            # A few bytes of tensor data can spell a whole pickle, but not one with a name in it.
            return self.part.expect != "raw" or bool(named)

        # Other bytes follow the STOP, so only the names can show that it was meant for one.
        if any(found.uses or known_danger(found.canonical) for found in named):
            return True
        stop_starts_a_dotfile = re.match(rb"\n\.[\w./*]", self.part.blob.read_at(self.end - 2, 3))
        if stop_starts_a_dotfile:
            return False
        return any(found.resolved and is_identifier_path(found.dotted) for found in named)

    def may_have_missed_names(self) -> bool:
        """Whether this reading stopped where some loader would have gone on."""
        if self.machine.cursor.broken_frame:
            return True
        # With the wrong memo, an ordinary file is irregular by chance.
        return isinstance(self.damage, Irregular) and self.way != "kept-memo"

    def has_loaded_any(self) -> bool:
        return self.end > self.start

    def _read_next(self) -> bool:
        """Try for one more pickle, and say whether yet another could follow."""
        head = self.machine.cursor.peek(2)
        is_due = self._is_pickle_due(head)
        if not is_due and not self._could_start_pickle(head):
            return False

        follows_a_pickle = self.has_loaded_any()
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
        if self.part.expect == "pickle" and not self.has_loaded_any():
            return True
        may_be_tensor_data = self.part.expect == "raw" and not self._is_certain
        return head in _PROTOCOL_MARKS and not may_be_tensor_data

    def _could_start_pickle(self, head: bytes) -> bool:
        if not head:
            return False
        if head[0] in _MEMO_GETS:
            return self.has_loaded_any()
        if head.startswith(_INST):
            # Without a mark it fails, but Python's own unpickler imports its module first.
            return self._is_meant_for_loading
        return head[0] in FIRST_BYTES

    def _read_legacy_file(self) -> bool:
        """Read on after torch's magic number. Says whether it is known where the file ends."""
        self.is_legacy = True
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
        if not self.has_loaded_any():
            self.top = self.machine.top_container
            if type(value) is tuple:
                self.top = "tuple"
            elif type(value) is Node:
                self.top = value.kind
        end = self.machine.cursor.position
        if len(self.extents) < _MAX_EXTENTS:
            self.extents.append((self.end, end))
        self.end = end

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
        if any(map(_is_call, named)):
            return True
        # An import alone is enough wherever there is no ordinary text to be mistaken for one.
        cannot_be_text = self._is_certain or self._is_meant_for_loading or self.part.expect == "raw"
        return cannot_be_text and any(map(would_import, named))

    def _package_imported_at_the_cut(self) -> str | None:
        """The package that is imported by an opcode which the end of the blob cuts off, if any.

        Python's own unpickler, which joblib uses, takes the end of the file for the end of each
        line. So it imports `this` for `cthis\\n`, and for `cthis!`, where it drops the `!`.
        """
        blob = self.part.blob
        if not self._is_meant_for_loading or blob.reaches(self.machine.cursor.position + 1):
            return None
        if blob.read_at(self.machine.offset, 1) not in IMPORTING_OPCODES:
            return None
        line, line_end, _ = blob.read_at(self.machine.offset + 1, MAX_NAME_LENGTH).partition(b"\n")
        if not line_end:
            line = line[:-1]
        package = line.partition(b".")[0].decode("utf-8", "replace")
        return package if _could_be_package(package) else None


# Telling a pickle from text or numbers that read as one by chance
#
# Protocols 0 and 1 have no mark at their start, and most of their opcodes are letters. To a loader,
# a .gitignore of `coverage`, `dist` and `.env` is a whole pickle:
#
#     c overage\n dist\n     GLOBAL: import `overage`, and fetch `dist` from it
#     .                      STOP
#
# Failing every such file would make the check useless, and passing every one would let a real
# pickle through. So we ask what the bytes do. Chance can spell a global, but hardly a call of one.


def _is_call(found: Global) -> bool:
    """Whether a global is called, and its module is computed or could be a real one."""
    if not found.uses:
        return False
    return not found.resolved or is_listable(f"{found.module}.name")


def would_import(found: Global) -> bool:
    """Whether looking a global up could run a module, even if the lookup then fails."""
    return found.resolved and _could_be_package(found.module.partition(".")[0])


def _could_be_package(name: str) -> bool:
    return name.isidentifier() or re.fullmatch(r"[\w-]+", name) is not None
