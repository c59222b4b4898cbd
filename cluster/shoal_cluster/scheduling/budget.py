"""The one budget for all that a router holds in memory for its clients, and the accounts that draw on it.

Each model's waiting requests have an account, in whichever queue they wait. So have the unread replies, and the kept
responses of keyed streams. An account has a limit of its own. When the budget is full, the largest account gives way.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from shoal_cluster.core.tenants import Tenant, weight_of

Evict: TypeAlias = Callable[[Any, float], object]
"""Takes a waiting request and the time, and refuses the request."""


class Charged(Protocol):
    """What an account knows of a waiting request."""

    level: int
    size_bytes: int
    sender: Hashable
    tenant: Tenant | None

    @property
    def is_evictable(self) -> bool: ...


class MemoryBudget:
    """Its limit is what one model's requests and the unread replies may take together."""

    def __init__(self, model_bytes: int, reply_bytes: int = 0) -> None:
        self.limit_bytes = model_bytes + reply_bytes
        self.used_bytes = 0
        self.on_excess: Callable[[], object] = lambda: None
        """Must have `trim` called soon. What has been computed cannot be refused, so it may pass the limit."""
        self.accounts: weakref.WeakKeyDictionary[Account, None] = weakref.WeakKeyDictionary()
        self._model_bytes = model_bytes
        self._models: weakref.WeakValueDictionary[str, RequestAccount] = weakref.WeakValueDictionary()
        self.replies = Account(self, reply_bytes)

    def for_model(self, model: str) -> "RequestAccount":
        if (account := self._models.get(model)) is None:
            account = self._models[model] = RequestAccount(self, self._model_bytes)
        return account

    def trim(self, now: float, wanted_bytes: int = 0, spared_bytes: int = 0) -> None:
        """Frees `wanted_bytes` beyond any excess, but only from accounts that hold more than `spared_bytes`."""
        while self.used_bytes + wanted_bytes > self.limit_bytes:
            larger = [account for account in self.accounts if account.used_bytes > spared_bytes]
            larger.sort(key=lambda account: -account.used_bytes)
            if not any(account.shed(now) for account in larger):
                return


class Account:
    """A part of the budget. This plain kind never gives way, so its holder must keep it within its limit."""

    def __init__(self, budget: MemoryBudget, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self._budget = budget
        budget.accounts[self] = None

    def add(self, size_bytes: int) -> None:
        """A negative size gives bytes back."""
        budget = self._budget
        self.used_bytes += size_bytes
        budget.used_bytes += size_bytes
        if budget.used_bytes > budget.limit_bytes and size_bytes > 0:
            budget.on_excess()

    def shed(self, now: float) -> bool:
        """Frees something for the sake of other accounts, and says whether it could."""
        return False


@dataclass(slots=True)
class _Holding:
    """What one sender has waiting at one level, oldest first."""

    tenant: Tenant | None
    entries: dict[Charged, Evict] = field(default_factory=dict)
    size_bytes: int = 0

    def newest(self) -> Iterator[Charged]:
        return (entry for entry in reversed(self.entries) if entry.is_evictable)


class RequestAccount(Account):
    """The waiting requests of one model, which are shared by priority, by tenants' weights, and among connections."""

    def __init__(self, budget: MemoryBudget, limit_bytes: int) -> None:
        super().__init__(budget, limit_bytes)
        self._by_level: dict[int, dict[Hashable, _Holding]] = {}

    def fits(self, size_bytes: int) -> bool:
        """An empty account takes a request of any size."""
        return not (self.used_bytes and size_bytes) or self._lacking_bytes(size_bytes) <= 0

    def charge(self, entry: Charged, evict: Evict) -> None:
        if (holdings := self._by_level.get(entry.level)) is None:
            holdings = self._by_level[entry.level] = {}
        if (holding := holdings.get(key := _holder_of(entry))) is None:
            holding = holdings[key] = _Holding(entry.tenant)
        holding.entries[entry] = evict
        holding.size_bytes += entry.size_bytes
        self.used_bytes += entry.size_bytes
        self._budget.used_bytes += entry.size_bytes

    def release(self, entry: Charged) -> None:
        holdings = self._by_level[entry.level]
        holding = holdings[key := _holder_of(entry)]
        del holding.entries[entry]
        holding.size_bytes -= entry.size_bytes
        if not holding.entries:
            del holdings[key]
            if not holdings:
                del self._by_level[entry.level]
        self.used_bytes -= entry.size_bytes
        self._budget.used_bytes -= entry.size_bytes

    def make_room(self, wanted: Charged, now: float) -> None:
        """Evicts others so that one more request fits, if they are entitled to less."""
        if self.used_bytes + wanted.size_bytes <= self.limit_bytes:
            self._budget.trim(now, wanted.size_bytes, self.used_bytes + wanted.size_bytes)
        if not self.fits(wanted.size_bytes):
            for entry in self._to_evict(wanted):
                self._evict(entry, now)

    def shed(self, now: float) -> bool:
        if entry := next(self._less_urgent_than(-1), None):
            self._evict(entry, now)
        return entry is not None

    def _lacking_bytes(self, size_bytes: int) -> int:
        budget = self._budget
        return size_bytes + max(self.used_bytes - self.limit_bytes, budget.used_bytes - budget.limit_bytes)

    def _less_urgent_than(self, level: int) -> Iterator[Charged]:
        """Yields the least urgent first, and within a level those of whoever holds the most."""
        for other in sorted((other for other in self._by_level if other > level), reverse=True):
            for holding in self._greediest_first(other):
                yield from holding.newest()

    def _held_by_tenants(self, level: int) -> Counter[Tenant | None]:
        held: Counter[Tenant | None] = Counter()
        for holding in self._by_level.get(level, {}).values():
            held[holding.tenant] += holding.size_bytes
        return held

    def _greediest_first(self, level: int) -> list[_Holding]:
        held, holdings = self._held_by_tenants(level), self._by_level.get(level, {}).values()
        return sorted(holdings, key=lambda h: (held[h.tenant] / weight_of(h.tenant), h.size_bytes), reverse=True)

    def _beyond_share(self, wanted: Charged) -> Iterator[Charged]:
        """Yields requests of the tenant, or else of the sender, that holds the most, while that stays so."""
        if not (holdings := self._greediest_first(wanted.level)):
            return
        greedy = holdings[0]
        if greedy.tenant == wanted.tenant:
            own = self._by_level[wanted.level].get(_holder_of(wanted), _Holding(None))
            excess_bytes: float = greedy.size_bytes - own.size_bytes - wanted.size_bytes
            entries = greedy.newest()
        else:
            held, ratio = self._held_by_tenants(wanted.level), weight_of(greedy.tenant) / weight_of(wanted.tenant)
            excess_bytes = held[greedy.tenant] - ratio * (held[wanted.tenant] + wanted.size_bytes)
            entries = itertools.chain.from_iterable(h.newest() for h in holdings if h.tenant == greedy.tenant)
        for entry in entries:
            excess_bytes -= entry.size_bytes
            if excess_bytes < 0:
                return
            yield entry

    def _to_evict(self, wanted: Charged) -> list[Charged]:
        """Returns the requests whose bytes would make room for one more, or none if they would not."""
        evicted, lacking_bytes = [], min(self._lacking_bytes(wanted.size_bytes), self.used_bytes)
        for entry in itertools.chain(self._less_urgent_than(wanted.level), self._beyond_share(wanted)):
            evicted.append(entry)
            lacking_bytes -= entry.size_bytes
            if lacking_bytes <= 0:
                return evicted
        return []

    def _evict(self, entry: Charged, now: float) -> None:
        holding = self._by_level.get(entry.level, {}).get(_holder_of(entry))
        if holding and entry in holding.entries:  # It may have gone with an earlier step.
            holding.entries[entry](entry, now)


def _holder_of(entry: Charged) -> Hashable:
    """A proxy's connection may bring the requests of several tenants."""
    return (entry.tenant, entry.sender) if entry.tenant else entry.sender
