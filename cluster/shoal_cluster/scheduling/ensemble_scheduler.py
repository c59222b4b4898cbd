"""The scheduler of ensembles.

It lets only so many requests into an ensemble at once. The others wait before the first step, where they are small
and priority can still order them. Otherwise they would pile up as intermediate tensors before the slowest step.
"""

import math
from collections.abc import Callable, Iterable
from functools import partial

from shoal_cluster.config.ensemble import steps_of
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import Applied
from shoal_cluster.core.request import Failure, Result
from shoal_cluster.scheduling.budget import RequestAccount
from shoal_cluster.scheduling.ensemble_run import EnsembleRun, Members
from shoal_cluster.scheduling.messages import Timing
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import Phase
from shoal_cluster.scheduling.scheduler import PendingRequest, Scheduler
from shoal_cluster.scheduling.statistics import Counts

DEFAULT_IN_FLIGHT = 256


class EnsembleScheduler(Scheduler):
    """Starts one router's requests to an ensemble in order of priority, up to `max_inflight_requests` at a time."""

    def __init__(
        self,
        spec: ModelSpec,
        members: Members,
        counts: Counts,
        account: RequestAccount,
        on_progress: Callable[[], float],
    ) -> None:
        """`on_progress` is called whenever another run may start. It must return the time, and call `advance` soon."""
        super().__init__(BatchPolicy.of(spec), counts, account)
        self._spec = spec
        self._steps = steps_of(spec.config)
        self._members = members
        self._on_progress = on_progress
        self._limit = spec.config.ensemble_scheduling.max_inflight_requests or DEFAULT_IN_FLIGHT
        self._runs: dict[PendingRequest, EnsembleRun] = {}
        self._counted: set[PendingRequest] = set()
        """The runs that count toward the limit."""

    def _dispatch(self, now: float) -> float:
        while self._queue.rows and len(self._counted) < self._limit:
            self._queue.move(pending := self._queue.most_urgent(), Phase.RUNNING)
            emit, stepped = partial(self._relay, pending), partial(self._stepped, pending)
            run = EnsembleRun(self._spec, self._steps, self._members, pending.request, emit, pending.deadline, stepped)
            self._runs[pending], run.reply = run, pending.reply
            self._counted.add(pending)
            run.start()
        return math.inf

    def _dispatched(self) -> Iterable[PendingRequest]:
        return list(self._runs)

    def _stop(self, pending: PendingRequest) -> None:
        self._counted.discard(pending)
        if run := self._runs.pop(pending, None):
            pending.had_effects = not run.ended and run.applied is not Applied.NO
            run.cancel()

    def _stepped(self, pending: PendingRequest, lets_next_in: bool) -> None:
        """A step may wait for a slot, or for the next step, so it must keep neither of them from the ensemble."""
        self._counted.discard(pending)
        if lets_next_in and pending.reply.on_started:
            pending.reply.on_started()
        self._on_progress()

    def _relay(self, pending: PendingRequest, result: Result) -> None:
        if not result.final:
            pending.reply.send(result)
            return
        self._stop(pending)
        now = self._on_progress()
        if isinstance(result, Failure):
            self._fail(pending, result, now)
        else:
            seconds = now - pending.arrived
            self._counts.record_successes([seconds], pending.rows, seconds, Timing(pending.rows))
            self._retire(pending)
            self._answer(pending, result)
