"""Write a torch zip from plain values, with only the opcodes that `weights_only=True` reads.

The `pickle` module will not do: it must import whatever it names.
"""

from __future__ import annotations

import struct
from collections.abc import Container, Sequence
from typing import IO, Any, NamedTuple

from picklegate.convert.read.checkpoint import Data
from picklegate.convert.read.recogniser import REBUILD
from picklegate.convert.read.tensors import Storage, Tensor
from picklegate.convert.safetensors.strided import swapped
from picklegate.convert.safetensors.write import OnBytes
from picklegate.core.blobs import CHUNK
from picklegate.core.opcodes.dtypes import TORCH_STORAGES

_UNTYPED = "UntypedStorage"
_STORAGE_CLASSES = {dtype: name for name, (dtype, _) in TORCH_STORAGES.items() if name != _UNTYPED}
_ALIGNMENT = 64  # as torch's own, for `mmap=True`
_LARGE_MEMBER = 1 << 30


class Name(str):
    """A global that is stored, not called."""


class Made(NamedTuple):
    """A "list", a "dict" or the result of calling a global, with what is then put into it."""

    maker: str
    args: tuple[object, ...] = ()
    items: Sequence[object] = ()
    pairs: Sequence[tuple[Any, object]] = ()
    state: object = None


class _Record(NamedTuple):
    data: Data
    kind: str  # torch's storage class
    swap: int

    @property
    def length(self) -> int:
        return self.data.size // TORCH_STORAGES[self.kind][1]


class TorchFile:
    """The pickle is made at once. The tensors' data is read only by `write`."""

    def __init__(self, tree: object, repeated: Container[int]) -> None:
        self._repeated = repeated  # the identities of values that must load as one object
        self.names: set[str] = set()
        self._records: dict[_Record, int] = {}
        self._memo: dict[str | int, int] = {}  # by a global's name, or a value's identity
        self._pickle = bytearray(b"\x80\x02")
        self._save(tree)
        self._pickle += b"."
        self._memo.clear()
        self.byte_count = sum(record.data.size for record in self._records)

    def write(self, file: IO[bytes], on_bytes: OnBytes) -> None:
        import zipfile

        def member(name: str, size: int) -> IO[bytes]:
            info, is_large = zipfile.ZipInfo(f"archive/{name}"), size > _LARGE_MEMBER
            header_end = file.tell() + 30 + len(info.filename) + 20 * is_large + 4
            padding = -header_end % _ALIGNMENT
            info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            return archive.open(info, "w", force_zip64=is_large)

        with zipfile.ZipFile(file, "w") as archive:
            small: dict[str, Any] = {
                "data.pkl": self._pickle,
                "byteorder": b"little",
                "version": b"3\n",
            }
            for name, content in small.items():
                with member(name, len(content)) as stream:
                    stream.write(content)
            for record, key in self._records.items():
                size = record.length * TORCH_STORAGES[record.kind][1]
                with member(f"data/{key}", size) as stream, record.data.open() as blob:
                    for start in range(0, size, CHUNK):
                        chunk = blob.read_exactly(start, min(CHUNK, size - start))
                        on_bytes(stream.write(swapped(chunk, record.swap)))
                archive.filelist[-1].extra = b""  # the directory needs no padding

    def _save(self, value: object) -> None:
        if isinstance(value, Made | Tensor):
            if not self._recall(id(value)):
                self._made(value) if isinstance(value, Made) else self._tensor(value)
                if id(value) in self._repeated:
                    self._remember(id(value))
        elif isinstance(value, Storage):
            self._storage(value.data, _STORAGE_CLASSES[value.dtype], value.swap, value.device)
        elif isinstance(value, Name):
            self._global(value)
        elif isinstance(value, tuple):
            self._each(value, b"t")
        elif isinstance(value, bytes):
            self._call("_codecs.encode", value.decode("latin-1"), "latin1")
        else:
            self._pickle += _constant(value)

    def _each(self, values: Sequence[object], opcode: bytes) -> None:
        self._pickle += b"("
        for value in values:
            self._save(value)
        self._pickle += opcode

    def _call(self, name: str, *args: object) -> None:
        self._global(name)
        self._each(args, b"tR")

    def _made(self, made: Made) -> None:
        if made.maker in ("list", "dict"):
            self._pickle += b"]" if made.maker == "list" else b"}"
        else:
            self._call(made.maker, *made.args)
        if made.items:
            self._each(made.items, b"e")
        if made.pairs:
            self._each([each for pair in made.pairs for each in pair], b"u")
        if made.state is not None:
            self._save(made.state)
            self._pickle += b"b"

    def _tensor(self, tensor: Tensor) -> None:
        kind = _STORAGE_CLASSES.get(tensor.dtype, _UNTYPED)
        self._global(REBUILD + ("tensor_v3" if kind == _UNTYPED else "tensor_v2"))
        self._pickle += b"("
        self._storage(tensor.data, kind, tensor.swap, tensor.device)
        for value in (tensor.offset, tensor.shape, tensor.strides, tensor.requires_grad):
            self._save(value)
        self._call("collections.OrderedDict")  # its backward hooks
        if kind == _UNTYPED:
            self._global(f"torch.{tensor.dtype}")
        bits = {"conj": tensor.conjugate, "neg": tensor.negative}
        if any(bits.values()):
            self._made(Made("dict", pairs=[(bit, True) for bit in bits if bits[bit]]))
        self._pickle += b"tR"

    def _storage(self, data: Data, kind: str, swap: int, device: str) -> None:
        record = _Record(data, kind, swap)
        key = self._records.setdefault(record, len(self._records))
        name = Name(f"torch.storage.{kind}" if kind == _UNTYPED else f"torch.{kind}")
        self._each(("storage", name, str(key), device, record.length), b"tQ")

    def _global(self, name: str) -> None:
        if not self._recall(name):
            self.names.add(str(name))
            self._pickle += "c{0}\n{2}\n".format(*name.rpartition(".")).encode()
            self._remember(name)

    def _remember(self, key: str | int) -> None:
        self._pickle += struct.pack("<cI", b"r", self._memo.setdefault(key, len(self._memo)))

    def _recall(self, key: str | int) -> bool:
        index = self._memo.get(key)
        if index is not None:
            self._pickle += struct.pack(*(("<cB", b"h") if index < 256 else ("<cI", b"j")), index)
        return index is not None


def _constant(value: object) -> bytes:
    if value is None or isinstance(value, bool):
        return {None: b"N", True: b"\x88", False: b"\x89"}[value]
    if isinstance(value, float):
        return struct.pack(">cd", b"G", value)
    if isinstance(value, str):
        data = value.encode("utf-8", "surrogatepass")
        return struct.pack("<cI", b"X", len(data)) + data
    assert isinstance(value, int)
    if 0 <= value < 256:
        return struct.pack("<cB", b"K", value)
    if abs(value) < 1 << 31:
        return struct.pack("<ci", b"J", value)
    size = value.bit_length() // 8 + 1
    return struct.pack("<cB", b"\x8a", size) + value.to_bytes(size, "little", signed=True)
