"""Serves the batches that routers send to an instance of a stateless model."""

import threading
from time import monotonic

import msgspec

from shoal_cluster.backends.runner import Outcome, Runner
from shoal_cluster.instance.thread import ModelThread
from shoal_cluster.links.channel import Channel, Receiver
from shoal_cluster.request import Result
from shoal_cluster.scheduling.messages import Done, Drop, Ping, Pong, Run, Started, Timing, Waiting
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.stage import Stage, Staged

_SHARED_FOR_S = 1


class StatelessService:
    """The loop stages what arrives. The model's thread takes a batch, runs it and replies."""

    def __init__(self, runner: Runner, thread: ModelThread) -> None:
        self._runner = runner
        self._thread = thread
        self._lock = threading.Lock()
        self._stage: Stage[Channel] = Stage(BatchPolicy.of(runner.spec))
        self._last_sender: Channel | None = None
        self._shared_until = 0.0
        self.receiver = Receiver(msgspec.msgpack.Decoder(Run | Drop | Ping), self._receive, self._forget)

    def _receive(self, channel: Channel, message: Run | Drop | Ping) -> None:
        if isinstance(message, Run):
            self._accept(channel, message)
        elif isinstance(message, Ping):
            channel.send(Pong())
        else:
            with self._lock:
                emptied = self._stage.drop(channel, message.batch, message.index)
            if emptied:
                channel.send(Done(message.batch, [None] * len(emptied.run.requests), Timing()))

    def _accept(self, channel: Channel, run: Run) -> None:
        now = monotonic()
        if self._last_sender not in (channel, None):
            self._shared_until = now + _SHARED_FOR_S
        self._last_sender = channel
        with self._lock:
            if not run.staged and (self._stage or self._stage.running):
                run.staged = True
                channel.send(Waiting(run.batch))
            self._stage.add(channel, run, now)
        self._thread.submit(self._run_next)

    def _forget(self, channel: Channel) -> None:
        with self._lock:
            self._stage.forget(channel)

    def _run_next(self) -> None:
        with self._lock:
            if not self._stage:
                return
            parts = [(staged, staged.wanted()) for staged in self._stage.take()]
        began = monotonic()
        for staged, _ in parts:
            if staged.run.staged:
                staged.sender.send(Started(staged.run.batch))
        requests = [staged.run.requests[index] for staged, wanted in parts for index in wanted]
        outcome = self._runner.run(requests)
        self._stage.running = []
        self._reply(parts, outcome, sum(map(self._runner.spec.rows_in, requests)), began)

    def _reply(self, parts: list[tuple[Staged[Channel], list[int]]], outcome: Outcome, rows: int, began: float) -> None:
        produced = iter(outcome.results)
        for staged, wanted in parts:
            results: list[Result | None] = [None] * len(staged.run.requests)
            for index in wanted:
                results[index] = next(produced)
            waited_ns = int((began - staged.received) * 1e9)
            timing = Timing(rows, waited_ns, outcome.input_ns, outcome.infer_ns, outcome.output_ns)
            staged.sender.send(Done(staged.run.batch, results, timing, outcome.raised, began < self._shared_until))
            rows = 0
