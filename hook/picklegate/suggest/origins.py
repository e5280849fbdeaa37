"""Find where the project defines a name, by parsing its source and never by importing it."""

import ast
import glob
import os
import sys
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from picklegate.core.errors import Unreadable
from picklegate.gate.project import Project
from picklegate.sources import disk

_LARGEST_SOURCE = 2 << 20
_MOST_SCRIPTS = 2000  # to search for a name in `__main__`, which could be any of them

_Definition = ast.ClassDef | ast.FunctionDef


class Origin(NamedTuple):
    path: str
    line: int
    is_class: bool


class Origins:
    """Searches the project's Python files, and remembers each answer."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._found: dict[str, Origin | None] = {}

    def find(self, name: str) -> Origin | None:
        """The definition of a class or function, if the project has one by this dotted name."""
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

    def _sources_of(self, module: Sequence[str]) -> list[str]:
        """The files that could be a module. Any folder may be on the path, as `src` often is."""
        if module == ["__main__"]:
            return self._sources[:_MOST_SCRIPTS]
        stem = "/".join(module)
        endings = (f"/{stem}.py", f"/{stem}/__init__.py")
        namesakes = self._sources_by_last_name.get(module[-1], [])
        return [path for path in namesakes if f"/{path}".endswith(endings)]

    @cached_property
    def _sources_by_last_name(self) -> dict[str, list[str]]:
        """Files by the last part of their module's name: `b` for `a/b.py` and `b/__init__.py`."""
        found: dict[str, list[str]] = {}
        for path in self._sources:
            module_path = path.removesuffix(".py").removesuffix("/__init__")
            found.setdefault(module_path.rpartition("/")[2], []).append(path)
        return found

    @cached_property
    def _sources(self) -> list[str]:
        repository = self._project.repository
        if repository is None:
            return self._sources_nearby()
        listing = repository.run("ls-files", "--cached", "--others", "--exclude-standard", "-z")
        return sorted(path for path in listing.split("\0") if path.endswith(".py"))

    def _sources_nearby(self) -> list[str]:
        """Outside a repository, look only three levels down: this could be a home folder."""
        found = []
        for pattern in ("*.py", "*/*.py", "*/*/*.py"):
            found += glob.glob(pattern, root_dir=self._project.root)
        return sorted(path.replace(os.sep, "/") for path in found)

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
            if definition:
                definition = _defined_in(definition, name)
        return definition


def _defined_in(scope: ast.AST, name: str) -> _Definition | None:
    for node in ast.walk(scope):
        if isinstance(node, _Definition) and node.name == name:
            return node
    return None
