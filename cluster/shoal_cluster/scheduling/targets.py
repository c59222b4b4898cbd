"""What a router knows of each instance, and which instance gets the next batch."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from shoal_cluster.scheduling.liveness import Liveness
from shoal_cluster.scheduling.messages import Message
from shoal_cluster.scheduling.scheduler import Batch, PendingRequest

_MAX_UNSTARTED = 3
_SHORTLIST = 16
_SLOW_FACTOR = 2
_SLOW_MARGIN_S = 0.002
_ROUND_TRIP_LIFETIME_S = 2


@dataclass(slots=True, eq=False)
class Target:
    """An instance to which this router has an open link."""

    name: str
    send: Callable[[Message], None]
    local: bool
    liveness: Liveness
    policy: str
    batches: dict[int, Batch] = field(default_factory=dict)
    streams: dict[int, Batch] = field(default_factory=dict)
    """The batches that a decoupled model has returned from, but for which it may still send responses."""
    draining: bool = False
    silent: bool = False
    """Whether it has failed to answer a ping."""
    shared: bool = False
    """Whether other routers have been sending it batches too."""
    load: int = 0
    """0 if it is idle and local, 1 if it is idle, 2 if it has one batch, and 3 if it has more."""
    round_trip_s: float = 0
    """How long its recent batches took to come back."""
    answered_at: float = -math.inf

    @property
    def usable(self) -> bool:
        return not self.draining and not self.silent

    def work(self) -> list[Batch]:
        return [*self.streams.values(), *self.batches.values()]

    def suits(self, pending: PendingRequest) -> bool:
        return pending.policies is None or self.policy in pending.policies

    def record_round_trip(self, seconds: float, now: float) -> None:
        recent = now < self.answered_at + _ROUND_TRIP_LIFETIME_S
        self.round_trip_s = (self.round_trip_s + seconds) / 2 if recent else seconds
        self.answered_at = now

    def can_stage(self, level: int, full: bool) -> bool:
        """Says whether a batch gains by waiting at this busy instance rather than in the router's queue."""
        unstarted = [batch.level for batch in self.batches.values() if not batch.started]
        if unstarted:
            return level < min(unstarted) and len(unstarted) < _MAX_UNSTARTED
        # A batch that is not full grows by waiting in the router, unless another router would take its turn.
        return full or self.shared or all(level < batch.level for batch in self.batches.values())


class Targets(dict[str, Target]):
    """A model's instances by name, grouped by load so that choosing one does not depend on their number."""

    def __init__(self) -> None:
        self._by_load: list[OrderedDict[Target, None]] = [OrderedDict() for _ in range(4)]

    def add(self, target: Target) -> None:
        self[target.name] = target
        self.update_load(target)

    def remove(self, name: str) -> Target:
        target = self.pop(name)
        del self._by_load[target.load][target]
        return target

    def update_load(self, target: Target) -> None:
        """Moves an instance whose batches have changed to the end of its group."""
        self._by_load[target.load].pop(target, None)
        target.load = min(len(target.batches), 2) + 1 if target.batches or not target.local else 0
        self._by_load[target.load][target] = None

    def shortlist(self, pending: PendingRequest) -> list[Target]:
        """Returns some usable instances that could run a request, least loaded first. It is empty only if none can."""
        found = []
        for target in itertools.chain(*self._by_load):
            if not target.draining and not target.silent and target.suits(pending):
                found.append(target)
                if len(found) == _SHORTLIST:
                    break
        return found


def best(candidates: list[Target], now: float) -> Target:
    """Picks the least busy instance. Ties go to one that is not slow, then to a local one, then to the longest idle."""
    if len(candidates) == 1:
        return candidates[0]
    # An old round trip is ignored, so that a slow instance gets another chance.
    recent = {t: t.round_trip_s for t in candidates if now < t.answered_at + _ROUND_TRIP_LIFETIME_S}
    slow_s = min(recent.values(), default=0) * _SLOW_FACTOR + _SLOW_MARGIN_S
    return min(candidates, key=lambda t: (len(t.batches), recent.get(t, 0) > slow_s, not t.local, t.answered_at))
