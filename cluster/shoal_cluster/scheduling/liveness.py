"""Notices a peer that has stopped answering, which Ray itself needs up to a minute for."""

import math

PING_AFTER_S = 0.5
PATIENCE_S = 1.5


class Liveness:
    """Pings only a peer that owes an answer and has been quiet, so a busy link carries no pings."""

    __slots__ = ("_heard", "_pinged")

    def __init__(self, now: float) -> None:
        self.heard(now)

    def heard(self, now: float) -> None:
        self._heard = now
        self._pinged = math.inf

    def should_ping(self, now: float) -> bool:
        """True once for each silence."""
        if self._pinged == math.inf and now >= self._heard + PING_AFTER_S:
            self._pinged = now
            return True
        return False

    def is_silent(self, now: float, patience_s: float = PATIENCE_S) -> bool:
        # Timed from the ping, so that our own process having been paused blames nobody.
        return now >= self._pinged + patience_s

    def next_check(self, now: float) -> float:
        if self._pinged == math.inf:
            return self._heard + PING_AFTER_S
        return now + PING_AFTER_S if self.is_silent(now) else self._pinged + PATIENCE_S
