"""Views, the messages between their members, and what members need of the world."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import msgspec

from shoal_cluster.scheduling.messages import Message
from shoal_cluster.scheduling.routing_table import RoutingTable
from shoal_cluster.sequences.replication.ledger import Change

Send: TypeAlias = Callable[[Message], None]


class View(msgspec.Struct, array_like=True, frozen=True):
    """A store's name is never used again, so the name of a dead one cannot come back without its copies."""

    model: str
    epoch: int
    primary: str
    backup: str
    table_serial: int
    """Of routes that list both members."""
    attempt: int
    """Tells a primary's proposals for one epoch apart."""

    def is_lost(self, routing_table: RoutingTable) -> bool:
        return (
            routing_table.serial >= self.table_serial and not {self.primary, self.backup} & routing_table.stores.keys()
        )


class Append(Message, tag=50):
    """Numbered from 1. The first ones carry the snapshot; an empty one is a heartbeat."""

    view: View
    number: int
    changes: list[Change]
    whole: bool
    """With this one, the backup has the whole snapshot."""
    table_serial: int


class Ack(Message, tag=51):
    view: View
    number: int


class Left(Message, tag=52):
    """The sender plays no more part in this view."""

    view: View


Found: TypeAlias = Callable[[View | None, float], None]
"""Gets the latest view and the time."""


class Registry(Protocol):
    """Where views are settled. Either call may take arbitrarily long."""

    def look_up(self, model: str, found: Found) -> None: ...

    def propose(self, view: View, found: Found) -> None:
        """Takes the view unless its epoch has one, and then looks up."""
