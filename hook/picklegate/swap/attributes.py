"""Git attributes: keeping a conversion in Git LFS, and storing a draft as its file would be."""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence

from picklegate.swap.index import Index

FILE_NAME = ".gitattributes"

_IN_LFS = "filter=lfs diff=lfs merge=lfs -text"
# The attributes that decide which bytes git stores for a file.
_FOR_STORING = ("filter", "text", "eol", "crlf", "ident", "working-tree-encoding")
_PREFIXES = {"set": "", "unset": "-", "unspecified": "!"}


def with_lfs_lines(content: bytes, paths: Sequence[str]) -> bytes:
    """The root's attributes file, with lines added that put these paths into Git LFS."""
    if content and not content.endswith(b"\n"):
        content += b"\n"
    lines = [f"{_pattern_for(path)} {_IN_LFS}\n" for path in paths]
    return content + os.fsencode("".join(lines))


def lend(index: Index, lenders: Mapping[str, str]) -> None:
    """Give each draft the attributes of another path, by a line in the draft's own folder.

    `git hash-object --path` would be shorter. But Git LFS takes a file's size from whatever is at
    that path now, and stores only the first kilobyte of the draft if that is small.
    """
    found = index.attributes(list(lenders.values()), _FOR_STORING)
    for draft, lender in lenders.items():
        folder, name = posixpath.split(draft)
        settings = [_setting(attribute, value) for attribute, value in found[lender].items()]
        with open(os.path.join(index.repository.root, folder, FILE_NAME), "ab") as file:
            file.write(os.fsencode(f"/{name} {' '.join(settings)}\n"))


def _setting(attribute: str, value: str) -> str:
    """An answer of `git check-attr`, as an attributes file spells it."""
    if value in _PREFIXES:
        return _PREFIXES[value] + attribute
    return f"{attribute}={value}"


def _pattern_for(path: str) -> str:
    """A pattern for this path alone, since a wider one could move other files into Git LFS."""
    pattern = re.sub(r"[*?[\\]", r"\\\g<0>", path)
    pattern = pattern.replace(" ", "[[:space:]]")
    return "/" + re.sub(r"[\x00-\x1f]", "?", pattern)
