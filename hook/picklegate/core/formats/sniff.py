"""What some bytes could be, from their first few hundred."""

import re

from picklegate.core.formats.compression import MAGIC as COMPRESSION_MAGIC
from picklegate.core.formats.zipdir import MAGIC as ZIP_MAGIC
from picklegate.core.opcodes.table import FIRST_BYTES, OPCODES

HEAD_SIZE = 1024
NPY_MAGIC = b"\x93NUMPY"

MAGICS = (NPY_MAGIC, *ZIP_MAGIC)
# Text that opens like GLOBAL, UNICODE or PERSID, and has no opcode after that.
_TEXT_OPENING = re.compile(rb"(c.*\n|[VP]).*\n[^%s]" % re.escape(bytes(OPCODES)))
# The oldest tars have no magic number, only a checksum, in octal or in base 256.
_TAR_CHECKSUM = re.compile(rb"[\s+]*[0-7][0-7oO_]*\s*(\0|\Z)|\x80\0\0\0\0")


def may_hold_pickle(head: bytes) -> bool:
    """False for most ordinary files, which then cost nothing more."""
    if not head or (head[0] in FIRST_BYTES and not _TEXT_OPENING.match(head)):
        return bool(head)
    return bool(head.startswith(MAGICS) or COMPRESSION_MAGIC.match(head) or may_be_tar(head))


def has_tar_magic(head: bytes) -> bool:
    return head[257:265] in (b"ustar\x0000", b"ustar  \0")


def may_be_tar(head: bytes) -> bool:
    return has_tar_magic(head) or (len(head) >= 512 and bool(_TAR_CHECKSUM.match(head, 148, 156)))


def is_safetensors(head: bytes, size: int | None) -> bool:
    """Its header's length can spell a pickle's first two bytes."""
    header_size = int.from_bytes(head[:8], "little")
    return head[8:9] == b"{" and header_size <= min(size or 1 << 27, 1 << 27)


def is_named_zip(path: str) -> bool:
    """A zip can have anything in front of it. Looking at the end of every file would double the
    cost of a run, so that is done only where the name suggests it."""
    return path[-4:].lower() == ".zip"
