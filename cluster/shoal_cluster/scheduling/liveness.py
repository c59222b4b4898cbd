"""Detects a peer that has stopped answering, which can take Ray itself up to a minute."""

import math

PING_AFTER_S = 0.5
PING_TIMEOUT_S = 1.5


class Liveness:
    """Decides when to ping a peer and when to consider it unresponsive.

    Only a peer that owes an answer and has been quiet is pinged, so a busy link carries no pings.
    """

    __slots__ = ("_heard", "_pinged")

    def __init__(self, now: float) -> None:
        self.heard(now)

    def heard(self, now: float) -> None:
        self._heard = now
        self._pinged = math.inf

    def should_ping(self, now: float) -> bool:
        """Returns True once for each period of silence, and records that the ping was sent."""
        if self._pinged == math.inf and now >= self._heard + PING_AFTER_S:
            self._pinged = now
            return True
        return False

    def is_silent(self, now: float, patience_s: float = PING_TIMEOUT_S) -> bool:
        # The wait counts from the ping, so that a pause of this process is not mistaken for the peer's silence.
        return now >= self._pinged + patience_s

    def next_check(self, now: float) -> float:
        if self._pinged == math.inf:
            return self._heard + PING_AFTER_S
        return now + PING_AFTER_S if self.is_silent(now) else self._pinged + PING_TIMEOUT_S
