"""Legacy torch files, as `torch.save` wrote them before 1.6: five pickles, then raw tensor data.

    1. the magic number
    2. the format's version
    3. facts about the system
    4. the object, with ("storage", FloatStorage, "94011", "cpu", 6, None) for each storage
    5. the storages' keys, in order: ["94011"]
    then, for each key, 8 bytes for the number of elements, and the elements: 6 * 4 bytes

Only the fourth pickle says how large an element is, so the end of the file is worked out from it.
"""

import re
from functools import cache, partial
from typing import Any, NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.budget import MEMBER, PICKLE, Budget
from picklegate.core.errors import Damaged, Irregular
from picklegate.core.formats.scan import Part, Parts, Place, Scan, odd_use
from picklegate.core.opcodes.machine import Machine
from picklegate.core.opcodes.values import TORCH_STORAGES, Global, is_kind, open_bytes, require_kept

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C

_COUNT_SIZE = 8


class Legacy(NamedTuple):
    value: Any
    storages: dict[str, tuple[int, int]]  # by key: offset and size in bytes
    end: int | None  # None when a key has no storage, where torch stops too


def is_magic(value: object) -> bool:
    return type(value) is int and value == MAGIC_NUMBER


def read_after_magic(machine: Machine) -> Legacy:
    """Read the other four pickles, and work out where the storages lie without touching them."""
    machine.load()  # the format's version
    machine.load()  # facts about the system
    sizes: dict[str, int] = {}
    value = machine.load(on_persistent_id=partial(note_size, sizes))
    top_container = machine.top_container
    keys = machine.load(keep_values=True)
    machine.top_container = top_container  # callers ask about the object, not the keys
    if not is_kind(keys, "list") or not all(isinstance(key, str) for key in keys.items):
        raise Irregular("the list of storages is not as torch writes it")

    storages: dict[str, tuple[int, int]] = {}
    end = machine.cursor.position
    for key in keys.items:
        if key not in sizes:
            return Legacy(value, storages, end=None)
        storages[key] = (end + _COUNT_SIZE, sizes[key])
        end += _COUNT_SIZE + sizes[key]
    if not machine.cursor.blob.reaches(end):
        raise Damaged("the tensor data breaks off before its end")
    return Legacy(value, storages, end)


def note_size(sizes: dict[str, int], persistent_id: Any) -> None:
    """Note a storage's size in bytes. As in torch, the first mention of a key decides."""
    fields = persistent_id[:5] if type(persistent_id) is tuple else ()
    if len(fields) == 5:
        tag, kind, key, _, count = fields
        has_types = type(kind) is Global and isinstance(key, str) and isinstance(count, int)
        if tag == "storage" and has_types and count >= 0 and kind.name in TORCH_STORAGES:
            _, element_size = TORCH_STORAGES[kind.name]
            sizes.setdefault(key, count * element_size)
            return
    require_kept(persistent_id, *fields)
    # A module is a class with its source, which takes no room after the pickles.
    if fields[:1] != ("module",):
        raise Irregular("a storage is not as torch writes it, so its size is unknown")


# The legacy file inside a tensor that was pickled without `torch.save`

_LONE_STORAGE_HEAD = 400  # enough for its five pickles
_NOT_A_STORAGE = "it hands `_load_from_bytes` something other than one tensor's storage"


def read_pickled_storage(scan: Scan, value: object, offset: int, outer: Place) -> Parts:
    """Yield the bytes that the call of `_load_from_bytes` at `offset` is given.

    `pickle.dumps(tensor)` writes each storage as such a call. The bytes are a whole legacy file,
    which that function loads with no restriction. It returns whatever the file holds, which the
    outer pickle's reading cannot see. Torch only ever puts one storage there. Anything else is
    irregular, unless it names no global and so is plain data.

    A state dict has thousands of these files, which differ only in their storage's key and length.
    What is left when those are taken out is the file's form, and one file of each form is read.
    """
    place = outer.at_offset(offset)
    with scan.noting_damage(place), open_bytes(value) as nested:
        form = _form(nested.read_at(0, _LONE_STORAGE_HEAD))
        if form in scan.storage_forms_read:
            scan.budget.spend_work(PICKLE)
            return

        scan.budget.spend_work(MEMBER)
        pickles_before = scan.pickles_found
        globals_before = scan.globals_found
        yield Part(nested, place)
        if nested.damage:
            raise Damaged(nested.damage)
        if scan.pickles_found == pickles_before:
            raise Damaged("the bytes given to `_load_from_bytes` are no torch file")

        names_a_global = scan.globals_found > globals_before
        if form:
            scan.storage_forms_read.add(form)
        elif names_a_global and not _is_lone_storage(nested, scan.budget):
            scan.problem(odd_use(_NOT_A_STORAGE, outer, offset))


def _is_lone_storage(blob: Blob, budget: Budget) -> bool:
    """Whether `torch.load` returns a storage. This is for files in no form that `_form` knows."""
    if blob.read_at(0, 1) != b"\x80":  # without a protocol's mark it could be a zip as well
        return False
    machine = Machine(blob, 0, budget, keep_values=True, inline_arrays=False)
    if not is_magic(machine.load()):
        return False
    value = read_after_magic(machine).value
    return is_kind(value, "persistent") and value.args[:1] == ("storage",)


def _form(head: bytes) -> bytes | None:
    """A lone storage's pickles without its key and length, if they are as torch writes them today.

    Torch unpickles nothing after these, so two files of one form name the same globals.
    """
    match = _lone_storage_pattern().match(head)
    if match is None:
        return None
    # A pattern cannot follow a length, so see that each string ends where the match has it end.
    if ord(match["key_size"]) != len(match["key"]):
        return None
    if ord(match["device_size"]) != len(match["device"]):
        return None
    return match["start"] + match["device"]


@cache
def _lone_storage_pattern() -> re.Pattern[bytes]:
    """The five pickles that the top of this file lists.

    `X` and four bytes of length start a string. `q` and a byte puts a value in the memo.
    """
    magic_number = b"\x80\x02\x8a\x0a" + MAGIC_NUMBER.to_bytes(10, "little") + b"."
    version = b"\x80\x02M\xe9\x03."
    system = (
        b"\x80\x02}q\0(X\x10\0\0\0protocol_versionq\x01M\xe9\x03X\x0d\0\0\0little_endianq\x02\x88"
        b"X\x0a\0\0\0type_sizesq\x03}q\x04(X\x05\0\0\0shortq\x05K\x02X\x03\0\0\0intq\x06K\x04"
        b"X\x04\0\0\0longq\x07K\x04uu."
    )
    storage_class = rb"\x80\x02\(X\x07\0\0\0storageq\0ctorch[.a-z]*\n\w+\nq\x01"
    parts = [
        b"(?P<start>" + re.escape(magic_number + version + system) + storage_class + b")",
        rb"X(?P<key_size>.)\0\0\0(?P<key>\d+)q\x02",
        rb"X(?P<device_size>.)\0\0\0(?P<device>[\w:]+)q\x03",
        rb"(?:K.|M..|J....)Ntq\x04Q\.",  # the number of elements
        rb"\x80\x02\]q\0X(?P=key_size)\0\0\0(?P=key)q\x01a\.",  # the list of keys
    ]
    return re.compile(b"".join(parts), re.DOTALL)
