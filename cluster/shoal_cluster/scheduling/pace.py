"""Decides how much of a batch an instance runs at once, so that priority and weights hold in time.

While more urgent traffic has been seen lately, less urgent work runs in *slices* that fit the model's bound. Tenants of
one level get slices in turn. Neither is done where a smaller batch would take about as long as the whole.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from shoal_cluster.core.tenants import Tenant, name_of
from shoal_cluster.scheduling.costs import Costs
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.shares import Shares

Party: TypeAlias = tuple[int, Tenant | None]
"""A priority level and a tenant."""
TenantCosts: TypeAlias = dict[str, tuple[float, int]]
"""The seconds and the rows of each tenant's work, by its name."""

LATELY_S = 60
NEGLIGIBLE_S = 0.002
_SLICING_FOR_S = 2
_COMES_BACK_S = 0.05  # A client that sends one request after another is back this soon after an answer.
_MAX_PARTIES = 1024
_MIN_REFUSING_S = 1
_REFUSING_FACTOR = 10
_BEYOND_LEAST = 1.25
_ROUNDING_FACTOR = 1.15  # A slice is rounded down to whole rows, and should still take about the bound.
_RIDING_FACTOR = 1.1
_OVERHEAD_S = 0.0003  # This is roughly what a slice costs the server itself.
_WASTED_SHARE = 0.125


class Work(NamedTuple):
    """The rows of one request that have yet to run."""

    level: int
    tenant: Tenant | None
    rows: int
    size: float
    is_divisible: bool = False

    @property
    def party(self) -> Party:
        return self.level, self.tenant

    def first(self, rows: int) -> "Work":
        return self._replace(rows=rows, size=self.size * rows / self.rows)

    @property
    def least(self) -> "Work":
        return self.first(1) if self.is_divisible else self


class Urgency:
    """The most urgent level that has been seen lately. Routers carry it from one instance to the others."""

    def __init__(self) -> None:
        self.level = 0
        self.until = -math.inf

    def note(self, level: int, for_s: float, now: float) -> None:
        if level < self.level or now >= self.until:
            self.level, self.until = level, now + for_s
        elif level == self.level:
            self.until = max(self.until, now + for_s)

    def news(self, now: float) -> tuple[int, int] | None:
        """The time that is left is understated, so that news which goes round dies out."""
        return (self.level, int(self.until - now) - 1) if now + 1 < self.until else None


class Pace:
    """What one instance has seen of its parties, and of the times of their batches."""

    def __init__(self, policy: BatchPolicy) -> None:
        self.shares = Shares()
        self.urgency = Urgency()
        self._policy = policy
        self._overall = Costs()
        self._costs: OrderedDict[Party, Costs] = OrderedDict()
        self._served: dict[Party, float] = {}
        self._latest: Party | None = None
        self._contested_until = self._slicing_until = self._quick_until = -math.inf
        self._refusing_since: float | None = None
        self._has_tenants = False
        self._unreported: TenantCosts = {}

    def note(self, level: int, tenant: Tenant | None, now: float) -> None:
        """Takes the party of a request that has arrived."""
        self.urgency.note(level, LATELY_S, now)
        if tenant or self._latest not in (None, (level, tenant)):
            self._contested_until = now + LATELY_S
            self._has_tenants |= bool(tenant)
        self._latest = level, tenant

    def hear(self, level: int, for_s: float, now: float) -> None:
        """Takes another instance's urgency."""
        self.urgency.note(level, for_s, now)
        if self._latest and level < self._latest[0]:
            self._contested_until = max(self._contested_until, now + for_s)

    def is_contested(self, now: float) -> bool:
        """Says whether batches must go through `cut` and `record`."""
        return now < self._contested_until

    def is_slicing(self, now: float) -> bool:
        """The few slices that show a model's time to be fixed do not count."""
        return now < self._slicing_until and not self._overall.is_flat()

    def is_behind(self, level: int, now: float) -> bool:
        return level > self.urgency.level and now < self.urgency.until

    def cannot_finish(self, work: Work, by: float, now: float) -> bool:
        """A tenant is judged by its own runs. A refusal teaches nothing, so one request runs after a while of them."""
        costs = self._costs.get(work.party, Costs()) if work.tenant else self._overall
        costs.expire(now)
        least_s = costs.least_seconds(work.size)
        if now < self._quick_until or not least_s or now + least_s <= by:
            return False
        if self._refusing_since is None or now > self._refusing_since + LATELY_S:
            self._refusing_since = now
        if now < self._refusing_since + max(_MIN_REFUSING_S, _REFUSING_FACTOR * least_s):
            return True
        self._refusing_since = None
        return False

    def cut(self, batch: Sequence[Work], now: float) -> list[int]:
        """Takes a batch in the order of entitlement. Returns how many rows of each of its first requests run now."""
        self._overall.expire(now)
        lead = batch[0]
        costs, level = self._costs_of(lead.party, now), lead.level
        own = sum(work.size for work in batch if work.party == lead.party)
        room = min(self._room_by_priority(lead, own, now), self._room_by_share(batch, own, now))
        counts: list[int] = []
        size = 0.0
        for work in batch:
            if work.level > level:  # Less urgent work comes along only as far as that costs next to nothing.
                level, allowed_s = work.level, costs.seconds(size) * _RIDING_FACTOR + NEGLIGIBLE_S
                room = min(room, self._room_for_riders(work, allowed_s, now))
            fitting = int(max(min((room - size) * work.rows / work.size + 1e-6, work.rows), 0))
            rows = fitting if work.is_divisible or fitting == work.rows else 0
            if not (rows := rows or (0 if counts else work.least.rows)):
                break
            counts.append(rows)
            size += work.first(rows).size
            if rows < work.rows:
                break
        if sum(counts) == sum(work.rows for work in batch):
            return counts
        self._slicing_until = now + _SLICING_FOR_S
        return self._as_preferred(batch, counts) if self.is_behind(lead.level, now) else counts

    def record_quick(self, now: float) -> None:
        """Takes a batch whose time was too short to be worth measuring."""
        self._quick_until = now + LATELY_S

    def record(self, batch: Sequence[Work], seconds: float, now: float) -> None:
        """Learns from a batch that has run, and charges its tenants."""
        sizes: dict[Party, float] = {}
        rows: Counter[Party] = Counter()
        for work in batch:
            sizes[work.party] = sizes.get(work.party, 0) + work.size
            rows[work.party] += work.rows
        parts, size = self._parts_of(sizes, seconds, now), sum(sizes.values())
        self._overall.record(size, seconds, now)
        for party, part in parts.items():
            own = self._costs[party] = self._costs.pop(party, Costs())
            if len(sizes) == 1:  # Another party's rows may cost more or less than its own.
                own.record(size, seconds, now)
            self._served[party] = now
            self.charge(party, seconds * part / sum(parts.values()), rows[party])
        while len(self._costs) > _MAX_PARTIES:
            del self._served[self._costs.popitem(last=False)[0]]

    def charge(self, party: Party, seconds: float, rows: int = 0) -> None:
        if self._has_tenants:
            name = name_of(party[1])
            self.shares.charge(*party, seconds)
            self.shares.learn(name, seconds, rows)
            earlier_s, earlier_rows = self._unreported.get(name, (0, 0))
            self._unreported[name] = earlier_s + seconds, earlier_rows + rows

    def take_costs(self) -> TenantCosts:
        """Returns what has been charged since the last call."""
        costs, self._unreported = self._unreported, {}
        return costs

    def _costs_of(self, party: Party, now: float) -> Costs:
        if own := self._costs.get(party):
            own.expire(now)
        return own or self._overall

    def _size_within(self, seconds: float, lead: Work, own: float, now: float) -> float:
        """Beyond the size of the lead's `own` party, a batch has others' rows."""
        room = self._costs_of(lead.party, now).size_within(seconds)
        return room if room < own else max(own, self._overall.size_within(seconds))

    def _room_for_riders(self, first: Work, seconds: float, now: float) -> float:
        """A party that nearly always rides along has had few batches of its own, so shared ones must tell the rest."""
        costs = self._costs_of(first.party, now)
        room = costs.size_within(seconds)
        return max(room, self._overall.size_within(seconds)) if costs.slowest_seconds() <= seconds else room

    def _room_by_priority(self, lead: Work, own: float, now: float) -> float:
        if not self.is_behind(lead.level, now):
            return math.inf
        least_s = self._costs_of(lead.party, now).seconds(lead.least.size)
        limit_s = max(_ROUNDING_FACTOR * self._policy.max_wait_s, _BEYOND_LEAST * least_s)
        return self._size_within(limit_s, lead, own, now)

    def _room_by_share(self, batch: Sequence[Work], own: float, now: float) -> float:
        """A turn lasts for the bound, or for a least piece if its tenant only fills in for one that is due."""
        lead, due = batch[0], self.shares.due
        served = {tenant: at for (level, tenant), at in self._served.items() if level == lead.level}
        rivals = {tenant for tenant, at in served.items() if now < at + LATELY_S}
        if not (rivals := (rivals | {work.tenant for work in batch if work.level == lead.level}) - {lead.tenant}):
            return math.inf
        costs, least = self._costs_of(lead.party, now), lead.least.size
        if trial := self._trial_size(costs, least, own):
            return trial
        worthwhile_s = (min(costs.fixed_seconds(), self._overall.quickest_seconds()) + _OVERHEAD_S) / _WASTED_SHARE
        if costs.seconds(own) < worthwhile_s:
            return self._size_within(worthwhile_s, lead, own, now)
        expected = (tenant for tenant in rivals if now < served.get(tenant, -math.inf) + _COMES_BACK_S)
        only_fills_in = any(due(lead.level, tenant) < due(*lead.party) for tenant in expected)
        # With half left waiting, clients that send one request after another are back before their tenant's turn ends.
        turn = 0 if only_fills_in else min(own / 2, costs.size_within(self._policy.max_wait_s))
        return min(own, max(turn, costs.size_within(worthwhile_s)))

    def _trial_size(self, costs: Costs, least: float, own: float) -> float:
        """Only a party's own batches, of two sizes, show how much of their time is fixed. Returns 0 if it is known."""
        if own == least:
            return 0 if self._overall.is_sure_of(least) else least
        if costs is self._overall or not costs.is_sure_of(least):
            return least
        return min(own, 4 * least) if len(costs) == 1 and own >= 2 * least else 0

    def _as_preferred(self, batch: Sequence[Work], counts: list[int]) -> list[int]:
        """Shortens a slice to the largest preferred size within it, if its requests allow that."""
        left, shorter = max((size for size in self._policy.preferred if size <= sum(counts)), default=0), []
        for work, rows in zip(batch, counts, strict=False):
            if left and rows > left and not work.is_divisible:
                return counts
            if left:
                shorter.append(min(rows, left))
                left -= shorter[-1]
        return shorter or counts

    def _parts_of(self, sizes: dict[Party, float], seconds: float, now: float) -> dict[Party, float]:
        """A shared batch is charged by each party's own time if those add up to it, and otherwise by size."""
        if len(sizes) == 1:
            return sizes
        alone = {party: self._costs_of(party, now).seconds(size) for party, size in sizes.items()}
        return alone if all(alone.values()) and sum(alone.values()) <= _BEYOND_LEAST * seconds else sizes
