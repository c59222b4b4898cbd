"""Splits requests among versions by weight, and counts how the versions of a rollout fare."""

import hashlib
import random
from collections.abc import Mapping
from typing import TypeVar

import msgspec

from shoal_cluster.core.request import Failure, Result

T = TypeVar("T")


class Trial(msgspec.Struct, frozen=True):
    """A revision's part in a rollout."""

    rollout: str
    is_candidate: bool
    max_latency_s: float | None = None


class Outcomes(msgspec.Struct):
    """What became of the requests to one revision during one rollout. Clients' errors are left out."""

    rollout: str = ""
    served: int = 0
    failed: int = 0
    slow: int = 0

    def record(self, trial: Trial, result: Result, seconds: float) -> None:
        if self.rollout != trial.rollout:
            self.rollout, self.served, self.failed, self.slow = trial.rollout, 0, 0, 0
        if isinstance(result, Failure):
            self.failed += result.is_fault
        else:
            self.served += 1
            self.slow += trial.max_latency_s is not None and seconds > trial.max_latency_s


def choose(weights: Mapping[T, float], key: object = None) -> T:
    """The same key gets the same choice in every process, for as long as the weights stay the same."""
    chance = random.Random(hashlib.sha256(repr(key).encode()).digest()) if key else random
    return chance.choices(list(weights), list(weights.values()))[0]
