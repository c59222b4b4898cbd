"""An instance's slots: which sequence has each, and how many its routers may fill."""

import heapq
import math
from collections.abc import Callable

from shoal_cluster.core.request import SequenceId
from shoal_cluster.scheduling.queue import PriorityQueue
from shoal_cluster.sequences.held import Held, Pending
from shoal_cluster.sequences.journal import Holder
from shoal_cluster.sequences.messages import RECOVERED, Placement
from shoal_cluster.sequences.routers import RouterLink, Routers

_STALL_S = 1


class SlotTable(dict[str, Held]):
    """The sequences that an instance holds, by their tokens."""

    def __init__(self, size: int, idle_s: float, routers: Routers, room: Callable[[int], int] | None) -> None:
        """`room` says how many more streams a decoupled model can take at a priority level."""
        self._size = size
        self._routers = routers
        self._room = room
        self._patience_s = min(_STALL_S, idle_s / 2)
        self._freed: list[int] = []
        self._is_stalled = self._has_tenants = False
        self._next_stall_check = 0.0

    @property
    def is_full(self) -> bool:
        return len(self) >= self._size

    def place(self, placement: Placement, router: RouterLink) -> Held:
        """Gives a sequence the lowest free slot."""
        slot = heapq.heappop(self._freed) if self._freed else len(self)
        held = Held(placement.claim, placement.sequence_id, placement.is_session, slot, router)
        self[held.claim.token] = held
        return held

    def has_namesake(self, placement: Placement, bits: int) -> bool:
        """Says whether the model would take a sequence for one of another tenant's, or a tenant's for another."""
        tenant = Holder.parse(placement.claim.holder).tenant
        self._has_tenants |= bool(tenant)
        if not self._has_tenants:
            return False
        wanted, others = _as_seen(placement.sequence_id, bits), self.values()
        namesakes = (held.claim for held in others if _as_seen(held.sequence_id, bits) == wanted)
        return any(c.scope != placement.claim.scope and (tenant or Holder.parse(c.holder).tenant) for c in namesakes)

    def release(self, held: Held) -> None:
        del self[held.claim.token]
        heapq.heappush(self._freed, held.slot)

    def offer(self, ready: PriorityQueue[Pending], waiting: int, now: float) -> float:
        """Sends the routers their answers and their shares of the free slots. Returns when to call it again.

        `waiting` steps have not started, of which those in `ready` wait only for a batch.
        """
        wake = self._check_for_stall(now)
        return min(wake, self._routers.flush(len(self), self._free(ready, waiting, now), self._is_stalled, now))

    def _free(self, ready: PriorityQueue[Pending], waiting: int, now: float) -> int:
        """A new sequence stays at its router while it could not stream here, so that any instance can take it."""
        free, policy = self._size - len(self), ready.policy
        if not self._room:
            return free
        first = self._routers.first_in_line(now)
        level = first.backlog.level if first else policy.default_level
        if first and level == RECOVERED:
            return free
        rival = ready.most_urgent() if ready.rows else None
        is_next = first and rival and first.urgency < policy.urgency(rival.level, rival.arrived)
        return min(free, max(self._room(level) - waiting, 1 if is_next else 0))

    def _check_for_stall(self, now: float) -> float:
        """A calling model that waits for a slot may be holding up the next step of a sequence that has one."""
        if not self._routers.waiting:
            self._is_stalled = False
            return math.inf
        if now >= self._next_stall_check:
            quiet = (held for held in self.values() if not held.steps)
            self._is_stalled = any(now >= held.quiet_since + self._patience_s for held in quiet)
            self._next_stall_check = now + self._patience_s / 4
        return self._next_stall_check


def _as_seen(sequence_id: SequenceId, bits: int) -> SequenceId:
    return sequence_id if isinstance(sequence_id, str) else sequence_id & ((1 << bits) - 1)
