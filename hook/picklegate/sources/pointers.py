"""Git LFS and git-annex pointers, and the local objects that they stand for.

Promise: whatever git-lfs could take for a pointer is never judged as harmless text. It is resolved
to its object, or it is unreadable. An object must have the pointer's size. It must have its hash
too if it is small, or if the gate does not recognise it and so calls `verify`.

    version https://git-lfs.github.com/spec/v1          /annex/objects/SHA256E-s12--HASH.pt
    oid sha256:HASH
    size 12
"""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

from picklegate.core.blobs import Blob, BytesBlob
from picklegate.core.errors import ContentMissing, NotAFile, Unreadable
from picklegate.sources import disk
from picklegate.sources.git import Repository, decode

HEAD_SIZE = 1024  # git-lfs looks no further into a file

_LFS_START = (
    rb"[\s\x80-\xe3]*"  # git-lfs trims white space first, which for Go includes Unicode's
    rb"(ext-\d-.*\s+)*"  # it accepts lines about extensions ahead of the version
    rb"version\s+"
    rb"(https://git-lfs\.github\.com/spec/|https://hawser\.github\.com/spec/|http://git-media\.io/v/)"
)
_LFS_POINTER = r"version \S+\s*\noid sha256:(?P<oid>[0-9a-f]{64})\s*\nsize \+?(?P<size>[0-9]{1,19})"
_ANNEX_START = b"/annex/objects/"
_ANNEX_POINTER = _ANNEX_START + rb"(?P<key>[A-Z][^/\\\s\0]*--[^/\\\r\n\0]*)\r?(\n|\Z)"
_HASH_IN_ANNEX_KEY = r"(?P<algorithm>MD5|SHA(1|224|256|384|512))E?-.*?-(?P<hash>[0-9a-f]{32,})"
_SIZE_IN_ANNEX_KEY = r"\w+-s([0-9]{1,19})-"
_LARGEST_ANNEX_POINTER = 32 << 10
_LARGEST_LIST_OF_ALTERNATES = 1 << 20

# Hashing a larger object would cost far more than reading its pickles.
_ALWAYS_VERIFIED = 32 << 20

# A pointer has no content to decide by. These suffixes are never used for pickles or archives.
_OTHER_CONTENT = """
    png jpg jpeg gif bmp tif tiff webp ico svg heic avif psd exr pdf
    wav mp3 flac ogg opus m4a aac mp4 m4v mov avi mkv webm ttf otf woff woff2
    parquet arrow feather avro orc csv tsv json jsonl txt md rst html ipynb
    py pyi c h cpp js ts css toml yaml yml
    safetensors gguf ggml onnx tflite
"""


class Pointer(NamedTuple):
    """A Git LFS pointer has a hash and a size. A git-annex one has a key, which may hold them."""

    hash: str | None
    size: int | None
    algorithm: str = "sha256"
    annex_key: str | None = None

    @property
    def sha256(self) -> str | None:
        if self.algorithm == "sha256":
            return self.hash
        return None


def parse_pointer(head: bytes, size: int) -> Pointer | None:
    """The pointer in a file of `size` bytes, whose first HEAD_SIZE are `head`, if it is one."""
    # The plain tests come first, so that most runs never compile these patterns.
    may_name_lfs = b"github.com/spec/" in head or b"git-media.io/" in head
    if may_name_lfs and re.match(_LFS_START, head):
        return _parse_lfs_pointer(head, size)
    if not head.startswith(_ANNEX_START) or size > _LARGEST_ANNEX_POINTER or b"\0" in head:
        return None
    annex = re.match(_ANNEX_POINTER, head)
    if annex is None:
        return None
    return _parse_annex_key(decode(annex["key"]))


def _parse_annex_key(key: str) -> Pointer:
    sized = re.match(_SIZE_IN_ANNEX_KEY, key)
    size = int(sized[1]) if sized else None
    hashed = re.match(_HASH_IN_ANNEX_KEY, key)
    if hashed is None:
        return Pointer(None, size, annex_key=key)
    return Pointer(hashed["hash"], size, hashed["algorithm"].lower(), key)


def _parse_lfs_pointer(head: bytes, size: int) -> Pointer:
    text = head.decode(errors="replace").strip()
    if re.search(r"^ext-\d-", text, re.MULTILINE):
        raise Unreadable("a Git LFS extension transforms its content, which hides it")
    fields = re.fullmatch(_LFS_POINTER, text)
    if fields is None or size >= HEAD_SIZE:
        raise Unreadable("it is a malformed Git LFS pointer; add the real file again")
    return Pointer(fields["oid"], int(fields["size"]))


def content_sha256(head: bytes, size: int) -> str | None:
    """The hash of the content that a file stands for, if it is a pointer that gives one."""
    try:
        pointer = parse_pointer(head, size)
    except Unreadable:
        return None
    if pointer is None:
        return None
    return pointer.sha256


def link_as_pointer(target: bytes) -> Blob:
    """The pointer file that means the same as a git-annex link. Any other link is NotAFile."""
    if b"annex/objects/" not in target:
        raise NotAFile("a symbolic link")
    key = target.rpartition(b"/")[2]
    return BytesBlob(_ANNEX_START + key)


def is_plainly_other(path: str) -> bool:
    """Whether a file's suffix says that it is no checkpoint, as `.png` does."""
    suffix = os.path.splitext(path)[1].removeprefix(".")
    return suffix.lower() in _OTHER_CONTENT.split()


def open_content(stored: Blob, path: str, repository: Repository | None) -> Blob:
    """A file itself or, if it is a pointer, its local object. Takes over closing `stored`."""
    with ExitStack() as cleanup:
        cleanup.enter_context(stored)
        pointer = parse_pointer(stored.read_at(0, HEAD_SIZE), stored.size())
        if pointer:
            return open_local(pointer, path, repository)
        cleanup.pop_all()
        return stored


def open_local(pointer: Pointer, path: str, repository: Repository | None) -> Blob:
    """The object that the pointer at `path` stands for. Raises ContentMissing if it is not here."""
    if pointer.size == 0:
        return BytesBlob(b"")  # no store keeps an empty file
    if pointer.annex_key:
        file = _open_annex_object(pointer.annex_key, path, repository)
        damage = "its git-annex content here is corrupt; `git annex fsck` sets it aside"
    else:
        file = _open_lfs_object(str(pointer.sha256), repository)
        damage = "its Git LFS object here is corrupt; `git lfs fsck` sets it aside"

    with ExitStack() as cleanup:
        content = cleanup.enter_context(StoredObject(file, pointer, damage))
        if pointer.size not in (None, file.size()):
            raise ContentMissing(damage)
        if file.size() <= _ALWAYS_VERIFIED:
            content.verify()
        cleanup.pop_all()
        return content


class StoredObject(Blob):
    """A file in a store of objects, which should have its pointer's hash."""

    def __init__(self, file: Blob, pointer: Pointer, damage: str) -> None:
        self.known_size = file.size()
        self._file = file
        self._pointer = pointer
        self._damage = damage  # what to say if it does not
        self._is_settled = pointer.hash is None

    def read_at(self, offset: int, count: int) -> bytes:
        return self._file.read_at(offset, count)

    def verify(self) -> None:
        if self._is_settled:
            return
        if disk.hash_of(self.chunks(), self._pointer.algorithm) != self._pointer.hash:
            raise ContentMissing(self._damage)
        self._is_settled = True

    def close(self) -> None:
        self._file.close()


def lfs_store(repository: Repository) -> str:
    """The folder in which git-lfs keeps its objects. Like git-lfs, this does not expand `~`."""
    return os.path.join(repository.common_dir, repository.config.get("lfs.storage") or "lfs")


def lfs_object_location(store: str, sha256: str) -> str:
    return os.path.join(store, "objects", sha256[:2], sha256[2:4], sha256)


def _open_lfs_object(sha256: str, repository: Repository | None) -> Blob:
    if repository:
        for store in _lfs_stores(repository):
            with suppress(FileNotFoundError, NotADirectoryError):
                return disk.open_regular(lfs_object_location(store, sha256))
    raise ContentMissing("it is a Git LFS pointer, and the object is not here")


def _lfs_stores(repository: Repository) -> Iterator[str]:
    """Its own store, then those of the repositories that it borrows from, as `--shared` does."""
    yield lfs_store(repository)
    objects = os.path.join(repository.common_dir, "objects")
    alternates = os.environ.get("GIT_ALTERNATE_OBJECT_DIRECTORIES", "").split(os.pathsep)
    listing = os.path.join(objects, "info", "alternates")
    with suppress(OSError, Unreadable), disk.open_regular(listing) as file:
        alternates += decode(file.read_at(0, _LARGEST_LIST_OF_ALTERNATES)).splitlines()
    for alternate in filter(None, alternates):
        yield os.path.join(objects, alternate, os.pardir, "lfs")


def _open_annex_object(key: str, path: str, repository: Repository | None) -> Blob:
    import glob

    location = path
    if repository:
        # The two folders are named after a hash of the key, in one of several ways.
        store = os.path.join(glob.escape(repository.common_dir), "annex", "objects")
        found = glob.glob(os.path.join(store, "*", "*", glob.escape(key), glob.escape(key)))
        if found:
            return disk.open_regular(found[0])
        location = os.path.join(repository.root, path)
    fetch = ("git", "annex", "get", "--", location)
    raise ContentMissing("it is a git-annex pointer, and the content is not here", fetch)
