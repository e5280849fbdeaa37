"""Git LFS and git-annex pointers, and the local objects that they stand for.

Promise: whatever git-lfs could take for a pointer is never judged as harmless text. It is resolved
to its object, or it is unreadable. A local LFS object must have the pointer's size, and up to
32 MiB its hash too. A git-annex object is taken on trust.

    version https://git-lfs.github.com/spec/v1          /annex/objects/SHA256E-s12--HASH.pt
    oid sha256:HASH
    size 12
"""

import os
import re
from contextlib import ExitStack
from typing import NamedTuple

from picklegate.core.blobs import Blob, BytesBlob
from picklegate.core.errors import ContentMissing, NotAFile, Unreadable
from picklegate.sources.disk import open_regular
from picklegate.sources.git.repository import Repository

HEAD_SIZE = 1024  # git-lfs looks no further into a file

_LFS_START = re.compile(
    rb"[\s\x80-\xe3]*"  # git-lfs trims white space first, which for Go includes Unicode's
    rb"(ext-\d-.*\s+)*"  # it accepts lines about extensions ahead of the version
    rb"version\s+"
    rb"(https://git-lfs\.github\.com/spec/|https://hawser\.github\.com/spec/|http://git-media\.io/v/)"
)
_LFS_POINTER = r"version \S+\s*\noid sha256:(?P<oid>[0-9a-f]{64})\s*\nsize \+?(?P<size>[0-9]{1,19})"
_ANNEX_POINTER = re.compile(rb"/annex/objects/(?P<key>[A-Z][^/\\\s\0]*--[^/\\\r\n\0]*)\r?(\n|\Z)")
_SHA256_IN_ANNEX_KEY = r"SHA256E?-.*?-([0-9a-f]{64})"
_LARGEST_ANNEX_POINTER = 32 << 10

# Hashing a larger object would cost far more than reading its pickles.
_VERIFIED_UP_TO = 32 << 20

# A pointer has no content to decide by. These suffixes are never used for pickles or archives.
_OTHER_CONTENT = """
    png jpg jpeg gif bmp tif tiff webp ico svg heic avif psd exr pdf
    wav mp3 flac ogg opus m4a aac mp4 m4v mov avi mkv webm ttf otf woff woff2
    parquet arrow feather avro orc csv tsv json jsonl txt md rst html ipynb
    py pyi c h cpp js ts css toml yaml yml
    safetensors gguf ggml onnx tflite
"""


class Pointer(NamedTuple):
    """A Git LFS pointer has a hash and a size. A git-annex one has a key, which may hold a hash."""

    sha256: str | None
    size: int | None
    annex_key: str | None = None


def parse_pointer(head: bytes, size: int) -> Pointer | None:
    """The pointer in a file of `size` bytes, whose first HEAD_SIZE are `head`, if it is one."""
    if _LFS_START.match(head):
        return _parse_lfs_pointer(head, size)
    annex = _ANNEX_POINTER.match(head)
    if annex is None or size > _LARGEST_ANNEX_POINTER or b"\0" in head:
        return None
    key = os.fsdecode(annex["key"])
    digest = re.match(_SHA256_IN_ANNEX_KEY, key)
    return Pointer(sha256=digest[1] if digest else None, size=None, annex_key=key)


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
    return BytesBlob(b"/annex/objects/" + key)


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
    if pointer.annex_key:
        return _open_annex_object(pointer.annex_key, path, repository)
    return _open_lfs_object(pointer, repository)


def lfs_store(repository: Repository) -> str:
    """The folder in which git-lfs keeps its objects. Like git-lfs, this does not expand `~`."""
    return os.path.join(repository.common_dir, repository.config.get("lfs.storage") or "lfs")


def lfs_object_location(repository: Repository, sha256: str) -> str:
    return os.path.join(lfs_store(repository), "objects", sha256[:2], sha256[2:4], sha256)


def _open_lfs_object(pointer: Pointer, repository: Repository | None) -> Blob:
    missing = "it is a Git LFS pointer, and the object is not here"
    if repository is None or pointer.sha256 is None:
        raise ContentMissing(missing)
    try:
        blob = open_regular(lfs_object_location(repository, pointer.sha256))
    except FileNotFoundError:
        raise ContentMissing(missing) from None

    is_sound = blob.size() == pointer.size
    if is_sound and blob.size() <= _VERIFIED_UP_TO:
        is_sound = blob.sha256() == pointer.sha256
    if not is_sound:
        blob.close()
        raise ContentMissing("its Git LFS object here is corrupt; `git lfs fsck` sets it aside")
    return blob


def _open_annex_object(key: str, path: str, repository: Repository | None) -> Blob:
    import glob

    location = path
    if repository:
        # The two folders are named after a hash of the key, in one of several ways.
        store = os.path.join(glob.escape(repository.common_dir), "annex", "objects")
        found = glob.glob(os.path.join(store, "*", "*", glob.escape(key), glob.escape(key)))
        if found:
            return open_regular(found[0])
        location = os.path.join(repository.root, path)
    fetch = ("git", "annex", "get", "--", location)
    raise ContentMissing("it is a git-annex pointer, and the content is not here", fetch)
