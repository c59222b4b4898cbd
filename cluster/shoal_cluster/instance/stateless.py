"""Serves the batches that routers send to an instance of a stateless model."""

import concurrent.futures
import math
import threading
import time
from collections.abc import Callable
from time import monotonic
from typing import TypeAlias, cast

import msgspec

from shoal_cluster.backends.calls import OutgoingCalls
from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.runner import Outcome, Runner
from shoal_cluster.core.request import Failure, Request, Result
from shoal_cluster.core.settings import Settings
from shoal_cluster.instance.health import HealthCheck
from shoal_cluster.instance.streams import Reader, Streams
from shoal_cluster.instance.thread import ModelThread
from shoal_cluster.runtime.links.channel import Channel, Receiver
from shoal_cluster.scheduling.messages import Credit, Done, Drop, Part, Ping, Pong, Run, Started, Timing, Waiting
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.stage import Stage, Staged

_DECODER = msgspec.msgpack.Decoder(Run | Drop | Credit | Ping | Pong)
_SHARED_FOR_S = 1


Members: TypeAlias = list[tuple[Staged[Channel], int]]


class StatelessService:
    """Stages the batches that arrive, and runs and answers them on the model's thread, most urgent first."""

    def __init__(self, runner: Runner, health: HealthCheck, settings: Settings, thread: ModelThread) -> None:
        self._runner = runner
        self._health = health
        self._thread = thread
        self._lock = threading.Lock()
        self._stage: Stage[Channel] = Stage(BatchPolicy.of(runner.spec))
        self._streams: set[Streams] = set()
        self._confirm_every_s = settings.retry_window_secs / 4
        self._confirmed: dict[Channel, float] = {}
        """When the latest ping was sent that each router has answered."""
        self._pings: dict[Channel, tuple[float, concurrent.futures.Future[None]]] = {}
        self._last_sender: Channel | None = None
        self._shared_until = 0.0
        self.receiver = Receiver(_DECODER, self._receive, self._forget, poller=thread)

    def _receive(self, channel: Channel, message: Run | Drop | Credit | Ping | Pong) -> None:
        if isinstance(message, Run):
            self._accept(channel, message)
            return
        if isinstance(message, Ping):
            channel.send(Pong())
            return
        with self._lock:
            if isinstance(message, Pong):
                self._confirmed[channel], answer = self._pings.pop(channel)
                answer.set_result(None)
                return
            is_dropped = isinstance(message, Drop) and not message.reads_on
            if is_dropped and (emptied := self._stage.drop(channel, message.batch, message.index)):
                channel.send(Done(message.batch, [None] * len(emptied.run.requests), Timing()))
            for stream in list(self._streams):
                stream.receive(channel, message)

    def _accept(self, channel: Channel, run: Run) -> None:
        now, epoch_s = monotonic(), time.time()
        for request in run.requests:
            if isinstance(request, Request):
                request.arrive(now, epoch_s)
        if self._last_sender not in (channel, None):
            self._shared_until = now + _SHARED_FOR_S
        self._last_sender = channel
        with self._lock:
            self._stage.add(channel, run, now)
            if self._stage.running:
                self._attend_to_waiting()
        self._thread.submit(self._run_next)

    def _attend_to_waiting(self) -> None:
        """Tells routers which of their batches have to wait, and starts to copy the next one to the GPU."""
        for staged in self._stage.unannounced():
            staged.run.staged = True
            staged.sender.send(Waiting(staged.run.batch))
        if self._runner.prefetcher:
            requests = self._stage.most_urgent().run.requests
            self._runner.prefetcher.expect([request for request in requests if isinstance(request, Request)])

    def _forget(self, channel: Channel) -> None:
        with self._lock:
            self._stage.forget(channel)
            for stream in list(self._streams):
                stream.receive(channel, None)
            self._confirmed.pop(channel, None)
            if ping := self._pings.pop(channel, None):
                ping[1].set_result(None)

    def _confirm(self, channel: Channel, is_cancelled: Callable[[], bool], valid_until: float) -> float:
        """Returns until when a request may reach sequences, which is longer only if its router still wants it.

        Otherwise it may have run elsewhere, and the keys of those calls last only for the retry window. A router sends
        its `Drop` before any later `Pong`, and learns from the first ping that the model can have effects.
        """
        while monotonic() >= valid_until and not is_cancelled():
            with self._lock:
                if not channel.is_open:
                    break
                valid_until = self._confirmed.get(channel, -math.inf) + self._confirm_every_s
                if monotonic() < valid_until:
                    return -math.inf if is_cancelled() else valid_until
                if channel not in self._pings:
                    self._pings[channel] = monotonic(), concurrent.futures.Future()
                    channel.send(Ping())
                answer = self._pings[channel][1]
            self._thread.read_meanwhile()
            answer.result()
        return valid_until

    def _run_next(self) -> None:
        with self._lock:
            if not self._stage:
                return
            batches = self._stage.take()
            if self._stage:
                self._attend_to_waiting()
        began, members, requests = monotonic(), [], []
        results: dict[Staged[Channel], list[Result | None]] = {}
        for staged in batches:
            self._health.peer_served = staged.run.peer_served
            if staged.run.staged or len(batches) > 1:
                staged.sender.send(Started(staged.run.batch, len(batches) > 1))
            own = results[staged] = [None] * len(staged.run.requests)
            for index in staged.wanted():
                if isinstance(request := staged.run.requests[index], Failure):
                    own[index] = request
                elif failure := self._runner.fetch_inputs(request):
                    own[index] = failure
                else:
                    members.append((staged, index))
                    requests.append(request)
        execution = _StagedExecution(members, self._confirm)
        if self._runner.spec.decoupled and members:
            execution.streams = Streams([Reader(s.sender, s.run.batch, index) for s, index in members], self._streams)
        outcome = self._health.run(requests, execution) if members else Outcome([], False, 0, 0, 0)
        self._stage.running = []
        if outcome.raised and execution.streams:
            self._streams.discard(execution.streams)
        calls = execution.calls
        for (staged, index), result in zip(members, outcome.results, strict=True):
            results[staged][index] = calls.judge(result) if calls and result else result
        raised = outcome.raised and not (calls and calls.is_void)
        is_whole = len(batches) == 1 and len(requests) == len(batches[0].run.requests)
        rows = batches[0].run.rows if is_whole else sum(map(self._runner.spec.rows_in, requests))
        for staged, own in results.items():
            timing = Timing(
                rows, int((began - staged.received) * 1e9), outcome.input_ns, outcome.infer_ns, outcome.output_ns
            )
            staged.sender.send(Done(staged.run.batch, own, timing, raised, began < self._shared_until))
            rows = 0


class _StagedExecution(Execution):
    """A running batch of stateless requests."""

    takes_late_results = True
    streams: Streams | None = None
    _valid_until = -math.inf

    def __init__(self, members: Members, confirm: Callable[[Channel, Callable[[], bool], float], float]) -> None:
        self._members = members
        self._confirm = confirm

    def is_cancelled(self, index: int) -> bool:
        return self._is_unread(index) or bool(self.streams and index in self.streams.asked_to_stop)

    def _is_unread(self, index: int) -> bool:
        staged, position = self._members[index]
        return position in staged.dropped or bool(self.streams and index in self.streams.unread)

    def has_room(self, index: int) -> bool:
        return not self.streams or self.streams.has_room(index)

    def emit(self, index: int, result: Result) -> None:
        if self.calls:
            result = self.calls.judge(result)
        if not self.streams:
            staged, position = self._members[index]
            staged.sender.send(Part(staged.run.batch, result, position, False))
            return
        if self._is_unread(index):
            self.streams.unread.add(index)
        self.streams.send(index, result)

    def _new_calls(self) -> OutgoingCalls:
        staged, position = self._members[0]
        request = staged.run.requests[position]
        is_own = len(self._members) == 1 and staged.run.may_call and isinstance(request, Request)
        return OutgoingCalls(cast(Request, request) if is_own else None, self._is_wanted)

    def _is_wanted(self) -> bool:
        self._valid_until = self._confirm(self._members[0][0].sender, lambda: self.is_cancelled(0), self._valid_until)
        return monotonic() < self._valid_until and not self.is_cancelled(0)
