"""Open, list and name files on disk.

Promise: only regular files are read, and opening never blocks. A walk follows no link to a folder,
and drops nothing but `.git`. The path given to a file is the one that a loader would open.
"""

import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator

from picklegate.core.blobs import FileBlob
from picklegate.core.errors import Unreadable

# Without O_NONBLOCK, opening a FIFO waits for a writer.
_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)

_JUNCTION = 0xA0000003  # `stat.IO_REPARSE_TAG_MOUNT_POINT`, which only Windows has

_UP_TO_LAST_PARENT = r"(?s)(.*[/\\])?\.\.(?=[/\\]|\Z)"  # `a/../b/..` in `a/../b/../c`


def open_regular(location: str) -> FileBlob:
    """Raises OSError for a folder, and Unreadable for anything else that is no regular file."""
    descriptor = os.open(location, _FLAGS)
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode):
        return FileBlob(descriptor, status.st_size)
    os.close(descriptor)
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), location)
    raise Unreadable("it is a pipe or a device, not a regular file")


def hash_of(chunks: Iterable[bytes], algorithm: str) -> str:
    import hashlib

    digest = hashlib.new(algorithm, usedforsecurity=False)  # or some systems refuse DVC's MD5
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def is_same_file(location: str, other: str) -> bool:
    """Whether both exist and are one. Only the file system knows which spellings it equates."""
    try:
        return os.path.samefile(location, other)
    except (OSError, ValueError):
        return False


def is_link(location: str) -> bool:
    """Whether this is a symbolic link, or one of the junctions that link folders on Windows."""
    try:
        status = os.lstat(location)
    except (OSError, ValueError):
        return False
    return stat.S_ISLNK(status.st_mode) or getattr(status, "st_reparse_tag", 0) == _JUNCTION


def is_annex_link(location: str) -> bool:
    return os.path.islink(location) and "annex/objects/" in os.readlink(location)


def is_absent(location: str) -> bool:
    """Whether nothing is there, or only a link to nothing. A git-annex link counts as a file."""
    try:
        os.stat(location)
    except (FileNotFoundError, NotADirectoryError):
        return not is_annex_link(location)
    except OSError as error:
        # Windows says this of a name that no file can have, such as `*.pt`. After any other
        # error something may be there, and opening it will give the cause.
        return error.errno == errno.EINVAL
    return False


def walk(folder: str) -> Iterator[str]:
    """Everything below a folder. One that cannot be listed is yielded itself, to fail by name."""
    pending = [folder]
    while pending:
        current = pending.pop()
        try:
            with os.scandir(current) as listing:
                entries = [entry for entry in listing if entry.name != ".git"]
        except OSError:
            yield current
            continue
        for entry in entries:
            if entry.is_dir(follow_symlinks=False) and not is_link(entry.path):
                pending.append(entry.path)
            else:
                yield entry.path


def with_parents(absolute: str) -> Iterator[str]:
    """For `/a/b`, these are `/a/b`, `/a` and `/`."""
    yield absolute
    while os.path.dirname(absolute) != absolute:
        absolute = os.path.dirname(absolute)
        yield absolute


def folders_above(path: str) -> Iterator[str]:
    """For the path `a/b/c`, these are `a/b`, `a` and the root, which is the empty string."""
    while path:
        path = path.rpartition("/")[0]
        yield path


def as_typed(argument: str) -> str:
    """A path from the command line, where Windows users write backslashes on any system."""
    if os.path.lexists(argument):
        return argument
    return argument.replace("\\", "/")


def is_inside(path: str) -> bool:
    """Whether a path from `relative_path` lies below the root."""
    return path.partition("/")[0] != ".." and not os.path.isabs(path)


def relative_path(location: str, root: str) -> str:
    """A path as reports and policies spell it: from the root, and with `/` on every system."""
    # `..` is resolved on disk. With `latest -> runs/7`, `latest/../m.pkl` is `runs/m.pkl`.
    if ".." in location and (upward := re.match(_UP_TO_LAST_PARENT, location)):
        location = os.path.realpath(upward[0]) + location[upward.end() :]
    absolute = os.path.abspath(location)
    if not absolute.startswith(os.path.join(root, "")):
        absolute = _respelled_from(root, absolute)
    try:
        path = os.path.relpath(absolute, root)
    except ValueError:  # it is on another drive
        path = absolute
    return path.replace(os.sep, "/")


def _respelled_from(root: str, absolute: str) -> str:
    """Respell a location that reaches the root by another name: a link, or another case."""
    folder, name = os.path.split(absolute)
    for spelling in (absolute, os.path.join(os.path.realpath(folder), name)):
        for above in with_parents(spelling):
            if is_same_file(above, root):
                return os.path.join(root, os.path.relpath(spelling, above))
    return absolute
