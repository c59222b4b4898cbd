"""A model's scheduling settings, in seconds and with Triton's defaults applied."""

import math
from dataclasses import dataclass, field

from shoal_cluster.config.spec import ModelSpec
from shoal_protos.model_config_pb2 import QueuePolicy


@dataclass(frozen=True, slots=True)
class LevelPolicy:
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

    def timeout_for(self, requested_us: int) -> float:
        if requested_us and (self.allow_override or not self.timeout_s):
            return min(requested_us / 1e6, self.timeout_s or math.inf)
        return self.timeout_s or math.inf


@dataclass(frozen=True, slots=True)
class BatchPolicy:
    max_rows: int = 0
    """0 runs every request alone."""
    preferred: frozenset[int] = frozenset()
    max_delay_s: float = 0
    levels: int = 0
    default_level: int = 0
    default_policy: LevelPolicy = field(default_factory=LevelPolicy)
    level_policies: dict[int, LevelPolicy] = field(default_factory=dict)
    aging_s: float = 0
    preserve_ordering: bool = False

    @classmethod
    def of(cls, spec: ModelSpec) -> "BatchPolicy":
        if not spec.config.HasField("dynamic_batching"):
            return cls()
        batching = spec.config.dynamic_batching
        return cls(
            spec.max_batch_size,
            frozenset(batching.preferred_batch_size),
            batching.max_queue_delay_microseconds / 1e6,
            batching.priority_levels,
            batching.default_priority_level if batching.priority_levels else 0,
            LevelPolicy.of(batching.default_queue_policy),
            {level: LevelPolicy.of(policy) for level, policy in batching.priority_queue_policy.items()},
            (spec.options.priority_aging_ms or 0) / 1e3,
            batching.preserve_ordering,
        )

    @property
    def full_rows(self) -> int:
        """The size at which waiting for more requests gains nothing."""
        return max(self.preferred, default=self.max_rows)

    def level_of(self, priority: int) -> int:
        return priority if 0 < priority <= self.levels else self.default_level

    def urgency(self, level: int, arrived: float, delayed: bool = False) -> tuple[float, bool, float]:
        """Smaller goes first. With ageing, each `aging_s` of waiting is worth one level."""
        if self.aging_s:
            return arrived + (level + delayed) * self.aging_s, delayed, arrived
        return level, delayed, arrived
