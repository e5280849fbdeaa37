"""Git LFS and git-annex pointers, and the local objects that they stand for.

Promise: whatever git-lfs could take for a pointer is never judged as harmless text. It is resolved
to its object, or it is unreadable. An object must have the pointer's size, and its hash too unless
it is large and `is_recognised`. So zeros or a login page never pass for a file without pickles,
while gigabytes of weights are not hashed on every run.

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
from picklegate.core.formats import sniff
from picklegate.sources import disk
from picklegate.sources.git import Repository, decode

HEAD_SIZE = 1024  # git-lfs looks no further into a file
CORRUPT_LFS_OBJECT = "its Git LFS object here is corrupt; `git lfs fsck` sets it aside"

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
_ALWAYS_HASHED = 32 << 20

# How the files start that the readers look into.
_READ_FORMATS = rb"""(?sx)
    \x80[\x02-\x05] | \x93NUMPY | PK\x03\x04 | .{257}ustar      # pickle, npy, zip, tar
    | \x1f\x8b\x08 | BZh[1-9] | \xfd7zXZ | \x5d\0\0             # gzip, bz2, xz, lzma
    | \x04\x22\x4d\x18 | \x28\xb5\x2f\xfd | \x78[\x01\x9c\xda]  # lz4, zstd, zlib
"""
# How other files start that are often large.
_OTHER_FORMATS = rb"""(?sx)
    GGUF | lmgg | tjgg | ....TFL3                               # llama.cpp, TensorFlow Lite
    | \x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]             # ONNX, TensorFlow's SavedModel
    | [\x81-\x8f][\xa3-\xbf]\w{3}                               # Flax's msgpack
    | PAR1 | ARROW1 | FEA1 | \xff{4}..\0\0\x10\0\0\0            # Parquet, Arrow
    | ORC | Obj\x01 | \x89HDF | SQLite                          # other tables
    | \x89PNG | \xff\xd8\xff | GIF8 | II[*+]\0 | MM\0[*+] | 8BPS | v/1\x01 | %PDF  # images
    | RIFF | ....ftyp | \x1a\x45\xdf\xa3 | OggS | fLaC | ID3    # sound and video
    | 7z\xbc\xaf | Rar! | \x7fELF                               # archives and programs
"""
_PLAIN_TEXT = rb"(?!\W*<)[^\0-\x08\x0e-\x1f]+"  # and no web page

# A pointer has no content to decide by. These suffixes are never used for pickles or archives.
_OTHER_CONTENT = """
    png jpg jpeg gif bmp tif tiff webp ico svg heic avif psd exr pdf
    wav mp3 flac ogg opus m4a aac mp4 m4v mov avi mkv webm ttf otf woff woff2
    parquet arrow feather avro orc csv tsv json jsonl txt md rst html ipynb
    py pyi c h cpp js ts css toml yaml yml
    safetensors gguf ggml onnx tflite
"""
_OTHER_SUFFIXES = frozenset(_OTHER_CONTENT.split())


class Pointer(NamedTuple):
    """A Git LFS pointer has a hash and a size. A git-annex one has a key, which may hold them."""

    hash: str | None
    size: int | None
    algorithm: str = "sha256"
    annex_key: str | None = None

    @property
    def sha256(self) -> str | None:
        return self.hash if self.algorithm == "sha256" else None


def parse_pointer(head: bytes, size: int) -> Pointer | None:
    """The pointer in a file of `size` bytes, whose first HEAD_SIZE are `head`, if it is one."""
    # The plain tests come first, so that most runs never compile these patterns.
    may_name_lfs = b"github.com/spec/" in head or b"git-media.io/" in head
    if may_name_lfs and re.match(_LFS_START, head):
        text = head.decode(errors="replace").strip()
        if re.search(r"^ext-\d-", text, re.MULTILINE):
            raise Unreadable("a Git LFS extension transforms its content, which hides it")
        fields = re.fullmatch(_LFS_POINTER, text)
        if fields is None or size >= HEAD_SIZE:
            raise Unreadable("it is a malformed Git LFS pointer; add the real file again")
        return Pointer(fields["oid"], int(fields["size"]))

    may_be_annex = head.startswith(_ANNEX_START) and size <= _LARGEST_ANNEX_POINTER
    if may_be_annex and b"\0" not in head and (annex := re.match(_ANNEX_POINTER, head)):
        key = decode(annex["key"])
        sized = re.match(_SIZE_IN_ANNEX_KEY, key)
        pointer = Pointer(None, int(sized[1]) if sized else None, annex_key=key)
        if hashed := re.match(_HASH_IN_ANNEX_KEY, key):
            return pointer._replace(hash=hashed["hash"], algorithm=hashed["algorithm"].lower())
        return pointer
    return None


def content_sha256(head: bytes, size: int) -> str | None:
    """The hash of the content that a file stands for, if it is a pointer that gives one."""
    with suppress(Unreadable):
        if pointer := parse_pointer(head, size):
            return pointer.sha256
    return None


def link_as_pointer(target: bytes) -> Blob:
    """The pointer file that means the same as a git-annex link. Any other link is NotAFile."""
    if b"annex/objects/" not in target:
        raise NotAFile("a symbolic link")
    key = target.rpartition(b"/")[2]
    return BytesBlob(_ANNEX_START + key)


def is_plainly_other(path: str) -> bool:
    """Whether a file's suffix says that it is no checkpoint, as `.png` does."""
    suffix = os.path.splitext(path)[1].removeprefix(".")
    return suffix.lower() in _OTHER_SUFFIXES


def is_recognised(head: bytes, size: int, path: str) -> bool:
    """Whether a file's first bytes show it to be real content, of whatever format."""
    return bool(re.match(_READ_FORMATS, head)) or is_other_format(head, size, path)


def is_other_format(head: bytes, size: int, path: str) -> bool:
    """Whether they show a format that is not read for pickles. For text, the suffix must agree."""
    if re.match(_OTHER_FORMATS, head) or sniff.is_safetensors(head, size):
        return True
    return is_plainly_other(path) and bool(re.fullmatch(_PLAIN_TEXT, head))


def open_content(stored: Blob, path: str, repository: Repository | None) -> Blob:
    """A file itself or, if it is a pointer, its local object. Takes over closing `stored`."""
    with ExitStack() as cleanup:
        cleanup.enter_context(stored)
        if pointer := parse_pointer(stored.read_at(0, HEAD_SIZE), stored.size()):
            return open_local(pointer, path, repository)
        cleanup.pop_all()
        return stored


def open_local(pointer: Pointer, path: str, repository: Repository | None) -> Blob:
    """The object that the pointer at `path` stands for. Raises ContentMissing if it is not here."""
    if pointer.size == 0:
        return BytesBlob(b"")  # as for git-lfs, which stores no empty file
    if pointer.annex_key:
        file = _open_annex_object(pointer.annex_key, path, repository)
        damage = "its git-annex content here is corrupt; `git annex fsck` sets it aside"
    else:
        file = _open_lfs_object(str(pointer.sha256), repository)
        damage = CORRUPT_LFS_OBJECT
    return verified(file, pointer, path, damage, always_up_to=_ALWAYS_HASHED)


def verified(file: Blob, pointer: Pointer, path: str, damage: str, always_up_to: int = 0) -> Blob:
    """A file from a store of objects, if it is the pointer's. Otherwise it is closed, and missing.

    Up to the size `always_up_to` it is hashed even if it is recognised.
    """
    with ExitStack() as cleanup:
        cleanup.enter_context(file)
        size = file.size()
        if pointer.size not in (None, size):
            raise ContentMissing(damage)
        is_excused = size > always_up_to and is_recognised(file.read_at(0, HEAD_SIZE), size, path)
        must_be_hashed = pointer.hash and not is_excused
        if must_be_hashed and disk.hash_of(file.chunks(), pointer.algorithm) != pointer.hash:
            raise ContentMissing(damage)
        cleanup.pop_all()
        return file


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

    if repository:
        # The two folders are named after a hash of the key, in one of several ways.
        store = os.path.join(glob.escape(repository.common_dir), "annex", "objects")
        found = glob.glob(os.path.join(store, "*", "*", glob.escape(key), glob.escape(key)))
        if found:
            return disk.open_regular(found[0])
        path = os.path.join(repository.root, path)
    fetch = ("git", "annex", "get", "--", path)
    raise ContentMissing("it is a git-annex pointer, and the content is not here", fetch)
