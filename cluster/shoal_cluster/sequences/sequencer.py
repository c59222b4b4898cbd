"""The lifecycle of a sequence: what START, END, a result, a timeout and idleness do to it."""

from collections.abc import Callable
from functools import partial

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import Phase, RequestQueue
from shoal_cluster.scheduling.timers import Timers
from shoal_cluster.sequences.duplicates import DuplicateTable
from shoal_cluster.sequences.messages import MINTED, Call, Forget, Outcome, Step
from shoal_cluster.sequences.pool import RECOVERED, Owner, PendingStep, Pool, SequenceQueue, StepPhase
from shoal_cluster.sequences.queues import SequenceQueues
from shoal_cluster.sequences.replication.ledger import Ledger, SequenceRecord, Table
from shoal_cluster.sequences.replication.replica import Commit
from shoal_cluster.sequences.sessions import Sessions
from shoal_cluster.sequences.tombstones import Tombstones

_STEP_OVERHEAD_BYTES = 1024
_GRACE_AFTER_FAILOVER_S = 5
TIMED_OUT = Failure(Code.UNAVAILABLE, "Request timeout expired: timeout of the corresponding sequence")
_CANCELLED = Failure(Code.CANCELLED, "the request was cancelled")
_BACKLOG_FULL = Failure(Code.UNAVAILABLE, "Exceeds maximum queue size; retry later or raise shoal.max_backlog")
_RETIRED = Failure(Code.UNAVAILABLE, "that version of the model is not at ready state for new sequences")


class Sequencer:
    """Orders the steps of a model's sequences, and commits their results to the ledger.

    Every change to a sequence queue is followed by `consider`, which works out what the queue waits for next.
    """

    def __init__(
        self,
        ledger: Ledger,
        duplicates: DuplicateTable,
        tombstones: Tombstones,
        sessions: Sessions,
        after_commit: Callable[[Commit], None],
        epoch: int,
        max_bytes: int,
    ) -> None:
        self._ledger = ledger
        self._duplicates = duplicates
        self._tombstones = tombstones
        self._sessions = sessions
        self._after_commit = after_commit
        self._runs = 0
        # This queue enforces only the memory limit and the timeouts. The sequence queues decide when a step runs.
        self._steps: RequestQueue[PendingStep] = RequestQueue(BatchPolicy(), max_bytes)
        self._idle: Timers[SequenceQueue] = Timers()
        self.epoch = epoch
        self.queues = SequenceQueues()
        self.pools: dict[str, Pool] = {}
        self.pending: dict[bytes, PendingStep] = {}

    def recover(self, now: float) -> None:
        """Restores the ledger's sequences. Those that cannot move to another instance get their slots first."""
        for run, record in sorted(self._ledger.sequences.items(), key=lambda item: item[1].state is not None):
            pool = self.pools.get(record.revision)
            queue = self.queues.add(record.sequence_id, record.session, pool.info.version if pool else 0)
            queue.run, queue.pool, queue.count, queue.state = run, pool, record.steps, record.state
            owner = pool.owners.get(record.instance) if pool else None
            if owner and record.slot not in owner.queues:
                owner.assign(queue, record.slot)
            if pool is None or not record.replicated or (queue.owner is None and record.state is None):
                self.end(queue, "lost")
            self.consider(queue, now + _GRACE_AFTER_FAILOVER_S)

    def submit(self, call: Call, step: Step, now: float) -> None:
        size, pool = len(step.request) + _STEP_OVERHEAD_BYTES, self.pools.get(step.revision)
        if refusal := self._steps.refusal(0, size):
            self._duplicates.dismiss(call.key, refusal)
            return
        version = pool.info.version if pool else 0
        queue = self.queues.find(step, call.session, version) or self.queues.add(
            step.sequence_id, call.session, version
        )
        pending = PendingStep(queue=queue, call=call, step=step, layout=(step.revision, step.layout), arrived=now)
        self.pending[call.key] = pending
        pending.size_bytes = size
        pending.level = serving.policy.level_of(step.priority) if (serving := queue.pool or pool) else step.priority
        self._steps.put(pending, step.timeout_s, Phase.HELD)
        if step.start:
            queue.unpinned = not step.pinned
        queue.steps.append(pending)
        if len(queue.steps) == 1:
            self.consider(queue, now)

    def abandoned(self, key: bytes, now: float) -> None:
        if pending := self.pending.get(key):
            self._give_up(pending, _CANCELLED, now)

    def close_session(self, session: str, reason: str, now: float) -> None:
        self._sessions.end(session, reason)
        if queue := self.queues.of_session(session):
            self.end(queue, reason)
            self.consider(queue, now)

    def advance(self, now: float) -> None:
        for pending, _ in self._steps.timed_out(now):
            pending.timed_out = True
            self._give_up(pending, TIMED_OUT, now)
        for queue in self._idle.pop_due(now):
            self.end(queue, "expired")
            self.consider(queue, now)
        for session in self._sessions.idle.pop_due(now):
            if (busy := self.queues.of_session(session)) and busy.steps:
                self._sessions.touch(session, now)
            else:
                self.close_session(session, "expired", now)

    def next_wake(self) -> float:
        return min(self._steps.next_timeout(), self._idle.earliest(), self._sessions.idle.earliest())

    def consider(self, queue: SequenceQueue, now: float) -> None:
        """Refuses the leading steps that cannot run, then files the queue as ready, idle or waiting for a slot."""
        if queue.step_phase is not StepPhase.WAITING:
            return
        # A step that timed out or was cancelled while it ran is dropped now if it came back without a result.
        if queue.steps and ((head := queue.steps[0]).timed_out or not self._duplicates.waiters(head.call.key)):
            self._drop(head, TIMED_OUT)
        while queue.steps and (refusal := self._accept(queue, queue.steps[0])):
            self.refuse(queue.steps[0], refusal)
        if queue.run and not queue.count and not queue.steps:
            self.end(queue, None)  # A session's first step never ran.
        if not (pool := queue.pool):
            self.queues.remove(queue)
            return
        if queue.steps:
            self._idle.clear(queue)
            head = queue.steps[0]
            if queue.owner and not queue.offered:
                queue.offered = head
                queue.owner.ready.add(head)
        elif queue.session:
            self._sessions.touch(queue.session, now)
        else:
            self._idle.set(queue, now + pool.idle_s)
        if queue.owner is None:
            pool.enter_backlog(queue, RECOVERED if queue.count else queue.steps[0].level, now)

    def commit(self, queue: SequenceQueue, outcome: Outcome, now: float) -> None:
        """Writes a step's key, answer and new state to the ledger together, so that all survive or none does."""
        assert queue.pool and queue.owner
        replicated = queue.pool.options.replicate_state
        queue.count, queue.state, queue.owner_has_state = queue.count + 1, outcome.state, True
        # Even without replication the backup records a start, so that it can report the sequence as lost.
        replicate = replicated or queue.count == 1
        self._duplicates.commit(outcome.key, outcome.fingerprint, outcome.answer, now, replicate=replicate)
        if outcome.end:
            self.end(queue, "ended")
        elif replicate:
            record = SequenceRecord(
                queue.sequence_id,
                queue.session,
                queue.pool.revision,
                queue.owner.name,
                queue.slot,
                queue.count,
                queue.state,
                replicated,
            )
            self._ledger.write((Table.SEQUENCES, queue.run, record))
        if done := self.pending.get(outcome.key):
            self._remove(done)
        if replicate:
            queue.step_phase = StepPhase.COMMITTING
            self._after_commit(partial(self.resume, queue))
        else:
            self.resume(queue, now)

    def resume(self, queue: SequenceQueue, now: float) -> None:
        queue.step_phase = StepPhase.WAITING
        self.consider(queue, now)

    def refuse(self, pending: PendingStep, failure: Failure) -> None:
        pending.ends_in_gap |= pending.step.start  # The steps behind it must not run on an earlier sequence.
        self._remove(pending)
        self._duplicates.dismiss(pending.call.key, failure)
        if pool := self.pools.get(pending.step.revision):
            pool.counts.record_failure(failure.code)

    def end(self, queue: SequenceQueue, reason: str | None) -> None:
        """Ends the open sequence. Without a reason, it leaves no tombstone. Call `consider` afterwards."""
        if not queue.run:
            return
        if queue.owner:
            self._after_commit(partial(_forget, queue.owner, Forget(self.epoch, queue.run, reason or "cancelled")))
        if queue.pool:
            queue.pool.release(queue)
        if queue.count:
            self._ledger.write((Table.SEQUENCES, queue.run, None))
        if reason and queue.session:
            self._sessions.end(queue.session, reason)
        elif reason and reason != "restarted":
            self._tombstones.record(queue.sequence_id, "", reason)
        if queue.step_phase is StepPhase.RUNNING:
            queue.step_phase = StepPhase.WAITING
        self._idle.clear(queue)
        queue.run, queue.pool, queue.count, queue.state = b"", None, 0, None

    def _accept(self, queue: SequenceQueue, head: PendingStep) -> Failure | None:
        """Returns why the head step is refused, or accepts it and starts a sequence if it needs one.

        A step is checked only at the head of its queue, because the steps before it may end or start the sequence.
        """
        if queue.session and queue.session not in self._sessions:
            return self._tombstones.no_session(queue.session)
        if queue.run and not (head.step.start and queue.count):
            return None
        if not head.step.start and not queue.session:
            return self._tombstones.no_sequence(queue.sequence_id)
        pool = self.pools.get(head.step.revision)
        if pool is None or (head.step.pinned and not pool.info.current and not queue.session):
            return _RETIRED
        owner, slot = queue.owner if queue.pool is pool else None, queue.slot
        if not owner and pool.backlog.rows >= pool.options.max_backlog + pool.free_slots():
            return _BACKLOG_FULL
        self.end(queue, "restarted")
        self._runs += 1
        queue.run, queue.pool, queue.version = b"%d.%d" % (self.epoch, self._runs), pool, pool.info.version
        if owner and owner.takes_sequences:
            owner.assign(queue, slot)
        return None

    def _give_up(self, pending: PendingStep, failure: Failure, now: float) -> None:
        queue = pending.queue
        if not pending.is_running:
            self._drop(pending, failure)
            self.consider(queue, now)

    def _drop(self, pending: PendingStep, failure: Failure) -> None:
        # Without a key the client cannot safely resend the step, so the sequence ends at its position.
        pending.ends_in_gap |= not pending.queue.session and pending.call.key.startswith(MINTED)
        self.refuse(pending, failure)

    def _remove(self, pending: PendingStep) -> None:
        queue = pending.queue
        if queue.offered is pending and queue.owner:
            queue.owner.retract(queue)
        position = queue.steps.index(pending)
        del queue.steps[position]
        if pending.ends_in_gap and position:
            queue.steps[position - 1].ends_in_gap = True
        elif pending.ends_in_gap:
            self.end(queue, "cancelled")
        del self.pending[pending.call.key]
        self._steps.move(pending, Phase.DONE)


def _forget(owner: Owner, message: Forget, now: float) -> None:
    if owner.send:
        owner.send(message)
