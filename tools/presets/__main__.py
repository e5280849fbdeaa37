"""Regenerate the libraries' presets from recipes.toml. Needs Python 3.11 or later.

It downloads each release's wheel, reads it without importing it, and derives the marks. It fails on
code that unpickling would run and that seems to load or evaluate something, until the recipe drops
that name or lists the method under `reviewed`. It goes by the spelling of calls, so read the diff.

A recipe with `modules`, or with objects in samples.py, needs the real libraries too. They are
installed in the cache, which takes gigabytes, unless `--python` has them.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import venv
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import files
import marks
import tomllib
from marks import Marked
from patterns import expand
from recipe import Derived, Sources, canonical, derive
from samples import SAMPLES

HERE = Path(__file__).resolve().parent
CONFIG = tomllib.loads((HERE / "recipes.toml").read_text("utf-8"))
RECIPES = CONFIG["presets"]
PINS = CONFIG["install"].split()
DEFAULTS = ("python", "torch", "numpy")  # They are written by hand.


def regenerate(wanted: list[str], cache: Path, python: Path | None) -> list[str]:
    """Write the presets' files, and return the problems that someone must look at."""
    # A preset needs the traits of the one that it extends, which comes before it in the recipes.
    needed = linked(wanted, "extends")
    observed = observe(needed, cache, python)
    sources = Sources(observed["names"], cache, CONFIG["skip"])
    derived: dict[str, Derived] = {}
    for preset, recipe in RECIPES.items():
        if preset in needed:
            outside = {}
            if "extends" in recipe:
                outside = derived[recipe["extends"]].traits
            derived[preset] = derive(recipe, sources, outside)

    presets = {preset: files.read(preset) for preset in RECIPES}
    presets.update({preset: derived[preset].marked for preset in wanted})
    share_marks(presets)
    problems = []
    for preset in wanted:
        _, *brings = linked([preset], "with")
        files.write(preset, RECIPES[preset], presets[preset], brings, PINS)
        allowed = {name: each for one in (preset, *brings) for name, each in presets[one].items()}
        found = [*derived[preset].problems, *check(observed["samples"].get(preset, {}), allowed)]
        problems += [f"{preset}: {problem}" for problem in found]
    return problems


def linked(presets: Iterable[str], key: str) -> list[str]:
    """These presets, then those that their recipes name under a key, and so on."""
    found = list(presets)
    for preset in found:
        for other in RECIPES[preset].get(key, "").split():
            if other not in found:
                found.append(other)
    return found


def observe(presets: list[str], cache: Path, python: Path | None) -> Any:
    """What installed.py learns from the real libraries, for those presets that need them."""
    modules = [module for each in presets for module in expand(RECIPES[each].get("modules", ""))]
    samples = [preset for preset in presets if preset in SAMPLES]
    if not modules and not samples:
        return {"names": {}, "samples": {}}
    command = [python or install(cache), "-W", "ignore", HERE / "installed.py"]
    command += ["--modules", *modules, "--samples", *samples]
    return json.loads(subprocess.check_output(command))


def install(cache: Path) -> Path:
    """Install the pinned libraries in an environment of their own, and return its Python."""
    python = cache / "venv" / "bin" / "python"
    if not python.exists():
        venv.create(cache / "venv", with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *PINS], check=True)
    return python


def share_marks(presets: dict[str, Marked]) -> None:
    """Give a name the same marks everywhere, so that its verdict is the same on any preset."""
    shared: Marked = defaultdict(set)
    for marked in presets.values():
        for name in marked:
            shared[name] |= marked[name]
            marked[name] = shared[name]


def check(sample: dict[str, list[str]], allowed: Marked) -> Iterator[str]:
    """Why a preset's real objects would fail on it."""
    # The judge follows `getattr` to the name that it fetches, as usage.py does.
    taken_care_of = {"builtins.getattr"}.union(*map(files.read, DEFAULTS))
    for spelled, uses in sample.items():
        name = canonical(spelled)
        if name in allowed:
            for use in marks.forbidden_uses(uses, allowed[name]):
                yield f"a sample's use of {name} is `{use}`, against its marks"
        elif name not in taken_care_of:
            yield f"a sample needs {name}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python tools/presets", description=__doc__)
    parser.add_argument("presets", nargs="*", metavar="PRESET", help="by default, all of them")
    parser.add_argument("--cache", type=Path, help="keep wheels and the environment in this folder")
    parser.add_argument("--python", type=Path, help="a Python that has the libraries installed")
    options = parser.parse_args()
    for preset in options.presets:
        if preset not in RECIPES:
            parser.error(f"recipes.toml has no [presets.{preset}]")

    warnings.simplefilter("ignore")  # Parsing old source warns of its escapes.
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(options.cache or scratch).resolve()
        problems = regenerate(options.presets or list(RECIPES), cache, options.python)
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
