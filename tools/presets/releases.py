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

# Dotted name -> its traits: "class", "function" or "compiled", its ancestors, and what
# source.py notes about it or them.
Definitions = dict[str, set[str]]

LINUX = ("manylinux1_x86_64", "manylinux2010_x86_64", "manylinux2014_x86_64")
LINUX += ("manylinux_2_28_x86_64",)
# These projects' Linux wheels are huge or missing; the others hold the same Python.
MACOS = ("macosx_12_0_arm64", "macosx_14_0_arm64", "macosx_12_0_x86_64")
PLATFORMS = {"torch": MACOS, "xgboost": MACOS, "catboost": MACOS, "deepspeed": ("win_amd64",)}


def download(project: str, version: str, cache: Path) -> Path:
    folder = cache / f"{project}=={version}"
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    pip += ["--ignore-requires-python", f"--dest={folder}", folder.name]
    pip += [f"--platform={tag}" for tag in PLATFORMS.get(project, LINUX)]
    error = b""
    for python in ("3.12", "3.10", "3.6", "3.8"):
        if not any(folder.glob("*.whl")):
            error = subprocess.run([*pip, f"--python-version={python}"], capture_output=True).stderr
    for wheel in folder.glob("*.whl"):
        return wheel
    raise SystemExit(f"could not download {folder.name}:\n{error.decode()}")


def read_wheel(wheel: Path, skip: str) -> dict[str, Facts]:
    """The facts on each name. They are kept beside the wheel, since parsing takes minutes."""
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


def last(name: str) -> str:
    return name.rpartition(".")[2]


def inherit(facts: dict[str, Facts], outside: Definitions) -> Definitions:
    """Give each class its ancestors' traits. Bases are matched by their last name alone."""
    found = {name: set(each.traits) for name, each in facts.items()}
    rebuilders = {
        callee
        for each in facts.values()
        for callee in each.calls.get(source.RETURNED_BY_REDUCE, ())
    }
    classes: Definitions = defaultdict(set)
    for name, traits in (*found.items(), *outside.items()):
        if traits & {"class", "compiled"}:
            classes[last(name)] |= traits - {*source.NOT_INHERITED, "suspect"}
    for name, traits in found.items():
        while new := {more for trait in traits for more in classes.get(trait, ())} - traits:
            traits |= new
        traits.add(last(name))
        if last(name) in rebuilders:
            traits.add("rebuilder")
    return found
