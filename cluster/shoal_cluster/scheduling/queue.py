"""The queue under the dynamic, sequence and ensemble schedulers.

`PriorityQueue` has the rules for priority, ageing and tenants' turns. `RequestQueue` adds those for bounds, timeouts
and cancellation.
"""

import enum
import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, TypeAlias, TypeVar

import msgspec

from shoal_cluster.core.errors import Code
from shoal_cluster.core.request import Failure
from shoal_cluster.core.tenants import Tenant, weight_of
from shoal_cluster.scheduling.budget import RequestAccount
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.shares import FairLine, Shares
from shoal_cluster.scheduling.timers import Timers

TIMED_OUT = Failure(Code.UNAVAILABLE, "Request timeout expired")
DEADLINE_PASSED = Failure(Code.DEADLINE_EXCEEDED, "the deadline passed before the request could start")
TOO_LATE = Failure(
    Code.DEADLINE_EXCEEDED, "the request was not run, as the model takes longer than its deadline allows"
)
LEVEL_FULL = Failure(Code.UNAVAILABLE, "Exceeds maximum queue size; retry later or raise max_queue_size")
MEMORY_FULL = Failure(Code.UNAVAILABLE, "Exceeds maximum queue size; retry later or raise --max-queue-bytes")
SHED = (TIMED_OUT, LEVEL_FULL, MEMORY_FULL)


class Phase(enum.IntEnum):
    """How far a request has come. One whose instance dies goes back to QUEUED."""

    QUEUED = enum.auto()
    """It can be chosen for a batch."""
    HELD = enum.auto()
    """It waits elsewhere, at a busy instance or in its sequence. The bounds and its timeout still apply."""
    RUNNING = enum.auto()
    DONE = enum.auto()


_QUEUED, _HELD = Phase.QUEUED, Phase.HELD


class Entry(msgspec.Struct, eq=False):
    """What the queue knows of a request. Only the queue may change it while the request is queued."""

    rows: int = 1
    layout: Hashable = None
    """Entries with equal layouts can share a batch."""
    level: int = 0
    """The priority level. Lower levels are more urgent."""
    arrived: float = 0
    size_bytes: int = 0
    deadline: float = math.inf
    """When the sender stops waiting."""
    expires: float = math.inf
    """When the queue timeout ends."""
    delayed: bool = False
    """Whether it has timed out under the DELAY action, which puts it behind the others of its level."""
    alone: bool = False
    """Whether it must run in a batch of its own."""
    phase: Phase = Phase.DONE
    sender: Hashable = None
    tenant: Tenant | None = None

    @property
    def is_evictable(self) -> bool:
        """Whether it can be refused at once, which it cannot if an instance has it."""
        return self.phase is _QUEUED


T = TypeVar("T", bound=Entry)
_ByRank: TypeAlias = dict[int, OrderedDict[T, None] | FairLine[T]]
"""The line of each rank, which is twice the level, plus one for a delayed entry."""


class PriorityQueue(Generic[T]):
    """Keeps entries in order of urgency, both overall and within each layout."""

    def __init__(self, policy: BatchPolicy, shares: Shares | None = None) -> None:
        self.policy = policy
        self.shares = shares or Shares()
        self.has_tenants = False
        self.rows = 0
        self._all: _ByRank[T] = {}
        self._by_layout: dict[Hashable, _ByRank[T]] = {}

    def add(self, entry: T, *, front: bool = False) -> None:
        if entry.tenant and not self.has_tenants:
            self._make_fair()
        rank = 2 * entry.level + entry.delayed
        same_layout = self._by_layout.get(entry.layout)
        if same_layout is None:
            same_layout = self._by_layout[entry.layout] = {}
        for ranks in (self._all, same_layout):
            entries = ranks.get(rank)
            if entries is None:
                entries = ranks[rank] = FairLine(self.shares, entry.level) if self.has_tenants else OrderedDict()
            entries[entry] = None
            if front:
                entries.move_to_end(entry, last=False)
        self.rows += entry.rows

    def remove(self, entry: T) -> None:
        rank = 2 * entry.level + entry.delayed
        same_layout = self._by_layout[entry.layout]
        for ranks in (self._all, same_layout):
            entries = ranks[rank]
            del entries[entry]
            if not entries:
                del ranks[rank]
        if not same_layout:
            del self._by_layout[entry.layout]
        self.rows -= entry.rows

    def most_urgent(self) -> T:
        return next(iter(self._in_order(self._all)))

    def least_urgent(self) -> T:
        """Returns the newest entry of the last level. Among tenants, it is that of the one furthest over its share."""
        line = self._all[max(self._all)]
        return next(reversed(line.longest()[1] if isinstance(line, FairLine) else line))

    def in_order(self) -> Iterable[T]:
        return self._in_order(self._all)

    def with_layout(self, layout: Hashable) -> Iterable[T]:
        """Returns the entries of one layout, most urgent first."""
        return self._in_order(self._by_layout[layout])

    def layouts(self) -> Iterable[Hashable]:
        return self._by_layout

    def heads(self) -> list[T]:
        """Returns the most urgent entry of each layout, most urgent first."""
        return sorted((next(iter(self._in_order(ranks))) for ranks in self._by_layout.values()), key=self._urgency)

    def firsts(self) -> list[T]:
        """Returns the first entry of each tenant at each level, most urgent first."""
        lines: list[OrderedDict[T, None]] = []
        for line in self._all.values():
            lines += line.by_tenant.values() if isinstance(line, FairLine) else [line]
        return sorted((next(iter(line)) for line in lines), key=self._urgency)

    def next_tenant_after(self, head: T) -> Iterable[T]:
        """Returns the entries, of the head's level and layout, of the other tenant that is due first."""
        line = self._by_layout[head.layout][2 * head.level + head.delayed]
        if not isinstance(line, FairLine) or len(line.by_tenant) == 1:
            return ()
        others = (tenant for tenant in line.by_tenant if tenant != head.tenant)
        return line.by_tenant[min(others, key=lambda tenant: self.shares.due(head.level, tenant))]

    def _make_fair(self) -> None:
        """Plain lines are quicker, and serve until the first tenant's request comes."""
        self.has_tenants, entries = True, list(self.in_order())
        self.rows, self._all, self._by_layout = 0, {}, {}
        for entry in entries:
            self.add(entry)

    def _in_order(self, ranks: _ByRank[T]) -> Iterable[T]:
        if len(ranks) == 1:
            return next(iter(ranks.values()))
        return heapq.merge(*ranks.values(), key=self._urgency)

    def _urgency(self, entry: T) -> tuple[float, bool, float]:
        return self.policy.urgency(entry.level, entry.arrived, entry.delayed)


class RequestQueue(PriorityQueue[T]):
    """A priority queue that also bounds and times out the requests that have not started.

    Requests enter with `put` and change their phase with `move`. Cancelling a request is moving it to DONE, which
    frees its place, its bytes and its timer at once.
    """

    def __init__(self, policy: BatchPolicy, account: RequestAccount, evict: Callable[[T, float], object]) -> None:
        """`evict` must refuse a request as the queue is full. Any queue that shares the account may have it called."""
        super().__init__(policy)
        self.account = account
        self._evict = evict
        self._timers: Timers[T] = Timers()
        self.depths: dict[int, int] = {}
        """How many requests wait at each level."""

    def refusal(self, level: int, size_bytes: int) -> Failure | None:
        """Says why a request does not fit, if it does not."""
        if 0 < self.policy.for_level(level).max_size <= self.depths.get(level, 0):
            return LEVEL_FULL
        return None if self.account.fits(size_bytes) else MEMORY_FULL

    def make_room(self, entry: Entry, now: float) -> None:
        """Evicts requests that are entitled to less than one that does not fit."""
        if self.refusal(entry.level, entry.size_bytes) is LEVEL_FULL and (other := self._furthest_over_share(entry)):
            self._evict(other, now)
        if self.refusal(entry.level, entry.size_bytes) is MEMORY_FULL:
            self.account.make_room(entry, now)

    def put(self, entry: T, timeout_s: float, phase: Phase = Phase.QUEUED) -> None:
        """Takes a request for which there is no `refusal`. `timeout_s` is the sender's own, or 0."""
        entry.expires = entry.arrived + self.policy.for_level(entry.level).timeout_for(timeout_s)
        self.move(entry, phase)

    def move(self, entry: T, phase: Phase, *, front: bool = False) -> None:
        """Changes a request's phase. Nothing else does, so the counts always agree with the phases."""
        before, entry.phase = entry.phase, phase
        if before > _HELD and phase > _HELD:  # The bounds count only requests that are waiting.
            return
        if before is _QUEUED:
            self.remove(entry)
            if self.has_tenants and phase is not Phase.DONE:
                self.shares.charge(entry.level, entry.tenant, entry.rows * self.shares.row_seconds(entry.tenant))
        if phase is _QUEUED:
            self.add(entry, front=front)
        if before > _HELD:
            self.account.charge(entry, self._evict)
            self.depths[entry.level] = self.depths.get(entry.level, 0) + 1
            if entry.expires != math.inf or entry.deadline != math.inf:
                self._timers.set(entry, min(entry.expires, entry.deadline))
        elif phase > _HELD:
            self.account.release(entry)
            if others := self.depths.pop(entry.level) - 1:
                self.depths[entry.level] = others
            self._timers.clear(entry)

    def next_timeout(self) -> float:
        return self._timers.earliest()

    def timed_out(self, now: float) -> Iterator[tuple[T, Failure]]:
        """Yields each request that has waited too long, once, with the failure that the caller should give it."""
        for entry in self._timers.pop_due(now):
            if now >= entry.deadline:
                yield entry, DEADLINE_PASSED
            elif self.policy.for_level(entry.level).delay_on_timeout:
                self._delay(entry)
            else:
                yield entry, TIMED_OUT

    def survives(self, entry: T, until: float) -> bool:
        """Says whether a request may still be waiting at a given time."""
        delays = self.policy.for_level(entry.level).delay_on_timeout
        return entry.deadline >= until and (entry.expires >= until or delays)

    def _furthest_over_share(self, entry: Entry) -> T | None:
        """Returns the newest request of the tenant that has the most at a level, if `entry`'s would have less."""
        line = self._all.get(2 * entry.level)
        if not isinstance(line, FairLine):
            return None
        tenant, entries = line.longest()
        own = len(line.by_tenant.get(entry.tenant, ())) + 1
        if len(entries) / weight_of(tenant) <= own / weight_of(entry.tenant):
            return None
        return next((other for other in reversed(entries) if other.is_evictable), None)

    def _delay(self, entry: T) -> None:
        """Puts a request behind the unexpired ones of its level. A request that is held keeps its place."""
        entry.expires = math.inf
        self._timers.set(entry, entry.deadline)
        if entry.phase is _QUEUED:
            self.remove(entry)
            entry.delayed = True
            self.add(entry)
