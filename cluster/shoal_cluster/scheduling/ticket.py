"""A request's place in the scheduler, from admission to its one result."""

import enum
import math
from collections.abc import Hashable
from dataclasses import dataclass

from shoal_cluster.request import Reply, Request


class Phase(enum.IntEnum):
    """QUEUED, then perhaps STAGED, then RUNNING. A lost instance sends a ticket back to QUEUED."""

    QUEUED = enum.auto()
    STAGED = enum.auto()
    RUNNING = enum.auto()
    DONE = enum.auto()


@dataclass(slots=True, eq=False)
class Ticket:
    request: Request
    reply: Reply
    rows: int
    layout: Hashable
    size_bytes: int
    level: int
    arrived: float
    expires: float = math.inf
    """When the queue timeout acts."""
    deadline: float = math.inf
    """When the caller stops waiting."""
    phase: Phase = Phase.DONE
    delayed: bool = False
    alone: bool = False
    """It was on an instance that died, so it must not take others with it."""
    crashes: int = 0
    batch: "Batch | None" = None


@dataclass(slots=True, eq=False)
class Batch:
    tickets: list[Ticket]
    rows: int
    full: bool
    id: int = 0
    instance: str = ""
    level: int = 0
    sent: float = 0
    started: bool = False
    second_try: bool = False

    def live(self) -> list[Ticket]:
        """The tickets that have neither finished nor been handed to another batch."""
        return [ticket for ticket in self.tickets if ticket.batch is self]
