"""What `shoal check` does with an ONNX model."""

from pathlib import Path

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.loading import load_backend, parameters_of
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository.listing import is_url
from shoal_cluster.repository.revision import Revision


def check_revision(revision: Revision) -> list[str]:
    """Loads a local model, which runs none of its author's code. Raises ConfigError."""
    if not is_url(revision.location):
        directory, parameters = Path(revision.location, revision.folder), parameters_of(revision.parsed_config())
        context = ModelContext(name=revision.model, directory=directory, parameters=parameters)
        load_backend(revision, context, Settings())
    return []
