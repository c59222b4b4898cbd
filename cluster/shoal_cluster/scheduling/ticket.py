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


@dataclass(slots=True, eq=False, kw_only=True)
class Ticket(Queued):
    request: Request
    reply: Reply
    size_bytes: int
    expires: float = math.inf
    """When the queue timeout acts."""
    deadline: float = math.inf
    """When the caller stops waiting."""
    phase: Phase = Phase.DONE
    crashes: int = 0
    batch: "Batch | None" = None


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
