"""Tell a pickle without a magic number from text or numbers that read as one by chance.

Protocols 0 and 1 have no mark at their start, and most of their opcodes are letters. To a loader,
a .gitignore of `coverage`, `dist` and `.env` is a whole pickle:

    c overage\\n dist\\n     GLOBAL: import `overage`, and fetch `dist` from it
    .                      STOP

Failing every such file would make the check useless, and passing every one would let a real pickle
through. So we ask what the bytes do. Chance can spell a global, but hardly ever a call of one.
"""

import re
from collections.abc import Collection

from picklegate.core.blobs import Blob
from picklegate.core.budget import MAX_NAME_LENGTH
from picklegate.core.danger import known_danger
from picklegate.core.formats.sniff import IMPORTING_OPCODES
from picklegate.core.names import is_identifier_path, is_listable
from picklegate.core.opcodes.values import Global

_MOST_TRAILING_SPACE = 63
_LINE_END_SAMPLE = 512


def is_call(found: Global) -> bool:
    """Whether a global is called, and its module is computed or could be a real one."""
    if not found.uses:
        return False
    return not found.resolved or is_listable(f"{found.module}.name")


def would_import(found: Global) -> bool:
    """Whether looking a global up could run a module, even if the lookup then fails."""
    return found.resolved and _could_be_package(found.module.partition(".")[0])


def _could_be_package(name: str) -> bool:
    return name.isidentifier() or re.fullmatch(r"[\w-]+", name) is not None


def package_in_last_line(blob: Blob, offset: int) -> str | None:
    """The package that is imported by an opcode which the end of the blob cuts off, if any.

    Python's own unpickler, which joblib uses, takes the end of the file for the end of each line.
    So it imports `this` for `cthis\\n`, and for `cthis!`, where it drops the `!` as a line end.
    """
    if blob.read_at(offset, 1) not in IMPORTING_OPCODES:
        return None
    line, line_end, _ = blob.read_at(offset + 1, MAX_NAME_LENGTH).partition(b"\n")
    if not line_end:
        line = line[:-1]
    package = line.partition(b".")[0].decode("utf-8", "replace")
    if _could_be_package(package):
        return package
    return None


def is_at_end(blob: Blob, offset: int) -> bool:
    """Whether nothing follows an offset but the white space that an editor may have added."""
    rest = blob.read_at(offset, _MOST_TRAILING_SPACE + 1)
    return len(rest) <= _MOST_TRAILING_SPACE and not rest.strip()


def is_pickle_before_other_bytes(blob: Blob, end: int, named: Collection[Global]) -> bool:
    """Whether bytes that load, up to a STOP just before `end`, were meant to."""
    if any(found.uses or known_danger(found.canonical) for found in named):
        return True
    stop_starts_a_dotfile = re.match(rb"\n\.[\w./*]", blob.read_at(end - 2, 3))
    if stop_starts_a_dotfile:
        return False
    return any(found.resolved and is_identifier_path(found.dotted) for found in named)


def has_converted_line_ends(blob: Blob, start: int) -> bool:
    """Whether a text pickle's lines all end in CRLF, as git on Windows can leave them."""
    sample = blob.read_at(start, _LINE_END_SAMPLE)
    if sample.startswith(b"\x80"):
        return False
    return b"\r\n" in sample and sample.count(b"\n") == sample.count(b"\r\n")
