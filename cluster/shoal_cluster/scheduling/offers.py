"""Shares an instance's room among routers, so that their queues act as one.

The room is the free slots of a stateful model, or the free rows of one that streams. What does not fit stays at its
router, which tells every instance of its backlog. An instance offers what comes free to the most urgent.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from shoal_cluster.scheduling.messages import Backlog
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import Entry

_REPEAT_S = 0.5
_LIFETIME_S = 4 * _REPEAT_S  # A router that is paused must not keep its turn.


class Announcer:
    """Decides when a router tells the instances of its backlog."""

    def __init__(self) -> None:
        self._told: tuple[int, Entry | None] = (0, None)
        self.due = math.inf
        """When to repeat it."""

    def has_news(self, size: int, head: Entry | None, now: float) -> bool:
        if (size, head) == self._told and now < self.due:
            return False
        self._told = size, head
        self.due = now + _REPEAT_S if head else math.inf
        return True


def plenty(policy: BatchPolicy) -> int:
    """Returns the most rows that are ever offered. So much limits no batch, and calls for no news of either side."""
    return max(256, 4 * policy.max_rows)


def backlog_of(size: int, head: Entry | None, now: float) -> Backlog:
    return Backlog(size, head.level, now - head.arrived, head.rows) if head else Backlog()


@dataclass(slots=True, eq=False, kw_only=True)
class Bidder:
    """A router, as far as an instance knows its backlog."""

    backlog: Backlog = field(default_factory=Backlog)
    urgency: tuple[float, bool, float] = (math.inf, False, 0)
    backlog_ends: float = 0

    def note(self, backlog: Backlog, policy: BatchPolicy, now: float) -> None:
        self.backlog = backlog
        self.backlog_ends = now + _LIFETIME_S
        self.urgency = policy.urgency(backlog.level, now - backlog.waited_s)


B = TypeVar("B", bound=Bidder)


def in_line(routers: Iterable[B], now: float) -> list[B]:
    """Returns the routers that have a backlog, most urgent first."""
    waiting = (router for router in routers if router.backlog.size and now < router.backlog_ends)
    return sorted(waiting, key=lambda router: router.urgency)


def waiting_elsewhere(router: B, line: Collection[B]) -> int:
    return sum(other.backlog.size for other in line if other is not router)


def offer(router: B, line: list[B], free: int, at_a_time: int = 1) -> int:
    """While others wait, only the first in line gets anything, and little, as its next request may be less urgent."""
    is_first = bool(line) and line[0] is router
    share = min(free, max(router.backlog.rows, at_a_time)) if is_first else 0
    return max(free - waiting_elsewhere(router, line), share)
