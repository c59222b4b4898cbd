"""Watches a gateway's own clock for pauses, and has the runs behind its open calls confirmed."""

import math

from shoal_cluster.core.reply import Reply


class Vigil:
    """Notices that the process has been frozen for so long that its requests may have been repeated and forgotten."""

    def __init__(self, limit_s: float, unread_s: float) -> None:
        """A request that arrives within `unread_s` of the waking may have waited in a socket all along."""
        self.limit_s = limit_s
        self._unread_s = unread_s
        self._seen = math.inf
        self._trusted_from = -math.inf
        self._pause = math.inf, -math.inf
        """When the latest pause may have begun, and until when a request may have waited through it."""
        self._watched: list[Reply] = []
        self._prune_at = 0

    def watch(self, reply: Reply, now: float) -> None:
        """Asks a call at each pulse whether it is current, which renews its tether."""
        if len(self._watched) >= self._prune_at:
            self._prune()
        self._watched.append(reply)
        reply.is_current(now)

    def pulse(self, now: float) -> float:
        self._prune()
        for reply in self._watched:
            reply.is_current(now)
        return self.advance(now)

    def advance(self, now: float) -> float:
        if now > self._seen + self.limit_s:
            self._trusted_from = now + self._unread_s
        if now > self._seen + self.limit_s / 3:
            self._pause = self._seen, now + self._unread_s
        self._seen = now
        return now + self.limit_s / 4

    def unread_since(self, now: float) -> float | None:
        """Returns since when a request that is read now may have waited, if the process has just been paused."""
        self.advance(now)
        return self._pause[0] if now < self._pause[1] else None

    def has_watched_since(self, arrived: float, now: float) -> bool:
        self.advance(now)
        return arrived >= self._trusted_from

    def _prune(self) -> None:
        self._watched = [reply for reply in self._watched if not reply.done]
        self._prune_at = 2 * len(self._watched) + 1
