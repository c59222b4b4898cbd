"""Starts, watches and stops the actors of stores, and tells the planner what it sees."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayError

from shoal_cluster.controller.plan.planner import Planner
from shoal_cluster.core.packed_settings import PackedSettings
from shoal_cluster.runtime.actors import find_actor, kill_actor, start_actor
from shoal_cluster.runtime.process import spawn
from shoal_cluster.runtime.ray_internals import on_node
from shoal_cluster.runtime.store.actor import Store

_STOP_S = 3


class StoreManager:
    """Carries out the planner's decisions about stores."""

    def __init__(self, planner: Planner, changed: Callable[[], None]) -> None:
        self._planner = planner
        self._server = planner.settings.name
        self._changed = changed
        self._actors: dict[str, Any] = {}

    async def adopt(self) -> None:
        for name in list(self._planner.state.stores):
            if actor := await asyncio.to_thread(find_actor, self._server, name):
                self._follow(name, actor)
            else:
                self._planner.stores.lost(name)

    async def start(self, name: str) -> None:
        where = on_node(self._planner.state.stores[name].node_id, strictly=True)
        settings = PackedSettings(self._planner.settings)
        start = asyncio.to_thread(start_actor, Store, self._server, name, name, settings, scheduling_strategy=where)
        self._follow(name, await start)

    async def stop(self, name: str) -> None:
        if (actor := self._actors.pop(name, None)) is not None:
            with contextlib.suppress(TimeoutError, RayError):
                await asyncio.wait_for(actor.stop.remote(), _STOP_S)
        await asyncio.to_thread(kill_actor, self._server, name)

    def _follow(self, name: str, actor: Any) -> None:
        self._actors[name] = actor
        spawn(self._watch(name, actor))

    async def _watch(self, name: str, actor: Any) -> None:
        while name in self._actors:
            try:
                self._planner.stores.ready(name, await actor.address.remote())
                self._changed()
                await actor.wait_forever.remote()
            except (ActorDiedError, ActorUnschedulableError):
                self._actors.pop(name, None)
                self._planner.stores.lost(name)
                self._changed()
            except RayError:
                await asyncio.sleep(0.2)
