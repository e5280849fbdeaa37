"""What some bytes could be, from their first few hundred."""

import re

from picklegate.core.formats.containers.compression import ANY_LZMA
from picklegate.core.formats.containers.compression import MAGIC as COMPRESSION_MAGIC
from picklegate.core.formats.containers.zipdir import MAGIC as ZIP_MAGIC
from picklegate.core.opcodes.table import FIRST_BYTES, OPCODES

HEAD_SIZE = 1024
NPY_MAGIC = b"\x93NUMPY"

_CHECKPOINT_SUFFIXES = (
    *(".pt", ".pth", ".ckpt", ".bin"),
    *(".pkl", ".pickle", ".pck", ".pk", ".dill", ".joblib"),
    *(".npy", ".npz"),
)
_WRAPPING_SUFFIXES = (".gz", ".z", ".bz2", ".xz", ".lzma", ".lz4", ".zst", ".tar")

MAGICS = (NPY_MAGIC, *ZIP_MAGIC)
# Text that opens like GLOBAL, UNICODE or PERSID, and has no opcode after that.
_TEXT_OPENING = re.compile(rb"(c.*\n|[VP]).*\n[^%s]" % re.escape(bytes(OPCODES)))
_UNOPENED = {b"7z\xbc\xaf\x27\x1c": "7z", b"Rar!\x1a\x07": "RAR", b"\x89HDF\r\n\x1a\n": "HDF5"}
_UNOPENED_MAGICS = tuple(_UNOPENED)
_NO_NUMBER = re.compile(rb"[^\0]{0,7}?[!-*,./8-NP-^`-np-~]")


def has_checkpoint_suffix(path: str) -> bool:
    """Whether people hand files of this name to an unpickler: `model.PT`, `data.pkl.gz`."""
    name = path.lower()
    if name.endswith(_WRAPPING_SUFFIXES):
        name = name.rpartition(".")[0]
    return name.endswith(_CHECKPOINT_SUFFIXES)


def may_hold_pickle(head: bytes, path: str = "") -> bool:
    """False for most ordinary files, which then cost nothing more."""
    if not head:
        return False
    if is_named_zip(path):
        return True
    if head[0] in FIRST_BYTES and (not _TEXT_OPENING.match(head) or has_checkpoint_suffix(path)):
        return True
    return bool(
        head.startswith(MAGICS)
        or COMPRESSION_MAGIC.match(head)
        or ANY_LZMA.match(head)
        or unopened_format(head)
        or is_tar(head)
    )


def unopened_format(head: bytes) -> str | None:
    """A container that can hold pickles, and that is not looked into."""
    if head.startswith(_UNOPENED_MAGICS):
        return next(name for magic, name in _UNOPENED.items() if head.startswith(magic))
    return "HDF5" if head.startswith(b"\x89HDF\r\n", 512) else None  # after MATLAB's header


def has_tar_magic(head: bytes) -> bool:
    return head[257:265] in (b"ustar\x0000", b"ustar  \0")


def is_tar(head: bytes) -> bool:
    """The oldest tars have no magic number, so this is tarfile's own test: the checksum."""
    if has_tar_magic(head):
        return True
    field, block = head[148:156], head[:148] + head[156:512]
    if len(head) < 512 or (field[0] < 0x80 and _NO_NUMBER.match(field)):
        return False
    if field[0] in (0x80, 0xFF):
        stated = int.from_bytes(field[1:], "big") - (field[0] == 0xFF) * 256**7
    else:
        try:
            stated = int(field.partition(b"\0")[0].decode("ascii").strip() or "0", 8)
        except ValueError:
            return False
    if stated < 256 and block.isascii():
        return False
    return stated - 256 in (sum(block), sum(memoryview(block).cast("b")))


def is_safetensors(head: bytes, size: int | None) -> bool:
    """Its header's length can spell a pickle's first two bytes."""
    header_size = int.from_bytes(head[:8], "little")
    return head[8:9] == b"{" and header_size <= min(size or 1 << 27, 1 << 27)


def is_named_zip(path: str) -> bool:
    """A zip can have anything in front of it. Looking at the end of every file would double the
    cost of a run, so that is done only where the name suggests it."""
    return path[-4:].lower() == ".zip"
