"""What one module's source says about how its classes are pickled."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

REDUCERS = {"__reduce__", "__reduce_ex__"}
ARGUMENTS = {"__getnewargs__", "__getnewargs_ex__", "__getinitargs__"}
NOTED = {"__init__", "__post_init__", "__getattr__", "__getstate__", "__setstate__"}
NOTED |= REDUCERS | ARGUMENTS
RETURNED_BY_REDUCE = "(rebuilders)"
NOT_INHERITED = {"members"}


class Facts(NamedTuple):
    # "class" or "function", the bases, the NOTED methods, "members" if it assigns any, and
    # "named-members" if one's value is another global.
    traits: list[str]
    # What each method calls, as written. A function has the one method "".
    calls: dict[str, list[str]]


def read(module: str, text: bytes) -> dict[str, Facts]:
    found: dict[str, Facts] = {}
    try:
        pending: list[ast.AST] = [ast.parse(text)]
    except SyntaxError:  # Templates and Python 2 helpers, which no pickle names.
        return found
    for node in pending:
        if isinstance(node, ast.ClassDef):
            found[f"{module}.{node.name}"] = _read_class(node)
        elif isinstance(node, ast.FunctionDef):
            found[f"{module}.{node.name}"] = Facts(["function"], {"": _callees(node)})
        elif isinstance(node, ast.Assign) and _is_namedtuple(node.value):
            found[f"{module}.{ast.unparse(node.targets[0])}"] = Facts(["namedtuple"], {})
        elif isinstance(node, ast.Module | ast.If | ast.Try):
            pending += ast.iter_child_nodes(node)
    return found


def _read_class(node: ast.ClassDef) -> Facts:
    traits = {"class", *(_last(base) for base in node.bases)}
    for call in (base for base in node.bases if isinstance(base, ast.Call)):
        # Old releases pass their bases through six.with_metaclass(...).
        traits |= {_last(call.func), *map(ast.unparse, call.args)}
    calls: dict[str, list[str]] = {}
    for item in node.body:
        if isinstance(item, ast.FunctionDef):
            calls.setdefault(item.name, []).extend(_callees(item))
            if item.name in REDUCERS:
                calls.setdefault(RETURNED_BY_REDUCE, []).extend(_rebuilders(item))
        elif isinstance(item, ast.Assign) and isinstance(target := item.targets[0], ast.Name):
            if target.id.startswith("_"):
                calls.setdefault(target.id, [])
            else:
                traits.add("members")
                if isinstance(item.value, ast.Attribute | ast.Name):
                    traits.add("named-members")
    return Facts(sorted(traits | (calls.keys() & NOTED)), calls)


def _callees(function: ast.FunctionDef) -> list[str]:
    found = set()
    for node in ast.walk(function):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            found.add(node.func.id)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            owner = node.func.value.func if type(node.func.value) is ast.Call else node.func.value
            found.add(f"{getattr(owner, 'id', getattr(owner, 'attr', ''))}.{node.func.attr}")
    return sorted(found)


def _rebuilders(method: ast.FunctionDef) -> Iterator[str]:
    for node in ast.walk(method):
        if isinstance(node, ast.Return) and isinstance(node.value, ast.Tuple) and node.value.elts:
            yield _last(node.value.elts[0])


def _is_namedtuple(value: ast.expr) -> bool:
    return isinstance(value, ast.Call) and _last(value.func).lower() == "namedtuple"


def _last(node: ast.expr) -> str:
    return ast.unparse(node).partition("[")[0].rpartition(".")[2]
