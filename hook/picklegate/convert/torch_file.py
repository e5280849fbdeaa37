"""Write a tree of plain values as a torch zip, laid out as `torch.save` does it.

Its pickle has only the opcodes that `weights_only=True` reads. The `pickle` module will not do,
since it must import whatever it names. So the tree says by name what to call:
Made("torch.Size", args=((2, 3),)) is pickled as `torch.Size((2, 3))`.
"""

from __future__ import annotations

import pickle  # only for the names of opcodes, and to spell numbers
import struct
from collections.abc import Iterable, Sequence
from typing import IO, Any, NamedTuple
from zipfile import ZipFile, ZipInfo

from picklegate.convert.checkpoint import Data
from picklegate.convert.strided import OnBytes, swapped
from picklegate.convert.tensors import REBUILD, Storage, Tensor
from picklegate.core.blobs import CHUNK
from picklegate.core.opcodes.values import TORCH_STORAGES

_ALIGNMENT = 64  # of each member's data, as torch's own, so that `mmap=True` works
_LARGE_MEMBER = 1 << 30  # from here on, a member gets zip64 sizes
# The parts of a member's header, apart from its name.
_FIXED_FIELDS = 30
_ZIP64_FIELD = 20
_PADDING_FIELD = struct.Struct("<2sH")

# By dtype, each with its bytes per element. The newer dtypes have none of their own.
_STORAGE_CLASSES = {
    dtype: (f"torch.{name}", size)
    for name, (dtype, size) in TORCH_STORAGES.items()
    if name != "UntypedStorage"
}
_UNTYPED = ("torch.storage.UntypedStorage", 1)


class Name(str):
    """A global that is stored, not called."""


class Made(NamedTuple):
    """A "list", a "dict" or the result of calling a global, with what is then put into it."""

    maker: str
    args: tuple[object, ...] = ()
    items: Sequence[object] = ()
    pairs: Sequence[tuple[Any, object]] = ()
    state: object = None


class _StorageFile(NamedTuple):
    """A storage that the pickle refers to, and that becomes a member of the zip."""

    data: Data
    swap: int  # as in Tensor
    storage_class: str
    size: int  # in bytes, without any part of an element at the end


class TorchFile:
    """The pickle is made at once. The tensors' data is read only by `write`."""

    def __init__(self, tree: object) -> None:
        self.names: set[str] = set()  # the globals in the pickle
        self.pickled = bytearray(pickle.PROTO + b"\x02")
        self._storages: dict[_StorageFile, int] = {}  # each with its key
        self._memo: dict[str | int, int] = {}  # by a global's name, or a value's identity
        self._save(tree)
        self.pickled += pickle.STOP
        self._memo.clear()
        self.byte_count = sum(storage.size for storage in self._storages)

    def write(self, file: IO[bytes], comment: bytes, on_bytes: OnBytes) -> None:
        small_members = {"data.pkl": bytes(self.pickled), "byteorder": b"little", "version": b"3\n"}
        with ZipFile(file, "w") as archive:
            archive.comment = comment
            for name, content in small_members.items():
                with _add_member(archive, name, len(content), at=file.tell()) as stream:
                    stream.write(content)
            for storage, key in self._storages.items():
                stream = _add_member(archive, f"data/{key}", storage.size, at=file.tell())
                with stream, storage.data.open() as blob:
                    for start in range(0, storage.size, CHUNK):
                        chunk = blob.read_exactly(start, min(CHUNK, storage.size - start))
                        on_bytes(stream.write(swapped(chunk, storage.swap)))
                archive.filelist[-1].extra = b""  # Its entry in the directory needs no padding.

    def _save(self, value: object) -> None:
        if value is None or type(value) in (bool, int, float):
            self.pickled += pickle.dumps(value, protocol=2)[2:-1]  # without PROTO and STOP
        elif type(value) is str:
            data = value.encode("utf-8", "surrogatepass")
            self.pickled += pickle.BINUNICODE + struct.pack("<I", len(data)) + data
        elif type(value) is tuple:
            self._marked(value, pickle.TUPLE)
        elif type(value) is bytes:  # Protocol 2 has no opcode for these.
            self._made(Made("_codecs.encode", (value.decode("latin-1"), "latin1")))
        elif isinstance(value, Storage):
            self._storage(value)
        else:
            assert isinstance(value, Name | Made | Tensor)
            self._save_once(value)

    def _save_once(self, value: Name | Made | Tensor) -> None:
        """What is one object in the tree loads as one, so tied parameters stay tied."""
        key = value if isinstance(value, Name) else id(value)
        if key in self._memo:
            self.pickled += pickle.LONG_BINGET + struct.pack("<I", self._memo[key])
            return
        if isinstance(value, Name):
            module, _, name = value.rpartition(".")
            self.pickled += pickle.GLOBAL + f"{module}\n{name}\n".encode()
            self.names.add(str(value))
        elif isinstance(value, Made):
            self._made(value)
        else:
            self._tensor(value)
        self._memo[key] = len(self._memo)
        self.pickled += pickle.LONG_BINPUT + struct.pack("<I", self._memo[key])

    def _marked(self, values: Iterable[object], opcode: bytes) -> None:
        """Save some values after a mark, for an opcode that takes them all."""
        self.pickled += pickle.MARK
        for value in values:
            self._save(value)
        self.pickled += opcode

    def _made(self, made: Made) -> None:
        if made.maker == "list":
            self.pickled += pickle.EMPTY_LIST
        elif made.maker == "dict":
            self.pickled += pickle.EMPTY_DICT
        else:
            self._save(Name(made.maker))
            self._save(made.args)
            self.pickled += pickle.REDUCE
        if made.items:
            self._marked(made.items, pickle.APPENDS)
        if made.pairs:
            self._marked((part for pair in made.pairs for part in pair), pickle.SETITEMS)
        if made.state is not None:
            self._save(made.state)
            self.pickled += pickle.BUILD

    def _tensor(self, tensor: Tensor) -> None:
        """The call that `tensors.Recogniser` takes apart."""
        is_untyped = tensor.dtype not in _STORAGE_CLASSES
        self._save(Name(f"{REBUILD}tensor_v3" if is_untyped else f"{REBUILD}tensor_v2"))
        self.pickled += pickle.MARK
        self._storage(tensor)
        for value in (tensor.offset, tensor.shape, tensor.strides, tensor.requires_grad):
            self._save(value)
        self._made(Made("collections.OrderedDict"))  # its backward hooks
        if is_untyped:
            self._save(Name(f"torch.{tensor.dtype}"))
        bits = {"conj": tensor.conjugate, "neg": tensor.negative}
        if any(bits.values()):
            self._made(Made("dict", pairs=[(bit, True) for bit in bits if bits[bit]]))
        self.pickled += pickle.TUPLE + pickle.REDUCE

    def _storage(self, holder: Storage | Tensor) -> None:
        storage_class, item_size = _STORAGE_CLASSES.get(holder.dtype, _UNTYPED)
        count = holder.data.size // item_size
        file = _StorageFile(holder.data, holder.swap, storage_class, count * item_size)
        key = self._storages.setdefault(file, len(self._storages))
        self._save(("storage", Name(storage_class), str(key), holder.device, count))
        self.pickled += pickle.BINPERSID


def _add_member(archive: ZipFile, name: str, size: int, *, at: int) -> IO[bytes]:
    """Start a member whose header lies `at` an offset, padded so that its data is aligned."""
    member = ZipInfo(f"archive/{name}")
    is_large = size > _LARGE_MEMBER
    header_end = at + _FIXED_FIELDS + len(member.filename) + _PADDING_FIELD.size
    if is_large:
        header_end += _ZIP64_FIELD
    padding = -header_end % _ALIGNMENT
    member.extra = _PADDING_FIELD.pack(b"FB", padding) + bytes(padding)
    return archive.open(member, "w", force_zip64=is_large)
