"""A model's scheduling settings, in seconds and with Triton's defaults applied."""

import math
from dataclasses import dataclass, field, replace

from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.core.tenants import LOWEST_PRIORITY
from shoal_protos.model_config_pb2 import QueuePolicy

_ANY_LEVEL = 2**64


@dataclass(frozen=True, slots=True)
class LevelPolicy:
    """The size limit and the timeout of one priority level."""

    max_size: int = 0
    timeout_s: float = 0
    allow_override: bool = False
    delay_on_timeout: bool = False

    @classmethod
    def of(cls, policy: QueuePolicy) -> "LevelPolicy":
        return cls(
            policy.max_queue_size,
            policy.default_timeout_microseconds / 1e6,
            policy.allow_timeout_override,
            policy.timeout_action == QueuePolicy.DELAY,
        )

    def timeout_for(self, requested_s: float) -> float:
        """Returns how long a request may wait. A request can shorten the level's timeout, but not extend it."""
        if requested_s and (self.allow_override or not self.timeout_s):
            return min(requested_s, self.timeout_s or math.inf)
        return self.timeout_s or math.inf


@dataclass(frozen=True, slots=True)
class BatchPolicy:
    """How one model's requests are ordered, limited and batched."""

    max_rows: int = 0
    """The largest batch. With 0, every request runs alone."""
    preferred: frozenset[int] = frozenset()
    max_delay_s: float = 0
    levels: int = 0
    default_level: int = 0
    default_policy: LevelPolicy = field(default_factory=LevelPolicy)
    level_policies: dict[int, LevelPolicy] = field(default_factory=dict)
    aging_s: float = 0
    preserve_ordering: bool = False
    streams: bool = False
    """Whether a request stays open after its batch, and so needs room at its instance."""
    max_wait_s: float = math.inf
    """How long less urgent work may keep an instance from more urgent work."""

    @classmethod
    def of(cls, spec: ModelSpec) -> "BatchPolicy":
        if spec.config.HasField("dynamic_batching"):
            policy = _dynamic_batching(spec)
        elif spec.stateful:
            policy = _sequence_batching(spec)
        elif spec.is_ensemble:
            policy = cls(levels=_ANY_LEVEL, default_level=spec.options.default_priority_level)
        else:
            policy = cls()
        aging_s, max_wait_s = (spec.options.priority_aging_ms or 0) / 1e3, spec.options.max_priority_wait_ms / 1e3
        return replace(policy, aging_s=aging_s, streams=spec.decoupled, max_wait_s=max_wait_s)

    @property
    def full_rows(self) -> int:
        """The batch size at which waiting for more requests gains nothing."""
        return max(self.preferred, default=self.max_rows)

    def level_of(self, priority: int) -> int:
        if 0 < priority <= self.levels:
            return priority
        return self.levels + 1 if priority == LOWEST_PRIORITY else self.default_level

    def limited(self, priority: int, most_urgent: int) -> int:
        """Returns a priority whose level is no more urgent than that of `most_urgent`, or than the config's last."""
        limit = most_urgent if most_urgent == LOWEST_PRIORITY else min(most_urgent, self.levels)
        return limit if limit and self.level_of(priority) < self.level_of(limit) else priority

    def for_level(self, level: int) -> LevelPolicy:
        return self.level_policies.get(level, self.default_policy)

    def urgency(self, level: int, arrived: float, delayed: bool = False) -> tuple[float, bool, float]:
        """Returns a sort key that is smaller for more urgent requests. Each `aging_s` of waiting is worth a level."""
        if self.aging_s:
            return arrived + (level + delayed) * self.aging_s, delayed, arrived
        return level, delayed, arrived


def _dynamic_batching(spec: ModelSpec) -> BatchPolicy:
    batching = spec.config.dynamic_batching
    return BatchPolicy(
        spec.max_batch_size,
        frozenset(batching.preferred_batch_size),
        batching.max_queue_delay_microseconds / 1e6,
        batching.priority_levels,
        batching.default_priority_level if batching.priority_levels else 0,
        LevelPolicy.of(batching.default_queue_policy),
        {level: LevelPolicy.of(policy) for level, policy in batching.priority_queue_policy.items()},
        # A stream that waited for its turn would pause the model, and with it the stream that it waits for.
        preserve_ordering=batching.preserve_ordering and not spec.decoupled,
    )


def _sequence_batching(spec: ModelSpec) -> BatchPolicy:
    """Both of Triton's strategies are dynamic batching over the next step of each sequence."""
    batching, rows = spec.config.sequence_batching, max(spec.max_batch_size, 1)
    if batching.HasField("oldest"):
        preferred = frozenset(batching.oldest.preferred_batch_size)
        delay_us = batching.oldest.max_queue_delay_microseconds
    else:
        enough = math.ceil(round(batching.direct.minimum_slot_utilization * rows, 4))
        preferred = frozenset(range(max(enough, 1), rows + 1))
        delay_us = batching.direct.max_queue_delay_microseconds
    return BatchPolicy(rows, preferred, delay_us / 1e6, _ANY_LEVEL, spec.options.default_priority_level)
