"""What `shoal check` does with a PyTorch file. It reads only the archive's index, because loading can run code."""

import zipfile

from shoal_cluster.backends.loading import context_for_check
from shoal_cluster.core.errors import ConfigError
from shoal_cluster.repository.listing import is_url
from shoal_cluster.repository.revision import Revision

NEEDS_TENSORS = "the model's file does not describe its tensors; list them in config.pbtxt"


def check_revision(revision: Revision) -> list[str]:
    config, context = revision.parsed_config(), context_for_check(revision)
    path = context.directory / config.default_model_filename
    is_exported = path.suffix == ".pt2"
    with revision.document.blamed():
        context.whole_number("INTRA_OP_THREAD_COUNT")
        if not is_exported and not (config.input and config.output):
            raise ConfigError(NEEDS_TENSORS)
        if is_url(revision.location):
            return []
        names = []
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                names = archive.namelist()
        if is_exported and not any(
            name.endswith(".json") and ("models/" in name or "program" in name) for name in names
        ):
            raise ConfigError(f"{path.name} holds no exported program; write it with torch.export.save")
        if not is_exported and not any(name.endswith("/constants.pkl") for name in names):
            raise ConfigError(f"{path.name} is not TorchScript; write it with torch.jit.save, and not torch.save")
    return []
