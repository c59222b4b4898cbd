"""What a router does on its link to any instance: it notices silence, and passes on streamed responses.

`Target` adds a stateless model's batches to it, and `OwnerLink` a stateful model's steps.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from shoal_cluster.core.request import Response, Result
from shoal_cluster.scheduling.delivered import Delivered
from shoal_cluster.scheduling.messages import Credit, Drop, Message, Part, Ping

PING_AFTER_S = 0.5
PING_TIMEOUT_S = 1.5
TRANSIT_S = 0.1
"""A batch may have started this long before the router hears of it."""


def _nowhere(message: Message) -> None:
    """Stands for the channel of a link that has none."""


@dataclass(slots=True, eq=False, kw_only=True)
class InstanceLink:
    """Only an instance that owes an answer and has been quiet is pinged. Ray itself can take a minute to notice."""

    name: str
    heard_at: float
    send: Callable[[Message], None] = _nowhere
    silent: bool = False
    """Whether it has failed to answer a ping."""
    pinged_at: float = math.inf

    @property
    def is_connected(self) -> bool:
        return self.send is not _nowhere

    def disconnect(self) -> None:
        self.send = _nowhere

    def expect_answer(self, now: float) -> None:
        """Counts its silence from now on."""
        self.heard_at = now
        self.pinged_at = math.inf

    def heard(self, now: float) -> bool:
        """Returns whether it had been silent."""
        self.heard_at = now
        self.pinged_at = math.inf
        was_silent, self.silent = self.silent, False
        return was_silent

    def probe(self, now: float) -> bool:
        """Pings it once for each period of silence. Returns whether that ping is overdue."""
        if self.pinged_at == math.inf and now >= self.heard_at + PING_AFTER_S:
            self.pinged_at = now
            self.send(Ping())
        is_overdue = self.has_ignored_ping(now)
        self.silent |= is_overdue
        return is_overdue

    def has_ignored_ping(self, now: float, patience_s: float = PING_TIMEOUT_S) -> bool:
        # The wait counts from the ping, so that a pause of this process is not mistaken for the peer's silence.
        return now >= self.pinged_at + patience_s

    def next_probe(self, now: float) -> float:
        if self.pinged_at == math.inf:
            return self.heard_at + PING_AFTER_S
        return now + PING_AFTER_S if self.has_ignored_ping(now) else self.pinged_at + PING_TIMEOUT_S

    def receive_part(self, part: Part, delivered: Delivered) -> Result | None:
        """Returns a response if it is new, None if its reader has had it, or else why the stream ends."""
        if part.wants_credit and isinstance(part.result, Response):
            part.result.on_acknowledge = partial(self.send, Credit(part.batch, part.index))
        return delivered.admit(part.result)

    def refuse_part(self, part: Part) -> None:
        """Stops a stream that nobody reads. The model would otherwise wait for a credit."""
        if not part.result.final:
            self.send(Drop(part.batch, part.index))
