"""A router's scheduler for one revision of a stateless model.

Every submitted ticket gets exactly one result, unless it is cancelled: all paths end in `_retire`, and a
ticket that is DONE is ignored from then on. A ticket may be in two batches after an instance went silent;
the first result wins, so a slow instance that was taken for dead costs work but never progress.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import cast

from shoal_cluster.admission import Footprint
from shoal_cluster.errors import Code
from shoal_cluster.request import Failure, Piece, Reply, Request, Response, Result
from shoal_cluster.scheduling import targets
from shoal_cluster.scheduling.liveness import PING_AFTER_S, Liveness
from shoal_cluster.scheduling.messages import (
    Credit,
    Done,
    Drop,
    Layout,
    Message,
    Part,
    Ping,
    Run,
    Started,
    Timing,
    Waiting,
)
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import Cut
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.scheduling.targets import Target, Targets
from shoal_cluster.scheduling.ticket import Batch, Phase, Ticket
from shoal_cluster.scheduling.waiting import WaitingRoom

MAX_CRASHES = 3
TIMED_OUT = Failure(Code.UNAVAILABLE, "Request timeout expired")
DEADLINE_PASSED = Failure(Code.DEADLINE_EXCEEDED, "the deadline passed before the request could start")
_LEVEL_FULL = Failure(Code.UNAVAILABLE, "Exceeds maximum queue size; retry later or raise max_queue_size")
MEMORY_FULL = Failure(Code.UNAVAILABLE, "Exceeds maximum queue size; retry later or raise --max-queue-bytes")
_CUT_SHORT = Failure(Code.INTERNAL, "the instance died after it had begun to respond; send the request again")
_RELEASED = Request({})


def crashed(model: str) -> Failure:
    return Failure(
        Code.INTERNAL,
        f"an instance of model {model!r} died or hung each of the {MAX_CRASHES} times that it ran this "
        "request; the server's log has the cause",
    )


def no_instance(model: str) -> Failure:
    return Failure(Code.UNAVAILABLE, f"model {model!r} is not at ready state: it has no live instance")


class Dispatcher:
    def __init__(self, model: str, policy: BatchPolicy, counts: Counts, max_bytes: int, instance_wait_s: float) -> None:
        self._model = model
        self._policy = policy
        self._full_rows = policy.full_rows
        self._counts = counts
        self._instance_wait_s = instance_wait_s
        self._room = WaitingRoom(policy, max_bytes)
        self._batch_ids = itertools.count()
        self._lost_instance_at = -math.inf
        self._next_probe = math.inf
        self.targets = Targets()
        self.unfinished = 0

    @property
    def depths(self) -> dict[int, int]:
        return dict(self._room.depths)

    def submit(
        self, request: Request, footprint: Footprint, reply: Reply, now: float, deadline: float = math.inf
    ) -> Ticket | Failure:
        """Queues a request, or says why not. It leaves at the next `advance`, with all that came meanwhile."""
        room, level = self._room, self._policy.level_of(request.priority)
        if room.level_is_full(level) or room.memory_is_full(footprint.size_bytes):
            self._dispatch(now)
            if refusal := self._make_room(level, footprint.size_bytes, now):
                self._counts.record_failure(refusal.code)
                return refusal
        layout = (footprint.layout, footprint.policies) if footprint.policies else footprint.layout
        ticket = Ticket(
            footprint.rows,
            layout,
            level,
            now,
            request=request,
            reply=reply,
            size_bytes=footprint.size_bytes,
            expires=now + room.policy_for(level).timeout_for(request.timeout_us),
            deadline=deadline,
            policies=footprint.policies,
        )
        if layout is None:
            ticket.isolate()
        self.unfinished += 1
        room.move(ticket, Phase.QUEUED)
        return ticket

    def cancel(self, ticket: Ticket, now: float) -> None:
        self._withdraw(ticket, None, now)

    def advance(self, now: float) -> float:
        """Does whatever is due, and returns the time at which something next will be."""
        timers = self._room.timers
        for ticket in timers.pop_due(now) if timers else ():
            if now >= ticket.deadline:
                self._withdraw(ticket, DEADLINE_PASSED, now)
            elif self._room.policy_for(ticket.level).delay_on_timeout:
                self._room.delay(ticket)
            else:
                self._withdraw(ticket, TIMED_OUT, now)
        if now >= self._next_probe:
            self._probe(now)
        return min(self._dispatch(now), timers.earliest(), self._next_probe)

    def close(self, failure: Failure, now: float) -> None:
        """Fails whatever has no result yet."""
        sent = [t for target in self.targets.values() for batch in target.work() for t in batch.live()]
        for ticket in [*sent, *self._room.queue.in_order()]:
            self._withdraw(ticket, failure, now)

    def connected(self, name: str, send: Callable[[Message], None], local: bool, now: float, policy: str = "") -> None:
        self.targets.add(Target(name, send, local, Liveness(now), policy))

    def disconnected(self, name: str, now: float) -> None:
        """Retries the instance's requests, each alone, since any of them may be what killed it."""
        self._lost_instance_at = now
        culprits = []
        for batch in reversed(self.targets.remove(name).work()):
            for ticket in reversed(batch.live()):
                ticket.crashes += batch.started
                ticket.isolate()
                if ticket.crashes >= MAX_CRASHES or ticket.streamed:
                    ticket.batch = None  # One culprit's caller may cancel the next.
                    culprits.append(ticket)
                else:
                    self._requeue(ticket)
        for ticket in culprits:
            self._finish(ticket, _CUT_SHORT if ticket.streamed else crashed(self._model), now)

    def receive(self, name: str, message: Message, now: float) -> None:
        target = self.targets[name]
        target.liveness.heard(now)
        target.silent = False
        if isinstance(message, Done):
            batch = target.batches.pop(message.batch)
            self.targets.refile(target)
            self._complete(target, batch, message, now)
        elif isinstance(message, Part):
            self._relay(target, message, now)
        elif isinstance(message, Started | Waiting):
            batch = target.batches[message.batch]
            batch.started = isinstance(message, Started)
            for ticket in batch.live():
                self._room.move(ticket, Phase.RUNNING if batch.started else Phase.STAGED)

    def _make_room(self, level: int, size_bytes: int, now: float) -> Failure | None:
        if self._room.level_is_full(level):
            return _LEVEL_FULL
        if (victims := self._room.to_evict(level, size_bytes)) is None:
            return MEMORY_FULL
        for victim in victims:
            self._finish(victim, MEMORY_FULL, now)
        return None

    def _dispatch(self, now: float) -> float:
        queue, wake = self._room.queue, math.inf
        while queue.rows:
            head = queue.most_urgent()
            outcome = self._place(head, now)
            if outcome is not None and head.policies:
                # It can run on only some instances, and must not keep the others idle.
                for other in queue.heads()[1:]:
                    wake = min(wake, outcome)
                    if (outcome := self._place(other, now)) is None:
                        break
            if outcome is not None:
                return min(wake, outcome)
        return math.inf

    def _place(self, head: Ticket, now: float) -> float | None:
        """Sends a batch or fails a ticket, or else returns the time at which that could change by itself."""
        queue = self._room.queue
        if not (usable := self.targets.shortlist(head)):
            # An instance that is silent may only be running a model that holds the interpreter's lock.
            if not all(target.draining for target in self.targets.values() if target.suits(head)):
                return math.inf
            if now < (limit := max(head.arrived, self._lost_instance_at) + self._instance_wait_s):
                return limit
            self._finish(head, no_instance(self._model), now)
            return None
        # Cutting a batch walks the queue, so first see whether one could go anywhere.
        idle, may_be_full = not usable[0].batches, queue.rows >= self._full_rows
        if not idle and (head.alone or not any(target.can_stage(head.level, may_be_full) for target in usable)):
            return math.inf
        cut = queue.next_batch(now, head)
        if not isinstance(cut, Cut):
            return cut
        first = cut.tickets[0]
        takers = [t for t in usable if t.suits(first) and (not t.batches or t.can_stage(first.level, cut.full))]
        if not takers:
            return math.inf
        target = targets.best(takers, now)
        # Under overload the oldest requests are about to expire. A batch of them that had to wait would run empty.
        if (target.batches or target.shared) and self._room.any_expire(cut, now + target.pace_s):
            if len(target.batches) == 1 and not target.shared:
                return math.inf  # It loses no turn by waiting here.
            cut = self._room.without_expiring(cut, now + target.pace_s)
        self._send(Batch(cut.tickets, cut.rows, level=cut.tickets[0].level), target, now)
        return None

    def _send(self, batch: Batch, target: Target, now: float) -> None:
        first = batch.tickets[0]
        batch.id, batch.instance, batch.sent = next(self._batch_ids), target.name, now
        batch.started = not target.batches
        if batch.started:
            target.liveness.heard(now)
        phase = Phase.RUNNING if batch.started else Phase.STAGED
        for ticket in batch.tickets:
            ticket.batch = batch
            self._room.move(ticket, phase)
        target.batches[batch.id] = batch
        self.targets.refile(target)
        self._next_probe = min(self._next_probe, now + PING_AFTER_S)
        joinable = self._policy.max_rows and not (first.alone or first.policies or batch.second_try)
        layout = cast(Layout, first.layout) if joinable else None
        requests = [ticket.departing(target.policy, now) for ticket in batch.tickets]
        waited_s = now - first.arrived
        target.send(Run(batch.id, requests, batch.rows, layout, batch.level, waited_s, not batch.started))

    def _complete(self, target: Target, batch: Batch, done: Done, now: float) -> None:
        target.shared = done.shared
        target.record_pace(now - batch.sent, now)
        if done.raised and self._try_elsewhere(target, batch, now):
            return
        answered, latencies_s, rows = [], [], 0
        for ticket, result in zip(batch.tickets, done.results, strict=True):
            if result is not None and ticket.phase is not Phase.DONE:
                answered.append((self._retire(ticket), result))
                if isinstance(result, Response):
                    latencies_s.append(now - ticket.arrived)
                    rows += ticket.rows
                else:
                    self._counts.record_failure(Code.INTERNAL, now - ticket.arrived)
        if latencies_s or (done.timing.rows and None in done.results):
            self._counts.record_successes(latencies_s, rows, now - batch.sent, done.timing)
        if None in done.results and batch.live():
            target.streams[batch.id] = batch
        self._dispatch(now)  # The instance works on the next batch while these replies are encoded.
        for reply, result in answered:
            reply(result)

    def _relay(self, target: Target, part: Part, now: float) -> None:
        batch = target.batches.get(part.batch) or target.streams.get(part.batch)
        if batch is None or (ticket := batch.tickets[part.index]).batch is not batch:
            if not part.final:  # Or the model would wait for a credit that nobody is left to give.
                target.send(Drop(part.batch, part.index))
            return
        if isinstance(part.result, Failure):
            self._finish(ticket, part.result, now)
        elif part.final:
            self._counts.record_successes([now - ticket.arrived], ticket.rows, now - batch.sent, Timing())
            self._retire(ticket)(part.result)
        else:
            ticket.streamed = True
            credit = partial(target.send, Credit(part.batch, part.index))
            ticket.reply(Piece.of(part.result, credit) if part.wants_credit else Piece.of(part.result))

    def _try_elsewhere(self, failed: Target, batch: Batch, now: float) -> bool:
        """Gives a batch that raised one more try on another instance, in case the fault is this one's."""
        if batch.second_try or not (tickets := batch.live()) or any(ticket.streamed for ticket in tickets):
            return False
        if not (others := [target for target in self.targets.shortlist(tickets[0]) if target is not failed]):
            return False
        again = Batch(tickets, sum(ticket.rows for ticket in tickets), level=batch.level, second_try=True)
        for ticket in tickets:
            ticket.expires = math.inf
        self._send(again, targets.best(others, now), now)
        return True

    def _probe(self, now: float) -> None:
        """Visits every busy instance, so it runs on a timer and not for each batch."""
        self._next_probe = math.inf
        for target in self.targets.values():
            if not target.batches:
                continue
            if target.liveness.should_ping(now):
                target.send(Ping())
            elif target.liveness.is_silent(now):
                target.silent = True
                if any(other.usable for other in self.targets.values()):
                    for batch in reversed(target.batches.values()):
                        for ticket in reversed(batch.live()):
                            if not ticket.streamed:
                                self._requeue(ticket)
            # An answer to the ping would bring the next one forward.
            self._next_probe = min(self._next_probe, target.liveness.next_check(now), now + PING_AFTER_S)

    def _requeue(self, ticket: Ticket) -> None:
        if ticket.phase is Phase.RUNNING:
            ticket.expires = math.inf  # It did start in time.
        ticket.batch = None
        self._room.move(ticket, Phase.QUEUED, front=True)

    def _withdraw(self, ticket: Ticket, failure: Failure | None, now: float) -> None:
        if (batch := ticket.batch) is not None:
            self.targets[batch.instance].send(Drop(batch.id, batch.tickets.index(ticket)))
        self._finish(ticket, failure, now)

    def _finish(self, ticket: Ticket, result: Failure | None, now: float) -> None:
        if ticket.phase is not Phase.DONE:
            self._counts.record_failure(result.code if result else Code.CANCELLED, now - ticket.arrived)
            reply = self._retire(ticket)
            if result is not None:
                reply(result)

    def _retire(self, ticket: Ticket) -> Reply:
        self._room.move(ticket, Phase.DONE)
        self.unfinished -= 1
        # Breaks the cycles through the caller and the batch, so the payload is freed without the collector.
        reply, batch = ticket.reply, ticket.batch
        ticket.request, ticket.reply, ticket.batch, ticket.layout = _RELEASED, _ignore, None, None
        if batch and (target := self.targets.get(batch.instance)) and target.streams and not batch.live():
            target.streams.pop(batch.id, None)
        return reply


def _ignore(result: Result) -> None:
    pass
