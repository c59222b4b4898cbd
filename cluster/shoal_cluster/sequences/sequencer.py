"""The life of a sequence: what START, END, a result, a timeout and an idle spell do to it."""

from collections.abc import Callable
from functools import partial

from shoal_cluster.errors import Code
from shoal_cluster.replication.ledger import Ledger, SequenceRecord, Table
from shoal_cluster.replication.replica import Commit
from shoal_cluster.request import Failure
from shoal_cluster.scheduling.dispatcher import MEMORY_FULL
from shoal_cluster.scheduling.timers import Timers
from shoal_cluster.sequences.desk import Desk
from shoal_cluster.sequences.lanes import RECOVERED, Lane, Lanes, PendingStep, Phase
from shoal_cluster.sequences.messages import MINTED, Call, Forget, Outcome, Step
from shoal_cluster.sequences.pool import Owner, Pool
from shoal_cluster.sequences.sessions import Sessions
from shoal_cluster.sequences.tombstones import Tombstones

_STEP_OVERHEAD_BYTES = 1024
_GRACE_AFTER_FAILOVER_S = 5
TIMED_OUT = Failure(Code.UNAVAILABLE, "Request timeout expired: timeout of the corresponding sequence")
_CANCELLED = Failure(Code.CANCELLED, "the request was cancelled")
_BACKLOG_FULL = Failure(Code.UNAVAILABLE, "Exceeds maximum queue size; retry later or raise shoal.max_backlog")
_RETIRED = Failure(Code.UNAVAILABLE, "that version of the model is not at ready state for new sequences")


class Sequencer:
    """Every change to a lane ends in `consider`, which puts it wherever it should now wait."""

    def __init__(
        self,
        ledger: Ledger,
        desk: Desk,
        tombstones: Tombstones,
        sessions: Sessions,
        after_commit: Callable[[Commit], None],
        epoch: int,
        max_bytes: int,
    ) -> None:
        self._ledger = ledger
        self._desk = desk
        self._tombstones = tombstones
        self._sessions = sessions
        self._after_commit = after_commit
        self._max_bytes = max_bytes
        self._bytes = self._runs = 0
        self._timeouts: Timers[PendingStep] = Timers()
        self._idle: Timers[Lane] = Timers()
        self.epoch = epoch
        self.lanes = Lanes()
        self.pools: dict[str, Pool] = {}
        self.pending: dict[bytes, PendingStep] = {}

    def recover(self, now: float) -> None:
        """Picks up the sequences of the ledger. Those that cannot move have first claim to their slots."""
        for run, record in sorted(self._ledger.sequences.items(), key=lambda item: item[1].state is not None):
            pool = self.pools.get(record.revision)
            lane = self.lanes.add(record.sequence_id, record.session, pool.route.version if pool else 0)
            lane.run, lane.pool, lane.count, lane.state = run, pool, record.steps, record.state
            owner = pool.owners.get(record.instance) if pool else None
            if owner and record.slot not in owner.lanes:
                owner.seat(lane, record.slot)
            if pool is None or not record.replicated or (lane.owner is None and record.state is None):
                self.end(lane, "lost")
            self.consider(lane, now + _GRACE_AFTER_FAILOVER_S)

    def submit(self, call: Call, step: Step, now: float) -> None:
        size, pool = len(step.request) + _STEP_OVERHEAD_BYTES, self.pools.get(step.revision)
        if self._bytes and self._bytes + size > self._max_bytes:
            self._desk.dismiss(call.key, MEMORY_FULL)
            return
        version = pool.route.version if pool else 0
        lane = self.lanes.find(step, call.session, version) or self.lanes.add(step.sequence_id, call.session, version)
        pending = PendingStep(lane=lane, call=call, step=step, layout=(step.revision, step.layout), arrived=now)
        self.pending[call.key] = pending
        self._bytes += size
        if step.timeout_s:
            self._timeouts.set(pending, now + step.timeout_s)
        if step.start:
            lane.unpinned = not step.pinned
        lane.steps.append(pending)
        if len(lane.steps) == 1:
            self.consider(lane, now)

    def abandoned(self, key: bytes, now: float) -> None:
        if pending := self.pending.get(key):
            self._give_up(pending, _CANCELLED, now)

    def close_session(self, session: str, reason: str, now: float) -> None:
        self._sessions.end(session, reason)
        if lane := self.lanes.of_session(session):
            self.end(lane, reason)
            self.consider(lane, now)

    def advance(self, now: float) -> None:
        for pending in self._timeouts.pop_due(now):
            pending.timed_out = True
            self._give_up(pending, TIMED_OUT, now)
        for lane in self._idle.pop_due(now):
            self.end(lane, "expired")
            self.consider(lane, now)
        for session in self._sessions.idle.pop_due(now):
            if (busy := self.lanes.of_session(session)) and busy.steps:
                self._sessions.touch(session, now)
            else:
                self.close_session(session, "expired", now)

    def next_wake(self) -> float:
        return min(self._timeouts.earliest(), self._idle.earliest(), self._sessions.idle.earliest())

    def consider(self, lane: Lane, now: float) -> None:
        if lane.phase is not Phase.WAITING:
            return
        # A step that could not be given up while it ran may have come back unfinished.
        if lane.steps and ((head := lane.steps[0]).timed_out or not self._desk.waiters(head.call.key)):
            self._drop(head, TIMED_OUT)
        while lane.steps and (refusal := self._accept(lane, lane.steps[0])):
            self.refuse(lane.steps[0], refusal)
        if lane.run and not lane.count and not lane.steps:
            self.end(lane, None)  # A session's first step never ran.
        if not (pool := lane.pool):
            self.lanes.remove(lane)
            return
        if lane.steps:
            self._idle.clear(lane)
            head = lane.steps[0]
            if not lane.offered:
                head.level = pool.policy.level_of(head.step.priority)
                if lane.owner:
                    lane.offered = head
                    lane.owner.ready.add(head)
        elif lane.session:
            self._sessions.touch(lane.session, now)
        else:
            self._idle.set(lane, now + pool.idle_s)
        if lane.owner is None:
            pool.enter_backlog(lane, RECOVERED if lane.count else lane.steps[0].level, now)

    def commit(self, lane: Lane, outcome: Outcome, now: float) -> None:
        """The key, the answer and the new state enter the ledger together, so they survive together or not at all."""
        assert lane.pool and lane.owner
        replicated = lane.pool.options.replicate_state
        lane.count, lane.state, lane.owner_has_state = lane.count + 1, outcome.state, True
        # Even without replication the backup hears of a start, so that it can say "lost" and not "unknown".
        replicate = replicated or lane.count == 1
        self._desk.commit(outcome.key, outcome.fingerprint, outcome.answer, now, replicate=replicate)
        if outcome.end:
            self.end(lane, "ended")
        elif replicate:
            record = SequenceRecord(
                lane.sequence_id,
                lane.session,
                lane.pool.revision,
                lane.owner.name,
                lane.slot,
                lane.count,
                lane.state,
                replicated,
            )
            self._ledger.write((Table.SEQUENCES, lane.run, record))
        if done := self.pending.get(outcome.key):
            self._remove(done)
        if replicate:
            lane.phase = Phase.COMMITTING
            self._after_commit(partial(self.resume, lane))
        else:
            self.resume(lane, now)

    def resume(self, lane: Lane, now: float) -> None:
        lane.phase = Phase.WAITING
        self.consider(lane, now)

    def refuse(self, pending: PendingStep, failure: Failure) -> None:
        pending.ends_in_gap |= pending.step.start  # The steps behind it must not run on an earlier sequence.
        self._remove(pending)
        self._desk.dismiss(pending.call.key, failure)
        if pool := self.pools.get(pending.step.revision):
            pool.counts.record_failure(failure.code)

    def end(self, lane: Lane, reason: str | None) -> None:
        """Without a reason, it is as if the sequence had never begun. Call `consider` afterwards."""
        if not lane.run:
            return
        if lane.owner:
            self._after_commit(partial(_forget, lane.owner, Forget(self.epoch, lane.run, reason or "cancelled")))
        if lane.pool:
            lane.pool.release(lane)
        if lane.count:
            self._ledger.write((Table.SEQUENCES, lane.run, None))
        if reason and lane.session:
            self._sessions.end(lane.session, reason)
        elif reason and reason != "restarted":
            self._tombstones.erect(lane.sequence_id, "", reason)
        if lane.phase is Phase.RUNNING:
            lane.phase = Phase.WAITING
        self._idle.clear(lane)
        lane.run, lane.pool, lane.count, lane.state = b"", None, 0, None

    def _accept(self, lane: Lane, head: PendingStep) -> Failure | None:
        """A step is judged when its turn comes, since those before it may end or start the sequence."""
        if lane.session and lane.session not in self._sessions:
            return self._tombstones.no_session(lane.session)
        if lane.run and not (head.step.start and lane.count):
            return None
        if not head.step.start and not lane.session:
            return self._tombstones.no_sequence(lane.sequence_id)
        pool = self.pools.get(head.step.revision)
        if pool is None or (head.step.pinned and not pool.route.current and not lane.session):
            return _RETIRED
        owner, slot = lane.owner if lane.pool is pool else None, lane.slot
        if not owner and pool.backlog.rows >= pool.options.max_backlog + pool.free_slots():
            return _BACKLOG_FULL
        self.end(lane, "restarted")
        self._runs += 1
        lane.run, lane.pool, lane.version = b"%d.%d" % (self.epoch, self._runs), pool, pool.route.version
        if owner and owner.takes_sequences:
            owner.seat(lane, slot)
        return None

    def _give_up(self, pending: PendingStep, failure: Failure, now: float) -> None:
        lane = pending.lane
        if not pending.is_running:
            self._drop(pending, failure)
            self.consider(lane, now)

    def _drop(self, pending: PendingStep, failure: Failure) -> None:
        # Without a key the client cannot make good the gap, so the sequence ends where the step stood.
        pending.ends_in_gap |= not pending.lane.session and pending.call.key.startswith(MINTED)
        self.refuse(pending, failure)

    def _remove(self, pending: PendingStep) -> None:
        lane = pending.lane
        if lane.offered is pending and lane.owner:
            lane.owner.retract(lane)
        position = lane.steps.index(pending)
        del lane.steps[position]
        if pending.ends_in_gap and position:
            lane.steps[position - 1].ends_in_gap = True
        elif pending.ends_in_gap:
            self.end(lane, "cancelled")
        del self.pending[pending.call.key]
        self._bytes -= len(pending.step.request) + _STEP_OVERHEAD_BYTES
        self._timeouts.clear(pending)


def _forget(owner: Owner, message: Forget, now: float) -> None:
    if owner.send:
        owner.send(message)
