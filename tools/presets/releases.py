"""List what a release defines by reading its wheel, without installing or importing it."""

import ast
import re
import subprocess
import sys
import zipfile
from collections import defaultdict
from pathlib import Path

# Dotted name -> its traits: "class" or "function", its base classes, and its CONSTRUCTORS.
Definitions = dict[str, set[str]]

CONSTRUCTORS = {"__init__", "__post_init__"}
LINUX = ("manylinux1_x86_64", "manylinux2014_x86_64", "manylinux_2_28_x86_64")
# These projects' Linux wheels carry CUDA; the macOS ones hold the same Python.
PLATFORMS = {"torch": ("macosx_12_0_arm64",), "xgboost": ("macosx_12_0_arm64",)}


def download(project: str, version: str, cache: Path) -> Path:
    folder = cache / f"{project}=={version}"
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    pip += ["--ignore-requires-python", f"--dest={folder}", folder.name]
    pip += [f"--platform={tag}" for tag in PLATFORMS.get(project, LINUX)]
    error = b""
    for python in ("3.12", "3.10", "3.6"):
        if not any(folder.glob("*.whl")):
            error = subprocess.run([*pip, f"--python-version={python}"], capture_output=True).stderr
    for wheel in folder.glob("*.whl"):
        return wheel
    raise SystemExit(f"could not download {folder.name}:\n{error.decode()}")


def read_wheel(wheel: Path, skip: str) -> Definitions:
    found: Definitions = defaultdict(set)
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.namelist():
            module = member.partition(".")[0].replace("/", ".").removesuffix(".__init__")
            if re.search(skip, module):
                continue
            if member.endswith(".py"):
                found.update(_read_source(module, archive.read(member)))
            elif member.endswith(".so"):
                # Cython leaves each class's and function's dotted name in the binary.
                pattern = re.escape(module.encode()) + rb"\.\w+(?=\0)"
                for name in re.findall(pattern, archive.read(member)):
                    found[name.decode()].add("compiled")
    return _inherit(found)


def _read_source(module: str, source: bytes) -> Definitions:
    found: Definitions = {}
    try:
        pending: list[ast.AST] = [ast.parse(source)]
    except SyntaxError:  # Templates and Python 2 helpers, which no pickle names.
        return found
    for node in pending:
        if isinstance(node, ast.ClassDef):
            bases = {ast.unparse(base).partition("[")[0].rpartition(".")[2] for base in node.bases}
            # Old releases pass their bases through six.with_metaclass(...).
            calls = [base for base in node.bases if isinstance(base, ast.Call)]
            bases |= {ast.unparse(argument) for call in calls for argument in call.args}
            methods = {item.name for item in node.body if isinstance(item, ast.FunctionDef)}
            found[f"{module}.{node.name}"] = {"class", *bases, *(methods & CONSTRUCTORS)}
        elif isinstance(node, ast.FunctionDef):
            found[f"{module}.{node.name}"] = {"function"}
        elif isinstance(node, ast.Module | ast.If | ast.Try):
            pending += ast.iter_child_nodes(node)
    return found


def _inherit(found: Definitions) -> Definitions:
    """Give each class its ancestors' traits. Bases are matched by their last name alone."""
    classes: Definitions = defaultdict(set)
    for name, traits in found.items():
        if "class" in traits:
            classes[name.rpartition(".")[2]] |= traits
    for name, traits in found.items():
        while new := {more for trait in traits for more in classes.get(trait, ())} - traits:
            traits |= new
        traits.add(name.rpartition(".")[2])
    return found
