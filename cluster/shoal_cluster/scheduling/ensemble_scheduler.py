"""The scheduler of ensembles.

It lets only so many requests into an ensemble at once. The others wait before the first step, where they are small
and priority can still order them. Otherwise they would pile up as intermediate tensors before the slowest step.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

from shoal_cluster.config.ensemble import steps_of
from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.errors import Applied
from shoal_cluster.core.request import Failure, Result
from shoal_cluster.scheduling.budget import RequestAccount
from shoal_cluster.scheduling.ensemble_run import EnsembleRun, Members
from shoal_cluster.scheduling.messages import Timing
from shoal_cluster.scheduling.pace import Party
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import Phase
from shoal_cluster.scheduling.scheduler import PendingRequest, Scheduler
from shoal_cluster.scheduling.statistics import Counts

DEFAULT_IN_FLIGHT = 256
_SPARE_PLACES = 64
_MAX_IN_FLIGHT = 1024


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
        self._by_party: Counter[Party] = Counter()

    def _dispatch(self, now: float) -> float:
        while pending := self._next_to_start():
            self._queue.move(pending, Phase.RUNNING)
            emit, stepped = partial(self._relay, pending), partial(self._stepped, pending)
            run = EnsembleRun(self._spec, self._steps, self._members, pending.request, emit, pending.deadline, stepped)
            self._runs[pending], run.reply = run, pending.reply
            self._counted.add(pending)
            self._by_party[pending.level, pending.tenant] += 1
            run.start()
        return math.inf

    def _next_to_start(self) -> PendingRequest | None:
        """The default limit has spare places, so that bulk work cannot keep other parties from the members' queues."""
        if not self._queue.rows:
            return None
        if len(self._counted) < self._limit:
            return self._queue.most_urgent()
        if self._spec.config.ensemble_scheduling.max_inflight_requests or len(self._counted) >= _MAX_IN_FLIGHT:
            return None
        least_urgent = max(level for level, _ in self._by_party)
        firsts = (first for first in self._queue.firsts() if first.level <= least_urgent)
        return next((first for first in firsts if self._by_party[first.level, first.tenant] < _SPARE_PLACES), None)

    def _uncount(self, pending: PendingRequest) -> None:
        if pending in self._counted:
            self._counted.remove(pending)
            if others := self._by_party.pop(party := (pending.level, pending.tenant)) - 1:
                self._by_party[party] = others

    def _dispatched(self) -> Iterable[PendingRequest]:
        return list(self._runs)

    def _stop(self, pending: PendingRequest) -> None:
        self._uncount(pending)
        if run := self._runs.pop(pending, None):
            pending.had_effects = not run.ended and run.applied is not Applied.NO
            run.cancel()

    def _stepped(self, pending: PendingRequest, lets_next_in: bool) -> None:
        """A step may wait for a slot, or for the next step, so it must keep neither of them from the ensemble."""
        self._uncount(pending)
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
