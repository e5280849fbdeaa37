"""Split a blob into opcodes and their arguments, in constant memory.

Contract: nothing is allocated from a length that the file declares. An argument longer than
`longest_inline` is stepped over, and returned as a Span.

From protocol 4 on, opcodes come in frames: FRAME, a length, and that many bytes. No writer lets an
opcode cross the end of a frame. If one does, the C unpickler drops the rest of the frame and reads
on after it, while other loaders do not. The cursor then sets `broken_frame`, and the file fails.
"""

import re
from typing import Any

from picklegate.core.blobs import Blob
from picklegate.core.errors import Damaged
from picklegate.core.opcodes.table import BARE, COUNTED, FIXED, OPCODES, Opcode
from picklegate.core.opcodes.values import Span

# Reads start small, since most pickles are, and grow fourfold each time.
_SMALLEST_READ = 2048
_LARGEST_READ = 1 << 18


class Cursor:
    def __init__(self, blob: Blob, position: int, longest_inline: int) -> None:
        self.blob = blob
        self.broken_frame = False
        self.opcode_start = position  # where `next` last began
        self.longest_inline = longest_inline
        self._frame_end: int | None = None  # an offset in the blob
        self._buffer = b""
        self._base = position  # the offset in the blob of the buffer's first byte
        self._index = 0  # of the next byte in the buffer
        self._safe_end = 0  # before this index, neither the buffer nor the frame ends
        self._read_size = _SMALLEST_READ

    @property
    def position(self) -> int:
        return self._base + self._index

    def seek(self, position: int) -> None:
        is_buffered = 0 <= position - self._base <= len(self._buffer)
        if not is_buffered:
            self._buffer = b""
            self._base = position
            self._read_size = _SMALLEST_READ
        self._index = position - self._base
        self._safe_end = 0

    def fork(self) -> "Cursor":
        """A second cursor at the same place, to read ahead with."""
        ahead = Cursor(self.blob, self.position, self.longest_inline)
        ahead.catch_up(self)
        return ahead

    def catch_up(self, ahead: "Cursor") -> None:
        """Go on from where another cursor over the same blob has got to."""
        vars(self).update(vars(ahead))

    def peek(self, count: int) -> bytes:
        """The next `count` bytes, or as many as are left."""
        if self._index + count > len(self._buffer):
            self._refill(count)
        return self._buffer[self._index : self._index + count]

    def take(self, count: int) -> bytes:
        data = self._buffer[self._index : self._index + count]
        if len(data) < count:
            data = self.peek(count)
            if len(data) < count:
                raise self._ends_early()
        self._index += count
        return data

    def step_over(self, length: int) -> Span:
        span = Span(self.blob, self.position, length)
        if not self.blob.reaches(span.offset + length):
            raise self._ends_early()
        self.seek(span.offset + length)
        return span

    def next(self) -> tuple[Opcode, Any]:
        """Read one opcode. Its argument is None, bytes, a Span, or a pair of lines."""
        self.opcode_start = self._base + self._index
        if self._index >= self._safe_end:
            self._prepare()
        byte = self._buffer[self._index]
        opcode = OPCODES.get(byte)
        if opcode is None:
            raise Damaged(f"byte 0x{byte:02x} is no pickle opcode")
        self._index += 1

        if opcode.layout == BARE:
            return opcode, None
        if opcode.layout == FIXED:
            return opcode, self.take(opcode.width)
        if opcode.layout == COUNTED:
            length = int.from_bytes(self.take(opcode.width), "little")
            if length > self.longest_inline:
                return opcode, self.step_over(length)
            return opcode, self.take(length)
        return opcode, self._lines(opcode)

    def window(self) -> tuple[bytes, int, int, int]:
        """For reading opcodes in bulk: a buffer, a start and an end in it, and its own offset."""
        self.peek(_SMALLEST_READ)
        self._prepare()
        return self._buffer, self._index, self._safe_end, self._base

    def skip(self, run: re.Pattern[bytes]) -> int:
        """Step over the opcodes that `run` matches here, within the frame. Returns their size."""
        self._prepare()
        start = self._index
        match = run.match(self._buffer, start, self._safe_end)
        if match:
            self._index = match.end()
        return self._index - start

    def skip_repeats(self, unit: re.Pattern[bytes]) -> int:
        """Step over the matches of `unit` that come in a row here, and return how many.

        The last match is left to be read, since the opcode after it may use its values.
        """
        data, start, end, _ = self.window()
        count = 0
        match = unit.match(data, start, end)
        while match:
            following = unit.match(data, match.end(), end)
            if following:
                self._index = match.end()
                count += 1
            match = following
        return count

    def enter_frame(self, length: bytes) -> None:
        self.leave_frame()
        self._frame_end = self.position + int.from_bytes(length, "little")

    def leave_frame(self) -> bool:
        """Call this where a frame has to end. Returns whether one ends elsewhere."""
        end = self._frame_end
        self._frame_end = None
        self._safe_end = 0
        if end is None or end == self.position:
            return False
        # A loader that skips to the frame's end finds something to read only if the file goes on.
        if self.blob.reaches(end + 1):
            self.broken_frame = True
        return True

    def break_off(self) -> None:
        """Call this when an opcode failed. If it crossed a frame's end, some loader may go on."""
        if self._frame_end is not None and self.position > self._frame_end:
            self.broken_frame = True

    def _ends_early(self) -> Damaged:
        self.leave_frame()
        return Damaged("the pickle breaks off before its end")

    def _refill(self, count: int) -> None:
        self._buffer = self._buffer[self._index :]
        self._base += self._index
        self._index = 0
        self._safe_end = 0
        end = self._base + len(self._buffer)
        self._buffer += self.blob.read_at(end, max(count, self._read_size))
        self._read_size = min(self._read_size * 4, _LARGEST_READ)

    def _prepare(self) -> None:
        """Make the next opcode readable, and note how far that holds for those after it."""
        if self._frame_end is not None and self.position >= self._frame_end:
            self.leave_frame()
        if not self.peek(1):
            raise self._ends_early()
        self._safe_end = len(self._buffer)
        if self._frame_end is not None:
            self._safe_end = min(self._safe_end, self._frame_end - self._base)

    def _lines(self, opcode: Opcode) -> Any:
        if opcode.name == "PERSID":
            # Every zip starts with this opcode's letter. Do not search its weights for a line end.
            first_line = self.peek(256).partition(b"\n")[0]
            if not first_line.isascii():
                raise Damaged("a persistent id is not ASCII")
        first = self._line(may_end_the_file=False)
        if opcode.width == 1:
            return first
        # At the end of the file, Python's own unpickler takes the last byte for the line end. INST
        # has then made its call before the loader finds that nothing follows.
        second = self._line(may_end_the_file=opcode.name == "INST")
        return first, second

    def _line(self, *, may_end_the_file: bool) -> bytes | Span:
        line, newline, _ = self.peek(self.longest_inline + 1).partition(b"\n")
        if newline:
            self._index += len(line) + 1
            return line

        start = self.position
        found_newline = self._skip_past_newline()
        ends_the_file = may_end_the_file and self.position > start
        if not found_newline and not ends_the_file:
            raise self._ends_early()
        return Span(self.blob, start, self.position - 1 - start)

    def _skip_past_newline(self) -> bool:
        """Returns False, at the end of the blob, if there is none."""
        while self.peek(1):
            newline = self._buffer.find(b"\n", self._index)
            if newline >= 0:
                self._index = newline + 1
                return True
            self._index = len(self._buffer)
        return False
