"""Shares a model's time among the tenants of each priority level, by weight.

A tenant's *due time* is the time that it has been charged, divided by its weight, and the earliest goes next. A tenant
that has been away is owed only a little, so what it has left stays with those who used it.
"""

import heapq
import operator
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from shoal_cluster.core.tenants import Tenant, name_of, weight_of

_MAX_OWED_S = 1
_MAX_LEVELS = 64
_REMEMBERED_ROWS = 32
_GUESSED_ROW_S = 0.001


@dataclass(slots=True)
class _Level:
    """The due times of one level's tenants."""

    due: dict[str, float] = field(default_factory=dict)
    clock: float = 0
    """The latest due time at which a tenant has been served."""


class Shares:
    """What each tenant has had of one model, and what its rows cost."""

    def __init__(self) -> None:
        self._levels: OrderedDict[int, _Level] = OrderedDict()
        self._measured: dict[str, tuple[float, float]] = {}
        """The seconds and the rows of each tenant's recent work."""

    def due(self, level: int, tenant: Tenant | None) -> float:
        if (own := self._levels.get(level)) is None:
            return 0
        return max(own.due.get(name_of(tenant), 0), own.clock - _MAX_OWED_S / weight_of(tenant))

    def charge(self, level: int, tenant: Tenant | None, seconds: float) -> None:
        due = self.due(level, tenant)
        own = self._levels[level] = self._levels.pop(level, _Level())
        own.clock = max(own.clock, due)
        own.due[name_of(tenant)] = due + seconds / weight_of(tenant)
        if len(self._levels) > _MAX_LEVELS:
            self._levels.popitem(last=False)

    def learn(self, name: str, seconds: float, rows: int) -> None:
        earlier_s, earlier_rows = self._measured.get(name, (0, 0))
        kept = _REMEMBERED_ROWS / (_REMEMBERED_ROWS + rows)
        self._measured[name] = kept * earlier_s + seconds, kept * earlier_rows + rows

    def row_seconds(self, tenant: Tenant | None) -> float:
        seconds, rows = self._measured.get(name_of(tenant), (0, 0))
        return seconds / rows if seconds and rows else _GUESSED_ROW_S


class Shared(Protocol):
    """What a fair line knows of a waiting request."""

    rows: int
    tenant: Tenant | None


T = TypeVar("T", bound=Shared)


class FairLine(Generic[T]):
    """The entries of one level, in the order in which their tenants are due. It stands in for an OrderedDict."""

    def __init__(self, shares: Shares, level: int) -> None:
        self._shares = shares
        self._level = level
        self.by_tenant: dict[Tenant | None, OrderedDict[T, None]] = {}

    def __bool__(self) -> bool:
        return bool(self.by_tenant)

    def __setitem__(self, entry: T, value: None) -> None:
        self.by_tenant.setdefault(entry.tenant, OrderedDict())[entry] = value

    def __delitem__(self, entry: T) -> None:
        own = self.by_tenant[entry.tenant]
        del own[entry]
        if not own:
            del self.by_tenant[entry.tenant]

    def move_to_end(self, entry: T, last: bool) -> None:
        self.by_tenant[entry.tenant].move_to_end(entry, last)

    def longest(self) -> tuple[Tenant | None, OrderedDict[T, None]]:
        """Returns the tenant that has the most entries for its weight, and those entries."""
        return max(self.by_tenant.items(), key=lambda item: len(item[1]) / weight_of(item[0]))

    def __iter__(self) -> Iterator[T]:
        if len(self.by_tenant) == 1:
            return iter(*self.by_tenant.values())
        merged = heapq.merge(*map(self._with_due_times, self.by_tenant), key=operator.itemgetter(0))
        return (entry for _, entry in merged)

    def _with_due_times(self, tenant: Tenant | None) -> Iterator[tuple[float, T]]:
        due, per_row = self._shares.due(self._level, tenant), self._shares.row_seconds(tenant) / weight_of(tenant)
        for entry in self.by_tenant[tenant]:
            yield due, entry
            due += entry.rows * per_row
