"""The controller's loop: decide, write it down, act, publish."""

import asyncio
import logging
import time

import msgspec

from shoal_cluster.config.options import ModelOptions
from shoal_cluster.controller import placement, views
from shoal_cluster.controller.autoscale import Autoscaler
from shoal_cluster.controller.catalog import Plan, make_plan
from shoal_cluster.controller.checkpoint import Checkpoint, Checkpoints
from shoal_cluster.controller.instance_manager import InstanceManager
from shoal_cluster.controller.nodes import live_nodes
from shoal_cluster.controller.placement import Node
from shoal_cluster.controller.reconcile import State, filled_seats, reconcile
from shoal_cluster.controller.stores import Stores
from shoal_cluster.controller.subscribers import Subscribers
from shoal_cluster.runtime.process import Signal
from shoal_cluster.scheduling.routing_table import RoutingTable
from shoal_cluster.scheduling.statistics import Counts

_TICK_S = 0.5
_log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, state: Checkpoint, checkpoints: Checkpoints) -> None:
        self.state = state
        self.nodes: list[Node] = []
        self.subscribers = Subscribers(state)
        self.fleet = InstanceManager(state, self.wake)
        self.stores = Stores(state, self.subscribers, self.wake)
        self.stepped = Signal()
        self._checkpoints = checkpoints
        self._due = asyncio.Event()
        self._autoscalers: dict[str, Autoscaler | None] = {}

    def wake(self) -> None:
        self._due.set()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._due.clear()
            try:
                await self._step()
            except Exception:  # Most likely the head is down, and will be back.
                _log.exception("the controller could not reconcile, and will try again")
                self._due.clear()
            self.stepped.fire()
            tick = loop.call_later(_TICK_S, self.wake)
            await self._due.wait()
            tick.cancel()

    async def settle(self) -> None:
        """Returns once every router has routes that reflect the state as it is now."""
        while self._routes_if_changed():
            self.wake()
            await self.stepped.wait(_TICK_S)
        serial = self.state.serial - 1
        while not self.subscribers.all_have(serial):
            await self.subscribers.reported.wait(_TICK_S)

    async def stop_everything(self) -> None:
        """Call it once `run` has been cancelled."""
        for member in list(self.state.members.values()):
            self.fleet.stop(member)
        await asyncio.gather(*map(self.stores.stop, list(self.state.stores)))
        while self.state.members:
            await asyncio.sleep(0.05)

    async def _step(self) -> None:
        self.nodes = await asyncio.to_thread(live_nodes)
        self.subscribers.review([node.id for node in self.nodes])
        self.fleet.review(self.nodes)
        self._conclude_loads()
        self._autoscale()
        self._release_retired()
        self._reconcile()
        self.stores.review(self.nodes)
        if routes := self._routes_if_changed():
            self.state.serial += 1
        await self._checkpoints.save(self.state)
        if routes:
            self.subscribers.publish(routes)
        await self.fleet.launch({plan.revision.id: plan.revision for plan in self.state.catalog.wanted()})
        await self.stores.launch()

    def _conclude_loads(self) -> None:
        filled = filled_seats(self.state.members.values())
        self.state.catalog.conclude_loads(
            lambda plan: next(filter(None, map(self.fleet.failures.get, plan.seats)), ""),
            lambda plan: filled.issuperset(plan.seats) and self._has_what_it_needs(plan),
            self.state.serial,
        )

    def _has_what_it_needs(self, plan: Plan) -> bool:
        return len(self.stores.addresses) >= 2 or not plan.revision.parsed_config().HasField("sequence_batching")

    def _autoscale(self) -> None:
        plans = self.state.catalog.serving()
        known, self._autoscalers = self._autoscalers, {}
        for plan in plans:
            revision = plan.revision
            if revision.id not in known:
                options = ModelOptions.of(revision.parsed_config())
                known[revision.id] = Autoscaler(options) if options.max_instances else None
            scaler = self._autoscalers[revision.id] = known[revision.id]
            if scaler is None:
                continue
            counts = self.subscribers.statistics().get(revision.model, {}).get(revision.version, Counts())
            waiting = sum(sum(report.queues.get(revision.id, {}).values()) for report in self.subscribers.reports())
            ready = len(filled_seats(self.state.members.values()).intersection(plan.seats))
            if change := scaler.wanted(counts, waiting, len(plan.seats), ready, time.monotonic()) - len(plan.seats):
                policies, gpus = self.state.deployment.settings.host_policies, placement.gpu_count(self.nodes)
                scaled = make_plan(revision, policies, gpus, plan.scale + change)
                plan.seats, plan.scale = scaled.seats, scaled.scale

    def _release_retired(self) -> None:
        catalog = self.state.catalog
        for revision, retired in list(catalog.retired.items()):
            if retired.serial < self.state.serial and self.subscribers.released(revision, retired.serial):
                del catalog.retired[revision]
        catalog.forget_unwanted()

    def _reconcile(self) -> None:
        state, fleet, now = self.state, self.fleet, time.time()
        wanted = dict.fromkeys(seat for plan in state.catalog.wanted() for seat in plan.seats)
        fleet.keep_only(wanted)
        actions = reconcile(
            wanted,
            (seat for plan in state.catalog.routable() for seat in plan.seats),
            state.members.values(),
            lambda seat: fleet.backoff.allows(seat, now),
            lambda member: (
                member.drain_serial < state.serial and self.subscribers.released(member.name, member.drain_serial)
            ),
        )
        for member in actions.drain:
            member.state, member.drain_serial = State.DRAINING, state.serial
        for member in actions.stop:
            fleet.stop(member)
        for seat in actions.start:
            fleet.enlist(seat)

    def _routes_if_changed(self) -> RoutingTable | None:
        state, published = self.state, self.subscribers.routes
        routes = RoutingTable(
            state.serial,
            views.revision_routes(state, self.fleet.addresses),
            views.index(state, self.fleet.failures),
            [model for model, entry in state.catalog.models.items() if entry.error and not entry.serving],
            dict(self.stores.addresses),
            self.stores.leaving,
            state.live_settings,
        )
        # Those who wait for a serial to be acknowledged need it published, even if nothing else differs.
        awaited = [
            *(r.serial for r in state.catalog.retired.values()),
            *(m.drain_serial for m in state.members.values()),
            *(record.leave_serial for record in state.stores.values()),
        ]
        if (
            published
            and state.serial not in awaited
            and msgspec.structs.replace(published, serial=state.serial) == routes
        ):
            return None
        return routes
