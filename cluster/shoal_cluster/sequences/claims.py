"""Stateless requests that have a key. One router at a time holds the right to run each, through its own batcher.

Claims are not replicated: after a failover a request may run twice, but only one result is ever committed.
"""

from collections.abc import Callable

from shoal_cluster.sequences.duplicates import DuplicateTable, Waiter
from shoal_cluster.sequences.messages import GRANTED, Call


class Claims:
    """Tracks the keyed stateless requests in progress, and grants each to one of the routers that wait for it."""

    def __init__(self, duplicates: DuplicateTable) -> None:
        self._duplicates = duplicates
        self._keys: set[bytes] = set()

    def __bool__(self) -> bool:
        return bool(self._keys)

    def claim(self, waiter: Waiter, key: bytes) -> None:
        """Grants the claim if this is the key's first waiter, which may ask again if the grant was lost."""
        self._keys.add(key)
        if self._duplicates.waiters(key)[0] == waiter:
            self._duplicates.tell(waiter, GRANTED)

    def settle(self, call: Call, answer: bytes, now: float) -> None:
        self._keys.discard(call.key)
        self._duplicates.commit(call.key, call.fingerprint, answer, now)

    def withdrawn(self, key: bytes, was_holder: bool) -> None:
        if key not in self._keys:
            return
        if not (waiters := self._duplicates.waiters(key)):
            self._keys.remove(key)
            self._duplicates.dismiss(key, None)
        elif was_holder:
            self._duplicates.tell(waiters[0], GRANTED)

    def reassign(self, is_absent: Callable[[str], bool]) -> None:
        """Passes each claim whose router is absent on to the next waiter."""
        for key in sorted(self._keys):
            waiters = self._duplicates.waiters(key)
            if is_absent(waiters[0][0]):
                del waiters[0]
                self.withdrawn(key, was_holder=True)
