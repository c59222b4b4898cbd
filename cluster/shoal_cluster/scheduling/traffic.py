"""Splits requests among versions by weight, and counts how the versions of a rollout fare."""

import hashlib
import random
from collections.abc import Mapping
from typing import TypeVar

import msgspec

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure, Response, Result
from shoal_cluster.scheduling.queue import SHED

T = TypeVar("T")


class Trial(msgspec.Struct, frozen=True):
    """A revision's part in a rollout."""

    rollout: str
    is_candidate: bool
    max_latency_s: float | None = None
    is_last_stage: bool = False
    """The candidate then has all the load, so what its queue sheds cannot be compared with the old version's."""


class Outcomes(msgspec.Struct):
    """What became of the requests to one revision during one rollout. Clients' errors are left out."""

    rollout: str = ""
    served: int = 0
    failed: int = 0
    slow: int = 0
    asked: int = 0
    given_up: int = 0
    """The slow requests whose clients did not wait for the answer."""

    def begin(self, trial: Trial) -> None:
        if self.rollout != trial.rollout:
            self.rollout = trial.rollout
            self.served = self.failed = self.slow = self.asked = self.given_up = 0
        self.asked += 1

    def record(self, trial: Trial, result: Result | None, seconds: float) -> None:
        """`result` is None if the client has left."""
        is_slow = trial.max_latency_s is not None and seconds > trial.max_latency_s
        if self.rollout != trial.rollout:
            return
        is_shed = trial.is_last_stage and isinstance(result, Failure) and result in SHED
        if isinstance(result, Response):
            self.served, self.slow = self.served + 1, self.slow + is_slow
        elif result and result.is_fault and not is_shed:
            self.failed += 1
        elif is_slow and (result is None or is_shed or result.code is Code.DEADLINE_EXCEEDED):
            self.slow, self.given_up = self.slow + 1, self.given_up + 1


def choose(weights: Mapping[T, float], key: object = None) -> T:
    """The same key gets the same choice in every process, for as long as the weights stay the same."""
    chance = random.Random(hashlib.sha256(repr(key).encode()).digest()) if key else random
    return chance.choices(list(weights), list(weights.values()))[0]
