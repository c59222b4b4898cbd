"""Lets only so many requests into an ensemble at once.

The rest wait before the first step, where they are small and priority can still order them, instead of
piling up as intermediate tensors before a slow one.
"""

import math
from collections.abc import Callable
from functools import partial

from shoal_cluster.admission import Footprint
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.errors import Code
from shoal_cluster.pipelines.graph import steps_of
from shoal_cluster.pipelines.run import Job, Members
from shoal_cluster.request import Failure, Piece, Reply, Request, Response, Result
from shoal_cluster.scheduling.dispatcher import DEADLINE_PASSED, MEMORY_FULL, TIMED_OUT
from shoal_cluster.scheduling.messages import Timing
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.scheduling.ticket import Phase, Ticket
from shoal_cluster.scheduling.waiting import WaitingRoom

DEFAULT_IN_FLIGHT = 256


class Gate:
    def __init__(
        self, spec: ModelSpec, members: Members, counts: Counts, max_bytes: int, clock: Callable[[], float]
    ) -> None:
        self._spec = spec
        self._steps = steps_of(spec.config)
        self._members = members
        self._counts = counts
        self._clock = clock
        self._limit = spec.config.ensemble_scheduling.max_inflight_requests or DEFAULT_IN_FLIGHT
        self._policy = BatchPolicy(levels=2**64, default_level=spec.options.default_priority_level)
        self._room = WaitingRoom(self._policy, max_bytes)
        self._jobs: dict[Ticket, Job] = {}

    @property
    def unfinished(self) -> int:
        return len(self._jobs) + sum(self._room.depths.values())

    @property
    def depths(self) -> dict[int, int]:
        return dict(self._room.depths)

    def submit(
        self, request: Request, footprint: Footprint, reply: Reply, now: float, deadline: float
    ) -> Ticket | Failure:
        if self._room.memory_is_full(footprint.size_bytes):
            self._counts.record_failure(MEMORY_FULL.code)
            return MEMORY_FULL
        level = self._policy.level_of(request.priority)
        ticket = Ticket(footprint.rows, None, level, now, request=request, reply=reply, size_bytes=footprint.size_bytes)
        ticket.expires, ticket.deadline = now + (request.timeout_us / 1e6 or math.inf), deadline
        self._room.move(ticket, Phase.QUEUED)
        return ticket

    def cancel(self, ticket: Ticket, now: float) -> None:
        self._finish(ticket, None)

    def close(self, failure: Failure, now: float) -> None:
        for ticket in [*self._jobs, *self._room.queue.in_order()]:
            self._finish(ticket, failure)

    def advance(self, now: float) -> float:
        room = self._room
        for ticket in room.timers.pop_due(now):
            self._finish(ticket, DEADLINE_PASSED if now >= ticket.deadline else TIMED_OUT)
        while room.queue.rows and len(self._jobs) < self._limit:
            room.move(ticket := room.queue.most_urgent(), Phase.RUNNING)
            reply = partial(self._finish, ticket)
            job = self._jobs[ticket] = Job(
                self._spec, self._steps, self._members, ticket.request, reply, ticket.deadline
            )
            job.start()
        return room.timers.earliest()

    def _finish(self, ticket: Ticket, result: Result | None) -> None:
        if ticket.phase is Phase.DONE:
            return
        if not isinstance(result, Piece):
            self._room.move(ticket, Phase.DONE)
            if job := self._jobs.pop(ticket, None):
                job.cancel()
            seconds = self._clock() - ticket.arrived
            if isinstance(result, Response):
                self._counts.record_successes([seconds], ticket.rows, seconds, Timing(ticket.rows))
            else:
                self._counts.record_failure(result.code if result else Code.CANCELLED, seconds)
        if result is not None:
            ticket.reply(result)
