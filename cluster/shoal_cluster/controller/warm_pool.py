"""The processes that wait to become instances."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from shoal_cluster.core.formats import unpack
from shoal_cluster.instance.actor import InstanceActor
from shoal_cluster.instance.main_thread import with_main_thread
from shoal_cluster.instance.spec import ProcessMemory
from shoal_cluster.routing.model_caller import ModelCaller
from shoal_cluster.runtime.actors import kill_actor, list_actors, start_actor
from shoal_cluster.runtime.process import spawn

PREFIX = "warm/"
"""It begins the name of each actor that is not named after an instance."""
_ASSIGN_TIMEOUT_S = 2
_REFILL_AFTER_S = 0.5  # Starting the next process would slow down the model that is waking.


class Warm(NamedTuple):
    """The actor of an instance that has no model yet."""

    name: str
    handle: Any


class WarmPool:
    """Keeps a started process on each node while some model can sleep, so that waking it starts no Python."""

    def __init__(self, server: str, controller: Any, on_limit: Callable[[str, int], None]) -> None:
        """`on_limit` takes a node, and the memory that a process there has found it to have."""
        self._on_limit = on_limit
        self._server, self._controller = server, controller
        self._nodes: Collection[str] = ()
        self._warm: dict[str, Warm] = {}
        self._starting: dict[str, asyncio.Task[None]] = {}

    async def remove_others(self, assigned: Collection[str]) -> None:
        """Stops the warm processes of an earlier controller."""
        for name in await asyncio.to_thread(list_actors, self._server):
            if name.startswith(PREFIX) and name not in assigned:
                await asyncio.to_thread(kill_actor, self._server, name)

    def keep_on(self, nodes: Collection[str], delay_s: float = 0) -> None:
        self._nodes = nodes
        for node in self._warm.keys() - nodes:
            ray.kill(self._warm.pop(node).handle)
        for node in set(nodes) - self._warm.keys() - self._starting.keys():
            self._starting[node] = spawn(self._start(node, delay_s))

    async def assign(self, node: str, arguments: bytes) -> Warm | None:
        """Returns the process that has taken the arguments, if the node had one that answers."""
        if (warm := self._warm.pop(node, None)) is None:
            return None
        self.keep_on(self._nodes, _REFILL_AFTER_S)
        try:
            await asyncio.wait_for(warm.handle.assign.remote(arguments), _ASSIGN_TIMEOUT_S)
        except (RayError, TimeoutError):
            ray.kill(warm.handle)
            return None
        return warm

    async def _start(self, node: str, delay_s: float) -> None:
        name = f"{PREFIX}{uuid.uuid4().hex[:8]}"
        options: dict[str, Any] = {"label_selector": {"ray.io/node-id": node}, "runtime_env": with_main_thread({})}
        try:
            await asyncio.sleep(delay_s)
            with contextlib.suppress(RayError):
                arguments = InstanceActor, self._server, name, b"", self._controller, ModelCaller
                handle = await asyncio.to_thread(start_actor, *arguments, **options)
                self._on_limit(node, unpack(await handle.assign.remote(b""), ProcessMemory, "an instance").limit_bytes)
                self._warm[node] = Warm(name, handle)
        finally:
            del self._starting[node]
        if node in self._warm:
            self.keep_on(self._nodes)
