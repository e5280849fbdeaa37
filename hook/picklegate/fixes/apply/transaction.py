"""Changes to the work tree and the index that are made all together, or not at all."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from picklegate.convert.safetensors.write import signals_as_interrupts
from picklegate.core.errors import UserError
from picklegate.sources.git.repository import Repository


class Transaction:
    """Each step first notes how to undo itself, by renames, which work on a full disk."""

    def __init__(self, repository: Repository, scratch: str, undo: ExitStack) -> None:
        self._repository, self._scratch, self._undo = repository, scratch, undo

    def new_folder(self) -> str:
        return tempfile.mkdtemp(dir=self._scratch)

    def will_edit(self, location: str) -> None:
        """Keep a small file as it is now."""
        if os.path.exists(location):
            copy = shutil.copy2(location, self.new_folder())
            self._on_failure(partial(shutil.move, copy, os.path.realpath(location)))
        else:
            self._make_folders(os.path.dirname(location))
            self._on_failure(partial(os.unlink, location))

    def move(self, source: str, target: str) -> None:
        """`target` must not exist."""

        def move_back() -> None:
            # Across file systems a move is a copy, which may have been cut short.
            os.unlink(target) if os.path.lexists(source) else shutil.move(target, source)

        self._make_folders(os.path.dirname(target))
        self._on_failure(move_back)
        shutil.move(source, target)

    def stage(self, paths: Sequence[str]) -> None:
        """Make the index say what the disk does about these paths. This is the last step."""
        git = self._repository
        index = os.path.join(git.root, git.run("rev-parse", "--git-path", "index").rstrip("\n"))
        lock, draft = index + ".lock", os.path.join(self.new_folder(), "index")
        try:
            open(lock, "xb").close()
        except FileExistsError:
            raise UserError(
                f"{lock} exists; wait for the git that is running, or remove it"
            ) from None
        self._on_failure(partial(os.unlink, lock))
        # Git works on a copy, so that stopping it at any moment leaves nothing behind.
        if os.path.exists(index):
            shutil.copy2(index, draft)
        done = git.attempt(
            *("update-index", "--add", "--remove", "-z", "--stdin"),
            stdin=b"".join(os.fsencode(path) + b"\0" for path in paths),
            environment={"GIT_INDEX_FILE": draft},
        )
        if done.returncode:
            raise UserError(f"git cannot stage the result: {os.fsdecode(done.stderr).strip()}")
        self.will_edit(index)
        shutil.move(draft, lock)
        os.replace(lock, index)

    def _make_folders(self, folder: str) -> None:
        if not os.path.isdir(folder):
            self._make_folders(os.path.dirname(folder))
            self._on_failure(partial(os.rmdir, folder))
            os.mkdir(folder)

    def _on_failure(self, step: Callable[[], object]) -> None:
        def attempt() -> None:
            with suppress(FileNotFoundError):  # the step itself was not reached
                step()

        self._undo.callback(attempt)


@contextmanager
def transaction(repository: Repository) -> Iterator[Transaction]:
    try:
        with (
            signals_as_interrupts(),
            tempfile.TemporaryDirectory(prefix="picklegate-", dir=repository.git_dir) as scratch,
            ExitStack() as undo,
        ):
            yield Transaction(repository, scratch, undo)
            undo.pop_all()
    except OSError as error:
        raise UserError(f"cannot write: {error.strerror or error}; nothing was changed") from None
