"""Code that unpickling a name would run, and that seems to load, import, open or evaluate.

It goes by the spelling of calls, so it only chooses what to read.
"""

import builtins
import re
from collections import defaultdict
from collections.abc import Iterator

from releases import last
from source import Facts

# What an unpickler, or the end of the object's life, runs on an instance that was created bare.
HOOKS = ("__new__", "__setstate__", "__getattr__", "__setattr__", "__setitem__", "__hash__")
HOOKS += ("append", "extend", "__del__")
CONSTRUCTORS = ("", "__init__", "__post_init__")
DEPTH = 3
_SUSPECT = re.compile(
    r"""(eval|exec|compile|__import__)$ | (?!json\.|warnings\.)(.*\.)?_?(
        open | loads? | load_(?!state_dict)\w+ | \w*_load | read_\w+ | from_pretrained | from_file
        | import_\w+ | \w*download\w* | urlopen | urlretrieve | system | Popen | check_output
        | rmtree | unlink | mkdir | makedirs | CDLL | instantiate | locate
        | dmatri\w+ | get_matrices
    )$ | (subprocess|shutil)\. | requests\.(get|post) | os\.(?!getpid|fspath)""",
    re.VERBOSE,
)


class Release:
    def __init__(self, facts: dict[str, Facts]) -> None:
        self._facts = facts
        self._by_last_name = defaultdict(list)
        for name in facts:
            self._by_last_name[last(name)].append(name)

    def hazards(self, name: str, methods: tuple[str, ...]) -> Iterator[tuple[str, str]]:
        """Each suspect method of a name, with the calls that lead from it to the suspect one."""
        family = self._family(name)
        for method in methods:
            for owner in family:
                if trail := self._trail(owner, method, family, DEPTH):
                    yield f"{owner}.{method}".rstrip("."), trail

    def _family(self, name: str) -> list[str]:
        family = [name] if name in self._facts else []
        for member in family:
            for base in self._facts[member].traits:
                found = (each for each in self._find(base, member) if each not in family)
                family += [each for each in found if "class" in self._facts[each].traits]
        return family

    def _find(self, short: str, near: str) -> list[str]:
        """What a name could mean: a neighbour in the same module, or else any of that name."""
        neighbour = f"{near.rpartition('.')[0]}.{short}"
        is_local = neighbour in self._facts and neighbour != near
        return [neighbour] if is_local else self._by_last_name.get(short, [])

    def _trail(self, owner: str, method: str, family: list[str], depth: int) -> str | None:
        callees = self._facts[owner].calls.get(method, ())
        if suspect := next(filter(_SUSPECT.match, callees), None):
            return suspect
        for callee in callees if depth else ():
            receiver, _, short = callee.rpartition(".")
            if receiver in ("self", "cls"):
                targets = [(each, short, family) for each in family]
            else:
                found = [] if receiver or hasattr(builtins, short) else self._find(short, owner)
                targets = [(each, m, [each]) for each in found for m in CONSTRUCTORS]
            for target in targets:
                if trail := self._trail(*target, depth - 1):
                    return f"{callee} > {trail}"
        return None
