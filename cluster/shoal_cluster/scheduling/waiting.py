"""Every request that has not started, queued or staged: how many there may be, and for how long."""

import itertools
import math

from shoal_cluster.scheduling.policy import BatchPolicy, LevelPolicy
from shoal_cluster.scheduling.queue import Cut, TicketQueue
from shoal_cluster.scheduling.ticket import Phase, Ticket
from shoal_cluster.scheduling.timers import Timers

_QUEUED, _STAGED = Phase.QUEUED, Phase.STAGED


class WaitingRoom:
    def __init__(self, policy: BatchPolicy, max_bytes: int) -> None:
        self._policy = policy
        self._max_bytes = max_bytes
        self._bytes = 0
        self.queue: TicketQueue[Ticket] = TicketQueue(policy)
        self.timers: Timers[Ticket] = Timers()
        self.depths: dict[int, int] = {}

    def policy_for(self, level: int) -> LevelPolicy:
        return self._policy.level_policies.get(level, self._policy.default_policy)

    def level_is_full(self, level: int) -> bool:
        return 0 < self.policy_for(level).max_size <= self.depths.get(level, 0)

    def memory_is_full(self, size_bytes: int, freed_bytes: int = 0) -> bool:
        return (held := self._bytes - freed_bytes) > 0 and held + size_bytes > self._max_bytes

    def to_evict(self, level: int, size_bytes: int) -> list[Ticket] | None:
        """The less urgent tickets that must leave for a request to fit, or None if it would not fit even then."""
        candidates, victims, freed_bytes = self.queue.least_urgent_first(), [], 0
        while self.memory_is_full(size_bytes, freed_bytes):
            if (victim := next(candidates, None)) is None or victim.level <= level:
                return None
            victims.append(victim)
            freed_bytes += victim.size_bytes
        return victims

    def any_expire(self, cut: Cut[Ticket], by: float) -> bool:
        return self.timers.earliest() < by and not all(self._lasts(ticket, by) for ticket in cut.tickets)

    def without_expiring(self, cut: Cut[Ticket], by: float) -> Cut[Ticket]:
        """Gives the places of its least urgent level to tickets that last, if there are enough for a full batch."""
        level = cut.tickets[-1].level
        candidates = itertools.takewhile(lambda t: t.level <= level, self.queue.alike(cut.tickets[0]))
        return self.queue.full_batch(t for t in candidates if t.level < level or self._lasts(t, by)) or cut

    def _lasts(self, ticket: Ticket, until: float) -> bool:
        return ticket.deadline >= until and (ticket.expires >= until or self.policy_for(ticket.level).delay_on_timeout)

    def move(self, ticket: Ticket, phase: Phase, *, front: bool = False) -> None:
        """The only place where a ticket's phase changes, so the counts cannot drift from it."""
        before, ticket.phase = ticket.phase, phase
        if before is _QUEUED:
            self.queue.remove(ticket)
        if phase is _QUEUED:
            self.queue.add(ticket, front=front)
        if before > _STAGED >= phase:
            self._bytes += ticket.size_bytes
            self.depths[ticket.level] = self.depths.get(ticket.level, 0) + 1
            if ticket.expires != math.inf or ticket.deadline != math.inf:
                self.timers.set(ticket, min(ticket.expires, ticket.deadline))
        elif before <= _STAGED < phase:
            self._bytes -= ticket.size_bytes
            if others := self.depths.pop(ticket.level) - 1:
                self.depths[ticket.level] = others
            self.timers.clear(ticket)

    def delay(self, ticket: Ticket) -> None:
        """Puts a ticket behind the unexpired ones of its level. One that is staged keeps its place."""
        ticket.expires = math.inf
        self.timers.set(ticket, ticket.deadline)
        if ticket.phase is _QUEUED:
            self.queue.remove(ticket)
            ticket.delayed = True
            self.queue.add(ticket)
