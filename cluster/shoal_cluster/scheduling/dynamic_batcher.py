"""The scheduler of stateless models, which sends batches to instances and retries those that fail.

A request may be in two batches after an instance has stopped answering. The first result wins, so an instance that
was only slow costs extra work but delays nothing. A batch that has called a sequence is retried only whole.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import cast

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Request, Response
from shoal_cluster.scheduling import batching, targets
from shoal_cluster.scheduling.batching import Candidate
from shoal_cluster.scheduling.liveness import PING_AFTER_S, Liveness
from shoal_cluster.scheduling.messages import (
    Calling,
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
from shoal_cluster.scheduling.queue import Phase
from shoal_cluster.scheduling.scheduler import Batch, PendingRequest, Scheduler, after_effects
from shoal_cluster.scheduling.sequence_calls import permit_calls
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.scheduling.targets import Target, Targets

MAX_CRASHES = 3
_MAX_BURST_S = 0.001
_PROBE_S_PER_INSTANCE = 0.0002
CUT_SHORT = Failure(Code.INTERNAL, "the instance died after it had begun to respond; send the request again")
_CALL_REFUSED = Failure(Code.UNAVAILABLE, "the journal did not confirm that the request may call a sequence; try again")


def crashed(model: str) -> Failure:
    return Failure(
        Code.INTERNAL,
        f"an instance of model {model!r} died or hung each of the {MAX_CRASHES} times that it ran this "
        "request; the server's log has the cause",
    )


def no_instance(model: str) -> Failure:
    return Failure(Code.UNAVAILABLE, f"model {model!r} is not at ready state: it has no live instance")


class DynamicBatcher(Scheduler):
    """Batches one router's requests to a stateless model, and spreads the batches over its instances."""

    def __init__(self, model: str, policy: BatchPolicy, counts: Counts, max_bytes: int, instance_wait_s: float) -> None:
        super().__init__(policy, counts, max_bytes)
        self._model = model
        self._instance_wait_s = instance_wait_s
        self._batch_ids = itertools.count()
        self._lost_instance_at = -math.inf
        self._whole: deque[Batch] = deque()
        """The batches that wait to run again whole."""
        self._lone = False
        """Whether the latest batch was a single request, with nothing waiting behind it."""
        self._burst_ends = math.inf
        self.next_probe = math.inf
        self.targets = Targets()

    def advance(self, now: float) -> float:
        if now >= self.next_probe:
            self._probe(now)
        return min(super().advance(now), self.next_probe)

    def connected(self, name: str, send: Callable[[Message], None], local: bool, now: float, policy: str = "") -> None:
        self.targets.add(Target(name, send, local, Liveness(now), policy))

    def disconnected(self, name: str, now: float) -> None:
        """Retries the instance's requests, each alone, because any of them may be what killed it."""
        self._lost_instance_at = now
        given_up = []
        for batch in reversed(self.targets.remove(name).work()):
            live, batch.recalled, batch.instance = batch.live(), True, ""
            for pending in live:
                pending.crashes += batch.started
            hopeless = [pending for pending in live if pending.crashes >= MAX_CRASHES or pending.streamed]
            if batch.whole and not hopeless:
                self._whole.append(batch)
                continue
            for pending in reversed(live):
                if batch.key or pending in hopeless:
                    given_up.append(pending)
                else:
                    pending.isolate()
                    self._requeue(pending)
        for pending in given_up:
            failure = CUT_SHORT if pending.streamed else crashed(self._model)
            if pending.had_effects:
                failure = Failure.unknown(f"an instance of model {self._model!r} died after it had called a sequence")
            self._fail(pending, failure, now)

    def receive(self, name: str, message: Message, now: float) -> None:
        target = self.targets[name]
        target.liveness.heard(now)
        if target.silent:
            target.silent = False
            self.targets.regroup(target)
        if isinstance(message, Done):
            batch = target.batches.pop(message.batch)
            self.targets.regroup(target)
            self._complete(target, batch, message, now)
        elif isinstance(message, Part):
            self._relay(target, message, now)
        elif isinstance(message, Calling):
            permit_calls(target, message, partial(self._call_refused, now))
        elif isinstance(message, Started | Waiting):
            batch = target.batches[message.batch]
            batch.started = isinstance(message, Started)
            for pending in batch.live():
                self._queue.move(pending, Phase.RUNNING if batch.started else Phase.HELD)

    def _enqueue(self, pending: PendingRequest, now: float) -> None:
        """Sends a request at once if requests have been coming singly. Otherwise it waits for the rest of its burst."""
        lone = self._lone and self.unfinished == 1 and not self._policy.max_delay_s and now < pending.deadline
        if lone and (usable := self.targets.shortlist(pending.policies)) and not usable[0].batches:
            self._queue.put(pending, pending.request.timeout_us / 1e6, Phase.RUNNING)
            self._send(Batch([pending], pending.rows, pending.level), targets.best(usable, now), now)
            return
        if not self._queue.rows:
            self._burst_ends = now + _MAX_BURST_S
        elif now > self._burst_ends:
            self._cut_burst(now)
        self._queue.put(pending, pending.request.timeout_us / 1e6)

    def _cut_burst(self, now: float) -> None:
        """Gives an idle instance the first part of a long burst, so that it works while the router reads the rest."""
        self._burst_ends, head = now + _MAX_BURST_S, self._queue.most_urgent()
        usable = self.targets.shortlist(head.policies)
        if usable and not usable[0].batches and now < self._queue.next_timeout():
            self._place(head, now)

    def _dispatch(self, now: float) -> float:
        if self._whole and (wake := self._dispatch_whole(now)):
            return wake
        queue, wake = self._queue, math.inf
        while queue.rows:
            head = queue.most_urgent()
            retry_at = self._place(head, now)
            if retry_at is not None and head.policies:
                # The head can run on only some instances, and must not keep the others idle.
                for other in queue.heads()[1:]:
                    wake = min(wake, retry_at)
                    if (retry_at := self._place(other, now)) is None:
                        break
            if retry_at is not None:
                return min(wake, retry_at)
        return math.inf

    def _dispatch_whole(self, now: float) -> float | None:
        """Returns the time at which to try again, if a batch still waits for an instance."""
        while self._whole:
            live = self._whole[0].live()
            if live and (usable := self.targets.shortlist(live[0].policies)):
                self._send_again(self._whole.popleft(), targets.best(usable, now), now)
            elif live and now < (limit := self._lost_instance_at + self._instance_wait_s):
                return limit
            else:
                self._fail_batch(no_instance(self._model), now, self._whole.popleft())
        return None

    def _call_refused(self, now: float, batch: Batch, may_retry: bool) -> None:
        for pending in reversed(batch.live()):
            if may_retry and not pending.streamed:
                self._requeue(pending)
        self._fail_batch(_CALL_REFUSED, now, batch)

    def _fail_batch(self, failure: Failure, now: float, batch: Batch) -> None:
        for pending in batch.live():
            self._withdraw(pending, failure, now)

    def _send_again(self, batch: Batch, target: Target, now: float) -> None:
        members = [pending for pending, _ in batch.whole] if batch.whole else batch.live()
        for pending in members:
            pending.expires = math.inf
        again = Batch(members, sum(pending.rows for pending in members), batch.level, second_try=True)
        again.key, again.whole = batch.key, batch.whole
        self._send(again, target, now)

    def _place(self, head: PendingRequest, now: float) -> float | None:
        """Sends a batch or fails `head`. If it can do neither, it returns the time at which to try again."""
        queue = self._queue
        if not (usable := self.targets.shortlist(head.policies)):
            # A silent instance may only be running a model that holds the GIL, so it is worth waiting for.
            if self.targets.any_staying(head.policies):
                return math.inf
            if now < (limit := max(head.arrived, self._lost_instance_at) + self._instance_wait_s):
                return limit
            self._fail(head, no_instance(self._model), now)
            return None
        # Forming a batch walks the queue, so first check that some instance could take one.
        idle, may_be_full = not usable[0].batches, queue.rows >= self._policy.full_rows
        if not idle and (head.alone or not any(target.can_stage(head.level, may_be_full) for target in usable)):
            return math.inf
        candidate = batching.next_batch(queue, head, now)
        if not isinstance(candidate, Candidate):
            return candidate
        first = candidate.entries[0]
        takers = [t for t in usable if t.suits(first) and (not t.batches or t.can_stage(first.level, candidate.full))]
        if not takers:
            return math.inf
        target = targets.best(takers, now)
        # Under overload the oldest requests are about to time out, and a batch of them would be empty by its turn.
        if (target.batches or target.shared) and batching.any_time_out(queue, candidate, now + target.round_trip_s):
            if len(target.batches) == 1 and not target.shared:
                return math.inf  # No other router can take the instance's next turn, so waiting here costs nothing.
            candidate = batching.without_timeouts(queue, candidate, now + target.round_trip_s)
        self._send(Batch(candidate.entries, candidate.rows, candidate.entries[0].level), target, now)
        return None

    def _send(self, batch: Batch, target: Target, now: float) -> None:
        first = batch.requests[0]
        batch.id, batch.instance, batch.sent = next(self._batch_ids), target.name, now
        batch.started = not target.batches
        if batch.started:
            target.liveness.heard(now)
        phase = Phase.RUNNING if batch.started else Phase.HELD
        requests: list[Request | Failure] = []
        for pending, request in batch.whole or [(pending, pending.request) for pending in batch.requests]:
            if pending.phase is not Phase.DONE:
                pending.batch = batch
                self._queue.move(pending, phase)
            if pending.deadline != math.inf:
                request.deadline = pending.deadline - now
            if request.trace:
                request.trace.batched = request.trace.queued + now - pending.arrived
            requests.append(request.for_policy(target.policy) if request.by_policy else request)
        target.batches[batch.id] = batch
        self.targets.regroup(target)
        self.next_probe = min(self.next_probe, now + PING_AFTER_S)
        joinable = self._policy.max_rows and not (first.alone or first.policies or batch.second_try)
        layout = cast(Layout, first.layout) if joinable else None
        waited_s = now - first.arrived
        target.send(
            Run(batch.id, requests, batch.rows, layout, batch.level, waited_s, not batch.started, bool(batch.key))
        )

    def _complete(self, target: Target, batch: Batch, done: Done, now: float) -> None:
        target.shared = done.shared
        target.record_round_trip(now - batch.sent, now)
        if batch.void or (done.raised and self._try_elsewhere(target, batch, now)):
            return
        answered, latencies_s, rows = [], [], 0
        for pending, result in zip(batch.requests, done.results, strict=True):
            if result is not None and pending.phase is not Phase.DONE:
                if pending.had_effects and isinstance(result, Failure):
                    result = after_effects(result, pending.request)
                self._retire(pending)
                answered.append((pending, result))
                if isinstance(result, Response):
                    latencies_s.append(now - pending.arrived)
                    rows += pending.rows
                else:
                    self._counts.record_failure(Code.INTERNAL, now - pending.arrived)
        if latencies_s or (done.timing.rows and None in done.results):
            self._counts.record_successes(latencies_s, rows, now - batch.sent, done.timing)
        if len(answered) < len(batch.requests) and batch.live():
            target.streams[batch.id] = batch
        self._lone = len(batch.requests) == 1 and not self.unfinished
        if self._queue.rows:
            self._dispatch(now)  # The instance then works on the next batch while these replies are encoded.
        for pending, result in answered:
            self._answer(pending, result)

    def _relay(self, target: Target, part: Part, now: float) -> None:
        """Passes on one response of a decoupled model."""
        batch, result = target.batches.get(part.batch) or target.streams.get(part.batch), part.result
        if batch is None or (pending := batch.requests[part.index]).batch is not batch:
            if not result.final:  # The model would otherwise wait for a credit that nobody is left to give.
                target.send(Drop(part.batch, part.index))
        elif isinstance(result, Failure):
            self._withdraw(pending, result, now)
        elif result.final:
            self._counts.record_successes([now - pending.arrived], pending.rows, now - batch.sent, Timing())
            self._retire(pending)
            self._answer(pending, result)
        else:
            pending.streamed = True
            if part.wants_credit:
                result.on_acknowledge = partial(target.send, Credit(part.batch, part.index))
            pending.reply.send(result)

    def _try_elsewhere(self, failed: Target, batch: Batch, now: float) -> bool:
        """Gives a batch that raised one more try on another instance, in case the first instance is at fault."""
        if batch.second_try or not (live := batch.live()) or any(pending.streamed for pending in live):
            return False
        others = [target for target in self.targets.shortlist(live[0].policies) if target is not failed]
        if not others or (batch.key and not batch.whole):
            return False
        self._send_again(batch, targets.best(others, now), now)
        return True

    def _probe(self, now: float) -> None:
        """Pings busy instances that have gone quiet, and retries the requests of those that do not answer."""
        self.next_probe = math.inf
        for target in list(self.targets.busy):
            if target.liveness.should_ping(now):
                target.send(Ping())
            elif target.liveness.is_silent(now):
                target.silent = True
                self.targets.regroup(target)
                if self.targets.shortlist(None):
                    self._recall(target)
            # If the ping is answered, the next one is due sooner than the end of this wait.
            self.next_probe = min(self.next_probe, target.liveness.next_check(now), now + PING_AFTER_S)
        # A probe checks every busy instance, so the more there are, the less often it may run.
        self.next_probe = max(self.next_probe, now + _PROBE_S_PER_INSTANCE * len(self.targets.busy))

    def _recall(self, target: Target) -> None:
        """Queues a silent instance's requests again. A batch that has called a sequence waits for the instance."""
        for batch in reversed(target.batches.values()):
            for pending in reversed(batch.live()):
                if not (pending.streamed or batch.key):
                    batch.recalled, target.recalled = True, max(target.recalled, batch.id)
                    self._requeue(pending)

    def _requeue(self, pending: PendingRequest) -> None:
        if pending.phase is Phase.RUNNING:
            pending.expires = math.inf  # It started in time, so the queue timeout no longer applies.
        pending.batch = None
        self._queue.move(pending, Phase.QUEUED, front=True)

    def _dispatched(self) -> Iterable[PendingRequest]:
        batches = itertools.chain(self._whole, *(target.work() for target in self.targets.values()))
        return (pending for batch in batches for pending in batch.live())

    def _stop(self, pending: PendingRequest) -> None:
        if (batch := pending.batch) is not None and batch.instance:
            batch.withdrawn += (pending,) if pending.phase is Phase.HELD else ()
            self.targets[batch.instance].send(Drop(batch.id, batch.requests.index(pending)))

    def _retire(self, pending: PendingRequest) -> None:
        batch = pending.batch
        Scheduler._retire(self, pending)
        if batch and (target := self.targets.get(batch.instance)) and target.streams and not batch.live():
            target.streams.pop(batch.id, None)
