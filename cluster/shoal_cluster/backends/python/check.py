"""What `shoal check` does with a model.py."""

import ast

from shoal_cluster.backends.python.outline import outline_of
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.repository.listing import read_file
from shoal_cluster.repository.revision import Revision

_REQUIRED = {"": "execute", "Model": "infer", "IterativeModel": "step"}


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
