"""Decides when a model with `shoal.min_instances` 0 gives up its instances, and whether it may load without any."""

import re
from collections.abc import Callable

from shoal_cluster.config.defaults import fill_scheduler
from shoal_cluster.instance.spec import Loaded
from shoal_cluster.repository.revision import Revision

_COMPLETES_ITSELF = re.compile(rb"auto_complete_config|signatures|IterativeModel|\byield\b")


class IdleClock:
    """Tells for how long a revision has had no requests."""

    def __init__(self) -> None:
        self._requests, self._since = -1, 0.0

    def idle_s(self, requests: int, is_in_use: bool, now: float) -> float:
        if is_in_use or requests != self._requests:
            self._requests, self._since = requests, now
        return now - self._since


def config_says_all(revision: Revision, read: Callable[[str], bytes]) -> bool:
    """Says whether a model's metadata is known without opening it. `read` returns one of its files."""
    config = revision.parsed_config()
    tensors = all(t.dims and t.data_type for t in config.input) and all(t.dims and t.data_type for t in config.output)
    if not (tensors and config.input and config.output) or config.HasField("sequence_batching"):
        return False
    if config.backend == "python":
        return not _COMPLETES_ITSELF.search(read(f"{revision.folder}/{config.default_model_filename}"))
    return config.backend not in ("tensorflow", "transformers")


def loaded_from_config(revision: Revision) -> Loaded:
    fill_scheduler(config := revision.parsed_config())
    return Loaded(config.SerializeToString(), recoverable=False)
