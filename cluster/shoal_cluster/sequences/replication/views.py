"""Views, the messages between their members, and the interface of the registry that stores them."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import msgspec

from shoal_cluster.scheduling.messages import Message
from shoal_cluster.scheduling.routing_table import RoutingTable
from shoal_cluster.sequences.replication.ledger import Change

Send: TypeAlias = Callable[[Message], None]


class View(msgspec.Struct, array_like=True, frozen=True):
    """The pair of stores that holds a model's ledger in one epoch.

    A store's name is never reused, so a name in a view cannot come to mean a new store that lacks the ledger.
    """

    model: str
    epoch: int
    primary: str
    backup: str
    table_serial: int
    """The serial of a routing table that lists both members."""
    attempt: int
    """Distinguishes a primary's proposals for one epoch."""

    def is_lost(self, routing_table: RoutingTable) -> bool:
        return (
            routing_table.serial >= self.table_serial and not {self.primary, self.backup} & routing_table.stores.keys()
        )


class Append(Message, tag=50):
    """Carries ledger changes from the primary to its backup.

    Appends are numbered from 1. The first ones carry the snapshot, and a later empty one is a heartbeat.
    """

    view: View
    number: int
    changes: list[Change]
    whole: bool
    """Whether the backup has the whole snapshot once it has applied this message."""
    table_serial: int


class Ack(Message, tag=51):
    """Tells the primary that the backup has applied every append up to a number."""

    view: View
    number: int


class Left(Message, tag=52):
    """Tells a partner that the sender is no longer a member of the view."""

    view: View


Found: TypeAlias = Callable[[View | None, float], None]
"""A callback that receives the latest view and the current time."""


class Registry(Protocol):
    """The service that decides each epoch's view. Either call may take arbitrarily long."""

    def look_up(self, model: str, found: Found) -> None: ...

    def propose(self, view: View, found: Found) -> None:
        """Stores the view unless its epoch already has one, and then looks up the latest view."""
