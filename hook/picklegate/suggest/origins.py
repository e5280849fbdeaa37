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
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from picklegate.core.errors import Unreadable
from picklegate.gate.project import Project
from picklegate.sources import disk
from picklegate.suggest.homes import installed_in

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
        self.find = cache(self._find)
        # Without a policy of the user's, the files may be a stranger's.
        is_own = project.repository and not project.no_policy
        tracked = project.git_view().tracked_with(_STARTING_POINTS) if is_own else []

        self._starting_points = defaultdict[str, set[str]](set)  # by folder
        self._sources = []
        self._sources_by_last_name = defaultdict[str, list[str]](list)
        for path in sorted(tracked):
            if installed_in(path):
                continue
            self._starting_points[posixpath.dirname(path)].add(path)
            if path.endswith(".py"):
                self._sources.append(path)
                self._sources_by_last_name[_module_parts(path)[-1]].append(path)

    def _find(self, name: str) -> Origin | None:
        """The definition of a class or function, if the repository has one by this dotted name."""
        parts = name.split(".")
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
            yield from self._sources[:_MOST_SCRIPTS]
            return
        for path in self._sources_by_last_name[module[-1]]:
            parts = _module_parts(path)
            folder = "/".join(parts[: -len(module)])
            others = self._starting_points[folder] - {path}
            has_its_own_scripts = others and f"{folder}/__init__.py" not in others
            is_searched = posixpath.basename(folder) in ("", "src") or has_its_own_scripts
            if parts[-len(module) :] == module and is_searched:
                yield path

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


def _module_parts(path: str) -> list[str]:
    """`a` and `b`, for either `a/b.py` or `a/b/__init__.py`."""
    return path.removesuffix(".py").removesuffix("/__init__").split("/")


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
