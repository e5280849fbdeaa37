"""Legacy torch files, as `torch.save` wrote them before 1.6: five pickles, then raw tensor data.

    1. the magic number
    2. the format's version
    3. facts about the system
    4. the object, with ("storage", FloatStorage, "94011", "cpu", 6, None) for each storage
    5. the storages' keys, in order: ["94011"]
    then, for each key, 8 bytes for the number of elements, and the elements: 6 * 4 bytes

Only the fourth pickle says how large an element is, so the end of the file is worked out from it.
"""

from functools import partial
from typing import Any, NamedTuple

from picklegate.core.errors import Damaged, Irregular
from picklegate.core.opcodes.dtypes import TORCH_STORAGES
from picklegate.core.opcodes.machine import Machine
from picklegate.core.opcodes.values import Global, is_kind, require_kept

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
    value = machine.load(on_persistent_id=partial(_note_size, sizes))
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


def _note_size(sizes: dict[str, int], persistent_id: Any) -> None:
    """Note a storage's size in bytes. As in torch, the first mention of a key decides."""
    require_kept(persistent_id)
    if type(persistent_id) is tuple:
        require_kept(*persistent_id[:5])  # those that are matched below
    match persistent_id:
        case ("storage", Global() as kind, str(key), _, int(count), *_) if (
            count >= 0 and kind.name in TORCH_STORAGES
        ):
            _, element_size = TORCH_STORAGES[kind.name]
            sizes.setdefault(key, count * element_size)
        case ("module", *_):
            pass  # a class with its source, which takes no room after the pickles
        case _:
            raise Irregular("a storage is not as torch writes it, so its size is unknown")
