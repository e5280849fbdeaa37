"""Fetch a release's wheel and list what it defines, without installing or importing it."""

import hashlib
import json
import re
import subprocess
import sys
import zipfile
from collections import defaultdict
from pathlib import Path

import source
from source import Facts

# The traits of each dotted name: "class", "function" or "compiled", the last names of its
# ancestors, and what source.py notes about it or about them.
Definitions = dict[str, set[str]]

LINUX = (
    "manylinux1_x86_64",
    "manylinux2010_x86_64",
    "manylinux2014_x86_64",
    "manylinux_2_28_x86_64",
)
MACOS = ("macosx_12_0_arm64", "macosx_14_0_arm64", "macosx_12_0_x86_64")
# These projects' Linux wheels are huge or missing. The others hold the same Python.
PLATFORMS = {"torch": MACOS, "xgboost": MACOS, "catboost": MACOS, "deepspeed": ("win_amd64",)}
# An old release has wheels only for an old Python.
PYTHONS = ("3.12", "3.10", "3.6", "3.8")

_NOT_INHERITED = {"members", "suspect"}


def download(project: str, version: str, cache: Path) -> Path:
    """A release's wheel, which is fetched unless the cache has it."""
    requirement = f"{project}=={version}"
    folder = cache / requirement
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    pip += ["--ignore-requires-python", f"--dest={folder}", requirement]
    pip += [f"--platform={tag}" for tag in PLATFORMS.get(project, LINUX)]
    error = b""
    for python in PYTHONS:
        if not any(folder.glob("*.whl")):
            error = subprocess.run([*pip, f"--python-version={python}"], capture_output=True).stderr
    wheel = next(folder.glob("*.whl"), None)
    if wheel is None:
        raise SystemExit(f"could not download {requirement}:\n{error.decode()}")
    return wheel


def read_wheel(wheel: Path, skip: str) -> dict[str, Facts]:
    """The facts on each name, except in modules that match the pattern `skip`.

    They are kept beside the wheel until source.py changes, since parsing takes minutes.
    """
    key = hashlib.sha256(Path(source.__file__).read_bytes() + skip.encode()).hexdigest()[:12]
    kept = wheel.with_name(f"{key}.json")
    if not kept.exists():
        kept.write_text(json.dumps(_parse(wheel, skip)), "utf-8")
    return {name: Facts(*row) for name, row in json.loads(kept.read_text("utf-8")).items()}


def _parse(wheel: Path, skip: str) -> dict[str, Facts]:
    found: dict[str, Facts] = {}
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.namelist():
            module = member.partition(".")[0].replace("/", ".").removesuffix(".__init__")
            if re.search(skip, module):
                continue
            if member.endswith(".py"):
                found.update(source.read(module, archive.read(member)))
            elif member.endswith(".so"):
                # Cython leaves each class's and function's dotted name in the binary.
                pattern = re.escape(module.encode()) + rb"\.\w+(?=\0)"
                for name in re.findall(pattern, archive.read(member)):
                    found.setdefault(name.decode(), Facts([], {})).traits.append("compiled")
    return found


def last_name(dotted: str) -> str:
    return dotted.rpartition(".")[2]


def inherit(facts: dict[str, Facts], outside: Definitions) -> Definitions:
    """Give each class its ancestors' traits. Bases are matched by their last name alone.

    `outside` holds the bases that another library defines. Whatever some `__reduce__` returns to
    be called also gets the trait "rebuilder".
    """
    definitions = {name: set(each.traits) for name, each in facts.items()}
    rebuilders = set()
    for each in facts.values():
        rebuilders.update(each.calls.get(source.RETURNED_BY_REDUCE, ()))

    inheritable: Definitions = defaultdict(set)
    for name, traits in (*definitions.items(), *outside.items()):
        if traits & {"class", "compiled"}:
            inheritable[last_name(name)] |= traits - _NOT_INHERITED

    for name, traits in definitions.items():
        pending = list(traits)
        while pending:
            inherited = inheritable.get(pending.pop(), set()) - traits
            traits |= inherited
            pending += inherited
        traits.add(last_name(name))  # so that `*:Module` takes `Module` itself
        if last_name(name) in rebuilders:
            traits.add("rebuilder")
    return definitions
