"""Counts for one version of a model. Each router keeps its own, and they add up."""

import msgspec

from shoal_cluster.scheduling.messages import Timing


class BatchCounts(msgspec.Struct):
    count: int = 0
    input_ns: int = 0
    infer_ns: int = 0
    output_ns: int = 0


class Counts(msgspec.Struct):
    """Durations are sums over requests."""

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
    last_inference_ms: int = 0
    batches: dict[int, BatchCounts] = {}

    def record_failure(self, seconds: float) -> None:
        self.failures += 1
        self.failure_ns += int(seconds * 1e9)

    def record_successes(self, count: int, rows: int, total_s: float, queued_s: float, timing: Timing) -> None:
        self.successes += count
        self.rows += rows
        self.success_ns += int(total_s * 1e9)
        self.queue_ns += int(queued_s * 1e9) + count * timing.waited_ns
        self.input_ns += count * timing.input_ns
        self.infer_ns += count * timing.infer_ns
        self.output_ns += count * timing.output_ns
        if timing.rows:
            self._add_batches(timing.rows, BatchCounts(1, timing.input_ns, timing.infer_ns, timing.output_ns))

    def add(self, other: "Counts") -> None:
        for name in _SUMMED:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.last_inference_ms = max(self.last_inference_ms, other.last_inference_ms)
        for rows, batches in other.batches.items():
            self._add_batches(rows, batches)

    @property
    def executions(self) -> int:
        return sum(batches.count for batches in self.batches.values())

    def _add_batches(self, rows: int, more: BatchCounts) -> None:
        batches = self.batches.get(rows) or self.batches.setdefault(rows, BatchCounts())
        batches.count += more.count
        batches.input_ns += more.input_ns
        batches.infer_ns += more.infer_ns
        batches.output_ns += more.output_ns


_SUMMED = [name for name in Counts.__struct_fields__ if name not in ("last_inference_ms", "batches")]

Statistics = dict[str, dict[int, Counts]]
"""By model and version."""


def add_statistics(total: Statistics, more: Statistics) -> Statistics:
    for model, versions in more.items():
        for version, counts in versions.items():
            total.setdefault(model, {}).setdefault(version, Counts()).add(counts)
    return total
