"""A home's side of its links to instances."""

import itertools
import math
from collections.abc import Mapping

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure
from shoal_cluster.scheduling.batching import Candidate, next_batch
from shoal_cluster.scheduling.dynamic_batcher import MAX_CRASHES, crashed
from shoal_cluster.scheduling.liveness import PING_TIMEOUT_S
from shoal_cluster.scheduling.messages import Message, Ping
from shoal_cluster.scheduling.routing_table import RevisionInfo
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.sequences.messages import Adopt, Advance, Advanced, Forget, Outcome, Work
from shoal_cluster.sequences.pool import RECOVERED, Owner, PendingStep, Pool, SequenceQueue, StepPhase
from shoal_cluster.sequences.replication.views import Send
from shoal_cluster.sequences.sequencer import Sequencer


class SequenceBatcher:
    """Sends batches of steps to instances, takes their results, and moves sequences off those that fail or drain.

    A result counts only while its step is still running on that instance, so a former owner's is ignored.
    """

    def __init__(self, sequencer: Sequencer, counts: dict[int, Counts]) -> None:
        self._sequencer = sequencer
        self._pools = sequencer.pools
        self._counts = counts
        self.owners: dict[str, Owner] = {}

    def update(self, revisions: Mapping[str, RevisionInfo], now: float) -> None:
        for revision, info in revisions.items():
            if revision not in self._pools:
                self._pools[revision] = Pool(revision, info, self._counts.setdefault(info.version, Counts()))
            pool = self._pools[revision]
            pool.info = info
            for name in info.instances if pool.stateful else ():
                if name not in self.owners:
                    self.owners[name] = pool.owners[name] = Owner(name, pool, now)
        for name, owner in list(self.owners.items()):
            if owner.pool.revision not in revisions or name not in owner.pool.info.instances:
                self.disconnected(name, now)
                del self.owners[name], owner.pool.owners[name]
                for queue in list(owner.queues.values()):
                    self._lose_state(queue, now)
        for revision in self._pools.keys() - revisions.keys():
            for queue in list(self._pools.pop(revision).backlog.in_order()):
                self._sequencer.end(queue, "lost")
                self._sequencer.consider(queue, now)

    def connected(self, name: str, send: Send, now: float) -> None:
        if owner := self.owners.get(name):
            owner.send, owner.silent = send, False
            send(Adopt(self._sequencer.epoch, [queue.run for queue in owner.queues.values()]))

    def disconnected(self, name: str, now: float) -> None:
        """Requeues the interrupted steps, and moves the instance's sequences elsewhere.

        Sequences that cannot move stay, because only the controller can tell that their instance is dead.
        """
        if (owner := self.owners.get(name)) is None or owner.send is None:
            return
        interrupted, owner.send, owner.running = self._still_running(owner), None, []
        for pending in interrupted:
            pending.queue.owner_has_state = False
            pending.crashes, pending.alone, pending.layout = pending.crashes + 1, True, pending.call.key
            if pending.crashes >= MAX_CRASHES:
                if not owner.pool.info.recoverable:  # The step may have changed the only copy of the state.
                    self._sequencer.end(pending.queue, "lost")
                self._sequencer.refuse(pending, crashed(owner.pool.info.model))
            self._sequencer.resume(pending.queue, now)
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
            if owner.running or (owner.queues and owner.send is None):
                wake = min(wake, self._check_liveness(owner, now))
        for pool in self._pools.values():
            if pool.info.draining and pool.info.recoverable:
                self._drain(pool, now)
            for queue in pool.admit():
                self._sequencer.consider(queue, now)
        for owner in self.owners.values():
            if owner.ready.rows and owner.send and not owner.running:
                batch = next_batch(owner.ready, owner.ready.most_urgent(), now)
                wake = min(wake, self._send(owner, owner.send, batch, now) if isinstance(batch, Candidate) else batch)
        return wake

    def _check_liveness(self, owner: Owner, now: float) -> float:
        if owner.liveness.should_ping(now) and owner.send:
            owner.send(Ping())
        # A model that holds the GIL is silent too. The wait doubles with each move, so a long step can finish.
        if owner.liveness.is_silent(now, PING_TIMEOUT_S * 2 ** max((step.moves for step in owner.running), default=0)):
            owner.silent = True
            if owner.pool.free_slots():
                self._evacuate(owner, now)
        return owner.liveness.next_check(now)

    def _evacuate(self, owner: Owner, now: float) -> None:
        for queue in list(owner.queues.values()):
            if owner.pool.info.recoverable or not (queue.count or queue.step_phase is StepPhase.RUNNING):
                self._move(queue, now)

    def _drain(self, pool: Pool, now: float) -> None:
        """Moves as many sequences off draining instances as there are free slots. The rest keep running there."""
        leaving = (owner for name, owner in pool.owners.items() if name in pool.info.draining)
        queues = (
            queue for owner in leaving for queue in owner.queues.values() if queue.step_phase is not StepPhase.RUNNING
        )
        displaced = sum(queue.count > 0 for queue in itertools.islice(pool.backlog.in_order(), pool.free_slots()))
        for queue in list(itertools.islice(queues, pool.free_slots() - displaced)):
            self._move(queue, now)

    def _move(self, queue: SequenceQueue, now: float) -> None:
        assert queue.owner and queue.pool
        if queue.owner.send:
            queue.owner.send(Forget(self._sequencer.epoch, queue.run, "moved"))
        queue.owner.unassign(queue)
        if queue.step_phase is StepPhase.RUNNING:
            queue.steps[0].moves += 1
            queue.step_phase = StepPhase.WAITING
        if queue.count:
            queue.pool.counts.moves += 1
            queue.pool.enter_backlog(queue, RECOVERED, now)
        self._sequencer.consider(queue, now)

    def _lose_state(self, queue: SequenceQueue, now: float) -> None:
        if queue.state is not None or not queue.count:
            self._move(queue, now)
        else:
            self._sequencer.end(queue, "lost")
            self._sequencer.consider(queue, now)

    def _send(self, owner: Owner, send: Send, batch: Candidate[PendingStep], now: float) -> float:
        work = []
        for pending in batch.entries:
            queue, call, step = pending.queue, pending.call, pending.step
            owner.retract(queue)
            queue.step_phase = StepPhase.RUNNING
            state = None if queue.owner_has_state else queue.state
            unchecked = step.revision != owner.pool.revision
            identity = (queue.run, queue.sequence_id, queue.count + 1, queue.slot, call.key, call.fingerprint)
            work.append(Work(*identity, step.end, step.request, state, unchecked))
        owner.running, owner.sent_at = batch.entries, now
        owner.liveness.heard(now)
        send(Advance(self._sequencer.epoch, work))
        return owner.liveness.next_check(now)

    def _still_running(self, owner: Owner) -> list[PendingStep]:
        return [
            step for step in owner.running if step.queue.step_phase is StepPhase.RUNNING and step.queue.owner is owner
        ]

    def _complete(self, owner: Owner, message: Advanced, now: float) -> None:
        sequencer, counts = self._sequencer, owner.pool.counts
        running, owner.running = owner.running, []
        latencies_s = []
        for pending, outcome in zip(running, message.outcomes, strict=True):
            queue = pending.queue
            if queue.step_phase is not StepPhase.RUNNING or queue.owner is not owner:
                continue
            if isinstance(outcome, Outcome):
                sequencer.commit(queue, outcome, now)
                if outcome.succeeded:
                    latencies_s.append(now - pending.arrived)
                else:
                    counts.record_failure(Code.INTERNAL, now - pending.arrived)
                continue
            if isinstance(outcome, Failure):
                sequencer.refuse(pending, outcome)
            elif queue.state is None or not queue.owner_has_state:
                sequencer.end(queue, "lost")
            queue.owner_has_state = False
            sequencer.resume(queue, now)
        if latencies_s:
            counts.record_successes(latencies_s, len(latencies_s), now - owner.sent_at, message.timing)
