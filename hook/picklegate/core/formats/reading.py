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
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.budget import MAX_NAME_LENGTH, Budget
from picklegate.core.errors import Damaged, Irregular, LimitExceeded
from picklegate.core.formats import legacy
from picklegate.core.formats.scan import Expect
from picklegate.core.formats.sniff import IMPORTING_OPCODES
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


class Run(NamedTuple):
    """Bytes that may be pickles, from `start` on, with what is known of them beforehand."""

    blob: Blob
    start: int
    expect: Expect
    is_meant_for_loading: bool  # by its name, so even text that only imports is a pickle


def read_run(run: Run, way: Way, budget: Budget) -> "Reading":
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
        self.is_legacy = False

        self._run = run
        self._is_certain = False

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
        if not self.has_loaded_any():
            return False
        named = self.record.globals.values()
        if self._run.is_meant_for_loading and any(map(would_import, named)):
            return True
        # An editor may have added white space.
        rest = self._run.blob.read_at(self.end, _MOST_TRAILING_SPACE + 1)
        if len(rest) > _MOST_TRAILING_SPACE or rest.strip():
            return _is_pickle_before_other_bytes(self._run.blob, self.end, named)
        # A few bytes of tensor data can spell a whole pickle, but not one with a name in it.
        return self._run.expect != "raw" or bool(named)

    def kind(self) -> str:
        """The last part of the format's name."""
        if self.is_legacy:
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

    def has_loaded_any(self) -> bool:
        return self.end > self._run.start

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
        if self._run.expect == "pickle" and not self.has_loaded_any():
            return True
        may_be_tensor_data = self._run.expect == "raw" and not self._is_certain
        return head in _PROTOCOL_MARKS and not may_be_tensor_data

    def _could_start_pickle(self, head: bytes) -> bool:
        if not head:
            return False
        if head[0] in _MEMO_GETS:
            return self.has_loaded_any()
        if head.startswith(_INST):
            # Without a mark it fails, but Python's own unpickler imports its module first.
            return self._run.is_meant_for_loading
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
        if any(map(_is_call, named)):
            return True
        # An import alone is enough wherever there is no ordinary text to be mistaken for one.
        is_no_place_for_text = (
            self._is_certain or self._run.is_meant_for_loading or self._run.expect == "raw"
        )
        return is_no_place_for_text and any(map(would_import, named))

    def _package_imported_at_the_cut(self) -> str | None:
        """The package that is imported by an opcode which the end of the blob cuts off, if any.

        Python's own unpickler, which joblib uses, takes the end of the file for the end of each
        line. So it imports `this` for `cthis\\n`, and for `cthis!`, where it drops the `!`.
        """
        blob = self._run.blob
        if not self._run.is_meant_for_loading or blob.reaches(self.machine.cursor.position + 1):
            return None
        if blob.read_at(self.machine.offset, 1) not in IMPORTING_OPCODES:
            return None
        line, line_end, _ = blob.read_at(self.machine.offset + 1, MAX_NAME_LENGTH).partition(b"\n")
        if not line_end:
            line = line[:-1]
        package = line.partition(b".")[0].decode("utf-8", "replace")
        if _could_be_package(package):
            return package
        return None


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


def _is_pickle_before_other_bytes(blob: Blob, end: int, named: Collection[Global]) -> bool:
    """Whether bytes that load, up to a STOP just before `end`, were meant to."""
    if any(found.uses or known_danger(found.canonical) for found in named):
        return True
    stop_starts_a_dotfile = re.match(rb"\n\.[\w./*]", blob.read_at(end - 2, 3))
    if stop_starts_a_dotfile:
        return False
    return any(found.resolved and is_identifier_path(found.dotted) for found in named)
