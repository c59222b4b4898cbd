"""What `shoal check` does with a model.py."""

import re

from shoal_cluster.backends.base import NOT_STREAMING
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.repository.listing import read_file
from shoal_cluster.repository.revision import Revision


def check_revision(revision: Revision) -> list[str]:
    """Compiles the file without running it, and returns warnings. Raises ConfigError for a syntax error."""
    config = revision.parsed_config()
    path = f"{revision.folder}/{config.default_model_filename}"
    subject, source = f"model {revision.model!r}: {revision.location}/{path}", read_file(revision.location, path)
    try:
        compile(source, path, "exec")
    except (SyntaxError, ValueError) as error:
        raise ConfigError(f"{subject}:{getattr(error, 'lineno', 1)}: {error.args[0]}") from None
    if b"TritonPythonModel" in source:
        return []
    shows_infer, streams = b"def infer" in source, re.search(rb"\byield\b|IterativeModel", source)
    if config.model_transaction_policy.decoupled and shows_infer and not streams:
        raise ConfigError(f"{subject}: {NOT_STREAMING}")
    # These are only warnings, because the file may import its class from another.
    warnings = []
    if not (re.search(rb"class \w+\s*\(", source) and (b"infer" in source or streams)):
        warnings.append(
            f"{subject}: it shows no TritonPythonModel, and no subclass of shoal.Model with an infer method"
        )
    if not config.output:
        warnings.append(f"{subject}: a shoal.Model needs a config.pbtxt that lists its inputs and outputs")
    return warnings
