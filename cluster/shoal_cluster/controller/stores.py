"""Keeps stores running, from the first time that one is needed."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayError

from shoal_cluster.controller.checkpoint import Checkpoint, StoreRecord
from shoal_cluster.controller.placement import Node
from shoal_cluster.controller.subscribers import Subscribers
from shoal_cluster.core.address import Address
from shoal_cluster.runtime.actors import find_actor, kill_actor, start_actor
from shoal_cluster.runtime.process import spawn
from shoal_cluster.runtime.ray_internals import on_node
from shoal_cluster.runtime.store.actor import Store

MIN_STORES = 3  # A pair and a spare, so that failover never waits for a process to start.
MAX_STORES = 16
_START_S = 20
_STOP_S = 3
_log = logging.getLogger(__name__)


def wanted_stores(occupied: Sequence[str], idle: Sequence[str]) -> Counter[str]:
    """One on each node that Shoal uses anyway, since an actor keeps its node from being scaled away."""
    nodes = list(occupied[:MAX_STORES])
    nodes += idle[: max(2 - len(nodes), 0)]  # But a backup belongs on another node.
    return Counter((nodes * MIN_STORES)[: max(len(nodes), MIN_STORES)])


class Stores:
    """A store leaves the routes only when it is dead or holds nothing: that is how "lost" is told from "slow"."""

    def __init__(self, state: Checkpoint, subscribers: Subscribers, changed: Callable[[], None]) -> None:
        self._state = state
        self._server = state.deployment.settings.name
        self._subscribers = subscribers
        self._changed = changed
        self._actors: dict[str, Any] = {}
        self.addresses: dict[str, Address] = {}

    @property
    def leaving(self) -> frozenset[str]:
        return frozenset(name for name, record in self._state.stores.items() if record.leave_serial)

    async def adopt(self) -> None:
        for name, record in list(self._state.stores.items()):
            if actor := await asyncio.to_thread(find_actor, self._server, name):
                if record.pid:
                    self.addresses[name] = Address(name, record.node_id, record.socket_path, record.pid)
                self._follow(name, actor)
            else:
                del self._state.stores[name]

    def review(self, nodes: Sequence[Node]) -> None:
        if not self._state.needs_stores:
            return
        records, reports = self._state.stores, self._subscribers.reports()
        heard = {report.about.get("name") for report in reports}
        silent = {name for name, record in records.items() if name not in heard and time.time() > record.grace_ends}
        wanted = wanted_stores(*self._candidates(nodes, silent))
        for name, record in list(records.items()):
            if record.leave_serial:
                if name in heard and self._subscribers.released(name, record.leave_serial):
                    spawn(self.stop(name))
            elif name in silent:
                continue
            elif wanted[record.node_id] > 0:
                wanted[record.node_id] -= 1
            elif len(self.addresses.keys() - silent - self.leaving) > MIN_STORES:
                record.leave_serial = self._state.serial
        for node_id in wanted.elements():
            records[f"store/{uuid.uuid4().hex[:12]}"] = StoreRecord(node_id, time.time() + _START_S)

    async def launch(self) -> None:
        settings = self._state.deployment.settings
        for name, record in list(self._state.stores.items()):
            if name not in self._actors:
                where = on_node(record.node_id, strictly=True)
                start = asyncio.to_thread(
                    start_actor, Store, self._server, name, name, settings, scheduling_strategy=where
                )
                self._follow(name, await start)

    async def stop(self, name: str) -> None:
        actor = self._actors.get(name)
        self._forget(name)
        if actor is not None:
            with contextlib.suppress(TimeoutError, RayError):
                await asyncio.wait_for(actor.stop.remote(), _STOP_S)
        await asyncio.to_thread(kill_actor, self._server, name)

    def _candidates(self, nodes: Sequence[Node], silent: set[str]) -> tuple[list[str], list[str]]:
        """Nodes that have a store come first, so that the choice does not flap."""
        records = self._state.stores
        used = {member.node_id for member in self._state.members.values()}
        used |= {report.about["node"] for report in self._subscribers.reports() if report.about.get("role") == "router"}
        # A node is given up on once a second store has been tried there, or none that answers is left.
        mute = Counter(records[name].node_id for name in silent)
        having = Counter(record.node_id for name, record in records.items() if name not in silent)
        usable = [node.id for node in nodes if not node.draining and (mute[node.id] < 2 or having[node.id])]
        usable.sort(key=lambda node: -having[node])
        return [node for node in usable if node in used], [node for node in usable if node not in used]

    def _follow(self, name: str, actor: Any) -> None:
        self._actors[name] = actor
        spawn(self._watch(name, actor))

    async def _watch(self, name: str, actor: Any) -> None:
        while record := self._state.stores.get(name):
            try:
                address = self.addresses[name] = await actor.address.remote()
                record.socket_path, record.pid, record.grace_ends = address.socket_path, address.pid, 0
                self._changed()
                await actor.outlast.remote()
            except (ActorDiedError, ActorUnschedulableError):
                if name in self._state.stores:
                    _log.warning("a store died; starting another")
                break
            except RayError:
                await asyncio.sleep(0.2)
        self._forget(name)

    def _forget(self, name: str) -> None:
        for table in (self._state.stores, self._actors, self.addresses):
            table.pop(name, None)
        self._changed()
