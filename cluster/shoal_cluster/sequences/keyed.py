"""A stateless request with a key. The router that leases the key runs it, and the first answer to be stored stands."""

from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from shoal_cluster.core.errors import Code
from shoal_cluster.core.reply import CallbackReply, Reply
from shoal_cluster.core.request import Failure, Response, Result
from shoal_cluster.scheduling.delivered import CUT_SHORT, Delivered, send_rest
from shoal_cluster.scheduling.queue import Phase
from shoal_cluster.scheduling.scheduler import NOT_RUN, PendingRequest
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.scheduling.timers import Timers
from shoal_cluster.sequences import answers
from shoal_cluster.sequences.journal import Found, Keep, Lookup, Receipt
from shoal_cluster.sequences.journal_client import Done, JournalClient

_LEASE_MS = 3000
_RENEW_S = 1
_FIRST_POLL_S = 0.01
_LONGEST_POLL_S = 0.25
_RESPONSE_BYTES = 256  # This is roughly what a stored response costs beyond its tensors.
_TOO_LONG = Failure(Code.INTERNAL, "the responses to a request with a request_id must fit --retry-bytes")
_ALONE, _SHARED = b"alone", b"shared"


def note_call(journal: JournalClient, scope: bytes, key: bytes, shared: bool, done: Callable[[bool], None]) -> None:
    """Records that a request's batch calls a sequence. A repeat in another batch would derive other keys for that."""
    note = Keep(scope, answers.note_key(key), b"", "router", _SHARED if shared else _ALONE, 0)
    journal.call(note, lambda result, now: done(not isinstance(result, Failure)))


class KeyedRequest:
    """Leases a request's key, runs the request, stores its answer, and only then passes on the final result."""

    def __init__(
        self,
        journal: JournalClient,
        timers: "Timers[KeyedRequest]",
        lease: Keep,
        submit: Callable[[Reply, bool], PendingRequest | None],
        reply: Reply,
        counts: Counts,
        max_bytes: int,
        finished: "Callable[[KeyedRequest], object]",
        may_call: bool,
    ) -> None:
        """`timers` must call `on_timer`. `lease` has the key, the fingerprint and a holder that is unique.

        `submit` also takes whether the request must run alone. `may_call` says whether its model can call others.
        """
        self._journal = journal
        self._timers = timers
        self._keep = partial(Keep, lease.scope, lease.key, lease.fingerprint, lease.holder)
        self._identity = (lease.key, lease.fingerprint)
        self._submit = submit
        self._reply = reply
        self._counts = counts
        self._room_bytes = max_bytes
        self._finished = finished
        self._results: list[Result] = []
        self._delivered: Delivered | None = None
        self._run: Reply | None = None
        self._pending: PendingRequest | None = None
        self._scope = lease.scope
        self._may_call = may_call
        self._note = b""
        self._poll_s = _FIRST_POLL_S
        self._settled = False

    def start(self) -> None:
        if self._may_call:
            self._journal.call(Lookup(self._scope, answers.note_key(self._identity[0]), touch=False), self._noted)
        self._ask(b"", _LEASE_MS, self._leased)

    def on_timer(self, now: float) -> None:
        if self._run:
            self._timers.set(self, now + _RENEW_S)
            self._ask(b"", _LEASE_MS, lambda *_: None)
        else:
            self.start()

    def cancel(self) -> None:
        """A request that has started is still settled, because the client's retry is about to ask for its answer."""
        if self._run is None or (self._pending and self._pending.phase <= Phase.HELD):
            self.close(Failure(Code.CANCELLED, "the request was cancelled"))

    def close(self, failure: Failure) -> None:
        if not self._settled:
            self._settle(b"", lambda *_: None)
        elif failure.code in NOT_RUN:  # It has run, and its answer is being stored.
            failure = Failure.unknown(failure.message)
        self._finish([failure])

    def _ask(self, answer: bytes, lease_ms: int, done: Done) -> None:
        self._journal.call(self._keep(answer, lease_ms), done)

    def _noted(self, found: Found | Failure, now: float) -> None:
        if isinstance(found, Found) and found.receipt:
            self._note = found.receipt.answer or _SHARED

    def _leased(self, result: Receipt | Failure | bool, now: float) -> None:
        if self._settled:
            return
        if result is True and self._note == _SHARED:
            self.close(answers.CALLED_FROM_BATCH)
        elif result is True:
            self._timers.set(self, now + _RENEW_S)
            self._run = CallbackReply(self._ran)
            if pending := self._submit(self._run, self._note == _ALONE):
                self._pending, pending.before_call = pending, self._before_call
                pending.had_effects |= bool(self._note)
        elif not isinstance(result, Receipt):
            self._finish([result or answers.TOO_MANY_KEYS])
        elif result.fingerprint != self._identity[1]:
            self._finish([answers.OTHER_PAYLOAD])
        elif result.leased:
            self._timers.set(self, now + self._poll_s)
            self._poll_s = min(2 * self._poll_s, _LONGEST_POLL_S)
        else:
            self._counts.replays += 1
            self._stored(b"", result, now)

    def _before_call(self, shared: bool, done: Callable[[bool], None]) -> None:
        """The lease is checked after the note is written, so that whoever leases the key next is sure to see that."""
        noted: list[bool] = []
        note_call(self._journal, self._scope, self._identity[0], shared, noted.append)
        self._ask(b"", _LEASE_MS, lambda result, now: done(result is True and all(noted)))

    def _ran(self, result: Result) -> None:
        if isinstance(result, Response) and not result.final:
            self._room_bytes -= sum(len(tensor.data) for tensor in result.outputs.values()) + _RESPONSE_BYTES
            self._results.append(kept := Response(result.outputs, result.parameters, result.version, final=False))
            if self._room_bytes >= 0:
                self._delivered = self._delivered or Delivered()
                self._delivered.admit(kept)
                self._reply.send(msgspec.structs.replace(kept))
                result.acknowledge()
            else:
                self._ran(_TOO_LONG)
        elif isinstance(result, Failure) and _may_differ_next_time(result):
            self.close(result)
        else:
            answer = answers.encode_results([*self._results, result])
            self._settle(answer, partial(self._stored, answer))

    def _settle(self, answer: bytes, done: Done) -> None:
        self._settled = True
        self._timers.clear(self)
        if self._run:
            self._run.cancel()
        self._ask(answer, 0, done)

    def _stored(self, answer: bytes, result: Receipt | Failure | bool, now: float) -> None:
        if isinstance(result, Failure):
            self._finish([Failure.unknown(result.message)])
        elif isinstance(result, Receipt):
            self._finish(answers.decode_results(answers.answer_in(result, *self._identity) or answer))
        else:
            self._finish(answers.decode_results(answer))

    def _finish(self, results: Sequence[Result]) -> None:
        self._settled = True
        self._finished(self)
        send_rest(self._reply, self._delivered, results)


def _may_differ_next_time(failure: Failure) -> bool:
    """Such a failure is not stored. An ensemble puts its own name before the message of a member's."""
    refused = failure.code in (*NOT_RUN, Code.FAILED_PRECONDITION)
    return refused or failure.maybe_applied or failure.message.endswith(CUT_SHORT.message)
