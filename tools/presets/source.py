"""What one module's source says about how its classes are pickled. Nothing is imported."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

REDUCERS = {"__reduce__", "__reduce_ex__"}
ARGUMENTS = {"__getnewargs__", "__getnewargs_ex__", "__getinitargs__"}
NOTED = {"__init__", "__post_init__", "__getattr__", "__getstate__", "__setstate__"}
NOTED |= REDUCERS | ARGUMENTS

# Keys of `Facts.calls` that are not methods.
BODY = ""  # a function's own calls
RETURNED_BY_REDUCE = "(rebuilders)"  # what a class's `__reduce__` tells pickle to call


class Facts(NamedTuple):
    """What is known of one class or function.

    Its traits are "class" or "function", the last names of its bases, and those of its methods
    that are NOTED. A class that assigns public names, as an enum does, also has "members", and
    "named-members" if one of their values is another global.
    """

    traits: list[str]
    calls: dict[str, list[str]]  # what each method calls, as the source spells it


def read(module: str, text: bytes) -> dict[str, Facts]:
    """The facts on each class, function and named tuple of a module, by dotted name."""
    try:
        pending: list[ast.AST] = [ast.parse(text)]
    except SyntaxError:  # It is a template or a Python 2 helper, which no pickle names.
        return {}
    found = {}
    for node in pending:
        if isinstance(node, ast.ClassDef):
            found[f"{module}.{node.name}"] = _read_class(node)
        elif isinstance(node, ast.FunctionDef):
            found[f"{module}.{node.name}"] = Facts(["function"], {BODY: _callees(node)})
        elif isinstance(node, ast.Assign) and _is_namedtuple(node.value):
            found[f"{module}.{ast.unparse(node.targets[0])}"] = Facts(["namedtuple"], {})
        elif isinstance(node, ast.Module | ast.If | ast.Try):
            pending += ast.iter_child_nodes(node)
    return found


def _read_class(node: ast.ClassDef) -> Facts:
    traits = {"class", *_bases(node)}
    calls: dict[str, list[str]] = {}
    for item in node.body:
        if isinstance(item, ast.FunctionDef):
            calls.setdefault(item.name, []).extend(_callees(item))
            if item.name in REDUCERS:
                calls.setdefault(RETURNED_BY_REDUCE, []).extend(_rebuilders(item))
        elif isinstance(item, ast.Assign) and isinstance(item.targets[0], ast.Name):
            name = item.targets[0].id
            if name.startswith("_"):  # It can be a method, as in `__reduce__ = helper`.
                calls.setdefault(name, [])
                continue
            traits.add("members")
            if isinstance(item.value, ast.Attribute | ast.Name):
                traits.add("named-members")
    traits |= NOTED.intersection(calls)
    return Facts(sorted(traits), calls)


def _bases(node: ast.ClassDef) -> Iterator[str]:
    for base in node.bases:
        yield _last_name(base)
        # Old releases pass their bases through `six.with_metaclass(...)`.
        if isinstance(base, ast.Call):
            yield _last_name(base.func)
            yield from map(ast.unparse, base.args)


def _callees(function: ast.FunctionDef) -> list[str]:
    """Each call as `open`, or with the word before its dot: `path.join`, `super.__init__`."""
    found = set()
    for node in ast.walk(function):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            found.add(node.func.id)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            found.add(f"{_receiver(node.func.value)}.{node.func.attr}")
    return sorted(found)


def _receiver(node: ast.expr) -> str:
    if isinstance(node, ast.Call):
        node = node.func
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    return ""


def _rebuilders(method: ast.FunctionDef) -> Iterator[str]:
    for node in ast.walk(method):
        if isinstance(node, ast.Return) and isinstance(node.value, ast.Tuple) and node.value.elts:
            yield _last_name(node.value.elts[0])


def _is_namedtuple(value: ast.expr) -> bool:
    return isinstance(value, ast.Call) and _last_name(value.func).lower() == "namedtuple"


def _last_name(node: ast.expr) -> str:
    """`Generic`, for `typing.Generic[T]`."""
    return ast.unparse(node).partition("[")[0].rpartition(".")[2]
