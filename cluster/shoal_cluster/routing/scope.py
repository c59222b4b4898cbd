"""What a protocol knows about a request that the request itself does not say."""

import math
from collections.abc import Hashable
from typing import Protocol

import msgspec

from shoal_cluster.core.errors import Applied
from shoal_cluster.core.reply import Lot
from shoal_cluster.sequences.tether import Tether


class Scope(msgspec.Struct, frozen=True):
    """Says whether a request names its version, to which session and callable it belongs, and how it arrived."""

    pinned: bool = False
    session: str = ""
    callable: int = 0
    stream: Hashable = None
    """The stream that it came on, where the client may already have sent the steps after it."""
    in_ensemble: bool = False
    """Whether an ensemble made it for one of its steps."""
    is_chosen: bool = False
    """Whether the protocol has already chosen its version by weight, because it builds the request for that."""
    lot: Lot | None = None
    whole: bytes = b""
    """A digest of the client's request, if this is one of several parts of it. A repeat must have the same."""
    waiting_since: float = math.inf
    """When it began to wait for the steps before it, if it has."""
    tether: Tether | None = None
    """It is set for a model's call that may reach a sequence."""

    affinity: int = 0
    """A number that requests share which begin alike, so that an instance may have cached their beginning."""

    def pin(self, version: int) -> int:
        """Returns the version if the request has named it, or else 0."""
        return version if self.pinned else 0


class Asker(Protocol):
    """The exchange or call for which a protocol awaits responses."""

    applied: Applied
    """What any error that it gets from now on must say."""

    @property
    def sender(self) -> Hashable: ...
