"""fickling's Python for a pickle. It builds a syntax tree and runs nothing.

A few shared values make fickling take exponential time, so it works in a child process that can be
stopped. `python_source` is the parent's side, and `main` the child's.
"""

import ast
import io
import re
import subprocess
import sys
from typing import NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.secrets import TOKEN_IN_TEXT

SECONDS = 10
_LARGEST_PICKLE = 500_000  # far past this, fickling silently stops listing
_MOST_PICKLES = 20
_LONGEST_ERROR = 300


class Decompiled(NamedTuple):
    """Either the Python, or why there is none."""

    source: str | None = None
    failure: str | None = None


def python_source(blob: Blob, start: int, end: int, *, pickles_before: int) -> Decompiled:
    """Decompile the pickle that lies from `start` to `end`."""
    if pickles_before >= _MOST_PICKLES:
        return Decompiled(failure=f"only a file's first {_MOST_PICKLES} pickles are tried")
    if end - start > _LARGEST_PICKLE:
        return Decompiled(failure=f"it is larger than {_LARGEST_PICKLE:,} bytes")
    # With -I, the child imports nothing from the current folder, which may be a stranger's.
    command = [sys.executable, "-I", "-c", f"import {__name__} as child; child.main()"]
    data = blob.read_at(start, end - start)
    try:
        child = subprocess.run(command, input=data, capture_output=True, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        return Decompiled(failure=f"it did not finish in {SECONDS} seconds")
    if child.returncode:
        errors = _masked(child.stderr)
        last_line = errors.rpartition("\n")[2]
        return Decompiled(failure=last_line[:_LONGEST_ERROR] or "it crashed")
    return Decompiled(source=_masked(child.stdout))


def _masked(output: bytes) -> str:
    """What the child wrote, without any token that the pickle holds."""
    return re.sub(TOKEN_IN_TEXT, "<HUB_TOKEN>", output.decode(errors="replace").rstrip())


def main() -> None:
    """Read pickles from standard input, and write their Python to standard output."""
    from fickling.fickle import Pickled

    data = sys.stdin.buffer.read()
    stream = io.BytesIO(data)
    while stream.tell() < len(data):  # a legacy torch file is five pickles
        tree = Pickled.load(stream).ast
        if not tree.body:
            sys.exit("it gave up without a reason")
        source = ast.unparse(tree) + "\n"
        sys.stdout.buffer.write(source.encode(errors="backslashreplace"))
