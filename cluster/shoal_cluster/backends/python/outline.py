"""What the syntax of a model.py proves about its class, for those who must not run it."""

import ast
from typing import NamedTuple

_TRITON_CLASS = "TritonPythonModel"
_BASES = ("Model", "IterativeModel")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Outline(NamedTuple):
    """A class that has no members but those of its own body and of one of Shoal's bases."""

    name: str
    base: str
    """It is empty for a `TritonPythonModel`."""
    members: dict[str, ast.stmt]

    def is_plain(self, method: str) -> bool:
        """Says whether the method is certainly no generator."""
        function = self.members.get(method)
        if not isinstance(function, _Function) or function.decorator_list:
            return False
        return not any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(function))


def outline_of(module: ast.Module) -> Outline | None:
    """Returns None unless the file has one such class, and nothing else in it refers to that class."""
    nodes = list(ast.walk(module))
    bases = {f"shoal.{base}": base for base in _BASES}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            if any(alias.name in ("*", _TRITON_CLASS) for alias in node.names):
                return None
            if node.module == "shoal":
                bases |= {alias.asname or alias.name: alias.name for alias in node.names if alias.name in _BASES}
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    found = [c for c in classes if c.name == _TRITON_CLASS or bases.keys() & set(map(ast.unparse, c.bases))]
    if len(found) != 1 or (only := found[0]) not in module.body or only.decorator_list or only.keywords:
        return None
    is_triton = only.name == _TRITON_CLASS
    if len(only.bases) != (0 if is_triton else 1):
        return None
    if any(isinstance(node, ast.Name) and node.id in (only.name, _TRITON_CLASS) for node in nodes):
        return None
    members = _members(only)
    return (
        None if members is None else Outline(only.name, "" if is_triton else bases[ast.unparse(only.bases[0])], members)
    )


def _members(definition: ast.ClassDef) -> dict[str, ast.stmt] | None:
    members: dict[str, ast.stmt] = {}
    for statement in definition.body:
        if isinstance(statement, _Function):
            members[statement.name] = statement
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            members |= {name.id: statement for name in names if isinstance(name.ctx, ast.Store)}
        elif not isinstance(statement, ast.Expr | ast.Pass):
            return None
    return members
