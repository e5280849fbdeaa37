"""Compressed streams, decompressed only as far as they are read.

Contract: `inflate` gives every byte that a loader could get out of a blob, and then says in
`damage` whether the stream ended badly. Each byte is paid for from the budget.

Invariants:
- Streams that are joined are one. `gzip.open` reads `compress(a) + compress(b)` as `a + b`, so a
  name can be split between two streams.
- What comes before damage counts, since a loader acts on it before it meets the damage. A
  decompressor that raises drops all that it decoded in that call, so `_salvage` fetches it again.
- No call of a decompressor returns more than a megabyte, however small its input.

For example, take `gzip.compress(b"cos\\nsys") + gzip.compress(b"tem\\n.")` with a wrong checksum
at its very end. `_decompress` yields the first stream, finds the second, and raises in it.
`_salvage` then yields the second one's bytes singly. The reader sees `os.system`, and the damage.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from picklegate.core.blobs import CHUNK, Blob, Sequential
from picklegate.core.budget import PICKLE, Budget
from picklegate.core.errors import Damaged, LimitExceeded
from picklegate.core.formats.scan import Part, Parts, Scan
from picklegate.core.formats.sniff import (
    HIGHEST_LZMA_PROPERTIES,
    LONGEST_MAGIC,
    UNKNOWN_LZMA_SIZE,
    codec_of,
    may_be_lzma,
)

# Other files start with these codecs' magic numbers too, so failing to decompress proves nothing.
_WEAK_MAGIC = ("zlib", "lzma", "zfile")
# To Python's lzma module, this many zeros are a whole stream with nothing in it.
_EMPTY_LZMA_STREAM = 18
# Bytes that decompress this far were compressed on purpose.
_PROOF_OF_COMPRESSION = 512
# Decompressing all of every data set and log would cost minutes, and find no pickle.
_SEARCHED_FOR_DAMAGE = 1 << 18

_ZLIB_WINDOW_BITS = {"gzip": 31, "zlib": 15, "zfile": 15, "deflate": -15}
_NEVER_JOINED = ("deflate", "zip-lzma")
_LZMA_FAMILY = ("xz", "lzma")  # one decompressor takes either
_FRAME_FAMILY = ("lz4", "zstd")  # they share the frames that are skipped

_ZFILE_HEADER = 21
_ZIP_LZMA_HEADER = 9
_ZIP_LZMA_PROPERTIES = slice(4, 9)
_DICTIONARY_LIMIT = 1 << 28
_SALVAGE_LIMIT = 1 << 16


class _Corrupt(Damaged):
    """The decompressor raised, and dropped what that call had decoded."""


def read_compressed(scan: Scan, part: Part) -> Parts:
    """Yield what a stream decompresses to. Its damage counts unless the magic number was chance."""
    head = part.blob.read_at(0, _EMPTY_LZMA_STREAM)
    codec = codec_of(head)
    # Many files of numbers start as lzma could, so only a pickle inside makes such a one lzma.
    is_guess = codec is None
    codec = codec or "lzma"
    # Zeros are empty lzma streams, and in decompressed bytes there may be no end to them.
    may_be_endless = not any(head) and not part.blob.known_size
    if is_guess and (part.expect == "raw" or may_be_endless):
        return

    pickles_before = scan.pickles_found
    with inflate(part.blob, codec, scan.budget) as inflated:
        is_compressed = part.expect != "raw" and codec not in _WEAK_MAGIC
        if not is_compressed and not is_guess:
            is_compressed = inflated.reaches(_PROOF_OF_COMPRESSION)
        if is_compressed:
            scan.name_unless_named(codec)
        yield Part(inflated, part.place.inside(codec), "raw" if is_guess else "anything")
        if scan.pickles_found > pickles_before:
            is_compressed = True
            inflated.size()  # the checksum is at the end
        if is_compressed and inflated.damage:
            raise Damaged(inflated.damage)


def damage_in(blob: Blob, codec: str, budget: Budget, *, to_the_end: bool) -> str | None:
    """What is wrong with a stream in which nothing was found: anywhere, or near its start."""
    with inflate(blob, codec, budget) as inflated:
        if to_the_end:
            inflated.size()
        else:
            inflated.reaches(_SEARCHED_FOR_DAMAGE)
        return inflated.damage


def inflate(blob: Blob, codec: str, budget: Budget) -> Sequential:
    """A compressed blob's content."""

    def produce() -> Iterator[bytes]:
        sound = 0
        try:
            for chunk in _decompress(blob, codec, budget, _growing_chunk_size):
                sound += len(chunk)
                yield chunk
        except _Corrupt:
            yield from _salvage(blob, codec, budget, sound)
            raise

    return Sequential(produce, budget.spend_bytes)


def _growing_chunk_size(done: int) -> int:
    """Start small, since the first kilobyte of most streams rules out a pickle."""
    return min(max(3 * done, 1024), CHUNK)


def _salvage(blob: Blob, codec: str, budget: Budget, sound: int) -> Iterator[bytes]:
    """Decompress again, and yield what lies between the first `sound` bytes and the damage."""

    def singly_after_the_sound_part(done: int) -> int:
        return min(max(sound - done, 1), CHUNK)

    done = 0
    for chunk in _decompress(blob, codec, budget, singly_after_the_sound_part):
        done += len(chunk)
        if done > sound + _SALVAGE_LIMIT:
            return
        if done > sound:
            budget.spend_work(PICKLE // 4)
            yield chunk


def _decompress(
    blob: Blob, codec: str, budget: Budget, chunk_size: Callable[[int], int]
) -> Iterator[bytes]:
    """Yield the content of each stream in a blob, in turn.

    `chunk_size` is told how many bytes have been yielded, and says how many may come next.
    """
    done = 0
    start = _first_stream(blob, codec)
    while start is not None:
        stream = _Stream(blob, start, codec, budget)
        while not stream.has_ended():
            chunk = stream.read(chunk_size(done))
            done += len(chunk)
            yield chunk
        if codec in _NEVER_JOINED:
            return
        start = _next_stream(blob, stream.end(), codec)
        if start is not None:
            budget.spend_work(10 * PICKLE)


def _first_stream(blob: Blob, codec: str) -> int | None:
    """Where the compressed bytes begin, after any header that their container adds."""
    if codec == "zip-lzma":
        return _ZIP_LZMA_HEADER
    if codec == "zfile":
        has_wider_length = blob.read_at(_ZFILE_HEADER, 1) == b" "  # as Python 2 wrote it
        if has_wider_length:
            return _ZFILE_HEADER + 1
        return _ZFILE_HEADER
    if codec == "lzma":
        return _next_stream(blob, 0, codec)  # empty streams may come first
    return 0


def _next_stream(blob: Blob, position: int, codec: str) -> int | None:
    """Where a stream starts that a loader would go on to. Zeros may lie between, nothing else."""
    start = blob.skip_zeros(position)
    if start is None:
        return None
    following = codec_of(blob.read_at(start, LONGEST_MAGIC))
    if codec not in _LZMA_FAMILY:
        share_frames = codec in _FRAME_FAMILY and following in _FRAME_FAMILY
        if following == codec or share_frames:
            return start
        return None
    if following == "xz":
        return start
    # An .lzma header can itself begin with zeros. Of 20 zeros, say, the first 18 are an empty
    # stream, and the last 2 belong to the next header, so step back over those.
    start -= (start - position) % _EMPTY_LZMA_STREAM
    head = blob.read_at(start, LONGEST_MAGIC)
    if codec_of(head) == "lzma" or may_be_lzma(head):
        return start
    return None


class _Stream:
    """One compressed stream, fed to its decompressor as that asks for more."""

    def __init__(self, blob: Blob, start: int, codec: str, budget: Budget) -> None:
        self._blob = blob
        self._start = start
        self._codec = codec
        self._budget = budget
        self._position = start
        self._decompressor = _decompressor(codec)
        self._is_out_of_input = False
        self._header = b""  # to be fed before the blob's own bytes
        if codec == "zip-lzma":
            # A zip keeps the properties of an .lzma header, and leaves out its size.
            properties = blob.read_at(0, _ZIP_LZMA_HEADER)[_ZIP_LZMA_PROPERTIES]
            self._header = _with_small_dictionary(properties + UNKNOWN_LZMA_SIZE)

    def has_ended(self) -> bool:
        return self._decompressor.eof or self._is_out_of_input

    def end(self) -> int:
        """The offset in the blob of the first byte after the stream."""
        return self._position - len(self._decompressor.unused_data or b"")

    def read(self, count: int) -> bytes:
        """Up to `count` more bytes. There may be none although the stream goes on."""
        if not self._decompressor.needs_input:
            return self._decode(b"", count)
        data = self._next_input()
        if data:
            return self._decode(data, count)
        if self._codec != "zip-lzma":  # which alone needs no mark at its end
            raise Damaged(f"the {self._codec} stream breaks off before its end")
        self._is_out_of_input = True
        return b""

    def _next_input(self) -> bytes:
        if self._header:
            header = self._header
            self._header = b""
            return header
        data = self._blob.read_at(self._position, min(4096 + self._position, 1 << 15))
        if self._position == self._start and self._codec in _LZMA_FAMILY and _is_lzma_header(data):
            data = _with_small_dictionary(data)
        self._position += len(data)
        size = self._blob.known_size or 0
        self._budget.note_progress(size, min(self._position, size))
        return data

    def _decode(self, data: bytes, count: int) -> bytes:
        try:
            output: bytes = self._decompressor.decompress(data, count)
        except MemoryError:
            raise
        except Exception as error:  # each codec has its own type; lz4's is RuntimeError
            # A loader has no such limit and would read on, so this is never taken for chance.
            if str(error) == "Memory usage limit exceeded":
                raise LimitExceeded("its dictionary is past the limit of 256 MiB") from None
            raise _Corrupt(f"the {self._codec} stream is corrupt") from None
        return output


def _is_lzma_header(data: bytes) -> bool:
    """Whether liblzma takes these bytes for the .lzma format, and not for xz or lzip."""
    return bool(data) and data[0] <= HIGHEST_LZMA_PROPERTIES and not data.startswith(b"LZIP")


def _with_small_dictionary(data: bytes) -> bytes:
    """Cap the dictionary in an .lzma header: a byte of properties, then its size in four.

    A file that only looks like lzma can ask for gigabytes. A smaller dictionary decodes the same
    bytes for as far as it reaches.
    """
    if len(data) <= 5:
        return data
    size = min(int.from_bytes(data[1:5], "little"), _DICTIONARY_LIMIT // 2)
    return data[:1] + size.to_bytes(4, "little") + data[5:]


def _decompressor(codec: str) -> Any:
    """An object like `bz2.BZ2Decompressor`. Its library is imported only when a file needs it."""
    if codec in _ZLIB_WINDOW_BITS:
        return _ZlibDecompressor(_ZLIB_WINDOW_BITS[codec])
    if codec == "bz2":
        import bz2

        return bz2.BZ2Decompressor()
    if codec == "lz4":
        import lz4.frame

        return lz4.frame.LZ4FrameDecompressor()
    if codec == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        return zstd.ZstdDecompressor()
    import lzma

    return lzma.LZMADecompressor(memlimit=_DICTIONARY_LIMIT)


class _ZlibDecompressor:
    """zlib's decompressor, with the interface that the others share."""

    def __init__(self, window_bits: int) -> None:
        import zlib

        self._inner = zlib.decompressobj(window_bits)
        self.needs_input = True
        self.eof = False
        self.unused_data = b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        output = self._inner.decompress(data or self._inner.unconsumed_tail, max_length)
        self.needs_input = len(output) < max_length and not self._inner.unconsumed_tail
        self.eof = self._inner.eof
        self.unused_data = self._inner.unused_data
        return output
