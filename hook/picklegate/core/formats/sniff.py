"""What some bytes could be, going by their first kilobyte and their file's name.

Every file in a commit comes through here, and most get no further. So these tests must be quick,
and must say yes to anything that some loader would unpickle.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from picklegate.core.opcodes.table import FIRST_BYTES, OPCODES

if TYPE_CHECKING:
    from picklegate.core.formats.scan import Part, Parts, Scan

    Reader = Callable[[Scan, Part], Parts]

HEAD_SIZE = 1024
NPY_MAGIC = b"\x93NUMPY"
ZIP_MEMBER_MAGIC = b"PK\x03\x04"
ZIP_END_MAGIC = b"PK\x05\x06"
ZIP_MAGIC = (ZIP_MEMBER_MAGIC, ZIP_END_MAGIC)  # a zip starts with a member, unless it is empty


def readers(head: bytes, path: str, *, must_load: bool = False) -> Iterator[Reader]:
    """The reader of each format that some bytes could be in. It is imported only when needed."""
    if head.startswith(ZIP_MAGIC):
        from picklegate.core.formats.zips import read_zip

        yield read_zip
    if is_tar(head):
        from picklegate.core.formats.tars import read_tar

        yield read_tar
    if codec_of(head) or may_be_lzma(head):
        from picklegate.core.formats.compression import read_compressed

        yield read_compressed
    if must_load or _may_start_stream(head, path):
        from picklegate.core.formats.streams import read_stream

        yield read_stream


def may_hold_pickle(head: bytes, path: str) -> bool:
    """Whether reading a file could find anything to say. Its path can only turn a no into a yes."""
    return bool(
        suffix_of(path) in SUFFIXES_THAT_MAY_END_IN_ZIP  # every checkpoint's is among them
        or unopened_format(head)
        or any(readers(head, path))
    )


def starts_container(head: bytes) -> bool:
    return head.startswith(ZIP_MAGIC) or codec_of(head) is not None or is_tar(head)


# Names

_SUFFIXES_OF_CHECKPOINTS_ONLY = {
    *("pt", "pth", "ckpt", "pdparams", "pdopt", "npy", "npz"),
    *("pkl", "pickle", "pickled", "cpickle", "gpickle", "pck", "pk"),
    *("dill", "cloudpickle", "joblib", "jbl"),
}
# Firmware, SPSS tables, Pascal and printer jobs have the other four too.
_CHECKPOINT_SUFFIXES = {*_SUFFIXES_OF_CHECKPOINTS_ONLY, "bin", "sav", "p", "pcl"}
# Looking for a zip at the end of every file would double the cost of a run.
SUFFIXES_THAT_MAY_END_IN_ZIP = {*_CHECKPOINT_SUFFIXES, "zip"}
_COMPRESSION_SUFFIXES = {"gz", "gzip", "z", "zlib", "bz2", "xz", "lzma", "lz4", "zst", "zstd"}
_TORCH_BIN_NAMES = ("pytorch_model", "adapter_model", "training_args")


def suffix_of(path: str) -> str:
    """The suffix that says what a file holds: `pkl` for `data.PKL` and for `data.pkl.gz`."""
    stem, dot, suffix = path.lower().rpartition(".")
    if suffix == "tar":  # `best.pth.tar` is a checkpoint, but `run.ckpt.tar.gz` is an archive
        stem, dot, suffix = stem.rpartition(".")
    while suffix in _COMPRESSION_SUFFIXES:
        stem, dot, suffix = stem.rpartition(".")
    return suffix if dot else ""


def has_wrapping_suffix(path: str) -> bool:
    return path.lower().rpartition(".")[2] in {"tar", *_COMPRESSION_SUFFIXES}


def has_checkpoint_suffix(path: str) -> bool:
    """Whether people hand files of this name to an unpickler."""
    return suffix_of(path) in _CHECKPOINT_SUFFIXES


def is_name_of_checkpoints_only(path: str) -> bool:
    """Whether a file of this name that is no checkpoint is most likely a mistake."""
    suffix = suffix_of(path)
    if suffix == "bin":
        name = path.lower().rpartition("/")[2]
        return any(torch_name in name for torch_name in _TORCH_BIN_NAMES)
    return suffix in _SUFFIXES_OF_CHECKPOINTS_ONLY


# Pickles and arrays

IMPORTING_OPCODES = (b"c", b"i")  # GLOBAL and INST, which a module's name follows as a line of text
# How many lines of text GLOBAL, UNICODE and PERSID take.
_LINES_OF_OPCODE = {ord("c"): 2, ord("V"): 1, ord("P"): 1}


def _may_start_stream(head: bytes, path: str) -> bool:
    """Whether a pickle or an npy array could start here."""
    if not head:
        return False
    if head[0] in FIRST_BYTES and not _opens_as_text(head):
        return True
    if head.startswith(IMPORTING_OPCODES):
        # Text that imports a module and then fails counts only where someone will load it.
        return has_checkpoint_suffix(path)
    return head.startswith(NPY_MAGIC)


def _opens_as_text(head: bytes) -> bool:
    """Whether no opcode follows the first one's lines, as in a source file that starts `class`."""
    count = _LINES_OF_OPCODE.get(head[0])
    if count is None:
        return False
    *lines, rest = head.split(b"\n", count)
    return len(lines) == count and bool(rest) and rest[0] not in OPCODES


# Compressed streams

LONGEST_MAGIC = 16
LZIP_MAGIC = b"LZIP"
UNKNOWN_LZMA_SIZE = b"\xff" * 8
_LZMA_SIZE = slice(5, 13)
_AFTER_LZMA_SIZE = slice(13, 14)
_LARGEST_LZMA_SIZE = 1 << 38
_HIGHEST_LZMA_PROPERTIES = 0xE0

# zlib is known by a rule instead. Zips have two more codecs, "deflate" and "zip-lzma".
CODECS = {
    "gzip": (b"\x1f\x8b\x08",),
    "bz2": tuple(
        b"BZh%d%s" % (level, then)
        for level in range(1, 10)
        for then in (b"1AY&SY", b"\x17rE8P\x90")  # a first block, or the end at once
    ),
    "xz": (b"\xfd7zXZ",),
    "lz4": (b"\x04\x22\x4d\x18",),
    # A frame, or one that is to be skipped.
    "zstd": (b"\x28\xb5\x2f\xfd", *(b"%c\x2a\x4d\x18" % first for first in range(0x50, 0x60))),
    "lzma": (b"\x5d\x00",),  # the usual properties
    "zfile": (b"ZF",),  # old joblib
}
_MAGIC_STARTS = {magic[:2] for magics in CODECS.values() for magic in magics}


def codec_of(head: bytes) -> str | None:
    if head[:2] in _MAGIC_STARTS:
        for codec, magics in CODECS.items():
            if head.startswith(magics):
                return codec
    # Deflate with any window and level, and no preset dictionary, made up to a multiple of 31.
    zlib_header = int.from_bytes(head[:2], "big")
    if zlib_header & 0x8F20 == 0x0800 and zlib_header % 31 == 0:
        return "zlib"
    # Whatever its properties, this is how Python writes an .lzma header.
    if head[_LZMA_SIZE] == UNKNOWN_LZMA_SIZE and head[1] == 0 and may_be_lzma(head):
        return "lzma"
    return None


def may_be_lzma(head: bytes) -> bool:
    """Whether liblzma would take these bytes: for lzip, or for properties, a size and a zero."""
    if head.startswith(LZIP_MAGIC):
        return True
    if head[_AFTER_LZMA_SIZE] != b"\0" or head[0] > _HIGHEST_LZMA_PROPERTIES:
        return False
    size = head[_LZMA_SIZE]
    is_size = size == UNKNOWN_LZMA_SIZE or int.from_bytes(size, "little") < _LARGEST_LZMA_SIZE
    return is_size and not head.startswith(ZIP_MAGIC)


# Tar

_TAR_BLOCK = 512
_TAR_CHECKSUM = slice(148, 156)
_TAR_MAGIC = slice(257, 265)
_OCTAL_CHARACTERS = b"01234567+-_oO \t\n\v\f\r\x1c\x1d\x1e\x1f"  # all that `int(text, 8)` takes


def has_tar_magic(head: bytes) -> bool:
    return head[_TAR_MAGIC] in (b"ustar\x0000", b"ustar  \0")


def is_tar(head: bytes) -> bool:
    """The oldest tars have no magic number, so this falls back on tarfile's test: the checksum."""
    if has_tar_magic(head):
        return True
    if len(head) < _TAR_BLOCK:
        return False
    stated = _tar_number(head[_TAR_CHECKSUM])
    if stated is None:
        return False
    # The checksum is the sum of the block's bytes, with eight spaces in its own place.
    stated_for_the_rest = stated - 8 * ord(" ")
    rest = head[: _TAR_CHECKSUM.start] + head[_TAR_CHECKSUM.stop : _TAR_BLOCK]
    if stated_for_the_rest < 0 and rest.isascii():
        return False  # no sum of these is negative, which spares working it out
    as_signed_bytes = memoryview(rest).cast("b")
    return stated_for_the_rest in (sum(rest), sum(as_signed_bytes))


def _tar_number(field: bytes) -> int | None:
    """A number in any spelling that `tarfile` takes: octal text, or binary after a marking byte."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    if field[0] == 0xFF:
        return int.from_bytes(field, "big", signed=True)
    text = field.partition(b"\0")[0]
    if text.strip(_OCTAL_CHARACTERS):
        return None  # which rules out most files without the cost of an exception
    try:
        return int(text.decode("ascii").strip() or "0", 8)
    except ValueError:
        return None


# Other formats

_UNOPENED_FORMATS = {b"7z\xbc\xaf\x27\x1c": "7z", b"Rar!\x1a\x07": "RAR", b"\x89HDF\r\n": "HDF5"}
_AFTER_MATLAB_HEADER = slice(512, 518)
_LARGEST_SAFETENSORS_HEADER = 1 << 27
# A line of site-packages' .pth files: nothing, a comment, an import, or a folder.
_PTH_LINE = rb"|#.*|import[ \t].*|[\w.-]+|[^\0-\x1f<{\"]*[/\\][^\0-\x1f<{\"]*"


def unopened_format(head: bytes) -> str | None:
    """The name of a container that can hold pickles, and that we do not look into."""
    if head[_AFTER_MATLAB_HEADER] == b"\x89HDF\r\n":
        return "HDF5"
    return _UNOPENED_FORMATS.get(head[:6])


def is_safetensors(head: bytes, size: int | None) -> bool:
    """It starts with its JSON header's length, and that can spell a pickle's first two bytes."""
    header_size = int.from_bytes(head[:8], "little")
    if size and header_size > size:
        return False
    return head[8:9] == b"{" and header_size <= _LARGEST_SAFETENSORS_HEADER


def is_pythons_pth(head: bytes, path: str) -> bool:
    if not head or not path.lower().endswith(".pth"):
        return False
    return all(re.fullmatch(_PTH_LINE, line.strip()) for line in head.splitlines())
