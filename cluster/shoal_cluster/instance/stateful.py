"""Serves an instance's sequences: it connects their owner to the routers, the journal, the clock and the model."""

import asyncio
import concurrent.futures
import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from time import monotonic

import msgspec

from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.runner import BatchResults
from shoal_cluster.backends.stepping import BatchRow, ModelStepper
from shoal_cluster.core.request import Failure, Response
from shoal_cluster.core.settings import Settings
from shoal_cluster.instance.engine import Engine
from shoal_cluster.instance.health import HealthCheck
from shoal_cluster.instance.outlets import Reader
from shoal_cluster.instance.step_execution import StepExecution, StreamingSteps
from shoal_cluster.instance.thread import ModelThread
from shoal_cluster.runtime.journal.connection import JournalConnection
from shoal_cluster.runtime.links.channel import Channel, Receiver
from shoal_cluster.runtime.ticker import Ticker
from shoal_cluster.scheduling.messages import Credit, Drop, Ping, Pong, Timing, Usage
from shoal_cluster.sequences.executor import Executor, Job
from shoal_cluster.sequences.held import Pending
from shoal_cluster.sequences.messages import Calls, Hello
from shoal_cluster.sequences.owner import SequenceOwner
from shoal_cluster.sequences.recovery import RecoveryPolicy
from shoal_cluster.sequences.routers import RouterLink

_DECODER = msgspec.msgpack.Decoder(Hello | Calls | Ping | Pong | Credit | Drop)


class StatefulService:
    """Events come on the model's thread, the event loop and a decoupled model's own threads, so each takes a lock."""

    def __init__(
        self,
        engine: Engine,
        health: HealthCheck,
        stepper: ModelStepper,
        recovery: RecoveryPolicy,
        settings: Settings,
        thread: ModelThread,
    ) -> None:
        """Call it on the event loop."""
        self.settings = settings
        self._engine = engine
        self._health = health
        self._stepper = stepper
        self._thread = thread
        self._loop = asyncio.get_running_loop()
        self._lock = threading.RLock()
        self._journal = JournalConnection(settings, lambda model: self._event(), thread, is_owners=True)
        room = engine.room if engine.spec.decoupled else None
        self._owner = SequenceOwner(engine.spec, recovery, settings, self._journal.client(engine.spec.name), room)
        health.is_needed = self._has_much_to_lose
        self.executor = Executor(stepper, recovery)
        self.has_hidden_state = engine.backend.can_snapshot or not recovery.visible
        self._routers: dict[Channel, RouterLink] = {}
        engine.on_room = self._room_changed
        engine.holds_up_others = lambda: self._owner.has_work
        self._serial = 0
        self._ticker = Ticker(self._tick)
        self._tick_due = math.inf
        self._has_turn = False
        """Whether a turn of the model is queued or running."""
        self.receiver = Receiver(_DECODER, self._receive, self._closed, poller=thread)

    async def close(self) -> None:
        with self._lock:
            job = self._owner.close("unloaded", monotonic())
        await self._thread.call(lambda: self.executor.prepare(job))
        self._journal.update(None)
        self._ticker.stop()

    def take_state(self, row: BatchRow, response: Response) -> None:
        self._stepper.take_state(row, response)

    def stream_ended(self, pending: Pending, conclude: Callable[[], None]) -> None:
        with self._event() as now:
            conclude()
            self._owner.finished(pending, now)

    def run_singly(self) -> None:
        self._owner.calls_sequences = True

    def confirm(self, pending: Pending) -> bool:
        answer: concurrent.futures.Future[bool] = concurrent.futures.Future()
        self.ask_to_confirm(pending, answer.set_result)
        self._thread.read_meanwhile()
        return answer.result()

    def ask_to_confirm(self, pending: Pending, done: Callable[[bool], None]) -> None:
        with self._event() as now:
            self._owner.before_calling(pending, done, now)

    def _room_changed(self) -> None:
        with self._lock:
            self._take_turn_soon()
            if self._owner.routers.waiting:
                self._wake_by(monotonic())

    def _take_turn_soon(self) -> None:
        if not self._has_turn and self._owner.has_work:
            self._has_turn = True
            self._thread.submit(self._take_turn)

    def _has_much_to_lose(self) -> bool:
        with self._lock:
            return self._owner.has_much_to_lose

    def _run_model(self, rows: list[BatchRow], execution: Execution) -> BatchResults:
        """A step that fails again in a replay says nothing of the instance's health."""
        is_replay = any(row.pending and row.pending.logged for row in rows)
        return (self._engine if is_replay else self._health).run([row.request for row in rows], execution)

    @contextlib.contextmanager
    def _event(self) -> Iterator[float]:
        with self._lock:
            yield (now := monotonic())
            self._wake_by(self._owner.advance(now))
            self._take_turn_soon()

    def _wake_by(self, due: float) -> None:
        if due < self._tick_due:
            self._tick_due = due
            self._loop.call_soon_threadsafe(self._ticker.wake_by, due)

    def _tick(self, now: float) -> float:
        with self._event():
            self._tick_due = math.inf
        return math.inf

    def _receive(self, channel: Channel, message: Hello | Calls | Ping | Pong | Credit | Drop) -> None:
        with self._event() as now:
            if isinstance(message, Calls):
                self._owner.receive(self._routers[channel], message, now)
            elif isinstance(message, Hello):
                self._greeted(channel, message)
            elif isinstance(message, Ping):
                self._owner.ping(self._routers[channel])
            elif isinstance(message, Pong):
                self._owner.expiry.pong(self._routers[channel], now)
            else:
                if isinstance(message, Drop):
                    self._owner.abandon(self._routers[channel], message.batch, now)
                self._engine.outlets.receive(channel, message)

    def _greeted(self, channel: Channel, hello: Hello) -> None:
        if channel not in self._routers:
            self._routers[channel] = self._owner.routers.connect(hello, channel.send)
        if hello.journal and hello.serial > self._serial:
            self._serial = hello.serial
            self._loop.call_soon_threadsafe(self._journal.update, hello.journal)

    def _closed(self, channel: Channel) -> None:
        with self._event() as now:
            if router := self._routers.pop(channel, None):
                self._owner.abandon(router, None, now)
                self._owner.routers.disconnect(router)
            self._engine.outlets.forget(channel)

    def _take_turn(self) -> None:
        with self._lock:
            job = self._owner.take(began := monotonic())
            if not isinstance(job, Job):
                self._has_turn = False
                self._wake_by(job)
                return
        if job.endings:
            self._engine.wake()
        streaming = self._run(job, began)
        with self._event() as now:
            for pending in job.steps:
                if pending not in streaming:
                    self._owner.finished(pending, now)
            self._owner.job_done(now)
            self._has_turn = False
            if self._routers and (costs := self._owner.pace.take_costs()):
                next(reversed(self._routers)).send(Usage(costs=costs))

    def _run(self, job: Job, began: float) -> set[Pending]:
        """Returns the steps that finish with their last response, rather than with the job."""
        streaming: set[Pending] = set()
        for rows in self._stepper.batches(self.executor.prepare(job), self.executor.refuse):
            steps = [row.pending for row in rows if row.pending]
            waits_s = [began - pending.arrived for pending in steps if not pending.logged]
            timing = Timing(len(steps), int(sum(waits_s) / max(len(waits_s), 1) * 1e9))
            for pending in steps:
                pending.timing = timing
            if self._engine.spec.decoupled:
                streaming.update(steps)
                self._start_streams(rows)
            else:
                self._run_to_the_end(rows, timing)
        return streaming

    def _run_to_the_end(self, rows: list[BatchRow], timing: Timing) -> None:
        execution = StepExecution(self, rows)
        outcome = self._run_model(rows, execution)
        timing.input_ns, timing.infer_ns, timing.output_ns = outcome.input_ns, outcome.infer_ns, outcome.output_ns
        compute_s = outcome.infer_ns / 1e9 / timing.rows
        for row, result in zip(rows, outcome.results, strict=True):
            if result:
                execution.conclude(row, result, compute_s, spoiled=outcome.raised and timing.rows > 1)

    def _start_streams(self, rows: list[BatchRow]) -> None:
        with self._lock:
            channels = {router: channel for channel, router in self._routers.items()}
            outlets = []
            for request, step, _ in rows:
                reader = Reader(channels.get(step.router), step.step.ticket) if step and step.router else Reader(None)
                outlets.append(
                    self._engine.outlets.open(reader, request, step.level if step else 0, 1, is_step=bool(step))
                )
            execution = StreamingSteps(self, rows, self._engine.outlets, outlets)
        outcome = self._run_model(rows, execution)
        is_shared = sum(row.pending is not None for row in rows) > 1
        if outcome.raised:
            for index, failure in enumerate(outcome.results):
                assert isinstance(failure, Failure)
                (execution.spoil if is_shared else execution.emit)(index, failure)
