"""What a router knows of each instance, and which instance gets the next batch."""

import itertools
import math
import zlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from shoal_cluster.scheduling.instance_link import InstanceLink
from shoal_cluster.scheduling.offers import Announcer, backlog_of
from shoal_cluster.scheduling.scheduler import PendingRequest, SentBatch

_MAX_UNSTARTED = 3
_SHORTLIST = 8
_MAX_AFFINITIES = 65_536
_SLOW_FACTOR = 2
_SLOW_MARGIN_S = 0.002
_ROUND_TRIP_LIFETIME_S = 2


@dataclass(slots=True, eq=False, kw_only=True)
class Target(InstanceLink):
    """An instance of a stateless model, while this router has an open link to it."""

    local: bool
    policy: str
    batches: dict[int, SentBatch] = field(default_factory=dict)
    streams: dict[int, SentBatch] = field(default_factory=dict)
    """The batches that a decoupled model has returned from, but for which it may still send responses."""
    draining: bool = False
    paused: bool = False
    """Whether its link is waiting for a moment without work, in order to change channels."""
    shared: bool = False
    """Whether other routers have been sending it batches too."""
    keeps_apart: bool = False
    """Whether it runs different levels and tenants apart, and so must have some of each to choose from."""
    failures: int = 0
    """How many of its batches in a row have failed."""
    peer_served: bool = False
    """Whether another instance has served a request that it has failed since its last success."""
    has_suspect: bool = False
    """Whether one of its batches may kill it, so that nothing should wait behind that."""
    room: float = math.inf
    """How many rows of streams it has offered."""
    opens_at_once: bool = False
    has_foreign_streams: bool = False
    knows_backlog: bool = False
    load: int = 0
    """0 if it is idle and local, 1 if it is idle, 2 if it has one batch, and 3 if it has more."""
    round_trip_s: float = 0
    """How long its recent batches took to come back."""
    answered_at: float = -math.inf

    def work(self) -> list[SentBatch]:
        return [*self.streams.values(), *self.batches.values()]

    @property
    def open_requests(self) -> int:
        return len(self.batches) + len(self.streams)

    def free_rows(self) -> float:
        return self.room - sum(batch.rows for batch in self.batches.values())

    @property
    def is_free(self) -> bool:
        """Whether a batch would not have to wait here."""
        return not self.batches or self.opens_at_once

    def suits(self, pending: PendingRequest) -> bool:
        if pending.avoid and self.name in pending.avoid:
            return False
        return pending.policies is None or self.policy in pending.policies

    def record_round_trip(self, seconds: float, now: float) -> None:
        recent = now < self.answered_at + _ROUND_TRIP_LIFETIME_S
        self.round_trip_s = (self.round_trip_s + seconds) / 2 if recent else seconds
        self.answered_at = now

    def can_stage(self, first: PendingRequest, full: bool) -> bool:
        """Says whether a batch gains by waiting at this busy instance rather than in the router's queue."""
        if self.has_suspect:
            return False
        if unstarted := [batch for batch in self.batches.values() if not batch.started]:
            if all(first.level < batch.level for batch in unstarted):
                return len(unstarted) < _MAX_UNSTARTED
            # The last place is kept for a more urgent batch.
            has_place = self.keeps_apart and len(unstarted) < _MAX_UNSTARTED - 1
            return has_place and all(batch.yields_to(first) for batch in unstarted)
        # A batch that is not full grows by waiting in the router, unless other work would take its turn.
        if full or self.shared or all(first.level < batch.level for batch in self.batches.values()):
            return True
        return self.keeps_apart and any(batch.yields_to(first) for batch in self.batches.values())


class Targets(dict[str, Target]):
    """A model's instances by name. The usable ones are grouped by load, so no choice has to visit them all."""

    def __init__(self) -> None:
        self._by_load: defaultdict[str | None, list[OrderedDict[Target, None]]] = defaultdict(
            lambda: [OrderedDict() for _ in range(4)]
        )
        """The groups of each host policy, and under None those of all policies together."""
        self._staying: Counter[str | None] = Counter()
        """How many instances are not draining, under the same keys."""
        self.busy: dict[Target, None] = {}
        """The instances that have batches, usable or not."""
        self._announcer = Announcer()
        self._affinities: OrderedDict[int, str] = OrderedDict()

    def add(self, target: Target) -> None:
        self[target.name] = target
        self._staying.update((None, target.policy))
        self.regroup(target)

    def remove(self, name: str) -> Target:
        self.set_draining(name, True)
        self.busy.pop(self[name], None)
        return self.pop(name)

    def set_draining(self, name: str, draining: bool) -> None:
        if (target := self[name]).draining != draining:
            target.draining = draining
            (self._staying.subtract if draining else self._staying.update)((None, target.policy))
            self.regroup(target)

    def pause(self, name: str, paused: bool) -> bool:
        """Holds back or resumes batches for an instance, and returns whether it has no work."""
        if (target := self.get(name)) is None:
            return True
        target.paused = paused and not target.streams  # A stream may last for any time, so it is not waited for.
        self.regroup(target)
        return not target.work()

    def regroup(self, target: Target) -> None:
        """Moves an instance to the end of the right group. Call it when its batches or its usability have changed."""
        everyone, peers = self._by_load[None], self._by_load[target.policy]
        if everyone[target.load].pop(target, True) is None:
            del peers[target.load][target]
        if target.batches:
            self.busy[target] = None
            target.load = 2 if len(target.batches) == 1 else 3
        else:
            self.busy.pop(target, None)
            target.load = 0 if target.local else 1
        if target.room and not (target.draining or target.silent or target.paused):
            everyone[target.load][target] = peers[target.load][target] = None

    def shortlist(self, pending: PendingRequest | None) -> list[Target]:
        """Returns some usable instances that can run a request, least loaded first, if there are any."""
        if pending and pending.avoid:
            return list(filter(lambda target: target.suits(pending), itertools.chain(*self._by_load[None])))
        if pending is None or (policies := pending.policies) is None:
            groups: Iterable[Iterable[Target]] = self._by_load[None]
        else:
            known = [self._by_load[policy] for policy in sorted(policies) if policy in self._by_load]
            groups = itertools.chain.from_iterable(zip(*known, strict=True))
        return list(itertools.islice(itertools.chain.from_iterable(groups), _SHORTLIST))

    def with_affinity(self, pending: PendingRequest, takers: list[Target]) -> Target:
        """Prefers the instance that has had requests which begin alike, unless it is full or far busier than others.

        For a beginning that is new here, a hash makes routers choose alike among the least busy.
        """
        least = min(target.open_requests for target in takers)
        known = self.get(self._affinities.pop(pending.affinity, ""))
        is_usable = known and known in self._by_load[None][known.load] and known.suits(pending)
        has_room = known and known.is_free and known.free_rows() >= pending.rows
        if not (known and is_usable and has_room and known.open_requests <= max(least + 2, 1.25 * least)):
            idlest = (target for target in takers if target.open_requests == least)
            known = max(idlest, key=lambda target: hash((zlib.crc32(target.name.encode()), pending.affinity)))
        self._affinities[pending.affinity] = known.name
        if len(self._affinities) > _MAX_AFFINITIES:
            self._affinities.popitem(last=False)
        return known

    def host_for_suspect(self, pending: PendingRequest) -> Target | None:
        """Every router picks the same instance, so that their suspects cannot kill several at once."""
        staying = (t for t in self.values() if t.suits(pending) and not (t.draining or t.silent))
        return max((t for t in staying if pending.rows <= t.room), key=lambda t: t.name, default=None)

    def announce(self, head: PendingRequest | None, rows: int, plenty: int, now: float) -> float:
        """Tells the instances that are short of room what waits for it. Returns when to repeat that."""
        size = min(max(rows, head.rows), plenty) if head else 0
        has_news = self._announcer.has_news(size, head, now)
        if head or has_news:
            for target in self.values():
                if has_news if target.knows_backlog else head and target.room < plenty:
                    target.knows_backlog = bool(head)
                    target.send(backlog_of(size, head, now))
        return self._announcer.due

    def any_staying(self, policies: frozenset[str] | None) -> bool:
        """Says whether any instance under one of the host policies is connected and not draining."""
        return any(self._staying[policy] for policy in policies or (None,))


def best(candidates: list[Target], now: float) -> Target:
    """Picks the least busy instance. Ties go to one that is not slow, then to a local one, then to the longest idle."""
    if len(candidates) == 1:
        return candidates[0]
    # An old round trip is ignored, so that a slow instance gets another chance.
    recent = {t: t.round_trip_s for t in candidates if now < t.answered_at + _ROUND_TRIP_LIFETIME_S}
    slow_s = min(recent.values(), default=0) * _SLOW_FACTOR + _SLOW_MARGIN_S
    return min(
        candidates,
        key=lambda t: (len(t.batches), len(t.streams), recent.get(t, 0) > slow_s, not t.local, t.answered_at),
    )
