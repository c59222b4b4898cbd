"""What the syntax of a model.py proves about its class, for those who must not run it."""

import ast
from typing import NamedTuple

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.repository.listing import read_file
from shoal_cluster.repository.revision import Revision

_TRITON_CLASS = "TritonPythonModel"
_BASES = ("Model", "IterativeModel")
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_REQUIRED = {"": "execute", "Model": "infer", "IterativeModel": "step"}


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


def check_revision(revision: Revision) -> list[str]:
    """Compiles the file without running it, and returns warnings. Raises ConfigError for what cannot load."""
    config = revision.parsed_config()
    path = f"{revision.folder}/{config.default_model_filename}"
    subject, source = f"model {revision.model!r}: {revision.location}/{path}", read_file(revision.location, path)
    try:
        compile(module := ast.parse(source, path), path, "exec")
    except (SyntaxError, ValueError) as error:
        raise ConfigError(f"{subject}:{getattr(error, 'lineno', 1)}: {error.args[0]}") from None
    if (outline := outline_of(module)) is None:
        if any(isinstance(c, ast.ClassDef) and (c.bases or c.name == "TritonPythonModel") for c in ast.walk(module)):
            return []
        problem = f"{subject}: it shows no TritonPythonModel, and no subclass of shoal.Model"
        if not all(isinstance(node, ast.Import | ast.ClassDef | ast.FunctionDef) for node in module.body):
            return [problem]  # It may get its class from elsewhere.
        raise ConfigError(problem)
    members = outline.members
    if _REQUIRED[outline.base] not in members:
        raise ConfigError(f"{subject}: {outline.name} has no {_REQUIRED[outline.base]} method; add one")
    if outline.base and not config.output:
        raise ConfigError(f"{subject}: {outline.name} needs a config.pbtxt that lists its inputs and outputs")
    if outline.base and ("snapshot" in members) != ("restore" in members):
        raise ConfigError(f"{subject}: {outline.name} has only one of snapshot and restore; write both")
    return []
