"""Keeps views in Ray's key-value store, under one key for each epoch."""

import asyncio
import logging
import weakref
from collections.abc import Callable
from time import monotonic

import msgspec

from shoal_cluster.runtime.kv import KeyValueStore
from shoal_cluster.runtime.process import spawn
from shoal_cluster.sequences.replication.views import Found, View

_EPOCHS_KEPT = 8
_RETRY_S = 0.5
_log = logging.getLogger(__name__)


class GcsRegistry:
    """A registry of views in Ray's GCS that retries each operation until it succeeds."""

    def __init__(self, server: str, answered: Callable[[], None]) -> None:
        self._store = KeyValueStore(server)
        self._answered = answered
        self._tasks: weakref.WeakSet[asyncio.Task[None]] = weakref.WeakSet()

    def look_up(self, model: str, found: Found) -> None:
        self._tasks.add(spawn(self._settle(model, None, found)))

    def propose(self, view: View, found: Found) -> None:
        self._tasks.add(spawn(self._settle(view.model, view, found)))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _settle(self, model: str, proposal: View | None, found: Found) -> None:
        while True:
            try:
                latest = await self._try(f"view/{model}/", proposal)
                break
            except Exception as error:
                _log.warning("the views of model %r cannot be read, and will be tried again: %r", model, error)
                await asyncio.sleep(_RETRY_S)
        self._answered()
        found(latest, monotonic())

    async def _try(self, prefix: str, proposal: View | None) -> View | None:
        """Stores the proposal if its epoch has no view, and returns the latest view.

        A proposal wins only if it is the latest afterwards, so writing the key of a pruned epoch has no effect.
        """
        if proposal:
            await self._store.put(f"{prefix}{proposal.epoch:020}", msgspec.msgpack.encode(proposal), overwrite=False)
        if not (keys := sorted(await self._store.keys(prefix))):
            return None
        for key in keys[:-_EPOCHS_KEPT] if proposal else ():
            await self._store.delete(key)
        return msgspec.msgpack.decode(await self._store.get(keys[-1]) or b"", type=View)
