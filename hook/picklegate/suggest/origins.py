"""Find where the repository defines a name, by parsing its source and never by importing it.

The repository defines `a.b.C` if `C` stands at the top level of a tracked `a/b.py`, and Python
could import that file as `a.b`. So `a` must lie in a folder that gets onto the search path:

    a/b.py             the root does
    src/a/b.py         so does any `src`
    tools/a/b.py       and a folder with a script, a notebook or packaging of its own,
    lib/tools/a/b.py   unless that folder is a package, which makes the module `tools.a.b`
"""

import ast
import posixpath
import sys
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from picklegate.core.errors import Unreadable
from picklegate.gate.project import Project
from picklegate.sources import disk
from picklegate.suggest.places import installed_in

_LARGEST_SOURCE = 2 << 20
_MOST_SCRIPTS = 2000  # to search for a name in `__main__`, which could be any of them
_STARTING_POINTS = (".py", ".ipynb", "pyproject.toml", "setup.cfg")

_Definition = ast.ClassDef | ast.FunctionDef


class Origin(NamedTuple):
    path: str
    line: int
    is_class: bool


class Origins:
    """Searches the tracked Python files, and remembers each answer."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._found: dict[str, Origin | None] = {}

    def find(self, name: str) -> Origin | None:
        """The definition of a class or function, if the repository has one by this dotted name."""
        if name not in self._found:
            self._found[name] = self._search(name.split("."))
        return self._found[name]

    def _search(self, parts: list[str]) -> Origin | None:
        if parts[0] in sys.stdlib_module_names:
            return None
        # `a.b.C` is `C` in the module `a.b`, or else the nested `b.C` in the module `a`.
        for split in range(len(parts) - 1, 0, -1):
            for path in self._sources_of(parts[:split]):
                definition = self._definition_in(path, parts[split:])
                if definition:
                    return Origin(path, definition.lineno, isinstance(definition, ast.ClassDef))
        return None

    def _sources_of(self, module: list[str]) -> Iterator[str]:
        """The files that Python could import as a module."""
        if module == ["__main__"]:
            yield from [path for path in self._tracked if path.endswith(".py")][:_MOST_SCRIPTS]
            return
        for parts, path in self._modules_by_last_name.get(module[-1], ()):
            folder = "/".join(parts[: -len(module)])
            if parts[-len(module) :] == module and self._is_searched(folder, path):
                yield path

    def _is_searched(self, folder: str, module_path: str) -> bool:
        if posixpath.basename(folder) in ("", "src"):
            return True
        others = self._starting_points.get(folder, set()) - {module_path}
        return bool(others) and f"{folder}/__init__.py" not in others

    @cached_property
    def _tracked(self) -> list[str]:
        """The files that Python is started or installed from, less those of other projects."""
        if self._project.repository is None or self._project.no_policy:
            return []  # these files may be a stranger's
        paths = self._project.git_view().tracked()
        return [
            path for path in paths if path.endswith(_STARTING_POINTS) and not installed_in(path)
        ]

    @cached_property
    def _starting_points(self) -> dict[str, set[str]]:
        by_folder: dict[str, set[str]] = {}
        for path in self._tracked:
            by_folder.setdefault(posixpath.dirname(path), set()).add(path)
        return by_folder

    @cached_property
    def _modules_by_last_name(self) -> dict[str, list[tuple[list[str], str]]]:
        """Under `b`, the parts `a`, `b` with the path of either `a/b.py` or `a/b/__init__.py`."""
        found: dict[str, list[tuple[list[str], str]]] = {}
        for path in self._tracked:
            if path.endswith(".py"):
                parts = path.removesuffix(".py").removesuffix("/__init__").split("/")
                found.setdefault(parts[-1], []).append((parts, path))
        return found

    def _definition_in(self, path: str, names: Sequence[str]) -> _Definition | None:
        """Find a definition in a file, given its nested names, such as `Outer`, `Inner`."""
        try:
            with disk.open_regular(self._project.location(path)) as blob:
                source = blob.read_at(0, _LARGEST_SOURCE)
            if names[0].encode() not in source:
                return None  # parsing is far slower than searching
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the project's own syntax warnings
                module = ast.parse(source)
        except (OSError, Unreadable, SyntaxError, ValueError, RecursionError, MemoryError):
            return None

        definition = _defined_in(module, names[0])
        for name in names[1:]:
            if not isinstance(definition, ast.ClassDef):
                return None  # what a function defines is no attribute of it
            definition = _defined_in(definition, name)
        return definition


def _defined_in(scope: ast.AST, name: str) -> _Definition | None:
    """Look at a module's or class's own statements, also under an `if`, `try` or `with`."""
    waiting = list(ast.iter_child_nodes(scope))
    for node in waiting:
        if isinstance(node, _Definition):
            if node.name == name:
                return node
        elif isinstance(node, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            waiting += ast.iter_child_nodes(node)
    return None
