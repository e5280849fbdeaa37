"""The torch file inside a tensor that was pickled without `torch.save`.

`pickle.dumps(tensor)` writes each storage as a call, `_load_from_bytes(b"...")`. The bytes are a
whole legacy torch file, which that function loads with no restriction, so they are read like any
other file.

The call returns whatever that file holds, which the outer pickle's reading cannot see. Torch only
ever puts one storage there. Anything else is irregular, unless it names no global and so is plain
data.

A state dict has thousands of these files, which differ only in their storage's key and length. What
is left when those are taken out is the file's form, and one file of each form is read.
"""

import re
from functools import cache

from picklegate.core.blobs import Blob, Sequential
from picklegate.core.budget import MEMBER, PICKLE, Budget
from picklegate.core.errors import Damaged
from picklegate.core.formats.scan import Place, Scan
from picklegate.core.formats.streams import legacy
from picklegate.core.opcodes.byte_values import open_bytes
from picklegate.core.opcodes.machine import Machine
from picklegate.core.opcodes.values import is_kind

_HEAD_SIZE = 400  # enough for the five pickles of a lone storage
_NOT_A_STORAGE = "it hands `_load_from_bytes` something other than one tensor's storage"


def read_nested_file(scan: Scan, value: object, offset: int, outer: Place) -> None:
    """Read the bytes that the call at `offset` is given."""
    place = outer.at_offset(offset)
    with scan.noting_damage(place), open_bytes(value) as nested:
        form = _form(nested.read_at(0, _HEAD_SIZE))
        if form in scan.nested_forms_read:
            scan.budget.spend_work(PICKLE)
            return

        scan.budget.spend_work(MEMBER)
        pickles_before = scan.pickles_found
        globals_before = scan.globals_found
        scan.read(nested, place)
        if isinstance(nested, Sequential) and nested.damage:
            raise Damaged(nested.damage)
        if scan.pickles_found == pickles_before:
            raise Damaged("the bytes given to `_load_from_bytes` are no torch file")

        names_a_global = scan.globals_found > globals_before
        if form:
            scan.nested_forms_read.add(form)
        elif names_a_global and not _is_lone_storage(nested, scan.budget):
            scan.odd_use(_NOT_A_STORAGE, outer, offset)


def _is_lone_storage(blob: Blob, budget: Budget) -> bool:
    """Whether `torch.load` returns a storage. This is for files in no form that `_form` knows."""
    if blob.read_at(0, 1) != b"\x80":  # without a protocol's mark it could be a zip as well
        return False
    machine = Machine(blob, 0, budget, keep_values=True, inline_arrays=False)
    if not legacy.is_magic(machine.load()):
        return False
    value = legacy.read_after_magic(machine).value
    return is_kind(value, "persistent") and value.args[:1] == ("storage",)


def _form(head: bytes) -> bytes | None:
    """A lone storage's pickles without its key and length, if they are as torch writes them today.

    Torch unpickles nothing after these, so two files of one form name the same globals.
    """
    match = _lone_storage_pattern().match(head)
    if match is None:
        return None
    return match["start"] + match["device"]


@cache
def _lone_storage_pattern() -> re.Pattern[bytes]:
    """The five pickles that legacy.py lists. `q` and a byte puts a value in the memo."""
    magic = rb"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19\."
    version = rb"\x80\x02M\xe9\x03\."
    system = b"".join(
        [
            rb"\x80\x02\}q\0\(",
            _word(b"protocol_version", slot=1) + rb"M\xe9\x03",
            _word(b"little_endian", slot=2) + rb"\x88",
            _word(b"type_sizes", slot=3) + rb"\}q\x04\(",
            _word(b"short", slot=5) + rb"K\x02",
            _word(b"int", slot=6) + rb"K\x04",
            _word(b"long", slot=7) + rb"K\x04uu\.",
        ]
    )
    storage_class = rb"\x80\x02\(" + _word(b"storage", slot=0) + rb"ctorch[.a-z]*\n\w+\nq\x01"
    key = _string_of(rb"\d", lengths=range(1, 21))
    device = _string_of(rb"[\w:]", lengths=range(3, 9))
    count = rb"(?:K.|M..|J....)"
    parts = [
        b"(?P<start>" + magic + version + system + storage_class + b")",
        b"(?P<key>" + key + rb")q\x02",
        b"(?P<device>" + device + rb")q\x03",
        count + rb"Ntq\x04Q\.",
        rb"\x80\x02\]q\0(?P=key)q\x01a\.",  # the list of keys
    ]
    return re.compile(b"".join(parts), re.DOTALL)


def _word(word: bytes, slot: int) -> bytes:
    """A pattern for BINUNICODE with this word, which is then put in a slot of the memo."""
    return b"X\\x%02x\0\0\0%sq\\x%02x" % (len(word), word, slot)


def _string_of(character: bytes, lengths: range) -> bytes:
    """A pattern for BINUNICODE. A pattern cannot read a length, so each is a branch of its own."""
    branches = [b"\\x%02x\0\0\0%s{%d}" % (length, character, length) for length in lengths]
    return b"X(?:%s)" % b"|".join(branches)
