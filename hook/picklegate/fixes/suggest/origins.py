"""Where the project defines a name, found by parsing its source and never by importing it."""

import os
import sys
from collections.abc import Iterator
from functools import cached_property

from picklegate.core.errors import Unreadable
from picklegate.gate.project import Project
from picklegate.sources import disk

_LARGEST_SOURCE = 2 << 20
_MOST_SCRIPTS = 2000


class Origins:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._found: dict[str, str | None] = {}

    def of(self, dotted: str) -> str | None:
        """`path:line`, if the project has the class or function."""
        if dotted not in self._found:
            self._found[dotted] = next(self._search(dotted.split(".")), None)
        return self._found[dotted]

    def _search(self, parts: list[str]) -> Iterator[str]:
        if parts[0] == "__torch__":  # TorchScript's prefix for the project's own modules
            parts = parts[1:]
        if parts[0] in sys.stdlib_module_names:
            return
        for split in range(len(parts) - 1, 0, -1):
            module = "/".join(parts[:split])
            endings = (f"/{module}.py", f"/{module}/__init__.py")
            alike = self._by_module.get(parts[split - 1], ())
            paths = [path for path in alike if f"/{path}".endswith(endings)]
            for path in self._sources[:_MOST_SCRIPTS] if module == "__main__" else paths:
                if line := self._line_of(path, parts[split:]):
                    yield f"{path}:{line}"

    @cached_property
    def _by_module(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path in self._sources:
            name = path.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2]
            found.setdefault(name, []).append(path)
        return found

    @cached_property
    def _sources(self) -> list[str]:
        import glob

        repository = self._project.repository
        if repository is None:
            # Not the whole tree: the current folder could be a home folder.
            here = (disk.relative_path(".", self._project.root) + "/").removeprefix("./")
            found = (path for each in ("*.py", "*/*.py", "*/*/*.py") for path in glob.glob(each))
            return sorted(here + path.replace(os.sep, "/") for path in found)
        listing = repository.run("ls-files", "--cached", "--others", "--exclude-standard", "-z")
        return sorted(path for path in listing.split("\0") if path.endswith(".py"))

    def _line_of(self, path: str, names: list[str]) -> int | None:
        import ast
        import warnings

        try:
            with disk.open_regular(self._project.location(path)) as blob:
                source = blob.read_at(0, _LARGEST_SOURCE)
            if names[0].encode() not in source:
                return None
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                scope: ast.AST = ast.parse(source)
        except (OSError, Unreadable, SyntaxError, ValueError, RecursionError, MemoryError):
            return None
        line = None
        for name in names:
            for node in ast.walk(scope):
                if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
                    scope, line = node, node.lineno
                    break
            else:
                return None
        return line
