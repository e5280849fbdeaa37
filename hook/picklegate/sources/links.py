"""The other paths that tracked symbolic links give to the repository's files.

Promise: if a checkout can open one of its files through a tracked link, `aliases` yields that
path, or a path above it as unresolved. Links are resolved from what git records and never from
the disk, so every clone gets the same answer. With these links:

    release -> view
    view/best.pt -> ../runs/7.pt
    view/data -> /mnt/data

`view/best.pt` and `release/best.pt` are aliases of `runs/7.pt`. `view/data` and `release/data`
are unresolved: whether they come back into the repository depends on where a clone lies. So is a
path that goes round in a circle, as into a folder that links to itself and has endless paths.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from picklegate.core.errors import UserError

_MOST_HOPS = 64  # more than any system follows
_MOST_NESTED = 500_000

# A backslash separates folders on Windows only, so such a target has no one meaning either.
_DEPENDS_ON_THE_MACHINE = r"^/|^[A-Za-z]:/|\\"


class Alias(NamedTuple):
    path: str
    file: str | None  # None if the path is unresolved


def aliases(links: Mapping[str, str], paths: Iterable[str]) -> Iterator[Alias]:
    """Follow each link to the files among `paths`. `links` gives each link's target."""
    sorted_paths = sorted(paths)
    files = set(sorted_paths).difference(links)
    nested_count = 0
    for link in links:
        # Each is an alias, the file or link that it has reached, and the linked folders on the way.
        pending: list[tuple[str, str, tuple[str, ...]]] = [(link, link, ())]
        while pending:
            alias, reached, entered = pending.pop()
            target = resolve(reached, links)
            if target is None or target in entered:
                yield Alias(alias, None)
            elif target in files:
                yield Alias(alias, target)
            else:
                for name, path in _below(target, sorted_paths):
                    pending.append((f"{alias}/{name}", path, (*entered, target)))
                    if entered:
                        nested_count += 1
            if nested_count > _MOST_NESTED:
                raise UserError(
                    f"{link}: links inside linked folders give files over {_MOST_NESTED:,}"
                    " other paths, too many to hold to the policy; remove some of them"
                )


def _below(folder: str, sorted_paths: list[str]) -> list[tuple[str, str]]:
    """The paths below a folder, each as counted from that folder and from the root."""
    if not folder:
        return [(path, path) for path in sorted_paths]
    start = bisect_left(sorted_paths, folder + "/")
    end = bisect_left(sorted_paths, folder + "0")  # `0` is the character after `/`
    return [(path.removeprefix(folder + "/"), path) for path in sorted_paths[start:end]]


def resolve(path: str, links: Mapping[str, str]) -> str | None:
    """Where a path leads, one name at a time as the system would go. The root is ""."""
    reached: list[str] = []
    ahead = path.split("/")
    hops = 0
    while ahead:
        name = ahead.pop(0)
        if name in ("", "."):
            continue
        if name == "..":
            if not reached:
                return None
            reached.pop()
            continue

        target = links.get("/".join([*reached, name]))
        if target is None:
            reached.append(name)
            continue
        hops += 1
        if hops > _MOST_HOPS or re.search(_DEPENDS_ON_THE_MACHINE, target):
            return None
        ahead = target.split("/") + ahead
    return "/".join(reached)
