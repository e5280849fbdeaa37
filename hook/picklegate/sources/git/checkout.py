"""Files as a checkout would rewrite them.

`.gitattributes` can re-encode a blob, or shift its bytes by expanding `$Id$` or line ends, so that
what a loader opens is not what git records.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from picklegate.core.errors import ContentMissing, NotAFile, Unreadable
from picklegate.sources.disk_view import DiskView
from picklegate.sources.git.repository import SYMLINK
from picklegate.sources.git.view import GitView

_ATTRIBUTES = ("working-tree-encoding", "ident", "eol", "text")
_OFF = ("unspecified", "unset")


class _Checkout(DiskView):
    def __init__(self, folder: str, recorded: GitView) -> None:
        super().__init__(folder)
        self._recorded = recorded

    def recorded_sha256(self, path: str) -> str | None:
        return self._recorded.sha256(path)


@contextmanager
def rewritten(view: GitView, paths: Sequence[str]) -> Iterator[tuple[DiskView, list[str]]]:
    """Those of the paths that git would rewrite, checked out into a temporary folder."""
    repository = view.repository
    with tempfile.TemporaryDirectory() as scratch:
        folder = os.path.join(scratch, "files")
        os.mkdir(folder)
        # In an empty work tree, git takes the attributes from the index.
        environment = {"GIT_DIR": repository.git_dir, "GIT_WORK_TREE": folder}

        # No filter may run: it could use the network, or be a script from the change itself.
        drivers = {key.rpartition(".")[0] for key in repository.config if key.startswith("filter.")}
        settings = ("smudge=", "process=", "required=false")
        options = ["-C", folder, "-c", "core.splitIndex=false"]
        options += [w for each in drivers for off in settings for w in ("-c", f"{each}.{off}")]

        def git(*arguments: str, names: Iterable[str] = ()) -> str:
            stdin = b"".join(os.fsencode(name) + b"\0" for name in names)
            done = repository.attempt(*options, *arguments, stdin=stdin, environment=environment)
            return repository.output_of(arguments[0], done)

        def build_index() -> None:
            """A sparse checkout's index would hide files, and their attributes too."""
            environment["GIT_INDEX_FILE"] = os.path.join(scratch, "index")
            options.extend(["-c", "core.sparseCheckout=false"])
            # `read-tree` is faster, but in older gits it wants every blob of a partial clone.
            if view.commit and not repository.promisor:
                git("read-tree", view.commit)
            else:
                entries = (f"{' '.join(view.listing[path])}\t{path}" for path in view.tracked())
                git("update-index", "-z", "--index-info", names=entries)

        if view.commit:
            build_index()
        values = git("check-attr", "--cached", "--stdin", "-z", *_ATTRIBUTES, names=paths)
        rows = zip(*[iter(values.split("\0")[2::3])] * len(_ATTRIBUTES), strict=True)
        chosen = [path for path, row in zip(paths, rows, strict=True) if _changes(view, path, *row)]
        if chosen and not view.commit:
            build_index()
        if chosen:
            git("checkout-index", "--stdin", "-z", names=chosen)
        yield _Checkout(folder, view), chosen


def _changes(view: GitView, path: str, encoding: str, ident: str, eol: str, text: str) -> bool:
    if encoding in _OFF and ident != "set" and (eol != "crlf" or text == "unset"):
        return False
    try:
        with view.open(path) as blob:
            head = blob.read_at(0, 1024)
    except (ContentMissing, NotAFile, Unreadable):
        return False
    if view.listing[path].mode == SYMLINK:
        return False
    return encoding not in _OFF or ident == "set" or text != "auto" or b"\0" not in head
