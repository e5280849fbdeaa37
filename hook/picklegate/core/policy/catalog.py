"""The presets, which are text files of exact names."""

import os
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

DEFAULTS = ("python", "torch", "numpy")

_FOLDER = os.path.join(os.path.dirname(__file__), "presets")


class Preset(NamedTuple):
    name: str
    description: str
    globals: frozenset[str]
    state_only: frozenset[str]


@cache
def presets() -> dict[str, Preset]:
    found = (_read(file) for file in sorted(os.listdir(_FOLDER)) if file.endswith(".txt"))
    return {preset.name: preset for preset in found}


def _read(file_name: str) -> Preset:
    with open(os.path.join(_FOLDER, file_name), encoding="utf-8") as file:
        heading, *lines = file.read().splitlines()
    rows = [line.partition(" ") for line in lines if line and line[0] != "#"]
    return Preset(
        file_name.removesuffix(".txt"),
        heading.removeprefix("# "),
        frozenset(row[0] for row in rows),
        frozenset(row[0] for row in rows if row[2] == "state-only"),
    )


@cache
def state_only() -> frozenset[str]:
    return frozenset().union(*(preset.state_only for preset in presets().values()))


def presets_with(name: str, among: Iterable[str] | None = None) -> list[str]:
    known = presets()
    return [each for each in (known if among is None else among) if name in known[each].globals]
