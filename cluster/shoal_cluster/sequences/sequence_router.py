"""A router's side of sequences: it finds each step's owner, places sequences that have none, and resends."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import Failure, Response, Result, SequenceId
from shoal_cluster.core.settings import Settings
from shoal_cluster.core.tenants import Tenant, name_of
from shoal_cluster.scheduling.budget import RequestAccount
from shoal_cluster.scheduling.delivered import CUT_SHORT, send_rest
from shoal_cluster.scheduling.dynamic_batcher import no_instance
from shoal_cluster.scheduling.instance_link import PING_TIMEOUT_S
from shoal_cluster.scheduling.messages import Drop
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import DEADLINE_PASSED, MEMORY_FULL, Phase, RequestQueue
from shoal_cluster.scheduling.routing_table import RoutingTable
from shoal_cluster.sequences import answers, ways
from shoal_cluster.sequences.answers import ROUTER_KEY
from shoal_cluster.sequences.journal import SUPERSEDED, Claim, End, Found, Holder, Lookup, Row
from shoal_cluster.sequences.journal_client import JournalClient, patience_s
from shoal_cluster.sequences.messages import RECOVERED, Placement, Step
from shoal_cluster.sequences.pool import OwnerLink, Pool, SequenceQueue, StepCall
from shoal_cluster.sequences.quota import Opening, Quota

TIMED_OUT = Failure(Code.UNAVAILABLE, "Request timeout expired: timeout of the corresponding sequence")
CANCELLED = Failure(Code.CANCELLED, "the request was cancelled")
GIVEN_UP = (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.CANCELLED)
"""The codes that say nothing against the step itself, or of an earlier transmission."""

_BACKLOG_FULL = Failure(Code.UNAVAILABLE, "Exceeds maximum queue size; retry later or raise shoal.max_backlog")
_RETIRED = Failure(Code.UNAVAILABLE, "that version of the model is not at ready state for new sequences")
_PASSED = Failure(Code.FAILED_PRECONDITION, "another sequence has begun under its ID since the step arrived")
_STREAMS = Failure(
    Code.FAILED_PRECONDITION,
    "the sequence runs on a revision that streams, unlike the current one; use a gRPC stream, or start again",
    needs_start=True,
)
_STALLED = Failure(
    Code.UNAVAILABLE,
    "no slot is free, and this call may be keeping a slot's sequence from its next step; retry later, or add slots",
)
_MAX_CACHED = 100_000
_STEP_OVERHEAD_BYTES = 2048
_RECONSIDER_S = 0.25
_RECONNECT_S = 2
_RENEW_S = 10


class SequenceRouter:
    """Takes one model's steps through a router, one at a time for each sequence.

    Every change to a queue is followed by `consider`, which starts whatever its first call needs next. `SequenceLinks`
    brings the events from instances.
    """

    def __init__(
        self, model: str, name: str, settings: Settings, journal: JournalClient, account: RequestAccount
    ) -> None:
        self.model = model
        self.name = name
        self.settings = settings
        self.table = RoutingTable()
        self.pools: dict[str, Pool] = {}
        self.targets: dict[str, OwnerLink] = {}
        self.queues: dict[bytes, SequenceQueue] = {}
        """The queues that have something to do."""
        self._cached: OrderedDict[bytes, SequenceQueue] = OrderedDict()
        self._blocked: dict[SequenceQueue, None] = {}
        """The queues that wait for a link or a routing table."""
        self._changed: dict[SequenceQueue, None] = {}
        """The queues from which a step was dropped. Those behind it may be dropped too before any is sent."""
        self._journal = journal
        self.quota = Quota(lambda: [journal])
        """A gateway replaces it by the one that its models share."""
        self._numbers = itertools.count(1)
        # This queue enforces only the memory limit and the timeouts.
        self._steps: RequestQueue[StepCall] = RequestQueue(BatchPolicy(), account, self._evict)
        self._renew_s = min(_RENEW_S, settings.retry_window_secs / 4, settings.session_idle_secs / 3)
        self._next_renewal = self._next_reconsider = math.inf

    def submit(self, call: StepCall, timeout_s: float, now: float) -> None:
        """Takes a call that `new_call` made, after which `advance` is due."""
        step, queue = call.step, call.queue
        assert call.pool and call.reply
        if not step.key:
            number = next(self._numbers).to_bytes(8)
            # A decoupled model may have several of a router's steps open, so each needs a key of its own.
            step.key, step.fingerprint = ROUTER_KEY + self.name.encode() + number * call.pool.decoupled, number
        call.level = call.pool.policy.level_of(step.priority)
        call.arrived = now
        call.size_bytes, call.sender = len(step.request) + _STEP_OVERHEAD_BYTES, call.reply.sender
        call.tenant = step.tenant
        call.pool.spare_instances_from(call, now)
        self._append(call, now)
        self._steps.make_room(call, now)
        if call.reply.done:  # It was behind a step that was evicted.
            self.fail(call, CANCELLED, now)
        elif refusal := self._steps.refusal(call.level, call.size_bytes):
            self.fail(call, refusal, now)
        else:
            self._steps.put(call, timeout_s, Phase.HELD)
            self._read_key_while_waiting(call)
        self.consider(queue, now)

    def new_call(self, step: Step, sequence_id: SequenceId, session: str, pool: Pool, reply: Reply) -> StepCall:
        scope = answers.scope_of(sequence_id, session, step.tenant)
        queue = self.queues.get(scope) or self._cached.get(scope)
        queue = queue or SequenceQueue(scope=scope, sequence_id=sequence_id, is_session=bool(session))
        queue.tenant = step.tenant or queue.tenant
        return StepCall(step=step, queue=queue, pool=pool, reply=reply)

    def give_up(self, call: StepCall, failure: Failure, now: float) -> None:
        """Drops a step that was cancelled or has timed out. If an instance has it, that instance decides."""
        if call.phase is Phase.DONE:
            return
        if (target := call.target) is None:
            self.fail(call, failure, now)
            self._changed[call.queue] = None
            return
        if not (call.started or call.responses):
            call.failure = call.failure or failure
            target.outgoing().withdrawn.append(call.step.ticket)
        if failure is CANCELLED and target.pool.decoupled:
            target.pool.flush(now)
            target.send(Drop(call.step.ticket, 0))

    def after_journal(self, then: Callable[[float], None]) -> None:
        """Calls a function with the time, once the journal has answered everything that has been asked so far."""
        self._journal.call(Lookup(b"", touch=False), lambda result, now: then(now))

    def session_ended(self, session: str, row: Row, reason: str) -> None:
        """Tells the session's instance, which would otherwise keep its slot until the idle limit."""
        self._cached.pop(answers.scope_of(0, session), None)
        self._tell_owner(row, reason)

    def advance(self, now: float) -> float:
        if self._steps.next_timeout() <= now:
            for call, failure in self._steps.timed_out(now):
                self.give_up(call, failure if failure is DEADLINE_PASSED else TIMED_OUT, now)
        while self._changed:
            self.consider(self._changed.popitem()[0], now)
        if now >= self._next_renewal:
            self._next_renewal = now + self._renew_s if self.queues else math.inf
            for queue in list(self.queues.values()):
                if queue.calls and queue.calls[0].arrived < now - self._renew_s / 2:
                    self.recheck(queue, now)
                    for call in queue.calls:
                        self._read_key_while_waiting(call)
        if now >= self._next_reconsider:
            self.reconsider(now)
        wake = math.inf
        for pool in self.pools.values():
            while pool.backlog.rows and (target := pool.least_loaded()):
                self._leave_backlog(queue := pool.backlog.most_urgent())
                self._place(queue, target, now)
            if pool.backlog.rows and pool.is_stalled:
                self._unblock_callers(pool, now)
            wake = min(wake, pool.flush(now))
        return min(wake, self._steps.next_timeout(), self._next_renewal, self._next_reconsider)

    @property
    def is_blocked(self) -> bool:
        return bool(self._blocked)

    def reconsider(self, now: float) -> None:
        """Looks again at the queues that wait for an instance or a table, and empties draining instances."""
        self._next_reconsider = math.inf
        for pool in self.pools.values():
            for queue in list(itertools.takewhile(lambda q: q.level == RECOVERED, pool.backlog.in_order())):
                if queue.owner and queue.owner.is_up and not queue.owner.silent and queue.row.token != queue.disowned:
                    self._leave_backlog(queue)
                    self._blocked[queue] = None
            if pool.info.draining and pool.info.movable:
                self._next_reconsider = now + _RECONSIDER_S
                leaving = (queue for t in pool.targets.values() if t.is_draining for queue in t.queues)
                free = sum(target.free_slots for target in pool.targets.values())
                for queue in list(itertools.islice((q for q in leaving if q.row.recoverable and not q.calls), free)):
                    self.move(queue, now)
        blocked, self._blocked = self._blocked, {}
        for queue in blocked:
            self.look_up_again(queue, now)

    def move(self, queue: SequenceQueue, now: float) -> None:
        """Finds an idle sequence a new owner before its next step, so that no new sequence takes its place."""
        if not queue.calls:
            self._append(StepCall(step=Step(b""), queue=queue, pin=queue.row.pin, arrived=now), now)
            self.look_up_again(queue, now)

    def look_up_again(self, queue: SequenceQueue, now: float) -> None:
        queue.row_for = None
        self.consider(queue, now)

    def recheck(self, queue: SequenceQueue, asked: float) -> None:
        """Keeps the row of a waiting step from expiring, and notices if another router has placed its sequence."""

        def found(result: Found | Failure, now: float) -> None:
            if isinstance(result, Failure) and call:
                self._fail_unread(call, result, now)
            if isinstance(result, Failure) or not call or queue.head() is not call:
                return
            row, is_applied = call.row_among(result.rows), result.receipt and result.receipt.applied
            if queue.backlog and (is_applied or (row.token, row.reason) != known):
                self._leave_backlog(queue)
                self.look_up_again(queue, now)
            elif is_repeatable and not (is_applied or self._is_overdue(call, now)):
                call.note_unused(asked)

        call, known = queue.head(), (queue.row.token, queue.row.reason)
        is_repeatable = call and (call.step.again or not call.step.key.startswith(ROUTER_KEY))
        self._journal.call(Lookup(queue.scope, call.step.key if call and is_repeatable else b""), found)

    def consider(self, queue: SequenceQueue, now: float) -> None:
        while not (queue.asking or queue.backlog or queue in self._blocked):
            if (call := queue.head()) is None or call.target:
                if not queue.calls:
                    self._cache(queue)
                return
            if call is not queue.calls[0]:
                for streaming in itertools.islice(queue.calls, queue.calls.index(call)):
                    streaming.overtaken = True
            owner = queue.owner
            is_known = queue.row_for == call.pin and call.has_own_row and not self._is_overdue(call, now)
            is_known = is_known and not (call.could_reset_unnoticed or self._would_stream(call))
            if is_known and owner and call.reply and self._stays(owner, call, now) and not _hands_on(owner, call, now):
                self._send(call, owner, queue.row.token, now)
            else:
                queue.asking = True
                if call.step.start and call.step.key.startswith(answers.STEP_KEY) and not call.otherwise:
                    window_s = self.settings.retry_window_secs
                    self._journal.call(ways.lookup_of(queue.scope), partial(call.note_if_begun, window_s))
                lookup = Lookup(queue.scope, call.step.key, True, queue.row.pin, queue.row.position)
                self._journal.call(lookup, partial(self._found, queue, call, now))

    def finish(self, call: StepCall) -> Reply | None:
        """Takes a call out of its queue, and returns whom to answer."""
        if call.step.start:
            for later in itertools.islice(call.queue.calls, call.queue.calls.index(call), None):
                if later.pin == call.pin or not (later.pin and call.pin):
                    later.known_position = max(later.known_position, call.queue.row.position)
        if call.opening:
            self.quota.release(call.opening)
        call.queue.calls.remove(call)
        self._steps.move(call, Phase.DONE)
        reply, call.reply = call.reply, None
        return reply

    def deliver(self, call: StepCall, results: Sequence[Result]) -> None:
        """Gives a repeat its first answer, less the responses that it has had already."""
        if reply := self.finish(call):
            assert call.pool
            call.pool.counts.replays += 1
            if call.takes_one_response and len(results) > 1:
                results = [_STREAMS.marked(Applied.YES)]
            for result in results:
                if isinstance(result, Response):
                    result.stepped = True
            send_rest(reply, call.responses, results)

    def fail(self, call: StepCall, failure: Failure, now: float, *, certain: bool = False) -> None:
        """Answers a step that will not be sent again, and leaves a gap if later steps must not run without it.

        With `certain`, the failure is true even if the step has been sent before.
        """
        queue, step = call.queue, call.step
        if call not in queue.calls:  # It was behind another that has failed.
            return
        if call is queue.head():
            self._leave_backlog(queue)
            self._blocked.pop(queue, None)
        position, gap = queue.calls.index(call), self._gap_after(call, failure, certain)
        if not (reply := self.finish(call)):
            return
        previous = queue.calls[position - 1] if position else None
        if gap and not (previous and previous.gap and not previous.step.again):
            marker = Step(b"", step.key, step.fingerprint, step.start, again=step.again)
            own = StepCall(step=marker, queue=queue, pool=call.pool, pin=call.pin, version=call.version, gap=gap)
            own.arrived, own.known_position = call.arrived, call.known_position
            queue.calls.insert(position, own)
        if gap and failure is CANCELLED:
            behind = (later for later in itertools.islice(queue.calls, position, None) if not later.gap)
            for later in itertools.takewhile(lambda later: not later.step.start, behind):
                later.follows_cancelled = True
        if (step.again and not certain) or call.responses or call.overtaken:
            failure = failure.marked(failure.applied or Applied.UNKNOWN)
        if call.pool:
            call.pool.counts.record_failure(failure.code, now - call.arrived)
        reply.send(failure)

    def adopt(self, queue: SequenceQueue, row: Row, pin: int) -> None:
        """Records where a sequence is, and tells its former owner if it has moved."""
        if queue.owner:
            del queue.owner.queues[queue]
            if row.token != queue.row.token and row.pin == queue.row.pin and queue.owner.is_up:
                queue.owner.outgoing().gone.append((queue.row.token, "moved"))
        queue.row, queue.row_for = row, pin
        queue.owner = None if row.reason else self.targets.get(Holder.parse(row.holder).instance)
        if queue.owner:
            queue.owner.queues[queue] = None

    def should_leave(self, target: OwnerLink, call: StepCall, now: float) -> bool:
        """Says whether a sequence should leave an instance that is connected but draining or silent."""
        movable, row = target.pool.info.movable, call.queue.row
        if not target.pool.info.recoverable or not (row.recoverable or row.reason):
            return False
        # A model that holds the GIL is silent too. The wait doubles with each move, so that a long step can finish.
        # It is much longer where a move needs a replay, which a model that is not deterministic would fail.
        wait_s = (PING_TIMEOUT_S if movable else patience_s(self.settings)) * 2 ** max(
            call.moves - (call.target is None), 0
        )
        leaving = (movable and target.is_draining) or (target.silent and target.has_ignored_ping(now, wait_s))
        return leaving and target.pool.least_loaded() is not None

    def _evict(self, call: StepCall, now: float) -> None:
        self.give_up(call, MEMORY_FULL, now)
        self._journal.wake()  # It has `advance` called, which another model's request would not.

    def _read_key_while_waiting(self, call: StepCall) -> None:
        """The key of a repeat may have expired when its turn comes."""

        def found(result: Found | Failure, now: float) -> None:
            if isinstance(result, Failure):
                self._fail_unread(call, result, now)
            else:
                call.note_if_applied(result)

        is_waiting = call.reply and not call.target and call is not call.queue.head()
        if is_waiting and call.step.key.startswith(answers.CLIENT_KEY):
            self._journal.call(Lookup(call.queue.scope, call.step.key, touch=False), found)

    def _fail_unread(self, call: StepCall, failure: Failure, now: float) -> None:
        """While the journal does not answer, another attempt at a waiting step could be applied and forgotten."""
        if call.repeatable and call.reply and not call.target:
            self.fail(call, failure, now)
            self.consider(call.queue, now)

    def _append(self, call: StepCall, now: float) -> None:
        queue = self.queues[call.queue.scope] = call.queue
        self._cached.pop(queue.scope, None)
        queue.calls.append(call)
        self._next_renewal = min(self._next_renewal, now + self._renew_s)

    def _cache(self, queue: SequenceQueue) -> None:
        if self.queues.pop(queue.scope, None) and (queue.calls or not queue.row.reason):
            self._cached[queue.scope] = queue
            if len(self._cached) > _MAX_CACHED:
                self.adopt(oldest := self._cached.popitem(last=False)[1], Row(0, oldest.row.token), 0)

    def _gap_after(self, call: StepCall, failure: Failure, certain: bool) -> str:
        """A step that cannot be repeated ends its sequence if nobody can tell whether later ones would miss it."""
        if call.failure is CUT_SHORT and (call.overtaken or call.step.key.startswith(answers.DERIVED_KEY)):
            return "lost"  # Later steps, or a pipeline's answer, have counted on its first run.
        if call.repeatable:
            return ""
        if call.queue.is_session or (certain and failure.code not in GIVEN_UP):
            return "cancelled" if call.responses else ""
        was_evicted = failure is MEMORY_FULL and call is not call.queue.calls[-1]
        was_given_up = was_evicted or failure in (TIMED_OUT, DEADLINE_PASSED, CANCELLED)
        return "cancelled" if was_given_up or (call.step.again and not certain) else ""

    def _is_overdue(self, call: StepCall, now: float) -> bool:
        """Says whether the key of a step that may have been applied could have expired since it was last looked up."""
        if call.reply and not call.reply.is_current(now):
            return True
        step, window_s = call.step, self.settings.retry_window_secs
        # A client's repeat has used up to half the window, which counts until its key has been looked up.
        may_be_repeat = call.repeatable and (step.start or step.number is None)
        if may_be_repeat and call.sent and not (step.again and call.is_dated):
            return now > call.checked + window_s / 2
        return step.again and now > call.checked + window_s * answers.TRUSTED_PART

    def _unblock_callers(self, pool: Pool, now: float) -> None:
        for queue in list(pool.backlog.in_order()):
            if queue.backlog and (call := queue.head()) and call.step.blocks and call.reply:
                self.fail(call, _STALLED, now)
                self.consider(queue, now)

    def _stays(self, owner: OwnerLink, call: StepCall, now: float) -> bool:
        if not owner.is_up or call.queue.row.token == call.queue.disowned:
            return False
        is_elsewhere = owner.pool is not call.pool or owner.is_draining or call.otherwise or not call.has_own_row
        if call.step.start and call.pool and is_elsewhere:
            return False
        return not ((owner.silent or owner.pool.info.draining) and self.should_leave(owner, call, now))

    def _found(self, queue: SequenceQueue, call: StepCall, asked: float, found: Found | Failure, now: float) -> None:
        queue.asking = False
        if isinstance(found, Failure):
            for waiting in [c for c in queue.calls if not c.target and not c.gap]:
                self.fail(waiting, found, now)
            if not any(c.target for c in queue.calls):
                self._cache(queue)  # Its gaps wait for the next step.
            return
        if call is queue.head() and not call.target:
            if (row := call.row_among(found.rows)).token != queue.row.token:
                queue.token_since = now
            self.adopt(queue, row, call.pin)
            queue.generation = found.generation
            step, running = call.step, [other.step for other in queue.calls if other.target]
            is_next = step.follows(start=any(s.start for s in running), end=any(s.end for s in running))
            # An overtaken step, or a START that makes the receipt stale, may be streaming. Only the owner knows.
            is_marked = found.receipt and found.receipt.fingerprint.startswith(answers.OVERTAKEN)
            is_new = not (step.again or call.sent or self._is_overdue(call, now))
            may_be_open = is_marked or (is_new and queue.owner and queue.owner.pool.decoupled)
            asks_owner = is_next or (may_be_open and queue.owner and self._stays(queue.owner, call, now))
            receipt = None if asks_owner else found.receipt
            first = answers.answer_to_repeat(
                receipt, row, step.key, step.fingerprint, starts=step.start, number=step.number
            )
            has_own_start = any(other.start for other in running)
            if call.otherwise and row.reason in (SUPERSEDED, "unknown") and not call.sent:
                self.finish(call)  # Any receipt is a stateless revision's, or an earlier sequence's.
                call.otherwise(found, now)
            elif (found.receipt or not row.reason) and not has_own_start and call.belongs_before(row, asked, now):
                self.fail(call, _PASSED.marked(Applied.UNKNOWN) if step.again else _PASSED, now, certain=True)
                queue.row_for = None  # So may the calls behind it.
            elif first:
                was_cut_short = is_marked and call.failure is CUT_SHORT
                self.deliver(call, [CUT_SHORT.marked(Applied.UNKNOWN)] if was_cut_short else first)
            elif found.may_lack_keys and call.could_reset_unnoticed:
                self.fail(call, answers.KEYS_LOST, now)
            elif is_next and found.receipt and self._is_overdue(call, now):
                queue.row_for = None  # Once the step before it has ended, its receipt says whether it is a repeat.
                self._reconsider_later(queue, now)
            elif call.reply and self._is_overdue(call, now):
                self.fail(call, answers.UNVERIFIED, now)
            else:
                call.note_unused(asked)
                self._route(queue, call, now)
        self.consider(queue, now)

    def _route(self, queue: SequenceQueue, call: StepCall, now: float) -> None:
        """Acts on a row that has just been read."""
        row, owner = queue.row, queue.owner
        holder = Holder.parse(row.holder)
        is_ours = self.table.journal is not None and holder.deployment == self.table.journal.deployment
        window_ms = self.settings.retry_window_secs * 1e3 if row.reason else math.inf
        call.follows_a_call |= row.calling_ms is not None and row.calling_ms < window_ms
        if call.gap and (call.step.start or not row.reason):
            self._end(queue, call.gap, partial(self.finish, call))
        elif not call.reply and (row.reason or not is_ours or (owner and self._stays(owner, call, now))):
            self.finish(call)
        elif row.reason:
            self._start(queue, call, now)
        elif self._would_stream(call):
            self.fail(call, _STREAMS, now)
        elif not call.step.start and self._would_leave_a_stream_behind(call, now):
            self._reconsider_later(queue, now)
        elif owner and self._stays(owner, call, now):
            self._send(call, owner, row.token, now)
        elif call.step.start:
            self._end(queue, "restarted")
        elif not row.started and not queue.is_session:
            self.fail(call, answers.no_sequence(self.model, queue.sequence_id, "unknown"), now)
        elif is_ours and not owner and int(row.token.partition(".")[0]) > self.table.serial:
            self._block(queue, call, now)  # Its owner may be an instance that this router has not heard of yet.
        elif owner and not owner.is_up and not (row.recoverable and now >= owner.down_since + self._grace_s(owner)):
            self._block(queue, call, now)
        elif not row.recoverable or (not call.reply and call.failure):
            if is_ours:
                self._end(queue, "lost")
            else:  # It may be alive in another deployment.
                self._refuse(call, "lost", now)
        elif row.strikes and not is_ours and now < queue.token_since + self.settings.retry_window_secs / 4:
            self._reconsider_later(queue, now)  # Two deployments would keep interrupting each other's replays.
        elif pool := self.pool_for(holder.revision):
            self._seek_slot(queue, pool, RECOVERED if row.started else call.level, now)
        else:
            failure = answers.not_loaded(self.model, holder.version)
            has_called = row.calling_ms is not None and row.calling_key == call.step.key
            self.fail(call, failure.marked(Applied.UNKNOWN) if has_called else failure, now)

    def _would_leave_a_stream_behind(self, call: StepCall, now: float) -> bool:
        """Says whether a step would go to an instance that lacks an earlier one, which has started elsewhere."""
        queue = call.queue
        tokens = {other.step.token for other in queue.calls if other.started and other.pin == call.pin}
        stays = queue.owner and self._stays(queue.owner, call, now)
        return bool(tokens) and not (stays and queue.row.token in tokens)

    def _would_stream(self, call: StepCall) -> bool:
        """Says whether a step's sender would take the first of several responses for its answer."""
        if not call.takes_one_response or call.step.start or len(self.pools) == 1:
            return False
        owner = call.queue.owner
        pool = owner.pool if owner else self.pool_for(Holder.parse(call.queue.row.holder).revision)
        return bool(pool and pool.decoupled)

    def _grace_s(self, owner: OwnerLink) -> float:
        return 0 if owner.connection and owner.pool.info.movable else _RECONNECT_S

    def _start(self, queue: SequenceQueue, call: StepCall, now: float) -> None:
        pool = call.pool
        if queue.is_session or not call.step.start or call.otherwise:
            self._refuse(call, queue.row.reason, now)
        elif pool is None or pool not in self.pools.values() or (call.pin and not pool.info.current):
            self.fail(call, _RETIRED, now)
        elif call.has_begun_elsewhere:
            self.fail(call, answers.REPLANNED, now)
        elif self._journal.crowded:
            self.fail(call, answers.JOURNAL_CROWDED, now)
        elif not pool.least_loaded() and not self._make_room_in_backlog(pool, call.level, now):
            self.fail(call, _BACKLOG_FULL, now)
        elif call.tenant and call.tenant.max_sequences and not (call.opening or call.step.end):
            self._ask_quota(call, call.tenant)
        else:
            self._seek_slot(queue, pool, call.level, now)

    def _make_room_in_backlog(self, pool: Pool, level: int, now: float) -> bool:
        if not pool.backlog_is_full(level):
            return True
        if displaced := pool.start_behind(level):
            self.give_up(displaced, _BACKLOG_FULL, now)
        return bool(displaced)

    def _ask_quota(self, call: StepCall, tenant: Tenant) -> None:
        def decided(refusal: Failure | None, now: float) -> None:
            queue.asking = False
            if refusal:
                self.fail(call, refusal, now)
            elif call in queue.calls:
                call.opening = opening
            else:
                self.quota.release(opening)
            self.look_up_again(queue, now)
            self._journal.wake()  # The last answer may have come from another model's journal.

        queue = call.queue
        queue.asking = True
        self.quota.ask(opening := Opening(tenant, self._journal, queue.scope, decided))

    def _refuse(self, call: StepCall, reason: str, now: float) -> None:
        has_called = call.follows_a_call and call.queue.row.calling_key == call.step.key
        if call.otherwise and not (call.step.again or has_called):
            self.finish(call)
            call.otherwise(None, now)
            return
        queue = call.queue
        failure = (
            answers.no_session(reason)
            if queue.is_session
            else answers.no_sequence(self.model, queue.sequence_id, reason)
        )
        if call.follows_cancelled and reason == "cancelled":  # As in Triton.
            failure = msgspec.structs.replace(failure, code=Code.CANCELLED)
        if call.failure is CUT_SHORT and reason == "ended":  # The END has overtaken it.
            failure = CUT_SHORT
        may_overlap = call.pool and call.pool.decoupled and not call.pool.info.movable
        # This may be the step that had called another sequence, or one that a later step's answer has built on.
        if queue.row.calling_ms is not None or (call.step.again and may_overlap):
            failure = failure.marked(Applied.UNKNOWN)
        self.fail(call, failure, now, certain=True)

    def _block(self, queue: SequenceQueue, call: StepCall, now: float) -> None:
        if now >= max(call.arrived, call.sent) + self.settings.instance_wait_secs:
            self.fail(call, no_instance(self.model), now)
        else:
            self._reconsider_later(queue, now)

    def _reconsider_later(self, queue: SequenceQueue, now: float) -> None:
        self._blocked[queue] = None
        self._next_reconsider = min(self._next_reconsider, now + _RECONSIDER_S)

    def _end(self, queue: SequenceQueue, reason: str, then: Callable[[], object] = lambda: None) -> None:
        def ended(result: bool | Failure, now: float) -> None:
            if isinstance(result, Failure):
                self._found(queue, queue.calls[0] if queue.calls else call, now, result, now)
                return
            queue.asking = False
            if result:
                self._tell_owner(row, reason)
                self.adopt(queue, Row(row.pin, row.token, position=row.position + 1), 0)
                then()
            self.look_up_again(queue, now)

        row, call, queue.asking = queue.row, queue.calls[0], True
        self._journal.call(End(queue.scope, row.pin, row.token, row.position, reason), ended)

    def _tell_owner(self, row: Row, reason: str) -> None:
        if not row.reason and (owner := self.targets.get(Holder.parse(row.holder).instance)):
            owner.outgoing().gone.append((row.token, reason))

    def pool_for(self, content: str) -> Pool | None:
        matching = (pool for pool in self.pools.values() if pool.info.content == content)
        return max(matching, key=lambda pool: pool.info.current, default=None)

    def _seek_slot(self, queue: SequenceQueue, pool: Pool, level: int, now: float) -> None:
        call = queue.head()
        if call and call.crashes and call.step.request and pool.least_loaded() and pool.holds_back(call, now):
            self._reconsider_later(queue, now)
        elif (level == RECOVERED or not pool.backlog.rows) and (target := pool.least_loaded()):
            self._place(queue, target, now)
        else:
            queue.backlog, queue.level, queue.arrived = pool, level, queue.calls[0].arrived
            pool.backlog.add(queue)

    def _leave_backlog(self, queue: SequenceQueue) -> None:
        if queue.backlog:
            queue.backlog.backlog.remove(queue)
            queue.backlog = None

    def _place(self, queue: SequenceQueue, target: OwnerLink, now: float) -> None:
        call, row, info, settings = queue.head(), queue.row, target.pool.info, self.settings
        assert call and self.table.journal
        if self._is_overdue(call, now):
            self.look_up_again(queue, now)
            return
        token = f"{self.table.serial}.{self.name}.{next(self._numbers)}"
        holder = str(
            Holder(self.table.journal.deployment, info.content, info.version, target.name, name_of(queue.tenant))
        )
        # The owner applies the idle limit. The row's own limit matters only once the owner is gone.
        idle_s = target.pool.idle_s + 2 * settings.instance_wait_secs + 2 * _RENEW_S
        ttl_ms = math.ceil((settings.session_idle_secs if queue.is_session else idle_s) * 1e3)
        claim = Claim(queue.scope, row.pin, row.token, row.position, bool(row.reason), token, holder, ttl_ms)
        claim.generation, claim.stays_calling = queue.generation, call.follows_a_call
        target.placements += 1
        if queue.owner:
            target.pool.moved_at = now
        is_foreign = Holder.parse(row.holder).deployment != self.table.journal.deployment
        was_taken = is_foreign or bool(queue.owner and queue.owner.is_up)
        known_as = answers.id_for_model(queue.sequence_id, queue.tenant, target.pool.sequence_id_bits)
        self._send(call, target, token, now, Placement(claim, known_as, queue.is_session, was_taken))

    def _send(
        self, call: StepCall, target: OwnerLink, token: str, now: float, placement: Placement | None = None
    ) -> None:
        step = call.step
        step.ticket, step.token, step.placement = next(self._numbers), token, placement
        step.hands_on = not placement and _hands_on(target, call, now)
        if step.hands_on:
            target.pool.moved_at = now
        step.unchecked = call.pool is not target.pool
        if not target.calls:
            target.expect_answer(now)
        call.target, call.sent, target.calls[step.ticket] = target, now, call
        if not step.again:
            call.known_position = call.queue.row.position
            if not (call.repeatable and call.is_dated):
                call.checked = now
        target.outgoing().steps.append(step)


def _hands_on(owner: OwnerLink, call: StepCall, now: float) -> bool:
    """Says whether to ask a crowded owner for the sequence. Only the owner knows if a copy of the step is running."""
    if now >= owner.crowded_until or not call.reply or call.sent or call.step.again or call.step.end:
        return False
    return call.queue.row.recoverable and owner.pool.would_balance(owner, now)
