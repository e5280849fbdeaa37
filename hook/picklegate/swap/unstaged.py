"""Refusing to act on a file whose staged and working copies differ."""

import os
from collections.abc import Iterable

from picklegate.core.errors import Refused
from picklegate.shell import Shell
from picklegate.swap.index import Index

_MOST_NAMED = 10


def refuse_unstaged_edits(
    index: Index, shell: Shell, *, checkpoints: Iterable[str], settings: Iterable[str]
) -> None:
    """What is staged will be committed, but what is on disk would be changed and staged.

    `settings` are the policy and `.gitattributes`, where any unstaged edit would be staged unasked.
    A checkpoint is let through if it has no staged change to lose, as after a refused `commit -a`.
    """
    differing = [path for path in checkpoints if index.has_staged_changes(path)]
    differing = [path for path in (*differing, *settings) if index.has_unstaged_changes(path)]
    differing = list(dict.fromkeys(differing))
    if differing:
        command = shell.git("add", path=differing[0])
        raise Refused(
            *(f"{path}: its staged and working copies differ" for path in differing[:_MOST_NAMED]),
            f"nothing was changed; undo the edits, or stage them: {command}",
        )


def refuse_hidden_edits(index: Index, shell: Shell, paths: Iterable[str]) -> None:
    """Git does not look at a file that is marked so, and any private edit would be staged.

    A file that a sparse checkout leaves out has the same mark, but can have no edits.
    """
    for path in paths:
        if index.hides_changes(path) and os.path.lexists(os.path.join(index.repository.root, path)):
            raise Refused(
                f"{path} is marked skip-worktree or assume-unchanged, so nothing was changed;"
                " clear both marks:",
                f"{shell.git('update-index', '--no-skip-worktree', path=path)}",
                f"{shell.git('update-index', '--no-assume-unchanged', path=path)}",
            )
