"""Serves the batches that routers send to an instance of a stateless model."""

import concurrent.futures
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import TypeAlias, cast

import msgspec

from shoal_cluster.backends.calls import OutgoingCalls
from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.runner import BatchResults
from shoal_cluster.core.request import Failure, Request, Result
from shoal_cluster.core.settings import Settings
from shoal_cluster.instance.engine import Engine
from shoal_cluster.instance.health import HealthCheck
from shoal_cluster.instance.outlets import Outlet, Outlets, Reader
from shoal_cluster.instance.thread import ModelThread
from shoal_cluster.runtime.links.channel import Channel, Receiver
from shoal_cluster.scheduling import offers
from shoal_cluster.scheduling.messages import (
    Backlog,
    Cleared,
    Credit,
    Done,
    Drop,
    Part,
    Ping,
    Pong,
    Room,
    Run,
    Started,
    Timing,
    Waiting,
)
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.stage import Stage, Staged

_DECODER = msgspec.msgpack.Decoder(Run | Drop | Credit | Backlog | Cleared | Ping | Pong)
_SHARED_FOR_S = 1


Members: TypeAlias = list[tuple[Staged[Channel], int]]
_LEAST_URGENT = 2**64
_PROBATION_S = 60


@dataclass(slots=True, eq=False)
class _Offeree(offers.Bidder):
    """One connection from a router."""

    told: Room | None = None


class _RoomOffers:
    """Tells routers how many streams they may send, and returns any beyond that. Any thread may call it."""

    def __init__(self, engine: Engine, thread: ModelThread) -> None:
        self._engine = engine
        self._thread = thread
        self._policy = BatchPolicy.of(engine.spec)
        self._plenty = offers.plenty(self._policy)
        self._lock = threading.Lock()
        self._routers: dict[Channel, _Offeree] = {}
        self._probation: tuple[Channel | None, float] = None, 0
        """Whose suspect is running, and until when that is believed."""
        self._is_timing = False
        engine.on_room = self.update

    def note(self, channel: Channel, backlog: Backlog) -> None:
        with self._lock:
            self._routers.setdefault(channel, _Offeree()).note(backlog, self._policy, monotonic())
        self.update()

    def forget(self, channel: Channel) -> None:
        with self._lock:
            self._routers.pop(channel, None)
        self.end_probation(channel)
        self.update()

    def end_probation(self, channel: Channel) -> None:
        with self._lock:
            if self._probation[0] is channel:
                self._probation = None, 0

    def _begin_probation(self, channel: Channel) -> bool:
        """Two routers' suspects would each be blamed for the other's crash."""
        with self._lock:
            holder, until = self._probation
            if holder is not channel and monotonic() < until:
                return False
            self._probation = channel, monotonic() + _PROBATION_S
            return True

    def admit(self, batches: list[Staged[Channel]]) -> list[Staged[Channel]]:
        """Returns the batches that fit, and gives the rest back, as when two routers have taken the same room."""
        admitted, rows = [], 0
        for staged in batches:
            run = staged.run
            with self._lock:
                if staged.sender.is_open:
                    self._routers.setdefault(staged.sender, _Offeree())
            fits = rows + run.rows <= self._engine.room(run.level, run.rows if len(run.requests) == 1 else 0)
            if fits and (not run.on_probation or self._begin_probation(staged.sender)):
                admitted.append(staged)
                rows += run.rows
            else:
                self.update()
                staged.sender.send(Done(run.batch, [None] * len(run.requests), Timing(), returned=True))
        return admitted

    def update(self) -> None:
        with self._lock:
            line = offers.in_line(self._routers.values(), now := monotonic())
            for channel, router in self._routers.items():
                waits = router in line
                free = self._engine.room(router.backlog.level if waits else _LEAST_URGENT, router.backlog.rows)
                # The first in line takes its part at once, because streams join only between steps.
                rows = offers.offer(router, line, free, math.ceil(free / max(len(line), 1)))
                rows = min(rows, max(self._plenty, router.backlog.rows))
                is_shared = bool(self._engine.outlets.rows_of_others_than(channel))
                if (room := Room(rows, self._engine.backend.opens_streams_at_once, is_shared)) != router.told:
                    router.told = room
                    channel.send(room)
            if line and len(self._routers) > 1 and not self._is_timing:
                self._is_timing = True
                self._thread.submit_later(min(router.backlog_ends for router in line) - now, self._backlog_may_end)

    def _backlog_may_end(self) -> None:
        self._is_timing = False
        self.update()


class StatelessService:
    """Stages the batches that arrive, and runs and answers them on the model's thread, most urgent first."""

    def __init__(self, engine: Engine, health: HealthCheck, settings: Settings, thread: ModelThread) -> None:
        self._engine = engine
        self._health = health
        self._thread = thread
        self._lock = threading.Lock()
        self._policy = BatchPolicy.of(engine.spec)
        self._stage: Stage[Channel] = Stage(self._policy)
        self._offers = _RoomOffers(engine, thread) if engine.spec.decoupled else None
        engine.holds_up_others = lambda: bool(self._stage)
        self._confirm_every_s = settings.retry_window_secs / 4
        self._confirmed: dict[Channel, float] = {}
        """When the latest ping was sent that each router has answered."""
        self._pings: dict[Channel, tuple[float, concurrent.futures.Future[None]]] = {}
        self._last_sender: Channel | None = None
        self._shared_until = 0.0
        self.receiver = Receiver(_DECODER, self._receive, self._forget, poller=thread)

    def _receive(self, channel: Channel, message: Run | Drop | Credit | Backlog | Cleared | Ping | Pong) -> None:
        if isinstance(message, Run):
            self._accept(channel, message)
        elif isinstance(message, Ping):
            channel.send(Pong())
        elif isinstance(message, Pong):
            with self._lock:
                self._confirmed[channel], answer = self._pings.pop(channel)
                answer.set_result(None)
        elif isinstance(message, Backlog):
            assert self._offers
            self._offers.note(channel, message)
        elif isinstance(message, Cleared):
            if self._offers:
                self._offers.end_probation(channel)
        else:
            if isinstance(message, Drop) and not message.reads_on:
                self._drop(channel, message)
            self._engine.outlets.receive(channel, message)

    def _drop(self, channel: Channel, drop: Drop) -> None:
        with self._lock:
            if emptied := self._stage.drop(channel, drop.batch, drop.index):
                channel.send(Done(drop.batch, [None] * len(emptied.run.requests), Timing()))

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
        if self._engine.prefetcher:
            requests = self._stage.most_urgent().run.requests
            self._engine.prefetcher.expect([request for request in requests if isinstance(request, Request)])

    def _forget(self, channel: Channel) -> None:
        with self._lock:
            self._stage.forget(channel)
            self._confirmed.pop(channel, None)
            if ping := self._pings.pop(channel, None):
                ping[1].set_result(None)
        if self._offers:
            self._offers.forget(channel)
            self._engine.outlets.forget(channel)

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
                answer = self._ping(channel)
            self._thread.read_meanwhile()
            try:
                answer.result(self._confirm_every_s)
            except TimeoutError:  # A router that is paused must not keep the instance from the others.
                break
        return valid_until

    def _renew(self, channel: Channel) -> float:
        """Returns until when the open calls of a request that its router has not dropped may reach sequences."""
        with self._lock:
            confirmed = self._confirmed.get(channel, -math.inf)
            if channel.is_open and monotonic() > confirmed + self._confirm_every_s / 4:
                self._ping(channel)
        return confirmed + 2 * self._confirm_every_s

    def _ping(self, channel: Channel) -> concurrent.futures.Future[None]:
        if channel not in self._pings:
            self._pings[channel] = monotonic(), concurrent.futures.Future()
            channel.send(Ping())
        return self._pings[channel][1]

    def _run_next(self) -> None:
        with self._lock:
            if not self._stage:
                return
            batches = self._stage.take()
            if self._stage:
                self._attend_to_waiting()
        if self._offers and not (batches := self._offers.admit(batches)):
            self._stage.running = []
            return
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
                elif failure := self._engine.fetch_inputs(request):
                    own[index] = failure
                else:
                    members.append((staged, index))
                    requests.append(request)
        execution = _StagedExecution(members, self._confirm, self._renew)
        if self._offers:
            execution.stream_through(self._engine.outlets, self._open_outlets(members, requests))
            self._offers.update()
        outcome = self._health.run(requests, execution) if members else BatchResults([], False, 0, 0, 0)
        self._stage.running = []
        if outcome.raised:
            for outlet in execution.outlets:
                self._engine.outlets.end(outlet)
        calls = execution.calls
        for (staged, index), result in zip(members, outcome.results, strict=True):
            results[staged][index] = calls.judge(result) if calls and result else result
        raised = outcome.raised and not (calls and calls.is_void)
        is_whole = len(batches) == 1 and len(requests) == len(batches[0].run.requests)
        rows = batches[0].run.rows if is_whole else sum(map(self._engine.spec.rows_in, requests))
        for staged, own in results.items():
            timing = Timing(
                rows, int((began - staged.received) * 1e9), outcome.input_ns, outcome.infer_ns, outcome.output_ns
            )
            staged.sender.send(Done(staged.run.batch, own, timing, raised, began < self._shared_until))
            rows = 0

    def _open_outlets(self, members: Members, requests: list[Request]) -> list[Outlet]:
        outlets, spec = [], self._engine.spec
        with self._lock:  # A `Drop` is either in the stage by now, or finds its outlet.
            for (staged, index), request in zip(members, requests, strict=True):
                reader, level = Reader(staged.sender, staged.run.batch, index), self._policy.level_of(request.priority)
                is_dropped = index in staged.dropped
                outlets.append(
                    self._engine.outlets.open(reader, request, level, spec.rows_in(request), is_dropped=is_dropped)
                )
        return outlets


class _StagedExecution(Execution):
    """A running batch of stateless requests."""

    takes_late_results = True
    outlets: Sequence[Outlet] = ()
    """One for each request, if the model is decoupled."""
    _valid_until = -math.inf

    def __init__(
        self,
        members: Members,
        confirm: Callable[[Channel, Callable[[], bool], float], float],
        renew: Callable[[Channel], float],
    ) -> None:
        self._members = members
        self._renew = renew
        self._confirm = confirm

    def stream_through(self, sender: Outlets, outlets: list[Outlet]) -> None:
        self._sender = sender
        self.outlets = outlets

    def is_cancelled(self, index: int) -> bool:
        if self.outlets:
            return self.outlets[index].unread or self.outlets[index].asked_to_stop
        staged, position = self._members[index]
        return position in staged.dropped

    def has_room(self, index: int) -> bool:
        return not self.outlets or self.outlets[index].has_room

    def emit(self, index: int, result: Result) -> None:
        if self.calls:
            result = self.calls.judge(result)
        if self.outlets:
            self._sender.send(self.outlets[index], result)
        else:
            staged, position = self._members[index]
            staged.sender.send(Part(staged.run.batch, result, position, False))

    def _new_calls(self) -> OutgoingCalls:
        staged, position = self._members[0]
        request = staged.run.requests[position]
        is_own = len(self._members) == 1 and staged.run.may_call and isinstance(request, Request)
        return OutgoingCalls(cast(Request, request) if is_own else None, self._is_wanted, self._wanted_until)

    def _wanted_until(self) -> float:
        until = self._renew(self._members[0][0].sender)  # A `Drop` comes before any later `Pong`, so this is first.
        return -math.inf if self.is_cancelled(0) else until

    def _is_wanted(self) -> bool:
        self._valid_until = self._confirm(self._members[0][0].sender, lambda: self.is_cancelled(0), self._valid_until)
        return monotonic() < self._valid_until and not self.is_cancelled(0)
