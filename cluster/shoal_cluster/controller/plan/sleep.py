"""Decides when a model with `shoal.min_instances` 0 gives up its instances, and whether it may load without any."""

import ast
from collections.abc import Callable

from shoal_cluster.backends.python.outline import outline_of
from shoal_cluster.config.defaults import fill_scheduler
from shoal_cluster.instance.spec import Loaded
from shoal_cluster.repository.revision import Revision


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
        return _adds_nothing(read(f"{revision.folder}/{config.default_model_filename}"))
    return config.backend not in ("tensorflow", "transformers")


def _adds_nothing(source: bytes) -> bool:
    """Only opening a model tells its kind, so that is put off only for a class that can hold no surprise."""
    try:
        outline = outline_of(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError):
        return False
    if outline is None or outline.members.keys() & {"auto_complete_config", "signatures"}:
        return False
    return not outline.base or (outline.base == "Model" and outline.is_plain("infer"))


def loaded_from_config(revision: Revision) -> Loaded:
    fill_scheduler(config := revision.parsed_config())
    return Loaded(config.SerializeToString(), recoverable=False)
