"""The other paths by which tracked symbolic links lead to tracked files."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from picklegate.core.errors import UserError
from picklegate.sources.view import View

_MOST_HOPS = 64  # more than any system follows
_MOST_NESTED = 500_000


class Alias(NamedTuple):
    path: str
    file: str


def aliases(view: View) -> Iterator[Alias]:
    links = view.links()
    tracked = sorted(view.tracked()) if links else []
    files = set(tracked).difference(links)
    nested = 0
    for link in links:
        pending: list[tuple[str, str, tuple[str, ...]]] = [(link, link, ())]
        while pending:
            path, real, entered = pending.pop()
            target = _resolve(real, links)
            if target in files:
                yield Alias(path, str(target))
            elif target is not None and target not in entered:
                folder = target + "/" if target else ""
                end = bisect_left(tracked, target + "0") if target else None  # `0` follows `/`
                below = tracked[bisect_left(tracked, folder) : end]
                if entered and (nested := nested + len(below)) > _MOST_NESTED:
                    raise UserError(
                        f"{link}: links inside linked folders give files over {_MOST_NESTED:,}"
                        " other paths, too many to hold to the policy; remove some of them"
                    )
                entered += (target,)
                pending += [(f"{path}/{each[len(folder) :]}", each, entered) for each in below]


def _resolve(path: str, links: Mapping[str, str]) -> str | None:
    """Where a path leads, or None if that is out of the repository or round in a circle."""
    done: list[str] = []
    ahead, hops = path.split("/")[::-1], 0
    while ahead:
        part = ahead.pop()
        if part == ".." and not done:
            return None
        if part == "..":
            done.pop()
        elif (target := links.get("/".join([*done, part]))) is not None:
            if (hops := hops + 1) > _MOST_HOPS or target.startswith("/"):
                return None
            ahead += target.split("/")[::-1]
        elif part not in ("", "."):
            done.append(part)
    return "/".join(done)
