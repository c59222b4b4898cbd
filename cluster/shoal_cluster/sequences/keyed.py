"""A stateless request with a key. The router that leases the key runs it, and the first answer to be stored stands."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.reply import CallbackReply, Reply
from shoal_cluster.core.request import NOT_CURRENT, NOT_RUN, OTHER_PAYLOAD, Failure, Request, Response, Result
from shoal_cluster.scheduling.delivered import Delivered, send_rest
from shoal_cluster.scheduling.queue import Phase
from shoal_cluster.scheduling.scheduler import PendingRequest
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.scheduling.timers import Timers
from shoal_cluster.sequences import answers, stored
from shoal_cluster.sequences.answers import CLIENT_KEY, DERIVED_KEY, DIGEST_BYTES
from shoal_cluster.sequences.journal import TOO_LARGE, Found, Keep, Lookup, Note, Receipt
from shoal_cluster.sequences.journal_client import Done, JournalClient
from shoal_cluster.sequences.progress import Progress
from shoal_cluster.sequences.tether import WENT_ON, Tether, failed_later_run, key_of_runs
from shoal_cluster.sequences.transcripts import Transcript, Transcripts

_LEASE_MS = 3000
_RENEW_S = 1
_FIRST_POLL_S = 0.01
_LONGEST_POLL_S = 0.25
_FORGOTTEN = Failure.unknown("its key has expired while it waited, so its outcome cannot be checked")
_ABANDONED = Failure(Code.CANCELLED, "its client has left, and other streams need its room")


def doubt_from(found: Found, request: Request, now: float) -> None:
    """Notes that a key has been used, so that a run after it has expired repeats no step."""
    if receipt := found.receipt:
        request.doubt(-math.inf if receipt.applied else now - (found.server_ms - receipt.step) / 1e3)


def _falls_short(result: Result) -> bool:
    return result.hides_failure if isinstance(result, Response) else result.applied is Applied.YES


@dataclass(slots=True)
class KeyedRun:
    """A keyed request, and how to run it."""

    request: Request
    submit: Callable[[Reply], PendingRequest | None]
    has_effects: Callable[[], bool]
    """Says whether its model has been seen to lead to sequences."""
    may_call: bool
    """Whether it is of a kind that could."""
    progress: Progress | None
    counts: Counts
    transcripts: Transcripts
    trusted_s: float
    """For how long after a renewal of its lease it may reach a sequence. Another run's keys last at least as long."""
    clock: Callable[[], float]
    window_s: float = math.inf
    lacks_room: Callable[[], bool] = lambda: False
    """Says whether streams may be waiting for room at its model."""
    plan: bytes = b""
    """Tells pipelines apart whose calls have different keys. The journal keeps it after the fingerprint."""
    model: str = ""


class _Leased(CallbackReply, kw_only=True):
    """Takes the results of a run that is under a lease."""

    trusted_until: float
    turn_until: float = math.inf
    """After this, a START may have taken its correlation ID's turn, and it would be a step of another sequence."""

    def is_current(self, now: float) -> bool:
        return now < min(self.trusted_until, self.turn_until) and super().is_current(now)


class KeyedRequest:
    """Leases a request's key, runs the request, stores its answer, and only then passes on the final result."""

    def __init__(
        self,
        journal: JournalClient,
        timers: "Timers[KeyedRequest]",
        lease: Keep,
        run: KeyedRun,
        reply: Reply,
        finished: "Callable[[KeyedRequest], object]",
    ) -> None:
        """`timers` must call `on_timer`. `lease` has the key, the fingerprint and a holder that is unique."""
        self._journal = journal
        self._timers = timers
        self._lease = lease
        self._run = run
        self._reply = reply
        self._finished = finished
        self._plan = run.plan
        """All that the keys of its calls depend on, besides the request."""
        self._transcript = Transcript()
        self._unread: dict[int, Response] = {}
        """The responses that ask for a credit, which its client has not taken yet."""
        self._delivered: Delivered | None = None
        self._running: _Leased | None = None
        self._pending: PendingRequest | None = None
        self._leased_ms = 0
        """When the key was first leased, by anyone, on the server's clock."""
        self._has_asked = False
        self._was_leased = run.may_call
        """Whether an earlier run may have left the key without an answer."""
        self._is_doubted = False
        """Whether one is known to have."""
        self._seen_since: float | None = None
        """Since when another attempt has had the key, unless that one has given it back unused."""
        self._has_dropped_a_run = False
        """Whether it has given up a run of its own, which may have stepped."""
        self._poll_s = _FIRST_POLL_S
        self._settled = False
        self._is_claiming = False
        """Whether it has run, and waits to hear that no other run has."""
        self._is_noted = True
        """It is False if the journal has refused the note of its attempt."""
        self._wants_turn = False
        self._turn: Receipt | Failure | bool = True
        """The answer to its latest request for the turn."""
        self._asked_at = self._renewed_at = -math.inf
        self._held_until = math.inf
        """Until when no other run can have had the key. It does not rise again once it has passed."""
        self._after_count: list[Callable[[], None]] | None = None
        """What waits while the step's outcome is being noted, because its client would send the next too early."""
        self._left_at = math.inf
        """When its client left."""
        self._stopped: Callable[[], object] = lambda: None

    def start(self, now: float) -> None:
        self._asked_at = self._renewed_at = now
        if self._run.progress:
            self._ask_for_turn(_LEASE_MS)
            self._look(self._placed)
        else:
            self._take_lease()

    def on_timer(self, now: float) -> None:
        if not (running := self._running):
            is_late = self._run.may_call and now > self._asked_at + self._run.trusted_s
            self.close(NOT_CURRENT) if is_late else self.start(now)
            return

        def renewed(result: object, answered: float) -> None:
            if result is True or self._runs_again(result):
                if answered < self._held_until:
                    self._held_until = now + _LEASE_MS / 1e3
                if answered < running.trusted_until:
                    running.trusted_until = now + self._run.trusted_s
            elif isinstance(result, Receipt) and self._run.may_call and not (running.done or self._delivered):
                running.cancel()  # Another run has the key, and its answer will do.
                self._running = self._pending = None
                self._has_dropped_a_run = True
                self._run.request.doubt(-math.inf if result.applied else self._asked_at)
                self._asked_at, self._was_leased, self._is_doubted = now, True, True
                self._poll(answered)

        if self._delivered and now > self._left_at + self._run.window_s and self._run.lacks_room():
            self._abandon()
            return
        self._renewed_at = now
        self._timers.set(self, now + _RENEW_S)
        self._ask(b"", _LEASE_MS, renewed, needs_lease=self._run.may_call)  # Another run may have stepped meanwhile.
        if self._wants_turn:
            if now < running.turn_until and not isinstance(self._turn, Receipt):
                running.turn_until = now + _LEASE_MS / 1e3
            self._ask_for_turn(_LEASE_MS)

    def cancel(self) -> None:
        """A request that has started is still settled, because the client's retry is about to ask for its answer."""
        if self._running is None or (self._pending and self._pending.phase <= Phase.HELD):
            self.close(Failure(Code.CANCELLED, "the request was cancelled"))
        else:
            self._stopped = self._reply.linger()
            self._left_at = self._run.clock()
            for key in list(self._unread):
                self._acknowledge(key)

    def close(self, failure: Failure) -> None:
        """Ends it without an answer. A key that may have reached a sequence stays, to tell a repeat since when."""
        if self._settled:  # It has run, and its answer is being stored.
            failure, self._after_count = failure.marked(Applied.UNKNOWN), None
        else:
            if self._cut_short() or self._is_claiming:
                failure = failure.marked(Applied.UNKNOWN)
            if self._has_asked:
                self._ask(b"", int(self._was_leased or self._has_lapsed() or failure.applied is not Applied.NO))
        self._finish([failure])

    def _cut_short(self) -> bool:
        """Stops it, and says whether a run that has given no result may have reached a sequence."""
        is_running = self._running is not None and not self._running.done
        waiting = self._pending if self._pending and self._pending.phase <= Phase.HELD else None
        self._stop()  # Only this tells whether an instance may have begun a request that was still taken to wait.
        return is_running and (waiting.had_effects if waiting else self._run.has_effects())

    def _abandon(self) -> None:
        self._ran(_ABANDONED.marked(Applied.UNKNOWN if self._run.has_effects() else Applied.NO))

    def _ask(
        self, answer: bytes, lease_ms: int, done: Done = lambda result, now: None, *, needs_lease: bool = False
    ) -> None:
        fingerprint = self._lease.fingerprint + self._plan
        keep = msgspec.structs.replace(self._lease, fingerprint=fingerprint, answer=answer, lease_ms=lease_ms)
        keep.needs_lease, keep.leased_ms = needs_lease, self._leased_ms if self._running else 0
        self._journal.call(keep, done)

    def _has_lapsed(self) -> bool:
        """Says whether another run may have had the key meanwhile, and reached a sequence."""
        return self._run.may_call and self._run.clock() > self._held_until

    def _ask_for_turn(self, lease_ms: int) -> None:
        """Takes or renews the turn of a step's correlation ID, or with 0 gives it up."""

        def answered(result: Receipt | Failure | bool, now: float) -> None:
            self._turn = result

        if self._run.progress and (lease_ms or self._wants_turn):
            self._wants_turn = bool(lease_ms)
            self._journal.call(msgspec.structs.replace(self._run.progress.turn, lease_ms=lease_ms), answered)

    def _write(self, note: Note | None) -> None:
        if note:
            self._journal.call(note)

    def _look(self, done: Done) -> None:
        self._journal.call(Lookup(self._lease.scope, self._lease.key, touch=False, note=True), done)

    def _poll(self, now: float) -> None:
        self._timers.set(self, now + self._poll_s)
        self._poll_s = min(2 * self._poll_s, _LONGEST_POLL_S)

    def _placed(self, found: Found | Failure, now: float) -> None:
        if self._settled or not self._run.progress:
            return
        if isinstance(found, Failure):
            self._finish([found])
        elif isinstance(self._turn, Receipt | Failure):
            if self._lease.key.startswith(CLIENT_KEY):
                doubt_from(found, self._run.request, now)
            self._poll(now)
        else:
            self._run.progress.read(found, now)
            self._plan = self._plan and self._run.plan + self._run.request.salt
            self._is_noted = True
            if note := self._run.progress.note_of_attempt(found, now):
                self._journal.call(note, self._attempt_noted)
            self._take_lease()

    def _attempt_noted(self, result: Failure | bool, now: float) -> None:
        self._is_noted = result is True

    def _take_lease(self) -> None:
        self._has_asked, self._held_until = True, self._asked_at + _LEASE_MS / 1e3
        if self._run.may_call:
            self._was_leased = True
            self._look(self._found)
        self._ask(b"", _LEASE_MS, self._leased)

    def _found(self, found: Found | Failure, now: float) -> None:
        if isinstance(found, Found):
            self._leased_ms = found.receipt.step if found.receipt else found.server_ms
            self._was_leased = self._is_doubted = found.receipt is not None
            if found.receipt:
                self._seen_since = now - (found.server_ms - self._leased_ms) / 1e3
            elif not found.may_lack_keys:
                self._seen_since = None

    def _leased(self, result: Receipt | Failure | bool, now: float) -> None:
        progress, reply = self._run.progress, self._reply
        if self._settled:
            return
        waits = isinstance(result, Receipt) and result.leased and not self._runs_again(result)
        if self._seen_since is not None and not waits:
            self._run.request.doubt(self._seen_since)
        if not self._is_noted and (result is True or self._runs_again(result)):
            self._poll(now)  # Another attempt has changed the note since it was read.
        elif result is True and progress and (refusal := progress.refusal() if self._turn else answers.TOO_MANY_KEYS):
            self._was_leased &= refusal.applied is not Applied.YES
            self._stop()
            self._ask(b"", int(self._was_leased))
            self._finish([refusal])
        elif isinstance(result, Receipt) and self._runs_again(result) and self._had_other_plan(result):
            self._finish([answers.REPLANNED])
        elif result is True and self._lease.key.startswith(CLIENT_KEY) and self._run.request.doubted_since == -math.inf:
            self._stop()
            self._ask(stored.encode_results([_FORGOTTEN]), 0)  # A new lease would make the next repeat seem early.
            self._finish([_FORGOTTEN])
        elif result is True and progress and not reply.is_current(now):
            self.close(NOT_CURRENT)  # A run would fail in the same way, and be noted as applied in part.
        elif result is True or self._runs_again(result):
            self._timers.set(self, now + _RENEW_S)
            trusted_until = self._asked_at + self._run.trusted_s
            self._running = _Leased(self._ran, sender=reply.sender, outer=reply, trusted_until=trusted_until)
            if progress:
                self._running.turn_until = now + _LEASE_MS / 1e3
            # The next number is taken, and the next sequence begins, only once this step has been noted.
            if self._run.request.number is None and not self._run.request.end:
                self._running.on_started = self._let_next_in
            self._submit(self._running)
        elif not isinstance(result, Receipt):
            self._finish([result or answers.TOO_MANY_KEYS])
        elif result.applied and not result.fingerprint:  # The migration from format 1 leaves such a key.
            self._finish([Failure.unknown("the batch that it was part of called a sequence, and then did not finish")])
        elif result.fingerprint[:DIGEST_BYTES] != self._lease.fingerprint:
            self._finish([OTHER_PAYLOAD])
        elif result.leased:
            self._poll(now)
        elif not result.applied and result.fingerprint[DIGEST_BYTES:]:
            self._plan = result.fingerprint[DIGEST_BYTES:]
            self._ask(b"", 1)  # If the key expired between two repeats, the second would count as new.
            self._finish([answers.REPLANNED])
        elif not result.applied:  # Format 1 has no plans.
            self._plan = b""
            self._poll(now)
        elif progress and progress.is_stale(result.step):
            self._finish([answers.REUSED])
        else:
            self._run.counts.replays += 1
            results = answers.first_answer(result, self._lease.fingerprint)
            is_unknown = isinstance(last := results[-1], Failure) and last.applied is Applied.UNKNOWN
            if progress and progress.is_uncounted(result.step) and not is_unknown:
                self._count_step()
            self._finish(results, is_stored=True)

    def _submit(self, running: _Leased) -> None:
        """A later run first keeps the first run from straying, and does not begin if that has."""

        def claimed(refusal: Failure | None) -> None:
            if refusal:
                running.send(refusal)
            elif not running.done:
                self._pending = self._run.submit(running)

        if self._run.may_call and self._run.request.doubted_since is not None:
            self._tether(is_first_run=False).check(self._journal, claimed)
        else:
            claimed(None)

    def _tether(self, *, is_first_run: bool) -> Tether:
        model = self._run.model
        return Tether(model, key_of_runs(model, self._run.request), is_first_run, has_strayed=is_first_run)

    def _runs_again(self, result: object) -> bool:
        """Says whether it is part of a pipeline that has no use for its receipt. Each sequence knows its own steps."""
        if not (isinstance(result, Receipt) and self._lease.key.startswith(DERIVED_KEY)):
            return False
        return result.fingerprint[:DIGEST_BYTES] != self._lease.fingerprint or (result.applied and not result.answer)

    def _had_other_plan(self, receipt: Receipt) -> bool:
        return receipt.fingerprint[DIGEST_BYTES:] not in (b"", self._plan) and bool(self._plan)

    def _let_next_in(self) -> None:
        def let_in() -> None:
            self._ask_for_turn(0)
            if self._running:
                self._running.turn_until = math.inf
            if self._reply.on_started:
                self._reply.on_started()

        if progress := self._run.progress:
            note = partial(progress.note_of_passage, self._leased_ms, self._renewed_at)
            self._record(note, progress.is_still_running)
        if self._after_count is None:
            let_in()
        else:
            self._after_count.append(let_in)

    def _ran(self, result: Result) -> None:
        is_later_run = self._run.request.doubted_since is not None
        if isinstance(result, Response) and not result.final:
            self._pass_on(result)
        elif _falls_short(result) and (is_later_run or self._has_lapsed()):
            self._conclude(failed_later_run(result.message if isinstance(result, Failure) else WENT_ON))
        elif isinstance(result, Response) and self._run.progress and self._has_lapsed():
            self._is_claiming = True
            self._look(partial(self._conclude_unless_passed, self._run.progress, result))
        elif isinstance(result, Response) or not _falls_short(result):
            self._conclude(result)
        else:  # To fail after a step is to stray, as a later run might take the steps that this one has left out.
            self._is_claiming = True
            self._tether(is_first_run=True).check(
                self._journal, lambda no: self._conclude(no.marked(Applied.UNKNOWN) if no else result)
            )

    def _conclude_unless_passed(self, progress: Progress, result: Response, found: Found | Failure, now: float) -> None:
        """Its turn has lapsed with its lease, so some sequences may have had a later step first."""
        if isinstance(found, Failure):
            self._conclude(found.marked(Applied.UNKNOWN))
        else:
            self._conclude(answers.WAS_OVERTAKEN if progress.was_passed(found, self._leased_ms) else result)

    def _conclude(self, result: Result) -> None:
        progress = self._run.progress
        if self._settled:
            return
        if isinstance(result, Failure) and progress and progress.has_passed:
            result = result.marked(result.applied or Applied.UNKNOWN)
        if isinstance(result, Response) and (lot := self._reply.find_lot()):
            result.origin = lot.origin()
        if isinstance(result, Response) or result.applied is Applied.YES:
            is_whole = self._transcript.is_whole or isinstance(result, Failure)
            answer = stored.encode_results([*self._transcript.responses, result]) if is_whole else TOO_LARGE
        elif self._is_its_answer(result):
            answer = stored.encode_plain_failure(result)
        else:
            if progress:
                note = partial(progress.note_of_failure, result, has_effects=self._run.has_effects())
                self._record(note, progress.is_still_running)
            self.close(result)
            return
        self._stop()
        self._count_step()
        denies_effects = self._run.may_call and result.applied is Applied.NO and isinstance(result, Failure)
        self._ask(answer, 0, partial(self._stored, answer, result), needs_lease=denies_effects)
        self._ask_for_turn(0)

    def _count_step(self) -> None:
        if progress := self._run.progress:
            note = partial(progress.note, self._leased_ms, self._renewed_at)
            self._record(note, partial(progress.is_still_due, leased_ms=self._leased_ms))

    def _record(self, make_note: Callable[[], Note | None], is_still_due: Callable[[Found], bool]) -> None:
        """Writes the step's outcome, and again if another run has changed the note. The result waits for that."""

        def noted(result: Failure | bool, now: float) -> None:
            if result is False:
                self._look(read_again)
            elif isinstance(result, Failure):
                give_up(result)
            else:
                counted()

        def read_again(found: Found | Failure, now: float) -> None:
            if isinstance(found, Failure):
                give_up(found)
            elif is_still_due(found) and (note := make_note()):
                self._journal.call(note, noted)
            else:
                counted()

        def give_up(failure: Failure) -> None:
            self._after_count = None
            self.close(failure.marked(Applied.UNKNOWN))

        def counted() -> None:
            held, self._after_count = self._after_count, None
            for finish in held or ():
                finish()

        if note := make_note():
            self._after_count = self._after_count or []
            self._journal.call(note, noted)

    def _pass_on(self, response: Response) -> None:
        kept = msgspec.structs.replace(response, trace=None, on_acknowledge=None)
        self._run.transcripts.keep(self._transcript, kept)
        self._delivered = self._delivered or Delivered()
        self._delivered.admit(kept)
        if self._reply.done:
            response.acknowledge()
            if not self._transcript.is_whole:
                self._abandon()
            return
        sent = msgspec.structs.replace(kept)
        if response.on_acknowledge:
            self._unread[id(response)] = response
            sent.on_acknowledge = partial(self._acknowledge, id(response))
        self._reply.send(sent)

    def _acknowledge(self, key: int) -> None:
        if response := self._unread.pop(key, None):
            response.acknowledge()

    def _is_its_answer(self, failure: Failure) -> bool:
        """Says whether a model that has nothing to do with sequences has run a client's request, and failed it."""
        is_plain = not (self._run.progress or self._lease.key.startswith(DERIVED_KEY) or self._run.has_effects())
        request = self._run.request
        is_step = request.sequence_id and not (request.start and request.end)  # Its stream waits for it to run.
        was_refused = failure.code in (*NOT_RUN, Code.FAILED_PRECONDITION) or failure.applied is Applied.UNKNOWN
        is_doubted = self._is_doubted or self._has_lapsed()
        return is_plain and not (was_refused or is_step or failure.needs_start or self._delivered or is_doubted)

    def _stop(self) -> None:
        self._settled = True
        self._timers.clear(self)
        self._run.transcripts.drop(self._transcript)
        if self._running:
            self._running.cancel()

    def _stored(self, answer: bytes, last: Result, result: Receipt | Failure | bool, now: float) -> None:
        is_own_key = isinstance(result, Receipt) and self._leased_ms in (0, result.step)  # It may have been used anew.
        if isinstance(result, Failure):
            self._finish([Failure.unknown(result.message)])
        elif isinstance(result, Receipt) and is_own_key and result.applied and not self._runs_again(result):
            self._finish(answers.first_answer(result, self._lease.fingerprint))
        elif answer is TOO_LARGE:
            self._delivered = None
            self._finish([last])
        else:
            self._finish(stored.decode_results(answer))

    def _finish(self, results: Sequence[Result], *, is_stored: bool = False) -> None:
        self._settled = True
        if self._after_count is not None:
            self._after_count.append(partial(self._finish, results, is_stored=is_stored))
            return
        last = results[-1]
        denial = last if isinstance(last, Failure) and not (last.applied or is_stored) else None
        if denial and (self._has_dropped_a_run or (self._is_doubted and denial.is_fault)):
            results = [denial.marked(Applied.UNKNOWN)]
        elif self._run.progress and (is_stored or denial):
            is_key_open = not is_stored and (self._was_leased or self._has_lapsed())
            self._write(self._run.progress.note_of_withdrawal(is_key_open=is_key_open))
        if isinstance(last, Response) and last.origin and (lot := self._reply.find_lot()):
            lot.answered_by(last.origin)
        self._ask_for_turn(0)
        self._finished(self)
        send_rest(self._reply, self._delivered, results)
        self._stopped()
