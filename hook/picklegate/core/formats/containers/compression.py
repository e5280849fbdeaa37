"""Compressed streams, decompressed only as far as they are read."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from picklegate.core.blobs import CHUNK, Blob, Sequential
from picklegate.core.budget import PICKLE, Budget
from picklegate.core.errors import Damaged, LimitExceeded

MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ)"
    rb"|(?P<lz4>\x04\x22\x4d\x18)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<zlib>\x78[\x01\x5e\x9c\xda])|(?P<lzma>\x5d\x00|[\0-\xe0]\0...\xff{8}\0)|(?P<zfile>ZF)",
    re.DOTALL,
)
# All else that liblzma takes: lzip, and any properties with a size under 256 GiB.
ANY_LZMA = re.compile(rb"LZIP|[\0-\xe0]....(\xff{8}|....[\0-\x3f]\0\0\0)\0", re.DOTALL)
# Other files start with these magic numbers too, so failing to decompress proves nothing.
WEAK = ("zlib", "lzma", "zfile")

_LZMA_FAMILY = {"xz", "lzma"}
_ZFILE_HEADER = 21
_DICTIONARY_LIMIT = 1 << 28
_SALVAGE = 1 << 16


class _Zlib:
    """zlib's decompressor with the interface that the others share."""

    def __init__(self, window_bits: int) -> None:
        import zlib

        self._inner = zlib.decompressobj(window_bits)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        output = self._inner.decompress(data or self._inner.unconsumed_tail, max_length)
        self.needs_input = len(output) < max_length and not self._inner.unconsumed_tail
        self.eof, self.unused_data = self._inner.eof, self._inner.unused_data
        return output


def codec_of(head: bytes) -> str | None:
    match = MAGIC.match(head)
    return match and match.lastgroup


def _decompressor(codec: str) -> Any:
    if codec in ("gzip", "zlib", "zfile", "deflate"):
        return _Zlib({"gzip": 31, "deflate": -15}.get(codec, 15))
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


def inflate(blob: Blob, codec: str, budget: Budget) -> Sequential:
    def produce() -> Iterator[bytes]:
        sound = 0
        try:
            for chunk in _decompress(blob, codec, budget, _growing_steps):
                sound += len(chunk)
                yield chunk
        except _Corrupt:
            yield from _salvage(blob, codec, budget, sound)
            raise

    return Sequential(produce, budget.spend_bytes)


class _Corrupt(Damaged):
    """The decompressor raised, and dropped what that call had decoded."""


def _growing_steps(done: int) -> int:
    return min(max(3 * done, 1024), CHUNK)


def _salvage(blob: Blob, codec: str, budget: Budget, sound: int) -> Iterator[bytes]:
    """Decode again a byte at a time, because a loader acts on what comes before the damage."""
    done = 0
    for chunk in _decompress(blob, codec, budget, lambda done: min(max(sound - done, 1), CHUNK)):
        done += len(chunk)
        if done > sound + _SALVAGE:
            return
        if done > sound:
            budget.spend_work(PICKLE // 4)
            yield chunk


def _decompress(
    blob: Blob, codec: str, budget: Budget, step: Callable[[int], int]
) -> Iterator[bytes]:
    header = blob.read_at(0, _ZFILE_HEADER + 1) if codec in ("zfile", "zip-lzma") else b""
    position = 9 if codec == "zip-lzma" else _ZFILE_HEADER + header.endswith(b" ") if header else 0
    start = _next_stream(blob, 0, codec) if codec == "lzma" else position
    done = 0
    while start is not None:
        position, decoder = start, _decompressor(codec)
        # A zip keeps the five property bytes of an .lzma header, and leaves out its size.
        data = _bounded(header[4:9] + b"\xff" * 8) if codec == "zip-lzma" else b""
        while not decoder.eof:
            if decoder.needs_input and not data:
                data = blob.read_at(position, min(4096 + position, 1 << 15))
                if not data and codec == "zip-lzma":
                    return
                if not data:
                    raise Damaged(f"the {codec} stream breaks off before its end")
                if position == start and codec in _LZMA_FAMILY and data[0] <= 0xE0:
                    data = data if data.startswith(b"LZIP") else _bounded(data)
                position += len(data)
                budget.note_progress(blob.known_size or 0, min(position, blob.known_size or 0))
            try:
                output, data = decoder.decompress(data, step(done)), b""
            except MemoryError:
                raise
            except Exception as error:  # each codec has its own type; lz4's is RuntimeError
                # A loader has no such limit, and lzma has no type for this error.
                if str(error) == "Memory usage limit exceeded":
                    raise LimitExceeded("its dictionary is past the limit of 256 MiB") from None
                raise _Corrupt(f"the {codec} stream is corrupt") from None
            done += len(output)
            yield output
        if codec in ("deflate", "zip-lzma"):
            return
        start = _next_stream(blob, position - len(decoder.unused_data or b""), codec)
        budget.spend_work(10 * PICKLE * (start is not None))


def _bounded(header: bytes) -> bytes:
    """An .lzma header with a smaller dictionary, which decodes the same as far as that reaches."""
    size = min(int.from_bytes(header[1:5], "little"), _DICTIONARY_LIMIT // 2)
    return header[:1] + size.to_bytes(4, "little") + header[5:] if len(header) > 5 else header


def _next_stream(blob: Blob, position: int, codec: str) -> int | None:
    """Streams can be joined, with zeros between them. Loaders ignore anything else."""
    zeros = 0
    for chunk in blob.chunks(position):
        if chunk != bytes(len(chunk)):
            zeros += len(chunk) - len(chunk.lstrip(b"\0"))
            break
        zeros += len(chunk)
    else:
        return None
    following = codec_of(blob.read_at(position + zeros, 16))
    if codec in _LZMA_FAMILY and following != "xz":
        position += zeros - zeros % 18  # to Python's lzma, 18 zeros are an empty stream
        head = blob.read_at(position, 16)
        return position if codec_of(head) == "lzma" or ANY_LZMA.match(head) else None
    families = ({codec}, _LZMA_FAMILY, {"lz4", "zstd"})  # the last two share skippable frames
    return position + zeros if any({codec, following} <= each for each in families) else None
