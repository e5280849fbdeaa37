r"""One quick pass over a file's opcodes, as torch's restricted loader would meet them.

Contract: a survey finds each global that the loader would look up, each storage that it would fetch
from a zip, and the first opcode that it lacks, where the survey stops. It keeps no stack, so it
does not know how or where a global is used.

A regular expression steps over the opcodes that need no attention, which keeps the rule cheap on a
checkpoint of 30,000 tensors. Python sees only globals, storages and long strings. A storage's id is
matched whole, in the form that `torch.save` writes. Without its PUTs, one looks like this:

    (   h\x02       h\x03          X\x01\0\0\0 7   h\x05   K\x40         t Q
        "storage"   FloatStorage   the key "7"     "cpu"   64 elements

After its first use the class comes from the memo (`h`), so the survey notes each one's slot.
"""

import re
import sys
from functools import cache

from picklegate.core.blobs import Blob
from picklegate.core.errors import Damaged
from picklegate.core.opcodes.cursor import Cursor
from picklegate.core.opcodes.dtypes import TORCH_STORAGES
from picklegate.core.weights_only.torch_rules import OPCODES, torch_spelling

_WINDOW = 1 << 14
_LONGEST_NAME = 4096
_TEXT_HEADER = 5  # BINUNICODE and its length
_POSSESSIVE = b"+" if sys.version_info >= (3, 11, 5) else b""  # quicker, where it is sound

_GET = rb"(?:h.|j....)"
_PUT = rb"(?:q.|r....)?"
_STORAGE_TAG = rb"X\x07\0\0\0storage"


class Survey:
    """What the pickles that have been read so far ask of the loader."""

    def __init__(self, blob: Blob) -> None:
        self.names: set[str] = set()  # as torch spells them
        self.storage_sizes: dict[str, int] = {}  # in bytes, by key
        self.protocol = 0
        self.foreign_opcode: str | None = None
        self.has_undecodable_text = False  # a Python 2 string that is not UTF-8
        self._cursor = Cursor(blob, 0, _LONGEST_NAME)
        self._element_sizes: dict[int, int] = {}  # of the storage classes, by memo slot

    def read_pickle(self) -> None:
        """Read past the next STOP, or as far as an opcode that the loader lacks."""
        self._element_sizes = {}
        while self.foreign_opcode is None:
            if self._skip_plain_opcodes():
                continue
            opcode, argument = self._cursor.next()
            if opcode.name == "STOP":
                return
            if opcode.name not in OPCODES:
                self.foreign_opcode = opcode.name
            elif opcode.name == "PROTO":
                self.protocol = argument[0]
            elif opcode.name == "GLOBAL":
                module, name = argument
                self._note_global(module, name, following=self._cursor.peek(5))
            elif opcode.name == "SHORT_BINSTRING" and not _is_utf8(argument):
                self.has_undecodable_text = True

    def _skip_plain_opcodes(self) -> bool:
        """Step over the plain opcodes and storage ids ahead, and say whether there were any."""
        data = self._cursor.peek(_WINDOW)
        match_run = _run_pattern().match
        index = 0
        while True:
            run = match_run(data, index)
            if run is None or run.end() == index:
                break
            index = run.end()
            if run["key"]:
                self._note_storage(run)
        self._cursor.take(index)
        return index > 0

    def _note_global(self, module: object, name: object, following: bytes) -> int:
        """Note a global, given the bytes after it. Returns its element size, if it has one."""
        if not isinstance(module, bytes) or not isinstance(name, bytes):
            raise Damaged("a global's name is too long")
        name_text = name.decode(errors="replace")
        self.names.add(torch_spelling(module.decode(errors="replace"), name_text))
        _, element_size = TORCH_STORAGES.get(name_text, ("", 0))
        if following.startswith(b"q"):
            self._element_sizes[int.from_bytes(following[1:2], "little")] = element_size
        elif following.startswith(b"r"):
            self._element_sizes[int.from_bytes(following[1:5], "little")] = element_size
        return element_size

    def _note_storage(self, run: re.Match[bytes]) -> None:
        get, key, count = run.group("get", "key", "count")
        if get:
            element_size = self._element_sizes.get(int.from_bytes(get[1:], "little"), 0)
        else:
            element_size = self._note_global(run["module"], run["name"], following=run["put"])
        size = int.from_bytes(count, "little") * element_size
        # Torch goes by a key's first use.
        self.storage_sizes.setdefault(key[_TEXT_HEADER:].decode(errors="replace"), size)


def _is_utf8(text: bytes) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return True


@cache
def _run_pattern() -> re.Pattern[bytes]:
    """Some plain opcodes, and then a storage's id if one follows."""
    # A MARK is plain if enough follows it in the buffer to show that no storage's id starts there.
    id_start = rb"%s|%s(?:c|%sX.\0\0\0\d)" % (_STORAGE_TAG, _GET, _GET)
    plain_opcodes = [
        rb"[qhK].",  # BINPUT, BINGET, BININT1
        rb"[rjJ]....",  # their four-byte forms
        rb"[tRQ)\x81\x85-\x89\x8fN\]}aesub]",  # those with no argument, but for MARK and STOP
        rb"\((?=.{20})(?!%s)" % id_start,  # MARK
        _text(range(48)),
        rb"M..",  # BININT2
        rb"G.{8}",  # BINFLOAT
    ]
    tag = rb"(?:%s|%s%s)" % (_GET, _STORAGE_TAG, _PUT)
    named_class = rb"c(?P<module>[\w.]+)\n(?P<name>\w+)\n(?P<put>%s)" % _PUT
    storage_class = rb"(?:(?P<get>%s)|%s)" % (_GET, named_class)
    key = rb"(?=X....\d)(?P<key>%s)%s" % (_text(range(1, 8)), _PUT)
    device = rb"(?:%s|%s%s)" % (_GET, _text(range(3, 8)), _PUT)
    # An integer of one, two, four or five bytes. The opcode just before it says which.
    count = rb"(?:[KMJ]|\x8a\x05)(?P<count>(?<=K).|(?<=M)..|(?<=J)....|(?<=\x05).{5})"
    storage_id = rb"\(" + tag + storage_class + key + device + count + b"t" + _PUT + b"Q"

    run = b"(?:%s){0,1000}%s" % (b"|".join(plain_opcodes), _POSSESSIVE)
    return re.compile(b"%s(?:%s)?" % (run, storage_id), re.DOTALL)


def _text(lengths: range) -> bytes:
    """A BINUNICODE opcode. A pattern cannot read a length, so each one is a branch of its own."""
    branches = [b"%s.{%d}" % (re.escape(bytes([length])), 3 + length) for length in lengths]
    return rb"X(?=.\0\0\0)(?:%s)" % b"|".join(branches)
