"""Decides which instances may run a batch, given the resources that their `rate_limiter` blocks ask for."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from shoal_cluster.core.errors import ConfigError
from shoal_protos.model_config_pb2 import RateLimiter as RateLimiterConfig

Pool: TypeAlias = tuple[str, str, int | None]
"""A resource's name, its node or "" if it is global, and its GPU if it is on one."""


class Demand(NamedTuple):
    """What one instance needs for each batch."""

    needs: dict[Pool, int]
    counts: dict[Pool, int]
    """The sizes that flags give to those pools."""
    priority: int


def claim_of(
    config: RateLimiterConfig, counts: Mapping[tuple[str, int | None], int], node: str, gpu: int | None
) -> Demand:
    """Raises ConfigError if the instance needs more than there is."""
    claim = Demand({}, {}, config.priority or 1)
    for resource in config.resources:
        name, is_global = resource.name.lower(), getattr(resource, "global")
        device = None if is_global else gpu
        claim.needs[pool := (name, "" if is_global else node, device)] = resource.count
        if (count := counts.get((name, device), counts.get((name, None)))) is not None:
            claim.counts[pool] = count
            if count < resource.count:
                raise ConfigError(
                    f"the model needs {resource.count} of resource {resource.name!r}, and there are {count}; "
                    "raise --rate-limit-resource"
                )
    return claim


class RateLimiter:
    """Grants turns in order of past turns times priority, so priority 2 gets half as many as priority 1."""

    def __init__(self) -> None:
        self._claims: dict[str, Demand] = {}
        self._scores: dict[str, int] = {}
        self._waiting: dict[str, None] = {}
        self._running: set[str] = set()
        self._latest_score = 0

    def register(self, instance: str, claim: Demand) -> None:
        self._claims[instance] = claim

    def request(self, instance: str) -> list[str]:
        """Returns the instances that may run now, as `release` and `forget` do."""
        # An instance that was idle has not saved up turns.
        self._scores[instance] = max(self._scores.get(instance, 0), self._latest_score)
        self._waiting[instance] = None
        return self.release(instance)

    def release(self, instance: str) -> list[str]:
        self._running.discard(instance)
        free, granted = self._free(), []
        for waiting in sorted(self._waiting, key=self._scores.__getitem__):
            needs = self._claims[waiting].needs
            if all(free[pool] >= count for pool, count in needs.items()):
                granted.append(waiting)
            free.subtract(needs)  # Even if it must wait, lest smaller claims keep it out for ever.
        for name in granted:
            del self._waiting[name]
            self._running.add(name)
            self._latest_score = self._scores[name]
            self._scores[name] += self._claims[name].priority
        return granted

    def forget(self, instance: str) -> list[str]:
        for table in (self._claims, self._scores, self._waiting):
            table.pop(instance, None)
        return self.release(instance)

    def _free(self) -> Counter[Pool]:
        """A pool without a count is as large as the largest claim on it."""
        free: Counter[Pool] = Counter()
        for claim in self._claims.values():
            free |= Counter(claim.needs | claim.counts)
        for name in self._running:
            free.subtract(self._claims[name].needs)
        return free
