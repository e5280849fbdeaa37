"""Git LFS and git-annex pointers, and the local objects that they stand for."""

import os
import re
from contextlib import ExitStack
from typing import NamedTuple

from picklegate.core.blobs import Blob, BytesBlob
from picklegate.core.errors import ContentMissing, NotAFile, Unreadable
from picklegate.sources.disk import open_regular
from picklegate.sources.git.repository import Repository

# git-lfs trims white space first, as Go defines it.
_LFS_START = re.compile(
    rb"[\s\x80-\xe3]*(ext-\d-.*\s+)*version\s+(https://git-lfs\.github\.com/spec/"
    rb"|https://hawser\.github\.com/spec/|http://git-media\.io/v/)"
)
_LFS = r"version \S+\s*\noid sha256:([0-9a-f]{64})\s*\nsize \+?([0-9]{1,19})"
_ANNEX = re.compile(rb"/annex/objects/([A-Z][^/\\\s\0]*--[^/\\\r\n\0]*)\r?(\n|\Z)")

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
    sha256: str | None
    size: int | None
    annex_key: str | None = None


def parse_pointer(head: bytes, size: int) -> Pointer | None:
    """`head` is the first 1024 bytes, which is all that git-lfs looks at."""
    if _LFS_START.match(head):
        text = head.decode(errors="replace").strip()
        if re.search(r"^ext-\d-", text, re.MULTILINE):
            raise Unreadable("a Git LFS extension transforms its content, which hides it")
        match = re.fullmatch(_LFS, text)
        if match is None or size >= 1024:
            raise Unreadable("it is a malformed Git LFS pointer; add the real file again")
        return Pointer(match[1], int(match[2]))
    if size <= 32 * 1024 and (annex := _ANNEX.match(head)) and b"\0" not in head:
        key = os.fsdecode(annex[1])
        digest = re.match(r"SHA256E?-.*?-([0-9a-f]{64})", key)
        return Pointer(digest[1] if digest else None, None, key)
    return None


def is_plainly_other(path: str) -> bool:
    return os.path.splitext(path)[1][1:].lower() in _OTHER_CONTENT.split()


def open_content(stored: Blob, path: str, repository: Repository | None) -> Blob:
    """A file itself, or if it is a pointer, the local object. Takes over closing it."""
    with ExitStack() as cleanup:
        cleanup.enter_context(stored)
        pointer = parse_pointer(stored.read_at(0, 1024), stored.size())
        if pointer:
            return open_local(pointer, path, repository)
        cleanup.pop_all()
        return stored


def open_local(pointer: Pointer, path: str, repository: Repository | None) -> Blob:
    if pointer.annex_key:
        return _open_annexed(pointer.annex_key, path, repository)
    missing = "it is a Git LFS pointer, and the object is not here"
    if repository is None or pointer.sha256 is None:
        raise ContentMissing(missing)
    storage = os.path.expanduser(repository.config.get("lfs.storage") or "lfs")
    oid = pointer.sha256
    try:
        blob = open_regular(
            os.path.join(repository.common_dir, storage, "objects", oid[:2], oid[2:4], oid)
        )
    except FileNotFoundError:
        raise ContentMissing(missing) from None
    if blob.size() != pointer.size or (blob.size() <= _VERIFIED_UP_TO and blob.sha256() != oid):
        blob.close()
        raise ContentMissing("its Git LFS object here is corrupt; `git lfs fsck` sets it aside")
    return blob


def _open_annexed(key: str, path: str, repository: Repository | None) -> Blob:
    import glob

    if repository:
        store, name = glob.escape(repository.common_dir), glob.escape(key)
        for location in glob.iglob(os.path.join(store, "annex", "objects", "*", "*", name, name)):
            return open_regular(location)
    fetch = ("git", "annex", "get", "--", os.path.join(repository.root if repository else "", path))
    raise ContentMissing("it is a git-annex pointer, and the content is not here", fetch)


def content_sha256(head: bytes, size: int) -> str | None:
    """The hash of the content that a pointer stands for, if this is a pointer and it says."""
    try:
        pointer = parse_pointer(head, size)
    except Unreadable:
        return None
    return pointer.sha256 if pointer else None


def link_as_pointer(target: bytes) -> Blob:
    """A git-annex link stands for its content, like the pointer file that it is returned as."""
    if b"annex/objects/" not in target:
        raise NotAFile("a symbolic link")
    return BytesBlob(b"/annex/objects/" + target.rpartition(b"/")[2])
