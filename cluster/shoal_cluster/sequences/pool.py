"""The slots of one revision, on every instance in the cluster, and the sequences that wait for one."""

import heapq
import math
from collections.abc import Iterator

from shoal_cluster.config.spec import ModelSpec
from shoal_cluster.replication.views import Send
from shoal_cluster.routes import RevisionRoute
from shoal_cluster.scheduling.liveness import Liveness
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import TicketQueue
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.sequences.lanes import Lane, PendingStep


def step_policy(spec: ModelSpec) -> BatchPolicy:
    """Both strategies are the dynamic batcher, fed the next step of each sequence."""
    batching, rows = spec.config.sequence_batching, max(spec.max_batch_size, 1)
    if batching.HasField("oldest") or not spec.stateful:
        preferred, delay_us = (
            frozenset(batching.oldest.preferred_batch_size),
            batching.oldest.max_queue_delay_microseconds,
        )
    else:
        enough = math.ceil(round(batching.direct.minimum_slot_utilization * rows, 4))
        preferred = frozenset(range(max(enough, 1), rows + 1))
        delay_us = batching.direct.max_queue_delay_microseconds
    aging_s = (spec.options.priority_aging_ms or 0) / 1e3
    return BatchPolicy(rows, preferred, delay_us / 1e6, 2**64, spec.options.default_priority_level, aging_s=aging_s)


class Owner:
    """An instance, as the holder of sequences."""

    def __init__(self, name: str, pool: "Pool", now: float) -> None:
        self.name = name
        self.pool = pool
        self.lanes: dict[int, Lane] = {}
        self.ready: TicketQueue[PendingStep] = TicketQueue(pool.policy)
        self.send: Send | None = None
        self.running: list[PendingStep] = []
        self.sent_at = now
        self.liveness = Liveness(now)
        self.silent = False
        self._freed: list[int] = []
        self._in_heap: set[int] = set()
        self._untouched = 0

    @property
    def takes_sequences(self) -> bool:
        usable = self.send is not None and not self.silent and self.name not in self.pool.route.draining
        return usable and len(self.lanes) < self.pool.slots

    def lowest_free_slot(self) -> int:
        while self._freed and self._freed[0] in self.lanes:
            self._in_heap.remove(heapq.heappop(self._freed))
        while self._untouched in self.lanes:
            self._untouched += 1
        return min(self._freed[0], self._untouched) if self._freed else self._untouched

    def seat(self, lane: Lane, slot: int) -> None:
        self.lanes[slot] = lane
        lane.owner, lane.slot, lane.owner_has_state = self, slot, False

    def retract(self, lane: Lane) -> None:
        if lane.offered:
            self.ready.remove(lane.offered)
            lane.offered = None

    def unseat(self, lane: Lane) -> None:
        self.retract(lane)
        del self.lanes[lane.slot]
        if lane.slot not in self._in_heap:
            self._in_heap.add(lane.slot)
            heapq.heappush(self._freed, lane.slot)
        lane.owner = None


class Pool:
    def __init__(self, revision: str, route: RevisionRoute, counts: Counts) -> None:
        spec = route.spec()
        batching = spec.config.sequence_batching
        self.revision = revision
        self.route = route
        self.counts = counts
        self.stateful = spec.stateful
        self.options = spec.options
        self.policy = step_policy(spec)
        self.slots = batching.oldest.max_candidate_sequences or max(spec.max_batch_size, 1)
        self.idle_s = batching.max_sequence_idle_microseconds / 1e6
        self.owners: dict[str, Owner] = {}
        self.backlog: TicketQueue[Lane] = TicketQueue(self.policy)

    def roomiest(self) -> Owner | None:
        """The lowest free slot of all wins, which spreads the sequences."""
        takers = (owner for owner in self.owners.values() if owner.takes_sequences)
        return min(takers, key=Owner.lowest_free_slot, default=None)

    def free_slots(self) -> int:
        return sum(self.slots - len(owner.lanes) for owner in self.owners.values() if owner.takes_sequences)

    def enter_backlog(self, lane: Lane, level: int, now: float) -> None:
        if not lane.in_backlog:
            lane.in_backlog, lane.level, lane.arrived = True, level, now
            self.backlog.add(lane)

    def release(self, lane: Lane) -> None:
        """Takes a sequence out of its slot or out of the backlog."""
        if lane.owner:
            lane.owner.unseat(lane)
        elif lane.in_backlog:
            lane.in_backlog = False
            self.backlog.remove(lane)

    def admit(self) -> Iterator[Lane]:
        while self.backlog.rows and (owner := self.roomiest()):
            lane = self.backlog.most_urgent()
            self.release(lane)
            owner.seat(lane, owner.lowest_free_slot())
            yield lane
