"""Write a tree of plain values as a torch zip, laid out as `torch.save` does it.

Its pickle has only the opcodes that `weights_only=True` reads. The `pickle` module will not do,
since it must import whatever it names. So the tree says by name what to call:
Made("torch.Size", args=((2, 3),)) is pickled as `torch.Size((2, 3))`.
"""

from __future__ import annotations

import pickle  # only for the names of opcodes, and to spell numbers
import struct
from collections.abc import Container, Iterable, Sequence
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

# The newer dtypes have no storage class of their own, and use this one.
_UNTYPED = "UntypedStorage"
_STORAGE_CLASSES = {dtype: name for name, (dtype, _) in TORCH_STORAGES.items() if name != _UNTYPED}


class Name(str):
    """A global that is stored, not called."""


class Made(NamedTuple):
    """A "list", a "dict" or the result of calling a global, with what is then put into it."""

    maker: str
    args: tuple[object, ...] = ()
    items: Sequence[object] = ()
    pairs: Sequence[tuple[Any, object]] = ()
    state: object = None


class StorageFile(NamedTuple):
    """A storage that the pickle refers to, and that becomes a member of the zip."""

    data: Data
    storage_class: str
    swap: int  # as in Tensor

    @property
    def item_size(self) -> int:
        _, size = TORCH_STORAGES[self.storage_class]
        return size

    @property
    def size(self) -> int:
        """In bytes, without any part of an element at the end."""
        return self.data.size - self.data.size % self.item_size


class Pickler:
    """It makes one pickle. `repeated` has the identities of values that must load as one object."""

    def __init__(self, repeated: Container[int]) -> None:
        self.names: set[str] = set()  # the globals in the pickle
        self.storages: dict[StorageFile, int] = {}  # each with its key
        self._repeated = repeated
        self._memo: dict[str | int, int] = {}  # by a global's name, or a value's identity
        self._out = bytearray(pickle.PROTO + b"\x02")

    def dumps(self, tree: object) -> bytes:
        self._save(tree)
        return bytes(self._out + pickle.STOP)

    def _save(self, value: object) -> None:
        if value is None or type(value) in (bool, int, float):
            self._out += pickle.dumps(value, protocol=2)[2:-1]  # without PROTO and STOP
        elif type(value) is str:
            data = value.encode("utf-8", "surrogatepass")
            self._out += pickle.BINUNICODE + struct.pack("<I", len(data)) + data
        elif type(value) is tuple:
            self._marked(value, pickle.TUPLE)
        elif isinstance(value, Made | Tensor):
            self._save_once(value)
        elif isinstance(value, Storage):
            file = StorageFile(value.data, _STORAGE_CLASSES[value.dtype], value.swap)
            self._storage(file, value.device)
        elif isinstance(value, Name):
            self._global(value)
        else:
            assert isinstance(value, bytes)  # Protocol 2 has no opcode for these.
            self._call("_codecs.encode", value.decode("latin-1"), "latin1")

    def _save_once(self, value: Made | Tensor) -> None:
        if id(value) in self._memo:
            self._recall(id(value))
            return
        if isinstance(value, Made):
            self._made(value)
        else:
            self._tensor(value)
        if id(value) in self._repeated:
            self._remember(id(value))

    def _marked(self, values: Iterable[object], opcode: bytes) -> None:
        """Save some values after a mark, for an opcode that takes them all."""
        self._out += pickle.MARK
        for value in values:
            self._save(value)
        self._out += opcode

    def _call(self, name: str, *args: object) -> None:
        self._global(name)
        self._marked(args, pickle.TUPLE)
        self._out += pickle.REDUCE

    def _made(self, made: Made) -> None:
        if made.maker == "list":
            self._out += pickle.EMPTY_LIST
        elif made.maker == "dict":
            self._out += pickle.EMPTY_DICT
        else:
            self._call(made.maker, *made.args)
        if made.items:
            self._marked(made.items, pickle.APPENDS)
        if made.pairs:
            self._marked((part for pair in made.pairs for part in pair), pickle.SETITEMS)
        if made.state is not None:
            self._save(made.state)
            self._out += pickle.BUILD

    def _tensor(self, tensor: Tensor) -> None:
        """The call that `tensors.Recogniser` takes apart."""
        storage_class = _STORAGE_CLASSES.get(tensor.dtype, _UNTYPED)
        is_untyped = storage_class == _UNTYPED
        self._global(f"{REBUILD}tensor_v3" if is_untyped else f"{REBUILD}tensor_v2")
        self._out += pickle.MARK
        self._storage(StorageFile(tensor.data, storage_class, tensor.swap), tensor.device)
        for value in (tensor.offset, tensor.shape, tensor.strides, tensor.requires_grad):
            self._save(value)
        self._call("collections.OrderedDict")  # its backward hooks
        if is_untyped:
            self._global(f"torch.{tensor.dtype}")
        bits = []
        if tensor.conjugate:
            bits.append(("conj", True))
        if tensor.negative:
            bits.append(("neg", True))
        if bits:
            self._made(Made("dict", pairs=bits))
        self._out += pickle.TUPLE + pickle.REDUCE

    def _storage(self, file: StorageFile, device: str) -> None:
        key = self.storages.setdefault(file, len(self.storages))
        name = Name(f"torch.{file.storage_class}")
        if file.storage_class == _UNTYPED:
            name = Name(f"torch.storage.{_UNTYPED}")
        self._marked(("storage", name, str(key), device, file.size // file.item_size), pickle.TUPLE)
        self._out += pickle.BINPERSID

    def _global(self, dotted: str) -> None:
        if dotted in self._memo:
            self._recall(dotted)
            return
        module, _, name = dotted.rpartition(".")
        self._out += pickle.GLOBAL + f"{module}\n{name}\n".encode()
        self._remember(dotted)
        self.names.add(str(dotted))

    def _remember(self, key: str | int) -> None:
        self._memo[key] = len(self._memo)
        self._out += pickle.LONG_BINPUT + struct.pack("<I", self._memo[key])

    def _recall(self, key: str | int) -> None:
        self._out += pickle.LONG_BINGET + struct.pack("<I", self._memo[key])


class TorchFile:
    """The pickle is made at once. The tensors' data is read only by `write`."""

    def __init__(self, tree: object, repeated: Container[int]) -> None:
        """`repeated` has the identities of the values that must load as one object."""
        pickler = Pickler(repeated)
        self._pickle = pickler.dumps(tree)
        self._storages = pickler.storages
        self.names = pickler.names  # the globals in the pickle
        self.byte_count = sum(storage.data.size for storage in self._storages)

    def write(self, file: IO[bytes], comment: bytes, on_bytes: OnBytes) -> None:
        small_members = {"data.pkl": self._pickle, "byteorder": b"little", "version": b"3\n"}
        with ZipFile(file, "w") as archive:
            archive.comment = comment
            for name, content in small_members.items():
                with _add_member(archive, name, len(content), at=file.tell()) as stream:
                    stream.write(content)
            for storage, key in self._storages.items():
                with _add_member(archive, f"data/{key}", storage.size, at=file.tell()) as stream:
                    _copy(storage, stream, on_bytes)
                archive.filelist[-1].extra = b""  # Its entry in the directory needs no padding.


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


def _copy(storage: StorageFile, stream: IO[bytes], on_bytes: OnBytes) -> None:
    with storage.data.open() as blob:
        for start in range(0, storage.size, CHUNK):
            chunk = blob.read_exactly(start, min(CHUNK, storage.size - start))
            on_bytes(stream.write(swapped(chunk, storage.swap)))
