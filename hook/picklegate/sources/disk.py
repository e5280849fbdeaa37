"""Files and folders on disk."""

import errno
import os
import re
import stat
from collections.abc import Iterator

from picklegate.core.blobs import FileBlob
from picklegate.core.errors import NotAFile, Unreadable

# Without O_NONBLOCK, opening a FIFO waits for a writer.
_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


def open_regular(location: str) -> FileBlob:
    descriptor = os.open(location, _FLAGS)
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode):
        return FileBlob(descriptor, status.st_size)
    os.close(descriptor)
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), location)
    raise Unreadable("it is a pipe or a device, not a regular file")


def explain_folder(location: str) -> Exception:
    """Why a folder ended up among the files."""
    if os.path.islink(location):
        return NotAFile("a link to a folder, which is not followed")
    try:
        os.scandir(location).close()
    except OSError as error:
        return error
    return NotAFile("a folder")


def is_annex_link(location: str) -> bool:
    return os.path.islink(location) and "annex/objects/" in os.readlink(location)


def is_absent(location: str) -> bool:
    """Nothing is there, or only a link to nothing. A git-annex link stands for its content."""
    try:
        os.stat(location)
    except OSError as error:
        is_gone = isinstance(error, FileNotFoundError | NotADirectoryError)
        return is_gone and not is_annex_link(location)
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
            if entry.is_dir(follow_symlinks=False):
                pending.append(entry.path)
            else:
                yield entry.path


def as_typed(argument: str) -> str:
    """A path from the command line, where Windows users write backslashes on any system."""
    return argument if os.path.lexists(argument) else argument.replace("\\", "/")


def is_inside(path: str) -> bool:
    return not path.startswith("../") and not os.path.isabs(path)


def relative_path(location: str, root: str) -> str:
    """A path as reports and policies spell it."""
    # After a link, `..` leads out of the link's target, which the text of the path cannot tell.
    if upward := re.match(r"(?s)(.*[/\\])?\.\.(?=[/\\]|\Z)", location):
        location = os.path.realpath(upward[0]) + location[upward.end() :]
    absolute = os.path.abspath(location)
    if not absolute.startswith(os.path.join(root, "")):
        # The root is a real path; the argument may reach it through a link.
        folder, name = os.path.split(absolute)
        real = os.path.join(os.path.realpath(folder), name)
        real = root if os.path.realpath(absolute) == root else real
        absolute = real if real.startswith(root) else absolute
    try:
        return os.path.relpath(absolute, root).replace(os.sep, "/")
    except ValueError:  # on another drive
        return absolute.replace(os.sep, "/")
