"""Inference statistics. Each router keeps its own, and the server's statistics are their sum."""

import bisect
from collections.abc import Sequence

import msgspec

from shoal_cluster.core.errors import Code
from shoal_cluster.scheduling.messages import Timing, Usage

LATENCY_EDGES_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
REASONS = REJECTED, CANCELED, BACKEND, OTHER = "REJECTED", "CANCELED", "BACKEND", "OTHER"
"""The reasons for a failure, as Triton's metrics name them."""
_REASONS = {
    Code.UNAVAILABLE: REJECTED,
    Code.DEADLINE_EXCEEDED: REJECTED,
    Code.CANCELLED: CANCELED,
    Code.INTERNAL: BACKEND,
}


class BatchCounts(msgspec.Struct):
    """The number of executions at one batch size, and their total durations."""

    count: int = 0
    input_ns: int = 0
    infer_ns: int = 0
    output_ns: int = 0


class TenantCounts(msgspec.Struct):
    """What one tenant has had of one version of a model."""

    successes: int = 0
    failures: int = 0
    limited: int = 0
    """The requests that were refused because it was over a limit. They are not among the failures."""
    busy_ns: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def add(self, other: "TenantCounts") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class Counts(msgspec.Struct):
    """The statistics of one version of a model. Durations are sums over requests."""

    successes: int = 0
    success_ns: int = 0
    failures: int = 0
    failure_ns: int = 0
    rows: int = 0
    queue_ns: int = 0
    input_ns: int = 0
    infer_ns: int = 0
    output_ns: int = 0
    replays: int = 0
    failovers: int = 0
    moves: int = 0
    cache_hits: int = 0
    cache_hit_ns: int = 0
    cache_misses: int = 0
    cache_miss_ns: int = 0
    stream_busy_ns: int = 0
    """This and the next two add up the instances' `Usage`."""
    stream_rounds: int = 0
    stream_wait_ns: int = 0
    last_inference_ms: int = 0
    batches: dict[int, BatchCounts] = {}
    failures_by_reason: dict[str, int] = {}
    latencies: list[int] = msgspec.field(default_factory=lambda: [0] * (len(LATENCY_EDGES_S) + 1))
    """A histogram of successful requests, with a bucket for each of `LATENCY_EDGES_S` and one for all slower ones."""
    tenants: dict[str, TenantCounts] = {}

    def of_tenant(self, name: str) -> TenantCounts:
        return self.tenants.setdefault(name, TenantCounts())

    def record_failure(self, code: Code, seconds: float = 0) -> None:
        reason = _REASONS.get(code, OTHER)
        self.failures_by_reason[reason] = self.failures_by_reason.get(reason, 0) + 1
        self.failures += 1
        self.failure_ns += int(seconds * 1e9)

    def record_successes(self, latencies_s: Sequence[float], rows: int, away_s: float, timing: Timing) -> None:
        """Records one batch's successes. `away_s` is the time since the batch was sent to its instance."""
        count, total_s = len(latencies_s), sum(latencies_s)
        for seconds in latencies_s:
            self.latencies[bisect.bisect_left(LATENCY_EDGES_S, seconds)] += 1
        self.successes += count
        self.rows += rows
        self.success_ns += int(total_s * 1e9)
        self.queue_ns += int(max(total_s - count * away_s, 0) * 1e9) + count * timing.waited_ns
        self.input_ns += count * timing.input_ns
        self.infer_ns += count * timing.infer_ns
        self.output_ns += count * timing.output_ns
        if timing.rows:
            self._add_batches(timing.rows, BatchCounts(1, timing.input_ns, timing.infer_ns, timing.output_ns))

    def record_usage(self, usage: Usage) -> None:
        self.stream_busy_ns += usage.busy_ns
        self.stream_rounds += usage.rounds
        self.stream_wait_ns += usage.waited_ns
        for name, (seconds, _) in usage.costs.items():
            if name:
                self.of_tenant(name).busy_ns += int(seconds * 1e9)

    def add(self, other: "Counts") -> None:
        for name in _SUMMED:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.last_inference_ms = max(self.last_inference_ms, other.last_inference_ms)
        self.latencies = [own + more for own, more in zip(self.latencies, other.latencies, strict=True)]
        for reason, count in other.failures_by_reason.items():
            self.failures_by_reason[reason] = self.failures_by_reason.get(reason, 0) + count
        for rows, batches in other.batches.items():
            self._add_batches(rows, batches)
        for name, counts in other.tenants.items():
            self.of_tenant(name).add(counts)

    @property
    def executions(self) -> int:
        return sum(batches.count for batches in self.batches.values())

    def _add_batches(self, rows: int, more: BatchCounts) -> None:
        batches = self.batches.get(rows) or self.batches.setdefault(rows, BatchCounts())
        batches.count += more.count
        batches.input_ns += more.input_ns
        batches.infer_ns += more.infer_ns
        batches.output_ns += more.output_ns


_SUMMED = [f.name for f in msgspec.structs.fields(Counts) if f.type is int and f.name != "last_inference_ms"]

Statistics = dict[str, dict[int, Counts]]
"""The counts of each model, by name and then by version."""


def add_statistics(total: Statistics, more: Statistics) -> Statistics:
    for model, versions in more.items():
        for version, counts in versions.items():
            total.setdefault(model, {}).setdefault(version, Counts()).add(counts)
    return total
