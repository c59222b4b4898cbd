"""Decides how many instances a model should have, from how long its requests wait."""

import math
from dataclasses import dataclass

from shoal_cluster.config.options import ModelOptions
from shoal_cluster.scheduling.statistics import Counts

_WINDOW_S = 2
_STALE_S = 7  # An idle model is not looked at, and a sample from before that would distort the averages.
_COMFORTABLE_LOAD = 0.6


@dataclass(frozen=True)
class _Sample:
    """A model's running totals at one moment."""

    at: float
    requests: int
    queue_s: float
    busy_s: float
    stream_rounds: int
    stream_wait_s: float

    @classmethod
    def of(cls, counts: Counts, now: float) -> "_Sample":
        busy_ns = counts.stream_busy_ns + sum(batches.infer_ns for batches in counts.batches.values())
        streams = (counts.stream_rounds, counts.stream_wait_ns / 1e9)
        return cls(now, counts.successes, counts.queue_ns / 1e9, busy_ns / 1e9, *streams)


class Autoscaler:
    """Chooses the instance count of one revision."""

    def __init__(self, options: ModelOptions) -> None:
        self._options = options
        self._last: _Sample | None = None
        self._spare_since = math.inf

    def wanted(
        self, counts: Counts, waiting: int, instances: int, ready: int, now: float, *, has_vacant: bool = False
    ) -> int:
        """The count grows while requests wait longer than the target, and shrinks once one fewer has long sufficed.

        With `has_vacant`, an instance holds no sequence, so the steps that wait could not use another either.
        """
        last, sample = self._last, _Sample.of(counts, now)
        if last and now < last.at + _WINDOW_S:
            return instances
        self._last = sample
        if last is None or now > last.at + _STALE_S:
            self._spare_since = math.inf
            return instances
        elapsed_s, served = now - last.at, sample.requests - last.requests
        wait_s = (sample.queue_s - last.queue_s) / served if served else elapsed_s if waiting else 0
        if rounds := sample.stream_rounds - last.stream_rounds:  # Generators wait for each other before each response.
            wait_s = max(wait_s, (sample.stream_wait_s - last.stream_wait_s) / rounds)
        excess = wait_s * 1e3 / self._options.target_queue_ms
        if excess > 1:
            self._spare_since = math.inf
            # Counting from the ready ones keeps the growth from compounding while new ones load.
            return instances if has_vacant else max(instances, min(math.ceil(ready * excess), 2 * ready))
        if (sample.busy_s - last.busy_s) / elapsed_s > (instances - 1) * _COMFORTABLE_LOAD:
            self._spare_since = math.inf
            return instances
        self._spare_since = min(self._spare_since, last.at)
        if now < self._spare_since + self._options.scale_down_delay_secs:
            return instances
        self._spare_since = math.inf
        return max(instances - 1, 1)
