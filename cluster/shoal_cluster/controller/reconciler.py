"""The controller's loop: observe, plan, save the checkpoint, publish, and act."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable

from shoal_cluster.controller.checkpoint import CheckpointStore, SavedState
from shoal_cluster.controller.clock import now
from shoal_cluster.controller.instance_manager import InstanceManager
from shoal_cluster.controller.journal import kill_frozen_journal, replace_journal, start_journal, stop_journal
from shoal_cluster.controller.nodes import GpuDemand, live_nodes
from shoal_cluster.controller.periodic import Attempts, repeat
from shoal_cluster.controller.plan.actions import Action, Verb
from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.controller.plan.planner import Planner
from shoal_cluster.controller.plan.subscribers import EXPIRE_EVERY_S
from shoal_cluster.runtime import ray_internals
from shoal_cluster.runtime.actors import kill_actor
from shoal_cluster.runtime.process import Signal, spawn
from shoal_cluster.scheduling.routing_table import JOURNAL, RoutingTable, SyncRequest, SyncResponse

_TICK_S = 0.5
_DRAIN_CHECK_S = 1
_NODE_CHECK_S = 5
_REFRESH_S = 1
_log = logging.getLogger(__name__)


class Reconciler:
    """Runs the planner after each event, and on a timer only while the plan is not settled."""

    def __init__(self, planner: Planner, checkpoint: SavedState, checkpoints: CheckpointStore) -> None:
        self.planner = planner
        self.nodes: list[Node] = []
        self.steps_done = 0
        """The number of the last step that succeeded."""
        self.instances = InstanceManager(planner, self.wake)
        self._checkpoint = checkpoint
        self._checkpoints = checkpoints
        self._published: RoutingTable | None = None
        self._pending: deque[Action] = deque()
        self._gpu_demand = GpuDemand()
        self._replacing_journal: asyncio.Task[None] | None = None
        self._steps_begun = 0
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._stepped = Signal()
        self._reported = Signal()
        self._news = Signal()

    async def run(self) -> None:
        await asyncio.gather(
            self._step_when_due(),
            repeat("checking for draining nodes", self._check_draining, lambda: _DRAIN_CHECK_S),
            repeat("listing the nodes", self.check_nodes, lambda: _NODE_CHECK_S),
            repeat("checking the subscribers", self._expire_subscribers, lambda: EXPIRE_EVERY_S),
        )

    def wake(self) -> None:
        self._due.set()

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Returns once a step has made the condition true."""
        self.wake()
        while not condition():
            await self._stepped.wait(1)

    async def next_step(self, timeout_s: float) -> None:
        await self._stepped.wait(timeout_s)

    async def propagate(self) -> None:
        """Returns once every router has a routing table that reflects the state as it is now."""
        begun = self._steps_begun
        await self.wait_until(lambda: self.steps_done > begun)
        serial = self._published.serial if self._published else 0
        while not self.planner.subscribers.all_have(serial):
            await self._reported.wait(1)

    async def sync(self, request: SyncRequest) -> SyncResponse:
        """Records a subscriber's report, and holds its call until there is news for it."""
        subscribers = self.planner.subscribers
        if active := subscribers.active_models(request):
            self.instances.ping_soon(active)
        state = self.planner.state
        journal = state.journal, state.journal_error
        if subscribers.heard(request, now()):
            self._wake_soon()
        if (state.journal, state.journal_error) != journal:
            self.wake()
        self._reported.fire()
        if not self._table_for(request) and request.refresh_number == subscribers.refresh_number:
            await self._news.wait(request.wait_s)
        return SyncResponse(
            self._table_for(request), subscribers.refresh_number, subscribers.demand_besides(request.subscriber)
        )

    def leave(self, request: SyncRequest) -> None:
        self.planner.subscribers.heard(request, now())
        self.planner.subscribers.leave(request.subscriber)
        self._reported.fire()
        self._wake_soon()

    async def refresh_reports(self) -> None:
        """Has every subscriber report now, and waits a moment for them."""
        number, deadline = self.planner.subscribers.begin_refresh(now()), now() + _REFRESH_S
        self._news.fire()
        while not self.planner.subscribers.all_refreshed(number) and now() < deadline:
            await self._reported.wait(deadline - now())

    async def check_nodes(self) -> None:
        nodes = await asyncio.to_thread(live_nodes)
        if {(node.id, node.draining) for node in nodes} != {(node.id, node.draining) for node in self.nodes}:
            self.nodes = nodes
            self.wake()

    async def stop_everything(self) -> None:
        """Unloads every instance and stops the journal. Call it once `run` has been cancelled."""
        if self._replacing_journal:
            self._replacing_journal.cancel()
        self.instances.warm.keep_on(())
        await asyncio.gather(*map(self.instances.stop, self.planner.state.instances))
        await stop_journal(self.planner.settings.name)

    async def _step_when_due(self) -> None:
        attempts = Attempts("reconciling", self._step)
        while True:
            self._due.clear()
            if self._timer:
                self._timer.cancel()
                self._timer = None
            if not await attempts.run():  # Most likely the head is down, and will be back.
                await asyncio.sleep(_TICK_S)
                continue
            if not self.planner.settled:
                self._wake_soon()
            await self._due.wait()

    async def _step(self) -> None:
        self._steps_begun += 1
        self.nodes = await asyncio.to_thread(live_nodes)
        self._pending += self.planner.plan(self.nodes, now())
        await self._checkpoints.save(self._checkpoint)
        if self.planner.routing_table is not self._published:
            self._published = self.planner.routing_table
            self.planner.subscribers.expect_reports(now())
            self._news.fire()
        while self._pending:  # An action stays queued if carrying it out fails, so it is neither lost nor logged twice.
            await self._carry_out(self._pending[0])
            self._log(self._pending.popleft())
        self._gpu_demand.show(self.planner.instances.waiting_for_a_device())
        self.instances.warm.keep_on(self.planner.nodes_to_keep_warm(self.nodes))
        self.steps_done = self._steps_begun
        self._stepped.fire()

    async def _carry_out(self, action: Action) -> None:
        journal = self.planner.settings, self.planner.state.deployment, self.planner.instances.generation
        if action.verb is Verb.START_INSTANCE:
            await self.instances.start(action.target)
        elif action.verb is Verb.STOP_INSTANCE:
            self.instances.stop(action.target)
        elif action.verb is Verb.START_JOURNAL:
            await start_journal(*journal)
            spawn(kill_frozen_journal(self.planner.state.journal))
        elif action.verb is Verb.KILL_JOURNAL:
            await asyncio.to_thread(kill_actor, self.planner.settings.name, JOURNAL)
            await start_journal(*journal)
        elif action.verb is Verb.UPGRADE_JOURNAL and (not self._replacing_journal or self._replacing_journal.done()):
            self._replacing_journal = spawn(replace_journal(*journal))

    def _log(self, action: Action) -> None:
        # A failed load that stops the start-up is reported as the start-up's own error.
        stops_startup = self._checkpoint.startup_error is None and self.planner.settings.exit_on_error
        if not (action.verb is Verb.FAIL_LOAD and stops_startup):
            _log.log(action.log_level, "%s", action)

    def _wake_soon(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(_TICK_S, self.wake)

    def _table_for(self, request: SyncRequest) -> RoutingTable | None:
        return self._published if self._published and self._published.serial != request.report.serial else None

    async def _check_draining(self) -> None:
        draining = await asyncio.to_thread(ray_internals.draining_nodes)
        if any(node.draining != (node.id in draining) for node in self.nodes):
            self.wake()

    async def _expire_subscribers(self) -> None:
        if self.planner.subscribers.expire(now()):
            self._reported.fire()
            self.wake()
