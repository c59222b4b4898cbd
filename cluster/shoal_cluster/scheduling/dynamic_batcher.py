"""The scheduler of stateless models, which sends batches to instances and retries those that fail.

A request may be in two batches after an instance has stopped answering. The first result wins, so an instance that
was only slow costs extra work but delays nothing. Only a request that runs alone may reach a sequence.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import cast

import msgspec

from shoal_cluster.core.errors import Applied, Code
from shoal_cluster.core.reply import Reply
from shoal_cluster.core.request import NOT_CURRENT, Failure, Request, Response, Result
from shoal_cluster.scheduling import batching, failed_batches, offers, targets
from shoal_cluster.scheduling.batching import Candidate
from shoal_cluster.scheduling.budget import RequestAccount
from shoal_cluster.scheduling.delivered import Delivered
from shoal_cluster.scheduling.failed_batches import FailedBatches, Rerun
from shoal_cluster.scheduling.instance_link import PING_AFTER_S, TRANSIT_S
from shoal_cluster.scheduling.messages import (
    Done,
    Drop,
    Layout,
    Message,
    Part,
    Ping,
    Pong,
    Room,
    Run,
    Started,
    Timing,
    Usage,
    Waiting,
)
from shoal_cluster.scheduling.pace import LATELY_S, Urgency
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import TOO_LATE, Phase
from shoal_cluster.scheduling.scheduler import PendingRequest, Scheduler, SentBatch
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.scheduling.suspects import Denylist, Suspects
from shoal_cluster.scheduling.targets import Target, Targets

_MAX_BURST_S = 0.001
_PROBE_S_PER_INSTANCE = 0.0002
_STRAYED = Failure.unknown("its run was cut short after it had responded despite a failed call, so it cannot run again")


def no_instance(model: str) -> Failure:
    return Failure(Code.UNAVAILABLE, f"model {model!r} is not at ready state: it has no live instance")


class DynamicBatcher(Scheduler):
    """Batches one router's requests to a stateless model, and spreads the batches over its instances."""

    def __init__(
        self,
        model: str,
        policy: BatchPolicy,
        counts: Counts,
        account: RequestAccount,
        instance_wait_s: float,
        time_limit_s: float = math.inf,
    ) -> None:
        super().__init__(policy, counts, account)
        self._model = model
        self._instance_wait_s = instance_wait_s
        self._batch_ids = itertools.count()
        self._lost_instance_at = -math.inf
        self._lone = False
        """Whether the latest batch was a single request, with nothing waiting behind it."""
        self._burst_ends = math.inf
        self.next_probe = math.inf
        self.may_call = False
        """Whether the model is of a kind that can call others."""
        self.makes_calls = False
        """Whether it has made a call that could reach a sequence. An instance says so before the first."""
        self.calls_sequences = False
        """Whether one did, after which its requests run singly."""
        self.has_answered = False
        """Whether a model that can call others has given a response."""
        self._urgency = Urgency()
        self.targets = Targets()
        self._failures = FailedBatches(self.targets)
        self.suspects = Suspects(model, time_limit_s)
        self.denylist = Denylist(model)
        self.on_stray: Callable[[Request, Reply], Reply | None] = lambda request, reply: None
        """Returns a new reply for a request that has responded after a failed call, unless there are no sequences."""
        self.on_silent: Callable[[str], object] = lambda name: None
        """Is given each instance that does not answer. If that is paused or cut off, call `recall`."""

    def advance(self, now: float) -> float:
        if now >= self.next_probe:
            self._probe(now)
        return min(super().advance(now), self.next_probe)

    def cancel(self, pending: PendingRequest, now: float) -> None:
        batch = pending.batch
        if batch and batch.may_call and batch.instance and batch.id in self.targets[batch.instance].batches:
            batch.on_done = pending.reply.linger()
        super().cancel(pending, now)

    def ask_to_stop(self, pending: PendingRequest) -> bool:
        """Tells a model that has begun to stream that its request is cancelled. Returns False for any other."""
        if pending.streamed:
            pending.is_stopping = True
            if (batch := pending.batch) and batch.instance:
                self.targets[batch.instance].send(Drop(batch.id, batch.requests.index(pending), reads_on=True))
        return pending.is_stopping

    def connected(self, name: str, send: Callable[[Message], None], local: bool, now: float, policy: str = "") -> None:
        self.targets.add(Target(name=name, heard_at=now, send=send, local=local, policy=policy))
        self.suspects.reconnected(name)

    def disconnected(self, name: str, now: float) -> None:
        """Queues the instance's waiting requests again. Those that were running become suspects."""
        self._lost_instance_at = now
        self.suspects.instance_lost(target := self.targets.remove(name), now)
        for batch in reversed(target.work()):
            batch.instance = ""
            batch.end()
            for pending in reversed(batch.live()):
                self._doubt(pending)
                if pending.has_strayed:
                    self._fail(pending, _STRAYED, now)
                else:
                    self._requeue(pending, Phase.HELD if pending in self.suspects.waiting else Phase.QUEUED)

    def wait_for_instances(self, seconds: float, now: float) -> None:
        """Sets how long requests wait while there is no instance. A change starts the wait afresh."""
        if seconds != self._instance_wait_s:
            self._instance_wait_s, self._lost_instance_at = seconds, now

    def recall(self, name: str) -> None:
        """Takes back all the work of a silent instance that is known not to be running its model."""
        if (target := self.targets.get(name)) and target.silent:
            self._recall(target, list(target.batches.values()))

    def receive(self, name: str, message: Message, now: float) -> None:
        target = self.targets[name]
        if target.heard(now):
            self.targets.regroup(target)
        if isinstance(message, Done) and message.more:
            self._take_slice(target, target.batches[message.batch], message, now)
        elif isinstance(message, Done):
            batch = target.batches.pop(message.batch)
            self.targets.regroup(target)
            batch.end()
            self._complete(target, batch, message, now)
        elif isinstance(message, Part):
            self._relay(target, message, now)
        elif isinstance(message, Room):
            target.room = message.rows
            target.opens_at_once = message.at_once
            target.has_foreign_streams = message.shared
            self.targets.regroup(target)
        elif isinstance(message, Usage):
            self._counts.record_usage(message)
            for tenant, (seconds, rows) in message.costs.items():
                self._queue.shares.learn(tenant, seconds, rows)
        elif isinstance(message, Ping):
            self.makes_calls = True
            for pending in [p for batch in target.work() if batch.may_call for p in batch.live()]:
                if not pending.reply.is_current(now):
                    self._withdraw(pending, NOT_CURRENT, now)
            target.send(Pong())
        elif isinstance(message, Started | Waiting):
            batch = target.batches[message.batch]
            if isinstance(message, Started):
                batch.began, batch.joined = max(batch.sent, now - TRANSIT_S), message.joined
            batch.started = isinstance(message, Started)
            # A timeout could not say whether it had come before the request's first call.
            is_waiting = not batch.started and not (batch.may_call and self.makes_calls)
            for pending in batch.live():
                self._queue.move(pending, Phase.HELD if is_waiting else Phase.RUNNING)

    def _enqueue(self, pending: PendingRequest, now: float) -> None:
        """Sends a request at once if requests have been coming singly. Otherwise it waits for the rest of its burst."""
        if self.denylist.sizes and self.denylist.has(pending.request, pending.size_bytes, now):
            self._queue.put(pending, 0, Phase.RUNNING)
            self._fail(pending, self.denylist.refusal, now)
            return
        if self.may_call and pending.request.doubted_since is not None and not pending.request.barred:
            pending.isolate()  # A later run's calls must be its own, or they could not be checked.
        lone = self._lone and self.unfinished == 1 and not self._policy.max_delay_s and now < pending.deadline
        if (
            lone
            and not pending.affinity
            and (usable := self.targets.shortlist(pending))
            and not usable[0].batches
            and pending.rows <= usable[0].room
        ):
            self._queue.put(pending, pending.request.timeout_us / 1e6, Phase.RUNNING)
            self._send(SentBatch([pending], pending.rows, pending.level), targets.best(usable, now), now)
            return
        if not self._queue.rows:
            self._burst_ends = now + _MAX_BURST_S
        elif now > self._burst_ends:
            self._cut_burst(now)
        self._queue.put(pending, pending.request.timeout_us / 1e6)

    def _cut_burst(self, now: float) -> None:
        """Gives an idle instance the first part of a long burst, so that it works while the router reads the rest."""
        self._burst_ends, head = now + _MAX_BURST_S, self._queue.most_urgent()
        usable = self.targets.shortlist(head)
        if usable and not usable[0].batches and now < self._queue.next_timeout():
            self._place(head, now)

    def _dispatch(self, now: float) -> float:
        if self.suspects.waiting:
            self._carry_out_rulings(now)
            wake = min(self._dispatch_suspect(now), self._dispatch_queued(now), self._dispatch_suspect(now))
            wake = min(wake, self.suspects.next_ruling())
        else:
            wake = self._dispatch_queued(now)
        return min(wake, self._announce_backlog(now)) if self._policy.streams else wake

    def _announce_backlog(self, now: float) -> float:
        head = self.suspects.next_to_run or (self._queue.most_urgent() if self._queue.rows else None)
        return self.targets.announce(head, self._queue.rows, offers.plenty(self._policy), now)

    def _carry_out_rulings(self, now: float) -> None:
        rulings = self.suspects.judge(now)
        for pending, _, is_to_blame in rulings:
            if is_to_blame:
                self.denylist.add(pending.request, pending.size_bytes, now)
        for pending, failure, _ in rulings:
            if failure:
                self._fail(pending, failure, now)
        self._release([pending for pending, failure, _ in rulings if not failure])
        if rulings:
            for other in [*self.suspects.waiting, *self._queue.in_order()]:
                if other.phase is not Phase.DONE and self.denylist.has(other.request, other.size_bytes, now):
                    self._fail(other, self.denylist.refusal, now)

    def _release(self, suspects: list[PendingRequest]) -> None:
        for pending in sorted(suspects, key=lambda pending: pending.arrived, reverse=True):
            self._queue.move(pending, Phase.QUEUED, front=True)

    def _dispatch_suspect(self, now: float) -> float:
        """Sends the next suspect, once the requests that were waiting when its turn came have gone."""
        if (since := self.suspects.held_until(len(self.targets), now)) > now and self.targets:
            return since
        if self._policy.streams:  # Those that have met only one crash resume together.
            self._release(self.suspects.take_first_offenders())
        if (running := self.suspects.on_probation) and now >= self.suspects.probation_ends:
            self.suspects.end_probation(running)
        while pending := next(iter(self.suspects.waiting), None):
            if pending.phase is not Phase.DONE and self.targets.any_staying(pending.policies):
                break
            if pending.phase is not Phase.DONE and now < (limit := self._lost_instance_at + self._instance_wait_s):
                return min(limit, since if since > now else math.inf)
            del self.suspects.waiting[pending]
            self._fail(pending, no_instance(self._model), now)
        if not pending or now < self.suspects.probation_ends:
            return self.suspects.probation_ends if pending else math.inf
        if self._queue.rows and self._queue.most_urgent().arrived <= since and not pending.streamed:
            return math.inf
        if target := self.targets.host_for_suspect(pending):
            self._send(self.suspects.begin_probation(pending, target), target, now)
        return now if pending.phase is Phase.DONE else math.inf

    def _dispatch_queued(self, now: float) -> float:
        queue, wake = self._queue, math.inf
        while queue.rows:
            head = queue.most_urgent()
            retry_at = self._place(head, now)
            if retry_at is not None and (head.policies or head.avoid):
                # The head can run on only some instances, and must not keep the others idle.
                for other in queue.heads()[1:]:
                    wake = min(wake, retry_at)
                    if (retry_at := self._place(other, now)) is None:
                        break
            if retry_at is not None and not (self._queue.has_tenants and self._stage_next_tenant(head, now)):
                return min(wake, retry_at)
        return math.inf

    def _stage_next_tenant(self, head: PendingRequest, now: float) -> bool:
        """An instance that keeps tenants apart knows best who is due, but can choose only among what it has."""
        usable = [target for target in self.targets.shortlist(head) if target.keeps_apart and target.batches]
        if not usable or self._runs_singly or self._policy.streams or head.phase is not Phase.QUEUED:
            return False
        if not (batch := batching.batch_of_next_tenant(self._queue, head)):
            return False
        if takers := [target for target in usable if target.can_stage(batch.entries[0], batch.full)]:
            self._send(SentBatch(batch.entries, batch.rows, head.level), targets.best(takers, now), now)
        return bool(takers)

    def _place(self, head: PendingRequest, now: float) -> float | None:
        """Sends a batch or fails `head`. If it can do neither, it returns the time at which to try again."""
        if not (usable := self.targets.shortlist(head)):
            return self._wait_for_instance(head, now)
        if self._policy.streams:
            usable = [target for target in usable if target.free_rows() >= head.rows]
        if not (usable and self._could_take(usable, head)):
            return math.inf
        if self._runs_singly:
            candidate: Candidate[PendingRequest] | float = Candidate([head], head.rows, full=True)
        else:
            candidate = batching.next_batch(self._queue, head, now)
        if not isinstance(candidate, Candidate):
            return candidate
        first = candidate.entries[0]
        takers = [t for t in usable if t.suits(first) and (t.is_free or t.can_stage(first, candidate.full))]
        if not takers:
            return math.inf
        target = self.targets.with_affinity(first, takers) if first.affinity else targets.best(takers, now)
        if not (batch := self._fit_to(target, candidate, now)):
            return math.inf
        self._send(SentBatch(batch.entries, batch.rows, batch.entries[0].level), target, now)
        return None

    @property
    def _runs_singly(self) -> bool:
        return self._failures.one_by_one or self.calls_sequences

    def _wait_for_instance(self, head: PendingRequest, now: float) -> float | None:
        # A silent instance may only be running a model that holds the GIL, so it is worth waiting for.
        if self.targets.any_staying(head.policies):
            return math.inf
        if now < (limit := max(head.arrived, self._lost_instance_at) + self._instance_wait_s):
            return limit
        self._fail(head, no_instance(self._model), now)
        return None

    def _could_take(self, usable: list[Target], head: PendingRequest) -> bool:
        """It comes before forming a batch, which walks the queue."""
        if head.alone or self.calls_sequences:  # Such a request is never staged.
            return not usable[0].batches
        may_be_full = self._queue.rows >= self._policy.full_rows
        return usable[0].is_free or any(target.can_stage(head, may_be_full) for target in usable)

    def _fit_to(self, target: Target, batch: Candidate[PendingRequest], now: float) -> Candidate[PendingRequest] | None:
        """Returns what to send an instance in place of a batch, if anything."""
        # Under overload the oldest requests are about to time out, and a batch of them would be empty by its turn.
        may_wait, its_turn = (target.batches or target.shared) and not self._runs_singly, now + target.round_trip_s
        if may_wait and batching.any_time_out(self._queue, batch, its_turn):
            if len(target.batches) == 1 and not target.shared:
                return None  # No other router can take the instance's next turn, so waiting here costs nothing.
            batch = batching.without_timeouts(self._queue, batch, its_turn)
        if target.keeps_apart:  # What came along would stay at the instance, beyond the queue's bounds.
            batch = batching.of_one_party(batch)
        return batching.within(batch, lambda level: target.free_rows()) if self._policy.streams else batch

    def _send(self, batch: SentBatch, target: Target, now: float) -> None:
        first = batch.requests[0]
        batch.id, batch.instance, batch.sent = next(self._batch_ids), target.name, now
        batch.started, batch.began = not target.batches, now
        is_own = batch.started or batch.rerun or self.calls_sequences or first.request.doubted_since is not None
        if self.may_call and len(batch.requests) == 1 and is_own:
            if self.makes_calls and not first.reply.is_current(now):  # The instance may trust an earlier `Pong`.
                self.suspects.end_probation(batch)
                self._fail(first, NOT_CURRENT, now)
                return
            batch.may_call = True
            first.request.ensure_key()
        if batch.started:
            target.expect_answer(now)
        phase = Phase.RUNNING if batch.started or (batch.may_call and self.makes_calls) else Phase.HELD
        requests: list[Request | Failure] = []
        for pending in batch.requests:
            request, pending.batch = pending.request, batch
            self._queue.move(pending, phase)
            if pending.deadline != math.inf:
                request.deadline = pending.deadline - now
            if request.trace:
                request.trace.batched = request.trace.queued + now - pending.arrived
            if request.doubted_since is not None:
                request = msgspec.structs.replace(request, doubted_since=request.doubted_since - now)
            requests.append(request.for_policy(target.policy) if request.by_policy else request)
        target.batches[batch.id] = batch
        self.targets.regroup(target)
        self.next_probe = min(self.next_probe, now + PING_AFTER_S)
        singly = first.alone or batch.rerun or self._runs_singly
        joinable = self._policy.max_rows and not (singly or first.policies)
        layout = cast(Layout, first.layout) if joinable else None
        waited_s = now - first.arrived
        run = Run(batch.id, requests, batch.rows, layout, batch.level, waited_s, not batch.started, batch.may_call)
        run.peer_served = target.peer_served
        run.on_probation = batch is self.suspects.on_probation
        self._urgency.note(batch.level, LATELY_S, now)
        if self._urgency.level < batch.level:
            run.urgency = self._urgency.news(now)
        target.send(run)

    def _complete(self, target: Target, batch: SentBatch, done: Done, now: float) -> None:
        self._note_traffic(target, done, now)
        target.record_round_trip(now - batch.sent, now)
        if done.returned:
            self._take_back(batch, now)
            return
        batch.started = True
        if done.results == [None] and batch.live():
            self.suspects.still_running(batch, now)
        else:
            self.suspects.end_probation(batch)
        if self.may_call:
            self._screen_all(batch, done, now)
        if (done.raised or type(done.results[0]) is Failure) and failed_batches.has_failed(done):
            self._run_again(target, batch, done, now)
        elif target.failures or batch.failed_on:
            self._failures.note_success(target, batch, done)
        self._deliver(target, batch, done, now)

    def _take_slice(self, target: Target, batch: SentBatch, done: Done, now: float) -> None:
        """Answers the requests that a slice has finished. The batch stays at its instance."""
        self._note_traffic(target, done, now)
        if self.may_call:
            self._screen_all(batch, done, now)
        left = (pending for pending, result in zip(batch.requests, done.results, strict=True) if not result)
        batch.level = min((pending.level for pending in left if pending.batch is batch), default=batch.level)
        batch.began = now
        self._deliver(target, batch, done, now)

    def _note_traffic(self, target: Target, done: Done, now: float) -> None:
        target.shared, target.keeps_apart = done.shared, done.keeps_apart
        if done.urgency:
            self._urgency.note(*done.urgency, now)

    def _deliver(self, target: Target, batch: SentBatch, done: Done, now: float) -> None:
        answered, latencies_s, rows = [], [], 0
        for pending, result in zip(batch.requests, done.results, strict=True):
            if result is not None and pending.phase is not Phase.DONE:
                if isinstance(result, Failure):
                    result = pending.with_effects(result)
                self._retire(pending)
                answered.append((pending, result))
                if isinstance(result, Response):
                    latencies_s.append(now - pending.arrived)
                    rows += pending.rows
                else:
                    code = result.code if result == TOO_LATE else Code.INTERNAL
                    self._counts.record_failure(code, now - pending.arrived)
        if latencies_s or (done.timing.rows and None in done.results):
            self._counts.record_successes(latencies_s, rows, now - batch.sent, done.timing)
        if len(answered) < len(batch.requests) and not done.more and batch.live():
            target.streams[batch.id] = batch
        self._lone = len(batch.requests) == 1 and not self.unfinished
        if self._queue.rows:
            self._dispatch(now)  # The instance then works on the next batch while these replies are encoded.
        for pending, result in answered:
            self._answer(pending, result)

    def _take_back(self, batch: SentBatch, now: float) -> None:
        """Queues the requests of a batch that found no room. They have not started, so their timeouts still hold."""
        if is_suspect := batch is self.suspects.on_probation:
            self.suspects.put_back(batch, now)
        for pending in reversed(batch.live()):
            pending.batch = None
            self._queue.move(pending, Phase.HELD if is_suspect else Phase.QUEUED, front=True)

    def _relay(self, target: Target, part: Part, now: float) -> None:
        """Passes on one response of a decoupled model."""
        batch, result = target.batches.get(part.batch) or target.streams.get(part.batch), part.result
        if batch is None or (pending := batch.requests[part.index]).batch is not batch:
            target.refuse_part(part)
            return
        if self.may_call and self._screen(pending, batch, result, now) is None:
            self._close_if_ended(batch)
            return
        if not (result.final or pending.streamed):
            pending.streamed = Delivered()
        admitted = target.receive_part(part, pending.streamed) if pending.streamed else result
        if isinstance(admitted, Failure):
            self._drop(pending)
            if admitted is not result or admitted.code is Code.UNAVAILABLE:  # The model is still running.
                self._doubt(pending)
            self._fail(pending, admitted, now)
        elif result.final:
            self._counts.record_successes([now - pending.arrived], pending.rows, now - batch.sent, Timing())
            self._retire(pending)
            self._answer(pending, result)
        elif not admitted:
            self.suspects.still_running(batch, now)
        else:
            pending.acquit()
            self.suspects.end_probation(batch)
            if pending.is_stopping:  # It may be running again, at an instance that has not been told.
                self.ask_to_stop(pending)
            pending.reply.send(result)

    def _screen_all(self, batch: SentBatch, done: Done, now: float) -> None:
        pairs = zip(batch.requests, done.results, strict=True)
        done.results = [result and self._screen(pending, batch, result, now) for pending, result in pairs]

    def _screen(self, pending: PendingRequest, batch: SentBatch, result: Result, now: float) -> Result | None:
        """Learns whether the model calls sequences. Returns None for a result that is void or no longer wanted."""
        has_run_alone = batch.may_call or pending.had_effects or (pending.batch and pending.batch.may_call)
        if has_run_alone and pending.batch is not batch:
            return None  # It says nothing of the other run's calls, and may be an error that follows from a `Drop`.
        if isinstance(result, Response) or not result.voids:
            self.calls_sequences |= result.applied is Applied.YES
            if isinstance(result, Response):
                self.has_answered = True
                is_straying = result.hides_failure and not pending.has_strayed
                if is_straying and (reply := self.on_stray(pending.request, pending.reply)):
                    pending.reply, pending.has_strayed = reply, True
            return result
        self.calls_sequences = True
        if pending.request.barred and batch.may_call and not batch.joined:
            return result  # The shared batch is its caller's.
        if pending.batch is batch:
            if not batch.joined:  # It may have stepped before it made the call that was barred.
                self._doubt(pending)
            self._drop(pending)
            if pending.has_strayed:
                self._fail(pending, _STRAYED, now)
            else:
                self._requeue(pending)
        return None

    def _doubt(self, pending: PendingRequest) -> None:
        """Notes that a request's run ends without its result."""
        if (batch := pending.batch) and batch.may_call and self.makes_calls and not pending.request.barred:
            pending.had_effects = True
            pending.request.doubt(batch.sent)
            pending.isolate()

    def _run_again(self, failed: Target, batch: SentBatch, done: Done, now: float) -> None:
        """Sends on what may be innocent in a failed batch, and takes those requests' results out of `done`."""
        for rerun in self._failures.reruns(failed, batch, done):
            self._send_again(rerun, now)
        for index, pending in enumerate(batch.requests):
            if pending.batch is not batch:
                done.results[index] = None
            elif failed_batches.was_shared(batch, done):
                done.results[index] = failed_batches.failed_with_others(self._model)

    def _send_again(self, rerun: Rerun, now: float) -> None:
        first = rerun.requests[0]
        if rerun.may_have_stepped:
            self._doubt(first)
        for pending in rerun.requests:
            pending.expires = math.inf
        rows = sum(pending.rows for pending in rerun.requests)
        batch = SentBatch(rerun.requests, rows, first.level, rerun=True, failed_on=rerun.failed_on)
        self._send(batch, targets.best(rerun.candidates, now), now)

    def _probe(self, now: float) -> None:
        """Pings busy instances that have gone quiet, and takes the waiting batches from those that do not answer."""
        self.next_probe = math.inf
        for target in list(self.targets.busy):
            if target.probe(now):
                self.targets.regroup(target)
                # A model that hangs with the GIL is silent too, so the running batch stays until the cause is known.
                if self.targets.shortlist(None):
                    self._recall(target, [batch for batch in target.batches.values() if not batch.started])
                self.on_silent(target.name)
            # If the ping is answered, the next one is due sooner than the end of this wait.
            self.next_probe = min(self.next_probe, target.next_probe(now), now + PING_AFTER_S)
        # A probe checks every busy instance, so the more there are, the less often it may run.
        self.next_probe = max(self.next_probe, now + _PROBE_S_PER_INSTANCE * len(self.targets.busy))

    def _recall(self, target: Target, batches: list[SentBatch]) -> None:
        """Queues a silent instance's requests again."""
        for batch in reversed(batches):
            self.suspects.end_probation(batch)
            for pending in reversed(batch.live()):
                if not pending.streamed:
                    if batch.may_call:
                        self._stop(pending)
                    self._requeue(pending, Phase.HELD if pending.crashes else Phase.QUEUED)
                    if pending.crashes:
                        self.suspects.waiting[pending] = None

    def _requeue(self, pending: PendingRequest, phase: Phase = Phase.QUEUED) -> None:
        if pending.phase is Phase.RUNNING:
            pending.expires = math.inf  # It started in time, so the queue timeout no longer applies.
        if pending.streamed:
            pending.request.sent_text = pending.streamed.resume()
            pending.deadline = pending.expires = math.inf
        pending.batch = None
        self._queue.move(pending, phase, front=True)

    def _dispatched(self) -> Iterable[PendingRequest]:
        batches = itertools.chain.from_iterable(target.work() for target in self.targets.values())
        return [*(pending for batch in batches for pending in batch.live()), *self.suspects.waiting]

    def _stop(self, pending: PendingRequest) -> None:
        self._doubt(pending)
        self._drop(pending)

    def _drop(self, pending: PendingRequest) -> None:
        if (batch := pending.batch) is not None and batch.instance:
            self.targets[batch.instance].send(Drop(batch.id, batch.requests.index(pending)))

    def _retire(self, pending: PendingRequest) -> None:
        batch = pending.batch
        Scheduler._retire(self, pending)
        if batch:
            self._close_if_ended(batch)

    def _close_if_ended(self, batch: SentBatch) -> None:
        if (target := self.targets.get(batch.instance)) and target.streams and not batch.live():
            target.streams.pop(batch.id, None)
            self.suspects.end_probation(batch)
