"""What some bytes could be, going by their first kilobyte and their file's name.

Every file in a commit comes through `may_hold_pickle`, and most get no further. So it must be
quick, and must say yes to anything that some loader would unpickle.
"""

import re

from picklegate.core.formats.containers import compression, zipdir
from picklegate.core.opcodes.table import FIRST_BYTES, OPCODES

HEAD_SIZE = 1024
NPY_MAGIC = b"\x93NUMPY"
IMPORTING_OPCODES = (b"c", b"i")  # GLOBAL and INST, which a module's name follows as a line of text

_CHECKPOINT_SUFFIXES = (
    *(".pt", ".pth", ".ckpt", ".bin"),
    *(".pkl", ".pickle", ".pck", ".pk", ".dill", ".joblib"),
    *(".npy", ".npz"),
)
_WRAPPING_SUFFIXES = (".gz", ".z", ".bz2", ".xz", ".lzma", ".lz4", ".zst", ".tar")

_CONTAINER_MAGICS = (NPY_MAGIC, *zipdir.MAGIC)
_UNOPENED_FORMATS = {
    b"7z\xbc\xaf\x27\x1c": "7z",
    b"Rar!\x1a\x07": "RAR",
    b"\x89HDF\r\n\x1a\n": "HDF5",
}
_UNOPENED_MAGICS = tuple(_UNOPENED_FORMATS)
_MATLAB_HEADER = 512
_LARGEST_SAFETENSORS_HEADER = 1 << 27

# Text that opens like GLOBAL, UNICODE or PERSID and has no opcode after that, such as three lines
# of which the first starts with "class".
_TEXT_OPENING = re.compile(rb"(c.*\n|[VP]).*\n[^%s]" % re.escape(bytes(OPCODES)))
# A byte that is no text, or a line such as `.x`, which is how a STOP with more after it looks.
_NOT_IN_PATH_LISTS = re.compile(rb"[\0-\x08\x0e-\x1f\xf8-\xff]|\n\.\w")

_TAR_BLOCK = 512
_TAR_CHECKSUM = slice(148, 156)
_TAR_MAGIC = slice(257, 265)
# A character that `int(text, 8)` takes nowhere, before any NUL. This rules out most text at once.
_NO_OCTAL_NUMBER = re.compile(rb"[^\0]{0,7}?[!-*,./8-NP-^`-np-~]")


def has_checkpoint_suffix(path: str) -> bool:
    """Whether people hand files of this name to an unpickler: `model.PT`, `data.pkl.gz`."""
    name = path.lower()
    if name.endswith(_WRAPPING_SUFFIXES):
        name = name.rpartition(".")[0]
    return name.endswith(_CHECKPOINT_SUFFIXES)


def is_meant_for_loading(head: bytes, path: str) -> bool:
    """Whether a file's name says that someone will unpickle it, whatever it holds.

    `.pth` is also the suffix of Python's own lists of paths. One that starts with `configs` and
    `src` spells a global, and is an ordinary file all the same.
    """
    is_path_list = path.endswith(".pth") and not _NOT_IN_PATH_LISTS.search(head)
    return has_checkpoint_suffix(path) and not is_path_list


def is_named_zip(path: str) -> bool:
    """Whether to look for a zip at the end of a file that does not start as one.

    Looking at the end of every file would double the cost of a run.
    """
    return path[-4:].lower() == ".zip"


def may_hold_pickle(head: bytes, path: str) -> bool:
    """Whether a file is worth reading. Its path can only turn a no into a yes."""
    if not head:
        return False
    return bool(
        _may_start_pickle(head, path)
        or head.startswith(_CONTAINER_MAGICS)
        or compression.MAGIC.match(head)
        or compression.ANY_LZMA.match(head)
        or unopened_format(head)
        or is_tar(head)
        or is_named_zip(path)
    )


def _may_start_pickle(head: bytes, path: str) -> bool:
    if head[0] in FIRST_BYTES and not _TEXT_OPENING.match(head):
        return True
    # Text that imports a module and then fails counts only where someone will load it.
    return head.startswith(IMPORTING_OPCODES) and is_meant_for_loading(head, path)


def unopened_format(head: bytes) -> str | None:
    """The name of a container that can hold pickles, and that we do not look into."""
    if head.startswith(_UNOPENED_MAGICS):
        return next(name for magic, name in _UNOPENED_FORMATS.items() if head.startswith(magic))
    if head.startswith(b"\x89HDF\r\n", _MATLAB_HEADER):
        return "HDF5"
    return None


def is_safetensors(head: bytes, size: int | None) -> bool:
    """It starts with its JSON header's length, and that can spell a pickle's first two bytes."""
    header_size = int.from_bytes(head[:8], "little")
    if size and header_size > size:
        return False
    return head[8:9] == b"{" and header_size <= _LARGEST_SAFETENSORS_HEADER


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
    if _NO_OCTAL_NUMBER.match(field):
        return None
    try:
        text = field.partition(b"\0")[0].decode("ascii")
        return int(text.strip() or "0", 8)
    except ValueError:
        return None
