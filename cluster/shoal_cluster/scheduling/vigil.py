"""Notices that the process has been frozen for so long that its requests may have been repeated and forgotten."""

import math


class Vigil:
    """Keeps the time at which the process last woke from a long pause."""

    def __init__(self, limit_s: float, unread_s: float) -> None:
        """A request that arrives within `unread_s` of the waking may have waited in a socket all along."""
        self.limit_s = limit_s
        self._unread_s = unread_s
        self._seen = math.inf
        self._trusted_from = -math.inf

    def advance(self, now: float) -> float:
        if now > self._seen + self.limit_s:
            self._trusted_from = now + self._unread_s
        self._seen = now
        return now + self.limit_s / 4

    def has_watched_since(self, arrived: float, now: float) -> bool:
        self.advance(now)
        return arrived >= self._trusted_from
