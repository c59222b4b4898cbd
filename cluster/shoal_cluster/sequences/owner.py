"""An instance's side of sequences: it claims them, orders and batches their steps, and commits before it answers."""

import math
from collections.abc import Callable
from functools import partial

import msgspec

from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import Applied
from shoal_cluster.core.request import Failure
from shoal_cluster.core.settings import Settings
from shoal_cluster.scheduling.batching import Candidate, next_batch, within
from shoal_cluster.scheduling.costs import ROW_BYTES
from shoal_cluster.scheduling.pace import Pace, Work
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import PriorityQueue
from shoal_cluster.scheduling.timers import Timers
from shoal_cluster.sequences import answers
from shoal_cluster.sequences.answers import CLIENT_KEY, ROUTER_KEY, STEP_KEY
from shoal_cluster.sequences.executor import Job
from shoal_cluster.sequences.expiry import Expiry
from shoal_cluster.sequences.held import Held, Pending
from shoal_cluster.sequences.journal import Claimed, End, Found, Lookup, Operation, Receipt, Row, Write
from shoal_cluster.sequences.journal_client import Done, JournalClient
from shoal_cluster.sequences.messages import Answer, Calls, Outcome, Placement, Running, Step
from shoal_cluster.sequences.recovery import RecoveryPolicy
from shoal_cluster.sequences.routers import RouterLink, Routers
from shoal_cluster.sequences.slots import SlotTable
from shoal_cluster.sequences.stored import encode_results

_RETRY_S = 0.5
_AUDIT_S = 2
_END_WAIT_S = 1


class SequenceOwner:
    """Keeps the sequences in one instance's slots.

    Every change to a sequence is followed by `_consider`, which starts whatever the sequence needs next.
    """

    def __init__(
        self,
        spec: ModelSpec,
        recovery: RecoveryPolicy,
        settings: Settings,
        journal: JournalClient,
        room: Callable[[int], int] | None = None,
    ) -> None:
        """`room` says how many more streams a decoupled model can take at a priority level."""
        batching = spec.config.sequence_batching
        self._spec = spec
        self._settings = settings
        self._journal = journal
        self._trusted_s = settings.retry_window_secs / 4
        """How long a step may take from its router until its key is read."""
        self._overlaps = spec.overlaps_steps and not recovery.visible
        self._room = None if self._overlaps else room
        idle_s = batching.max_sequence_idle_microseconds / 1e6
        size = batching.oldest.max_candidate_sequences or max(spec.max_batch_size, 1)
        self.routers = Routers()
        self.expiry = Expiry(idle_s, settings)
        self._slots = SlotTable(size, idle_s, self.routers, self._room)
        self._visible = recovery.visible
        self._policy = BatchPolicy.of(spec)
        self.pace = Pace(self._policy)
        self._ready: PriorityQueue[Pending] = PriorityQueue(self._policy, self.pace.shares)
        self._job_began = 0.0
        self._by_scope: dict[bytes, Held] = {}
        self._waiting: dict[tuple[RouterLink, int], Pending] = {}
        self._endings: list[Held] = []
        self._running: list[Pending] = []
        self._retries: Timers[Callable[[float], None]] = Timers()
        self._next_audit = 0.0
        self._suspects: dict[Held, None] = {}
        """The sequences whose replay may have killed an instance. Nothing runs beside the first."""
        self._ends_wait = True
        """It is False while the model seems never to finish the steps that an END has passed."""
        self.calls_sequences = False
        """Whether the model has reached a sequence, after which its steps run singly."""

    def receive(self, router: RouterLink, calls: Calls, now: float) -> None:
        if not router.is_open:
            return
        for token, reason in calls.gone:
            if held := self._slots.get(token):
                self._drop(held, reason, now)
        # A step that was delayed in transit could be a repeat whose key has since expired.
        late = now > calls.sent + self._trusted_s
        for step in calls.steps:
            router.placements += step.placement is not None
            if step.hands_on and (held := self._slots.get(step.token)) and held.is_idle:
                self._drop(held, "moved", now)
            if late or (step.placement and self._slots.is_full):
                router.answer(Answer(step.ticket, Outcome.RETRY))
            elif step.placement and self._slots.has_namesake(step.placement, self._spec.sequence_id_bits):
                router.answer(Answer(step.ticket, Outcome.REFUSED, failure=answers.ID_CLASH))
            elif held := self._place(step.placement, router) if step.placement else self._slots.get(step.token):
                self._accept(held, step, router, calls.sent, now)
            else:
                router.answer(Answer(step.ticket, Outcome.NOT_OWNER))
        for ticket in calls.withdrawn:
            if (pending := self._waiting.get((router, ticket))) and not pending.step.again:
                self._dismiss(pending, Outcome.REFUSED)
                self._consider(pending.held, now)
        router.note(calls.backlog, self._policy, now)

    def abandon(self, router: RouterLink, ticket: int | None, now: float) -> None:
        """Notes that nobody reads a decoupled step's responses, or with None those of any of the router's steps."""
        if self._overlaps:
            for held in list(self._slots.values()):
                for pending in held.started_steps:
                    if pending.router is router and ticket in (None, pending.step.ticket):
                        pending.abandoned = True
                        self._consider(held, now)

    def ping(self, router: RouterLink) -> None:
        router.told_running = self._tickets_running(router)
        router.send(Running(router.told_running))

    def advance(self, now: float) -> float:
        """Does whatever is due, sends what has gathered, and returns when to call it again."""
        for held in self.expiry.due(now):
            if held.is_session:  # Calls that never reach this instance keep a session alive too.
                self._audit(held)
            else:
                self._end(held, "expired")
        for retry in self._retries.pop_due(now):
            retry(now)
        if self.routers.waiting and self._slots.is_full and now >= self._next_audit:
            self._next_audit = now + _AUDIT_S  # Another deployment may have taken some of these sequences.
            for held in self._slots.values():
                if held.is_idle and now > held.written + _AUDIT_S:
                    self._audit(held)
        wake = min(self._journal.advance(now), self._slots.offer(self._ready, len(self._waiting), now))
        return min(wake, self.expiry.next_due(), self._retries.earliest())

    @property
    def has_work(self) -> bool:
        return bool(self._endings or (next(iter(self._suspects)).offered if self._suspects else self._ready.rows))

    @property
    def has_much_to_lose(self) -> bool:
        """Whether it holds a sequence whose latest step was served, and which might not survive a failover."""
        return any(not (held.is_failing or (self._visible and held.log.recoverable)) for held in self._slots.values())

    def take(self, now: float) -> Job | float:
        """Starts the model's next turn, or returns when there will be one. Call `job_done` after it."""
        batch: Candidate[Pending] | float = math.inf
        if self._suspects and (replay := next(iter(self._suspects)).offered):
            batch = Candidate([replay], 1, full=True)
        elif self._ready.rows and not self._suspects:
            batch = next_batch(self._ready, self._ready.most_urgent(), now)
            if self._room and isinstance(batch, Candidate):
                batch = within(batch, self._room) or math.inf
            elif isinstance(batch, Candidate) and self.pace.is_contested(now):
                del batch.entries[len(self.pace.cut(list(map(_work_of, batch.entries)), now)) :]
        if not isinstance(batch, Candidate) and not self._endings:
            return batch
        job = Job(self._endings, batch.entries if isinstance(batch, Candidate) else [])
        self._endings, self._running = [], job.steps
        self._job_began = now
        for pending in job.steps:
            self._unqueue(pending)
            pending.held.begin(pending)
        for router in self.routers.all():  # If this batch kills the instance, the routers know whom to blame.
            if (suspects := self._tickets_running(router, only_suspects=True)) != router.told_running:
                router.told_running = suspects
                router.send(Running(suspects))
        return job

    def job_done(self, now: float) -> None:
        running, self._running = self._running, []
        if running and self.pace.is_contested(now):
            self.pace.record(list(map(_work_of, running)), now - self._job_began, now)
        if self._overlaps:
            for pending in running:
                if pending.router and pending in pending.held.started_steps:
                    pending.router.answer(Answer(pending.step.ticket, Outcome.STARTED, b"", pending.held.position))
                self._consider(pending.held, now)

    def finished(self, pending: Pending, now: float) -> None:
        """Takes a step that the executor has concluded. A decoupled step may finish long after its job."""
        held = pending.held
        if held.gone == "ended":  # The END finished first, and has been committed.
            self._answer_late(pending)
            self._ends_wait = True
        if pending.step.end and len(held.started_steps) > 1 and self._ends_wait:
            held.early_end = pending
            self._retries.set(partial(self._end_has_waited, held), now + _END_WAIT_S)
        else:
            held.finished.append(pending)
        self._consider(held, now)

    def before_calling(self, pending: Pending, done: Callable[[bool], None], now: float) -> None:
        """Confirms that a step's sequence is still this instance's, so that no call is made from a stale state."""
        held = pending.held
        if pending not in held.started_steps:
            done(False)
            return
        # The row can record the calls of only one step, and their keys depend on how many steps it has.
        if pending.follows_open_step or pending.was_followed:
            held.log.recoverable = False
            for start in (other.step for other in held.started_steps if other.step.start):  # It needs no recovery.
                self._mark_overtaken(held, start.key, start.fingerprint, now)
        if pending.has_strayed:
            self._mark_overtaken(held, pending.step.key, pending.step.fingerprint, now)
        write = self._blank_write(held)
        if not held.calling_since:
            held.calling_since, held.calling_step = now, (pending.step.key, pending.step.fingerprint)
        write.calls = True
        write.key, write.fingerprint = held.calling_step
        held.writes.append((write, lambda accepted, now: done(accepted)))
        self._consider(held, now)

    def close(self, reason: str, now: float) -> Job:
        """Gives up every sequence without ending it in the journal, and returns the job that tells the model."""
        self._suspects.clear()
        for held in list(self._slots.values()):
            self._drop(held, reason, now)
        endings, self._endings = self._endings, []
        return Job(endings, [])

    def _place(self, placement: Placement, router: RouterLink) -> Held:
        held = self._slots.place(placement, router)
        self._call(held, held.claim, partial(self._claimed, held, placement.was_taken))
        return held

    def _claimed(self, held: Held, was_taken: bool, result: Claimed | Failure | bool, now: float) -> None:
        if not isinstance(result, Claimed):
            self._refuse_waiting(held, result if isinstance(result, Failure) else None)
            self._drop(held, "moved", now)
            return
        if not held.claim.fresh and result.row.position != held.claim.position:
            self._refuse_waiting(held, None)  # Its router may have taken the step back, and had it applied elsewhere.
        # The model knows a sequence only by its correlation ID, so it cannot have two under one.
        if earlier := self._by_scope.get(held.claim.scope):
            self._journal.call(self._ending(earlier, "restarted"))
            self._drop(earlier, "restarted" if held.claim.fresh else "moved", now)
        self._by_scope[held.claim.scope] = held
        self.routers.claimed.append(held.claim.scope)
        held.strikes = 0 if was_taken else result.row.strikes
        if not held.recover(result, now, is_visible=self._visible):
            self._end(held, "lost")
            return
        if held.steps and held.steps[0].logged:
            if held.strikes:
                self._suspects[held] = None
            if not held.strikes or len(self._suspects) == 1:
                self._strike(held, held.strikes + 1)

    def _strike(self, held: Held, strikes: int) -> None:
        """Counts a replay before it begins and again after it, so that one which kills its instance is found out."""
        held.strikes = strikes
        held.writes.append((self._blank_write(held), lambda accepted, now: None))

    def _clear_of_suspicion(self, held: Held, now: float) -> None:
        was_first = next(iter(self._suspects), None) is held
        self._suspects.pop(held, None)
        if was_first and (following := next(iter(self._suspects), None)):
            if following.offered:
                self._ready.remove(following.offered)
                following.offered = None
            self._strike(following, following.strikes + 1)
            self._consider(following, now)

    def _accept(self, held: Held, step: Step, router: RouterLink, sent: float, now: float) -> None:
        level = self._policy.level_of(step.priority)
        pending = Pending(1, (step.unchecked, step.layout), level, now, held=held, step=step, router=router, sent=sent)
        pending.tenant, pending.was_known = step.tenant, step.key in held.keys
        self.pace.note(level, step.tenant, now)
        held.steps.append(pending)
        self._waiting[router, step.ticket] = pending
        held.router, held.quiet_since = router, math.inf
        self.expiry.stop(held)
        if len(held.steps) > 1 or held.started_steps:
            self._answer_if_repeated(pending)
        self._consider(held, now)

    def _answer_if_repeated(self, pending: Pending) -> None:
        """Does not let a repeat wait for its turn, because its key may have expired by then."""
        held, step = pending.held, pending.step

        def found(result: Found | Failure, now: float) -> None:
            if isinstance(result, Found) and pending in held.steps and (row := _current_row(held, result)):
                self._answer_repeat(pending, result.receipt, row)

        if step.key and self._may_be_known(pending):
            self._call(held, Lookup(held.claim.scope, step.key), found)

    def _consider(self, held: Held, now: float) -> None:
        while not held.gone and not held.calls:
            if held.writes:
                self._write_next(held)
            elif held.finished:
                self._commit(held, held.finished.popleft(), now)
            elif held.early_end and len(held.started_steps) == 1:
                held.finished.append(held.early_end)
                held.early_end = None
            elif held.offered or (held.started_steps and not self._may_overlap(held)):
                return
            elif held.steps:
                self._prepare(held, held.steps[0], now)
            else:
                if not held.started and not held.is_session:
                    self._end(held, "unknown")  # Its START was a repeat, or was withdrawn.
                elif all(pending.abandoned for pending in held.started_steps):
                    self.expiry.start(held, now)
                return

    def _end_has_waited(self, held: Held, now: float) -> None:
        if held.early_end and not held.gone:
            self._ends_wait = all(other.abandoned or other.answer for other in held.started_steps)
            held.finished.append(held.early_end)
            held.early_end = None
            self._consider(held, now)

    def _may_overlap(self, held: Held) -> bool:
        """A decoupled model that keeps its own state may wait for a later step before it answers an earlier one."""
        latest = held.started_steps[-1]
        return self._overlaps and not (latest.logged or latest.step.end or latest in self._running)

    def _prepare(self, held: Held, pending: Pending, now: float) -> None:
        """Answers the first step without running it, or asks the journal about it, or offers it for a batch."""
        step = pending.step
        if pending.logged:
            self._offer(held, pending)
        elif held.may_precede_start(pending):
            self._dismiss(pending, Outcome.RETRY)  # Its router knows when it arrived.
        elif first := held.started_as(step):
            first.repeats += (held.steps.popleft(),)
            del self._waiting[pending.router, step.ticket]  # type: ignore[arg-type]
        elif step.key and not pending.looked_up and self._may_be_known(pending):
            self._call(held, Lookup(held.claim.scope, step.key), partial(self._looked_up, pending))
        elif not step.request and step.key and held.calling_since:
            self._refuse(pending, Failure.unknown("the step called another sequence, and then its instance died"))
        elif not step.request:
            self._dismiss(pending, Outcome.REFUSED)
        elif not (held.started or step.start or held.is_session):
            self._refuse(pending, answers.no_sequence(self._spec.name, held.sequence_id, "unknown"))
        elif refusal := self._out_of_turn(held, step):
            has_called = held.calling_since and (step.again or step.key == held.calling_step[0])
            self._refuse(pending, refusal.marked(Applied.UNKNOWN) if has_called else refusal)
        elif held.would_overtake(step):
            # The next step takes away the record of that one's calls, so no repeat could be checked.
            self._mark_overtaken(held, *held.calling_step, now).is_step = True
        elif self._spec.decoupled and not pending.fenced:
            pending.fenced = True  # Its responses leave before it is committed, so they must not be a former owner's.
            held.writes.append((self._blank_write(held), lambda accepted, now: None))
        else:
            self._offer(held, pending)

    def _mark_overtaken(self, held: Held, key: bytes, fingerprint: bytes, now: float) -> Write:
        """Keeps a step that has had effects, but is not committed, from ever running again."""
        write = self._blank_write(held)
        write.key, write.fingerprint, write.number = key, answers.OVERTAKEN + fingerprint, held.number
        write.kept = key.startswith((STEP_KEY, CLIENT_KEY))  # A numbered step may be repeated at any time.
        held.keys[key] = now
        held.writes.append((write, lambda accepted, now: None))
        return write

    def _offer(self, held: Held, pending: Pending) -> None:
        if pending.step.alone or ((self.calls_sequences or held.calling_since) and not pending.logged):
            pending.alone, pending.layout = True, held.claim.token
        held.offered = pending
        self._ready.add(pending)

    def _out_of_turn(self, held: Held, step: Step) -> Failure | None:
        if step.number is None or step.start:
            return None
        return answers.out_of_turn(step.number, held.latest_number)

    def _may_be_known(self, pending: Pending) -> bool:
        held, step = pending.held, pending.step
        if step.again or step.key.startswith(ROUTER_KEY):
            return step.again
        # A step may seem out of turn only because the sequence has moved on elsewhere.
        return pending.was_known or step.key in held.keys or self._journal.full or bool(self._out_of_turn(held, step))

    def _looked_up(self, pending: Pending, found: Found | Failure, now: float) -> None:
        held, step = pending.held, pending.step
        if isinstance(found, Failure):
            self._refuse_waiting(held, found)
        elif not (row := _current_row(held, found)):
            self._drop(held, "moved", now)
        elif pending.router and not found.receipt and held.may_have_forgotten(pending, self._trusted_s, now):
            self._dismiss(pending, Outcome.RETRY)  # Its router knows how old an earlier attempt can be.
        elif pending.router:
            pending.looked_up = True
            is_repeat = self._answer_repeat(pending, found.receipt, row)
            if not is_repeat and self._journal.full and _is_counted(step) and not step.again:
                self._refuse(pending, answers.TOO_MANY_KEYS)

    def _answer_repeat(self, pending: Pending, receipt: Receipt | None, row: Row) -> bool:
        """Gives a step its first answer, and says whether there is one."""
        held, step = pending.held, pending.step
        is_ending = any(other.step.end for other in held.started_steps)
        if held.started_as(step) or step.follows(start=held.starts_taken > held.starts_committed, end=is_ending):
            return False
        if self._spec.decoupled and held.starts_taken > held.starts_committed:  # Its client may have gone on.
            row = msgspec.structs.replace(row, start=row.steps + 1)
        first = answers.answer_to_repeat(
            receipt, row, step.key, step.fingerprint, starts=step.start, number=step.number
        )
        if first and isinstance(first[-1], Failure) and first[-1].applied is not Applied.YES:
            self._refuse(pending, first[-1])
        elif first:
            self._dismiss(pending, Outcome.REPEATED, encode_results(first))
        return bool(first)

    def _commit(self, held: Held, pending: Pending, now: float) -> None:
        step = pending.step
        if pending.lost:
            self._end(held, "lost")
        elif pending.void or pending.failure:
            self._discard(held, pending, now)
        elif pending.logged:
            held.started_steps.remove(pending)
            if not (held.steps and held.steps[0].logged):
                self._strike(held, 0)
                self._clear_of_suspicion(held, now)
        else:
            starts = pending.start_count > held.starts_committed
            for other in (other for other in held.started_steps if other is not pending):
                is_own_start = starts and other.step.start and other.start_count == pending.start_count
                is_passed = step.end or (starts and other.step.start)
                if is_own_start or (is_passed and not other.step.key.startswith(STEP_KEY)):
                    self._mark_overtaken(held, other.step.key, other.step.fingerprint, now)
            write = self._blank_write(held)
            write.is_step, write.starts, write.reason = True, starts, "ended" if step.end else ""
            write.recoverable, write.record = pending.recoverable and held.log.recoverable, pending.record
            write.truncate = pending.truncate or starts
            if pending.start_count >= held.starts_committed or not step.key.startswith(STEP_KEY):
                write.key, write.fingerprint, write.answer = step.key, step.fingerprint, pending.answer
            write.counted, write.kept, write.number = _is_counted(step), not step.is_visitor, held.count(pending)
            held.writes.append((write, partial(self._committed, pending)))

    def _discard(self, held: Held, pending: Pending, now: float) -> None:
        """Answers a step that commits nothing, and takes its sequence back to before it."""
        if pending.void and pending.has_strayed:
            pending.void, pending.failure = False, answers.WAS_OVERTAKEN
        is_in_doubt = pending.failure is not None and pending.failure.applied is Applied.UNKNOWN
        if is_in_doubt and now > (held.calling_since or now) + self._settings.retry_window_secs:
            self._conclude(pending, Outcome.REFUSED, now)
            self._end(held, "lost")  # No repeat could find out which of its calls were applied.
        elif held.calling_since and not (is_in_doubt or pending.void or pending.doubted_since):
            # Its calls were not applied either, and only a step's write says so.
            write = self._blank_write(held)
            write.is_step, write.number = True, held.number
            held.writes.append((write, lambda accepted, now: held.finished.appendleft(pending) if accepted else None))
        else:
            if pending.failure and pending.was_followed:
                pending.failure = pending.failure.marked(Applied.UNKNOWN)
            if pending.void and held.calling_since:
                pending.failure = Failure.unknown("the step has called another sequence")
            self._conclude(pending, Outcome.VOID if pending.void else Outcome.REFUSED, now)
            if pending.tainted:
                self._restore(held, now)

    def _restore(self, held: Held, now: float) -> None:
        """Recovers a sequence from the journal as after a failover, but in place."""
        claim = msgspec.structs.replace(held.claim, expected=held.claim.token, position=held.position, fresh=False)
        if self._overlaps:  # The next step may be on its way, and must not overtake this one.
            self._drop(held, "moved", now)
            return
        for pending in [pending for pending in held.steps if not pending.logged]:
            self._dismiss(pending, Outcome.RETRY)
        self._drop(held, "moved", now)
        self._place(Placement(claim, held.sequence_id, held.is_session), held.router).quiet_since = held.quiet_since

    def _committed(self, pending: Pending, accepted: bool, now: float) -> None:
        held, keys = pending.held, pending.held.keys
        if accepted:
            if pending.step.start:
                # A client may act on a stream's first response, which comes before the commit.
                held.began_at = pending.arrived if self._spec.decoupled else now
                held.began_by = pending.router
            keys[pending.step.key] = now
            keys.move_to_end(pending.step.key)
            while len(keys) > held.kept_keys and next(iter(keys.values())) < now - self._settings.retry_window_secs:
                keys.popitem(last=False)
            self._conclude(pending, Outcome.APPLIED, now)
            if pending.step.end:
                self._drop(held, "ended", now)
            for waiting in held.steps:
                if waiting.step.key == pending.step.key:
                    self._answer_if_repeated(waiting)

    def _conclude(self, pending: Pending, outcome: Outcome, now: float) -> None:
        pending.held.started_steps.remove(pending)
        pending.held.quiet_since = now if pending.step.blocks else math.inf
        self._answer(pending, outcome, pending.final)
        for repeat in reversed(pending.repeats):
            pending.held.steps.appendleft(repeat)
            self._waiting[repeat.router, repeat.step.ticket] = repeat  # type: ignore[index]

    def _blank_write(self, held: Held) -> Write:
        """Returns a write that changes nothing. It is refused like any other if the sequence has moved."""
        return Write(held.claim.scope, held.claim.pin, held.claim.token, 0, held.log.recoverable, strikes=held.strikes)

    def _write_next(self, held: Held) -> None:
        """Writes until the journal accepts or refuses, because a failed write may still have taken effect."""

        def answered(result: bool | Failure, now: float) -> None:
            if isinstance(result, Failure):
                self._refuse_waiting(held, result)
                for pending in held.started_steps:
                    self._answer(pending, Outcome.REFUSED, failure=Failure.unknown(result.message))
                self._retry(held, write, answered, now)
            elif result:
                held.position, held.written = write.position + 1, now
                if write.is_step:
                    held.ordinal, held.calling_since = held.ordinal + 1, None
                held.writes.popleft()[1](True, now)
            else:
                self._drop(held, "moved", now)

        write = held.writes[0][0]
        write.position = held.position
        self._call(held, write, answered)

    def _end(self, held: Held, reason: str) -> None:
        """Ends a sequence in the journal. Steps that arrive meanwhile go back to their routers, which look it up."""

        def answered(result: bool | Failure, now: float) -> None:
            if isinstance(result, Failure):
                self._refuse_waiting(held, result)
                self._retry(held, self._ending(held, reason), answered, now)
            else:
                self._drop(held, reason if result else "moved", now)

        self._call(held, self._ending(held, reason), answered)

    def _ending(self, held: Held, reason: str) -> End:
        return End(held.claim.scope, held.claim.pin, held.claim.token, held.position, reason)

    def _call(self, held: Held, operation: Operation, done: Done) -> None:
        def answered(result: object, now: float) -> None:
            held.calls -= 1
            if not held.gone:
                done(result, now)
                self._consider(held, now)

        held.calls += 1
        self._journal.call(operation, answered)

    def _retry(self, held: Held, operation: Write | End, done: Done, now: float) -> None:
        def retry(now: float) -> None:
            held.calls -= 1
            self._call(held, operation, done)

        held.calls += 1
        self._retries.set(retry, now + _RETRY_S)

    def _audit(self, held: Held) -> None:
        """Frees a sequence's slot if the journal says that it has ended or moved. It leaves the idle clock alone."""

        def answered(found: Found | Failure, now: float) -> None:
            row = None if isinstance(found, Failure) else next((r for r in found.rows if r.pin == held.claim.pin), None)
            if held.gone or (held.position, held.calls) != (position, 0):
                return
            if isinstance(found, Found) and not _current_row(held, found):
                ours = row and row.token == held.claim.token and row.reason not in ("unknown", "")
                self._drop(held, row.reason if row and ours else "moved", now)
            elif held.is_session and not held.steps and not held.started_steps:
                self.expiry.extend(held, now + max(row.remaining_ms / 1e3 if row else 0, _RETRY_S))

        position = held.position
        self._journal.call(Lookup(held.claim.scope, touch=False), answered)

    def _drop(self, held: Held, reason: str, now: float) -> None:
        """Frees a sequence's slot, and returns its steps to their routers."""
        if held.gone:
            return
        held.gone = reason
        self._slots.release(held)
        if self._by_scope.get(held.claim.scope) is held:
            del self._by_scope[held.claim.scope]
        self.expiry.stop(held)
        self._endings.append(held)
        for pending in held.started_steps:
            if reason != "ended":
                self._answer(pending, Outcome.FENCED)
            for repeat in pending.repeats:
                self._answer(repeat, Outcome.FENCED)
        while held.steps:
            self._dismiss(held.steps[0], Outcome.NOT_OWNER)
        for pending in held.finished:
            self._answer_late(pending)
        while held.writes:
            held.writes.popleft()[1](False, 0)
        held.started_steps.clear()
        held.finished.clear()
        self._clear_of_suspicion(held, now)

    def _answer_late(self, pending: Pending) -> None:
        """Answers a decoupled step that has finished after the END."""
        self._answer(pending, Outcome.APPLIED if pending.final else Outcome.FENCED, pending.final)

    def _refuse_waiting(self, held: Held, failure: Failure | None) -> None:
        """Refuses the steps that have not started. Without a failure, their routers try again."""
        for pending in [pending for pending in held.steps if not pending.logged]:
            self._unqueue(pending)
            self._answer(pending, Outcome.REFUSED if failure else Outcome.RETRY, failure=failure)

    def _refuse(self, pending: Pending, failure: Failure) -> None:
        pending.failure = failure
        self._dismiss(pending, Outcome.REFUSED)

    def _dismiss(self, pending: Pending, outcome: Outcome, data: bytes = b"") -> None:
        if pending.step.blocks or not pending.step.request:  # A move does not say who sends the steps.
            pending.held.quiet_since = pending.arrived
        self._unqueue(pending)
        self._answer(pending, outcome, data)

    def _unqueue(self, pending: Pending) -> None:
        held = pending.held
        if held.offered is pending:
            held.offered = None
            self._ready.remove(pending)
        held.steps.remove(pending)
        if pending.router:
            del self._waiting[pending.router, pending.step.ticket]

    def _answer(self, pending: Pending, outcome: Outcome, data: bytes = b"", failure: Failure | None = None) -> None:
        if router := pending.router:
            pending.router = None
            timing = pending.timing if outcome is Outcome.APPLIED else None
            router.answer(
                Answer(pending.step.ticket, outcome, data, pending.held.position, failure or pending.failure), timing
            )

    def _tickets_running(self, router: RouterLink, *, only_suspects: bool = False) -> list[int]:
        """A replay counts as running the live step that waits behind it."""
        steps = (p.held.steps[-1] if p.logged and p.held.steps else p for p in self._running)
        return [p.step.ticket for p in steps if p.router is router and (p.step.alone or not only_suspects)]


def _current_row(held: Held, found: Found) -> Row | None:
    return next((row for row in found.rows if row.token == held.claim.token and not row.reason), None)


def _work_of(pending: Pending) -> Work:
    return Work(pending.level, pending.tenant, 1, len(pending.step.request) + ROW_BYTES)


def _is_counted(step: Step) -> bool:
    return step.key.startswith((CLIENT_KEY, STEP_KEY))
