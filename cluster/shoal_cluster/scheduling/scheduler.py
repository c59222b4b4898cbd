"""What a router's schedulers have in common: taking a request, timing it out, cancelling it and answering it.

Every accepted request gets exactly one final result, unless it is cancelled. All paths end in `_retire`, and a
request that is DONE is ignored from then on.
"""

import abc
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import NOT_RUN, Failure, Request, Result
from shoal_cluster.scheduling.blame import Blamable
from shoal_cluster.scheduling.budget import RequestAccount
from shoal_cluster.scheduling.delivered import Delivered
from shoal_cluster.scheduling.ordering import ReorderBuffer, Reservation
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import LEVEL_FULL, MEMORY_FULL, Phase, RequestQueue
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.scheduling.validation import BatchingInfo

_DONE = Phase.DONE
_RELEASED = Request({})


class PendingRequest(Blamable, kw_only=True):
    """A request from the moment that a scheduler accepts it until its final result."""

    request: Request
    reply: Reply
    policies: frozenset[str] | None = None
    """The host policies whose instances can run it, or None for all."""
    avoid: frozenset[str] | None = None
    streamed: Delivered | None = None
    """The responses that its sender has had."""
    is_stopping: bool = False
    is_pinned: bool = False
    affinity: int = 0
    had_effects: bool = False
    """Whether a run that gave no answer may have advanced a sequence, so that no failure may say that it did not."""
    has_strayed: bool = False
    """Whether it has given a response after a failed call, which no second run may make up for."""
    batch: "SentBatch | None" = None
    place: Reservation[tuple[Reply, Result]] | None = None
    """Its position among the replies, under `preserve_ordering`."""

    @property
    def is_evictable(self) -> bool:
        return self.phase is Phase.QUEUED and not (self.crashes or self.streamed or self.had_effects)

    def isolate(self) -> None:
        """Makes it run in a batch of its own."""
        self.alone, self.layout = True, self

    def with_effects(self, failure: Failure) -> Failure:
        """Returns what to tell its sender, as an earlier run may have advanced a sequence."""
        return Failure.unknown(failure.message) if self.had_effects and failure.applied is Applied.NO else failure


@dataclass(slots=True, eq=False)
class SentBatch:
    """Requests that were sent to an instance together."""

    requests: list[PendingRequest]
    rows: int
    level: int
    rerun: bool = False
    """Whether its requests have run before, so that it must not be joined to another batch."""
    failed_on: str = ""
    """The instance that has failed each of its requests."""
    id: int = 0
    instance: str = ""
    sent: float = 0
    started: bool = False
    began: float = 0
    """The earliest time at which it can have started."""
    joined: bool = False
    """Whether it runs together with another router's batch."""
    may_call: bool = False
    """Whether it is one request whose calls may reach sequences."""
    on_done: Callable[[], object] | None = None
    """Hears that its instance has finished it, or is gone."""

    def end(self) -> None:
        on_done, self.on_done = self.on_done, None
        if on_done:
            on_done()

    def yields_to(self, pending: PendingRequest) -> bool:
        """Says whether an instance that keeps parties apart could run a request before the rest of this batch."""
        if pending.level != self.level:
            return pending.level < self.level
        return any(other.tenant != pending.tenant for other in self.live())

    def has_answered(self) -> bool:
        """Says whether each of its requests has given a response."""
        return all(pending.streamed for pending in self.live())

    def live(self) -> list[PendingRequest]:
        """Returns the requests that have neither finished nor moved to another batch."""
        return [pending for pending in self.requests if pending.batch is self]


class Scheduler(abc.ABC):
    """Queues the requests to one revision of a model. A subclass decides how they run."""

    def __init__(self, policy: BatchPolicy, counts: Counts, account: RequestAccount) -> None:
        self._policy = policy
        self._counts = counts
        self._queue: RequestQueue[PendingRequest] = RequestQueue(policy, account, self._evict)
        self._order: ReorderBuffer[tuple[Reply, Result]] = ReorderBuffer(lambda answer: answer[0].send(answer[1]))
        self.unfinished = 0

    @property
    def depths(self) -> dict[int, int]:
        """How many requests wait at each priority level."""
        return dict(self._queue.depths)

    def submit(
        self, request: Request, batching: BatchingInfo, reply: Reply, now: float, deadline: float = math.inf
    ) -> PendingRequest | None:
        """Takes a request, after which `advance` is due. If the queue is full, it sends a refusal and returns None."""
        level, size_bytes, policies = self._policy.level_of(request.priority), batching.size_bytes, batching.policies
        layout = (batching.layout, policies) if policies else batching.layout
        pending = PendingRequest(
            batching.rows, layout, level, now, size_bytes, deadline, request=request, reply=reply, policies=policies
        )
        pending.sender, pending.is_pinned = reply.sender, batching.is_pinned
        pending.tenant, pending.affinity = request.tenant, batching.affinity
        if self._queue.refusal(level, size_bytes) and (refusal := self._make_room(pending, now)):
            self._counts.record_failure(refusal.code)
            reply.send(refusal)
            return None
        if batching.layout is None:
            pending.avoid = batching.avoid
            pending.isolate()
        if self._policy.preserve_ordering:
            pending.place = self._order.reserve()
        self.unfinished += 1
        self._enqueue(pending, now)
        return pending

    def cancel(self, pending: PendingRequest, now: float) -> None:
        self._withdraw(pending, None, now)

    def unstarted(self) -> list[PendingRequest]:
        """Returns the queued requests that have never run, most urgent first."""
        return [p for p in self._queue.in_order() if p.is_evictable]

    def pass_on(self, pending: PendingRequest, other: "Scheduler", batching: BatchingInfo) -> None:
        """Moves a queued request to another revision's queue, whatever that one's bounds, and keeps its timeout."""
        self._queue.move(pending, _DONE)
        self.unfinished -= 1
        pending.rows, pending.level = batching.rows, other._policy.level_of(pending.request.priority)
        pending.layout = pending if pending.alone else batching.layout
        other.unfinished += 1
        other._queue.move(pending, Phase.QUEUED)

    def advance(self, now: float) -> float:
        """Does whatever is due, and returns the time at which it must be called again."""
        if self._queue.next_timeout() <= now:
            for pending, failure in self._queue.timed_out(now):
                self._withdraw(pending, failure, now)
        return min(self._dispatch(now), self._queue.next_timeout())

    def close(self, failure: Failure, now: float) -> None:
        """Fails every request that has no final result yet."""
        for pending in [*self._dispatched(), *self._queue.in_order()]:
            self._withdraw(pending, failure, now)

    @abc.abstractmethod
    def _dispatch(self, now: float) -> float:
        """Starts the queued requests that can start, and returns the time at which more could."""

    @abc.abstractmethod
    def _dispatched(self) -> Iterable[PendingRequest]:
        """Returns the unfinished requests that have left the queue."""

    @abc.abstractmethod
    def _stop(self, pending: PendingRequest) -> None:
        """Stops any work on a request that nobody waits for any more."""

    def _enqueue(self, pending: PendingRequest, now: float) -> None:
        self._queue.put(pending, pending.request.timeout_us / 1e6)

    def _make_room(self, pending: PendingRequest, now: float) -> Failure | None:
        """Starts or evicts other requests so that one more fits. Returns the refusal if it still does not."""
        self._dispatch(now)
        self._queue.make_room(pending, now)
        # It may have been a step behind one that was evicted.
        return MEMORY_FULL if pending.reply.done else self._queue.refusal(pending.level, pending.size_bytes)

    def _evict(self, pending: PendingRequest, now: float) -> None:
        is_level_full = self._queue.refusal(pending.level, 0) is LEVEL_FULL
        self._fail(pending, LEVEL_FULL if is_level_full and pending.tenant else MEMORY_FULL, now)

    def _withdraw(self, pending: PendingRequest, failure: Failure | None, now: float) -> None:
        self._stop(pending)
        self._fail(pending, failure, now)

    def _fail(self, pending: PendingRequest, failure: Failure | None, now: float) -> None:
        """Ends a request with a failure, or with no result if it was cancelled."""
        if pending.phase is Phase.DONE:
            return
        self._counts.record_failure(failure.code if failure else Code.CANCELLED, now - pending.arrived)
        failure = failure and pending.with_effects(failure)
        self._retire(pending)
        if pending.place and (failure is None or failure.code in NOT_RUN):
            self._order.settle(pending.place)  # A refusal that waited for its turn would miss its deadline.
            pending.place = None
        if failure:
            self._answer(pending, failure)

    def _retire(self, pending: PendingRequest) -> None:
        self._queue.move(pending, _DONE)
        self.unfinished -= 1
        # This breaks the reference cycles, so that the inputs are freed without the garbage collector.
        pending.request, pending.batch, pending.layout = _RELEASED, None, None

    def _answer(self, pending: PendingRequest, result: Result) -> None:
        """Sends the final result of a retired request."""
        if pending.place:
            self._order.settle(pending.place, (pending.reply, result))
        else:
            pending.reply.send(result)
