"""A router's view of one revision's slots: its instances, and the sequences that wait for one."""

import math
from dataclasses import dataclass, field

from shoal_cluster.scheduling.liveness import Liveness
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import PriorityQueue
from shoal_cluster.scheduling.routing_table import RevisionInfo
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.sequences.calls import Call, SequenceQueue
from shoal_cluster.sequences.journal_client import Send
from shoal_cluster.sequences.messages import Backlog, Calls, Slots
from shoal_cluster.sequences.routers import BACKLOG_EVERY_S

RECOVERED = 0
"""The backlog level of a sequence that has lost its slot. It comes before every priority."""


@dataclass(slots=True, eq=False)
class Target:
    """One instance of a stateful model."""

    name: str
    pool: "Pool"
    liveness: Liveness
    down_since: float
    """When its channel broke, or when it entered the routing table. It is infinite while the channel works."""
    send: Send | None = None
    connection: int = 0
    clock_ahead_s: float = 0
    silent: bool = False
    slots: Slots = field(default_factory=Slots)
    placements: int = 0
    calls: dict[int, Call] = field(default_factory=dict)
    """The unanswered calls, by ticket."""
    running: list[int] | None = None
    """The tickets that it last said were running."""
    queues: dict[SequenceQueue, None] = field(default_factory=dict)
    outbox: Calls | None = None

    @property
    def is_up(self) -> bool:
        return self.down_since == math.inf

    @property
    def is_draining(self) -> bool:
        return self.name in self.pool.info.draining

    @property
    def unconfirmed(self) -> int:
        return self.placements - self.slots.placements

    @property
    def free_slots(self) -> int:
        usable = self.is_up and not self.silent and not self.is_draining
        return max(self.slots.offered - self.unconfirmed, 0) if usable else 0

    def outgoing(self) -> Calls:
        if self.outbox is None:
            self.outbox = self.pool.unflushed[self] = Calls()
        return self.outbox


class Pool:
    """The instances of one revision, and this router's part of its backlog."""

    def __init__(self, info: RevisionInfo, counts: Counts) -> None:
        spec = info.spec()
        self.info = info
        self.counts = counts
        self.decoupled = spec.decoupled
        self.policy = BatchPolicy.of(spec)
        self.idle_s = spec.config.sequence_batching.max_sequence_idle_microseconds / 1e6
        self.targets: dict[str, Target] = {}
        self.backlog: PriorityQueue[SequenceQueue] = PriorityQueue(self.policy)
        self.unflushed: dict[Target, Calls] = {}
        self._max_backlog = spec.options.max_backlog
        self._announced: tuple[int, SequenceQueue | None] = (0, None)
        self._announce_at = math.inf

    def least_loaded(self) -> Target | None:
        """Returns the available instance with the fewest sequences, which spreads them evenly."""
        available = (target for target in self.targets.values() if target.free_slots)
        return min(available, key=lambda target: target.slots.used + target.unconfirmed, default=None)

    def backlog_is_full(self) -> bool:
        elsewhere = max((t.slots.waiting_elsewhere for t in self.targets.values() if t.is_up), default=0)
        return self.backlog.rows + elsewhere >= self._max_backlog

    def flush(self, now: float) -> float:
        """Sends what has gathered, and tells every instance of a change in the backlog. Returns when to repeat that."""
        head = self.backlog.most_urgent() if self.backlog.rows else None
        if (self.backlog.rows, head) != self._announced or now >= self._announce_at:
            self._announced = (self.backlog.rows, head)
            self._announce_at = now + BACKLOG_EVERY_S if head else math.inf
            for target in self.targets.values():
                target.outgoing()
        backlog = Backlog(self.backlog.rows, head.level, now - head.arrived) if head else Backlog()
        while self.unflushed:
            target, calls = self.unflushed.popitem()
            target.outbox, calls.backlog, calls.sent = None, backlog, now + target.clock_ahead_s
            if target.send and target.is_up:
                target.send(calls)
        return self._announce_at
