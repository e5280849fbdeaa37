"""Write a tree of plain values as a torch zip, laid out as `torch.save` does it."""

from __future__ import annotations

import struct
from collections.abc import Container
from typing import IO, TYPE_CHECKING

from picklegate.convert.safetensors.strided import swapped
from picklegate.convert.safetensors.write import OnBytes
from picklegate.convert.torch.pickler import Pickler, StorageFile
from picklegate.core.blobs import CHUNK

if TYPE_CHECKING:
    from zipfile import ZipFile

_ALIGNMENT = 64  # of each member's data, as torch's own, so that `mmap=True` works
_LARGE_MEMBER = 1 << 30  # from here on, a member gets zip64 sizes
# The parts of a member's header, apart from its name.
_FIXED_FIELDS = 30
_ZIP64_FIELD = 20
_PADDING_FIELD = struct.Struct("<2sH")


class TorchFile:
    """The pickle is made at once. The tensors' data is read only by `write`."""

    def __init__(self, tree: object, repeated: Container[int]) -> None:
        """`repeated` has the identities of the values that must load as one object."""
        pickler = Pickler(repeated)
        self._pickle = pickler.dumps(tree)
        self._storages = pickler.storages
        self.names = pickler.names  # the globals in the pickle
        self.byte_count = sum(storage.data.size for storage in self._storages)

    def write(self, file: IO[bytes], on_bytes: OnBytes) -> None:
        from zipfile import ZipFile

        small_members = {"data.pkl": self._pickle, "byteorder": b"little", "version": b"3\n"}
        with ZipFile(file, "w") as archive:
            for name, content in small_members.items():
                with _add_member(archive, name, len(content), at=file.tell()) as stream:
                    stream.write(content)
            for storage, key in self._storages.items():
                with _add_member(archive, f"data/{key}", storage.size, at=file.tell()) as stream:
                    _copy(storage, stream, on_bytes)
                archive.filelist[-1].extra = b""  # Its entry in the directory needs no padding.


def _add_member(archive: ZipFile, name: str, size: int, *, at: int) -> IO[bytes]:
    """Start a member whose header lies `at` an offset, padded so that its data is aligned."""
    from zipfile import ZipInfo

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
