"""Legacy torch files: five pickles, then each storage's element count and raw bytes."""

from functools import partial
from typing import Any, NamedTuple

from picklegate.core.errors import Damaged, Irregular
from picklegate.core.opcodes.dtypes import TORCH_STORAGES
from picklegate.core.opcodes.machine import Machine
from picklegate.core.opcodes.values import Global, is_kind, require_kept

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C


class Legacy(NamedTuple):
    value: Any
    storages: dict[str, tuple[int, int]]  # by key: offset and size in bytes
    end: int | None  # None when a key has no storage, where torch stops too


def is_magic(value: object) -> bool:
    return type(value) is int and value == MAGIC_NUMBER


def read_after_magic(machine: Machine) -> Legacy:
    """Read the other four pickles, and work out where the storages lie without touching them."""
    machine.load()  # format version
    machine.load()  # system information
    sizes: dict[str, int] = {}
    value = machine.load(on_persistent_id=partial(_note_size, sizes))
    top = machine.top_container
    keys = machine.load(keep_values=True)
    machine.top_container = top

    storages: dict[str, tuple[int, int]] = {}
    end = machine.cursor.position
    if not is_kind(keys, "list") or not all(isinstance(key, str) for key in keys.items):
        raise Irregular("the list of storages is not as torch writes it")
    for key in keys.items:
        if key not in sizes:
            return Legacy(value, storages, None)
        storages[key] = (end + 8, sizes[key])
        end += 8 + sizes[key]
    if not machine.cursor.blob.reaches(end):
        raise Damaged("the tensor data breaks off before its end")
    return Legacy(value, storages, end)


def _note_size(sizes: dict[str, int], identity: Any) -> None:
    require_kept(*identity if type(identity) is tuple else [identity])
    match identity:
        case ("storage", Global() as kind, str(key), _, int(count), *_) if (
            count >= 0 and kind.name in TORCH_STORAGES
        ):
            sizes.setdefault(key, count * TORCH_STORAGES[kind.name][1])
        case ("module", *_):
            pass
        case _:
            raise Irregular("a storage is not as torch writes it, so its size is unknown")
