"""fickling's Python for a pickle. It builds a syntax tree and runs nothing."""

import ast
import contextlib
import io
from typing import NamedTuple

from picklegate.blobs import Blob

# Far past this, fickling takes minutes and silently stops listing.
_LARGEST_PICKLE = 500_000
_MOST_NODES = 1_000_000


class Decompiled(NamedTuple):
    source: str | None
    failure: str | None = None


def decompile(blob: Blob, start: int, end: int) -> Decompiled:
    if end - start > _LARGEST_PICKLE:
        return Decompiled(None, f"it is larger than {_LARGEST_PICKLE:,} bytes")
    from fickling.fickle import Pickled

    stream = io.BytesIO(blob.read_at(start, end - start))
    sources = []
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            while stream.tell() < end - start:  # a legacy torch file is five pickles
                before = stream.tell()
                tree = Pickled.load(stream).ast
                if not tree.body or stream.tell() <= before:
                    return Decompiled(None, "it gave up without a reason")
                if not _is_small(tree):
                    return Decompiled(None, "its shared values would repeat without end")
                sources.append(ast.unparse(tree))
    except Exception as error:  # it raises many kinds on pickles that it does not support
        return Decompiled(None, f"{type(error).__name__}: {error}"[:300])
    return Decompiled("\n".join(sources))


def _is_small(tree: ast.AST) -> bool:
    """A value that is used twice is printed twice, so the tree can be exponential."""
    size = 0
    for node in ast.walk(tree):
        value = getattr(node, "value", None)
        size += 1 + (len(value) // 16 if isinstance(value, str | bytes) else 0)
        if size > _MOST_NODES:
            return False
    return True
