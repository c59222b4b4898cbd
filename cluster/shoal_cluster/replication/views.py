"""Views, the messages between their members, and what members need of the world."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

import msgspec

from shoal_cluster.replication.ledger import Change
from shoal_cluster.routes import Routes
from shoal_cluster.scheduling.messages import Message

Send: TypeAlias = Callable[[Message], None]


class View(msgspec.Struct, array_like=True, frozen=True):
    """A store's name is never used again, so the name of a dead one cannot come back without its copies."""

    model: str
    epoch: int
    primary: str
    backup: str
    routes_serial: int
    """Of routes that list both members."""
    attempt: int
    """Tells a primary's proposals for one epoch apart."""

    def is_lost(self, routes: Routes) -> bool:
        return routes.serial >= self.routes_serial and not {self.primary, self.backup} & routes.stores.keys()


class Append(Message):
    """Numbered from 1. The first ones carry the snapshot; an empty one is a heartbeat."""

    view: View
    number: int
    changes: list[Change]
    whole: bool
    """With this one, the backup has the whole snapshot."""
    routes_serial: int


class Ack(Message):
    view: View
    number: int


class Left(Message):
    """The sender plays no more part in this view."""

    view: View


Found: TypeAlias = Callable[[View | None, float], None]
"""Gets the latest view and the time."""


class Registry(Protocol):
    """Where views are settled. Either call may take arbitrarily long."""

    def look_up(self, model: str, found: Found) -> None: ...

    def propose(self, view: View, found: Found) -> None:
        """Takes the view unless its epoch has one, and then looks up."""
