"""Serves the batches that routers send to an instance of a stateless model."""

import concurrent.futures
import math
import threading
import time
from collections.abc import Callable, Sequence
from time import monotonic
from typing import TypeAlias

import msgspec

from shoal_cluster.backends.calls import OutgoingCalls
from shoal_cluster.backends.execution import Execution
from shoal_cluster.backends.runner import BatchResults
from shoal_cluster.core.request import Failure, Request, Result
from shoal_cluster.core.settings import Settings
from shoal_cluster.instance.engine import Engine
from shoal_cluster.instance.health import HealthCheck
from shoal_cluster.instance.outlets import Outlet, Outlets, Reader
from shoal_cluster.instance.room_offers import RoomOffers
from shoal_cluster.instance.slicing import Member, Slicer
from shoal_cluster.instance.thread import ModelThread
from shoal_cluster.runtime.links.channel import Channel, Receiver
from shoal_cluster.scheduling.messages import (
    Backlog,
    Cleared,
    Credit,
    Done,
    Drop,
    Part,
    Ping,
    Pong,
    Run,
    Started,
    Timing,
    Usage,
    Waiting,
)
from shoal_cluster.scheduling.pace import NEGLIGIBLE_S, Pace
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import TOO_LATE
from shoal_cluster.scheduling.stage import Stage, Staged

_DECODER = msgspec.msgpack.Decoder(Run | Drop | Credit | Backlog | Cleared | Ping | Pong)
_SHARED_FOR_S = 1
_Results: TypeAlias = dict[Staged[Channel], list[Result | None]]


class StatelessService:
    """Stages the batches that arrive, and runs and answers them on the model's thread, most urgent first."""

    def __init__(self, engine: Engine, health: HealthCheck, settings: Settings, thread: ModelThread) -> None:
        self._engine = engine
        self._health = health
        self._thread = thread
        self._lock = threading.Lock()
        self._policy = BatchPolicy.of(engine.spec)
        self._pace = Pace(self._policy)
        self._slicer = Slicer(engine, self._pace)
        self._stage: Stage[Channel] = Stage(self._policy, self._pace.shares)
        self._offers = RoomOffers(engine, thread) if engine.spec.decoupled else None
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
        parties = set()
        for request in run.requests:
            if isinstance(request, Request):
                request.arrive(now, epoch_s)
                parties.add((request.priority, request.tenant))
        if self._last_sender not in (channel, None):
            self._shared_until = now + _SHARED_FOR_S
        self._last_sender = channel
        with self._lock:
            for priority, tenant in parties:
                self._pace.note(self._policy.level_of(priority), tenant, now)
            if run.urgency:
                self._pace.hear(*run.urgency, now)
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
        began = monotonic()
        results: _Results = {staged: [None] * len(staged.run.requests) for staged in batches}
        members = self._members_of(results, began)
        is_contested = self._pace.is_contested(began) or any(staged.has_begun for staged in batches)
        if is_contested and members and not self._engine.backend.opens_streams_at_once:
            members = self._slice(members, results, began)
        self._announce(results, len(results) > 1 or (is_contested and any(member.is_piece for member in members)))
        outcome = self._run(members, results, is_contested)
        self._answer(results, members, outcome, began, is_contested)

    def _members_of(self, results: _Results, now: float) -> list[Member]:
        """Returns the requests that can run, and gives the others their failures."""
        members = []
        for staged, own in results.items():
            for index in staged.wanted():
                if isinstance(request := staged.run.requests[index], Failure):
                    own[index] = request
                    continue
                member = Member(staged, index, request)
                if not staged.has_begun:
                    own[index] = self._engine.fetch_inputs(request)
                if request.deadline is not None and not own[index] and self._is_too_late(member, request.deadline, now):
                    own[index] = TOO_LATE
                if not own[index]:
                    members.append(member)
        return members

    def _is_too_late(self, member: Member, deadline: float, now: float) -> bool:
        """A stream's first response may come long before its batch returns."""
        return not self._offers and self._pace.cannot_finish(self._slicer.work_of(member), deadline, now)

    def _slice(self, members: list[Member], results: _Results, now: float) -> list[Member]:
        """Returns what runs now, and takes the batches that have no part in that out of `results`."""
        members.sort(key=lambda member: self._stage.rank_of(member.staged, member.request))
        chosen = self._slicer.cut(members, now)
        passed_over = {member.staged for member in members} - {member.staged for member in chosen}
        for staged in [staged for staged, own in results.items() if staged in passed_over and not any(own)]:
            if self._put_back(staged):
                del results[staged]
        return chosen

    def _put_back(self, staged: Staged[Channel]) -> bool:
        """Has the rest of a batch wait for a later slice. Returns False if nobody wants any more of it."""
        with self._lock:
            self._stage.running.remove(staged)
            rest = ((index, staged.run.requests[index]) for index in staged.wanted())
            work = [self._slicer.work_of(Member(staged, i, each)) for i, each in rest if isinstance(each, Request)]
            if work:
                staged.run.level = min(each.level for each in work)
                staged.run.rows = sum(each.rows for each in work)
                self._stage.put_back(staged)
                self._attend_to_waiting()
                self._thread.submit(self._run_next)
        return bool(work)

    def _announce(self, results: _Results, is_joined: bool) -> None:
        for staged in results:
            self._health.peer_served = staged.run.peer_served
            if (staged.run.staged and not staged.has_begun) or (is_joined and not staged.is_joined):
                staged.is_joined |= is_joined
                staged.sender.send(Started(staged.run.batch, staged.is_joined))
            staged.has_begun = True

    def _run(self, members: list[Member], results: _Results, is_contested: bool) -> BatchResults:
        """Runs the model, and adds to `results`."""
        if not members:
            return BatchResults([], False, 0, 0, 0)
        execution = _StagedExecution(members, self._confirm, self._renew)
        if self._offers:
            execution.stream_through(self._engine.outlets, self._open_outlets(members))
            self._offers.update()
        outcome = self._health.run([member.request for member in members], execution)
        if outcome.raised:
            for outlet in execution.outlets:
                self._engine.outlets.end(outlet)
        calls = execution.calls
        for member, returned in zip(members, outcome.results, strict=True):
            result = calls.judge(member.request, returned) if calls and returned else returned
            results[member.staged][member.position] = self._slicer.collect(member, result) if is_contested else result
        if not is_contested and outcome.infer_ns < NEGLIGIBLE_S * 1e9:
            self._pace.record_quick(monotonic())
        elif not outcome.raised:
            self._pace.record(list(map(self._slicer.work_of, members)), outcome.infer_ns / 1e9, monotonic())
        return outcome._replace(raised=False) if calls and calls.is_void else outcome

    def _answer(
        self, results: _Results, members: list[Member], outcome: BatchResults, began: float, is_contested: bool
    ) -> None:
        first = next(iter(results))
        is_whole = len(results) == 1 and len(members) == len(first.run.requests) and not is_contested
        rows = first.run.rows if is_whole else sum(self._engine.spec.rows_in(member.request) for member in members)
        for staged, own in results.items():
            timing = Timing(
                rows, int((began - staged.received) * 1e9), outcome.input_ns, outcome.infer_ns, outcome.output_ns
            )
            done = Done(staged.run.batch, own, timing, outcome.raised, began < self._shared_until)
            rows = 0
            if is_contested:
                self._send_slice(staged, done)
            else:
                staged.sender.send(done)
        self._stage.running = []

    def _send_slice(self, staged: Staged[Channel], done: Done) -> None:
        """After a slice that has raised, the router runs all the rest of the batch again."""
        now = monotonic()
        staged.finished |= {index for index, result in enumerate(done.results) if result}
        done.more = not done.raised and bool(staged.wanted())
        done.keeps_apart = self._pace.is_slicing(now) or not self._policy.max_rows
        done.urgency = self._pace.urgency.news(now)
        if costs := self._pace.take_costs():
            staged.sender.send(Usage(costs=costs), more=True)
        staged.sender.send(done)
        if done.more and not self._put_back(staged):  # The rest has just been dropped.
            staged.sender.send(Done(done.batch, [None] * len(done.results), Timing()))

    def _open_outlets(self, members: list[Member]) -> list[Outlet]:
        outlets, spec = [], self._engine.spec
        with self._lock:  # A `Drop` is either in the stage by now, or finds its outlet.
            for staged, index, request, _ in members:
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
        members: list[Member],
        confirm: Callable[[Channel, Callable[[], bool], float], float],
        renew: Callable[[Channel], float],
    ) -> None:
        self._members = members
        self.is_alone = len(members) == 1 and members[0].request.doubted_since is not None
        self._renew = renew
        self._confirm = confirm

    def stream_through(self, sender: Outlets, outlets: list[Outlet]) -> None:
        self._sender = sender
        self.outlets = outlets

    def is_cancelled(self, index: int) -> bool:
        if self.outlets:
            return self.outlets[index].unread or self.outlets[index].asked_to_stop
        member = self._members[index]
        return member.position in member.staged.dropped

    def has_room(self, index: int) -> bool:
        return not self.outlets or self.outlets[index].has_room

    def emit(self, index: int, result: Result) -> None:
        if self.calls:
            result = self.calls.judge(self._members[index].request, result)
        if self.outlets:
            self._sender.send(self.outlets[index], result)
        elif not (member := self._members[index]).is_piece:  # A request whose piece answers late runs again whole.
            member.staged.sender.send(Part(member.staged.run.batch, result, member.position, False))

    def _new_calls(self) -> OutgoingCalls:
        staged, _, request, _ = self._members[0]
        is_own = len(self._members) == 1 and staged.run.may_call and not staged.is_joined
        return OutgoingCalls(request if is_own else None, self._is_wanted, self._wanted_until)

    def _wanted_until(self) -> float:
        until = self._renew(self._members[0][0].sender)  # A `Drop` comes before any later `Pong`, so this is first.
        return -math.inf if self.is_cancelled(0) else until

    def _is_wanted(self) -> bool:
        self._valid_until = self._confirm(self._members[0][0].sender, lambda: self.is_cancelled(0), self._valid_until)
        return monotonic() < self._valid_until and not self.is_cancelled(0)
