"""Find code that unpickling a name would run, and that seems to load, import, open or evaluate.

It goes by the spelling of calls, so it only chooses what a person must read. It proves nothing.
"""

import builtins
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from releases import last_name
from source import BODY, Facts

# What an unpickler, or the end of the object's life, runs on an instance that was created bare.
HOOKS = (
    "__new__",
    "__setstate__",
    "__getattr__",
    "__setattr__",
    "__setitem__",
    "__hash__",
    "append",
    "extend",
    "__del__",
)
CONSTRUCTORS = (BODY, "__init__", "__post_init__")
DEPTH = 3  # how many calls are followed from a method
_SUSPECT = re.compile(
    r"""(eval|exec|compile|__import__)$ | (?!json\.|warnings\.)(.*\.)?_?(
        open | loads? | load_(?!state_dict)\w+ | \w*_load | read_\w+ | from_pretrained | from_file
        | import_\w+ | \w*download\w* | urlopen | urlretrieve | system | Popen | check_output
        | rmtree | unlink | mkdir | makedirs | CDLL | instantiate | locate
        | dmatri\w+ | get_matrices
    )$ | (subprocess|shutil)\. | requests\.(get|post) | os\.(?!getpid|fspath)""",
    re.VERBOSE,
)


class Method(NamedTuple):
    owner: str  # the class that defines it, or the function itself
    name: str
    family: list[str]  # the classes in which `self.x` is looked for


class Release:
    """The code of one release of a library."""

    def __init__(self, facts: dict[str, Facts]) -> None:
        self._facts = facts
        self._by_last_name = defaultdict(list)
        for name in facts:
            self._by_last_name[last_name(name)].append(name)

    def hazards(self, name: str, methods: tuple[str, ...]) -> Iterator[tuple[str, str]]:
        """Each suspect method of a name, with the calls that lead from it to the suspect one.

        For example: ("pkg.Model.__setstate__", "self._restore > torch.load").
        """
        family = self._family(name)
        for method in methods:
            for owner in family:
                trail = self._trail(Method(owner, method, family), DEPTH)
                if trail:
                    yield f"{owner}.{method}".rstrip("."), trail

    def _family(self, name: str) -> list[str]:
        """A class and its ancestors in this release."""
        if name not in self._facts:
            return []
        family = [name]
        for member in family:
            for trait in self._facts[member].traits:
                for base in self._meanings(trait, member):
                    if base not in family and "class" in self._facts[base].traits:
                        family.append(base)
        return family

    def _meanings(self, short: str, user: str) -> list[str]:
        """What a name could mean to `user`: a neighbour in its module, or else any of that name."""
        neighbour = f"{user.rpartition('.')[0]}.{short}"
        if neighbour in self._facts and neighbour != user:
            return [neighbour]
        return self._by_last_name.get(short, [])

    def _trail(self, method: Method, depth: int) -> str | None:
        callees = self._facts[method.owner].calls.get(method.name, ())
        for callee in callees:
            if _SUSPECT.match(callee):
                return callee
        if depth == 0:
            return None
        for callee in callees:
            for target in self._targets(callee, method):
                trail = self._trail(target, depth - 1)
                if trail:
                    return f"{callee} > {trail}"
        return None

    def _targets(self, callee: str, caller: Method) -> Iterator[Method]:
        """The code that a call could run. A method of any object but `self` is not followed."""
        receiver, _, short = callee.rpartition(".")
        if receiver in ("self", "cls"):
            for owner in caller.family:
                yield Method(owner, short, caller.family)
        elif not receiver and not hasattr(builtins, short):
            for owner in self._meanings(short, caller.owner):
                for constructor in CONSTRUCTORS:
                    yield Method(owner, constructor, [owner])
