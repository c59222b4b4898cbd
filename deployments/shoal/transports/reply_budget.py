"""Bounds the memory of replies that are being computed or have not been read, with a share for each connection."""

import math
from collections.abc import Callable
from time import monotonic

from shoal_cluster.scheduling.budget import Account

MIN_COUNTED_BYTES = 4096
"""A reply below this size costs no more than its request did, so HTTP does not count it."""

_SHARES = 8
_READ_PER_TIMEOUT_BYTES = 128 * 1024


class ReplyBudget:
    """The unread replies of one router. Past the limit, the clients that have stalled for the longest are dropped."""

    def __init__(self, account: Account) -> None:
        self.account = account
        self.holders: set[Share] = set()

    @property
    def is_roomy(self) -> bool:
        return self.account.used_bytes <= self.account.limit_bytes // 2

    def drop_stalled(self, now: float, timeout_s: float) -> None:
        """While memory is plentiful, a client also gets time to read what it may have buffered."""
        for share in list(self.holders):
            timeouts = max(share.buffered_bytes / _READ_PER_TIMEOUT_BYTES, 1) if self.is_roomy else 1
            if now > share.stalled_since + timeouts * timeout_s:
                share.drop("its replies were left unread; read them as they come, or raise --receive-timeout-secs")

    def make_room(self) -> None:
        """Frees a little more than it must, so that the next reply need not sort the holders again."""
        account = self.account
        if account.used_bytes > account.limit_bytes:
            for victim in sorted(self.holders, key=lambda share: (share.stalled_since, -share.unread_bytes)):
                if account.used_bytes > account.limit_bytes * 15 // 16:
                    victim.drop("too many replies are unread; read them as they come, or raise --max-reply-bytes")


class Share:
    """What one connection or stream holds of the budget."""

    __slots__ = ("_budget", "_on_drop", "buffered_bytes", "expected_bytes", "stalled_since", "unread_bytes")

    def __init__(self, budget: ReplyBudget, on_drop: Callable[[str], object], expected_bytes: int = 0) -> None:
        self._budget = budget
        self._on_drop: Callable[[str], object] | None = on_drop
        self.expected_bytes = expected_bytes
        """The size of its latest reply, and until there is one a guess."""
        self.unread_bytes = 0
        self.buffered_bytes = 0
        """How much its client may read before it shows any progress."""
        self.stalled_since = math.inf
        """When its client last took something, if a write is waiting for the client."""

    def has_room(self, computing: int) -> bool:
        """Says whether one more request may start beside `computing` others."""
        budget = self._budget
        if not computing and not self.unread_bytes:
            return True
        needed_bytes = self.unread_bytes + (computing + 1) * self.expected_bytes
        return needed_bytes <= budget.account.limit_bytes // _SHARES and budget.is_roomy

    def hold(self, size_bytes: int) -> None:
        """Counts a reply, which may be of any size. This or any other client may be dropped first."""
        budget = self._budget
        budget.make_room()
        if self._on_drop:
            self.unread_bytes += size_bytes
            budget.account.add(size_bytes)
            budget.holders.add(self)

    def release(self, size_bytes: int) -> None:
        size_bytes = min(size_bytes, self.unread_bytes)
        self.unread_bytes -= size_bytes
        self._budget.account.add(-size_bytes)
        if not self.unread_bytes:
            self._budget.holders.discard(self)

    def set_stalled(self, stalled: bool) -> None:
        self.stalled_since = monotonic() if stalled else math.inf

    def drop(self, reason: str) -> None:
        on_drop = self._on_drop
        self.close()
        if on_drop:
            on_drop(reason)

    def close(self) -> None:
        self._on_drop = None
        self.release(self.unread_bytes)
