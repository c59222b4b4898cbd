"""A home's dealings with instances: batches out, results in, and sequences moved off those that fail or leave."""

import itertools
import math
from collections.abc import Mapping

from shoal_cluster.errors import Code
from shoal_cluster.replication.views import Send
from shoal_cluster.request import Failure
from shoal_cluster.routes import RevisionRoute
from shoal_cluster.scheduling.dispatcher import MAX_CRASHES, crashed
from shoal_cluster.scheduling.liveness import PATIENCE_S
from shoal_cluster.scheduling.messages import Message, Ping
from shoal_cluster.scheduling.queue import Cut
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.sequences.lanes import RECOVERED, Lane, PendingStep, Phase
from shoal_cluster.sequences.messages import Adopt, Advance, Advanced, Forget, Outcome, Work
from shoal_cluster.sequences.pool import Owner, Pool
from shoal_cluster.sequences.sequencer import Sequencer


class Crew:
    """An instance's result counts only while the lane is running there, so a former owner answers nobody."""

    def __init__(self, sequencer: Sequencer, counts: dict[int, Counts]) -> None:
        self._sequencer = sequencer
        self._pools = sequencer.pools
        self._counts = counts
        self.owners: dict[str, Owner] = {}

    def update(self, routes: Mapping[str, RevisionRoute], now: float) -> None:
        for revision, route in routes.items():
            if revision not in self._pools:
                self._pools[revision] = Pool(revision, route, self._counts.setdefault(route.version, Counts()))
            pool = self._pools[revision]
            pool.route = route
            for name in route.instances if pool.stateful else ():
                if name not in self.owners:
                    self.owners[name] = pool.owners[name] = Owner(name, pool, now)
        for name, owner in list(self.owners.items()):
            if owner.pool.revision not in routes or name not in owner.pool.route.instances:
                self.disconnected(name, now)
                del self.owners[name], owner.pool.owners[name]
                for lane in list(owner.lanes.values()):
                    self._lose_state(lane, now)
        for revision in self._pools.keys() - routes.keys():
            for lane in list(self._pools.pop(revision).backlog.in_order()):
                self._sequencer.end(lane, "lost")
                self._sequencer.consider(lane, now)

    def connected(self, name: str, send: Send, now: float) -> None:
        if owner := self.owners.get(name):
            owner.send, owner.silent = send, False
            send(Adopt(self._sequencer.epoch, [lane.run for lane in owner.lanes.values()]))

    def disconnected(self, name: str, now: float) -> None:
        """Sequences that cannot move stay, because only the controller can tell that their instance is dead."""
        if (owner := self.owners.get(name)) is None or owner.send is None:
            return
        interrupted, owner.send, owner.running = self._still_running(owner), None, []
        for pending in interrupted:
            pending.lane.owner_has_state = False
            pending.crashes, pending.alone, pending.layout = pending.crashes + 1, True, pending.call.key
            if pending.crashes >= MAX_CRASHES:
                if not owner.pool.route.recoverable:  # The step may have changed the only copy.
                    self._sequencer.end(pending.lane, "lost")
                self._sequencer.refuse(pending, crashed(owner.pool.route.model))
            self._sequencer.resume(pending.lane, now)
        self._evacuate(owner, now)

    def receive(self, name: str, message: Message, now: float) -> None:
        if (owner := self.owners.get(name)) is None:
            return
        owner.liveness.heard(now)
        owner.silent = False
        if isinstance(message, Advanced):
            self._complete(owner, message, now)

    def advance(self, now: float) -> float:
        wake = math.inf
        for owner in self.owners.values():
            if owner.running or (owner.lanes and owner.send is None):
                wake = min(wake, self._check_on(owner, now))
        for pool in self._pools.values():
            if pool.route.draining and pool.route.recoverable:
                self._thin_out(pool, now)
            for lane in pool.admit():
                self._sequencer.consider(lane, now)
        for owner in self.owners.values():
            if owner.ready.rows and owner.send and not owner.running:
                cut = owner.ready.next_batch(now)
                wake = min(wake, self._send(owner, owner.send, cut, now) if isinstance(cut, Cut) else cut)
        return wake

    def _check_on(self, owner: Owner, now: float) -> float:
        if owner.liveness.should_ping(now) and owner.send:
            owner.send(Ping())
        # A model that holds the interpreter's lock is silent too. Doubling lets its step finish in the end.
        if owner.liveness.is_silent(now, PATIENCE_S * 2 ** max((step.moves for step in owner.running), default=0)):
            owner.silent = True
            if owner.pool.free_slots():
                self._evacuate(owner, now)
        return owner.liveness.next_check(now)

    def _evacuate(self, owner: Owner, now: float) -> None:
        for lane in list(owner.lanes.values()):
            if owner.pool.route.recoverable or not (lane.count or lane.phase is Phase.RUNNING):
                self._move(lane, now)

    def _thin_out(self, pool: Pool, now: float) -> None:
        """Moves only as many sequences as have somewhere to go. The rest carry on where they are."""
        leaving = (owner for name, owner in pool.owners.items() if name in pool.route.draining)
        lanes = (lane for owner in leaving for lane in owner.lanes.values() if lane.phase is not Phase.RUNNING)
        homeless = sum(lane.count > 0 for lane in itertools.islice(pool.backlog.in_order(), pool.free_slots()))
        for lane in list(itertools.islice(lanes, pool.free_slots() - homeless)):
            self._move(lane, now)

    def _move(self, lane: Lane, now: float) -> None:
        assert lane.owner and lane.pool
        if lane.owner.send:
            lane.owner.send(Forget(self._sequencer.epoch, lane.run, "moved"))
        lane.owner.unseat(lane)
        if lane.phase is Phase.RUNNING:
            lane.steps[0].moves += 1
            lane.phase = Phase.WAITING
        if lane.count:
            lane.pool.counts.moves += 1
            lane.pool.enter_backlog(lane, RECOVERED, now)
        self._sequencer.consider(lane, now)

    def _lose_state(self, lane: Lane, now: float) -> None:
        if lane.state is not None or not lane.count:
            self._move(lane, now)
        else:
            self._sequencer.end(lane, "lost")
            self._sequencer.consider(lane, now)

    def _send(self, owner: Owner, send: Send, cut: Cut[PendingStep], now: float) -> float:
        work = []
        for pending in cut.tickets:
            lane, call, step = pending.lane, pending.call, pending.step
            owner.retract(lane)
            lane.phase = Phase.RUNNING
            state = None if lane.owner_has_state else lane.state
            unchecked = step.revision != owner.pool.revision
            identity = (lane.run, lane.sequence_id, lane.count + 1, lane.slot, call.key, call.fingerprint)
            work.append(Work(*identity, step.end, step.request, state, unchecked))
        owner.running, owner.sent_at = cut.tickets, now
        owner.liveness.heard(now)
        send(Advance(self._sequencer.epoch, work))
        return owner.liveness.next_check(now)

    def _still_running(self, owner: Owner) -> list[PendingStep]:
        return [step for step in owner.running if step.lane.phase is Phase.RUNNING and step.lane.owner is owner]

    def _complete(self, owner: Owner, message: Advanced, now: float) -> None:
        sequencer, counts = self._sequencer, owner.pool.counts
        running, owner.running = owner.running, []
        latencies_s = []
        for pending, outcome in zip(running, message.outcomes, strict=True):
            lane = pending.lane
            if lane.phase is not Phase.RUNNING or lane.owner is not owner:
                continue
            if isinstance(outcome, Outcome):
                sequencer.commit(lane, outcome, now)
                if outcome.succeeded:
                    latencies_s.append(now - pending.arrived)
                else:
                    counts.record_failure(Code.INTERNAL, now - pending.arrived)
                continue
            if isinstance(outcome, Failure):
                sequencer.refuse(pending, outcome)
            elif lane.state is None or not lane.owner_has_state:
                sequencer.end(lane, "lost")
            lane.owner_has_state = False
            sequencer.resume(lane, now)
        if latencies_s:
            counts.record_successes(latencies_s, len(latencies_s), now - owner.sent_at, message.timing)
