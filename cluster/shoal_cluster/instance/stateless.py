"""Serves the batches that routers send to an instance of a stateless model."""

import concurrent.futures
import threading
import time
from collections.abc import Callable, Sequence
from time import monotonic
from typing import TypeAlias

import msgspec

from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.runner import Outcome, Runner
from shoal_cluster.core.errors import Unavailable
from shoal_cluster.core.request import Failure, KeyOrigin, Request, Result
from shoal_cluster.instance.health import HealthCheck
from shoal_cluster.instance.streams import Reader, Streams
from shoal_cluster.instance.thread import ModelThread
from shoal_cluster.runtime.links.channel import Channel, Receiver
from shoal_cluster.scheduling.messages import (
    Calling,
    Credit,
    Done,
    Drop,
    Part,
    Ping,
    Pong,
    Proceed,
    Run,
    Started,
    Timing,
    Waiting,
)
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.stage import Stage, Staged

_DECODER = msgspec.msgpack.Decoder(Run | Drop | Credit | Ping | Proceed)
_SHARED_FOR_S = 1


Members: TypeAlias = list[tuple[Staged[Channel], int]]


class StatelessService:
    """Stages the batches that arrive, and runs and answers them on the model's thread, most urgent first."""

    def __init__(self, runner: Runner, health: HealthCheck, thread: ModelThread) -> None:
        self._runner = runner
        self._health = health
        self._thread = thread
        self._lock = threading.Lock()
        self._stage: Stage[Channel] = Stage(BatchPolicy.of(runner.spec))
        self._streams: set[Streams] = set()
        self._asked: dict[tuple[Channel, int], concurrent.futures.Future[int]] = {}
        self._last_sender: Channel | None = None
        self._shared_until = 0.0
        self.receiver = Receiver(_DECODER, self._receive, self._forget, poller=thread)

    def _receive(self, channel: Channel, message: Run | Drop | Credit | Ping | Proceed) -> None:
        if isinstance(message, Run):
            self._accept(channel, message)
            return
        if isinstance(message, Ping):
            channel.send(Pong())
            return
        with self._lock:
            if isinstance(message, Proceed):
                self._asked.pop((channel, message.batch)).set_result(message.key)
                return
            if isinstance(message, Drop) and (emptied := self._stage.drop(channel, message.batch, message.index)):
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
            for asked in [asked for asked in self._asked if asked[0] is channel]:
                self._asked.pop(asked).set_result(0)

    def _ask_to_call(self, members: Members) -> int:
        """Returns the key of a batch that is about to call a sequence, or 0 if one of its routers refuses."""
        batches, answers = dict.fromkeys(staged for staged, _ in members), []
        with self._lock:
            self._stage.joins = False  # No router could retry a joined batch whole.
            for staged in batches:
                if not staged.sender.is_open:
                    return 0
                answers.append(self._asked.setdefault((staged.sender, staged.run.batch), concurrent.futures.Future()))
                staged.sender.send(Calling(staged.run.batch, [index for _, index in members if len(batches) == 1]))
        self._thread.read_meanwhile()
        return min(answer.result() for answer in answers)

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
        execution = _StagedExecution(members, self._ask_to_call)
        if self._runner.spec.decoupled and members:
            execution.streams = Streams([Reader(s.sender, s.run.batch, index) for s, index in members], self._streams)
        outcome = self._health.run(requests, execution) if members else Outcome([], False, 0, 0, 0)
        self._stage.running = []
        if outcome.raised and execution.streams:
            self._streams.discard(execution.streams)
        for (staged, index), result in zip(members, outcome.results, strict=True):
            results[staged][index] = result
        is_whole = len(batches) == 1 and len(requests) == len(batches[0].run.requests)
        rows = batches[0].run.rows if is_whole else sum(map(self._runner.spec.rows_in, requests))
        for staged, own in results.items():
            timing = Timing(
                rows, int((began - staged.received) * 1e9), outcome.input_ns, outcome.infer_ns, outcome.output_ns
            )
            staged.sender.send(Done(staged.run.batch, own, timing, outcome.raised, began < self._shared_until))
            rows = 0


class _StagedExecution(Execution):
    """A running batch of stateless requests."""

    takes_late_results = True
    streams: Streams | None = None
    _as_parent: Request | None = None

    def __init__(self, members: Members, ask_to_call: Callable[[Members], int]) -> None:
        self._members = members
        self._ask_to_call = ask_to_call
        self._asking = threading.Lock()

    def is_cancelled(self, index: int) -> bool:
        staged, position = self._members[index]
        return position in staged.dropped or bool(self.streams and index in self.streams.unread)

    def has_room(self, index: int) -> bool:
        return not self.streams or self.streams.has_room(index)

    def emit(self, index: int, result: Result) -> None:
        if not self.streams:
            staged, position = self._members[index]
            staged.sender.send(Part(staged.run.batch, result, position, False))
            return
        if self.is_cancelled(index):
            self.streams.unread.add(index)
        self.streams.send(index, result)

    def parent_of(self, call: Request, requests: Sequence[Request]) -> Request | None:
        only = super().parent_of(call, requests)
        if not call.sequence_id:
            return only
        self.calls_sequences = True
        with self._asking:
            if self._as_parent is None:
                self._as_parent = Request({}, request_id=self._ask_to_call(self._members), key_origin=KeyOrigin.MINTED)
        if not self._as_parent.request_id:
            raise Unavailable("the batch that makes this call has been given to another instance, or has no router")
        return only if only and only.request_id else self._as_parent
