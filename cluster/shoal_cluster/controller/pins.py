"""The controller's copies of model files, which outlast edits to the repository."""

import asyncio
import contextlib
from collections.abc import Callable, Collection
from pathlib import Path

from shoal_cluster.core.errors import ConfigError
from shoal_cluster.core.settings import Settings
from shoal_cluster.repository.cache import CachedModel, ModelCache
from shoal_cluster.repository.listing import is_url
from shoal_cluster.repository.revision import Revision


class Pins:
    """A revision's smaller files are copied as it loads. Its larger ones follow later, for a rollback."""

    def __init__(self, settings: Callable[[], Settings]) -> None:
        self._settings = settings
        self._pinned: dict[str, CachedModel] = {}
        self._completed: set[str] = set()

    def pin(self, revision: Revision) -> Path:
        if revision.id not in self._pinned:
            try:
                self._pinned[revision.id] = self._cache().pin(revision)
            except ConfigError:
                raise
            except Exception as error:  # Each fsspec driver has exceptions of its own.
                raise ConfigError(f"model {revision.model!r} cannot be copied to --cache-dir: {error}") from None
        return self._pinned[revision.id].folder

    def keep_only(self, revisions: Collection[str]) -> None:
        for revision in {*self._pinned, *self._completed}.difference(revisions):
            self.release(revision)

    def release(self, revision: str) -> None:
        self._completed.discard(revision)
        if copy := self._pinned.pop(revision, None):
            copy.release()

    async def complete(self, revisions: list[Revision]) -> None:
        """Tries once for each. If it fails, only a rollback that needs the missing files will."""
        for revision in (revision for revision in revisions if revision.id not in self._completed):
            self._completed.add(revision.id)
            fits = sum(file.size for file in revision.files) <= self._settings().rollback_bytes
            with contextlib.suppress(ConfigError, OSError):
                copy = await asyncio.to_thread(
                    self._cache().pin, revision, whole=fits and not is_url(revision.location)
                )
                if earlier := self._pinned.get(revision.id):
                    earlier.release()
                self._pinned[revision.id] = copy

    def _cache(self) -> ModelCache:
        return ModelCache(self._settings().cache_dir, self._settings().cache_bytes)
