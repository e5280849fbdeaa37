"""Split a blob into opcodes and arguments, in constant memory.

Nothing is allocated from a declared length: a long argument is stepped over and becomes a Span.
"""

import re
from typing import Any

from picklegate.core.blobs import Blob
from picklegate.core.errors import Damaged
from picklegate.core.opcodes.table import BARE, COUNTED, FIXED, OPCODES, Opcode
from picklegate.core.opcodes.values import Span

_SMALLEST_READ = 2048
_LARGEST_READ = 1 << 18


class Cursor:
    def __init__(self, blob: Blob, position: int, longest_inline: int) -> None:
        self.blob = blob
        self.longest_inline = longest_inline
        # Loaders disagree on an opcode that crosses a frame's end: C drops the frame's last bytes.
        self.broken_frame = False
        self._frame_end: int | None = None
        self._buffer = b""
        self._base = position
        self._index = self._safe_end = 0
        self._read_size = _SMALLEST_READ

    @property
    def position(self) -> int:
        return self._base + self._index

    def seek(self, position: int) -> None:
        if 0 <= position - self._base <= len(self._buffer):
            self._index = position - self._base
        else:
            self._buffer, self._base, self._index = b"", position, 0
            self._read_size = _SMALLEST_READ
        self._safe_end = 0

    def peek(self, count: int) -> bytes:
        if self._index + count > len(self._buffer):
            self._buffer = self._buffer[self._index :]
            self._base += self._index
            self._index = self._safe_end = 0
            end = self._base + len(self._buffer)
            self._buffer += self.blob.read_at(end, max(count, self._read_size))
            self._read_size = min(self._read_size * 4, _LARGEST_READ)
        return self._buffer[self._index : self._index + count]

    def take(self, count: int) -> bytes:
        data = self._buffer[self._index : self._index + count]
        if len(data) < count and len(data := self.peek(count)) < count:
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
        if self._index >= self._safe_end:
            self._prepare()
        opcode = OPCODES.get(self._buffer[self._index])
        if opcode is None:
            raise Damaged(f"byte 0x{self._buffer[self._index]:02x} is no pickle opcode")
        self._index += 1
        _, name, layout, width, _ = opcode
        if layout == BARE:
            return opcode, None
        if layout == FIXED:
            return opcode, self.take(width)
        if layout == COUNTED:
            length = int.from_bytes(self.take(width), "little")
            if length > self.longest_inline:
                return opcode, self.step_over(length)
            return opcode, self.take(length)
        # Every zip starts with PERSID. This spares searching its weights for a line end.
        if name == "PERSID" and not self.peek(256).partition(b"\n")[0].isascii():
            raise Damaged("a persistent id is not ASCII")
        return opcode, self._line() if width == 1 else (self._line(), self._line(name == "INST"))

    def window(self) -> tuple[bytes, int, int, int]:
        """A buffer, the stretch of it that is opcodes from here on, and its offset in the blob."""
        self.peek(_SMALLEST_READ)
        self._prepare()
        return self._buffer, self._index, self._safe_end, self._base

    def skip(self, run: re.Pattern[bytes]) -> int:
        """Step over the opcodes that `run` matches here, within the frame. Returns their size."""
        self._prepare()
        start = self._index
        if match := run.match(self._buffer, start, self._safe_end):
            self._index = match.end()
        return self._index - start

    def skip_repeats(self, unit: re.Pattern[bytes]) -> int:
        """Step over all but the last of the matches in a row here, and return how many."""
        data, start, end, _ = self.window()
        count, match = 0, unit.match(data, start, end)
        while match and (following := unit.match(data, match.end(), end)):
            count, self._index, match = count + 1, match.end(), following
        return count

    def enter_frame(self, length: bytes) -> None:
        self.leave_frame()
        self._frame_end = self.position + int.from_bytes(length, "little")

    def leave_frame(self) -> bool:
        """The pickle ends or raw bytes follow. Returns whether a frame says otherwise."""
        end, self._frame_end, self._safe_end = self._frame_end, None, 0
        if end is None or end == self.position:
            return False
        self.broken_frame |= end < self.position or self.blob.reaches(end + 1)
        return True

    def break_off(self) -> None:
        """The last opcode failed, which proves nothing if it crossed the end of a frame."""
        self.broken_frame |= self._frame_end is not None and self.position > self._frame_end

    def _ends_early(self) -> Damaged:
        self.leave_frame()
        return Damaged("the pickle breaks off before its end")

    def _prepare(self) -> None:
        """Make the next opcode readable, and note how far that holds for those after it."""
        if self._frame_end is not None and self.position >= self._frame_end:
            self.leave_frame()
        if not self.peek(1):
            raise self._ends_early()
        self._safe_end = len(self._buffer)
        if self._frame_end is not None:
            self._safe_end = min(self._safe_end, self._frame_end - self._base)

    def _line(self, may_end_the_file: bool = False) -> bytes | Span:
        line, newline, _ = self.peek(self.longest_inline + 1).partition(b"\n")
        if newline:
            self._index += len(line) + 1
            return line
        start = self.position
        while (end := self._buffer.find(b"\n", self._index)) < 0:
            self._index = len(self._buffer)
            if self.peek(1):
                continue
            if not may_end_the_file or self.position == start:
                raise self._ends_early()
            end = self._index - 1  # Python's unpickler takes the last byte for the line end
            break
        self._index = end + 1
        return Span(self.blob, start, self.position - 1 - start)
