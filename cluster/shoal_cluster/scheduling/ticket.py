"""A request's place in the scheduler, from admission to its one result."""

import enum
import math
from dataclasses import dataclass

from shoal_cluster.request import Reply, Request
from shoal_cluster.scheduling.queue import Queued


class Phase(enum.IntEnum):
    """QUEUED, then perhaps STAGED, then RUNNING. A lost instance sends a ticket back to QUEUED."""

    QUEUED = enum.auto()
    STAGED = enum.auto()
    RUNNING = enum.auto()
    DONE = enum.auto()


class Ticket(Queued, kw_only=True):
    request: Request
    reply: Reply
    size_bytes: int
    expires: float = math.inf
    """When the queue timeout acts."""
    deadline: float = math.inf
    """When the caller stops waiting."""
    phase: Phase = Phase.DONE
    crashes: int = 0
    policies: frozenset[str] | None = None
    streamed: bool = False
    """Its caller has had a response, so it can never run again."""
    batch: "Batch | None" = None

    def isolate(self) -> None:
        self.alone, self.layout = True, self

    def departing(self, policy: str, now: float) -> Request:
        request = self.request
        if self.deadline != math.inf:
            request.deadline = self.deadline - now
        if request.trace:
            request.trace.batched = request.trace.queued + now - self.arrived
        return request.for_policy(policy) if request.by_policy else request


@dataclass(slots=True, eq=False)
class Batch:
    tickets: list[Ticket]
    rows: int
    id: int = 0
    instance: str = ""
    level: int = 0
    sent: float = 0
    started: bool = False
    second_try: bool = False

    def live(self) -> list[Ticket]:
        """The tickets that have neither finished nor been handed to another batch."""
        return [ticket for ticket in self.tickets if ticket.batch is self]
