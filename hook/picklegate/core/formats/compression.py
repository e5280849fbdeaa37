"""Compressed streams, decompressed only as far as they are read.

Contract: `inflate` gives every byte that a loader could get out of a blob, and then says in
`damage` whether the stream ended badly. Each byte is paid for from the budget.

Invariants:
- Streams that are joined are one. `gzip.open` reads `compress(a) + compress(b)` as `a + b`, so a
  name can be split between two streams.
- What comes before damage counts, since a loader acts on it before it meets the damage. A
  decompressor that raises drops all that it decoded in that call, so that is decoded again.
- No call of a decompressor returns more than a megabyte, however small its input.

For example, take `gzip.compress(b"cos\\nsys") + gzip.compress(b"tem\\n.")` with a wrong checksum
at its very end. `_decompress` yields the first stream, finds the second, and raises in it.
A second pass yields that one's bytes singly. The reader sees `os.system`, and the damage.
"""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from picklegate.core.blobs import CHUNK, Blob, Sequential
from picklegate.core.budget import PICKLE, Budget
from picklegate.core.errors import Damaged, LimitExceeded
from picklegate.core.formats import sniff
from picklegate.core.formats.scan import Part, Parts, Scan

# Other files start with these codecs' magic numbers too, so failing to decompress proves nothing.
_WEAK_MAGIC = ("zlib", "lzma", "zfile")
# To Python's lzma module, this many zeros are a whole stream with nothing in it.
_EMPTY_LZMA_STREAM = 18
# Bytes that decompress this far were compressed on purpose.
PROOF_OF_COMPRESSION = 512
# Decompressing all of every data set and log would cost minutes, and find no pickle.
_SEARCHED_FOR_DAMAGE = 1 << 18

_ZLIB_WINDOW_BITS = {"gzip": 31, "zlib": 15, "zfile": 15, "deflate": -15}
_LZMA_FAMILY = ("xz", "lzma")  # one decompressor takes either
_FRAME_FAMILY = ("lz4", "zstd")  # they share the frames that are skipped

_ZFILE_HEADER = 21
_DICTIONARY_LIMIT = 1 << 28
_MOST_SINGLE_BYTES = 1 << 16


class _Corrupt(Damaged):
    """The decompressor raised, and dropped what that call had decoded."""


def read_compressed(scan: Scan, part: Part) -> Parts:
    """Yield what a stream decompresses to. Its damage counts unless the magic number was chance."""
    head = part.blob.read_at(0, _EMPTY_LZMA_STREAM)
    codec = sniff.codec_of(head)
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
            is_compressed = inflated.reaches(PROOF_OF_COMPRESSION)
        if is_compressed:
            scan.format = scan.format or codec
        yield Part(inflated, part.place.inside(codec), "raw" if is_guess else "anything")

        if scan.pickles_found > pickles_before:
            inflated.size()  # the checksum is at the end
        elif not is_compressed:
            return
        if inflated.damage:
            raise Damaged(inflated.damage)
        # Damage beyond all that had to be read fails nothing, but such a stream is not clean.
        if not inflated.reaches(_SEARCHED_FOR_DAMAGE) and inflated.damage:
            scan.not_read(inflated.damage, part.place)


def inflate(blob: Blob, codec: str, budget: Budget) -> Sequential:
    return Sequential(partial(_all_before_damage, blob, codec, budget), budget.spend_bytes)


def _all_before_damage(blob: Blob, codec: str, budget: Budget) -> Iterator[bytes]:
    sound = 0
    try:
        for chunk in _decompress(blob, codec, budget):
            sound += len(chunk)
            yield chunk
    except _Corrupt:
        done = 0
        for chunk in _decompress(blob, codec, budget, singly_after=sound):
            done += len(chunk)
            if done > sound + _MOST_SINGLE_BYTES:
                break
            if done > sound:
                budget.spend_work(PICKLE // 4)
                yield chunk
        raise


def _decompress(
    blob: Blob, codec: str, budget: Budget, singly_after: int | None = None
) -> Iterator[bytes]:
    """Yield the content of each stream in a blob, in turn."""
    done = 0
    start = _next_stream(blob, 0, codec) if codec == "lzma" else 0  # empty ones may come first
    while start is not None:
        decompressor = _decompressor(codec)
        data, position = _header(blob, start, codec)
        while not decompressor.eof:
            if decompressor.needs_input and not data:
                data = blob.read_at(position, min(4096 + position, 1 << 15))
                if not data and codec == "zip-lzma":
                    return  # it alone needs no mark at its end
                if not data:
                    raise Damaged(f"the {codec} stream breaks off before its end")
                position += len(data)
                budget.note_progress(blob.known_size or 0, position)
            count = max(3 * done, 1024)  # the first kilobyte of most streams rules out a pickle
            if singly_after is not None:
                count = max(singly_after - done, 1)
            try:
                chunk = decompressor.decompress(data, min(count, CHUNK))
            except MemoryError:
                raise
            except Exception as error:  # each codec has its own type; lz4's is RuntimeError
                # A loader has no such limit and would read on, so this is never taken for chance.
                if str(error) == "Memory usage limit exceeded":
                    raise LimitExceeded("its dictionary is past the limit of 256 MiB") from None
                raise _Corrupt(f"the {codec} stream is corrupt") from None
            data = b""
            done += len(chunk)
            yield chunk

        start = _next_stream(blob, position - len(decompressor.unused_data or b""), codec)
        if start is not None:
            budget.spend_work(10 * PICKLE)


def _header(blob: Blob, start: int, codec: str) -> tuple[bytes, int]:
    """What a decompressor is given in place of a stream's own header, and where that one ends."""
    if codec == "zfile":
        end = start + _ZFILE_HEADER
        if blob.read_at(end, 1) == b" ":  # Python 2 wrote the length a byte wider
            end += 1
        return b"", end
    if codec == "zip-lzma":
        # After four bytes of its own, a zip keeps an .lzma header without its size.
        return _with_small_dictionary(blob.read_exactly(4, 5)) + sniff.UNKNOWN_LZMA_SIZE, 9
    if codec in _LZMA_FAMILY:
        head = blob.read_exactly(start, 5)
        if not head.startswith((*sniff.CODECS["xz"], sniff.LZIP_MAGIC)):
            return _with_small_dictionary(head), start + 5
    return b"", start


def _with_small_dictionary(header: bytes) -> bytes:
    """Cap the dictionary in an .lzma header: a byte of properties, then its size in four.

    A file that only looks like lzma can ask for gigabytes. A smaller dictionary decodes the same
    bytes for as far as it reaches.
    """
    size = min(int.from_bytes(header[1:], "little"), _DICTIONARY_LIMIT // 2)
    return header[:1] + size.to_bytes(4, "little")


def _next_stream(blob: Blob, position: int, codec: str) -> int | None:
    """Where a stream starts that a loader would go on to. Zeros may lie between, nothing else."""
    start = blob.skip_zeros(position)
    if start is None:
        return None
    following = sniff.codec_of(blob.read_at(start, sniff.LONGEST_MAGIC))
    if codec in _LZMA_FAMILY and following == "xz":
        return start
    if codec in _LZMA_FAMILY:
        # An .lzma header can itself begin with zeros. Of 20 zeros, say, the first 18 are an empty
        # stream, and the last 2 belong to the next header, so step back over those.
        start -= (start - position) % _EMPTY_LZMA_STREAM
        head = blob.read_at(start, sniff.LONGEST_MAGIC)
        goes_on = sniff.codec_of(head) == "lzma" or sniff.may_be_lzma(head)
    elif codec in _FRAME_FAMILY:
        goes_on = following in _FRAME_FAMILY
    else:
        goes_on = following == codec
    return start if goes_on else None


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
