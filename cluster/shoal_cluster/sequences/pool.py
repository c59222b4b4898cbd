"""The slots of one revision, on every instance in the cluster, and the sequences that wait for one."""

import enum
import heapq
from collections import deque
from collections.abc import Iterator

import msgspec

from shoal_cluster.core.request import SequenceId
from shoal_cluster.scheduling.liveness import Liveness
from shoal_cluster.scheduling.policy import BatchPolicy
from shoal_cluster.scheduling.queue import Entry, PriorityQueue
from shoal_cluster.scheduling.routing_table import RevisionInfo
from shoal_cluster.scheduling.statistics import Counts
from shoal_cluster.sequences.messages import Call, Step
from shoal_cluster.sequences.replication.views import Send

RECOVERED = 0
"""The backlog level of a sequence that has lost its slot. It comes before every priority."""


class StepPhase(enum.Enum):
    """The progress of the step at the head of a sequence queue."""

    WAITING = enum.auto()
    RUNNING = enum.auto()
    COMMITTING = enum.auto()
    """The next step must wait, because a failover could not recover an instance two steps ahead of the backup."""


class PendingStep(Entry, kw_only=True):
    """A step that the home has queued and not yet committed or refused."""

    queue: "SequenceQueue"
    call: Call
    step: Step
    crashes: int = 0
    moves: int = 0
    timed_out: bool = False
    ends_in_gap: bool = False
    """Whether the sequence ends when this step leaves the queue, because it or the next was dropped for good."""

    @property
    def is_running(self) -> bool:
        return self.queue.step_phase is StepPhase.RUNNING and self.queue.steps[0] is self


class SequenceQueue(Entry, kw_only=True):
    """The steps that wait under one correlation ID, and the sequence that is currently open under it."""

    sequence_id: SequenceId
    session: str
    version: int
    unpinned: bool = False
    """Whether the latest START named no version."""
    steps: deque[PendingStep] = msgspec.field(default_factory=deque)
    step_phase: StepPhase = StepPhase.WAITING

    # These fields describe the open sequence, if there is one.
    run: bytes = b""
    pool: "Pool | None" = None
    count: int = 0
    state: bytes | None = None
    owner: "Owner | None" = None
    slot: int = 0
    owner_has_state: bool = False

    in_backlog: bool = False
    offered: PendingStep | None = None
    """The step that has been added to the owner's ready queue."""


class Owner:
    """The home's record of one instance: the sequences in its slots, and their ready and running steps."""

    def __init__(self, name: str, pool: "Pool", now: float) -> None:
        self.name = name
        self.pool = pool
        self.queues: dict[int, SequenceQueue] = {}
        self.ready: PriorityQueue[PendingStep] = PriorityQueue(pool.policy)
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
        usable = self.send is not None and not self.silent and self.name not in self.pool.info.draining
        return usable and len(self.queues) < self.pool.slots

    def lowest_free_slot(self) -> int:
        while self._freed and self._freed[0] in self.queues:
            self._in_heap.remove(heapq.heappop(self._freed))
        while self._untouched in self.queues:
            self._untouched += 1
        return min(self._freed[0], self._untouched) if self._freed else self._untouched

    def assign(self, queue: SequenceQueue, slot: int) -> None:
        self.queues[slot] = queue
        queue.owner, queue.slot, queue.owner_has_state = self, slot, False

    def retract(self, queue: SequenceQueue) -> None:
        if queue.offered:
            self.ready.remove(queue.offered)
            queue.offered = None

    def unassign(self, queue: SequenceQueue) -> None:
        self.retract(queue)
        del self.queues[queue.slot]
        if queue.slot not in self._in_heap:
            self._in_heap.add(queue.slot)
            heapq.heappush(self._freed, queue.slot)
        queue.owner = None


class Pool:
    """The instances of one revision, and the backlog of sequences that wait for a slot on one."""

    def __init__(self, revision: str, info: RevisionInfo, counts: Counts) -> None:
        spec = info.spec()
        batching = spec.config.sequence_batching
        self.revision = revision
        self.info = info
        self.counts = counts
        self.stateful = spec.stateful
        self.options = spec.options
        self.policy = BatchPolicy.of(spec)
        self.slots = batching.oldest.max_candidate_sequences or max(spec.max_batch_size, 1)
        self.idle_s = batching.max_sequence_idle_microseconds / 1e6
        self.owners: dict[str, Owner] = {}
        self.backlog: PriorityQueue[SequenceQueue] = PriorityQueue(self.policy)

    def least_loaded(self) -> Owner | None:
        """Returns the available instance with the lowest free slot number, which spreads the sequences evenly."""
        available = (owner for owner in self.owners.values() if owner.takes_sequences)
        return min(available, key=Owner.lowest_free_slot, default=None)

    def free_slots(self) -> int:
        return sum(self.slots - len(owner.queues) for owner in self.owners.values() if owner.takes_sequences)

    def enter_backlog(self, queue: SequenceQueue, level: int, now: float) -> None:
        if not queue.in_backlog:
            queue.in_backlog, queue.level, queue.arrived = True, level, now
            self.backlog.add(queue)

    def release(self, queue: SequenceQueue) -> None:
        """Takes a sequence out of its slot or out of the backlog."""
        if queue.owner:
            queue.owner.unassign(queue)
        elif queue.in_backlog:
            queue.in_backlog = False
            self.backlog.remove(queue)

    def admit(self) -> Iterator[SequenceQueue]:
        while self.backlog.rows and (owner := self.least_loaded()):
            queue = self.backlog.most_urgent()
            self.release(queue)
            owner.assign(queue, owner.lowest_free_slot())
            yield queue
