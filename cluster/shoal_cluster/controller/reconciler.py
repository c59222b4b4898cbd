"""The controller's loop: observe, plan, save the checkpoint, publish, and act."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable

import msgspec

from shoal_cluster.controller.checkpoint import CheckpointStore
from shoal_cluster.controller.clock import now
from shoal_cluster.controller.instance_manager import InstanceManager
from shoal_cluster.controller.journal import kill_frozen_journal, replace_journal, start_journal, stop_journal
from shoal_cluster.controller.nodes import GpuDemand, live_nodes
from shoal_cluster.controller.periodic import Attempts, repeat
from shoal_cluster.controller.plan.actions import Action, Verb
from shoal_cluster.controller.plan.placement import Node
from shoal_cluster.controller.plan.planner import Planner
from shoal_cluster.controller.plan.subscribers import EXPIRE_EVERY_S
from shoal_cluster.controller.saved_state import SavedState
from shoal_cluster.runtime import ray_internals
from shoal_cluster.runtime.actors import kill_actor
from shoal_cluster.runtime.process import Signal, spawn
from shoal_cluster.scheduling.routing_table import JOURNAL, RoutingTable, SyncRequest, SyncResponse

_TICK_S = 0.5
_DRAIN_CHECK_S = 1
_NODE_CHECK_S = 5
_REFRESH_S = 1
_FRESH_NODES_S = 0.1
_COUNTS_SAVED_S = 30  # A subscriber that lives reports its counts again, so these serve only if it dies too.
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
        self._is_on_timer = True
        self._nodes_listed_at = self._counts_saved_at = -math.inf
        self._saved_roll_calls = -1
        self._unsaved: set[str] = set()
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
        planner, state, subscribers = self.planner, self.planner.state, self.planner.subscribers
        if request.publisher != planner.tables.publisher:  # Its counts are complete only once it has heard of that.
            request = msgspec.structs.replace(request, refresh_number=-1)
        facts = state.journal, state.journal_error, state.opened, subscribers.roll_calls
        if active := planner.heard(request, now()):
            self.instances.ping_soon(active)
        if facts[:2] != (state.journal, state.journal_error) or planner.waits_for_reports:
            self.wake()
        elif (
            state.touched
            or subscribers.failovers
            or facts[2:] != (state.opened, subscribers.roll_calls)
            or (active and now() > self._counts_saved_at + _COUNTS_SAVED_S)
        ):
            self._wake_soon()
        self._reported.fire()
        if not self._published or not (
            self._lacks_table(request) or request.refresh_number != subscribers.refresh_number
        ):
            await self._news.wait(request.wait_s)
        if self._published is not planner.routing_table:  # No table may be seen before it has been saved.
            await self._news.wait(request.wait_s)
        is_saved = self._published is planner.routing_table
        table, changed = self._news_for(request) if is_saved else (None, None)
        demand = subscribers.demand_besides(request.subscriber)
        return SyncResponse(table, subscribers.refresh_number, demand, planner.tables.publisher, changed)

    def leave(self, request: SyncRequest) -> None:
        self.planner.heard(request, now())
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
        await asyncio.gather(*map(self.instances.stop, self.planner.state.instances))
        self.instances.keep_warm(())
        await stop_journal(self.planner.settings.name)

    async def _step_when_due(self) -> None:
        attempts = Attempts("reconciling", self._step)
        while True:
            self._due.clear()
            if not await attempts.run():  # Most likely the head is down, and will be back.
                await asyncio.sleep(_TICK_S)
                continue
            if not self.planner.settled:
                self._wake_soon()
            await self._due.wait()

    async def _step(self) -> None:
        self._steps_begun += 1
        if now() > self._nodes_listed_at + _FRESH_NODES_S:
            self.nodes, self._nodes_listed_at = await asyncio.to_thread(live_nodes), now()
        on_timer, self._is_on_timer = self._is_on_timer, False
        self._pending += self.planner.plan(self.nodes, now(), on_timer=on_timer)
        await self._save()
        if self.planner.routing_table is not self._published:
            self._published = self.planner.routing_table
            self.planner.subscribers.expect_reports(now())
            self._news.fire()
        while self._pending:  # An action stays queued if carrying it out fails, so it is neither lost nor logged twice.
            await self._carry_out(self._pending[0])
            self._log(self._pending.popleft())
        self._gpu_demand.show(self.planner.instances.waiting_for_a_device())
        self.instances.keep_warm(self.planner.nodes_to_keep_warm(self.nodes), self.planner.instances.crowded)
        self.steps_done = self._steps_begun
        self._stepped.fire()

    async def _save(self) -> None:
        self._unsaved |= self.planner.planned
        roll_calls = self.planner.subscribers.roll_calls
        with_counts = roll_calls != self._saved_roll_calls or now() > self._counts_saved_at + _COUNTS_SAVED_S
        await self._checkpoints.save(self._checkpoint, self._unsaved, with_counts=with_counts)
        self._unsaved = set()
        if with_counts:
            self._saved_roll_calls, self._counts_saved_at = roll_calls, now()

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
        self._timer = self._timer or asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def _tick(self) -> None:
        self._timer, self._is_on_timer = None, True
        self.wake()

    def _lacks_table(self, request: SyncRequest) -> bool:
        is_ours = request.publisher == self.planner.tables.publisher
        return self._published is not None and not (is_ours and self._published.serial == request.report.serial)

    def _news_for(self, request: SyncRequest) -> tuple[RoutingTable | None, set[str] | None]:
        if not self._lacks_table(request):
            return None, None
        if request.publisher == self.planner.tables.publisher:
            return self.planner.tables.since(request.report.serial)
        return self._published, None

    async def _check_draining(self) -> None:
        draining = await asyncio.to_thread(ray_internals.draining_nodes)
        if any(node.draining != (node.id in draining) for node in self.nodes):
            self.wake()

    async def _expire_subscribers(self) -> None:
        if self.planner.subscribers.expire(now()):
            self._reported.fire()
            self.wake()
