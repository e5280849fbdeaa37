"""The presets, which are text files of exact names.

A name alone may be stored and, if it is a class, created bare and given its state. Marks after it
say what else its library does with it:

    called      it is called with arguments
    takes=0,2   it is handed a global in these positions, which it keeps or creates bare
    calls=0     it is handed a global in these positions, which it calls: one of its own library's
    sealed      what it makes is never given state or appended to
    effects     calling it has effects, so it may not be stored either

A line `# With: OTHER...` near the top names the presets that come with it.
"""

import os
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

DEFAULTS = ("python", "torch", "numpy")

_FOLDER = os.path.join(os.path.dirname(__file__), "presets")


class Marks(NamedTuple):
    called: bool
    takes: tuple[int, ...]
    calls: tuple[int, ...]
    sealed: bool
    effects: bool


class Preset(NamedTuple):
    description: str
    globals: dict[str, str]  # each with its marks, as the file spells them


@cache
def names() -> list[str]:
    return sorted(file[:-4] for file in os.listdir(_FOLDER) if file.endswith(".txt"))


@cache
def preset(name: str) -> Preset:
    heading, *lines = _lines(name)
    rows = (line.partition(" ")[::2] for line in lines if line and line[0] != "#")
    return Preset(heading.removeprefix("# "), dict(rows))


def with_companions(chosen: Iterable[str]) -> tuple[str, ...]:
    listed = list(chosen)
    lines = (line for each in listed for line in _lines(each)[:20] if line.startswith("# With:"))
    return tuple(dict.fromkeys([*listed, *(name for line in lines for name in line.split()[2:])]))


@cache
def _lines(name: str) -> list[str]:
    with open(os.path.join(_FOLDER, name + ".txt"), encoding="utf-8") as file:
        return file.read().splitlines()


def presets_with(name: str, among: Iterable[str] | None = None) -> list[str]:
    return [each for each in (names() if among is None else among) if name in preset(each).globals]


def marks(name: str, among: Iterable[str] | None = None) -> Marks | None:
    """The marks that some presets give a name, or None if none of them has it."""
    spelled = [preset(each).globals[name] for each in presets_with(name, among)]
    if not spelled:
        return None
    words = dict(word.partition("=")[::2] for word in " ".join(spelled).split())

    def positions(key: str) -> tuple[int, ...]:
        return tuple(map(int, words[key].split(","))) if key in words else ()

    return Marks(
        "called" in words,
        positions("takes"),
        positions("calls"),
        "sealed" in words,
        "effects" in words,
    )
