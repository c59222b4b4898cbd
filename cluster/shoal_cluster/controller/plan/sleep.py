"""Tells for how long models have been idle, and whether one that can sleep may load without any instance."""

import ast
from collections.abc import Callable, Iterable, Iterator

from shoal_cluster.backends.python.outline import outline_of
from shoal_cluster.config.defaults import fill_scheduler
from shoal_cluster.controller.plan.state import ClusterState, ModelVersion
from shoal_cluster.instance.spec import Loaded
from shoal_cluster.repository.revision import Revision


class Idleness:
    """Follows the versions that have more instances than they must, and when each was last used."""

    def __init__(self) -> None:
        self._versions: dict[str, ModelVersion] = {}
        self._used_at: dict[str, float] = {}
        """By revision, the least recently used first."""

    def __bool__(self) -> bool:
        return any(version.can_sleep for version in self._versions.values())

    def follow(self, part: ClusterState, now: float) -> None:
        """Takes some models as they are now."""
        own = (version for model in part.models.values() for version in (*model.serving, *model.loading))
        spare = {v.revision.id: v for v in own if v.min_scale is not None and v.scale > v.min_scale}
        for key in [key for key, v in self._versions.items() if v.revision.model in part.models and key not in spare]:
            del self._versions[key], self._used_at[key]
        self._versions |= spare
        for key in spare:
            self._used_at.setdefault(key, now)

    def used(self, revisions: Iterable[str], now: float) -> None:
        for revision in revisions:
            if self._used_at.pop(revision, None) is not None:
                self._used_at[revision] = now

    def least_recent(self, now: float) -> Iterator[tuple[ModelVersion, float]]:
        """Yields each version, with the time for which it has been idle."""
        for revision, used_at in list(self._used_at.items()):
            yield self._versions[revision], now - used_at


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
