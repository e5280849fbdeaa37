"""The presets: text files with one exact name on each line, followed by its marks.

A name alone may be stored and, if it is a class, created bare. Marks say what else its library
does with it, and any other use is irregular. They hold whether or not the preset is on.

    called       it is called with arguments
    takes=0,2    it is handed a global in these positions, which it keeps or creates bare
    calls=0      it is handed a global in these positions, which it calls

In a library's preset, what a name makes may be given state and items, unless it is marked:

    sealed       what it makes is shared, as an enum's member is, and is never changed
    effects      calling it has effects, so it may not be stored either

The three default presets are closed (docs/audit/guarantees.md), so there everything needs a mark:

    function     it is a function, which may be called and never stored
    codec        its second argument names a codec
    is=array     its kind; `takes=0:array` and `calls=0:array` admit only default names of that kind
    items        what it makes is given items, or appended to
    state        what it makes is given state, which its own code reads
    attributes   what it makes is given state, which becomes its attributes

A line `# With: OTHER...` near the top names the presets that come with this one.

`lists_in` reads the other lists of names that ship as text files.
"""

import os
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import NamedTuple

DEFAULTS = ("python", "torch", "numpy")

_CORE = os.path.dirname(os.path.dirname(__file__))
_COMPANIONS = "# With:"


class Marks(NamedTuple):
    is_default: bool
    kind: str | None
    # By position, the kind of default name that fits there. None stands for any but a function.
    takes: dict[int, str | None]
    calls: dict[int, str | None]
    called: bool
    sealed: bool
    effects: bool
    function: bool
    codec: bool
    items: bool
    state: bool
    attributes: bool


class Preset(NamedTuple):
    description: str
    globals: dict[str, str]  # each with its marks, as the file spells them


@cache
def names() -> list[str]:
    files = os.listdir(os.path.join(_CORE, "policy", "presets"))
    return sorted(file.removesuffix(".txt") for file in files if file.endswith(".txt"))


@cache
def preset(name: str) -> Preset:
    heading, *lines = _lines_of(f"policy/presets/{name}.txt")
    listed = {}
    for line in lines:
        if line and line[0] != "#":
            dotted, _, spelled_marks = line.partition(" ")
            listed[dotted] = spelled_marks
    return Preset(heading.removeprefix("# "), listed)


def with_companions(chosen: Iterable[str]) -> tuple[str, ...]:
    """The chosen presets, followed by those that they bring."""
    chosen = list(chosen)
    companions = []
    for name in chosen:
        for line in _lines_of(f"policy/presets/{name}.txt"):
            if line.startswith(_COMPANIONS):
                companions += line.removeprefix(_COMPANIONS).split()
    return tuple(dict.fromkeys([*chosen, *companions]))


def presets_with(name: str, among: Iterable[str] | None = None) -> list[str]:
    """The presets that list a canonical name, out of `among` or else out of all."""
    if among is None:
        among = names()
    return [each for each in among if name in preset(each).globals]


def marks(name: str, look_first: Iterable[str] = ()) -> Marks | None:
    """A canonical name's marks, or None if no preset has it.

    A name has the same marks in every preset, so `look_first` only spares reading the others.
    """
    found = presets_with(name, [*DEFAULTS, *look_first]) or presets_with(name)
    if not found:
        return None
    return _parse_marks(preset(found[0]).globals[name], is_default=found[0] in DEFAULTS)


@lru_cache(maxsize=4096)
def default_marks(name: str) -> Marks | None:
    """The same for a name in the default presets. It reads no other preset."""
    return marks(name) if presets_with(name, DEFAULTS) else None


@cache
def _parse_marks(spelled: str, *, is_default: bool) -> Marks:
    words = {}
    for word in spelled.split():
        mark, _, value = word.partition("=")
        words[mark] = value
    return Marks(
        is_default=is_default,
        kind=words.get("is"),
        takes=_parse_positions(words.get("takes")),
        calls=_parse_positions(words.get("calls")),
        called="called" in words or "function" in words,
        sealed="sealed" in words,
        effects="effects" in words,
        function="function" in words,
        codec="codec" in words,
        items="items" in words,
        state="state" in words,
        attributes="attributes" in words,
    )


def _parse_positions(spelled: str | None) -> dict[int, str | None]:
    """Turn `0,1:array` into `{0: None, 1: "array"}`."""
    if spelled is None:
        return {}
    kinds = {}
    for part in spelled.split(","):
        position, _, kind = part.partition(":")
        kinds[int(position)] = kind or None
    return kinds


@cache
def _lines_of(path: str) -> list[str]:
    with open(os.path.join(_CORE, path), encoding="utf-8") as file:
        return file.read().splitlines()


@cache
def lists_in(path: str) -> dict[str, set[str]]:
    """The words under each `heading:` of a file in `core`. Any before the first are under ""."""
    words: set[str] = set()
    lists = {"": words}
    for line in _lines_of(path):
        if line.startswith("#"):
            continue
        if line.endswith(":"):
            words = lists.setdefault(line.removesuffix(":"), set())
        else:
            words.update(line.split())
    return lists
