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
# Other files start with these magic numbers too, so failing to decompress proves nothing.
WEAK = ("zlib", "lzma", "zfile")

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


def _decompressor(codec: str, header: bytes) -> Any:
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

    decompressor = lzma.LZMADecompressor(memlimit=_DICTIONARY_LIMIT)
    if codec == "zip-lzma":
        # A zip keeps the five property bytes of an .lzma header, and leaves out its size.
        decompressor.decompress(header[4:9] + b"\xff" * 8)
    return decompressor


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
    start = 9 if codec == "zip-lzma" else _ZFILE_HEADER + header.endswith(b" ") if header else 0
    decoder, done = None, 0
    for chunk in blob.chunks(start):
        for index in range(0, len(chunk), 1 << 16):
            data = chunk[index : index + (1 << 16)]
            while data or (decoder and not decoder.eof and not decoder.needs_input):
                if decoder and decoder.eof:
                    # Streams can be joined, with padding between them. Anything else is ignored.
                    if codec in ("deflate", "zip-lzma"):
                        return
                    if not (data := data.lstrip(b"\0")):
                        break
                    if len(data) >= 10 and not _starts_stream(data, codec):
                        return
                    budget.spend_work(10 * PICKLE)
                    decoder = None
                try:
                    decoder = decoder or _decompressor(codec, header)
                    output = decoder.decompress(data, step(done))
                except (ImportError, MemoryError):
                    raise
                except Exception as error:  # each codec has its own type; lz4's is RuntimeError
                    raise _failure(codec, error) from None
                data = (decoder.unused_data or b"") if decoder.eof else b""
                done += len(output)
                yield output
    if codec != "zip-lzma" and not (decoder and decoder.eof):
        raise Damaged(f"the {codec} stream breaks off before its end")


def _starts_stream(data: bytes, codec: str) -> bool:
    match = MAGIC.match(data)
    families = ({codec}, {"xz", "lzma"}, {"lz4", "zstd"})  # the last two share skippable frames
    return match is not None and any({codec, match.lastgroup} <= family for family in families)


def _failure(codec: str, error: Exception) -> Exception:
    if "memory" in str(error).lower():
        return LimitExceeded(f"its {codec} dictionary is past the memory limit")
    return _Corrupt(f"the {codec} stream is corrupt")
