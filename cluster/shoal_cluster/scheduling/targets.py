"""What a router knows of each instance, and which of them gets the next batch."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from shoal_cluster.scheduling.liveness import Liveness
from shoal_cluster.scheduling.messages import Message
from shoal_cluster.scheduling.ticket import Batch, Ticket

_MAX_UNSTARTED = 3
_SHORTLIST = 16
_SLOW_FACTOR = 2
_SLOW_MARGIN_S = 0.002
_PACE_LIFETIME_S = 2


@dataclass(slots=True, eq=False)
class Target:
    name: str
    send: Callable[[Message], None]
    local: bool
    liveness: Liveness
    policy: str
    batches: dict[int, Batch] = field(default_factory=dict)
    streams: dict[int, Batch] = field(default_factory=dict)
    """A decoupled model's batches that it is Done with but may still send parts of."""
    draining: bool = False
    silent: bool = False
    shared: bool = False
    line: int = 0
    pace_s: float = 0
    """How long its recent batches took to come back."""
    paced_at: float = -math.inf

    @property
    def usable(self) -> bool:
        return not self.draining and not self.silent

    def work(self) -> list[Batch]:
        return [*self.streams.values(), *self.batches.values()]

    def suits(self, ticket: Ticket) -> bool:
        return ticket.policies is None or self.policy in ticket.policies

    def record_pace(self, seconds: float, now: float) -> None:
        fresh = now < self.paced_at + _PACE_LIFETIME_S
        self.pace_s = (self.pace_s + seconds) / 2 if fresh else seconds
        self.paced_at = now

    def can_stage(self, level: int, full: bool) -> bool:
        """Whether a batch gains by waiting at this busy instance rather than in the router's queue."""
        unstarted = [batch.level for batch in self.batches.values() if not batch.started]
        if unstarted:
            return level < min(unstarted) and len(unstarted) < _MAX_UNSTARTED
        # One that is not full would grow by waiting here, unless another router's would take its turn.
        return full or self.shared or all(level < batch.level for batch in self.batches.values())


class Targets(dict[str, Target]):
    """By name. It shortlists them, so that placing a batch costs no more among a thousand than among ten."""

    def __init__(self) -> None:
        self._lines: list[OrderedDict[Target, None]] = [OrderedDict() for _ in range(4)]
        """Idle and local; idle; running one batch; with more. In each, the longest there comes first."""

    def add(self, target: Target) -> None:
        self[target.name] = target
        self.refile(target)

    def remove(self, name: str) -> Target:
        target = self.pop(name)
        del self._lines[target.line][target]
        return target

    def refile(self, target: Target) -> None:
        """Call it when its batches have changed."""
        self._lines[target.line].pop(target, None)
        target.line = min(len(target.batches), 2) + 1 if target.batches or not target.local else 0
        self._lines[target.line][target] = None

    def shortlist(self, ticket: Ticket) -> list[Target]:
        """Usable ones that could run the ticket, the most promising first. Empty only if there is none."""
        found = []
        for target in itertools.chain(*self._lines):
            if not target.draining and not target.silent and target.suits(ticket):
                found.append(target)
                if len(found) == _SHORTLIST:
                    break
        return found


def best(targets: Iterable[Target], now: float) -> Target:
    """The least busy; then one that has not been slow of late; then a local one; then the longest unused."""
    candidates = list(targets)
    if len(candidates) == 1:
        return candidates[0]
    # A pace is forgotten after a while, so a slow instance gets another chance.
    paces = {t: t.pace_s for t in candidates if now < t.paced_at + _PACE_LIFETIME_S}
    slow_s = min(paces.values(), default=0) * _SLOW_FACTOR + _SLOW_MARGIN_S
    return min(candidates, key=lambda t: (len(t.batches), paces.get(t, 0) > slow_s, not t.local, t.paced_at))
