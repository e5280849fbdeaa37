"""fickling's Python for a pickle. It builds a syntax tree and runs nothing.

A few shared values make it take exponential time, so it works in a process that can be stopped.
"""

import ast
import io
import subprocess
import sys
from typing import NamedTuple

from picklegate.core.blobs import Blob

# Far past this, fickling silently stops listing.
_LARGEST_PICKLE = 500_000
_MOST_PICKLES = 20
SECONDS = 10


class Decompiled(NamedTuple):
    source: str | None
    failure: str | None = None


def python_source(blob: Blob, start: int, end: int, number: int) -> Decompiled:
    if number >= _MOST_PICKLES:
        return Decompiled(None, f"only a file's first {_MOST_PICKLES} pickles are tried")
    if end - start > _LARGEST_PICKLE:
        return Decompiled(None, f"it is larger than {_LARGEST_PICKLE:,} bytes")
    command = [sys.executable, "-I", "-c", f"import {__name__} as child; child.main()"]
    data = blob.read_at(start, end - start)
    try:
        done = subprocess.run(command, input=data, capture_output=True, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        return Decompiled(None, f"it did not finish in {SECONDS} seconds")
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return Decompiled(None, last_words[:300] or "it crashed")
    return Decompiled(done.stdout.decode().rstrip())


def main() -> None:
    from fickling.fickle import Pickled

    data = sys.stdin.buffer.read()
    stream = io.BytesIO(data)
    while stream.tell() < len(data):  # a legacy torch file is five pickles
        tree = Pickled.load(stream).ast
        if not tree.body:
            sys.exit("it gave up without a reason")
        sys.stdout.buffer.write(ast.unparse(tree).encode(errors="backslashreplace") + b"\n")
